//! The API calls behind one trace.

use std::{collections::BTreeMap, time::Duration};

use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};

use super::{Catalog, Instance};
use crate::{
    consul::{AgentClient, ApiError},
    policy::consul_name::LookupKind,
    trace::subject::{CatalogLookup, Subject, is_plain},
};

/// A zone's default deadline, so that the catalog does not prolong a trace of silent backends by much.
const TIMEOUT: Duration = Duration::from_secs(2);

/// The reply to `/v1/query/NAME/execute`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Execution {
    service: String,
    nodes: Option<Vec<IgnoredAny>>,
    #[serde(default)]
    datacenter: String,
    #[serde(default)]
    failovers: usize,
}

/// Reads one agent's catalog. Every read is a stale one, and so works without a leader.
pub struct CatalogReader<'a> {
    client: &'a AgentClient,
    /// The query string of every URL.
    parameters: String,
    max_lag: Duration,
    acls: bool,
    /// Whether the last read came from an agent with no leader, or one that lags.
    pub outdated: bool,
}

impl<'a> CatalogReader<'a> {
    pub fn new(client: &'a AgentClient, max_lag: Duration) -> Self {
        Self {
            client,
            parameters: "stale".into(),
            max_lag,
            acls: false,
            outdated: false,
        }
    }

    async fn get<T: DeserializeOwned>(&mut self, path: &str) -> Result<T, ApiError> {
        let reply = self
            .client
            .get(&format!("/v1/{path}?{}", self.parameters), TIMEOUT)
            .await?;
        self.outdated = !reply.is_in_touch(self.max_lag);
        Ok(reply.body)
    }

    pub async fn look_up(&mut self, lookup: &CatalogLookup) -> Result<Catalog, ApiError> {
        self.acls = match self.client.has_acls(TIMEOUT).await {
            Err(error @ (ApiError::Timeout | ApiError::Closed)) => return Err(error),
            Err(_) => false,
            Ok(has_acls) => has_acls,
        };
        if let Some(name) = lookup.datacenter.clone() {
            let known = self.client.datacenters(TIMEOUT).await?;
            match known
                .iter()
                .position(|known| known.eq_ignore_ascii_case(&name))
            {
                None if !lookup.datacenter_is_a_guess => {
                    return Ok(Catalog::UnknownDatacenter { name, known });
                }
                // Consul lists its own datacenter first.
                None | Some(0) => {}
                Some(_) => match self.client.datacenter_outage(&name, TIMEOUT).await? {
                    Some(why) => return Ok(Catalog::DatacenterDown { name, why }),
                    None => self.parameters += &format!("&dc={name}"),
                },
            }
        }
        for (key, value) in &lookup.scope {
            self.parameters += &format!("&{key}={value}");
        }
        match self.subject(&lookup.subject).await {
            Err(ApiError::Status { code: 400, text }) if !lookup.scope.is_empty() => {
                Ok(Catalog::UnknownScope { why: text })
            }
            other => other,
        }
    }

    async fn subject(&mut self, subject: &Subject) -> Result<Catalog, ApiError> {
        let acls = self.acls;
        match subject {
            Subject::Shapeless => Ok(Catalog::Shapeless),
            Subject::Service { name, tag, port } => {
                self.service(name, tag.clone(), port.clone()).await
            }
            Subject::Mesh { name, kind } => self.mesh(name, *kind).await,
            Subject::PreparedQuery(name) => self.prepared_query(name).await,
            Subject::Node(name) => self.node(name).await,
            Subject::Address(ip) => Ok(match self.client.nodes_at(&[*ip], TIMEOUT).await?.pop() {
                Some(node) => Catalog::Node {
                    name: node.node,
                    acls,
                },
                None => Catalog::UnknownAddress { acls },
            }),
        }
    }

    async fn node(&mut self, name: &str) -> Result<Catalog, ApiError> {
        let node: Option<IgnoredAny> = self.get(&format!("catalog/node/{name}")).await?;
        Ok(match node {
            Some(_) => Catalog::Node {
                name: name.into(),
                acls: self.acls,
            },
            None => Catalog::Unknown {
                what: format!("node {name}"),
                similar: None,
                may_be_hidden: self.acls,
            },
        })
    }

