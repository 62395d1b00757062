//! Consul trims a large answer without saying so. The gateway must not.

use std::collections::HashSet;

use serde_json::json;

use crate::gateway_and_consul;
use crate::support::*;

const INSTANCES: usize = 120;
const BIG: &str = "big.service.consul";

fn big_service(more: &str) -> (Gateway, Consul) {
    let (gateway, consul) = gateway_and_consul(more);
    for index in 1..=INSTANCES {
        consul.register(
            "big",
            &format!("node-{index:03}"),
            &format!("10.2.0.{index}"),
            &[],
        );
    }
    (gateway, consul)
}

fn offering(mut message: Message, size: Option<u16>) -> Message {
    message.edns = message
        .edns
        .take()
        .zip(size)
        .map(|(mut edns, size)| edns.set_max_payload(size).clone());
    message
}

fn ask_offering(client: Client, qtype: RecordType, size: Option<u16>) -> Reply {
    client.send(&offering(query(BIG, qtype), size))
}

fn distinct_answers(reply: &Reply) -> HashSet<String> {
    let answers: HashSet<_> = reply.answers.iter().map(Record::to_string).collect();
    assert_eq!(
        answers.len(),
        reply.answers.len(),
        "a record is repeated: {reply:?}"
    );
    answers
}

#[test]
fn all_records_or_tc_with_as_many_as_fit() {
    if !require(&["consul"]) {
        return;
    }
    for (setting, cap) in [("", u16::MAX), ("[server]\nmax_udp_size = 1232", 1232)] {
        let (gateway, consul) = big_service(setting);
        // An SRV record's target, node-NNN.node.dc1.consul, is never compressed.
        for (qtype, record_size) in [(RecordType::A, 16), (RecordType::SRV, 44)] {
            let all = distinct_answers(&consul.client(Transport::Tcp).ask(BIG, qtype));
            assert_eq!(all.len(), INSTANCES);

            for offered in [None, Some(512), Some(1232), Some(4096), Some(8192)] {
                let context = format!("{qtype}, offering {offered:?}, capped at {cap}");
                let whole = ask_offering(gateway.tcp(), qtype, offered);
                assert!(
                    distinct_answers(&whole) == all && !whole.truncation,
                    "{context}, over TCP: {whole:?}"
                );
                assert_eq!(
                    whole.additionals.len(),
                    if qtype == RecordType::SRV {
                        INSTANCES
                    } else {
                        0
                    }
                );

                let reply = ask_offering(gateway.udp(), qtype, offered);
                let room = usize::from(offered.unwrap_or(512).min(cap));
                let answers = distinct_answers(&reply);
                assert!(
                    reply.bytes.len() <= room && answers.is_subset(&all),
                    "{context}: {reply:?}"
                );
                assert_eq!(reply.edns.is_some(), offered.is_some(), "{context}");
                assert_eq!(reply.truncation, answers != all, "{context}: {reply:?}");
                let is_full = reply.bytes.len() + record_size > room;
                assert!(
                    answers == all || is_full,
                    "{context}: another record would fit: {reply:?}"
                );
            }
        }
    }
}

/// At 4,096 bytes, Consul drops the 22nd of these records and every TXT record, which leaves a small answer.
#[test]
fn srv_records_of_nodes_with_metadata_are_all_there_at_every_size() {
    if !require(&["consul"]) {
        return;
    }
    let (gateway, consul) = gateway_and_consul("");
    let mut small_but_trimmed = false;
    for count in 1..=40 {
        let meta =
            json!({ "zone": "europe-west1-b", "rack": "r12", "role": "web", "image": "2024-05" });
        let (node, address, service) = (
            format!("node-{count:03}"),
            format!("10.2.0.{count}"),
            json!({ "Service": "big" }),
        );
        let entry =
            json!({ "Node": node, "Address": address, "NodeMeta": meta, "Service": service });
        consul.api("PUT", "/v1/catalog/register", entry);

        let whole = gateway.tcp().ask(BIG, RecordType::SRV);
        assert_eq!(
            (distinct_answers(&whole).len(), whole.truncation),
            (count, false)
        );
        let reply = gateway.udp().ask(BIG, RecordType::SRV);
        assert!(
            reply.truncation || reply.answers.len() == count,
            "{count} nodes: {reply:?}"
        );

        let theirs = ask_offering(consul.client(Transport::Udp), RecordType::SRV, Some(4096));
        small_but_trimmed |=
            theirs.answers.len() < count && theirs.bytes.len() < 2048 && !theirs.truncation;
    }
    assert!(small_but_trimmed, "no size showed the case");
}

