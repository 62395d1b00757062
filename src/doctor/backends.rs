//! Each backend's state, from the running gateway or else from one round of probes.

use std::net::SocketAddr;

use super::{Scene, Step};
use crate::{
    admin::status::ZoneStatus,
    control::health::{self, ZoneReport},
    policy::DomainName,
};

pub struct Zone {
    pub name: DomainName,
    notes: Vec<String>,
    backends: Vec<Backend>,
}

struct Backend {
    address: SocketAddr,
    state: String,
    reason: String,
    remedy: Option<String>,
    blamed: Option<String>,
}

impl Zone {
    pub fn addresses(&self) -> impl Iterator<Item = SocketAddr> {
        self.backends.iter().map(|backend| backend.address)
    }
}

impl From<ZoneStatus> for Zone {
    fn from(zone: ZoneStatus) -> Self {
        let backends = zone.backends.into_iter().map(|it| Backend {
            address: it.address,
            state: it.state,
            reason: it.reason,
            remedy: it.remedy,
            blamed: it.blamed,
        });
        Self {
            name: zone.name,
            notes: zone.notes,
            backends: backends.collect(),
        }
    }
}

impl From<ZoneReport> for Zone {
    fn from(zone: ZoneReport) -> Self {
        let backends = zone.backends.into_iter().map(|it| {
            let state = it.state().into();
            Backend {
                address: it.address,
                state,
                reason: it.reason,
                remedy: it.remedy,
                blamed: None,
            }
        });
        Self {
            name: zone.name,
            notes: zone.notes,
            backends: backends.collect(),
        }
    }
}

pub async fn survey(scene: &Scene, plan: Option<health::Plan>) -> Vec<Zone> {
    match (&scene.status, plan) {
        (Ok(status), _) => status.zones.iter().cloned().map(Zone::from).collect(),
        (Err(_), Some(plan)) => health::survey(plan)
            .await
            .into_iter()
            .map(Zone::from)
            .collect(),
        (Err(_), None) => Vec::new(),
    }
}

pub fn examine(zones: &[Zone]) -> Step {
    let mut step = Step::new("backends");
    if zones.is_empty() {
        step.warn("they cannot be probed", "see the configuration step");
    }
    for Zone {
        name,
        notes,
        backends,
    } in zones
    {
        if backends.is_empty() {
            step.fail(
                format!("zone {name} has no backend"),
                "check its `backends` in the configuration",
            );
        }
        for Backend {
            address,
            state,
            reason,
            remedy,
            blamed,
        } in backends
        {
            let message = format!("{address} of zone {name} is {state}: {reason}");
            let remedy = remedy
                .clone()
                .unwrap_or_else(|| format!("dig @{} -p {} {name}", address.ip(), address.port()));
            match (state.as_str(), blamed) {
                ("good", None) => step.ok(message),
                ("good", Some(why)) => {
                    step.warn(
                        format!("{address} of zone {name} passes its probe but is avoided: {why}"),
                        remedy,
                    );
                }
                ("stale", _) => step.warn(message, remedy),
                _ => step.fail(message, remedy),
            }
        }
        for note in notes {
            step.warn(
                format!("zone {name}: {note}"),
                "fix that, then look at `dnsgate status`",
            );
        }
    }
    step
}