    async fn service(
        &mut self,
        name: &str,
        tag: Option<String>,
        port: Option<String>,
    ) -> Result<Catalog, ApiError> {
        let acls = self.acls;
        let instances: Vec<Instance> = self.get(&format!("health/service/{name}")).await?;
        if !instances.is_empty() {
            return Ok(Catalog::Service {
                name: name.into(),
                tag,
                port,
                instances,
                acls,
            });
        }
        let services: BTreeMap<String, IgnoredAny> = self.get("catalog/services").await?;
        if acls && let Some(hidden) = self.hidden_by_acls(name, &services).await {
            return Ok(hidden);
        }
        let similar = most_similar(name, services.into_keys());
        Ok(Catalog::Unknown {
            what: format!("service {name}"),
            similar,
            may_be_hidden: false,
        })
    }

    /// How ACLs hide a service of which the token sees no instance, if they do.
    async fn hidden_by_acls(
        &self,
        name: &str,
        services: &BTreeMap<String, IgnoredAny>,
    ) -> Option<Catalog> {
        if services.is_empty() {
            return Some(Catalog::Hidden);
        }
        // The list of names needs service:read alone; an instance also needs node:read on its node.
        if services
            .keys()
            .any(|listed| listed.eq_ignore_ascii_case(name))
        {
            return Some(Catalog::Forbidden {
                right: format!("node:read on the nodes of service {name}"),
            });
        }
        // Consul filters lists in silence, but refuses this read to a token without service:read.
        let settings = format!("/v1/config/service-defaults/{name}?{}", self.parameters);
        match self.client.get::<IgnoredAny>(&settings, TIMEOUT).await {
            Err(ApiError::Denied(_)) => Some(Catalog::Forbidden {
                right: format!("service:read on {name}"),
            }),
            _ => None,
        }
    }

    async fn mesh(&mut self, name: &str, kind: LookupKind) -> Result<Catalog, ApiError> {
        // The API lists no instances for the other kinds.
        let listing = match kind {
            LookupKind::Connect => Some(("connect", "proxy")),
            LookupKind::Ingress => Some(("ingress", "ingress gateway")),
            _ => None,
        };
        if let Some((route, noun)) = listing {
            let instances: Vec<Instance> = match self.get(&format!("health/{route}/{name}")).await {
                Err(ApiError::Status { code: 404, .. } | ApiError::Malformed(_)) => Vec::new(),
                other => other?,
            };
            if !instances.is_empty() {
                let name = format!("{name}'s {noun}");
                return Ok(Catalog::Service {
                    name,
                    tag: None,
                    port: None,
                    instances,
                    acls: self.acls,
                });
            }
        }
        Ok(match self.service(name, None, None).await? {
            Catalog::Service { name, .. } => Catalog::NotInMesh { name, kind },
            other => other,
        })
    }

    async fn prepared_query(&mut self, name: &str) -> Result<Catalog, ApiError> {
        let unknown = |what| {
            Ok(Catalog::Unknown {
                what,
                similar: None,
                may_be_hidden: false,
            })
        };
        let execution: Execution = match self.get(&format!("query/{name}/execute")).await {
            Err(ApiError::Status { text, .. }) if text.contains("Query not found") => {
                return unknown(format!("prepared query {name}"));
            }
            other => other?,
        };
        let service = execution.service;
        if !is_plain(service.as_bytes()) {
            return unknown(format!("service that DNS can name for {service:?}"));
        }
        let local = self.service(&service, None, None).await?;
        if execution.failovers == 0 {
            return Ok(local);
        }
        let answered_by = match execution.nodes {
            Some(nodes) if !nodes.is_empty() => Some(execution.datacenter),
            _ => None,
        };
        Ok(Catalog::Failover {
            query: name.into(),
            answered_by,
            datacenters_tried: execution.failovers,
            local: Box::new(local),
        })
    }
}

/// The name that is fewest typing mistakes away, if one is close.
fn most_similar(name: &str, others: impl Iterator<Item = String>) -> Option<String> {
    let close = 1..=name.len().div_ceil(3).min(3);
    let with_distance =
        others.map(|other| (strsim::osa_distance(name, &other.to_lowercase()), other));
    let (_, closest) = with_distance
        .filter(|(distance, _)| close.contains(distance))
        .min()?;
    Some(closest)
}
