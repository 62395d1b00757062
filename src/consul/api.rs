//! The endpoints that health and discovery read.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use serde::{Deserialize, de::IgnoredAny};
use url::form_urlencoded::byte_serialize;

use super::{ApiError, ApiReply, Client};
use crate::policy::consul_name::{ConsulName, LookupKind};

// The filter matches no node, so these give a table's index with an empty body, however large the catalog.
pub(super) const SERVICES: &str = "/v1/catalog/services?node-meta=dnsgate:none";
pub(super) const CHECKS: &str = "/v1/health/state/warning?node-meta=dnsgate:none";

/// How far an agent has got through the log, in the two tables that DNS answers come from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Position {
    services: u64,
    checks: u64,
}

impl Position {
    /// How many log entries lie between this position and a later one.
    pub fn distance_to(self, target: Self) -> u64 {
        target
            .services
            .saturating_sub(self.services)
            .max(target.checks.saturating_sub(self.checks))
    }
}

#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct CatalogNode {
    pub address: String,
    /// The node's name.
    #[serde(default)]
    pub node: String,
    #[serde(default)]
    pub create_index: u64,
    meta: Option<BTreeMap<String, String>>,
}

impl CatalogNode {
    /// `None` for a host name, which the catalog also takes.
    pub fn ip(&self) -> Option<IpAddr> {
        self.address
            .trim_matches(['[', ']'])
            .parse()
            .ok()
            .map(|ip: IpAddr| ip.to_canonical())
    }

    pub fn meta(&self, key: &str) -> Option<&String> {
        self.meta.as_ref()?.get(key)
    }
}

#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct InstanceHealth {
    pub node: CatalogNode,
    checks: Option<Vec<HealthCheck>>,
}

#[derive(Debug, Clone, Deserialize)]
struct HealthCheck {
    #[serde(rename = "CheckID")]
    id: String,
    #[serde(rename = "Status")]
    status: String,
}

impl InstanceHealth {
    pub fn is_passing(&self) -> bool {
        self.checks
            .iter()
            .flatten()
            .all(|check| check.status == "passing")
    }

