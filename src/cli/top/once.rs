//! `top --once`: one reading of the live view, for a script or a ticket.

use std::{
    io::{self, Write},
    net::SocketAddr,
};

use anyhow::bail;
use serde::Serialize;
use tokio::time::timeout;

use super::{
    SILENCE,
    history::{History, Point},
    view::{backends_with_zones, rate, titled_rankings},
};
use crate::{
    admin::socket::{Rankings, ReplyStream, TopFrame},
    backend::BackendState,
    cli::{
        status::{readiness, state_text},
        terminal::{BOLD, PLAIN, Table, latency, or_dash, write_json},
    },
    observe::status::Status,
    policy::DomainName,
    text::printable,
};

/// How many rows of each ranking the text shows. JSON has them all.
const TEXT_ROWS: usize = 10;

#[derive(Serialize)]
struct TopReading<'a> {
    #[serde(flatten)]
    totals: Point,
    backends: Vec<BackendRate<'a>>,
    #[serde(flatten)]
    rankings: &'a Rankings,
    status: &'a Status,
}

#[derive(Serialize)]
struct BackendRate<'a> {
    zone: &'a DomainName,
    address: SocketAddr,
    state: BackendState,
    drained: bool,
    answers_per_second: Option<f64>,
}

/// Rates need two frames, so this takes a second.
pub async fn print(mut frames: ReplyStream<TopFrame>, json: bool) -> anyhow::Result<()> {
    let mut history = History::default();
    for _ in 0..2 {
        let Ok(frame) = timeout(SILENCE, frames.next()).await else {
            bail!("the gateway sent no figures; it may be frozen");
        };
        history.add(frame?);
    }
    let (Some(frame), Some(&totals)) = (&history.latest, history.points.back()) else {
        bail!("a worker is stuck, so there are no figures; see `dnsgate status`");
    };
    let backends = backends_with_zones(&frame.status).map(|(zone, backend)| BackendRate {
        zone: &zone.name,
        address: backend.report.address,
        state: backend.state,
        drained: backend.report.drained,
        answers_per_second: history.backend_rate(zone, backend),
    });
    let reading = TopReading {
        totals,
        backends: backends.collect(),
        rankings: &frame.rankings,
        status: &frame.status,
    };
    let out = &mut anstream::stdout().lock();
    if json {
        write_json(out, &reading)?;
    } else {
        write_text(out, &reading)?;
    }
    Ok(())
}

fn write_text(out: &mut impl Write, reading: &TopReading) -> io::Result<()> {
    let TopReading {
        totals,
        backends,
        rankings,
        status,
    } = reading;
    let (style, verdict) = readiness(status);
    writeln!(
        out,
        "{style}{verdict}{style:#}: {}",
        printable(&status.reason)
    )?;
    let [queries, nxdomain, errors, cached, stale] = [
        totals.rate,
        totals.nxdomain,
        totals.errors,
        totals.cached,
        totals.stale,
    ]
    .map(rate);
    writeln!(
        out,
        "queries {queries}/s, NXDOMAIN {nxdomain}/s, errors {errors}/s, cached {cached}/s, last good {stale}/s"
    )?;
    let [median, p99] = [totals.median, totals.p99].map(|seconds| or_dash(seconds.map(latency)));
    writeln!(out, "latency p50 {median}, p99 {p99}\n")?;

    let mut table = Table::default();
    table.row(BOLD, ["ZONE", "BACKEND", "ANS/S", "STATE"]);
    for backend in backends {
        let cells = [
            backend.zone.to_string(),
            backend.address.to_string(),
            or_dash(backend.answers_per_second.map(rate)),
            state_text(backend.state, backend.drained),
        ];
        table.row(PLAIN, cells);
    }
    table.write(out)?;

    for (title, rows) in titled_rankings(rankings) {
        if rows.is_empty() {
            continue;
        }
        writeln!(out, "\n{BOLD}{title}{BOLD:#}")?;
        let mut table = Table::default();
        for row in rows.iter().take(TEXT_ROWS) {
            table.row(PLAIN, [&rate(row.rate), &row.kind, &row.text]);
        }
        table.write(out)?;
    }
    Ok(())
}
