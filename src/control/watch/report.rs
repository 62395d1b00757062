//! What an operator is told about a zone's watch.

use std::{net::SocketAddr, sync::Arc, time::SystemTime};

use crate::{consul::ApiError, policy::DomainName};

pub type WatchReports = Arc<Vec<WatchReport>>;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct WatchReport {
    pub zone: DomainName,
    /// `None` while nothing is watched.
    pub server: Option<SocketAddr>,
    /// One of a fixed set of snake_case words, fit for a metric label.
    pub cause: &'static str,
    pub reason: String,
    pub remedy: Option<&'static str>,
    /// When the server or the cause last changed.
    pub since: SystemTime,
    /// How often every watched answer of the zone was dropped.
    pub generations: u64,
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
    #[error("the catalog changes too often for answers to be reused")]
    BusyCatalog,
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
}

impl Obstacle {
    pub fn cause(&self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::CacheDisabled => "cache_disabled",
            Self::NoGoodBackend => "no_good_backend",
            Self::BusyCatalog => "busy_catalog",
            Self::Api(_) => "api_unavailable",
            Self::NotAServer => "no_server",
            Self::AgentCache => "agent_cache",
            Self::OtherDatacenter => "other_datacenter",
            Self::OutOfTouch => "no_leader",
        }
    }

    pub fn remedy(&self) -> Option<&'static str> {
        Some(match self {
            Self::Starting => return None,
            Self::CacheDisabled => "set cache.enabled = true, or zones.consul.watch = false",
            Self::NoGoodBackend => "fix a backend, or resume a drained one",
            Self::BusyCatalog => {
                "look for flapping checks and restarting services; the watch resumes by itself"
            }
            Self::Api(error) => error.remedy(),
            Self::NotAServer => {
                "add a server to the backends; one that is not asked at its advertise_addr needs agent:read in the token"
            }
            Self::AgentCache => "set dns_config.use_cache = false on the servers",
            Self::OtherDatacenter => "add a server of the zone's datacenter to the backends",
            Self::OutOfTouch => "repair the network between the servers",
        })
    }
}
