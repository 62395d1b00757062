//! Consul's DNS says NXDOMAIN for many reasons. Its HTTP API can tell them apart.
//!
//! `read` asks one agent and sums up what it has as a [`Catalog`]; `explain` sets that against what DNS answered.

mod explain;
mod instance;
mod read;

use self::{instance::Instance, read::CatalogReader};
use super::subject::{CatalogLookup, Subject};
use crate::{
    config::ZoneConfig,
    consul::AgentClient,
    control::health::ZoneReport,
    policy::{ZoneKind, consul_name::LookupKind},
};

/// What the catalog says about a name. `acls` says whether ACLs are on.
pub enum Catalog {
    /// The zone has no HTTP API to ask.
    NotConfigured,
    /// Read from an agent that is out of touch with its leader.
    Outdated(Box<Catalog>),
    Unavailable {
        why: String,
        remedy: &'static str,
    },
    /// The name has no form that Consul knows.
    Shapeless,
    UnknownDatacenter {
        name: String,
        known: Vec<String>,
    },
    DatacenterDown {
        name: String,
        why: String,
    },
    /// The agent rejects a namespace, partition or peer.
    UnknownScope {
        why: String,
    },
    Unknown {
        /// Such as "service web".
        what: String,
        /// A name that may have been meant.
        similar: Option<String>,
        /// A token without node:read would get the same reply.
        may_be_hidden: bool,
    },
    /// The gateway's token lacks a right, such as "service:read on web".
    Forbidden {
        right: String,
    },
    /// ACLs let this token see no service at all, not even Consul's own.
    Hidden,
    Node {
        name: String,
        acls: bool,
    },
    /// No node has the address of a reverse name.
    UnknownAddress {
        acls: bool,
    },
    Service {
        name: String,
        tag: Option<String>,
        port: Option<String>,
        instances: Vec<Instance>,
        acls: bool,
    },
    /// The service exists, and nothing shows that the mesh has what the name asks for.
    NotInMesh {
        name: String,
        kind: LookupKind,
    },
    /// A prepared query that found no instance at home. `local` is what its service looks like there.
    Failover {
        query: String,
        answered_by: Option<String>,
        datacenters_tried: usize,
        local: Box<Catalog>,
    },
}

impl Catalog {
    /// `None` if the name is not one that the catalog can explain.
    pub async fn look_up(
        zone: &ZoneConfig,
        report: Option<&ZoneReport>,
        name: &[u8],
    ) -> Option<Self> {
        if zone.kind != ZoneKind::Consul {
            return None;
        }
        let lookup = CatalogLookup::parse(name, zone.name.wire())?;
        if lookup.subject == Subject::Shapeless {
            return Some(Self::Shapeless);
        }
        let (Some(settings), Some(report)) = (zone.api(), report) else {
            return Some(Self::NotConfigured);
        };
        if report.lacks_implied_api() {
            return Some(Self::NotConfigured);
        }
        // An agent that was not given the token would show an empty catalog, so such agents are asked last.
        let has_token = report.api.as_ref().is_some_and(AgentClient::has_token);
        let mut agents = report.agents();
        agents.sort_by_key(|agent| agent.has_token() != has_token);
        let mut first_failure = None;
        for client in &agents {
            let mut reader = CatalogReader::new(client, settings.max_lag);
            match reader.look_up(&lookup).await {
                Ok(catalog) if reader.outdated => return Some(Self::Outdated(Box::new(catalog))),
                Ok(catalog) => return Some(catalog),
                Err(error) => {
                    let why = format!("the HTTP API at {client} {error}");
                    first_failure.get_or_insert(Self::Unavailable {
                        why,
                        remedy: error.remedy(),
                    });
                }
            }
        }
        first_failure
    }
}
