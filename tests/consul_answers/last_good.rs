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
fn never_stale_fails_a_listed_service_and_what_leads_to_it() {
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
}
