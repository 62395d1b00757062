//! The rows of `status` that are about the whole gateway, below the zones.

use std::{
    collections::BTreeSet,
    time::{Duration, SystemTime},
};

use bytesize::ByteSize;

use crate::{
    cli::terminal::{BAD, PLAIN, Table, WARNING, age, age_from_seconds, time_left},
    control::{
        Reload,
        operator::{Term, with_node},
    },
    engine::Outcome,
    firewall::{TableState, TableStatus},
    observe::{
        certificates::CertificateExpiry,
        status::{CacheStatus, Status, Traffic},
    },
    query_log::DestinationStatus,
    text::counted,
};

/// As in the alert DnsgateCertificateExpiring.
const EXPIRY_NOTICE: Duration = Duration::from_secs(30 * 86_400);

pub fn summary(status: &Status) -> Table {
    let mut table = Table::default();
    table.row(PLAIN, ["gateway", &process(status)]);
    table.row(PLAIN, ["queries", &queries(&status.traffic)]);
    table.row(PLAIN, ["cache", &cache(status.cache)]);
    for problem in status.host.problems() {
        table.row(BAD, ["this host", &problem]);
    }
    add_interventions(&mut table, status);
    for destination in &status.operation.query_log {
        add_query_log(&mut table, destination);
    }
    add_certificates(&mut table, &status.operation.certificates);
    add_nftables(&mut table, &status.nftables);
    add_way_in(&mut table, status);
    table.row(
        PLAIN,
        ["config", &format!("digest {}", status.config_digest)],
    );
    if let Some(error) = &status.credentials_error {
        table.row(BAD, ["credentials", error]);
    }
    add_reload(&mut table, status.last_reload.as_ref());
    table
}

fn ago(time: SystemTime) -> String {
    format!("{} ago", age(time.elapsed().unwrap_or_default()))
}

fn process(status: &Status) -> String {
    let uptime = age_from_seconds(status.uptime_seconds);
    let workers = counted(status.workers, "worker");
    let facts = format!("version {}, up {uptime}, {workers}", status.version);
    match &status.identity {
        Some(identity) => format!("{identity}, {facts}"),
        None => facts,
    }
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

fn cache(cache: CacheStatus) -> String {
    if !cache.enabled {
        return "disabled".into();
    }
    let (used, room) = (ByteSize(cache.bytes), ByteSize(cache.capacity_bytes));
    format!(
        "{}, {used} of {room}",
        counted(cache.names as usize, "name")
    )
}

fn add_interventions(table: &mut Table, status: &Status) {
    for drain in &status.operation.drains {
        table.row(
            WARNING,
            ["drained", &with_term(&drain.backend(), drain.term)],
        );
    }
    let backends = status.zones.iter().flat_map(|zone| &zone.backends);
    let in_maintenance: BTreeSet<_> = backends
        .filter(|backend| backend.report.maintenance)
        .map(|backend| with_node(backend.report.address, backend.report.node.as_deref()))
        .collect();
    for backend in in_maintenance {
        table.row(
            WARNING,
            [
                "drained",
                &format!("{backend}, while it is in Consul's maintenance mode"),
            ],
        );
    }
    for entry in &status.operation.overrides {
        let (name, rtype) = (entry.records.name(), entry.records.rtype());
        let records = format!("{name} {rtype} {}", entry.values_text());
        table.row(WARNING, ["override", &with_term(&records, entry.term)]);
    }
    if let Some(change) = status.operation.log_level {
        table.row(
            WARNING,
            [
                "log level",
                &with_term(&change.level.to_string(), change.term),
            ],
        );
    }
}

fn with_term(change: &str, term: Term) -> String {
    let end = match term.until {
        Some(end) => format!("for another {}", time_left(end)),
        None => "until further notice".into(),
    };
    format!("{change}, {end}, by user {}", term.uid)
}

fn add_query_log(table: &mut Table, destination: &DestinationStatus) {
    let DestinationStatus {
        target,
        written,
        dropped,
        ..
    } = destination;
    let counts = format!("{written} written, {dropped} dropped");
    let (style, text) = match &destination.error {
        Some(error) => (BAD, format!("{target} FAILS: {error} ({counts})")),
        None if *dropped > 0 => (WARNING, format!("{target}: {counts}")),
        None => (PLAIN, format!("{target}: {counts}")),
    };
    table.row(style, ["query log", &text]);
}

/// The first certificate, which expires soonest, always has a row, to show that expiry is being watched.
fn add_certificates(table: &mut Table, certificates: &[CertificateExpiry]) {
    let now = SystemTime::now();
    for (index, certificate) in certificates.iter().enumerate() {
        let which = format!("{} ({})", certificate.source, certificate.role.as_str());
        let expires = certificate.expires;
        let expires_soon = expires < now + EXPIRY_NOTICE;
        if expires <= now {
            let time = humantime::format_rfc3339_seconds(expires);
            table.row(BAD, ["certificate", &format!("{which} EXPIRED at {time}")]);
        } else if expires_soon || index == 0 {
            let style = if expires_soon { WARNING } else { PLAIN };
            table.row(
                style,
                [
                    "certificate",
                    &format!("{which} expires in {}", time_left(expires)),
                ],
            );
        }
    }
}

fn add_nftables(table: &mut Table, nftables: &TableStatus) {
    let (style, text) = match nftables.state {
        TableState::Disabled => (PLAIN, "disabled".into()),
        TableState::Installed => (
            PLAIN,
            format!(
                "installed, {}",
                counted(nftables.repairs as usize, "repair")
            ),
        ),
        TableState::Bypassed => (
            WARNING,
            "BYPASSED: port 53 goes straight to Consul; `dnsgate nft apply` ends that".into(),
        ),
        TableState::Failed => (
            BAD,
            format!(
                "FAILED: {}",
                nftables.error.as_deref().unwrap_or("see the log")
            ),
        ),
    };
    table.row(style, ["nftables", &text]);
}

/// Whether queries through the load balancer can arrive, and do.
fn add_way_in(table: &mut Table, status: &Status) {
    const ABSENT: &str =
        "has no local route, so the load balancer's queries do not arrive: run dnsgate doctor";
    for vip in &status.vips {
        let (style, state) = if vip.present {
            (PLAIN, "is present")
        } else {
            (BAD, ABSENT)
        };
        table.row(style, ["vip", &format!("{} {state}", vip.address)]);
    }
    if let Some(time) = status.last_cloud_query {
        table.row(PLAIN, ["cloud dns", &format!("last query {}", ago(time))]);
    }
}

fn add_reload(table: &mut Table, reload: Option<&Reload>) {
    let Some(reload) = reload else {
        return table.row(PLAIN, ["reload", "none yet"]);
    };
    let when = ago(reload.at);
    let Some(error) = &reload.error else {
        return table.row(PLAIN, ["reload", &format!("succeeded {when}")]);
    };
    table.row(
        BAD,
        [
            "reload",
            &format!("FAILED {when}; the configuration from before is in force"),
        ],
    );
    for line in error.lines() {
        table.row(BAD, ["", line]);
    }
}
