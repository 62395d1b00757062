//! A reply leaves from the address that was asked. The clients' sockets are connected, so they take no other.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use crate::support::*;

fn check_every_kind_of_reply(wildcard: &str, source: &str, asked: [&str; 2]) {
    let port = Port::reserve();
    let (_gateway, [backend]) = Gateway::with_backends(&format!(
        "[server]\nlisten = ['{wildcard}:{}']",
        port.number
    ));
    backend.script(|request| match request.name.split('.').next() {
        Some("stored") => request.addresses(300, [address_of(&request.name)]).into(),
        Some("broken") => request.reply(ResponseCode::ServFail).into(),
        Some("slow") => Response::after(Duration::from_millis(100), request.healthy()),
        _ => request.healthy().into(),
    });
    let mut no_question = query("web.service.consul", RecordType::A);
    no_question.queries.clear();

    for transport in TRANSPORTS {
        let clients = asked.map(|ip| {
            let server = SocketAddr::new(ip.parse().unwrap(), port.number);
            Client::new(transport, server).source(source.parse::<IpAddr>().unwrap())
        });
        for client in clients.iter().cycle().take(6) {
            client.assert_resolves("web.service.consul");
            client.assert_resolves("stored.service.consul");
            assert_eq!(
                client.ask("broken.service.consul", RecordType::A).rcode(),
                ResponseCode::ServFail
            );
            assert_eq!(
                client.ask("example.test", RecordType::A).rcode(),
                ResponseCode::Refused
            );
            assert_eq!(client.send(&no_question).rcode(), ResponseCode::FormErr);
        }

        // Queries that share a flight are answered in one batch, each from its own address.
        let mut sockets: Vec<_> = clients
            .iter()
            .cycle()
            .take(16)
            .map(|client| client.connect().unwrap())
            .collect();
        for socket in &mut sockets {
            socket
                .send(&query("slow.service.consul", RecordType::A))
                .unwrap();
        }
        for socket in &mut sockets {
            assert_eq!(
                socket.receive().unwrap().addresses(),
                [address_of("slow.service.consul")]
            );
        }
    }
    let stored_fetches = backend
        .requests()
        .iter()
        .filter(|request| request.name.starts_with("stored"))
        .count();
    assert!(
        stored_fetches < 6,
        "the stored name was fetched {stored_fetches} times, so few replies were cache hits"
    );
}

#[test]
fn ipv4_wildcard_listener() {
    check_every_kind_of_reply("0.0.0.0", "127.0.0.1", ["127.0.0.2", "127.0.0.3"]);
}

#[test]
fn ipv6_wildcard_listener() {
    in_own_network(|| {
        let asked = ["fd00:53::2", "fd00:53::3"];
        for ip in asked {
            run_ok(command(&[], "ip").args(["address", "add", ip, "dev", "lo", "nodad"]));
        }
        check_every_kind_of_reply("[::]", "::1", asked);
    });
}

#[test]
fn an_ipv4_client_reaches_an_ipv6_backend() {
    in_own_network(|| {
        let backend = Backend::start_at("[::1]:8600".parse().unwrap());
        let gateway = Gateway::start(&zone("consul", &[backend.addr]));
        for transport in TRANSPORTS {
            gateway
                .client(transport)
                .assert_resolves("web.service.consul");
        }
    });
}
