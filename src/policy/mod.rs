//! Immutable, validated values that say how queries are to be treated.

mod access;
pub mod consul_name;
mod fixed;
mod name;
mod never_stale;
mod record_set;
mod round;
mod routes;
mod watch;
mod zone;

use std::time::Duration;

pub use access::AccessList;
pub use fixed::{FixedAnswer, FixedContent, FixedOrigin, FixedRecords};
pub use name::DomainName;
pub use never_stale::NeverStale;
pub use record_set::{FixedType, JoinedSets, RecordError, RecordSet};
pub use round::{RoundRequest, RoundResult};
pub use routes::{Alias, NameTooLong, Route, Routes};
pub use watch::{ServiceEvent, ServiceNews, Watch, WatchedServer};
pub use zone::{Oversize, Strategy, Zone, ZoneKind, is_cloud_resolver};

/// One snapshot of everything a worker needs. The control plane replaces a policy whole.
#[derive(Debug, Clone)]
pub struct Policy {
    pub allow: AccessList,
    /// The cloud forwarders' source ranges. Their silence is reported, and they get no fragments.
    pub cloud: AccessList,
    /// For NSID and `id.server`.
    pub identity: Option<String>,
    pub zones: Vec<Zone>,
    pub fixed: FixedRecords,
    pub limits: Limits,
    /// `None` stores no answers at all.
    pub cache: Option<CachePolicy>,
    pub rate_limit: Option<RateLimit>,
}

#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// `None` gives each client what it offers, but a cloud forwarder no more than avoids fragments.
    pub max_udp_size: Option<u16>,
    /// Distinct questions in flight, for each zone and worker.
    pub flights: usize,
    /// Clients waiting for a flight, for each zone and worker.
    pub waiters: usize,
    /// Unanswered attempts, for each backend and worker.
    pub backend_attempts: usize,
    pub tcp_idle_timeout: Duration,
    pub tcp_frame_timeout: Duration,
}

#[derive(Debug, Clone, Copy)]
pub struct CachePolicy {
    pub bytes: u64,
    /// How long after it expires an answer may still cover an outage.
    pub max_stale: Duration,
    /// The TTL, in seconds, that such an answer carries.
    pub stale_ttl: u32,
}

#[derive(Debug, Clone)]
pub struct RateLimit {
    pub queries_per_second: u32,
    pub burst: u32,
    pub exempt: AccessList,
}
