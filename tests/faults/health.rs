//! Probes and blame: who is taken out of use, and who comes back.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use crate::support::*;
use crate::{LONG_DEADLINE, PROMPTLY, WEB, ask_new_names, median_latency};

#[test]
fn a_probe_answered_without_records_means_down() {
    let (gateway, [a, b]) = Gateway::with_backends("strategy = 'ordered'");
    a.fault(Fault::Rcode(ResponseCode::NoError));
    let entry = gateway.wait_state(a.addr, "down");
    assert!(entry["reason"].as_str().unwrap().contains("consul.service.consul"), "{entry}");
    for transport in TRANSPORTS {
        ask_new_names(gateway.client(transport), 50, 200).assert_all(Outcome::is_right);
    }
    assert_eq!(gateway.get("/ready").status, 200);

    b.fault(Fault::Rcode(ResponseCode::NoError));
    gateway.wait_http("/ready", 503);
    assert_eq!(gateway.get("/live").status, 200);
}

#[test]
fn traffic_leaves_a_backend_that_answers_only_its_probe_and_returns_with_it() {
    on_each_transport(|transport| {
        for fault in [Fault::Frozen, Fault::Rcode(ResponseCode::ServFail), Fault::Rcode(ResponseCode::NXDomain)] {
            // In this order nothing but blame moves traffic off the first backend.
            let (gateway, [a, _b]) = Gateway::with_backends("strategy = 'ordered'");
            let client = gateway.client(transport);
            a.script(move |request| fault.respond(request));
            ask_new_names(client, 200, 100).assert_all(Outcome::is_right);
            assert!((1..=40).contains(&a.queries()), "{fault:?}: A was asked {} times of 200", a.queries());
            assert_ne!(gateway.blames(), 0, "{fault:?}");

            a.heal();
            wait_until("A to take the traffic again", || {
                let before = a.queries();
                ask_new_names(client, 20, 100).assert_all(Outcome::is_right);
                a.queries() - before >= 18
            });
        }
    });
}

fn check_trouble_in_one_datacenter(fault: Fault) {
    on_each_transport(|transport| {
        let (gateway, backends) = Gateway::with_backends::<2>("[limits]\nflights = 128\nbackend_attempts = 96");
        for backend in &backends {
            backend.script(move |request| match request.name.ends_with(".dc2.consul") {
                true => fault.respond(request),
                false => request.healthy().into(),
            });
        }
        let client = gateway.client(transport);
        let flood = Load::start(client, 250, |index| format!("n{index}.service.dc2.consul"));
        wait_until("the flood to fail for a while", || gateway.metric("dnsgate_queries_total", &[]) >= 500.0);
        assert_eq!(gateway.blames(), 0);

        let in_dc1 = Load::start(client, 25, |index| format!("n{index}.service.dc1.consul"));
        ask_new_names(client, 75, 25).assert_all(Outcome::is_right);
        in_dc1.stop().assert_all(Outcome::is_right);
        flood.stop().assert_all(|outcome| outcome.rcode() == Some(ResponseCode::ServFail));

        // On a busy machine a backend can be truly late for these other names, and that is its own fault.
        assert!(gateway.blames() <= 2, "{} blames", gateway.blames());
        assert!(gateway.backends().iter().all(|backend| backend["state"] == "good"));
    });
}

#[test]
fn a_datacenter_that_fails_everywhere_harms_no_other_name() {
    check_trouble_in_one_datacenter(Fault::Rcode(ResponseCode::ServFail));
}

#[test]
fn a_datacenter_that_hangs_everywhere_harms_no_other_name() {
    check_trouble_in_one_datacenter(Fault::Frozen);
}

