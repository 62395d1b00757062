//! More queries than the backends, the gateway or a client's allowance can take.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use crate::support::*;
use crate::{LONG_DEADLINE, PROMPTLY, WEB, answer_with_ttl};

/// Sends 200 queries to a backend that takes 5 s, under a cap that admits 32 of them at most.
fn check_cap(limit: &str, names: fn(usize) -> String) {
    on_each_transport(|transport| {
        let other = Backend::start();
        let (gateway, [slow]) = Gateway::with_backends(&format!(
            "{LONG_DEADLINE}{}[server]\nworkers = 1\n[limits]\n{limit}",
            zone("other", &[other.addr])
        ));
        let client = gateway.client(transport);
        answer_with_ttl(&slow, 300);
        client.assert_resolves(WEB);

        slow.script(|request| Response::after(Duration::from_secs(5), request.healthy()));
        let load = Load::of(200, client, 400, names);
        wait_until("queries to be shed", || {
            gateway.queries_ended("shed") >= 100
        });
        client.assert_resolves(WEB);
        client.assert_resolves("web.service.other");

        let outcomes = load.finish();
        let is_shed = |outcome: &Outcome| {
            outcome.rcode() == Some(ResponseCode::ServFail) && outcome.latency < PROMPTLY
        };
        outcomes.assert_all(|outcome| outcome.is_right() || is_shed(outcome));
        let admitted = outcomes.iter().filter(|outcome| outcome.is_right()).count();
        assert!((8..=32).contains(&admitted), "{admitted} were admitted");
        let asked: HashSet<_> = slow
            .requests()
            .into_iter()
            .map(|request| request.name)
            .collect();
        assert!(
            asked.len() <= 33,
            "{} names reached the backend",
            asked.len()
        );

        slow.heal();
        client.assert_resolves("after.service.consul");
    });
}

#[test]
fn names_beyond_the_flight_cap_fail_fast() {
    check_cap("flights = 32", |index| format!("n{index}.service.consul"));
}

#[test]
fn names_beyond_the_cap_on_attempts_fail_fast() {
    check_cap("backend_attempts = 32", |index| {
        format!("n{index}.service.consul")
    });
}

#[test]
fn clients_beyond_the_waiter_cap_fail_fast() {
    check_cap("flights = 32\nwaiters = 32", |_| {
        "same.service.consul".into()
    });
}

fn count_refused(client: Client) -> usize {
    let rcodes: Vec<_> = (0..50)
        .map(|_| client.ask(WEB, RecordType::A).rcode())
        .collect();
    assert!(
        rcodes
            .iter()
            .all(|rcode| matches!(rcode, ResponseCode::NoError | ResponseCode::Refused)),
        "{rcodes:?}"
    );
    rcodes
        .iter()
        .filter(|&&rcode| rcode == ResponseCode::Refused)
        .count()
}

#[test]
fn the_rate_limit_holds_for_each_client_over_all_workers() {
    on_each_transport(|transport| {
        let [greedy, modest, exempt] = std::array::from_fn(|_| Loopback::reserve());
        let (gateway, _backends) = Gateway::with_backends::<1>(&format!(
            "[rate_limit]\nqueries_per_second = 1\nburst = 10\nexempt = ['{}/32']",
            exempt.ip
        ));
        let client = gateway.client(transport);
        let start = Instant::now();
        let served = 50 - count_refused(client.source(greedy.ip));
        assert!(
            (10..=11 + start.elapsed().as_secs() as usize).contains(&served),
            "{served} were served"
        );
        assert_eq!(gateway.queries_ended("rate_limited"), 50 - served);

        client.source(modest.ip).assert_resolves(WEB);
        assert_eq!(count_refused(client.source(exempt.ip)), 0);
        wait_until("the allowance to return", || {
            !client
                .source(greedy.ip)
                .ask(WEB, RecordType::A)
                .answers
                .is_empty()
        });
    });
}

#[test]
fn the_cloud_forwarder_is_exempt_from_the_rate_limit_by_default() {
    in_own_network(|| {
        run_ok(command(&[], "ip").args(["address", "add", "35.199.192.5", "dev", "lo"]));
        let (gateway, _backends) =
            Gateway::with_backends::<1>("[rate_limit]\nqueries_per_second = 1");
        assert_eq!(
            count_refused(gateway.udp().source("35.199.192.5".parse().unwrap())),
            0
        );
        assert_ne!(count_refused(gateway.udp()), 0);
    });
}

#[test]
fn datagrams_that_the_kernel_drops_are_counted() {
    let (gateway, _backends) = Gateway::with_backends::<1>("[server]\nreceive_buffer = '64KiB'");
    let mut client = gateway.udp().connect().unwrap();
    gateway.signal("STOP");
    for _ in 0..1000 {
        client.send(&query("example.test", RecordType::A)).unwrap();
    }
    gateway.signal("CONT");

    let drops = || gateway.metric("dnsgate_kernel_drops_total", &[]) as usize;
    wait_until("each datagram to be counted once", || {
        drops() + gateway.queries_ended("no_zone") == 1000
    });
    assert_ne!(drops(), 0);
}
