//! What a query costs dnsgate with the query log on, against off.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::thread;
use std::time::Duration;

use anyhow::Result;

use super::trial::{LONG_TTL, NO_TTL, Trial, new_names};
use crate::lab::{Lab, with_exact_timers};
use crate::load::{Load, Names, Transport};
use crate::report::{Column, Table};
use crate::subject::Subject::Dnsgate;

/// In memory, so that the figure is dnsgate's and not the disk's.
const FILE: &str = "/dev/shm/queries.jsonl";
/// Time for the log's thread to write what is queued. Its CPU meanwhile is counted.
const FLUSH: Duration = Duration::from_millis(300);
const STEADY: &str = "forwarding 10,000 a second";
/// Each load's name, its rate unless it saturates, and whether its answers are cached.
const LOADS: [(&str, Option<f64>, bool); 3] = [
    (STEADY, Some(10_000.0), false),
    ("forwarding at capacity", None, false),
    ("cache hits at capacity", None, true),
];

pub fn query_log(lab: &Lab) -> Result<Table> {
    let label = |load: &str, logged| format!("{load}, log {}", if logged { "on" } else { "off" });
    let both = |(load, rate, cached)| {
        [false, true].map(|logged| (label(load, logged), (rate, cached, logged)))
    };
    let trials: Vec<_> = LOADS
        .into_iter()
        .filter(|_| lab.selects(Dnsgate))
        .flat_map(both)
        .collect();
    let rows = lab.interleave(&trials, |&(rate, cached, logged)| {
        measure(lab, rate, cached, logged)
    })?;
    let columns = [
        Column::new("CPU a query, µs", 2),
        Column::new("Logged, %", 1),
        Column::FAILED,
    ];
    let mut table = Table::new("dnsgate with and without the query log", &columns, rows);
    for (load, ..) in LOADS {
        let extra = table
            .ratio(&label(load, true), &label(load, false))
            .map(|cost| 100.0 * (cost - 1.0));
        let outcome = extra.map(|extra| (format!("{extra:+.1}%"), extra < 15.0));
        table.judge(format!("{load}: the log costs under 15% a query"), outcome);
    }
    let logged = table.row(&label(STEADY, true)).map(|row| row.spread(1).0);
    table.judge(
        format!("{STEADY}: no entry is lost"),
        logged.map(|logged| (format!("{logged:.2}%"), logged >= 100.0)),
    );
    Ok(table)
}

fn measure(lab: &Lab, rate: Option<f64>, cached: bool, logged: bool) -> Result<Vec<f64>> {
    File::create(FILE)?;
    let (ttl, names) = if cached {
        (LONG_TTL, Names::repeating(&["consul".into()], 1000))
    } else {
        (NO_TTL, new_names())
    };
    let more = if logged {
        format!("[query_log]\nfile = \"{FILE}\"\n")
    } else {
        String::new()
    };
    let mut trial = Trial::start(lab, Dnsgate, ttl, 1, names, |setup| {
        setup.more_tables = more
    })?;
    let duration = lab.options.duration;
    let load = rate.map_or(Load::saturating(Transport::Udp, duration), |rate| {
        Load::steady(Transport::Udp, rate, duration)
    });
    trial.fill_cache(1000)?;
    let lines_after_flush = || -> Result<usize> {
        thread::sleep(FLUSH);
        Ok(BufReader::new(File::open(FILE)?).split(b'\n').count())
    };
    let (lines_before, cpu_before) = (lines_after_flush()?, trial.server().cpu_time()?);
    let (tally, _) = with_exact_timers(|| trial.run(load))?;
    let (lines, cpu) = (
        lines_after_flush()? - lines_before,
        trial.server().cpu_time()? - cpu_before,
    );
    fs::remove_file(FILE)?;
    let sent = tally.sent as f64;
    Ok(vec![
        cpu.as_secs_f64() * 1e6 / sent,
        100.0 * lines as f64 / sent,
        tally.failed() as f64,
    ])
}
