use std::{
    net::SocketAddr,
    time::{Duration, Instant, SystemTime},
};

use serde::{Deserialize, Serialize};

use crate::{backend::Health, policy::DomainName};

#[derive(Debug, Clone, PartialEq)]
pub struct ZoneReport {
    pub name: DomainName,
    /// The configured backends in their order, then the discovered ones.
    pub backends: Vec<BackendReport>,
    /// The datacenter that the backends are in, if that is known.
    pub datacenter: Option<String>,
    /// Trouble that is no one backend's: a name that does not resolve, a skipped address, a damaged saved list.
    pub notes: Vec<String>,
    /// The federation's other datacenters. Each that cannot be reached also has a note.
    pub datacenters: Vec<DatacenterReport>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DatacenterReport {
    pub name: String,
    /// Why it cannot be reached, in Consul's words.
    pub outage: Option<String>,
}

impl DatacenterReport {
    pub const REMEDY: &str = "check that its servers run, and ports 8300 and 8302 between the datacenters; `consul members -wan` lists them";

    pub fn note(&self) -> Option<String> {
        let (name, why) = (&self.name, self.outage.as_ref()?);
        Some(format!(
            "datacenter {name} cannot be reached ({why}); {}",
            Self::REMEDY
        ))
    }
}

impl ZoneReport {
    /// Whether more than figures and wording has changed.
    pub(super) fn differs_from(&self, other: &Self) -> bool {
        self.notes != other.notes
            || self.datacenter != other.datacenter
            || self.backends.len() != other.backends.len()
            || self
                .backends
                .iter()
                .zip(&other.backends)
                .any(|(one, other)| one.differs_from(other))
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct BackendReport {
    pub address: SocketAddr,
    pub origin: Origin,
    pub health: Health,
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
    /// Its port was closed, it was silent or it restarted, and it has not yet shown that it is back.
    pub away: bool,
    /// For a stale backend: when it last had all that its leader had, if Consul's API says.
    pub leader_contact: Option<Instant>,
    /// It is a server in Consul's maintenance mode.
    pub maintenance: bool,
    /// It matches `prefer_node_meta`, or that makes no difference among the zone's backends.
    pub preferred: bool,
    /// False if it answers only queries without EDNS.
    pub edns: bool,
}

impl BackendReport {
    /// Whether more than figures and wording has changed.
    fn differs_from(&self, other: &Self) -> bool {
        let facts = |it: &Self| {
            let flags = [it.away, it.maintenance, it.preferred, it.edns];
            (
                it.address,
                it.origin,
                it.health,
                it.cause,
                it.leader_contact,
                flags,
            )
        };
        facts(self) != facts(other)
    }

    /// `good`, `stale` or `down`.
    pub fn state(&self) -> &'static str {
        match self.health {
            Health::Good => "good",
            Health::Stale => "stale",
            _ => "down",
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
