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
}

pub struct Counts {
    /// NOERROR replies; `dnsperf` does not look inside them.
    pub answered: f64,
    pub failed: f64,
}

impl Dnsperf {
    pub fn new(lab: &Lab, core: Core, outstanding: usize, names: impl Iterator<Item = String>) -> Result<Self> {
        let lines: String = names.map(|name| name + " A\n").collect();
        Ok(Self { queries: lab.write("dnsperf-queries.txt", &lines)?, core, outstanding })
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
        let output = command.args(flags.split(' ')).arg(&self.queries).output()?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "dnsperf failed: {complaint}");

        let text = String::from_utf8_lossy(&output.stdout);
        let sent = number_after(&text, "Queries sent:");
        let sent = sent.with_context(|| format!("dnsperf printed no statistics: {text}"))?;
        let answered = number_after(&text, "NOERROR").unwrap_or(0.0);
        Ok(Counts { answered, failed: sent - answered })
    }
}

fn number_after(text: &str, label: &str) -> Option<f64> {
    let (_, rest) = text.rsplit_once(label)?;
    rest.split_whitespace().next()?.parse().ok()
}
