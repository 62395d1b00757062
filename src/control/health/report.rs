use std::{
    net::SocketAddr,
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};

use crate::policy::{DomainName, Standing};

#[derive(Debug, Clone, PartialEq)]
pub struct ZoneReport {
    pub name: DomainName,
    /// The configured backends in their order, then the discovered ones.
    pub backends: Vec<BackendReport>,
    /// Trouble that is no one backend's: a name that does not resolve, a skipped address, a damaged saved list.
    pub notes: Vec<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct BackendReport {
    pub address: SocketAddr,
    pub origin: Origin,
    pub standing: Standing,
    /// One of a fixed set of snake_case words, fit for a metric label.
    pub cause: &'static str,
    /// The cause in an operator's words.
    pub reason: String,
    /// What to do next.
    pub remedy: Option<String>,
    /// When the state last changed.
    pub since: SystemTime,
    pub probe_latency: Option<Duration>,
    /// How long ago it heard from its leader, if Consul's API says.
    pub staleness: Option<Duration>,
}

impl BackendReport {
    /// `good`, `stale` or `down`.
    pub fn state(&self) -> &'static str {
        match self.standing {
            Standing::Good => "good",
            Standing::Stale => "stale",
            Standing::Unprobed | Standing::Wrong | Standing::Silent => "down",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    Configured,
    HostName,
    Catalog,
    SavedList,
}
