//! What the last good answers are once a real server has changed and then gone away.

use std::net::IpAddr;

use hickory_proto::op::Edns;

use super::*;

const PRIMARY: [(&str, RecordType); 4] = [
    ("master.pg.service.consul", RecordType::A),
    ("master.pg.service.dc1.consul", RecordType::A),
    ("master.pg.service.consul", RecordType::SRV),
    ("_pg._master.service.consul", RecordType::SRV),
];

fn set_primary(consul: &Consul, primary: u8) {
    for host in [primary, 3 - primary] {
        let tag = if host == primary { "master" } else { "replica" };
        consul.register(
            "pg",
            &format!("pg-{host}"),
            &format!("10.9.0.{host}"),
            &[tag],
        );
    }
}

/// Those of SRV records are in the additional section.
fn addresses(gateway: &Gateway, (name, qtype): (&str, RecordType)) -> Vec<IpAddr> {
    let reply = gateway.udp().ask(name, qtype);
    reply
        .all_sections()
        .filter_map(|record| record.data.ip_addr())
        .collect()
}

fn host(number: u8) -> Vec<IpAddr> {
    vec![[10, 9, 0, number].into()]
}

fn stored(gateway: &Gateway) -> String {
    run_ok(&mut gateway.command(&["cache", "list", "--json"]))
}

#[test]
fn a_tag_that_moves_while_nobody_asks_is_right_in_every_spelling() {
    if !require(&["consul"]) {
        return;
    }
    let mut consul = Consul::dev(json!({}));
    set_primary(&consul, 1);
    let gateway = watched::gateway_watching(&consul, "");
    for question in PRIMARY {
        assert_eq!(addresses(&gateway, question), host(1));
    }
    wait_until("the service to be watched", || {
        gateway.metric("dnsgate_watch_services", &[]) == 1.0
    });
    set_primary(&consul, 2);
    wait_until("four answers without the old primary", || {
        let stored = stored(&gateway);
        !stored.contains("10.9.0.1")
            && !stored.contains("pg-1")
            && stored.matches("\"age_seconds\"").count() == 4
    });
    consul.kill();
    for question in PRIMARY {
        assert_eq!(addresses(&gateway, question), host(2), "{question:?}");
    }
}

#[test]
fn a_removal_seen_once_is_gone_from_every_spelling_and_flag_even_after_a_crash() {
    if !require(&["consul"]) {
        return;
    }
    let (mut gateway, mut consul) = gateway_and_consul("");
    set_primary(&consul, 1);
    consul.register("web", "web-1", "10.9.0.7", &[]);
    let plain = ("pg.service.consul", RecordType::A);
    for question in PRIMARY.into_iter().chain([plain]) {
        assert!(!addresses(&gateway, question).is_empty());
    }
    assert_eq!(
        addresses(&gateway, ("web.service.consul", RecordType::A)),
        host(7)
    );
    // A flush of something else saves all of that.
    run_ok(&mut gateway.command(&["cache", "flush", "other.service.consul"]));

    consul.deregister("pg-1");
    consul.deregister("pg-2");
    wait_until("the removal", || {
        gateway.udp().ask(plain.0, plain.1).rcode() == ResponseCode::NXDomain
    });
    consul.kill();
    let changes = gateway.dir().join("state/answers.changes");
    wait_until("the removal to be saved", || {
        let saved = std::fs::read(&changes).unwrap_or_default();
        saved.windows(7).any(|bytes| bytes == b"_master")
    });
    for moment in ["before the crash", "after it"] {
        for question in PRIMARY.into_iter().chain([plain]) {
            assert!(
                addresses(&gateway, question).is_empty(),
                "{question:?} {moment}"
            );
        }
        let mut flagged = query("web.service.consul", RecordType::A);
        flagged.metadata.recursion_desired = false;
        flagged.metadata.checking_disabled = true;
        flagged
            .edns
            .get_or_insert_with(Edns::new)
            .set_dnssec_ok(true);
        assert_eq!(
            gateway.udp().send(&flagged).addresses(),
            host(7),
            "{moment}"
        );
        gateway.spawn();
        gateway.wait_live();
    }
}

