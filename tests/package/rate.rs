//! A measurement, not a test: the highest rate at which restarts with a full cache lose nothing.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use crate::support::{Process, command, require, run_ok};
use crate::*;

const RATES: [u32; 9] = [
    1_000, 2_000, 5_000, 10_000, 20_000, 50_000, 100_000, 150_000, 200_000,
];
const SERVICES: u32 = 100;
const RESTARTS: u32 = 3;
const SECONDS: u32 = 6;

#[test]
#[ignore = "a measurement: cargo test --release --test package rate -- --ignored --nocapture"]
fn highest_rate_at_which_restarts_lose_nothing() {
    if !require(&["dnsperf"]) {
        return;
    }
    on_gateway(|host| {
        for index in 0..SERVICES {
            host.consul.register(
                &format!("s{index}"),
                "node",
                &SERVICE_ADDRESS.to_string(),
                &[],
            );
        }
        fill_the_cache(host);
        println!(
            "\n{:>8} {:>9} {:>9} {:>9} {:>9}",
            "rate", "sent", "lost", "failed", "slowest"
        );
        let highest = RATES
            .into_iter()
            .map_while(|rate| lossless_rate(host, rate))
            .max();
        println!(
            "highest rate with nothing lost or failed in {RESTARTS} restarts: {} q/s",
            highest.unwrap_or(0)
        );
        // Each start hashes names to shards anew, and the shards that get more than their share evict a few.
        wait_until("the cache to have outlasted the restarts", || {
            share_of_cache_used(host) > 0.95
        });
    });
}

/// With names that Consul answers for any address.
fn fill_the_cache(host: &Host) {
    let names = tempfile::NamedTempFile::new().unwrap();
    let is_full = || share_of_cache_used(host) > 0.98;
    for batch in (0..100).take_while(|_| !is_full()) {
        let lines = (0..20_000).map(|index| format!("0a{batch:02x}{index:04x}.addr.consul A\n"));
        fs::write(&names, lines.collect::<String>()).unwrap();
        run_ok(
            command(&[], "dnsperf")
                .args(["-s", "127.0.0.1", "-d"])
                .arg(names.path()),
        );
    }
    assert!(is_full());
}

fn share_of_cache_used(host: &Host) -> f64 {
    let page = host.sh_ok("curl --silent --fail 127.0.0.1:9153/metrics");
    let metric = |name| {
        page.lines()
            .find_map(|line| line.strip_prefix(name)?.trim().parse::<f64>().ok())
            .unwrap()
    };
    metric("dnsgate_cache_used_bytes") / metric("dnsgate_cache_capacity_bytes")
}

/// The rate that was really sent, which on a busy machine is below the one asked for. `None` after any loss.
fn lossless_rate(host: &Host, rate: u32) -> Option<u32> {
    let folder = tempfile::tempdir().unwrap();
    let (names, report) = (folder.path().join("names"), folder.path().join("report"));
    fs::write(
        &names,
        (0..SERVICES)
            .map(|index| format!("s{index}.service.consul A\n"))
            .collect::<String>(),
    )
    .unwrap();
    // Many source ports reach every worker, and a wide window keeps dnsperf sending through the gap.
    let options = format!("-s 127.0.0.1 -c 128 -q 65000 -b 4096 -t 4 -l {SECONDS} -Q {rate} -d");
    let dnsperf = Process::spawn(
        command(&[], "dnsperf").args(options.split(' ')).arg(names),
        &report,
    );
    for _ in 0..RESTARTS {
        sleep(Duration::from_secs(1));
        host.restart();
    }
    assert_eq!(
        dnsperf.exit_status(),
        None,
        "the restarts outlasted the load"
    );
    dnsperf.wait_exit();

    let report = fs::read_to_string(report).unwrap();
    let figure = |label: &str| -> f64 {
        let after = report
            .split_once(label)
            .and_then(|(_, rest)| rest.split([' ', ')']).find(|word| !word.is_empty()));
        after
            .and_then(|word| word.trim().parse().ok())
            .unwrap_or_else(|| panic!("no {label:?} in {report}"))
    };
    let (sent, lost) = (figure("Queries sent:"), figure("Queries lost:"));
    let failed = sent - lost - figure("NOERROR");
    println!(
        "{rate:>8} {sent:>9} {lost:>9} {failed:>9} {:>7.0}ms",
        figure(", max") * 1000.0
    );
    (lost + failed == 0.0).then_some(sent as u32 / SECONDS)
}
