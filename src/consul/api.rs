//! The endpoints that the gateway reads, and the parts of their replies that it uses.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use serde::{Deserialize, de::IgnoredAny};
use url::form_urlencoded::byte_serialize;

use super::{AgentClient, ApiError, ApiReply};
use crate::policy::consul_name::{ConsulName, LookupKind};

// The filter matches no node, so these give a table's index with an empty body, however large the catalog.
const SERVICES: &str = "/v1/catalog/services?node-meta=dnsgate:none";
const CHECKS: &str = "/v1/health/state/warning?node-meta=dnsgate:none";

/// How far an agent has got through the log: the entries that last changed the tables that DNS answers come from.
/// ACLs do not affect them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Indexes {
    /// The index of services and nodes together.
    pub catalog: u64,
    pub checks: u64,
}

impl Indexes {
    fn of(
        catalog: &ApiReply<IgnoredAny>,
        checks: &ApiReply<IgnoredAny>,
    ) -> Result<ApiReply<Self>, ApiError> {
        let indexes = Self {
            catalog: catalog.required_index()?,
            checks: checks.required_index()?,
        };
        Ok(checks.with_body(indexes))
    }

    /// How many log entries lie between these indexes and later ones.
    pub fn distance_to(self, target: Self) -> u64 {
        let catalog = target.catalog.saturating_sub(self.catalog);
        let checks = target.checks.saturating_sub(self.checks);
        catalog.max(checks)
    }

    pub fn has_fallen_from(self, earlier: Self) -> bool {
        self.catalog < earlier.catalog || self.checks < earlier.checks
    }

    pub fn latest(self) -> u64 {
        self.catalog.max(self.checks)
    }
}

/// The part of `/v1/agent/self` that says whether the agent can be watched.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct AgentRole {
    config: AgentConfig,
    #[serde(default)]
    debug_config: DebugConfig,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct AgentConfig {
    datacenter: String,
    server: bool,
}

/// Consul does not promise to keep these names.
#[derive(Default, Deserialize)]
struct DebugConfig {
    #[serde(rename = "DNSUseCache")]
    dns_use_cache: Option<bool>,
}

impl AgentRole {
    pub fn datacenter(&self) -> &str {
        &self.config.datacenter
    }

    pub fn is_server(&self) -> bool {
        self.config.server
    }

    pub fn dns_uses_cache(&self) -> bool {
        self.debug_config.dns_use_cache == Some(true)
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
        let ip: IpAddr = self.address.trim_matches(['[', ']']).parse().ok()?;
        Some(ip.to_canonical())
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

    /// Whether `consul maint -enable` was run on the instance's node.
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
        let tags = self.tags?;
        if tags.role.as_deref() != Some("consul") {
            return None;
        }
        Some(GossipServer {
            rpc: SocketAddr::new(self.addr, tags.port?.parse().ok()?),
            alive: self.status == Self::ALIVE,
            expects: tags.expect.and_then(|count| count.parse().ok()),
        })
    }
}

impl AgentClient {
    /// A read of the agent's own copy of the catalog, for the sake of its headers.
    pub async fn freshness(&self, timeout: Duration) -> Result<ApiReply<IgnoredAny>, ApiError> {
        self.get(&format!("{SERVICES}&stale"), timeout).await
    }

    /// The indexes of the agent's own copy of the catalog, read side by side, with the headers on its freshness. The
    /// cost does not grow with the catalog.
    pub async fn indexes(&self, timeout: Duration) -> Result<ApiReply<Indexes>, ApiError> {
        let read = async |path| self.get(&format!("{path}&stale"), timeout).await;
        let (catalog, checks) = tokio::try_join!(read(SERVICES), read(CHECKS))?;
        Indexes::of(&catalog, &checks)
    }

    /// The same indexes, read over one connection.
    pub async fn own_indexes(&self, timeout: Duration) -> Result<ApiReply<Indexes>, ApiError> {
        self.indexes_in_turn("stale", timeout).await
    }

    /// A consistent read, because a new leader serves ordinary ones while it is still replaying.
    pub async fn leader_indexes(&self, timeout: Duration) -> Result<Indexes, ApiError> {
        Ok(self.indexes_in_turn("consistent", timeout).await?.body)
    }

    async fn indexes_in_turn(
        &self,
        mode: &str,
        timeout: Duration,
    ) -> Result<ApiReply<Indexes>, ApiError> {
        let read = async |path| self.get(&format!("{path}&{mode}"), timeout).await;
        Indexes::of(&read(SERVICES).await?, &read(CHECKS).await?)
    }

    /// Keeps a request open for a while. The request fails the moment that the agent's process ends.
    pub async fn hold(&self) -> Result<(), ApiError> {
        let never = i64::MAX.unsigned_abs();
        self.get_blocking::<IgnoredAny>(&format!("{SERVICES}&stale"), never)
            .await?;
        Ok(())
    }

    /// This read needs `agent:read`.
    pub async fn role(&self, timeout: Duration) -> Result<AgentRole, ApiError> {
        Ok(self.get("/v1/agent/self", timeout).await?.body)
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

    /// Why the agent cannot read from another datacenter, if it cannot. An error means that this is not known.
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

    /// The datacenters that the agent knows, nearest first, so its own comes first.
    pub async fn datacenters(&self, timeout: Duration) -> Result<Vec<String>, ApiError> {
        Ok(self.get("/v1/catalog/datacenters", timeout).await?.body)
    }

    /// Whether the agent can name a leader.
    pub async fn has_leader(&self, timeout: Duration) -> Result<bool, ApiError> {
        let leader: String = self.get("/v1/status/leader", timeout).await?.body;
        Ok(!leader.is_empty())
    }

    /// Raft's members, with or without a vote. There are none until a cluster has formed. The read needs no token, and
    /// no write to the catalog changes the list.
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

    /// Raft's members that have a vote. This read needs `operator:read`.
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
