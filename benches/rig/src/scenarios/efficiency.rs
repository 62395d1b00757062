//! What a subject costs when it is far from its capacity.

use std::thread;
use std::time::Duration;

use anyhow::Result;

use super::trial::{Trial, WARM_UP};
use crate::lab::{Lab, with_exact_timers};
use crate::load::{Load, Transport};
use crate::report::{Column, Table};
use crate::subject::Subject::{self, Direct, Dnsdist, Dnsgate, Floor};

pub fn latency(lab: &Lab) -> Result<Table> {
    let load = Load::steady(Transport::Udp, 10_000.0, lab.options.duration);
    let rows = lab.compare(&[Direct, Floor, Dnsgate, Dnsdist], |subject| {
        let mut trial = Trial::forwarding(lab, subject)?;
        let (tally, cpu) = with_exact_timers(|| trial.run_warm(load))?;
        let [median, p99] = [0.5, 0.99].map(|share| tally.latency(share).as_secs_f64() * 1e6);
        let busy = 100.0 * cpu.div_duration_f64(load.duration);
        Ok(vec![median, p99, busy, tally.failed() as f64])
    })?;
    let columns = [
        Column::new("Median, µs", 0),
        Column::new("p99, µs", 0),
        Column::new("CPU, % of a core", 1),
        Column::FAILED,
    ];
    let mut table = Table::new("Round trip at 10,000 queries a second", &columns, rows);
    for (column, statistic) in ["median", "p99"].into_iter().enumerate() {
        let median = |subject: Subject| table.median(subject.label(), column);
        let added = |subject| Some(median(subject)? - median(Direct)?);
        let (kind, both) = match median(Direct) {
            Some(_) => ("added latency", added(Dnsgate).zip(added(Dnsdist))),
            None => ("round trip", median(Dnsgate).zip(median(Dnsdist))),
        };
        table.judge(
            format!("{statistic} {kind} no worse than dnsdist's"),
            both.map(|(ours, theirs)| {
                (format!("{ours:.0} against {theirs:.0} µs"), ours <= theirs)
            }),
        );
    }
    Ok(table)
}

pub fn round_trip(lab: &Lab) -> Result<Table> {
    let load = Load::one_at_a_time(lab.options.duration);
    let columns = [
        Column::new("Median, µs", 1),
        Column::new("p99, µs", 0),
        Column::FAILED,
    ];
    let cases = [("forwarded", false), ("cached", true)];
    against_dnsdist(
        lab,
        "Round trip, one query at a time",
        &columns,
        &cases,
        |subject, cached| {
            let mut trial = if cached {
                Trial::cached(lab, subject, 1000)
            } else {
                Trial::forwarding(lab, subject)
            }?;
            let (tally, _) = trial.run_warm(load)?;
            let [median, p99] = [0.5, 0.99].map(|share| tally.latency(share).as_secs_f64() * 1e6);
            Ok(vec![median, p99, tally.failed() as f64])
        },
    )
}

pub fn steady(lab: &Lab) -> Result<Table> {
    let columns = [Column::new("CPU, % of a core", 2), Column::FAILED];
    let cases = [("1,000 a second", 1000.0), ("10,000 a second", 10_000.0)];
    against_dnsdist(
        lab,
        "Forwarding at a steady rate",
        &columns,
        &cases,
        |subject, rate| {
            let load = Load::steady(Transport::Udp, rate, lab.options.duration);
            let mut trial = Trial::forwarding(lab, subject)?;
            let (tally, cpu) = with_exact_timers(|| trial.run_warm(load))?;
            Ok(vec![
                100.0 * cpu.div_duration_f64(load.duration),
                tally.failed() as f64,
            ])
        },
    )
}

/// Measures the floor, dnsgate and dnsdist in each case. dnsgate's first column must not be above dnsdist's.
fn against_dnsdist<T: Copy>(
    lab: &Lab,
    title: &'static str,
    columns: &[Column],
    cases: &[(&str, T)],
    measure: impl Fn(Subject, T) -> Result<Vec<f64>>,
) -> Result<Table> {
    let label = |subject: Subject, case: &str| format!("{}, {case}", subject.label());
    let each_subject = |&(case, value)| {
        [Floor, Dnsgate, Dnsdist].map(|subject| (label(subject, case), (subject, value)))
    };
    let trials: Vec<_> = cases
        .iter()
        .flat_map(each_subject)
        .filter(|(_, (subject, _))| lab.selects(*subject))
        .collect();
    let mut table = Table::new(
        title,
        columns,
        lab.interleave(&trials, |&(subject, value)| measure(subject, value))?,
    );
    for (case, _) in cases {
        let ratio = table.ratio(&label(Dnsgate, case), &label(Dnsdist, case));
        table.judge(
            format!("{case}: no more than dnsdist"),
            ratio.map(|ratio| (format!("{ratio:.2}×"), ratio <= 1.0)),
        );
    }
    Ok(table)
}

pub fn idle(lab: &Lab) -> Result<Table> {
    // Long enough to include a health check.
    let duration = lab.options.duration.max(Duration::from_secs(1));
    let subjects = [&[Dnsgate][..], &Subject::PEERS].concat();
    let rows = lab.compare(&subjects, |subject| {
        let trial = Trial::forwarding(lab, subject)?;
        let server = trial.server();
        thread::sleep(WARM_UP);
        let ((), cpu) = server.cpu_during(|| {
            thread::sleep(duration);
            Ok(())
        })?;
        let busy = 100.0 * cpu.div_duration_f64(duration);
        Ok(vec![busy, server.resident_mib()?])
    })?;
    let columns = [
        Column::new("CPU, % of a core", 2),
        Column::new("Resident memory, MiB", 1),
    ];
    let mut table = Table::new("Idle, with one worker", &columns, rows);
    for (column, limit, unit) in [(0, 1.0, "% of a core"), (1, 16.0, " MiB")] {
        let used = table.median(Dnsgate.label(), column);
        table.judge(
            format!("under {limit}{unit}"),
            used.map(|used| (format!("{used:.2}{unit}"), used < limit)),
        );
    }
    Ok(table)
}