#[test]
fn never_stale_fails_a_listed_service_and_what_leads_to_it_and_trace_says_so() {
    if !require(&["consul"]) {
        return;
    }
    let (gateway, mut consul) = gateway_and_consul("never_stale = [\"PG*\"]\n");
    set_primary(&consul, 1);
    consul.register("web", "web-1", "10.9.0.7", &[]);
    consul.register("orders", "orders-1", "master.pg.service.consul", &[]);
    let [web, chained] =
        ["web.service.consul", "orders.service.consul"].map(|it| (it, RecordType::A));
    assert_eq!(
        [PRIMARY[0], chained, web].map(|it| addresses(&gateway, it)),
        [host(1), host(1), host(7)]
    );
    consul.kill();
    wait_until("pg to fail", || addresses(&gateway, PRIMARY[0]).is_empty());
    assert_eq!(
        [chained, web].map(|it| addresses(&gateway, it)),
        [vec![], host(7)]
    );
    for (name, is_listed) in [(PRIMARY[0].0, true), (web.0, false)] {
        let trace = gateway.cli(&["trace", name]);
        assert_eq!(trace.stdout.contains("never_stale"), is_listed, "{trace}");
    }
}

#[test]
fn the_empty_answers_for_made_up_nodes_push_out_no_service() {
    if !require(&["consul"]) {
        return;
    }
    let (gateway, mut consul) = gateway_and_consul("[cache]\nsize = \"1MiB\"\n");
    consul.register("web", "web-1", "10.9.0.7", &[]);
    let ask = |name: &str, qtype| gateway.udp().ask(name, qtype).rcode();
    let types = [RecordType::AAAA, RecordType::A];
    assert_eq!(
        types.map(|qtype| ask("web.service.consul", qtype)),
        [ResponseCode::NoError; 2]
    );
    for number in 0..2500 {
        assert_eq!(
            ask(&format!("junk-{number}.node.consul"), RecordType::SRV),
            ResponseCode::NoError
        );
    }
    assert!(
        gateway.status()["cache"]["names"].as_u64() < Some(2500),
        "the cache was never full"
    );
    consul.kill();
    assert_eq!(
        types.map(|qtype| ask("web.service.consul", qtype)),
        [ResponseCode::NoError; 2]
    );
}

/// Changes the service's check, waits for all its answers to be fetched again, and then asks for them in an outage.
fn assert_all_outlast_a_wake_up(mut consul: Consul, questions: &[(&str, RecordType)]) {
    let gateway = watched::gateway_watching(&consul, "");
    let refreshes = || gateway.metric("dnsgate_refreshes_total", &[]);
    wait_until("the service to be watched", || {
        assert!(!addresses(&gateway, questions[0]).is_empty());
        gateway.metric("dnsgate_watch_services", &[]) == 1.0
    });
    for &question in questions {
        assert!(!addresses(&gateway, question).is_empty());
    }
    let before = refreshes();
    consul.register("web", "web-1", "10.9.0.1", &["new"]);
    wait_until("every answer to be fetched again, and to be of use", || {
        refreshes() >= before + questions.len() as f64
            && gateway.metric("dnsgate_flights_active", &[]) == 0.0
            && stored(&gateway).matches("\"age_seconds\"").count() == questions.len()
    });
    consul.kill();
    for &question in questions {
        assert!(!addresses(&gateway, question).is_empty(), "{question:?}");
    }
}

#[test]
fn a_sample_under_a_record_limit_ends_no_other_spelling() {
    if !require(&["consul"]) {
        return;
    }
    let consul = Consul::dev(json!({ "dns_config": { "a_record_limit": 1 } }));
    (1..=6).for_each(|n| consul.register("web", &format!("web-{n}"), &format!("10.9.0.{n}"), &[]));
    assert_all_outlast_a_wake_up(
        consul,
        &[
            ("web.service.consul", RecordType::SRV),
            ("_web._tcp.service.consul", RecordType::SRV),
            ("web.service.consul", RecordType::A),
            ("web.service.dc1.consul", RecordType::A),
        ],
    );
}

#[test]
fn an_instance_with_a_host_name_is_not_taken_for_removed_from_the_addresses() {
    if !require(&["consul"]) {
        return;
    }
    let consul = Consul::dev(json!({}));
    consul.register("db", "db-1", "10.9.1.1", &[]);
    consul.register("web", "web-1", "10.9.0.1", &[]);
    consul.register("web", "web-2", "db.service.consul", &[]);
    let (gateway, srv) = (
        Gateway::start(&zone("consul", &[consul.dns()])),
        ("web.service.consul", RecordType::SRV),
    );
    assert_eq!(addresses(&gateway, srv).len(), 2);
    assert_eq!(
        addresses(&gateway, ("web.service.consul", RecordType::A)),
        host(1)
    );
    assert_eq!(stored(&gateway).matches("\"age_seconds\"").count(), 2);
    assert_eq!(gateway.metric("dnsgate_refreshes_total", &[]), 0.0);
}
