//! Finds a zone's backends, and what Consul says about them and about the other datacenters.
//!
//! Host names and Raft's list of [`servers`] feed the zone's [`roster`], and the list is [`saved`] for the next start.
//! Everything is read anew every few probe intervals. An error or an empty reply changes nothing that is known.

mod datacenters;
mod node_meta;
mod roster;
mod saved;
mod servers;

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use tokio::{net::lookup_host, time::timeout};

pub use self::datacenters::DatacenterReport;
pub(super) use self::{
    datacenters::read_datacenters,
    roster::{Roster, is_same_host},
    saved::{SavedList, SavedServers},
    servers::read as read_servers,
};
use super::health::zone::ZoneMonitor;
use crate::{
    consul::{AgentClient, ApiError},
    policy::DomainName,
};

const READ_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a command waits for the system's resolver.
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(5);
/// The system's resolver shows no TTL, so a name that resolves is asked again after this many probe intervals.
const HOST_INTERVALS: u32 = 5;

/// What a zone's note is about.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    Host(DomainName),
    Servers,
    HiddenCatalog,
    DamagedList,
    UnsavedList,
    NodeMeta,
}

impl Topic {
    /// Whether such a note needs nobody's attention.
    pub fn is_quiet(&self) -> bool {
        *self == Self::HiddenCatalog
    }
}

/// The words for a failed read in a zone's note.
fn api_trouble(agent: &AgentClient, error: &ApiError) -> String {
    format!("the HTTP API at {agent} {error}; {}", error.remedy())
}

/// Starts the tasks that keep the zone's roster up to date.
pub(super) fn start(zone: &Arc<ZoneMonitor>) {
    for name in zone.plan.host_names() {
        let (monitor, name) = (zone.clone(), name.clone());
        zone.spawn(async move {
            loop {
                let is_resolved = resolve(&monitor, &name, Duration::MAX).await;
                monitor
                    .pause(if is_resolved { HOST_INTERVALS } else { 1 })
                    .await;
            }
        });
    }
    if zone.plan.api.is_some() {
        zone.spawn(servers::follow(zone.clone()));
        zone.spawn(node_meta::follow(zone.clone()));
        zone.spawn(datacenters::follow(zone.clone()));
    }
}

/// Resolves each host name once.
pub(super) async fn resolve_hosts(zone: &Arc<ZoneMonitor>) {
    join_all(
        zone.plan
            .host_names()
            .map(|name| resolve(zone, name, RESOLVE_TIMEOUT)),
    )
    .await;
}

/// Asks the system's resolver, so that `/etc/hosts` and search domains apply. False if the name did not resolve.
async fn resolve(zone: &Arc<ZoneMonitor>, name: &DomainName, limit: Duration) -> bool {
    let why = match timeout(limit, lookup_host((name.as_str(), 0))).await {
        Ok(Ok(found)) => {
            let addresses = found.map(|address| address.ip().to_canonical()).collect();
            zone.update_roster(|roster| drop(roster.hosts.insert(name.clone(), addresses)));
            zone.note(Topic::Host(name.clone()), None);
            return true;
        }
        Ok(Err(error)) => error
            .to_string()
            .trim_start_matches("failed to lookup address information: ")
            .to_lowercase(),
        Err(_) => "the system's resolver did not reply".into(),
    };
    let is_known = zone.roster().hosts.contains_key(name);
    let meanwhile = if is_known {
        "its last addresses stay in use"
    } else {
        "it is being retried"
    };
    let note = format!("the backend {name} does not resolve ({why}); {meanwhile}");
    zone.note(Topic::Host(name.clone()), Some(note));
    false
}
