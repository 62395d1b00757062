//! Which reply is believed when backends disagree, and how far one name's trouble reaches.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use crate::WEB;
use crate::support::*;

const ONE_WORKER: &str = "strategy = 'ordered'\n[server]\nworkers = 1";

fn deny(request: &Request) -> Message {
    request.negative(ResponseCode::NXDomain, 0)
}

/// Over UDP enough addresses to need TCP, and over TCP an error.
fn large_but_no_tcp(request: &Request) -> Message {
    match request.transport {
        Transport::Udp => request.addresses(
            0,
            (0..200).map(|host| IpAddr::from(Ipv4Addr::new(10, 0, 0, host))),
        ),
        Transport::Tcp => request.reply(ResponseCode::ServFail),
    }
}

#[test]
fn part_of_an_answer_beats_an_nxdomain() {
    let (gateway, [partial, liar]) = Gateway::with_backends(ONE_WORKER);
    partial.script(large_but_no_tcp);
    liar.script(|request| Response::after(Duration::from_millis(150), deny(request)));
    let reply = gateway.udp().ask(WEB, RecordType::A);
    assert!(reply.truncation && !reply.answers.is_empty(), "{reply:?}");
}

#[test]
fn an_answer_that_shrank_needs_no_tcp() {
    let (gateway, [backend]) = Gateway::with_backends("");
    backend.script(|request| request.opaque(0, 3000));
    assert_eq!(gateway.tcp().ask(WEB, RecordType::A).answers.len(), 1);
    backend.script(|request| match request.transport {
        Transport::Udp => request.healthy(),
        Transport::Tcp => request.reply(ResponseCode::ServFail),
    });
    gateway.udp().assert_resolves(WEB);
}

#[test]
fn a_zone_below_a_lookup_label_keeps_its_nxdomain() {
    let backend = Backend::start();
    let gateway = Gateway::start(
        &(zone("service.consul", &[backend.addr]) + "probe = 'consul.service.consul'"),
    );
    assert_eq!(
        gateway
            .udp()
            .ask("missing.service.consul", RecordType::A)
            .rcode(),
        ResponseCode::NXDomain
    );
}
