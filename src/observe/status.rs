//! The status document, served at `/status` and on the control socket. It shows nothing that a client asked.

use std::{collections::BTreeMap, net::SocketAddr, time::SystemTime};

use serde::{Deserialize, Serialize};

use super::{HostStatus, OperationStatus, Snapshot, rcode_name};
use crate::{
    backend::{BackendReport, BackendState},
    control::{
        Reload,
        health::ZoneReport,
        watch::{WatchReport, WatchedOn},
    },
    engine::{BackendStats, Histogram, LATENCY_BOUNDS_MICROS, Outcome, QueryLabels, ZoneStats},
    firewall::TableStatus,
    host::VipStatus,
    policy::DomainName,
};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    /// `server.identity`.
    pub identity: Option<String>,
    /// The same on all gateways that have the same configuration, whatever their addresses.
    pub config_digest: String,
    #[serde(with = "humantime_serde")]
    pub started: SystemTime,
    /// Also the clock for rates between two readings.
    pub uptime_seconds: f64,
    pub ready: bool,
    pub draining: bool,
    /// Why the gateway is ready, or is not.
    pub reason: String,
    /// False when a worker is stuck. Every count then reads zero.
    pub live: bool,
    pub workers: usize,
    /// Every query, whether or not it reached a zone.
    pub traffic: Traffic,
    pub zones: Vec<ZoneStatus>,
    pub cache: CacheStatus,
    pub host: HostStatus,
    #[serde(flatten)]
    pub operation: OperationStatus,
    pub nftables: TableStatus,
    pub vips: Vec<VipStatus>,
    pub last_reload: Option<Reload>,
    /// Why a token or certificate file cannot be used as it is now.
    pub credentials_error: Option<String>,
    #[serde(with = "humantime_serde")]
    pub last_cloud_query: Option<SystemTime>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ZoneStatus {
    pub name: DomainName,
    /// Trouble that is no one backend's.
    pub notes: Vec<String>,
    /// What is worth knowing but needs nobody's attention. These are among `notes` too.
    pub quiet_notes: Vec<String>,
    pub traffic: Traffic,
    pub backends: Vec<BackendStatus>,
    /// `None` with `watch = false`, or without the API.
    pub watch: Option<WatchStatus>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct WatchStatus {
    /// The first of `servers`.
    pub server: Option<SocketAddr>,
    /// Empty while nothing is watched.
    pub servers: Vec<WatchedOn>,
    /// A fixed word for programs; `reason` says the same to people.
    pub cause: String,
    pub reason: String,
    pub remedy: Option<String>,
    /// When the cause last changed.
    #[serde(with = "humantime_serde")]
    pub since: SystemTime,
    /// The part, from 0 to 1, of the zone's queries since the start that got a watched answer.
    pub spared: Option<f64>,
    /// The part of the last minute's queries that cost no query to a backend.
    pub spared_last_minute: Option<f64>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct BackendStatus {
    #[serde(flatten)]
    pub report: BackendReport,
    pub state: BackendState,
    /// The backend was silent, closed or restarted, and its answers are not trusted again yet.
    pub away: bool,
    pub seconds_in_state: u64,
    /// Why a worker is avoiding the backend now, whatever the probes say.
    pub blamed: Option<String>,
    /// The recent round trip of real queries, or else the last probe's.
    pub latency_seconds: Option<f64>,
    /// The backend's part, from 0 to 1, of the zone's recent answers; in a quiet zone, of all since the start.
    pub share: Option<f64>,
    pub attempts: u64,
    /// Questions that ended with this backend's answer.
    pub answers_used: u64,
    pub errors: u64,
    pub timeouts: u64,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct CacheStatus {
    pub enabled: bool,
    pub names: u64,
    pub bytes: u64,
    pub capacity_bytes: u64,
}

/// Counts since the start. [`Traffic::since`] gives those between two readings.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Traffic {
    pub queries: u64,
    /// Keyed like `cached` and `stale`. An outcome that never happened is absent.
    pub outcomes: BTreeMap<String, u64>,
    /// Keyed like `NOERROR` and `SERVFAIL`.
    pub rcodes: BTreeMap<String, u64>,
    pub latency: Latency,
}

/// From a query's arrival to its reply.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Latency {
    /// Inclusive upper bounds.
    pub bounds_seconds: Vec<f64>,
    /// The queries in each bucket alone. An extra count at the end is of those above every bound.
    pub counts: Vec<u64>,
}

impl Status {
    pub fn of(snapshot: Snapshot) -> Self {
        let Snapshot {
            taken: now,
            lifecycle,
            watches,
            ..
        } = snapshot;
        let live = snapshot.stats.is_some();
        let stats = snapshot.stats.unwrap_or_default();
        let mut latency = Histogram::default();
        for zone in stats.zones.values() {
            latency.merge(&zone.latency);
        }
        let queries = stats
            .zones
            .values()
            .flat_map(|zone| &zone.queries)
            .chain(&stats.zoneless);
        let unused = ZoneStats::default();
        let zone = |report: &ZoneReport| {
            let watch = watches.iter().find(|watch| watch.zone == report.name);
            ZoneStatus::new(
                report,
                watch,
                stats.zones.get(&report.name).unwrap_or(&unused),
            )
        };
        Self {
            version: env!("CARGO_PKG_VERSION").into(),
            identity: snapshot.config.server.identity.clone(),
            started: lifecycle.started,
            uptime_seconds: now
                .duration_since(lifecycle.started)
                .unwrap_or_default()
                .as_secs_f64(),
            ready: lifecycle.readiness.ready,
            draining: lifecycle.readiness.draining,
            reason: lifecycle.readiness.reason,
            live,
            workers: snapshot.workers,
            traffic: Traffic::new(queries, &latency),
            zones: snapshot.zones.iter().map(zone).collect(),
            cache: CacheStatus {
                enabled: snapshot.config.cache.enabled,
                names: stats.cache.names,
                bytes: stats.cache.bytes,
                capacity_bytes: stats.cache.capacity_bytes,
            },
            host: snapshot.host,
            operation: snapshot.operation,
            nftables: snapshot.table,
            vips: lifecycle.vips,
            config_digest: lifecycle.config_digest,
            last_reload: lifecycle.last_reload,
            credentials_error: lifecycle.credentials_error,
            last_cloud_query: stats.last_cloud_query.map(|at| now - at.elapsed()),
        }
    }
}

impl ZoneStatus {
    /// Whether `text` ends in a remedy that a backend has too, and so tells of the same fault.
    pub fn repeats_a_remedy(&self, text: &str) -> bool {
        let mut remedies = self
            .backends
            .iter()
            .filter_map(|backend| backend.report.remedy.as_deref());
        remedies.any(|remedy| text.ends_with(remedy))
    }

    pub fn new(report: &ZoneReport, watch: Option<&WatchReport>, stats: &ZoneStats) -> Self {
        let unused = BackendStats::default();
        let stats_of =
            |backend: &BackendReport| stats.backends.get(&backend.address).unwrap_or(&unused);
        let (mut all_wins, mut recent_wins) = (0, 0);
        for backend in &report.backends {
            let counters = &stats_of(backend).counters;
            all_wins += counters.wins;
            recent_wins += counters.recent_wins;
        }
        let mut backends = Vec::new();
        for backend in &report.backends {
            let stats = stats_of(backend);
            let share = if recent_wins > 0 {
                fraction(stats.counters.recent_wins, recent_wins)
            } else {
                fraction(stats.counters.wins, all_wins)
            };
            backends.push(BackendStatus::new(backend, stats, share));
        }
        let traffic = Traffic::new(stats.queries.iter(), &stats.latency);
        Self {
            name: report.name.clone(),
            notes: [&report.notes[..], &report.quiet_notes].concat(),
            quiet_notes: report.quiet_notes.clone(),
            watch: watch.map(|watch| WatchStatus::new(watch, &traffic)),
            traffic,
            backends,
        }
    }
}

impl WatchStatus {
    fn new(report: &WatchReport, traffic: &Traffic) -> Self {
        Self {
            server: report.servers.first().map(|server| server.address),
            servers: report.servers.clone(),
            spared_last_minute: report.spared,
            cause: report.cause.into(),
            reason: report.reason.clone(),
            remedy: report.remedy.map(String::from),
            since: report.since,
            spared: fraction(traffic.outcome(Outcome::Watched), traffic.queries),
        }
    }
}

fn fraction(part: u64, whole: u64) -> Option<f64> {
    if whole == 0 {
        return None;
    }
    Some(part as f64 / whole as f64)
}

impl BackendStatus {
    fn new(report: &BackendReport, stats: &BackendStats, share: Option<f64>) -> Self {
        let latency = stats.recent_latency.or(report.probe_latency);
        Self {
            report: report.clone(),
            state: report.state(),
            away: report.health.is_away(),
            seconds_in_state: report.since.elapsed().unwrap_or_default().as_secs(),
            blamed: stats.blamed.map(String::from),
            latency_seconds: latency.map(|latency| latency.as_secs_f64()),
            share,
            attempts: stats.counters.attempts,
            answers_used: stats.counters.wins,
            errors: stats.counters.errors,
            timeouts: stats.counters.timeouts,
        }
    }
}

impl Traffic {
    fn new<'a>(
        queries: impl Iterator<Item = (&'a QueryLabels, &'a u64)>,
        latency: &Histogram,
    ) -> Self {
        let mut traffic = Self::default();
        for (labels, count) in queries {
            traffic.queries += count;
            *traffic
                .outcomes
                .entry(labels.outcome.as_str().into())
                .or_default() += count;
            if labels.outcome != Outcome::Ignored {
                *traffic
                    .rcodes
                    .entry(rcode_name(labels.rcode).into())
                    .or_default() += count;
            }
        }
        traffic.latency.bounds_seconds = LATENCY_BOUNDS_MICROS
            .iter()
            .map(|&micros| micros as f64 / 1e6)
            .collect();
        traffic.latency.counts = latency.buckets.to_vec();
        traffic
    }

    pub fn outcome(&self, outcome: Outcome) -> u64 {
        self.outcomes.get(outcome.as_str()).copied().unwrap_or(0)
    }

    pub fn rcode(&self, name: &str) -> u64 {
        self.rcodes.get(name).copied().unwrap_or(0)
    }

    /// What happened after an earlier reading. A count that went back, as at a restart, reads zero.
    pub fn since(&self, earlier: &Self) -> Self {
        let subtract = |later: &BTreeMap<String, u64>, earlier: &BTreeMap<String, u64>| {
            let rise =
                |key, count: &u64| count.saturating_sub(earlier.get(key).copied().unwrap_or(0));
            later
                .iter()
                .map(|(key, count)| (key.clone(), rise(key, count)))
                .collect()
        };
        let mut latency = self.latency.clone();
        for (count, before) in latency.counts.iter_mut().zip(&earlier.latency.counts) {
            *count = count.saturating_sub(*before);
        }
        Self {
            queries: self.queries.saturating_sub(earlier.queries),
            outcomes: subtract(&self.outcomes, &earlier.outcomes),
            rcodes: subtract(&self.rcodes, &earlier.rcodes),
            latency,
        }
    }
}

