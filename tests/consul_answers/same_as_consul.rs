//! Each form of lookup gives what Consul gives when asked directly.

use hickory_proto::rr::RecordType::{A, AAAA, ANY, MX, NS, SOA, SRV, TXT};
use serde_json::json;

use crate::support::ResponseCode::{NXDomain, NoError, ServFail};
use crate::support::*;
use crate::{gateway_and_consul, prepare_query};

const RECURSION_AVAILABLE: u8 = 0x80;

/// Sorted, because Consul shuffles, and without the SOA's serial, which is its clock.
fn sections(reply: &Reply) -> [Vec<String>; 3] {
    [&reply.answers, &reply.authorities, &reply.additionals].map(|records| {
        let mut records = records.clone();
        for record in &mut records {
            record.name = record.name.to_lowercase();
            if let RData::SOA(soa) = &mut record.data {
                soa.serial = 0;
            }
        }
        let mut lines: Vec<_> = records.iter().map(Record::to_string).collect();
        lines.sort();
        lines
    })
}

#[test]
fn every_form_of_lookup() {
    if !require(&["consul"]) {
        return;
    }
    let (gateway, consul) = gateway_and_consul("");
    consul.register("web", "web-1", "10.1.0.1", &["v1", "eu.west"]);
    consul.register("web", "web-2", "10.1.0.2", &["v2"]);
    consul.register("six", "six-1", "fd00:1::6", &[]);
    consul.register("hosted", "hosted-1", "db.example.test", &[]);
    prepare_query(
        &consul,
        "stable",
        json!({ "Service": "web", "Tags": ["v1"] }),
    );

    for (qname, qtype, rcode, answers) in [
        ("web.service.consul", A, NoError, 2),
        ("web.service.dc1.consul", A, NoError, 2),
        ("WeB.sErViCe.Dc1.CoNsUl", A, NoError, 2),
        ("web.service.consul", ANY, NoError, 2),
        ("web.service.consul", AAAA, NoError, 0),
        ("web.service.consul", MX, NoError, 0),
        ("six.service.consul", AAAA, NoError, 1),
        ("web.service.consul", SRV, NoError, 2),
        ("six.service.consul", SRV, NoError, 1),
        ("v2.web.service.consul", A, NoError, 1),
        ("eu.west.web.service.consul", A, NoError, 1),
        ("_web._tcp.service.consul", SRV, NoError, 2),
        ("_web._v1.service.dc1.consul", SRV, NoError, 1),
        ("_web._tcp.consul", SRV, NoError, 2),
        ("web-1.node.consul", A, NoError, 1),
        ("web-1.node.dc1.consul", TXT, NoError, 0),
        ("0a010001.addr.dc1.consul", A, NoError, 1),
        ("stable.query.consul", A, NoError, 1),
        ("stable.query.consul", SRV, NoError, 1),
        ("hosted.service.consul", A, NoError, 1),
        ("consul", SOA, NoError, 1),
        ("consul", NS, NoError, 1),
        ("nothing.service.consul", A, NXDomain, 0),
        ("v9.web.service.consul", A, NXDomain, 0),
        ("nobody.node.consul", A, NXDomain, 0),
    ] {
        for transport in TRANSPORTS {
            let theirs = consul.client(transport).ask(qname, qtype);
            let ours = gateway.client(transport).ask(qname, qtype);
            let context = format!("{qname} {qtype} over {transport:?}");
            assert_eq!(
                (ours.rcode(), ours.answers.len()),
                (rcode, answers),
                "{context}: {ours:?}"
            );
            assert_eq!(sections(&ours), sections(&theirs), "{context}");
            // Some resolvers skip a server that does not offer recursion.
            assert_eq!(
                ours.bytes[2..4],
                [theirs.bytes[2], theirs.bytes[3] | RECURSION_AVAILABLE],
                "the flags and the rcode of {context}"
            );
        }
    }
}

#[test]
fn a_change_in_the_catalog_shows_in_the_next_answer() {
    if !require(&["consul", "dig"]) {
        return;
    }
    let (gateway, consul) = gateway_and_consul("");
    for (option, address) in [("+notcp", "10.1.0.1"), ("+tcp", "10.1.0.2")] {
        consul.register("web", "web-1", address, &[]);
        assert_eq!(
            dig(&[], gateway.addr, &[option, "+short", "web.service.consul"]).trim(),
            address
        );
        consul.deregister("web-1");
        let printed = dig(&[], gateway.addr, &[option, "web.service.consul"]);
        assert!(printed.contains("status: NXDOMAIN"), "{printed}");
    }
}

#[test]
fn a_mistyped_datacenter_fails_alone() {
    if !require(&["consul"]) {
        return;
    }
    let (gateway, consul) = gateway_and_consul("");
    consul.register(
        "web",
        "web-1",
        &address_of("web.service.consul").to_string(),
        &[],
    );
    for client in TRANSPORTS.map(|transport| gateway.client(transport)) {
        for _ in 0..20 {
            // Which of the two depends on Consul's version.
            let rcode = client.ask("web.service.dc9.consul", A).rcode();
            assert!(matches!(rcode, ServFail | NXDomain), "{rcode}");
        }
        client.assert_resolves("web.service.consul");
    }
    assert_eq!(gateway.blames(), 0);
}
