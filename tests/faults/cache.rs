//! Shared answers: coalescing and the cache, while backends are healthy.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use hickory_proto::rr::rdata::SRV;
use hickory_proto::rr::rdata::opt::{ClientSubnet, EdnsOption};

use crate::WEB;
use crate::support::*;

fn host(number: u8) -> IpAddr {
    Ipv4Addr::new(10, 0, 0, number).into()
}

#[test]
fn identical_questions_share_one_upstream_query_a_worker() {
    on_each_transport(|transport| {
        for setting in ["", "[cache]\nenabled = false"] {
            let (gateway, [backend]) = Gateway::with_backends(setting);
            backend.fault(Fault::Slow(Duration::from_millis(200)));
            let mut clients: Vec<_> = (0..200)
                .map(|_| gateway.client(transport).connect().unwrap())
                .collect();
            let queries: Vec<_> = (0..100)
                .flat_map(|_| [WEB, "WEB.service.consul"])
                .map(|qname| query(qname, RecordType::A))
                .collect();

            // Held still, the gateway meets all the queries together however slowly they are sent.
            gateway.signal("STOP");
            for (client, query) in clients.iter_mut().zip(&queries) {
                client.send(query).unwrap();
            }
            gateway.signal("CONT");
            for (client, query) in clients.iter_mut().zip(&queries) {
                let reply = client.receive().unwrap();
                assert_eq!(
                    (reply.id, reply.addresses()),
                    (query.id, vec![address_of(WEB)])
                );
                assert!(
                    reply.queries[0].name.eq_case(&query.queries[0].name),
                    "{reply:?}"
                );
            }
            assert!(
                backend.queries() <= 4,
                "{} upstream queries from 2 workers",
                backend.queries()
            );
        }
    });
}

#[test]
fn ttl_0_is_never_reused() {
    on_each_transport(|transport| {
        let (gateway, [backend]) = Gateway::with_backends("");
        for number in 0..100 {
            backend.script(move |request| request.addresses(0, [host(number)]));
            let reply = gateway.client(transport).ask(WEB, RecordType::A);
            assert_eq!(
                (reply.addresses(), reply.answers[0].ttl),
                (vec![host(number)], 0)
            );
        }
    });
}

/// How many of 20 like queries, after a first one, reach the backend.
fn repeats_forwarded(setting: &str, answer: fn(&Request) -> Message) -> usize {
    let (gateway, [backend]) = Gateway::with_backends(setting);
    backend.script(answer);
    let first = gateway.udp().ask(WEB, RecordType::A);
    let before = backend.queries();
    for transport in TRANSPORTS.repeat(10) {
        let reply = gateway.client(transport).ask(WEB, RecordType::A);
        assert_eq!(
            (reply.rcode(), &reply.answers, &reply.authorities),
            (first.rcode(), &first.answers, &first.authorities)
        );
    }
    backend.queries() - before
}

#[test]
fn negative_answers_are_stored_only_for_as_long_as_their_soa_says() {
    assert_eq!(
        repeats_forwarded("", |request| request.negative(ResponseCode::NXDomain, 300)),
        0
    );
    assert_eq!(
        repeats_forwarded("", |request| request.negative(ResponseCode::NoError, 300)),
        0
    );
    assert!(repeats_forwarded("", |request| request.negative(ResponseCode::NXDomain, 0)) >= 20);
    assert!(repeats_forwarded("", |request| request.reply(ResponseCode::NoError)) >= 20);
}

#[test]
fn min_ttl_reuses_ttl_0_answers() {
    assert_eq!(repeats_forwarded("min_ttl = '60s'", Request::healthy), 0);
}

#[test]
fn a_disabled_cache_reuses_nothing() {
    assert!(
        repeats_forwarded("[cache]\nenabled = false", |request| request
            .addresses(300, [host(1)]))
            >= 20
    );
}

/// The orders in which 200 queries get 20 stored records.
fn orders(transport: Transport, qname: &str, qtype: RecordType) -> (Vec<RData>, Vec<Vec<RData>>) {
    let data = |number: u8| match qtype {
        RecordType::SRV => RData::SRV(SRV::new(1, 1, number.into(), name("n.node.consul"))),
        _ => a_record(qname, 30, host(number)).data,
    };
    let given: Vec<_> = (0..20).map(data).collect();
    let (gateway, [backend]) = Gateway::with_backends("");
    let records: Vec<_> = given
        .iter()
        .map(|data| record(qname, 30, data.clone()))
        .collect();
    backend.script(move |request| request.answer(records.clone()));

    let replies = (0..200).map(|_| gateway.client(transport).ask(qname, qtype));
    let orders = replies
        .map(|reply| {
            reply
                .answers
                .iter()
                .map(|record| record.data.clone())
                .collect()
        })
        .collect();
    (given, orders)
}