impl Latency {
    /// The quantile in seconds, interpolated within its bucket as Prometheus does. `None` without any query.
    pub fn quantile(&self, quantile: f64) -> Option<f64> {
        let total: u64 = self.counts.iter().sum();
        if total == 0 {
            return None;
        }
        let mut rank = quantile * total as f64;
        let mut lower = 0.0;
        for (&upper, &count) in self.bounds_seconds.iter().zip(&self.counts) {
            if count > 0 && rank <= count as f64 {
                return Some(lower + (upper - lower) * rank / count as f64);
            }
            rank -= count as f64;
            lower = upper;
        }
        Some(lower)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn latency(counts: [u64; 3]) -> Latency {
        Latency {
            bounds_seconds: vec![1.0, 3.0],
            counts: counts.to_vec(),
        }
    }

    #[test]
    fn quantiles_interpolate_and_stop_at_the_last_bound() {
        assert_eq!(latency([0, 0, 0]).quantile(0.5), None);
        assert_eq!(latency([0, 4, 0]).quantile(0.5), Some(2.0));
        assert_eq!(latency([2, 2, 0]).quantile(0.25), Some(0.5));
        assert_eq!(latency([1, 0, 9]).quantile(0.99), Some(3.0));
    }

    #[test]
    fn a_difference_of_readings_survives_a_restart() {
        let reading = |queries| Traffic {
            queries,
            outcomes: [("cached".into(), queries)].into(),
            rcodes: [("NOERROR".into(), queries)].into(),
            latency: latency([queries, 0, 0]),
        };
        assert_eq!(reading(10).since(&reading(3)), reading(7));
        assert_eq!(reading(3).since(&reading(10)), reading(0));
    }
}
