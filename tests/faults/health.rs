//! Probes and blame: who is taken out of use, and who comes back.

use crate::support::*;
use crate::{WEB, ask_new_names};

#[test]
fn a_probe_answered_without_records_means_down() {
    let (gateway, [a, b]) = Gateway::with_backends("strategy = 'ordered'");
    a.fault(Fault::Rcode(ResponseCode::NoError));
    let entry = gateway.wait_state(a.addr, "down");
    assert!(
        entry["reason"]
            .as_str()
            .unwrap()
            .contains("consul.service.consul"),
        "{entry}"
    );
    for transport in TRANSPORTS {
        ask_new_names(gateway.client(transport), 50, 200).assert_all(Outcome::is_right);
    }
    assert_eq!(gateway.get("/ready").status, 200);

    b.fault(Fault::Rcode(ResponseCode::NoError));
    gateway.wait_http("/ready", 503);
    assert_eq!(gateway.get("/live").status, 200);
}

#[test]
fn an_outage_is_known_from_the_probes_and_ends_with_them() {
    on_each_transport(|transport| {
        let (gateway, backends) = Gateway::with_backends::<3>("");
        let client = gateway.client(transport);
        backends
            .iter()
            .for_each(|backend| backend.fault(Fault::Frozen));
        backends
            .iter()
            .for_each(|backend| drop(gateway.wait_state(backend.addr, "down")));
        assert_eq!(gateway.get("/ready").status, 503);
        ask_new_names(client, 20, 100)
            .assert_all(|outcome| outcome.rcode() == Some(ResponseCode::ServFail));
        assert_eq!(gateway.queries_ended("outage"), 20);

        backends.iter().for_each(Backend::heal);
        gateway.wait_all_good();
        ask_new_names(client, 20, 100).assert_all(Outcome::is_right);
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
        assert_eq!(
            gateway.client(transport).ask(WEB, RecordType::A).rcode(),
            ResponseCode::ServFail
        );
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
    assert!(
        added.iter().any(|line| line.contains(&a.addr.to_string())) && added.len() <= 10,
        "{added:#?}"
    );
}
