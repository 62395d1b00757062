//! One zone: its backends, and the settings that say how they are asked.

use std::{net::IpAddr, time::Duration};

use serde::{Deserialize, Serialize};

use super::{AccessList, DomainName, NeverStale, consul_name::ConsulName};
use crate::{
    backend::{Health, Verdict},
    wire::{self, Subnet, UNFRAGMENTED_UDP_SIZE},
};

#[derive(Debug, Clone)]
pub struct Zone {
    pub name: DomainName,
    pub kind: ZoneKind,
    /// More suffixes for the same data.
    pub aliases: Vec<DomainName>,
    /// `None` admits every client that the gateway does.
    pub allow: Option<AccessList>,
    /// The zone that is asked for the names that this zone does not have.
    pub fallback: Option<DomainName>,
    pub backends: Vec<Verdict>,
    /// The datacenter that the backends are in, if Consul's API has said.
    pub datacenter: Option<String>,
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

    /// The best health among the backends that are asked.
    pub fn best_health(&self) -> Health {
        let backends = self.backends.iter();
        Health::best_in_use(backends.map(|backend| (backend.health, backend.drained)))
    }

    pub fn asks_cloud_resolver(&self) -> bool {
        let first = self.backends.first();
        first.is_some_and(|backend| is_cloud_resolver(backend.address.ip()))
    }

    pub fn is_consul(&self) -> bool {
        self.kind == ZoneKind::Consul
    }

    pub fn consul_name<'a>(&self, name: &'a [u8]) -> Option<ConsulName<'a>> {
        if !self.is_consul() {
            return None;
        }
        ConsulName::parse(name, self.name.wire())
    }

    pub fn is_prepared_query(&self, name: &[u8]) -> bool {
        // Most names are ruled out without being parsed.
        wire::labels(name).any(|label| label == b"query")
            && self
                .consul_name(name)
                .is_some_and(|name| name.is_prepared_query())
    }

    /// Whether a backend may have to ask another datacenter before it can answer this name.
    pub fn may_be_remote(&self, name: &[u8]) -> bool {
        let Some(name) = self.consul_name(name) else {
            return false;
        };
        let own = self.datacenter.as_deref().map(str::as_bytes);
        let is_elsewhere = name.datacenter().is_some_and(|named| Some(named) != own);
        is_elsewhere || name.is_prepared_query()
    }

    /// The client subnet to send upstream. Queries with different subnets cannot share an answer, so a subnet is sent
    /// only where it can change the answer.
    pub fn subnet_for(&self, name: &[u8], given: Option<Subnet>, client: IpAddr) -> Option<Subnet> {
        if given.is_none() && !self.client_subnet {
            return None;
        }
        if !self.is_consul() {
            given
        } else if self.is_prepared_query(name) {
            Some(given.unwrap_or_else(|| Subnet::host(client)))
        } else {
            None
        }
    }
}

/// Whether `address` is Google Cloud's own resolver, which hands forwarding zones to Cloud DNS.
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
            // The most that Consul will fill. Consul drops records to fit a buffer, and does not say so.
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
