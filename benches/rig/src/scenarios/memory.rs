//! Whether dnsgate's memory stays flat under a long flood of new names.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::trial::{LONG_TTL, Trial, new_names};
use crate::lab::Lab;
use crate::load::{Load, Transport};
use crate::report::{Column, Row, Table, number};
use crate::subject::Subject::Dnsgate;

pub const FLOOD_NAMES: u64 = 10_000_000;
const STAGES: u64 = 5;
/// The default cache size, and the allowance for everything else.
const LIMIT_MIB: f64 = 64.0 + 32.0;
/// A subject slower than this has stalled, and the flood ends rather than hangs.
const SLOWEST_RATE: u64 = 1000;

pub fn flood(lab: &Lab) -> Result<Table> {
    let columns = [
        Column::new("Resident memory, MiB", 1),
        Column::new("Answers per CPU-second", 0),
        Column::new("Failed", 0),
    ];
    let mut table = Table::new("dnsgate under a flood of new names", &columns, Vec::new());
    if !lab.selects(Dnsgate) {
        return Ok(table);
    }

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
        let mut row = Row::new(&format!("after {names} names"));
        row.rounds.push(vec![
            trial.server().resident_mib()?,
            tally.right as f64 / cpu.as_secs_f64(),
            tally.failed() as f64,
        ]);
        table.rows.push(row);
    }

    let peak = trial.server().peak_resident_mib()?;
    let within = peak <= LIMIT_MIB;
    // A shorter flood can miss the target, but it cannot meet it.
    let conclusive = lab.options.flood_names >= FLOOD_NAMES || !within;
    table.judge(
        format!("at most {LIMIT_MIB} MiB, the cache size plus 32, over ten million names"),
        conclusive.then(|| (format!("{peak:.1} MiB at the peak"), within)),
    );
    Ok(table)
}
