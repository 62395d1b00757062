//! What an operator is told about a zone's watch.

use std::{
    collections::VecDeque,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use serde::{Deserialize, Serialize};

use crate::{consul::ApiError, engine::ZoneStats, policy::DomainName};

const SPARED_WINDOW: Duration = Duration::from_secs(60);

pub type WatchReports = Arc<Vec<WatchReport>>;

#[derive(Debug, Clone, PartialEq)]
pub struct WatchReport {
    pub zone: DomainName,
    /// Empty while nothing is watched.
    pub servers: Vec<WatchedOn>,
    /// One of a fixed set of snake_case words, fit for a metric label.
    pub cause: &'static str,
    pub reason: String,
    pub remedy: Option<&'static str>,
    /// When the cause last changed.
    pub since: SystemTime,
    /// How often watched answers started afresh: a watch began or woke.
    pub wake_ups: u64,
    /// The part of the last minute's queries that cost no query to a backend.
    pub spared: Option<f64>,
}

/// What is watched on one server.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct WatchedOn {
    pub address: SocketAddr,
    pub services: usize,
    /// The catalog is still, so all its other names are watched too.
    pub whole_catalog: bool,
}

/// Why nothing is watched. Each message about one agent continues its address.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub(super) enum Obstacle {
    #[error("the watch is starting")]
    Starting,
    #[error("the cache is disabled, so no answer can be reused")]
    CacheDisabled,
    #[error("no backend is good and in use")]
    NoGoodBackend,
    #[error("cannot be watched: its HTTP API {0}")]
    Api(#[from] ApiError),
    #[error("is not known to be a server")]
    NotAServer,
    #[error("answers DNS from its agent cache")]
    AgentCache,
    #[error("is in another datacenter than the zone's")]
    OtherDatacenter,
    #[error("has not heard from a leader within max_lag")]
    OutOfTouch,
    #[error("has changed the answers of several services with no change in its catalog")]
    Unexplained,
}

impl Obstacle {
    pub fn cause(&self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::CacheDisabled => "cache_disabled",
            Self::NoGoodBackend => "no_good_backend",
            Self::Api(_) => "api_unavailable",
            Self::NotAServer => "no_server",
            Self::AgentCache => "agent_cache",
            Self::OtherDatacenter => "other_datacenter",
            Self::OutOfTouch => "no_leader",
            Self::Unexplained => Shortfall::Unexplained(0).cause(),
        }
    }

    pub fn remedy(&self) -> Option<&'static str> {
        Some(match self {
            Self::Starting => return None,
            Self::CacheDisabled => "set cache.enabled = true, or zones.consul.watch = false",
            Self::NoGoodBackend => "fix a backend, or resume a drained one",
            Self::Api(error) => error.remedy(),
            Self::NotAServer => {
                "add a server to the backends; one that is not asked at its advertise_addr needs agent:read in the token"
            }
            Self::AgentCache => "set dns_config.use_cache = false on the servers",
            Self::OtherDatacenter => "add a server of the zone's datacenter to the backends",
            Self::OutOfTouch => "repair the network between the servers",
            Self::Unexplained => Shortfall::Unexplained(0).remedy(),
        })
    }
}

/// Why a working watch spares less than it could.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub(super) enum Shortfall {
    #[error(
        "the addresses of {0} of them are not reused, since Consul gives a different subset each time"
    )]
    Sampled(usize),
    #[error(
        "the answers of {0} of them are not reused, since one changed with no change in the catalog"
    )]
    Unexplained(usize),
    #[error("Consul turned watches away, so fewer are held for some minutes")]
    Refused,
}

impl Shortfall {
    pub fn cause(self) -> &'static str {
        match self {
            Self::Sampled(_) => "a_record_limit",
            Self::Unexplained(_) => "unexplained_change",
            Self::Refused => "connection_limit",
        }
    }

    pub fn remedy(self) -> &'static str {
        match self {
            Self::Sampled(_) => {
                "remove dns_config.a_record_limit from the servers, unless it is wanted"
            }
            Self::Unexplained(_) => {
                "after a change of ACLs or DNS settings, wait a minute; if it lasts, set dns_config.use_cache = false"
            }
            Self::Refused => {
                "use HTTPS for the API, or raise the servers' limits.http_max_conns_per_client"
            }
        }
    }
}

/// A zone's counts over the last minute.
#[derive(Default)]
pub(super) struct Savings(VecDeque<TrafficSample>);

#[derive(Clone, Copy)]
struct TrafficSample {
    at: Instant,
    queries: u64,
    /// Queries to backends, with those made in the background.
    upstream: u64,
}

impl Savings {
    pub fn record(&mut self, stats: &ZoneStats, now: Instant) {
        while self
            .0
            .get(1)
            .is_some_and(|next| next.at + SPARED_WINDOW <= now)
        {
            self.0.pop_front();
        }
        self.0.push_back(TrafficSample {
            at: now,
            queries: stats.queries.values().sum(),
            upstream: stats
                .backends
                .values()
                .map(|backend| backend.counters.attempts)
                .sum(),
        });
    }

    /// `None` without queries.
    pub fn spared(&self) -> Option<f64> {
        let (first, last) = (self.0.front()?, self.0.back()?);
        let queries = last.queries.saturating_sub(first.queries);
        let upstream = last.upstream.saturating_sub(first.upstream);
        if queries == 0 {
            return None;
        }
        Some(queries.saturating_sub(upstream) as f64 / queries as f64)
    }
}
