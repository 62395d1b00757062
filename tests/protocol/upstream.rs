//! How the gateway talks to a backend, and which replies it believes.

use std::collections::HashSet;
use std::net::UdpSocket;
use std::time::Duration;

use crate::support::*;

fn forged(request: &Request) -> Message {
    request.addresses(0, [address_of("forged")])
}

#[test]
fn only_the_matching_reply_counts_and_only_once() {
    on_each_transport(|transport| {
        let (gateway, [backend]) = Gateway::with_backends("");
        backend.script(|request| {
            let (mut wrong_id, mut wrong_type) = (forged(request), forged(request));
            wrong_id.metadata.id ^= 0x5555;
            wrong_type.queries[0].query_type = RecordType::AAAA;
            let [wrong_id, wrong_name, wrong_type, whole, right] = [
                wrong_id,
                request.other_question(),
                wrong_type,
                forged(request),
                request.healthy(),
            ]
            .map(|message| message.to_vec().unwrap());
            let cut_short = whole[..whole.len() - 13].to_vec();
            Response::packets([
                wrong_id,
                wrong_name,
                wrong_type,
                request.garbage(),
                cut_short,
                right.clone(),
                right,
            ])
        });

        // A second copy of one reply would be read as the reply to the next query.
        let mut connection = gateway.client(transport).connect().unwrap();
        for qname in (0..10).map(Load::new_names()) {
            let query = query(&qname, RecordType::A);
            connection.send(&query).unwrap();
            let reply = connection.receive().unwrap();
            assert_eq!(
                (reply.id, reply.addresses()),
                (query.id, vec![address_of(&qname)]),
                "{reply:?}"
            );
        }
    });
}

#[test]
fn a_reply_from_another_address_is_ignored() {
    let (gateway, [backend]) = Gateway::with_backends("");
    let stranger = Loopback::reserve();
    let socket = UdpSocket::bind(stranger.port(Backend::PORT)).unwrap();
    backend.script(move |request| {
        socket
            .send_to(&forged(request).to_vec().unwrap(), request.source)
            .unwrap();
        Response::after(Duration::from_millis(20), request.healthy())
    });
    gateway.udp().assert_resolves("web.service.consul");
    gateway.tcp().assert_resolves("web.service.consul");
}

#[test]
fn upstream_ids_are_unrelated_to_the_client_and_to_each_other() {
    let (gateway, [backend]) = Gateway::with_backends("");
    for qname in (0..200).map(Load::new_names()) {
        let mut query = query(&qname, RecordType::A);
        query.metadata.id = 7;
        assert_eq!(gateway.udp().send(&query).addresses(), [address_of(&qname)]);
    }
    let requests = backend.requests();
    let steps: HashSet<_> = requests
        .windows(2)
        .map(|two| two[1].message.id.wrapping_sub(two[0].message.id))
        .collect();
    assert!(
        steps.len() > 180,
        "only {} different steps between ids",
        steps.len()
    );
    let ports: HashSet<_> = requests
        .iter()
        .map(|request| request.source.port())
        .collect();
    assert!(ports.len() > 1, "every query came from one port");
}

/// Sends the gateway to TCP for every answer.
fn only_over_tcp(request: &Request) -> Message {
    if request.transport == Transport::Tcp {
        request.healthy()
    } else {
        request.truncated()
    }
}

#[test]
fn a_backend_may_close_its_connection_after_some_queries() {
    on_each_transport(|transport| {
        // Consul's limit, and one that the gateway cannot foresee.
        for (limit, most_connections) in [(128, 30), (3, 300)] {
            let (gateway, [backend]) = Gateway::with_backends("");
            backend.script(only_over_tcp);
            backend.limit_tcp(limit, TIME_LIMIT);
            for qname in (0..300).map(Load::new_names()) {
                gateway.client(transport).assert_resolves(&qname);
            }
            let connections = backend.tcp_accepted();
            assert!(
                (3..most_connections).contains(&connections),
                "{connections} connections for 300 queries"
            );
            assert_eq!(gateway.blames(), 0);
        }
    });
}

#[test]
fn a_backend_may_close_an_idle_connection() {
    on_each_transport(|transport| {
        let (gateway, [backend]) = Gateway::with_backends("");
        backend.script(only_over_tcp);
        backend.limit_tcp(usize::MAX, Duration::from_millis(300));
        for qname in (0..8).map(Load::new_names()) {
            gateway.client(transport).assert_resolves(&qname);
            wait_until("the backend to close its connections", || {
                backend.tcp_open() == 0
            });
        }
        assert_eq!(gateway.blames(), 0);
    });
}

#[test]
fn a_resolver_that_rejects_edns_is_asked_without_and_that_is_remembered() {
    let replies: [fn(&Request) -> Vec<u8>; 3] = [
        |request| request.reply(ResponseCode::FormErr).to_vec().unwrap(),
        |request| request.reply(ResponseCode::NotImp).to_vec().unwrap(),
        |request| [&request.message.id.to_be_bytes()[..], &[0x81, 1], &[0; 8]].concat(),
    ];
    for (rejection, rejects_probes) in replies
        .into_iter()
        .flat_map(|reply| [(reply, true), (reply, false)])
    {
        let backend = Backend::start();
        let script = move |request: &Request| match request.message.edns {
            Some(_) => Response::packets([rejection(request)]),
            None if request.name.starts_with("large") => only_over_tcp(request).into(),
            None => request.healthy().into(),
        };
        if rejects_probes {
            backend.script_all(script)
        } else {
            backend.script(script)
        }
        let gateway = Gateway::start(
            &(zone("corp.test", &[backend.addr]) + "kind = 'dns'\n[server]\nworkers = 1"),
        );
        for qname in ["a.corp.test", "b.corp.test", "large.corp.test"] {
            gateway.udp().assert_resolves(qname);
        }
        let with_edns = backend
            .requests()
            .into_iter()
            .filter(|request| request.message.edns.is_some());
        assert!(
            with_edns
                .clone()
                .all(|request| request.name == "a.corp.test")
        );
        assert_eq!(with_edns.count() == 0, rejects_probes);
        assert_eq!(gateway.blames(), 0);
    }
}

#[test]
fn a_formerr_that_edns_did_not_cause_leaves_edns_on() {
    let (gateway, [backend]) = Gateway::with_backends("kind = 'dns'\n[server]\nworkers = 1");
    backend.script(|request| match request.name.as_str() {
        "odd.consul" => request.reply(ResponseCode::FormErr),
        _ => request.healthy(),
    });
    assert_eq!(
        gateway.udp().ask("odd.consul", RecordType::A).rcode(),
        ResponseCode::ServFail
    );
    gateway.udp().assert_resolves("web.consul");
    assert!(backend.requests().last().unwrap().message.edns.is_some());
}
