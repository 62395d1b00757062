//! What clients get when there is too much load, or a backend is lost.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::Signal;

use super::trial::{NO_TTL, Trial, WARM_UP, new_names};
use crate::lab::{Core, Lab};
use crate::load::{Load, Transport};
use crate::process::Process;
use crate::report::{Column, Table, number};
use crate::subject::Setup;
use crate::subject::Subject::{self, Dnsdist, Dnsgate, Floor};

/// The load aims at twice the peak. A run in which it falls short of this proves nothing.
const LEAST_OVERLOAD: f64 = 1.9;
/// A subject less busy than this was held back by the load's core, and its peak is not its capacity.
const LEAST_BUSY_PERCENT: f64 = 90.0;
const FAULTS: [(&str, Signal); 2] = [("killed", Signal::SIGKILL), ("frozen", Signal::SIGSTOP)];
const BEFORE_FAULT: Duration = Duration::from_millis(300);

pub fn overload(lab: &Lab) -> Result<Table> {
    let (transport, duration) = (Transport::SegmentedUdp, lab.options.duration);
    let rows = lab.compare(&[Floor, Dnsgate, Dnsdist], |subject| {
        let mut trial = Trial::forwarding(lab, subject)?;
        let (saturated, cpu) = trial.run_warm(Load::saturating(transport, duration))?;
        let peak = saturated.right_per_second();
        let (flooded, _) = trial.run(Load::steady(transport, 2.0 * peak, duration))?;
        let delivered = 100.0 * flooded.right_per_second() / peak;
        Ok(vec![
            peak,
            flooded.sent_per_second() / peak,
            delivered,
            100.0 * cpu.div_duration_f64(duration),
        ])
    })?;
    let columns = [
        Column::new("Peak, answers per second", 0),
        Column::new("Offered, times the peak", 2),
        Column::new("Answered, % of the peak", 0),
        Column::new("CPU at the peak, % of a core", 0),
    ];
    let mut table = Table::new("Twice the capacity", &columns, rows);
    let overloaded = table.row(Dnsgate.label());
    let overloaded = overloaded
        .filter(|row| row.median(1) >= LEAST_OVERLOAD && row.median(3) >= LEAST_BUSY_PERCENT);
    let delivered = overloaded.map(|row| row.median(2));
    let least = table
        .median(Floor.label(), 2)
        .map_or(90.0, |floor| floor.min(90.0));
    table.judge(
        "90% of the peak at twice the capacity, or as much as the floor",
        delivered.map(|delivered| (format!("{delivered:.1}%"), delivered >= least)),
    );
    Ok(table)
}

pub fn failover(lab: &Lab) -> Result<Table> {
    let label = |subject: Subject, fault| format!("{}, backend {fault}", subject.label());
    let subjects = [Dnsgate, Dnsdist].into_iter();
    let trials: Vec<_> = subjects
        .filter(|subject| lab.selects(*subject))
        .flat_map(|subject| {
            FAULTS.map(|(fault, signal)| (label(subject, fault), (subject, signal)))
        })
        .collect();
    let rows = lab.interleave(&trials, |&(subject, signal)| {
        lose_backend(lab, subject, signal)
    })?;
    let columns = [
        Column::FAILED,
        Column {
            heading: "Sent, all rounds",
            ..Column::FAILED
        },
        Column::new("Slowest query, ms", 1),
    ];
    let title = "One of three backends lost at 20,000 queries a second";
    let mut table = Table::new(title, &columns, rows);
    for (fault, _) in FAULTS {
        let outcome = table.row(&label(Dnsgate, fault)).map(|row| {
            let [failed, sent] = [0, 1].map(|column| number(row.sum(column), 0));
            (format!("{failed} of {sent}"), row.sum(0) == 0.0)
        });
        table.judge(format!("no query fails when a backend is {fault}"), outcome);
    }
    Ok(table)
}

fn lose_backend(lab: &Lab, subject: Subject, signal: Signal) -> Result<Vec<f64>> {
    let addresses = [(); 3].map(|()| lab.fresh_address());
    let backends = addresses.map(|address| lab.backend(Core::Load, NO_TTL, &[address]));
    let backends = backends.into_iter().collect::<Result<Vec<_>>>()?;
    let gateway = subject.start(lab, &Setup::forwarding_to(&addresses))?;
    let mut names = new_names();
    let load = |duration| Load::steady(Transport::Udp, 20_000.0, duration);
    load(WARM_UP).run(gateway.address, &mut names)?;

    let tally = thread::scope(|scope| {
        let fault = scope.spawn(|| busiest(&backends)?.signal(signal));
        let tally = load(BEFORE_FAULT + lab.options.duration).run(gateway.address, &mut names);
        fault.join().expect("the fault's thread does not panic")?;
        tally
    })?;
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