#[test]
fn dig_follows_tc_to_the_whole_answer() {
    if !require(&["consul", "dig"]) {
        return;
    }
    let (gateway, _consul) = big_service("");
    for qtype in ["A", "SRV"] {
        let printed = dig(&[], gateway.addr, &["+short", BIG, qtype]);
        assert_eq!(
            printed.lines().collect::<HashSet<_>>().len(),
            INSTANCES,
            "{printed}"
        );
    }
}

#[test]
fn the_subset_setting_gives_each_client_its_own_lasting_part_and_no_tc() {
    if !require(&["consul"]) {
        return;
    }
    let (gateway, consul) = big_service("oversize = 'subset'");
    let other_gateway =
        Gateway::start(&(zone("consul", &[consul.dns()]) + "oversize = 'subset'\nmin_ttl = '60s'"));
    let clients: Vec<_> = (0..12).map(|_| Loopback::reserve()).collect();
    for qtype in [RecordType::A, RecordType::SRV] {
        let part = |gateway: &Gateway, client: &Loopback| {
            let reply = ask_offering(gateway.udp().source(client.ip), qtype, None);
            assert!(
                !reply.truncation && !reply.answers.is_empty() && reply.bytes.len() <= 512,
                "{reply:?}"
            );
            distinct_answers(&reply)
        };
        let mut seen = HashSet::new();
        for client in &clients {
            let first = part(&gateway, client);
            for gateway in [&gateway, &other_gateway, &other_gateway] {
                assert_eq!(part(gateway, client), first, "{qtype}");
            }
            seen.extend(first);
        }
        assert!(
            seen.len() > INSTANCES / 3,
            "{qtype}: only {} instances were ever given",
            seen.len()
        );
        assert_eq!(gateway.tcp().ask(BIG, qtype).answers.len(), INSTANCES);
    }
}

#[test]
fn a_large_answer_that_arrives_whole_is_not_fetched_again() {
    if !require(&["consul"]) {
        return;
    }
    let (_, consul) = big_service("");
    let (gateway, [relay]) = Gateway::with_backends("");
    let consul_dns = consul.dns();
    relay.script(move |request| {
        let reply = Client::new(request.transport, consul_dns).send(&request.message);
        Response::packets([reply.bytes])
    });
    let reply = gateway.tcp().ask(BIG, RecordType::SRV);
    assert_eq!((reply.answers.len(), reply.truncation), (INSTANCES, false));
    assert_eq!(relay.tcp_accepted(), 0);
}

#[test]
fn an_answer_beyond_the_largest_datagram_is_completed_over_tcp() {
    if !require(&["consul"]) {
        return;
    }
    let (gateway, consul) = gateway_and_consul("");
    // Each node's TXT record adds 250 bytes.
    let meta = json!({ "note": "x".repeat(230) });
    for index in 1..=INSTANCES {
        let (node, address) = (format!("node-{index:03}"), format!("10.2.0.{index}"));
        let entry = json!({ "Node": node, "Address": address, "NodeMeta": meta, "Service": { "Service": "big" } });
        consul.api("PUT", "/v1/catalog/register", entry);
    }
    let reply = gateway.tcp().ask(BIG, RecordType::SRV);
    assert!(reply.bytes.len() > dnsgate::engine::MAX_UPSTREAM_DATAGRAM);
    assert_eq!(
        (
            reply.answers.len(),
            reply.additionals.len(),
            reply.truncation
        ),
        (INSTANCES, 2 * INSTANCES, false)
    );
}

#[test]
fn a_relay_that_offers_consul_a_smaller_buffer_loses_no_record() {
    if !require(&["consul"]) {
        return;
    }
    let (_, consul) = big_service("");
    // Trimming drops each node's TXT records, and leaves the buffer far from full.
    let meta = json!({ "rack": "a-12", "zone": "europe-west1-b", "image": "debian-12", "owner": "platform" });
    for index in 1..=8 {
        let (node, address) = (format!("few-{index}"), format!("10.3.0.{index}"));
        let entry = json!({ "Node": node, "Address": address, "NodeMeta": meta, "Service": { "Service": "few" } });
        consul.api("PUT", "/v1/catalog/register", entry);
    }
    for offered in [None, Some(512), Some(1232), Some(4096)] {
        let (gateway, [relay]) = Gateway::with_backends("");
        let consul_dns = consul.dns();
        relay.script(move |request| {
            let reply = Client::new(request.transport, consul_dns)
                .send(&offering(request.message.clone(), offered));
            Response::packets([reply.bytes])
        });
        for (qname, instances) in [(BIG, INSTANCES), ("few.service.consul", 8)] {
            for qtype in [RecordType::A, RecordType::SRV] {
                let reply = gateway.tcp().ask(qname, qtype);
                let context = format!("{qname} {qtype}, offering {offered:?}");
                assert_eq!(
                    (reply.answers.len(), reply.truncation),
                    (instances, false),
                    "{context}"
                );
            }
        }
    }
}
