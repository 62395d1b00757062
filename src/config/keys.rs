//! Every key, with the kind of value that it takes.

use std::time::Duration;

use bytesize::ByteSize;

use super::kind::Kind::{self, *};

const NETWORKS: Kind = List(&Network);
const COUNT: Kind = Number(1, 1_000_000);
const ZERO: Duration = Duration::ZERO;
const DAY: u64 = 24 * 3600;

const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// The one table that repeats.
pub(super) const ZONES: &str = "zones";

/// Keys by their dotted path, in which a zone has no index.
pub const KEYS: &[(&str, Kind)] = &[
    ("server.listen", List(&Listener(53))),
    ("server.allow", NETWORKS),
    ("server.workers", Number(1, 1024)),
    ("server.drain", Time(ZERO, seconds(300))),
    ("server.max_udp_size", Number(512, 4096)),
    ("server.receive_buffer", Size(ByteSize::kib(4), ByteSize::mib(512))),
    ("server.steer_by_name", Switch),
    ("server.vips", List(&Address)),
    ("server.cloud_ranges", NETWORKS),
    ("server.state_dir", Path),
    ("admin.listen", Listener(9153)),
    ("admin.socket", Path),
    ("admin.allow", NETWORKS),
    ("zones.name", Name),
    ("zones.backends", List(&Backend)),
    ("zones.kind", Choice(&["consul", "dns"])),
    ("zones.probe", List(&Name)),
    ("zones.deadline", Time(millis(50), seconds(30))),
    ("zones.min_ttl", Time(ZERO, seconds(DAY))),
    ("zones.strategy", Choice(&["hedge", "race", "ordered"])),
    ("zones.fanout", Number(1, 8)),
    ("zones.confirm_nxdomain", Switch),
    ("zones.oversize", Choice(&["truncate", "subset"])),
    ("zones.client_subnet", Switch),
    ("zones.required", Switch),
    ("zones.consul.http", Url),
    ("zones.consul.discover", Switch),
    ("zones.consul.max_lag", Time(millis(100), seconds(3600))),
    ("zones.consul.datacenter", Word),
    ("zones.consul.token_file", Path),
    ("zones.consul.ca_file", Path),
    ("zones.consul.cert_file", Path),
    ("zones.consul.key_file", Path),
    ("zones.consul.tls_server_name", Word),
    ("health.interval", Time(millis(10), seconds(3600))),
    ("health.timeout", Time(millis(10), seconds(60))),
    ("health.rise", COUNT),
    ("health.fall", COUNT),
    ("cache.enabled", Switch),
    ("cache.max_stale", Time(ZERO, seconds(7 * DAY))),
    ("cache.stale_ttl", Time(ZERO, seconds(3600))),
    ("cache.size", Size(ByteSize::b(0), ByteSize::gib(64))),
    ("limits.flights", COUNT),
    ("limits.waiters", COUNT),
    ("limits.backend_attempts", COUNT),
    ("limits.tcp_connections", COUNT),
    ("limits.tcp_connections_per_client", COUNT),
    ("limits.tcp_idle_timeout", Time(millis(50), seconds(3600))),
    ("limits.tcp_frame_timeout", Time(millis(50), seconds(3600))),
    ("rate_limit.queries_per_second", Number(0, 10_000_000)),
    ("rate_limit.burst", Number(1, 10_000_000)),
    ("rate_limit.exempt", NETWORKS),
    ("nftables.enabled", Switch),
    ("nftables.rewrite_source", Address),
    ("nftables.rewrite_clients", NETWORKS),
    ("nftables.notrack", Switch),
    ("nftables.drop_unlisted", Switch),
    ("nftables.redirect", Switch),
    ("nftables.program", Program),
    ("encrypted.tls_listen", List(&Listener(853))),
    ("encrypted.https_listen", List(&Listener(443))),
    ("encrypted.https_path", UrlPath),
    ("encrypted.cert_file", Path),
    ("encrypted.key_file", Path),
    ("encrypted.max_connections", COUNT),
    ("log.level", Choice(&["error", "warn", "info", "debug"])),
    ("log.format", Choice(&["text", "json"])),
];

pub(super) fn kind_of(path: &str) -> Option<Kind> {
    KEYS.iter().find(|(key, _)| *key == path).map(|&(_, kind)| kind)
}

/// The names of the keys and tables directly in `table`. The top level is "".
pub(super) fn members(table: &str) -> Vec<&'static str> {
    let below =
        |key: &'static str| if table.is_empty() { Some(key) } else { key.strip_prefix(table)?.strip_prefix('.') };
    let mut names: Vec<_> = KEYS.iter().filter_map(|(key, _)| below(key)?.split('.').next()).collect();
    names.dedup();
    names
}

/// How a table's heading is written in a file.
pub(super) fn heading(table: &str) -> String {
    if table == ZONES { format!("[[{table}]]") } else { format!("[{table}]") }
}

/// The likely fix for a key that `table` does not have.
pub(super) fn advise_on_unknown(table: &str, name: &str) -> String {
    let name = name.to_ascii_lowercase().replace('-', "_");
    let members = members(table);
    if name == "token" || name.ends_with("_token") {
        return "put the token in a file and name it with token_file under [zones.consul]".into();
    }
    if name == "consul" {
        return "write [zones.consul], below the [[zones]] that it belongs to".into();
    }
    let homes = KEYS.iter().filter_map(|(key, _)| key.rsplit_once('.').filter(|(_, last)| *last == name));
    let homes: Vec<_> = homes.map(|(home, _)| heading(home)).collect();
    match closest(&name, &members) {
        Some(member) if member == name || homes.is_empty() => format!("did you mean {member}?"),
        _ if !homes.is_empty() => format!("it belongs under {}", homes.join(" or ")),
        _ if table.is_empty() => format!("the tables are {}", members.join(", ")),
        _ => format!("{} takes {}", heading(table), members.join(", ")),
    }
}

pub(super) fn closest<'a>(typed: &str, known: &[&'a str]) -> Option<&'a str> {
    const LONGEST_TYPO: usize = 64;
    let scored =
        known.iter().filter(|_| typed.len() <= LONGEST_TYPO).map(|&name| (strsim::jaro_winkler(typed, name), name));
    scored.filter(|(score, _)| *score > 0.82).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, name)| name)
}
