//! Stopping: unready first, then the queries in flight, then a clean exit.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use crate::support::*;

/// Asks for `/ready` on a connection that stays open, as a health checker may.
fn ready_status(connection: &mut TcpStream) -> String {
    connection
        .write_all(b"HEAD /ready HTTP/1.1\r\nHost: gateway\r\n\r\n")
        .unwrap();
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        let mut byte = [0];
        connection.read_exact(&mut byte).unwrap();
        head.extend(byte);
    }
    String::from_utf8(head)
        .unwrap()
        .split(' ')
        .nth(1)
        .unwrap()
        .to_owned()
}

#[test]
fn sigterm_turns_unready_and_answers_for_the_whole_drain() {
    let (gateway, _backends) = Gateway::with_backends::<1>("[server]\ndrain = '4s'");
    let mut checker = TcpStream::connect(gateway.admin).unwrap();
    checker.set_read_timeout(Some(TIME_LIMIT)).unwrap();
    assert_eq!(ready_status(&mut checker), "200");
    let loads = TRANSPORTS.map(|transport| {
        Load::start(
            gateway.client(transport).timeout(Duration::from_secs(2)),
            100,
            Load::new_names(),
        )
    });

    let drained = Instant::now() + Duration::from_secs(4);
    gateway.signal("TERM");
    wait_until("503 on the same connection", || {
        ready_status(&mut checker) == "503"
    });
    assert_eq!(gateway.get("/live").status, 200);

    assert!(gateway.wait_exit().success());
    assert!(Instant::now() >= drained, "the gateway left early");
    let safely_inside = drained - Duration::from_millis(500);
    for load in loads {
        load.stop()
            .assert_all(|outcome| outcome.sent > safely_inside || outcome.is_right());
    }
}

fn check_flights_finish(signal: &str, drain: &str) {
    let (gateway, [backend]) =
        Gateway::with_backends(&format!("deadline = '8s'\n[server]\ndrain = '{drain}'"));
    backend.script(|request| Response::after(Duration::from_secs(1), request.healthy()));
    let loads = TRANSPORTS
        .map(|transport| Load::of(10, gateway.client(transport), 1000, Load::new_names()));
    wait_until("the queries to be in flight", || {
        backend
            .requests()
            .iter()
            .map(|request| &request.name)
            .collect::<std::collections::HashSet<_>>()
            .len()
            == 20
    });

    gateway.signal(signal);
    assert!(gateway.wait_exit().success());
    for load in loads {
        load.finish().assert_all(Outcome::is_right);
    }
    assert!(!gateway.dir().join("control.sock").exists());
}

#[test]
fn sigterm_finishes_what_is_in_flight() {
    check_flights_finish("TERM", "0s");
}

#[test]
fn sigint_finishes_what_is_in_flight_and_skips_the_drain() {
    check_flights_finish("INT", "60s");
}

#[test]
fn sigusr2_finishes_what_is_in_flight_and_skips_the_drain() {
    check_flights_finish("USR2", "60s");
}

#[test]
fn a_silent_backend_and_an_idle_client_do_not_hold_up_the_exit() {
    let (gateway, [backend]) = Gateway::with_backends("[limits]\ntcp_idle_timeout = '60s'");
    backend.script(|_| Response::silence());
    let _idle = gateway.tcp().connect().unwrap();
    let mut waiting = gateway.udp().connect().unwrap();
    waiting
        .send(&query("web.service.consul", RecordType::A))
        .unwrap();
    wait_until("the query to be in flight", || backend.queries() > 0);

    gateway.signal("TERM");
    assert_eq!(waiting.receive().unwrap().rcode(), ResponseCode::ServFail);
    assert!(gateway.wait_exit().success());
}

#[test]
fn a_reload_does_not_end_a_drain() {
    let (gateway, _backends) = Gateway::with_backends::<1>("[server]\ndrain = '3s'");
    gateway.signal("TERM");
    gateway.wait_http("/ready", 503);
    gateway.signal("HUP");
    wait_until("the exit", || {
        assert!(
            !gateway
                .try_get("/ready")
                .is_ok_and(|response| response.status == 200)
        );
        gateway.process().exit_status().is_some()
    });
    assert!(gateway.wait_exit().success());
}
