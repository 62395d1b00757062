//! What a running dnsgate says about itself.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::http;
use crate::process::Process;

/// The watch retries within 8 s.
const WATCH_LIMIT: Duration = Duration::from_secs(20);

/// The sum of the samples of `metric` whose labels contain `label`, which may be empty.
pub fn sum(gateway: &Process, metric: &str, label: &str) -> Result<f64> {
    let page = http::request(
        gateway.http.context("it serves no metrics")?,
        "GET",
        "/metrics",
        "",
    )?;
    let samples = page.lines().filter_map(|line| line.rsplit_once(' '));
    let chosen = samples
        .filter(|(series, _)| series.split('{').next() == Some(metric) && series.contains(label));
    chosen.map(|(_, value)| Ok(value.parse::<f64>()?)).sum()
}

/// Queries sent to backends. Probes, one a second for each backend, are not among them.
pub fn upstream_queries(gateway: &Process) -> Result<f64> {
    sum(gateway, "dnsgate_backend_attempts_total", "")
}

pub fn watched_answers(gateway: &Process) -> Result<f64> {
    sum(gateway, "dnsgate_outcomes_total", "outcome=\"watched\"")
}

pub fn await_watch(gateway: &Process) -> Result<()> {
    let start = Instant::now();
    while sum(gateway, "dnsgate_watch_active", "").unwrap_or(0.0) == 0.0 {
        ensure!(
            start.elapsed() < WATCH_LIMIT,
            "the watch did not start; see dnsgate's log"
        );
        thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}
