//! Which reply is believed when backends disagree, and how far one name's trouble reaches.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use crate::support::*;
use crate::{WEB, answer_as};

const ONE_WORKER: &str = "strategy = 'ordered'\n[server]\nworkers = 1";

fn deny(request: &Request) -> Message {
    request.negative(ResponseCode::NXDomain, 0)
}

/// Over UDP enough addresses to need TCP, and over TCP an error.
fn large_but_no_tcp(request: &Request) -> Message {
    match request.transport {
        Transport::Udp => request.addresses(0, (0..200).map(|host| IpAddr::from(Ipv4Addr::new(10, 0, 0, host)))),
        Transport::Tcp => request.reply(ResponseCode::ServFail),
    }
}

#[test]
fn a_false_nxdomain_is_caught_even_by_a_slow_witness() {
    let (gateway, [liar, witness]) = Gateway::with_backends(ONE_WORKER);
    liar.script(deny);
    witness.script(|request| Response::after(Duration::from_millis(300), request.healthy()));
    let mut names = (0..).map(|index| format!("web-{index}.service.consul"));
    wait_until("the witness to be believed", || {
        gateway.udp().ask(&names.next().unwrap(), RecordType::A).rcode() == ResponseCode::NoError
    });
    gateway.wait_log("it said NXDOMAIN for a name that another backend has");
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
    let gateway = Gateway::start(&(zone("service.consul", &[backend.addr]) + "probe = 'consul.service.consul'"));
    assert_eq!(gateway.udp().ask("missing.service.consul", RecordType::A).rcode(), ResponseCode::NXDomain);
}

#[test]
fn a_hanging_datacenter_makes_no_other_name_stale() {
    const REMOTE: &str = "web.service.dc2.consul";
    let (gateway, [backend]) = Gateway::with_backends(ONE_WORKER);
    gateway.udp().assert_resolves(WEB);
    gateway.udp().assert_resolves(REMOTE);
    backend.script(|request| match request.name.as_str() {
        REMOTE => Response::silence(),
        _ => Response::after(Duration::from_millis(40), request.addresses(0, [address_of("moved")])),
    });
    assert_eq!(gateway.udp().ask(REMOTE, RecordType::A).extended_error(), Some(3));
    assert_eq!(gateway.udp().ask(WEB, RecordType::A).addresses(), [address_of("moved")]);
}

#[test]
fn slow_errors_do_not_stop_the_next_query_from_failing_over() {
    let (gateway, [first, second]) = Gateway::with_backends(ONE_WORKER);
    for backend in [&first, &second] {
        backend.script(|request| Response::after(Duration::from_millis(250), request.reply(ResponseCode::ServFail)));
    }
    assert_eq!(gateway.udp().ask(WEB, RecordType::A).rcode(), ResponseCode::ServFail);
    first.script(|request| request.reply(ResponseCode::ServFail));
    answer_as(&second, WEB, 0);
    // Long enough to pass the deadline that the failed query had.
    Load::of(40, gateway.udp(), 20, |_| WEB.into()).finish().assert_all(Outcome::is_right);
}
