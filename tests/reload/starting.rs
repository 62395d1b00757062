//! A start that cannot work says what to do about it.

use std::net::{TcpListener, UdpSocket};

use crate::support::*;

#[track_caller]
fn assert_fails_mentioning(gateway: Gateway, mentions: &[&str]) {
    let gateway = gateway.spawned();
    assert_eq!(gateway.wait_exit().code(), Some(1));
    let log = gateway.log();
    for word in mentions {
        assert!(log.contains(word), "no {word:?} in the message");
    }
}

fn unstarted(backend: &Backend, more: &str) -> Gateway {
    Gateway::new(&(zone("consul", &[backend.addr]) + more))
}

#[test]
fn a_busy_dns_port() {
    let backend = Backend::start();
    for transport in TRANSPORTS {
        let gateway = unstarted(&backend, "");
        let _udp = (transport == Transport::Udp).then(|| UdpSocket::bind(gateway.addr).unwrap());
        let _tcp = (transport == Transport::Tcp).then(|| TcpListener::bind(gateway.addr).unwrap());
        let address = gateway.addr.to_string();
        assert_fails_mentioning(gateway, &[&address, "in use", "server.listen"]);
    }
}

#[test]
fn a_busy_admin_port() {
    let backend = Backend::start();
    let gateway = unstarted(&backend, "");
    let _holder = TcpListener::bind(gateway.admin).unwrap();
    let address = gateway.admin.to_string();
    assert_fails_mentioning(gateway, &[&address, "admin.listen"]);
}

/// `SO_REUSEPORT` would let it in, to take half of the first one's queries.
#[test]
fn a_second_gateway_on_the_same_port() {
    let (first, [backend]) = Gateway::with_backends("");
    let second = unstarted(&backend, &format!("[server]\nlisten = ['{}']", first.addr));
    assert_fails_mentioning(second, &[&first.addr.to_string(), "in use"]);
    first.udp().assert_resolves("web.service.consul");
}

#[test]
fn a_privileged_port() {
    if !require(&["setpriv"]) {
        return;
    }
    // A new namespace reserves the low ports, whatever the machine has been set to.
    in_own_network(|| {
        let backend = Backend::start();
        let gateway = unstarted(&backend, "[server]\nlisten = ['127.0.0.1:53']").prefix(&[
            "setpriv",
            "--bounding-set=-all",
            "--inh-caps=-all",
        ]);
        assert_fails_mentioning(gateway, &["127.0.0.1:53", "CAP_NET_BIND_SERVICE"]);
    });
}

#[test]
fn a_start_after_kill_9_takes_the_ports_and_the_socket_back() {
    let (mut gateway, _backends) = Gateway::with_backends::<1>("");
    let mut lingering = gateway.tcp().connect().unwrap();
    lingering
        .send(&query("web.service.consul", RecordType::A))
        .unwrap();
    lingering.receive().unwrap();

    gateway.spawn();
    gateway.wait_ready();
    gateway.udp().assert_resolves("web.service.consul");
    gateway.tcp().assert_resolves("web.service.consul");
    let reload = gateway.cli(&["reload"]);
    assert!(reload.success(), "{reload}");
}

#[test]
fn flags_override_the_file_also_after_a_reload() {
    let ([in_file, in_flag], elsewhere) = (Backend::several(), Loopback::reserve());
    let listen = elsewhere.port(15_353);
    let gateway = unstarted(&in_file, "")
        .args(&[
            "--listen",
            &listen.to_string(),
            "--backend",
            &in_flag.addr.to_string(),
        ])
        .spawned();
    gateway.wait_ready();
    Client::new(Transport::Udp, listen).assert_resolves("before.service.consul");
    assert!(gateway.cli(&["reload"]).success());
    Client::new(Transport::Udp, listen).assert_resolves("after.service.consul");
    assert_eq!(in_file.queries() + in_file.probes(), 0);
}
