//! An answer is whole, or it has TC.

use std::net::{IpAddr, Ipv4Addr};

use crate::support::*;

fn many_addresses(request: &Request) -> Message {
    request.addresses(
        0,
        (0..100).map(|host| IpAddr::from(Ipv4Addr::new(10, 0, 0, host))),
    )
}

fn query_offering(size: Option<u16>) -> Message {
    let mut message = query("web.service.consul", RecordType::A);
    match size {
        Some(size) => _ = message.edns.as_mut().unwrap().set_max_payload(size),
        None => message.edns = None,
    }
    message
}

#[test]
fn a_query_without_opt_gets_no_opt_and_at_most_512_bytes() {
    let (gateway, [backend]) = Gateway::with_backends("");
    for client in TRANSPORTS.map(|transport| gateway.client(transport)) {
        let reply = client.send(&query_offering(None));
        assert_eq!(
            (reply.answers.len(), reply.edns.is_some(), reply.truncation),
            (1, false, false),
            "{reply:?}"
        );
    }

    backend.script(many_addresses);
    let reply = gateway.udp().send(&query_offering(None));
    assert!(
        reply.bytes.len() <= 512 && reply.truncation && reply.edns.is_none(),
        "{reply:?}"
    );
    let reply = gateway.tcp().send(&query_offering(None));
    assert_eq!(
        (reply.answers.len(), reply.edns.is_some(), reply.truncation),
        (100, false, false),
        "{reply:?}"
    );
}

#[test]
fn a_query_with_opt_gets_one_even_if_the_backend_sends_none() {
    let (gateway, [backend]) = Gateway::with_backends("");
    backend.script(|request| {
        let mut reply = request.healthy();
        reply.edns = None;
        reply
    });
    for client in TRANSPORTS.map(|transport| gateway.client(transport)) {
        let reply = client.send(&query_offering(Some(1232)));
        assert!(
            reply.edns.is_some() && reply.answers.len() == 1,
            "{reply:?}"
        );
    }
}

#[test]
fn a_client_gets_what_it_offers_unless_it_is_a_cloud_forwarder_or_there_is_a_cap() {
    for (setting, cap, whole) in [
        ("", 65_507, true),
        ("[server]\ncloud_ranges = ['127.0.0.0/8']", 1232, false),
        ("[server]\nmax_udp_size = 1232", 1232, false),
        (
            "[server]\nmax_udp_size = 8192\ncloud_ranges = ['127.0.0.0/8']",
            8192,
            true,
        ),
    ] {
        let (gateway, [backend]) = Gateway::with_backends(setting);
        backend.script(many_addresses);
        let reply = gateway.udp().send(&query_offering(Some(u16::MAX)));
        assert!(reply.bytes.len() <= cap, "{reply:?}");
        assert_eq!(
            (reply.answers.len() == 100, reply.truncation),
            (whole, !whole),
            "{reply:?}"
        );
    }
}

#[test]
fn a_reply_beyond_the_mtu_arrives_in_fragments() {
    in_own_network(|| {
        run_ok(command(&[], "ip").args(["link", "set", "lo", "mtu", "1280"]));
        for listen in ["127.0.0.1:53", "[::1]:53"] {
            let (gateway, [backend]) =
                Gateway::with_backends(&format!("[server]\nlisten = ['{listen}']"));
            backend.script(many_addresses);
            for (offered, is_whole) in [(4096, true), (1232, false), (4096, true)] {
                let reply = gateway.udp().send(&query_offering(Some(offered)));
                assert_eq!(
                    (reply.answers.len() == 100, reply.truncation),
                    (is_whole, !is_whole),
                    "{reply:?}"
                );
            }
        }
    });
}

/// Google Cloud's firewall admits only the first fragment of a reply, and Azure's load balancer passes none.
#[test]
fn a_large_answer_comes_whole_through_a_firewall_that_drops_fragments() {
    if !require(&["nft"]) {
        return;
    }
    in_own_network(|| {
        run_ok(command(&[], "ip").args(["link", "set", "lo", "mtu", "1460"]));
        // The priority is ahead of the kernel's reassembly.
        run_ok(command(&[], "nft").arg(
            "table ip cloud { chain in { type filter hook prerouting priority -450; \
             ip frag-off & 0x1fff != 0 drop; }; }",
        ));
        let (gateway, backends) = Gateway::with_backends::<3>("");
        for backend in &backends {
            backend.script(many_addresses);
        }
        for _ in 0..3 {
            let reply = gateway.tcp().send(&query_offering(Some(1232)));
            assert_eq!(
                (reply.answers.len(), reply.truncation),
                (100, false),
                "{reply:?}"
            );
        }
    });
}

#[test]
fn three_records_without_an_opt_stand_if_tcp_cannot_add_to_them() {
    let (gateway, [backend]) = Gateway::with_backends("");
    backend.script(|request| {
        let mut reply = many_addresses(request);
        reply.answers.truncate(3);
        reply.edns = None;
        if request.transport == Transport::Udp {
            reply
        } else {
            request.reply(ResponseCode::Refused)
        }
    });
    let reply = gateway.udp().send(&query_offering(None));
    assert_eq!(
        (reply.answers.len(), reply.truncation),
        (3, false),
        "{reply:?}"
    );
    assert!(backend.tcp_accepted() > 0);
}

#[test]
fn a_backend_that_overshoots_the_offered_buffer_causes_no_servfail() {
    let (gateway, [backend]) = Gateway::with_backends("kind = 'dns'");
    let mut padding = 1;
    backend.script(move |request| {
        if request.transport == Transport::Udp {
            let overhead = request.opaque(0, 1).to_vec().unwrap().len() - 1;
            padding = usize::from(request.message.max_payload()) + 10 - overhead;
        }
        request.opaque(0, padding)
    });

    let reply = gateway.udp().ask("web.service.consul", OPAQUE);
    assert!(
        reply.rcode() == ResponseCode::NoError && reply.truncation && reply.bytes.len() <= 1232,
        "{reply:?}"
    );
    let reply = gateway.tcp().ask("web.service.consul", OPAQUE);
    assert_eq!(
        (reply.rcode(), reply.answers.len(), reply.truncation),
        (ResponseCode::NoError, 1, false)
    );
    assert!(reply.bytes.len() > 1232);
}

#[test]
fn a_part_that_cannot_be_completed_over_tcp_keeps_its_tc() {
    let (gateway, [backend]) = Gateway::with_backends("");
    backend.script(|request| {
        let mut part = request.healthy();
        part.metadata.truncation = true;
        match request.transport {
            Transport::Udp => part.into(),
            Transport::Tcp => Response::packets([request.garbage()]),
        }
    });
    for transport in TRANSPORTS.repeat(2) {
        let reply = gateway
            .client(transport)
            .ask("web.service.consul", RecordType::A);
        assert!(
            reply.truncation || reply.rcode() == ResponseCode::ServFail,
            "{reply:?}"
        );
    }
}
