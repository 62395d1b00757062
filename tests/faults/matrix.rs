//! The fault matrix: three backends, default settings, 100 queries a second, no retries.
//!
//! The fault hits the busiest backend. A query fails unless its right answer arrives within a second.

use std::cmp::Reverse;
use std::time::Duration;

use crate::support::*;
use crate::total_queries;

const RATE: u32 = 100;
const BEFORE: usize = 100;
const AFTER: usize = 500;
const MOST_UPSTREAM_PER_QUERY: f64 = 1.25;

fn succeeded(outcome: &Outcome) -> bool {
    outcome.is_right() && outcome.latency <= Duration::from_secs(1)
}

fn check(fault: &str, inject: fn(&[Backend; 3])) {
    check_with(
        fault,
        |index| format!("n{index}.service.consul"),
        MOST_UPSTREAM_PER_QUERY,
        inject,
    );
}

/// `inject` gets the backends with the busiest first.
fn check_with(
    fault: &str,
    names: fn(usize) -> String,
    most_upstream: f64,
    inject: fn(&[Backend; 3]),
) {
    on_each_transport(|transport| {
        let (gateway, mut backends) = Gateway::with_backends::<3>("");
        let client = gateway.client(transport).timeout(Duration::from_secs(3));
        Load::of(BEFORE, client, RATE, names)
            .finish()
            .assert_all(Outcome::is_right);

        backends.sort_by_key(|backend| Reverse(backend.queries()));
        // A killed backend counts nothing, and a lost datagram is seen only by its sender.
        let upstream = || {
            (
                total_queries(&backends),
                gateway.metric("dnsgate_backend_attempts_total", &[]) as usize,
            )
        };
        let before = upstream();
        inject(&backends);
        let outcomes = Load::of(AFTER, client, RATE, move |index| names(BEFORE + index)).finish();
        let after = upstream();

        let per_query = (after.0 - before.0).max(after.1 - before.1) as f64 / AFTER as f64;
        let failed = outcomes
            .iter()
            .filter(|outcome| !succeeded(outcome))
            .count();
        let slowest = outcomes
            .iter()
            .map(|outcome| outcome.latency)
            .max()
            .unwrap()
            .as_millis();
        println!(
            "{fault}, {transport:?}: {failed} of {AFTER} failed, {per_query:.3} upstream queries each, slowest {slowest} ms"
        );
        outcomes.assert_all(succeeded);
        assert!(
            per_query <= most_upstream,
            "{per_query} upstream queries for each client query"
        );
    });
}

#[test]
fn no_fault() {
    check_with(
        "no fault",
        |index| format!("n{index}.service.consul"),
        1.15,
        |_| {},
    );
}

#[test]
fn killed() {
    check("killed", |[busiest, ..]| busiest.kill());
}

#[test]
fn frozen() {
    check("frozen", |[busiest, ..]| busiest.fault(Fault::Frozen));
}

#[test]
fn two_of_three_frozen() {
    check("two of three frozen", |backends| {
        backends[..2]
            .iter()
            .for_each(|backend| backend.fault(Fault::Frozen))
    });
}

#[test]
fn servfail_to_everything() {
    check("SERVFAIL", |[busiest, ..]| {
        busiest.fault(Fault::Rcode(ResponseCode::ServFail))
    });
}

#[test]
fn refused_to_everything() {
    check("REFUSED", |[busiest, ..]| {
        busiest.fault(Fault::Rcode(ResponseCode::Refused))
    });
}

#[test]
fn nxdomain_to_everything() {
    check("NXDOMAIN", |[busiest, ..]| {
        busiest.fault(Fault::Rcode(ResponseCode::NXDomain))
    });
}

#[test]
fn slow_by_500_ms() {
    check("500 ms slow", |[busiest, ..]| {
        busiest.fault(Fault::Slow(Duration::from_millis(500)))
    });
}

#[test]
fn drops_a_fifth() {
    check("drops 20%", |[busiest, ..]| {
        busiest.fault(Fault::Drops(0.2))
    });
}

#[test]
fn replies_with_another_question() {
    check("another question", |[busiest, ..]| {
        busiest.fault(Fault::OtherQuestion)
    });
}

#[test]
fn replies_with_garbage() {
    check("garbage", |[busiest, ..]| busiest.fault(Fault::Garbage));
}

#[test]
fn all_frozen_with_names_seen_before() {
    let twenty_names = |index| format!("n{}.service.consul", index % 20);
    check_with(
        "all frozen",
        twenty_names,
        MOST_UPSTREAM_PER_QUERY,
        |backends| {
            backends
                .iter()
                .for_each(|backend| backend.fault(Fault::Frozen));
        },
    );
}