#[test]
fn silence_gives_one_servfail_by_the_deadline() {
    on_each_transport(|transport| {
        let (gateway, backends) = Gateway::with_backends::<2>("deadline = '1s'");
        for backend in &backends {
            backend.script(|request| Response::after(Duration::from_millis(2500), request.healthy()));
        }
        let mut connection = gateway.client(transport).timeout(Duration::from_secs(3)).connect().unwrap();
        let start = Instant::now();
        connection.send(&query(WEB, RecordType::A)).unwrap();
        let reply = connection.receive().unwrap();
        let waited = start.elapsed();
        assert!(reply.rcode() == ResponseCode::ServFail && reply.extended_error().is_some(), "{reply:?}");
        assert!((900..2000).contains(&waited.as_millis()), "SERVFAIL after {waited:?}");

        // The backends' late answers arrive during this wait.
        assert_eq!(connection.receive().unwrap_err().kind(), ErrorKind::WouldBlock);
    });
}

#[test]
fn a_known_outage_fails_at_once_and_ends_with_the_first_probes() {
    on_each_transport(|transport| {
        let (gateway, backends) = Gateway::with_backends::<3>("");
        let client = gateway.client(transport);
        let background = Load::start(client, 50, Load::new_names());
        for backend in &backends {
            backend.fault(Fault::Frozen);
        }
        for backend in &backends {
            gateway.wait_state(backend.addr, "down");
        }
        assert_eq!(gateway.get("/ready").status, 503);

        let during = ask_new_names(client, 250, 50);
        during.assert_all(|outcome| outcome.rcode() == Some(ResponseCode::ServFail));
        assert!(median_latency(&*during) < Duration::from_millis(100), "{:?}", median_latency(&*during));

        let asked_before = backends.each_ref().map(Backend::queries);
        backends.iter().for_each(Backend::heal);
        let two_intervals_later = Instant::now() + Duration::from_secs(2);
        background.wait_for_more(150);
        gateway.wait_all_good();
        wait_until("every backend to be in use", || {
            backends.iter().zip(asked_before).all(|(backend, before)| backend.queries() > before + 5)
        });
        background.stop().assert_all(|outcome| outcome.sent < two_intervals_later || outcome.is_right());
    });
}

#[test]
fn nxdomain_comes_promptly_beside_a_silent_backend() {
    on_each_transport(|transport| {
        for silent in [0, 1] {
            let (gateway, backends) = Gateway::with_backends::<2>(&format!("{LONG_DEADLINE}strategy = 'ordered'"));
            backends[silent].script(|_| Response::silence());
            Load::of(50, gateway.client(transport), 100, |index| format!("missing{index}.service.consul"))
                .finish()
                .assert_all(|outcome| outcome.rcode() == Some(ResponseCode::NXDomain) && outcome.latency < PROMPTLY);
        }
    });
}

#[test]
fn a_gateway_starts_before_its_backend_and_becomes_ready_with_it() {
    let backend = Backend::start();
    backend.kill();
    let gateway = Gateway::new(&zone("consul", &[backend.addr])).spawned();
    gateway.wait_live();
    assert_eq!(gateway.get("/ready").status, 503);
    for transport in TRANSPORTS {
        assert_eq!(gateway.client(transport).ask(WEB, RecordType::A).rcode(), ResponseCode::ServFail);
    }

    backend.heal();
    gateway.wait_ready();
    for transport in TRANSPORTS {
        gateway.client(transport).assert_resolves(WEB);
    }
}

#[test]
fn the_log_has_lines_for_changes_of_state_and_none_for_queries() {
    let (gateway, [a, _b]) = Gateway::with_backends("");
    let lines_at_start = gateway.log().lines().count();
    a.fault(Fault::Rcode(ResponseCode::ServFail));
    let load = Load::start(gateway.udp(), 100, Load::new_names());
    let refused = Load::start(gateway.tcp(), 100, |index| format!("n{index}.example.test"));
    gateway.wait_state(a.addr, "down");
    load.wait_for_more(100);
    drop((load, refused));

    let log = gateway.log();
    let added: Vec<_> = log.lines().skip(lines_at_start).collect();
    assert!(added.iter().any(|line| line.contains(&a.addr.to_string())) && added.len() <= 10, "{added:#?}");
}
