mod summary;

use std::{
    io::{self, Write},
    net::SocketAddr,
    process::ExitCode,
    time::Duration,
};

use anstyle::Style;
use anyhow::anyhow;

use self::summary::summary;
use super::{
    remote::Remote,
    terminal::{
        BAD, BOLD, GOOD, PLAIN, Table, WARNING, age, latency, or_dash, percent, write_json,
    },
};
use crate::{
    backend::BackendState,
    config::Source,
    host::reachable,
    observe::status::{BackendStatus, Status, WatchStatus, ZoneStatus},
    text::printable,
};

const HTTP_TIME_LIMIT: Duration = Duration::from_secs(5);

#[derive(Debug, clap::Args)]
pub struct StatusArgs {
    /// Print the same JSON as the HTTP route /status
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    remote: Remote,
}

pub async fn execute(source: Source, args: StatusArgs) -> anyhow::Result<ExitCode> {
    let status = fetch(&source, &args.remote).await?;
    let out = &mut anstream::stdout().lock();
    if args.json {
        write_json(out, &status)?;
    } else {
        write_text(out, &status)?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Asks over the control socket, and then over HTTP unless `--socket` has named the gateway.
async fn fetch(source: &Source, remote: &Remote) -> anyhow::Result<Status> {
    let socket_error = match remote.client(source)?.status().await {
        Ok(status) => return Ok(status),
        Err(error) => error,
    };
    if remote.socket.is_some() {
        return Err(socket_error.into());
    }
    let address = reachable(source.load_admin()?.listen);
    over_http(address).await.map_err(|http_error| {
        anyhow!(
            "{socket_error}\nhttp://{address}/status failed too: {}",
            anyhow::Error::new(http_error).root_cause()
        )
    })
}

async fn over_http(address: SocketAddr) -> reqwest::Result<Status> {
    // Plain HTTP needs no roots, and a host may have none to load.
    let client = reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only([])
        .timeout(HTTP_TIME_LIMIT)
        .build()?;
    client
        .get(format!("http://{address}/status"))
        .send()
        .await?
        .error_for_status()?
        .json()
        .await
}

/// The verdict that opens `status` and `top`.
pub fn readiness(status: &Status) -> (Style, &'static str) {
    match status {
        Status { live: false, .. } => (BAD, "STUCK"),
        Status { draining: true, .. } => (WARNING, "DRAINING"),
        Status { ready: false, .. } => (BAD, "NOT READY"),
        _ => (GOOD, "READY"),
    }
}

pub fn backend_style(backend: &BackendStatus) -> Style {
    match backend.state {
        BackendState::Good if backend.blamed.is_none() && !backend.report.drained => PLAIN,
        BackendState::Down => BAD,
        _ => WARNING,
    }
}

pub fn state_text(state: BackendState, drained: bool) -> String {
    if drained {
        format!("{state}, drained")
    } else {
        state.to_string()
    }
}

pub fn backend_reason(backend: &BackendStatus) -> String {
    match &backend.blamed {
        Some(why) if backend.state != BackendState::Down => {
            format!("avoided for now: {why}; {}", backend.report.reason)
        }
        _ => backend.report.reason.clone(),
    }
}

fn write_text(out: &mut impl Write, status: &Status) -> io::Result<()> {
    let (style, verdict) = readiness(status);
    let style = style.bold();
    writeln!(
        out,
        "{style}{verdict}{style:#}: {}",
        printable(&status.reason)
    )?;
    if !status.live {
        writeln!(
            out,
            "A worker is stuck, so the counts below read zero. Restart the gateway."
        )?;
    }
    for zone in &status.zones {
        writeln!(out, "\n{BOLD}zone {}{BOLD:#}", zone.name)?;
        backend_table(zone).write(out)?;
        advice_table(zone).write(out)?;
    }
    writeln!(out)?;
    summary(status).write(out)
}

fn backend_table(zone: &ZoneStatus) -> Table {
    let has_nodes = zone
        .backends
        .iter()
        .any(|backend| backend.report.node.is_some());
    let mut table = Table::default();
    let mut row = |style, cells: [&str; 7]| {
        let mut cells = cells.to_vec();
        if !has_nodes {
            cells.remove(1);
        }
        table.row(style, cells);
    };
    row(
        BOLD,
        [
            "BACKEND", "NODE", "STATE", "FOR", "LATENCY", "SHARE", "REASON",
        ],
    );
    for backend in &zone.backends {
        row(
            backend_style(backend),
            [
                &backend.report.address.to_string(),
                backend.report.node.as_deref().unwrap_or("-"),
                &state_text(backend.state, backend.report.drained),
                &age(Duration::from_secs(backend.seconds_in_state)),
                &or_dash(backend.latency_seconds.map(latency)),
                &or_dash(backend.share.map(percent)),
                &backend_reason(backend),
            ],
        );
    }
    table
}

/// The rows below a zone's backends: the state of the watch, notes and remedies.
fn advice_table(zone: &ZoneStatus) -> Table {
    let mut advice = Table::default();
    if let Some(watch) = &zone.watch {
        add_watch(&mut advice, watch);
        if let Some(remedy) = &watch.remedy
            && !zone.repeats_a_remedy(remedy)
        {
            advice.row(PLAIN, ["to do:", remedy]);
        }
    }
    for note in &zone.notes {
        let style = if zone.quiet_notes.contains(note) {
            PLAIN
        } else {
            WARNING
        };
        let text = match note.split_once("; ") {
            Some((trouble, remedy)) if zone.repeats_a_remedy(remedy) => trouble,
            _ => note,
        };
        advice.row(style, ["note:", text]);
    }
    add_remedies(&mut advice, &zone.backends);
    advice
}

/// Each remedy once, with all the backends that need it.
fn add_remedies(table: &mut Table, backends: &[BackendStatus]) {
    let mut remedies: Vec<(&str, Vec<String>)> = Vec::new();
    for BackendStatus { report, .. } in backends {
        let Some(remedy) = &report.remedy else {
            continue;
        };
        match remedies.iter_mut().find(|(known, _)| known == remedy) {
            Some((_, addresses)) => addresses.push(report.address.to_string()),
            None => remedies.push((remedy, vec![report.address.to_string()])),
        }
    }
    for (remedy, addresses) in remedies {
        table.row(
            PLAIN,
            ["to do:", &format!("{}: {remedy}", addresses.join(", "))],
        );
    }
}

fn add_watch(table: &mut Table, watch: &WatchStatus) {
    let reason = &watch.reason;
    let (style, text) = match (watch.server, watch.spared_last_minute.map(percent)) {
        (None, _) => (WARNING, format!("OFF, so queries are forwarded: {reason}")),
        (Some(_), None) => (PLAIN, reason.clone()),
        (Some(_), Some(spared)) => (
            PLAIN,
            format!("{reason}; {spared} of the last minute's queries spared"),
        ),
    };
    table.row(style, ["watch:", &text]);
}