#[test]
fn stored_addresses_and_srv_records_rotate() {
    on_each_transport(|transport| {
        for qtype in [RecordType::A, RecordType::SRV] {
            let (given, orders) = orders(transport, WEB, qtype);
            for order in &orders {
                assert!(
                    order.len() == 20 && given.iter().all(|data| order.contains(data)),
                    "{order:?}"
                );
            }
            let firsts: HashSet<_> = orders.iter().map(|order| &order[0]).collect();
            assert!(
                firsts.len() >= 15,
                "only {} {qtype} records ever came first",
                firsts.len()
            );
        }
    });
}

#[test]
fn prepared_queries_keep_their_order() {
    on_each_transport(|transport| {
        let (given, orders) = orders(transport, "near.query.consul", RecordType::A);
        assert!(orders.iter().all(|order| *order == given));
    });
}

#[test]
fn queries_that_differ_do_not_share_an_answer() {
    let (gateway, [backend]) = Gateway::with_backends("kind = 'dns'\nprobe = 'probe.consul'");
    let mut answered = 0;
    backend.script(move |request| {
        answered += 1;
        request.addresses(300, [host(answered)])
    });
    let with = |edit: &dyn Fn(&mut Message)| {
        let mut message = query(WEB, RecordType::A);
        edit(&mut message);
        message
    };
    let queries = [
        with(&|_| {}),
        with(&|message| message.queries[0].query_type = RecordType::ANY),
        with(&|message| message.metadata.checking_disabled = true),
        with(&|message| _ = message.edns.as_mut().unwrap().set_dnssec_ok(true)),
    ];
    let answers: HashSet<_> = queries
        .iter()
        .map(|query| gateway.udp().send(query).addresses())
        .collect();
    assert_eq!(answers.len(), queries.len(), "{answers:?}");
}

#[test]
fn clients_in_different_subnets_do_not_share_a_prepared_query() {
    let (gateway, [backend]) = Gateway::with_backends("client_subnet = true");
    backend.script(|request| {
        let options = &request.message.edns.as_ref().unwrap().options().options;
        let subnets = options.iter().filter_map(|(_, option)| match option {
            EdnsOption::Subnet(subnet) => Some(subnet.addr()),
            _ => None,
        });
        request.addresses(300, subnets)
    });
    for transport in TRANSPORTS {
        for network in [[10, 1, 0, 0], [10, 2, 0, 0]].map(IpAddr::from) {
            let mut query = query("near.query.consul", RecordType::A);
            query
                .edns
                .as_mut()
                .unwrap()
                .options_mut()
                .insert(EdnsOption::Subnet(ClientSubnet::new(network, 24, 0)));
            assert_eq!(
                gateway.client(transport).send(&query).addresses(),
                [network]
            );
        }
    }
}

#[test]
fn a_flood_of_new_names_does_not_evict_the_busy_ones() {
    let (gateway, [backend]) = Gateway::with_backends("[cache]\nsize = '1MiB'");
    // Large answers fill the cache with few names.
    backend.script(|request| request.opaque(300, 3000));
    let ask = |qname: String| assert_eq!(gateway.tcp().ask(&qname, OPAQUE).answers.len(), 1);
    let ask_busy_names = || (0..20).for_each(|index| ask(format!("busy{index}.service.consul")));
    (0..5).for_each(|_| ask_busy_names());
    (0..1000).map(Load::new_names()).for_each(ask);

    let before = backend.queries();
    ask_busy_names();
    assert_eq!(backend.queries(), before);
    let bytes = gateway.metric("dnsgate_cache_used_bytes", &[]);
    assert!(
        (100_000.0..=1_048_576.0).contains(&bytes),
        "{bytes} bytes stored"
    );
}

#[test]
fn a_name_goes_to_one_worker_whatever_its_letter_case_or_client_port() {
    for (steered, expected) in [(true, 1..=1), (false, 2..=4)] {
        let settings = format!(
            "{}[server]\nworkers = 4\nsteer_by_name = {steered}",
            crate::LONG_DEADLINE
        );
        let (gateway, [backend]) = Gateway::with_backends(&settings);
        backend.script(|request| Response::after(Duration::from_secs(2), request.healthy()));
        let spelling = |index: usize| {
            if index.is_multiple_of(2) {
                WEB.to_owned()
            } else {
                WEB.to_uppercase()
            }
        };
        Load::of(40, gateway.udp(), 1000, spelling)
            .finish()
            .assert_all(Outcome::is_right);
        let flights = gateway.metric("dnsgate_flights_total", &[]) as usize;
        assert!(
            expected.contains(&flights),
            "{flights} flights with steer_by_name = {steered}"
        );
    }
}
