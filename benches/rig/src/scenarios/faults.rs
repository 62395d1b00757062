//! What clients get when there is too much load, or a backend is lost.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::Signal;

use crate::lab::{Core, Lab, alongside};
use crate::launch::{self, Setup};
use crate::load::{Load, Transport};
use crate::process::Process;
use crate::report::Bound::{AtLeast, AtMost};
use crate::report::{Column, Table};
use crate::subject::Subject::{self, Dnsdist, Dnsgate, Floor};
use crate::trial::{NO_TTL, Trial, WARM_UP, new_names};

/// The load aims at twice the peak. A run in which it falls short of this proves nothing.
const LEAST_OVERLOAD: f64 = 1.9;
/// A subject less busy than this was held back by the load's core, and its peak is not its capacity.
const LEAST_BUSY_PERCENT: f64 = 90.0;
const FAULTS: [(&str, Signal); 2] = [
    ("backend killed", Signal::SIGKILL),
    ("backend frozen", Signal::SIGSTOP),
];
const BEFORE_FAULT: Duration = Duration::from_millis(300);

pub fn overload(lab: &Lab) -> Result<Vec<Table>> {
    const CASE: &str = "forwarded";
    let columns = [
        Column::new("Peak, answers per second", 0),
        Column::new("Offered, times the peak", 2),
        Column::new("Answered, % of the peak", 0),
        Column::new("CPU at the peak, % of a core", 0),
    ];
    let mut table = Table::new("Twice the capacity", &columns);
    let (transport, duration) = (Transport::SegmentedUdp, lab.options.duration);
    lab.compare(
        &mut table,
        &[Floor, Dnsgate, Dnsdist],
        &[(CASE, ())],
        |subject, ()| {
            let mut trial = Trial::forwarding(lab, subject)?;
            let (saturated, cpu) = trial.run_warm(Load::saturating(transport, duration))?;
            let peak = saturated.right_per_second();
            let (flooded, _) = trial.run(Load::steady(transport, 2.0 * peak, duration))?;
            Ok(vec![
                peak,
                flooded.sent_per_second() / peak,
                100.0 * flooded.right_per_second() / peak,
                100.0 * cpu.div_duration_f64(duration),
            ])
        },
    )?;
    if let Some(row) = table.row(&Dnsgate.label(CASE))
        && row.median(1) >= LEAST_OVERLOAD
        && row.median(3) >= LEAST_BUSY_PERCENT
    {
        let answered = row.median(2);
        let floor = table.median(&Floor.label(CASE), 2).unwrap_or(100.0);
        table.judge(
            columns[2].heading,
            Some(answered),
            AtLeast(floor.round().min(90.0)),
        );
    }
    Ok(vec![table])
}

pub fn failover(lab: &Lab) -> Result<Vec<Table>> {
    let columns = [
        Column::FAILED,
        Column {
            heading: "Sent, all rounds",
            ..Column::FAILED
        },
        Column::new("Slowest query, ms", 1),
    ];
    let mut table = Table::new(
        "One of three backends lost at 20,000 queries a second",
        &columns,
    );
    lab.compare(
        &mut table,
        &[Dnsgate, Dnsdist],
        &FAULTS,
        |subject, &signal| lose_backend(lab, subject, signal),
    )?;
    for (fault, _) in FAULTS {
        let failed = table.row(&Dnsgate.label(fault)).map(|row| row.sum(0));
        table.judge(format!("failed queries, {fault}"), failed, AtMost(0.0));
    }
    Ok(vec![table])
}

fn lose_backend(lab: &Lab, subject: Subject, signal: Signal) -> Result<Vec<f64>> {
    let addresses = [(); 3].map(|()| lab.fresh_address());
    let backends = addresses.map(|address| lab.backend(Core::Load, NO_TTL, &[address]));
    let backends = backends.into_iter().collect::<Result<Vec<_>>>()?;
    let gateway = launch::start(lab, subject, &Setup::forwarding_to(&addresses))?;
    let mut names = new_names();
    let load = |duration| Load::steady(Transport::Udp, 20_000.0, duration);
    load(WARM_UP).run(gateway.address, &mut names)?;

    let (tally, ()) = alongside(
        |_| busiest(&backends)?.signal(signal),
        || load(BEFORE_FAULT + lab.options.duration).run(gateway.address, &mut names),
    )?;
    let slowest = tally.latency(1.0).as_secs_f64() * 1e3;
    Ok(vec![tally.failed() as f64, tally.sent as f64, slowest])
}

/// Watches the backends until the fault is due, and returns the one that worked hardest.
fn busiest(backends: &[Process]) -> Result<&Process> {
    let cpu_times = || backends.iter().map(Process::cpu_time).collect();
    let before: Result<Vec<Duration>> = cpu_times();
    thread::sleep(BEFORE_FAULT);
    let (before, after) = (before?, cpu_times()?);
    let index = (0..backends.len()).max_by_key(|&index| after[index] - before[index]);
    Ok(&backends[index.context("no backends")?])
}
