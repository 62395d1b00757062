//! `cache list` and `cache flush`.

use std::time::Duration;

use serde_json::Value;

use super::*;

fn listed(gateway: &Gateway, name: &[&str]) -> Vec<Value> {
    serde_json::from_str(&output(
        gateway,
        &[&["cache", "list", "--json"], name].concat(),
    ))
    .unwrap()
}

fn listed_names(gateway: &Gateway, name: &[&str]) -> Vec<String> {
    listed(gateway, name)
        .iter()
        .map(|answer| answer["name"].as_str().unwrap().to_owned())
        .collect()
}

#[test]
fn each_answer_is_listed_with_its_state_age_and_origin() {
    let (gateway, [backend]) = Gateway::with_backends("");
    assert_eq!(
        output(&gateway, &["cache", "list"]),
        "no answer is stored\n"
    );
    backend.script(|request| match &request.name {
        name if name.contains('\\') => request.negative(ResponseCode::NoError, 0),
        name if name.starts_with("kept") => request.addresses(600, [address_of(name)]),
        _ => request.healthy(),
    });
    for name in ["kept.service.consul", "web.service.consul"] {
        gateway.udp().assert_resolves(name);
    }
    gateway.udp().send(&hostile_query());

    let (text, origin) = (
        output(&gateway, &["cache", "list"]),
        backend.addr.to_string(),
    );
    assert_line(
        &text,
        &[
            "kept.service.consul",
            "fresh",
            &origin,
            &address_of("kept.service.consul").to_string(),
        ],
    );
    assert_line(&text, &["web.service.consul", "last_good", &origin]);
    assert_line(
        &text,
        &[&HOSTILE_NAME.to_lowercase(), "no record of this type"],
    );
    let [web] = &listed(&gateway, &["WEB.Service.consul."])[..] else {
        panic!("{text}")
    };
    assert_eq!(
        [&web["type"], &web["zone"], &web["backend"]],
        ["A", "consul", &origin]
    );
    assert!(web["age_seconds"].as_f64().unwrap() > 0.0);
    assert_line(
        &output(&gateway, &["cache", "flush", HOSTILE_NAME]),
        &["flushed 1 answer "],
    );

    let names = Load::new_names();
    (0..200).for_each(|index| gateway.udp().assert_resolves(&names(index)));
    assert_eq!(listed(&gateway, &[]).len(), 202);
}

#[test]
fn a_flush_takes_the_names_below_and_no_restart_brings_them_back() {
    let (mut gateway, [backend]) = Gateway::with_backends("");
    for name in [
        "web.service.consul",
        "v1.web.service.consul",
        "cobweb.service.consul",
    ] {
        gateway.udp().assert_resolves(name);
    }
    // A clean stop saves all three.
    gateway.signal("TERM");
    gateway.wait_exit();
    gateway.spawn();
    gateway.wait_ready();
    wait_until("the saved answers", || listed(&gateway, &[]).len() == 3);
    assert_line(
        &output(&gateway, &["cache", "flush", "Web.service.consul."]),
        &["flushed 2 answers"],
    );
    wait_until("the audit line", || {
        has_line(
            &gateway.log(),
            &["flushed 2 answers", "web.service.consul", "uid="],
        )
    });

    backend.kill();
    gateway.spawn();
    gateway.wait_live();
    wait_until("the saved answer", || !listed(&gateway, &[]).is_empty());
    assert_eq!(listed_names(&gateway, &[]), ["cobweb.service.consul"]);
    assert_eq!(
        gateway
            .udp()
            .ask("web.service.consul", RecordType::A)
            .rcode(),
        ResponseCode::ServFail
    );
    assert_line(
        &output(&gateway, &["cache", "flush", "--all"]),
        &["flushed 1 answer in all zones"],
    );
    assert_eq!(
        gateway
            .udp()
            .ask("cobweb.service.consul", RecordType::A)
            .rcode(),
        ResponseCode::ServFail
    );
}

#[test]
fn the_reply_to_a_query_in_flight_is_not_stored_after_a_flush() {
    let (gateway, [backend]) = Gateway::with_backends("deadline = \"30s\"");
    let (release, released) = std::sync::mpsc::channel::<()>();
    let released = std::sync::Mutex::new(released);
    backend.script(move |request| {
        if request.name.starts_with("slow") {
            let _ = released
                .lock()
                .unwrap()
                .recv_timeout(Duration::from_secs(30));
        }
        request.healthy()
    });
    let mut connection = gateway.udp().connect().unwrap();
    connection
        .send(&query("slow.service.consul", RecordType::A))
        .unwrap();
    wait_until("the query to leave", || {
        gateway.metric("dnsgate_backend_attempts_total", &[]) > 0.0
    });
    output(&gateway, &["cache", "flush", "slow.service.consul"]);
    drop(release);
    assert_eq!(
        Message::from_vec(&connection.receive_bytes().unwrap())
            .unwrap()
            .answers
            .len(),
        1
    );
    assert!(listed(&gateway, &[]).is_empty());
}

#[test]
fn a_name_under_an_alias_stands_for_the_zones_own() {
    let (gateway, [_backend]) = Gateway::with_backends("aliases = [\"sd.example.com\"]");
    gateway.udp().assert_resolves("web.service.consul");
    assert_eq!(
        listed_names(&gateway, &["example.com"]),
        ["web.service.consul"]
    );
    assert_line(
        &output(&gateway, &["cache", "flush", "web.service.sd.example.com"]),
        &["flushed 1 answer "],
    );
}

#[test]
fn a_mistyped_flush_is_named_and_drops_nothing() {
    let (gateway, [_backend]) = Gateway::with_backends("");
    gateway.udp().assert_resolves("web.service.consul");
    for (arguments, words) in [
        (&[][..], "required"),
        (&["web.service.consul", "--all"], "cannot be used with"),
        (&[""], "empty label"),
        (&["web..consul"], "empty label"),
        (&["*.service.consul"], "covers all the names below it"),
        (&["web.service.cosnul"], "in no zone; the zones are consul"),
    ] {
        assert_line(
            &complaint(&gateway, &[&["cache", "flush"], arguments].concat()),
            &[words],
        );
    }
    assert_eq!(listed(&gateway, &[]).len(), 1);
}
