//! Plain counters, kept by each worker and summed on request.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    time::{Duration, Instant},
};

use super::{outbox::Outcome, query::Transport};
use crate::policy::DomainName;

/// Inclusive upper bounds of the latency buckets, in microseconds.
pub const LATENCY_BOUNDS_MICROS: [u64; 16] = [
    50, 100, 200, 400, 700, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000,
    1_000_000, 2_500_000,
];

#[derive(Debug, Clone, Default)]
pub struct Histogram {
    /// Not cumulative. The last holds what is above every bound.
    pub buckets: [u64; LATENCY_BOUNDS_MICROS.len() + 1],
    pub sum_micros: u64,
}

impl Histogram {
    pub(super) fn record(&mut self, latency: Duration) {
        let micros = latency.as_micros() as u64;
        self.buckets[LATENCY_BOUNDS_MICROS.partition_point(|&bound| bound < micros)] += 1;
        self.sum_micros += micros;
    }

    pub fn merge(&mut self, other: &Self) {
        for (mine, theirs) in self.buckets.iter_mut().zip(other.buckets) {
            *mine += theirs;
        }
        self.sum_micros += other.sum_micros;
    }
}

/// The bounded labels that queries are counted under.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct QueryLabels {
    pub transport: Transport,
    /// One of a few common types, or 0 for any other.
    pub qtype: u16,
    /// Meaningless for [`Outcome::Ignored`].
    pub rcode: u16,
    pub outcome: Outcome,
}

/// Declares a struct of `u64` counters with a `merge` that cannot forget one.
macro_rules! counters {
    ($(#[$meta:meta])* $name:ident { $($(#[$field_meta:meta])* $field:ident,)* }) => {
        $(#[$meta])*
        #[derive(Debug, Clone, Copy, Default)]
        pub struct $name { $($(#[$field_meta])* pub $field: u64,)* }

        impl $name {
            fn merge(&mut self, other: &Self) { $(self.$field += other.$field;)* }
        }
    };
}

counters!(ZoneCounters {
    /// Distinct questions sent upstream.
    flights,
    /// Extra attempts because a backend was late.
    hedges,
    /// Extra attempts because a backend gave an error.
    retries,
    /// Extra attempts to confirm an NXDOMAIN.
    second_opinions,
    /// NXDOMAINs that another backend overruled with records.
    nxdomain_overruled,
    /// Extra attempts that were wanted but not affordable.
    budget_exhausted,
    /// Answers fetched again over TCP because they might have been trimmed.
    tcp_fetches,
    prefetches,
    /// Stored answers fetched again with no client asking, to keep the last good answers up to date.
    refreshes,
    /// Queries failed at once because their question had just failed twice.
    remembered_failures,
    /// CNAME targets looked up in another zone.
    cname_chases,
    /// Queries passed on to the fallback zone.
    fallbacks,
    /// Replies sent with TC.
    truncated,
    /// Gauge: flights under way.
    flights_active,
    /// Gauge: clients waiting.
    waiters_active,
});

counters!(BackendCounters {
    attempts,
    /// Proper answers received.
    answers,
    /// Flights that ended with this backend's answer: its share of the traffic.
    wins,
    /// Gauge: the same, halved every few seconds.
    recent_wins,
    /// Error rcodes, closed ports and failed TCP fetches.
    errors,
    /// Attempts never answered.
    timeouts,
    /// Replies that matched no attempt or did not parse.
    rejected_replies,
    /// Times a worker took the backend out of use.
    blames,
    /// Gauge: attempts unanswered.
    outstanding,
});

counters!(
    /// What happened on the listening sockets.
    SocketCounters {
        /// Datagrams that the kernel dropped because a receive buffer was full.
        kernel_drops,
        /// Replies that the kernel would not send.
        send_errors,
        tcp_accepted,
        /// Connections closed to stay within a cap.
        tcp_evicted,
        tcp_timeouts,
        /// Gauge: open client connections.
        tcp_active,
    }
);

#[derive(Debug, Clone, Default)]
pub struct BackendStats {
    pub counters: BackendCounters,
    /// Round trips of real queries.
    pub latency: Histogram,
    /// The smoothed recent round trip, if there was traffic lately.
    pub recent_latency: Option<Duration>,
    /// Why some worker is avoiding the backend now, in words.
    pub blamed: Option<&'static str>,
}

#[derive(Debug, Clone, Default)]
pub struct ZoneStats {
    pub queries: BTreeMap<QueryLabels, u64>,
    /// From a query's arrival to its reply.
    pub latency: Histogram,
    pub counters: ZoneCounters,
    pub backends: BTreeMap<SocketAddr, BackendStats>,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct CacheStats {
    pub names: u64,
    pub bytes: u64,
    pub capacity_bytes: u64,
}

#[derive(Debug, Clone, Default)]
pub struct Stats {
    pub zones: BTreeMap<DomainName, ZoneStats>,
    /// Queries that ended before they reached a zone.
    pub zoneless: BTreeMap<QueryLabels, u64>,
    pub sockets: SocketCounters,
    pub cache: CacheStats,
    pub last_cloud_query: Option<Instant>,
}

impl Stats {
    /// Adds another worker's counters. The cache is shared, so it is not summed.
    pub fn merge(&mut self, other: &Self) {
        for (name, theirs) in &other.zones {
            let mine = self.zones.entry(name.clone()).or_default();
            merge_counts(&mut mine.queries, &theirs.queries);
            mine.latency.merge(&theirs.latency);
            mine.counters.merge(&theirs.counters);
            for (address, theirs) in &theirs.backends {
                let mine = mine.backends.entry(*address).or_default();
                mine.counters.merge(&theirs.counters);
                mine.latency.merge(&theirs.latency);
                mine.recent_latency = mine.recent_latency.max(theirs.recent_latency);
                mine.blamed = mine.blamed.or(theirs.blamed);
            }
        }
        merge_counts(&mut self.zoneless, &other.zoneless);
        self.sockets.merge(&other.sockets);
        self.last_cloud_query = self.last_cloud_query.max(other.last_cloud_query);
    }
}

fn merge_counts(mine: &mut BTreeMap<QueryLabels, u64>, theirs: &BTreeMap<QueryLabels, u64>) {
    for (labels, count) in theirs {
        *mine.entry(*labels).or_default() += count;
    }
}
