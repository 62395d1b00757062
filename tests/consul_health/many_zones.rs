//! Zones share their probes and their connections.

use std::{fs, time::Instant};

use super::*;

/// The connections that hold one of the places which Consul allows a client: open, or closed by the client alone.
fn connections_at(server: SocketAddr) -> usize {
    let IpAddr::V4(ip) = server.ip() else {
        panic!("{server} is not IPv4")
    };
    let local = format!(
        "{:08X}:{:04X}",
        u32::from_ne_bytes(ip.octets()),
        server.port()
    );
    let (established, close_wait) = ("01", "08");
    let is_held =
        |fields: &Vec<&str>| fields[1] == local && [established, close_wait].contains(&fields[3]);
    let table = fs::read_to_string("/proc/net/tcp").unwrap();
    table
        .lines()
        .map(|line| line.split_whitespace().collect())
        .filter(is_held)
        .count()
}

#[test]
fn twenty_reloads_of_ten_zones_take_at_most_16_of_an_agents_connections() {
    if !require(&["consul"]) {
        return;
    }
    let server = lone_server();
    let api = format!(
        "[zones.consul]\nhttp = \"http://{}\"\nwatch = true\n",
        server.http()
    );
    let zone = |number| zone(&format!("app-{number}.service.consul"), &[server.dns()]) + &api;
    let gateway = Gateway::start(&(0..10).map(zone).collect::<String>());
    let mut most = 0;
    for number in 0..20 {
        server.register("web", "web-1", &format!("10.9.0.{number}"), &[]);
        run_ok(&mut gateway.command(&["reload"]));
        wait_until("every watch", || {
            gateway.metric("dnsgate_watch_active", &[]) == 10.0
        });
        most = most.max(connections_at(server.http()));
    }
    println!("at most {most} connections");
    assert!((1..=16).contains(&most), "{most} connections");
}

const ZONES: usize = 1000;

fn thousand_zones(backend: &Backend, suffix: &str, keys: &str) -> Gateway {
    Gateway::new(
        &(0..ZONES)
            .map(|number| zone(&format!("z{number}{suffix}"), &[backend.addr]) + keys)
            .collect::<String>(),
    )
}

#[test]
fn the_probes_of_a_thousand_zones_keep_to_500_a_second_and_check_says_so() {
    let backend = Backend::start();
    let gateway = thousand_zones(&backend, "", "");
    let checked = gateway.cli(&["check"]);
    assert!(
        checked.success() && checked.to_string().contains("probed only every 2s"),
        "{checked}"
    );

    let start = Instant::now();
    let gateway = live(gateway);
    wait_until("a probe of each zone", || {
        let (probes, seconds) = (backend.probes(), start.elapsed().as_secs_f64());
        // First rounds and regular ones have a rate each, and the regular ones begin after a second.
        let allowed = 50.0 + 500.0 * (seconds + (seconds - 1.0).max(0.0));
        assert!(probes as f64 <= allowed, "{probes} probes in {seconds} s");
        probes >= ZONES
    });
    gateway.wait_all_good();
}

#[test]
fn a_thousand_zones_with_the_same_probe_share_it() {
    let backend = Backend::start();
    // When a probe is slow, each zone also asks for the servers of its domain. Under one domain that is shared too.
    let keys = "probe = [\"probe.example\"]\n";
    live(thousand_zones(&backend, ".consul", keys)).wait_all_good();
    assert!(backend.probes() < ZONES / 10, "{} probes", backend.probes());
}
