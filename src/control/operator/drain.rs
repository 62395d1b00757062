//! Taking a backend out of use, and putting it back.

use std::{
    collections::{BTreeMap, BTreeSet},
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
    text::printable,
};

/// How an operator names backends.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum BackendChoice {
    /// Without a port, every backend at the address.
    Address { ip: IpAddr, port: Option<u16> },
    /// A server's name in Consul's catalog, in any letter case.
    Node(String),
}

impl BackendChoice {
    pub fn matches(&self, backend: &BackendReport) -> bool {
        self.names(backend.address, backend.node.as_deref())
    }

    /// A drain keeps its server's name, which the catalog may lose while the server restarts.
    pub fn matches_drain(&self, drain: &Drain) -> bool {
        self.names(drain.address, drain.node.as_deref())
    }

    fn names(&self, address: SocketAddr, node: Option<&str>) -> bool {
        match self {
            Self::Address { ip, port } => {
                *ip == address.ip() && port.is_none_or(|port| port == address.port())
            }
            Self::Node(name) => node.is_some_and(|node| node.eq_ignore_ascii_case(name)),
        }
    }

    /// The chosen backends by address, since several zones may share one.
    fn find<'a>(&self, zones: &'a [ZoneReport]) -> Result<ByAddress<'a>, String> {
        let found = by_address(backends(zones).filter(|backend| self.matches(backend)));
        if !found.is_empty() {
            return Ok(found);
        }
        let all = by_address(backends(zones));
        if all.is_empty() {
            return Err(format!("{self} is not a backend; no zone has any yet"));
        }
        let listed: Vec<_> = all
            .values()
            .map(|backend| with_node(backend.address, backend.node.as_deref()))
            .collect();
        let mut why = format!(
            "{self} is not a backend; the backends are {}",
            listed.join(", ")
        );
        if matches!(self, Self::Node(_)) && all.values().all(|backend| backend.node.is_none()) {
            why += ". Only servers that Consul's API shows are known by name";
        }
        Err(why)
    }
}

impl FromStr for BackendChoice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse() {
            Ok(BackendSpec::Address { ip, port, .. }) => Ok(Self::Address { ip, port }),
            _ if text.is_empty() => {
                Err("expected an address or a node name, as `dnsgate status` shows them".into())
            }
            _ => Ok(Self::Node(text.into())),
        }
    }
}

impl fmt::Display for BackendChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Address { ip, port } => BackendSpec::Address {
                ip,
                interface: None,
                port,
            }
            .fmt(f),
            Self::Node(ref name) => f.write_str(&printable(name)),
        }
    }
}

/// "10.0.0.11:8600 (server-1)".
pub fn with_node(address: SocketAddr, node: Option<&str>) -> String {
    match node {
        Some(node) => format!("{address} ({})", printable(node)),
        None => address.to_string(),
    }
}

type ByAddress<'a> = BTreeMap<SocketAddr, &'a BackendReport>;

/// Of a backend that several zones share, keeps a report that knows the node.
fn by_address<'a>(backends: impl Iterator<Item = &'a BackendReport>) -> ByAddress<'a> {
    let mut found = ByAddress::new();
    for backend in backends {
        let known = found.entry(backend.address).or_insert(backend);
        if known.node.is_none() {
            *known = backend;
        }
    }
    found
}

fn backends(zones: &[ZoneReport]) -> impl Iterator<Item = &BackendReport> {
    zones.iter().flat_map(|zone| &zone.backends)
}

/// Draining a backend again gives its drain the new end.
pub(super) fn drain(
    interventions: &mut Interventions,
    choice: &BackendChoice,
    term: Term,
    zones: &[ZoneReport],
) -> Result<Receipt, String> {
    let chosen = choice.find(zones)?;
    let mut receipt = Receipt::default();
    for (&address, backend) in &chosen {
        let drain = Drain {
            address,
            node: backend.node.clone(),
            term,
        };
        receipt
            .done
            .push(format!("drained {} {term}", drain.backend()));
        interventions
            .drains
            .retain(|earlier| earlier.address != address);
        interventions.drains.push(drain);
    }

    let is_chosen = |backend: &BackendReport| chosen.contains_key(&backend.address);
    let is_left =
        |backend: &BackendReport| backend.health.is_usable() && !interventions.takes_out(backend);
    for zone in zones {
        if zone.backends.iter().any(is_chosen) && !zone.backends.iter().any(is_left) {
            receipt.warnings.push(format!(
                "that was the last usable backend of zone {}, so drained ones are still asked as a last resort; \
                 stopping them now causes an outage",
                zone.name
            ));
        }
    }
    Ok(receipt)
}

pub(super) fn resume(
    interventions: &mut Interventions,
    choice: &BackendChoice,
    zones: &[ZoneReport],
) -> Result<Receipt, String> {
    let chosen = choice.find(zones);
    let is_chosen = |address| {
        chosen
            .as_ref()
            .is_ok_and(|chosen| chosen.contains_key(&address))
    };
    let ended = interventions.drains.extract_if(.., |drain| {
        choice.matches_drain(drain) || is_chosen(drain.address)
    });
    let mut done: Vec<_> = ended
        .map(|drain| format!("resumed {}", drain.backend()))
        .collect();
    if done.is_empty() {
        done.extend(
            chosen?
                .keys()
                .map(|address| format!("{address} was not drained")),
        );
    }
    let warnings: BTreeSet<_> = backends(zones)
        .filter(|backend| choice.matches(backend))
        .filter_map(why_still_unused)
        .collect();
    Ok(Receipt {
        done,
        warnings: warnings.into_iter().collect(),
    })
}

fn why_still_unused(backend: &BackendReport) -> Option<String> {
    let BackendReport {
        address, reason, ..
    } = backend;
    match backend.state() {
        _ if backend.maintenance => Some(format!(
            "{address} stays out of use while it is in Consul's maintenance mode; run `consul maint -disable` there"
        )),
        BackendState::Good => None,
        state => Some(format!(
            "{address} is {state}, so others are asked first: {reason}"
        )),
    }
}
