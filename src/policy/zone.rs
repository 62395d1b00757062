use std::{
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use super::{AccessList, DomainName, NeverStale};
use crate::wire::UNFRAGMENTED_UDP_SIZE;

#[derive(Debug, Clone)]
pub struct Zone {
    pub name: DomainName,
    pub kind: ZoneKind,
    /// More suffixes for the same data.
    pub aliases: Vec<DomainName>,
    /// `None` admits every client that the gateway does.
    pub allow: Option<AccessList>,
    /// The zone that is asked for the names that this one does not have.
    pub fallback: Option<DomainName>,
    pub backends: Vec<Backend>,
    pub deadline: Duration,
    pub min_ttl: Duration,
    pub never_stale: NeverStale,
    pub strategy: Strategy,
    /// How many backends [`Strategy::Race`] asks at once.
    pub fanout: usize,
    pub confirm_nxdomain: bool,
    pub oversize: Oversize,
    pub client_subnet: bool,
}

impl Zone {
    pub fn admits(&self, client: IpAddr) -> bool {
        self.allow
            .as_ref()
            .is_none_or(|allow| allow.contains(client))
    }
}

/// Whether it is Google Cloud's own resolver, which hands forwarding zones to Cloud DNS.
pub fn is_cloud_resolver(address: IpAddr) -> bool {
    address == IpAddr::from([169, 254, 169, 254])
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ZoneKind {
    #[default]
    Consul,
    /// An ordinary resolver.
    Dns,
}

impl ZoneKind {
    pub fn default_port(self) -> u16 {
        match self {
            Self::Consul => 8600,
            Self::Dns => 53,
        }
    }

    /// The EDNS size that queries and probes offer to a backend.
    pub const fn udp_size(self) -> u16 {
        match self {
            // The most that Consul will fill. It drops records to fit a buffer, and does not say so.
            Self::Consul => 65_467,
            // Ordinary resolvers set TC properly, so they need no more.
            Self::Dns => UNFRAGMENTED_UDP_SIZE,
        }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Strategy {
    /// Ask one backend, chosen by speed and load, and another if it is late.
    #[default]
    Hedge,
    /// Ask several at once.
    Race,
    /// Ask the first listed backend that is healthy, and the next if it is late.
    Ordered,
}

/// What a UDP client gets when the answer does not fit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Oversize {
    /// As many records as fit, and TC.
    #[default]
    Truncate,
    /// A subset, always the same for one client, and no TC.
    Subset,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Backend {
    pub address: SocketAddr,
    pub health: Health,
    /// Its port was closed, it was silent or it restarted, and it has not yet shown that it is back.
    pub away: bool,
    /// For a stale backend: when it last heard from a leader, if its API says.
    pub leader_contact: Option<Instant>,
    /// An operator, or Consul's maintenance mode, has taken it out of use. It is asked only if no other is usable.
    pub drained: bool,
    /// It is asked first. One that is not is asked only after the preferred ones are late or have failed.
    pub preferred: bool,
    /// It understands EDNS, as far as the probes know.
    pub edns: bool,
}

impl Backend {
    pub fn new(address: SocketAddr, health: Health) -> Self {
        Self {
            address,
            health,
            away: false,
            leader_contact: None,
            drained: false,
            preferred: true,
            edns: true,
        }
    }
}

/// The probes' verdict on a backend, as far as it affects forwarding. Better sorts first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Health {
    Good,
    /// Its first probe has not finished.
    Unprobed,
    /// It answers, but has lost its leader or lags.
    Stale,
    /// It replies, but not rightly: asked as a last resort, and believed only when it gives records.
    Wrong,
    /// It does not reply in time, or its port is closed.
    Silent,
}

impl Health {
    pub fn is_usable(self) -> bool {
        matches!(self, Self::Good | Self::Stale)
    }

    pub fn is_down(self) -> bool {
        matches!(self, Self::Wrong | Self::Silent)
    }
}
