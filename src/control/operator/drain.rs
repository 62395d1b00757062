//! Taking a backend out of use, and putting it back.

use std::{
    collections::BTreeSet,
    fmt,
    net::{IpAddr, SocketAddr},
    str::FromStr,
};

use serde::{Deserialize, Serialize};

use super::{Drain, Interventions, Receipt, Term};
use crate::{
    backend::{BackendReport, BackendState},
    config::BackendSpec,
    control::health::ZoneReport,
};

/// Without a port, it stands for every backend at that address.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct BackendAddress {
    ip: IpAddr,
    port: Option<u16>,
}

impl BackendAddress {
    pub fn matches(self, backend: SocketAddr) -> bool {
        self.ip == backend.ip() && self.port.is_none_or(|port| port == backend.port())
    }

    /// The backends that it stands for, each once.
    fn find(self, zones: &[ZoneReport]) -> Result<BTreeSet<SocketAddr>, String> {
        let all: BTreeSet<_> = backends(zones).map(|backend| backend.address).collect();
        let found: BTreeSet<_> = all
            .iter()
            .copied()
            .filter(|&address| self.matches(address))
            .collect();
        let listed = || {
            all.iter()
                .map(SocketAddr::to_string)
                .collect::<Vec<_>>()
                .join(", ")
        };
        match (found.is_empty(), all.is_empty()) {
            (false, _) => Ok(found),
            (true, false) => Err(format!(
                "{self} is not a backend; the backends are {}",
                listed()
            )),
            (true, true) => Err(format!("{self} is not a backend; no zone has any yet")),
        }
    }
}

impl FromStr for BackendAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse() {
            Ok(BackendSpec::Address { ip, port, .. }) => Ok(Self { ip, port }),
            _ => Err("expected a backend's address as `dnsgate status` shows it, with or without the port".into()),
        }
    }
}

impl fmt::Display for BackendAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        BackendSpec::Address {
            ip: self.ip,
            interface: None,
            port: self.port,
        }
        .fmt(f)
    }
}

fn backends(zones: &[ZoneReport]) -> impl Iterator<Item = &BackendReport> {
    zones.iter().flat_map(|zone| &zone.backends)
}

/// Draining a backend again gives its drain the new end.
pub(super) fn drain(
    interventions: &mut Interventions,
    address: BackendAddress,
    term: Term,
    zones: &[ZoneReport],
) -> Result<Receipt, String> {
    let addresses = address.find(zones)?;
    interventions
        .drains
        .retain(|drain| !addresses.contains(&drain.address));
    interventions
        .drains
        .extend(addresses.iter().map(|&address| Drain { address, term }));

    let is_affected = |zone: &&ZoneReport| {
        zone.backends
            .iter()
            .any(|backend| addresses.contains(&backend.address))
    };
    let is_left =
        |backend: &BackendReport| backend.health.is_usable() && !interventions.takes_out(backend);
    let exhausted = zones
        .iter()
        .filter(is_affected)
        .filter(|zone| !zone.backends.iter().any(is_left));
    let warning = |zone: &ZoneReport| {
        format!(
            "that was the last usable backend of zone {}, so drained ones are still asked as a last resort; \
             stopping them now causes an outage",
            zone.name
        )
    };
    Ok(Receipt {
        done: addresses
            .iter()
            .map(|address| format!("drained {address} {term}"))
            .collect(),
        warnings: exhausted.map(warning).collect(),
    })
}

pub(super) fn resume(
    interventions: &mut Interventions,
    address: BackendAddress,
    zones: &[ZoneReport],
) -> Result<Receipt, String> {
    let ended = interventions
        .drains
        .extract_if(.., |drain| address.matches(drain.address));
    let mut done: Vec<_> = ended
        .map(|drain| format!("resumed {}", drain.address))
        .collect();
    if done.is_empty() {
        done.extend(
            address
                .find(zones)?
                .iter()
                .map(|address| format!("{address} was not drained")),
        );
    }
    let warning = |backend: &BackendReport| match backend.state() {
        _ if backend.maintenance => Some(format!(
            "{} stays out of use while it is in Consul's maintenance mode; run `consul maint -disable` there",
            backend.address
        )),
        BackendState::Good => None,
        state => Some(format!(
            "{} is {state}, so others are asked first: {}",
            backend.address, backend.reason
        )),
    };
    let warnings: BTreeSet<_> = backends(zones)
        .filter(|it| address.matches(it.address))
        .filter_map(warning)
        .collect();
    Ok(Receipt {
        done,
        warnings: warnings.into_iter().collect(),
    })
}
