//! Load over DoT and DoH, from `dnsperf`.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::lab::{Core, Lab};
use crate::load::{SOCKETS, Tally};
use crate::process::output_of;

/// Asks for `rate` names a second in `mode`, which is `dot` or `doh`. Any NOERROR reply counts as right.
pub fn run(
    lab: &Lab,
    mode: &str,
    server: SocketAddr,
    rate: u32,
    duration: Duration,
) -> Result<Tally> {
    let names: String = (0..10_000)
        .map(|number| format!("{mode}{number}.service.consul A\n"))
        .collect();
    let names = lab.write(&format!("dnsperf-{mode}.txt"), &names)?;
    // Without qps-threshold-wait, dnsperf spins between queries and takes a core from the subject.
    let flags = format!(
        "-s {} -p {} -m {mode} -O doh-uri=https://bench/dns-query -c {SOCKETS} -q 200 -t 1 -b 4096 \
         -Q {rate} -O qps-threshold-wait=0 -l {:.3} -d",
        server.ip(),
        server.port(),
        duration.as_secs_f64(),
    );
    let text = output_of(
        lab.command(Core::Any, "dnsperf")
            .args(flags.split(' '))
            .arg(names),
    )?;
    let mut tally = Tally::default();
    tally.sent = number_after(&text, "Queries sent:")
        .with_context(|| format!("dnsperf printed no statistics: {text}"))?;
    tally.right = number_after(&text, "NOERROR").unwrap_or(0);
    Ok(tally)
}

fn number_after(text: &str, label: &str) -> Option<u64> {
    let (_, rest) = text.rsplit_once(label)?;
    rest.split_whitespace().next()?.parse().ok()
}