    /// Whether `consul maint -enable` was run on it.
    pub fn is_in_maintenance(&self) -> bool {
        self.checks
            .iter()
            .flatten()
            .any(|check| check.id == "_node_maintenance")
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct RaftConfiguration {
    servers: Option<Vec<RaftServer>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct RaftServer {
    address: String,
    voter: bool,
}

/// A server as an agent's gossip sees it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct GossipServer {
    pub rpc: SocketAddr,
    pub alive: bool,
    /// The server's `bootstrap_expect`.
    pub expects: Option<usize>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct GossipMember {
    addr: IpAddr,
    status: u8,
    tags: Option<Tags>,
}

#[derive(Deserialize)]
struct Tags {
    role: Option<String>,
    port: Option<String>,
    expect: Option<String>,
}

impl GossipMember {
    const ALIVE: u8 = 1;

    fn server(self) -> Option<GossipServer> {
        let tags = self
            .tags
            .filter(|tags| tags.role.as_deref() == Some("consul"))?;
        Some(GossipServer {
            rpc: SocketAddr::new(self.addr, tags.port?.parse().ok()?),
            alive: self.status == Self::ALIVE,
            expects: tags.expect.and_then(|count| count.parse().ok()),
        })
    }
}

impl Client {
    /// A read of the agent's own copy of the catalog, for the sake of its headers.
    pub async fn freshness(&self, timeout: Duration) -> Result<ApiReply<IgnoredAny>, ApiError> {
        self.get(&format!("{SERVICES}&stale"), timeout).await
    }

    pub async fn own_position(&self, timeout: Duration) -> Result<Position, ApiError> {
        self.position("stale", timeout).await
    }

    /// A consistent read, because a new leader serves ordinary ones while it is still replaying.
    pub async fn leader_position(&self, timeout: Duration) -> Result<Position, ApiError> {
        self.position("consistent", timeout).await
    }

    async fn position(&self, mode: &str, timeout: Duration) -> Result<Position, ApiError> {
        let index = async |path| {
            self.get::<IgnoredAny>(&format!("{path}&{mode}"), timeout)
                .await?
                .required_index()
        };
        Ok(Position {
            services: index(SERVICES).await?,
            checks: index(CHECKS).await?,
        })
    }

    /// Keeps a request open for a while. It fails the moment that the agent's process ends.
    pub async fn hold(&self) -> Result<(), ApiError> {
        let never = i64::MAX.unsigned_abs();
        self.get_blocking::<IgnoredAny>(&format!("{SERVICES}&stale"), never)
            .await?;
        Ok(())
    }

    /// The instances of the service `consul`, which anyone with `service:write` can add to.
    pub async fn server_health(
        &self,
        timeout: Duration,
    ) -> Result<ApiReply<Vec<InstanceHealth>>, ApiError> {
        self.get("/v1/health/service/consul?stale", timeout).await
    }

    /// The instances that DNS chooses from for a name. `None` for any but the plain forms of a service's name.
    pub async fn instances_behind(
        &self,
        name: ConsulName<'_>,
        timeout: Duration,
    ) -> Option<Result<ApiReply<Vec<InstanceHealth>>, ApiError>> {
        if name.kind() != Some(LookupKind::Service) || !name.has_plain_scope() {
            return None;
        }
        let encoded = |text: &[u8]| byte_serialize(text).collect::<String>();
        let mut path = format!("/v1/health/service/{}?stale", encoded(name.service()?));
        if !name.tag().is_empty() {
            path += &format!("&tag={}", encoded(&name.tag().join(&b'.')));
        }
        if let Some(datacenter) = name.datacenter() {
            path += &format!("&dc={}", encoded(datacenter));
        }
        Some(self.get(&path, timeout).await)
    }

    /// The nodes that have one of these addresses.
    pub async fn nodes_at(
        &self,
        addresses: &[IpAddr],
        timeout: Duration,
    ) -> Result<Vec<CatalogNode>, ApiError> {
        // One pattern, since Consul's parser takes time that grows steeply with the number of terms.
        let patterns: Vec<_> = addresses
            .iter()
            .map(|ip| ip.to_string().replace('.', "[.]"))
            .collect();
        let filter = format!("Address matches \"^({})$\"", patterns.join("|"));
        let filter: String = byte_serialize(filter.as_bytes()).collect();
        Ok(self
            .get(&format!("/v1/catalog/nodes?stale&filter={filter}"), timeout)
            .await?
            .body)
    }

    /// Why the agent cannot read from another datacenter, if it cannot. An error leaves that open.
    pub async fn datacenter_outage(
        &self,
        name: &str,
        timeout: Duration,
    ) -> Result<Option<String>, ApiError> {
        let name: String = byte_serialize(name.as_bytes()).collect();
        match self
            .get::<IgnoredAny>(&format!("{SERVICES}&stale&dc={name}"), timeout)
            .await
        {
            Ok(_) => Ok(None),
            Err(ApiError::Status { code: 500, text }) => Ok(Some(text)),
            Err(ApiError::Timeout) if self.is_responsive(timeout).await => {
                Ok(Some("its servers do not reply".into()))
            }
            Err(error) => Err(error),
        }
    }

    /// Whether ACLs are on.
    pub async fn has_acls(&self, timeout: Duration) -> Result<bool, ApiError> {
        // This route needs no token, and is refused just when ACLs are off.
        match self.get::<IgnoredAny>("/v1/acl/replication", timeout).await {
            Ok(_) => Ok(true),
            Err(ApiError::Denied(text)) => Ok(!text.contains("disabled")),
            Err(error) => Err(error),
        }
    }

    /// The leader's RPC address, if the agent can name one.
    pub async fn leader(&self, timeout: Duration) -> Result<Option<SocketAddr>, ApiError> {
        Ok(self
            .get::<String>("/v1/status/leader", timeout)
            .await?
            .body
            .parse()
            .ok())
    }

    /// The datacenters that the agent knows, nearest first, so its own comes first.
    pub async fn datacenters(&self, timeout: Duration) -> Result<Vec<String>, ApiError> {
        Ok(self.get("/v1/catalog/datacenters", timeout).await?.body)
    }

    /// Whether the agent can name a leader.
    pub async fn has_leader(&self, timeout: Duration) -> Result<bool, ApiError> {
        Ok(!self
            .get::<String>("/v1/status/leader", timeout)
            .await?
            .body
            .is_empty())
    }

    /// Raft's members, with or without a vote. There are none until a cluster has formed. It needs no token, and no
    /// write to the catalog changes it.
    pub async fn peers(&self, timeout: Duration) -> Result<Vec<SocketAddr>, ApiError> {
        let peers = self
            .get::<Option<Vec<String>>>("/v1/status/peers", timeout)
            .await?
            .body;
        Ok(peers
            .iter()
            .flatten()
            .filter_map(|peer| peer.parse().ok())
            .collect())
    }

    /// Those of Raft's members that have a vote. It needs `operator:read`.
    pub async fn voters(&self, timeout: Duration) -> Result<Vec<SocketAddr>, ApiError> {
        let raft = self
            .get::<RaftConfiguration>("/v1/operator/raft/configuration?stale", timeout)
            .await?
            .body;
        let voters = raft.servers.iter().flatten().filter(|server| server.voter);
        Ok(voters
            .filter_map(|server| server.address.parse().ok())
            .collect())
    }

    /// Empty if the token may not read nodes.
    pub async fn gossip_servers(&self, timeout: Duration) -> Result<Vec<GossipServer>, ApiError> {
        let members = self
            .get::<Option<Vec<GossipMember>>>("/v1/agent/members", timeout)
            .await?
            .body;
        Ok(members
            .into_iter()
            .flatten()
            .filter_map(GossipMember::server)
            .collect())
    }

    /// Whether the process replies at all, on a page that needs neither a server nor a token.
    pub async fn is_responsive(&self, timeout: Duration) -> bool {
        let reply = self.get::<IgnoredAny>("/", timeout).await;
        !matches!(
            reply,
            Err(ApiError::Timeout | ApiError::Closed | ApiError::Unreachable(_))
        )
    }
}
