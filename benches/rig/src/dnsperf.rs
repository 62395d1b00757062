//! Load from `dnsperf`, a generator that this project did not write.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::lab::{Core, Lab};
use crate::load::SOCKETS;

pub struct Dnsperf {
    queries: PathBuf,
    core: Core,
    outstanding: usize,
    more_flags: Vec<String>,
}

pub struct Counts {
    /// NOERROR replies; `dnsperf` does not look inside them.
    pub answered: f64,
    pub failed: f64,
}

impl Dnsperf {
    /// The names take the record `types` in turn.
    pub fn new(
        lab: &Lab,
        core: Core,
        outstanding: usize,
        names: impl Iterator<Item = String>,
        types: &[&str],
    ) -> Result<Self> {
        let lines: Vec<String> = names
            .zip(types.iter().cycle())
            .map(|(name, kind)| format!("{name} {kind}\n"))
            .collect();
        // Named after its first query, so that two loads can run at once.
        let first = lines
            .first()
            .and_then(|line| line.split('.').next())
            .context("no names")?;
        let queries = lab.write(&format!("dnsperf-{first}.txt"), &lines.concat())?;
        Ok(Self {
            queries,
            core,
            outstanding,
            more_flags: Vec::new(),
        })
    }

    pub fn at_rate(mut self, queries_per_second: u32) -> Self {
        // Without the option it spins between queries, and takes a core from the subject.
        self.more_flags.extend([
            "-Q".into(),
            queries_per_second.to_string(),
            "-O".into(),
            "qps-threshold-wait=0".into(),
        ]);
        self
    }

    /// `dot` or `doh`.
    pub fn over(mut self, mode: &str) -> Self {
        self.more_flags
            .extend(["-m", mode, "-O", "doh-uri=https://bench/dns-query"].map(String::from));
        self
    }

    pub fn run(&self, lab: &Lab, server: SocketAddr, duration: Duration) -> Result<Counts> {
        let flags = format!(
            "-s {} -p {} -c {SOCKETS} -q {} -l {:.3} -t 1 -b 4096 -d",
            server.ip(),
            server.port(),
            self.outstanding,
            duration.as_secs_f64(),
        );
        let mut command = lab.command(self.core, "dnsperf");
        let output = command
            .args(flags.split(' '))
            .arg(&self.queries)
            .args(&self.more_flags)
            .output()?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "dnsperf failed: {complaint}");

        let text = String::from_utf8_lossy(&output.stdout);
        let sent = number_after(&text, "Queries sent:");
        let sent = sent.with_context(|| format!("dnsperf printed no statistics: {text}"))?;
        let answered = number_after(&text, "NOERROR").unwrap_or(0.0);
        Ok(Counts {
            answered,
            failed: sent - answered,
        })
    }
}

fn number_after(text: &str, label: &str) -> Option<f64> {
    let (_, rest) = text.rsplit_once(label)?;
    rest.split_whitespace().next()?.parse().ok()
}
