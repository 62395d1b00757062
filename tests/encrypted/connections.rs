//! Pipelining, and the limits on connections: their number, their idle time and their memory.

use std::io::Write;
use std::net::Shutdown;
use std::time::Duration;

use super::*;

#[test]
fn tls_queries_are_pipelined_and_answered_after_a_half_close() {
    if !require(&["openssl"]) {
        return;
    }
    let backend = Backend::start();
    backend.script(|request| match request.name.split('.').next() {
        Some("hung") => Response::silence(),
        _ => Response::after(Duration::from_millis(20), request.healthy()),
    });
    let gateway = start(backend.addr, "");
    let mut tls = Tls::open(&gateway);
    let names: Vec<_> = (0..200)
        .map(|index| format!("n{index}.service.consul"))
        .collect();
    tls.send(&["hung.service.consul"]);
    tls.0.write_all(&frame(b"no query")).unwrap();
    tls.send(&names);
    tls.0.sock.shutdown(Shutdown::Write).unwrap();
    let mut answered: Vec<_> = names
        .iter()
        .flat_map(|_| tls.receive().addresses())
        .collect();
    let mut expected: Vec<_> = names.iter().map(|name| address_of(name)).collect();
    answered.sort();
    expected.sort();
    assert_eq!(answered, expected);
}

#[test]
fn at_the_cap_the_connection_idle_longest_makes_room() {
    if !require(&["openssl"]) {
        return;
    }
    let backend = Backend::start();
    let settings =
        "max_connections = 3\n[limits]\ntcp_idle_timeout = \"2m\"\ntcp_frame_timeout = \"1m\"";
    let gateway = start(backend.addr, settings);
    let [mut first, mut second, mut third] = [(); 3].map(|()| Tls::open(&gateway));
    second.assert_resolves();
    third.assert_resolves();
    first.assert_resolves();

    let mut silent = connect(LOOPBACK, &gateway, HTTPS_PORT);
    wait_closed(&mut second.0.sock);
    third.assert_resolves();
    first.assert_resolves();
    Tls::open(&gateway).assert_resolves();
    wait_closed(&mut silent);
    third.assert_resolves();
    assert_eq!(
        gateway.log().matches("at the cap of 3 connections").count(),
        1
    );
}

#[test]
fn idle_connections_time_out_and_a_waiting_one_does_not() {
    if !require(&["openssl"]) {
        return;
    }
    let backend = Backend::start();
    backend.script(|request| Response::after(Duration::from_secs(3), request.healthy()));
    let gateway = start(
        backend.addr,
        "[limits]\ntcp_idle_timeout = \"2s\"\ntcp_frame_timeout = \"2s\"",
    );
    let silent = [TLS_PORT, HTTPS_PORT].map(|port| connect(LOOPBACK, &gateway, port));
    let mut half_written = Tls::open(&gateway);
    half_written.0.write_all(&[0, 40, 1]).unwrap();
    Tls::open(&gateway).assert_resolves();
    wait_closed(&mut half_written.0.sock);
    for mut stream in silent {
        wait_closed(&mut stream);
    }
}

#[test]
fn tls_clients_that_never_read_draw_on_the_same_budget() {
    if !require(&["openssl"]) {
        return;
    }
    let backend = Backend::start();
    backend.script(|request| match (request.qtype, request.transport) {
        (RecordType::A, _) => request.healthy(),
        (_, Transport::Udp) => request.truncated(),
        _ => request.opaque(300, 58_000),
    });
    let limits =
        "[limits]\nstream_memory = '1MiB'\ntcp_idle_timeout = '2m'\ntcp_frame_timeout = '2m'";
    let gateway = start(backend.addr, limits);
    let queries = frame(&query("big.service.consul", OPAQUE).to_vec().unwrap()).repeat(100);
    let mut deaf: Vec<_> = (0..20).map(|_| Tls::open(&gateway)).collect();
    deaf.iter_mut()
        .for_each(|tls| tls.0.write_all(&queries).unwrap());
    let closed = || {
        gateway.metric(
            "dnsgate_host_shortages_total",
            &[("resource", "stream_memory")],
        )
    };
    wait_until("half to be closed", || closed() >= 10.0);
    Tls::open(&gateway).assert_resolves();
    drop(deaf);
    wait_until("the memory to be given back", || {
        gateway.metric("dnsgate_stream_memory_bytes", &[]) == 0.0
    });
}
