mod operation;

use std::{
    io::{self, Write},
    net::SocketAddr,
    process::ExitCode,
    time::{Duration, SystemTime},
};

use anstyle::Style;
use anyhow::anyhow;
use bytesize::ByteSize;

use self::operation::operation_rows;
use super::{
    remote::Remote,
    terminal::{
        BAD, BOLD, GOOD, PLAIN, Table, WARNING, age, latency, or_dash, percent, write_json,
    },
};
use crate::{
    backend::BackendState,
    config::Source,
    engine::Outcome,
    firewall::{TableState, TableStatus},
    observe::status::{BackendStatus, Status, Traffic, WatchStatus, ZoneStatus},
    text::{counted, printable},
    trace::reachable,
};

const HTTP_TIME_LIMIT: Duration = Duration::from_secs(5);

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Print the same JSON as the HTTP route /status
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    remote: Remote,
}

pub async fn execute(source: Source, args: Args) -> anyhow::Result<ExitCode> {
    let status = match args.remote.client(&source)?.status().await {
        Ok(status) => status,
        Err(error) if args.remote.socket.is_some() => return Err(error.into()),
        Err(error) => {
            let address = reachable(source.load_admin()?.listen);
            over_http(address).await.map_err(|http| {
                anyhow!(
                    "{error}\nhttp://{address}/status failed too: {}",
                    anyhow::Error::new(http).root_cause()
                )
            })?
        }
    };
    let out = &mut anstream::stdout().lock();
    if args.json {
        write_json(out, &status)
    } else {
        write_text(out, &status)
    }?;
    Ok(ExitCode::SUCCESS)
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
        write_zone(out, zone)?;
    }
    writeln!(out)?;
    summary(status).write(out)
}

fn write_zone(out: &mut impl Write, zone: &ZoneStatus) -> io::Result<()> {
    let mut table = Table::default();
    table.row(
        BOLD,
        ["BACKEND", "STATE", "FOR", "LATENCY", "SHARE", "REASON"],
    );
    for backend in &zone.backends {
        let cells = [
            backend.report.address.to_string(),
            state_text(backend.state, backend.report.drained),
            age(Duration::from_secs(backend.seconds_in_state)),
            or_dash(backend.latency_seconds.map(latency)),
            or_dash(backend.share.map(percent)),
            backend_reason(backend),
        ];
        table.row(backend_style(backend), cells);
    }
    table.write(out)?;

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
    for (index, backend) in zone.backends.iter().enumerate() {
        let same = |other: &&BackendStatus| other.report.remedy == backend.report.remedy;
        if let Some(remedy) = backend
            .report
            .remedy
            .as_ref()
            .filter(|_| !zone.backends[..index].iter().any(|b| same(&b)))
        {
            let addresses: Vec<_> = zone
                .backends
                .iter()
                .filter(same)
                .map(|b| b.report.address.to_string())
                .collect();
            advice.row(
                PLAIN,
                ["to do:", &format!("{}: {remedy}", addresses.join(", "))],
            );
        }
    }
    advice.write(out)
}

fn add_watch(table: &mut Table, watch: &WatchStatus) {
    match (watch.server, watch.spared_last_minute) {
        (None, _) => table.row(
            WARNING,
            [
                "watch:",
                &format!("OFF, so queries are forwarded: {}", watch.reason),
            ],
        ),
        (Some(_), None) => table.row(PLAIN, ["watch:", &watch.reason]),
        (Some(_), Some(spared)) => {
            table.row(
                PLAIN,
                [
                    "watch:",
                    &format!(
                        "{}; {} of the last minute's queries spared",
                        watch.reason,
                        percent(spared)
                    ),
                ],
            );
        }
    }
}

fn summary(status: &Status) -> Table {
    let ago = |time: SystemTime| format!("{} ago", age(time.elapsed().unwrap_or_default()));
    let mut table = Table::default();
    let mut row = |label: &str, (style, text): (Style, String)| table.row(style, [label, &text]);

    let uptime = age(Duration::try_from_secs_f64(status.uptime_seconds).unwrap_or_default());
    row(
        "gateway",
        (
            PLAIN,
            format!(
                "version {}, up {uptime}, {}",
                status.version,
                counted(status.workers, "worker")
            ),
        ),
    );
    row("queries", (PLAIN, queries(&status.traffic)));
    let cache = status.cache;
    let (names, used, room) = (
        counted(cache.names as usize, "name"),
        ByteSize(cache.bytes),
        ByteSize(cache.capacity_bytes),
    );
    row(
        "cache",
        (
            PLAIN,
            if cache.enabled {
                format!("{names}, {used} of {room}")
            } else {
                "disabled".into()
            },
        ),
    );
    status
        .host
        .problems()
        .into_iter()
        .for_each(|problem| row("this host", (BAD, problem)));
    operation_rows(status)
        .into_iter()
        .for_each(|(label, cell)| row(label, cell));
    row("nftables", nftables(&status.nftables));
    for vip in &status.vips {
        let absent =
            "has no local route, so the load balancer's queries do not arrive: run dnsgate doctor";
        let (style, state) = if vip.present {
            (PLAIN, "is present")
        } else {
            (BAD, absent)
        };
        row("vip", (style, format!("{} {state}", vip.address)));
    }
    let heard = status
        .last_cloud_query
        .map(|time| format!("last query {}", ago(time)));
    row(
        "cloud dns",
        (PLAIN, heard.unwrap_or_else(|| "no query yet".into())),
    );
    match status
        .last_reload
        .as_ref()
        .map(|reload| (ago(reload.at), &reload.error))
    {
        None => row("reload", (PLAIN, "none yet".into())),
        Some((when, None)) => row("reload", (PLAIN, format!("succeeded {when}"))),
        Some((when, Some(error))) => {
            row(
                "reload",
                (
                    BAD,
                    format!("FAILED {when}; the configuration from before is in force"),
                ),
            );
            error.lines().for_each(|line| row("", (BAD, line.into())));
        }
    }
    table
}

fn queries(traffic: &Traffic) -> String {
    let rcodes = traffic
        .rcodes
        .iter()
        .map(|(rcode, &count)| (rcode.as_str(), count));
    let outcomes = [
        ("from the cache", Outcome::Cached),
        ("watched answers", Outcome::Watched),
        ("last good answers", Outcome::Stale),
    ];
    let counts = rcodes.chain(outcomes.map(|(words, outcome)| (words, traffic.outcome(outcome))));
    let parts: Vec<_> = counts
        .filter(|(_, count)| *count > 0)
        .map(|(what, count)| format!("{count} {what}"))
        .collect();
    match traffic.queries {
        0 => "none yet".into(),
        total if parts.is_empty() => format!("{total} since the start"),
        total => format!("{total} since the start: {}", parts.join(", ")),
    }
}

fn nftables(table: &TableStatus) -> (Style, String) {
    match table.state {
        TableState::Disabled => (PLAIN, "disabled".into()),
        TableState::Installed => (
            PLAIN,
            format!("installed, {}", counted(table.repairs as usize, "repair")),
        ),
        TableState::Bypassed => (
            WARNING,
            "BYPASSED: port 53 goes straight to Consul; `dnsgate nft apply` ends that".into(),
        ),
        TableState::Failed => (
            BAD,
            format!(
                "FAILED: {}",
                table.error.as_deref().unwrap_or("see the log")
            ),
        ),
    }
}
