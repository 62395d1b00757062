use hickory_proto::rr::rdata::{CNAME, TXT};
use serde_json::{Value, json};

use super::*;

const WEB: &str = "web.service.consul";

fn serve(backend: &Backend, hosts: &'static [u8]) {
    backend.script(move |request| {
        request.addresses(0, hosts.iter().map(|&host| [10, 0, 0, host].into()))
    });
}

#[test]
fn disagreements_are_marked_and_order_is_none() {
    let [a, b, behind, blind] = Backend::several();
    serve(&a, &[1, 2]);
    serve(&b, &[2, 1]);
    serve(&behind, &[1, 9]);
    blind.script(|request| request.negative(ResponseCode::NXDomain, 0));
    let gateway = gateway_before(&[&a, &b, &behind, &blind]);

    let text = output(&gateway, &["trace", "Web.Service.Consul.", "a"]);
    assert!(
        text.starts_with("web.service.consul A, in zone consul\n"),
        "{text}"
    );
    assert_line(&text, &[&format!("   {}", a.addr), "NOERROR", "A 10.0.0.1"]);
    assert_line(&text, &[&format!("   {}", b.addr), "the same 2 records"]);
    assert_line(&text, &[&format!("!  {}", behind.addr), "extra A 10.0.0.9"]);
    assert_line(&text, &["lacks A 10.0.0.2"]);
    assert_line(&text, &[&format!("!  {}", blind.addr), "NXDOMAIN"]);
    assert_line(
        &text,
        &["disagree", &format!("{}, {}.", behind.addr, blind.addr)],
    );
}

#[test]
fn an_outage_shows_each_failure_and_the_last_good_answer() {
    let [closed, frozen, babbling] = Backend::several();
    let gateway = gateway_before(&[&closed, &frozen, &babbling]);
    gateway.udp().ask(WEB, RecordType::A);
    closed.kill();
    frozen.fault(Fault::Frozen);
    babbling.fault(Fault::Garbage);
    gateway.wait_http("/ready", 503);

    let (text, record) = (
        output(&gateway, &["trace", WEB]),
        format!("A {}", address_of(WEB)),
    );
    assert_line(
        &text,
        &[&closed.addr.to_string(), "down", "the port is closed"],
    );
    assert_line(&text, &[&frozen.addr.to_string(), "down", "no reply in 2s"]);
    assert_line(
        &text,
        &[&babbling.addr.to_string(), "down", "malformed reply"],
    );
    assert_line(&text, &["stored", "expired", &record]);
    assert_line(&text, &["gateway", "NOERROR", &record]);
    assert_line(
        &text,
        &["warning:", "resolves only from the last good answer"],
    );
    assert_line(&text, &["problem:", &closed.addr.to_string(), "is down"]);
}

#[test]
fn an_answer_held_by_its_ttl_is_explained() {
    let backend = Backend::start();
    backend.script(|request| request.addresses(3600, [[10, 0, 0, 1].into()]));
    let gateway = gateway_before(&[&backend]);
    gateway.udp().ask(WEB, RecordType::A);
    serve(&backend, &[2]);
    let text = output(&gateway, &["trace", WEB]);
    assert_line(
        &text,
        &["!  stored", "fresh", "extra A 10.0.0.1 (TTL 3600)"],
    );
    assert_line(&text, &["warning:", "has changed since"]);
}

#[test]
fn refusals_and_empty_answers_are_explained() {
    let backend = Backend::start();
    let config = format!(
        "[server]\nallow = [\"10.0.0.0/8\"]\n{}",
        zone("consul", &[backend.addr])
    );
    let gateway = Gateway::start(&config);
    let trace = |args: &[&str]| output(&gateway, &[&["trace"], args].concat());
    assert_line(&trace(&[WEB]), &["ok:", "resolves"]);
    assert_line(
        &trace(&[WEB, "--client", "192.0.2.1"]),
        &["192.0.2.1 is outside server.allow"],
    );
    assert_line(
        &trace(&["web.service"]),
        &["in no zone. The zones are: consul."],
    );
    assert_line(
        &trace(&["10.0.0.1"]),
        &["1.0.0.10.in-addr.arpa PTR, in no zone"],
    );
    assert_line(&trace(&[WEB, "AAAA"]), &["exists, but has no AAAA record"]);
    assert_line(
        &trace(&["missing.service.consul"]),
        &["to do:", "add [zones.consul]"],
    );
    backend.script(|request| {
        request.answer([record(
            &request.name,
            0,
            RData::CNAME(CNAME(name("db.example"))),
        )])
    });
    assert_line(
        &trace(&["db.service.consul"]),
        &["CNAME whose target was not resolved"],
    );

    assert_line(
        &complaint(&gateway, &["trace", "web..consul"]),
        &["empty label"],
    );
    assert_line(
        &complaint(&gateway, &["trace", WEB, "AAA"]),
        &["expected a record type"],
    );
}

#[test]
fn backends_are_traced_without_a_gateway() {
    let [alive, dead] = Backend::several();
    dead.kill();
    let gateway = Gateway::new(&zone("consul", &[alive.addr, dead.addr]));
    let finished = gateway.cli(&["trace", WEB]);
    assert_line(&finished.stderr, &["no gateway is listening"]);
    assert_line(
        &finished.stdout,
        &[
            &alive.addr.to_string(),
            "good",
            &format!("A {}", address_of(WEB)),
        ],
    );
    assert_line(
        &finished.stdout,
        &[&dead.addr.to_string(), "down", "the port is closed"],
    );
    assert_line(
        &finished.stdout,
        &[
            "problem:",
            "The gateway does not answer",
            &gateway.addr.to_string(),
        ],
    );
}

#[test]
fn hostile_names_and_records_stay_text() {
    let backend = Backend::start();
    backend.script(|request| {
        let owner = request.message.queries[0].name.clone();
        let text = RData::TXT(TXT::try_new([HOSTILE_LABEL.to_vec()].into_iter()).unwrap());
        let alias = RData::CNAME(CNAME(owner.clone()));
        request.answer([text, alias].map(|data| Record::from_rdata(owner.clone(), 0, data)))
    });
    let gateway = gateway_before(&[&backend]);
    let shown = HOSTILE_NAME.to_lowercase();

    let text = output(&gateway, &["trace", HOSTILE_NAME, "TXT"]);
    assert_line(&text, &[&format!("CNAME {shown}")]);
    assert_line(&text, &[r"TXT \u{1b}[2J"]);
    assert_eq!(
        backend.requests()[0].message.queries[0].name,
        hostile_query().queries[0].name
    );

    let json: Value =
        serde_json::from_str(&output(&gateway, &["trace", HOSTILE_NAME, "TXT", "--json"])).unwrap();
    assert_eq!(
        (&json["name"], &json["type"]),
        (&json!(shown), &json!("TXT"))
    );
    assert_eq!(
        json["backends"][0]["answer"]["records"],
        json["gateway"]["answer"]["records"]
    );
    assert_harmless(json["gateway"]["answer"]["records"][1].as_str().unwrap());
    assert_harmless(&gateway.log());
}
