//! What a subject holds when idle, and whether dnsgate's memory stays flat under a long flood of new names.

use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::lab::Lab;
use crate::load::{Load, Transport};
use crate::options::FLOOD_NAMES;
use crate::report::Bound::AtMost;
use crate::report::{Column, Table, number};
use crate::subject::Subject::{self, Baseline, Dnsgate};
use crate::trial::{LONG_TTL, Trial, WARM_UP, new_names};

const STAGES: u64 = 5;
/// The default cache size, and the allowance for everything else.
const LIMIT_MIB: f64 = 64.0 + 32.0;
/// A subject slower than this has stalled, and the flood ends rather than hangs.
const SLOWEST_RATE: u64 = 1000;

pub fn idle(lab: &Lab) -> Result<Vec<Table>> {
    // Long enough to include a health check.
    let duration = lab.options.duration.max(Duration::from_secs(1));
    let columns = [
        Column::new("CPU, % of a core", 2),
        Column::new("Resident memory, MiB", 1),
    ];
    let mut table = Table::new("Idle, with one worker", &columns);
    let subjects = [&[Dnsgate, Baseline][..], &Subject::PEERS].concat();
    lab.compare(&mut table, &subjects, &[("idle", ())], |subject, ()| {
        let trial = Trial::forwarding(lab, subject)?;
        thread::sleep(WARM_UP);
        let before = trial.subject.cpu_time()?;
        thread::sleep(duration);
        let cpu = trial.subject.cpu_time()? - before;
        Ok(vec![
            100.0 * cpu.div_duration_f64(duration),
            trial.subject.resident_mib()?,
        ])
    })?;
    for (column, most) in [1.0, 16.0].into_iter().enumerate() {
        let used = table.median(&Dnsgate.label("idle"), column);
        table.judge(columns[column].heading, used, AtMost(most));
    }
    Ok(vec![table])
}

pub fn flood(lab: &Lab) -> Result<Vec<Table>> {
    if !lab.selects(Dnsgate) {
        return Ok(Vec::new());
    }
    let columns = [
        Column::new("Resident memory, MiB", 1),
        Column::new("Answers per CPU-second", 0),
        Column::new("Failed", 0),
    ];
    let mut table = Table::new("dnsgate under a flood of new names", &columns);
    let most_queries = lab.options.flood_names.div_ceil(STAGES);
    let time_limit = Duration::from_secs(1 + most_queries / SLOWEST_RATE);
    let load = Load {
        most_queries,
        ..Load::saturating(Transport::Udp, time_limit)
    };
    let mut trial = Trial::start(lab, Dnsgate, LONG_TTL, 1, new_names(), |_| {})?;
    for stage in 1..=STAGES {
        let (tally, cpu) = trial.run(load)?;
        ensure!(tally.sent == most_queries, "stalled in stage {stage}");
        let names = number((stage * most_queries) as f64, 0);
        let figures = vec![
            trial.subject.resident_mib()?,
            tally.right as f64 / cpu.as_secs_f64(),
            tally.failed() as f64,
        ];
        table.record(format!("after {names} names"), figures);
    }

    let peak = trial.subject.peak_resident_mib()?;
    // A shorter flood can miss the target, but cannot meet it.
    if lab.options.flood_names >= FLOOD_NAMES || peak > LIMIT_MIB {
        table.judge("peak memory, MiB", Some(peak), AtMost(LIMIT_MIB));
    }
    Ok(vec![table])
}
