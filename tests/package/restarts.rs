//! What systemd's descriptor store carries from one process to the next.

use std::time::{Duration, Instant};

use crate::support::{Backend, Fault, wait_until};
use crate::*;

fn listens_on(host: &Host, address: &str) -> bool {
    host.sh_ok("ss --listening --tcp --udp --numeric")
        .split_whitespace()
        .any(|word| word == address)
}

#[track_caller]
fn wait_closed(host: &Host, address: &str) {
    wait_until(&format!("{address} to close"), || {
        !listens_on(host, address)
    });
}

#[test]
fn a_crash_loses_only_the_queries_in_flight() {
    on_gateway(|host| {
        host.enable_table();
        let load = steady_load("127.0.0.1:53");
        let (before, mut after) = (Instant::now(), Instant::now());
        host.replace_process(|| {
            let process = host.service("MainPID");
            host.sh_ok(&format!(
                "kill -9 {process}; while [ -e /proc/{process} ]; do sleep 0.01; done"
            ));
            after = Instant::now();
        });
        load.wait_for_more(40);
        let earliest_in_flight = before - Duration::from_secs(2);
        load.stop().assert_all(|outcome| {
            is_answered(outcome) || (earliest_in_flight..after).contains(&outcome.sent)
        });
        assert_eq!(host.sh_ok("nft list tables"), "table inet dnsgate");
    });
}

#[test]
fn queries_wait_out_a_long_gap_even_on_sockets_that_are_no_longer_wanted() {
    // For each of two sockets, well over the 256 or so that the kernel's default buffer holds.
    const QUEUED: usize = 700;
    on_gateway(|host| {
        host.edit_config("[server]", "[server]\nworkers = 2");
        host.restart();
        host.edit_config("workers = 2", "workers = 1\nlisten = [\"0.0.0.0:53\"]");
        host.override_unit("ExecStartPre=/bin/sh -c 'until [ -e /run/go ]; do sleep 0.05; done'");
        host.sh_ok("systemctl restart --no-block dnsgate");
        wait_until("the old process to end", || {
            host.service("SubState") == "start-pre"
        });

        let loads = [("127.0.0.1:53", QUEUED), ("[::1]:53", 50)].map(|(address, count)| {
            let load = Load::of(
                count,
                udp(address).timeout(support::TIME_LIMIT),
                2000,
                |_| SERVICE.into(),
            );
            wait_until("the queries to be sent", || load.sent() == count);
            load
        });
        host.sh_ok("touch /run/go");
        for load in loads {
            load.finish().assert_all(is_answered);
        }
    });
}

#[test]
fn the_old_process_finishes_its_flights() {
    on_gateway(|host| {
        let backend = Backend::start();
        host.edit_config(
            "127.0.0.1:8600\"]",
            &format!("{}\"]\ndeadline = \"20s\"", backend.addr),
        );
        host.sh_ok("systemctl reload dnsgate");
        backend.fault(Fault::Slow(Duration::from_millis(700)));
        let load = Load::of(20, udp("127.0.0.1:53"), 200, Load::new_names());
        wait_until("the queries to be in flight", || backend.queries() >= 20);
        host.restart();
        load.finish().assert_all(Outcome::is_right);
    });
}

#[test]
fn other_workers_or_listeners_strand_no_socket() {
    on_gateway(|host| {
        let load = steady_load("127.0.0.1:53");
        host.edit_config("[server]", "[server]\nworkers = 4");
        host.restart();
        for (from, to) in [
            ("workers = 4", "workers = 1"),
            ("workers = 1", "workers = 3"),
        ] {
            load.wait_for_more(40);
            host.edit_config(from, to);
            host.restart();
        }
        assert!(listens_on(host, "0.0.0.0:53") && listens_on(host, "[::]:53"));
        host.edit_config(
            "[server]",
            "[server]\nlisten = [\"0.0.0.0:53\", \"127.0.0.1:5300\"]",
        );
        host.restart();
        assert_answers("127.0.0.1:5300");
        wait_closed(host, "[::]:53");

        // What a reload closes must leave the store too.
        host.edit_config("127.0.0.1:5300", "127.0.0.1:5301");
        host.sh_ok("systemctl reload dnsgate");
        wait_closed(host, "127.0.0.1:5300");
        let added = steady_load("127.0.0.1:5301");
        host.restart();
        assert_none_lost(added);
        assert_none_lost(load);

        // The wildcard socket in the store must not keep its port from the address that replaces it.
        host.edit_config("0.0.0.0:53", "127.0.0.2:53");
        host.edit_config("#listen = \"0.0.0.0:9153\"", "listen = \"0.0.0.0:9153\"");
        host.restart();
        assert_answers("127.0.0.2:53");
        host.sh_ok("curl --silent --fail 127.0.0.2:9153/live");
        wait_closed(host, "0.0.0.0:53");
    });
}

#[test]
fn a_restart_skips_the_drain_and_a_stop_does_not() {
    on_gateway(|host| {
        host.enable_table();
        host.edit_config("[server]", "[server]\ndrain = \"5m\"");
        host.sh_ok("systemctl reload dnsgate; timeout 60 systemctl restart dnsgate");

        // The drain outlasts the unit's timeout, which the gateway must extend.
        host.override_unit("TimeoutStopSec=2s");
        let load = steady_load("127.0.0.1:53");
        host.sh_ok("systemctl stop --no-block dnsgate");
        wait_until("the drain to begin", || readiness() == Some(503));
        load.wait_for_more(500);
        assert_none_lost(load);
        assert!(host.has_table());

        host.sh_ok("systemctl kill --kill-who=main --signal=INT dnsgate");
        wait_until("the stop", || host.service("ActiveState") == "inactive");
        assert!(!host.has_table());
        wait_closed(host, "0.0.0.0:53");
    });
}
