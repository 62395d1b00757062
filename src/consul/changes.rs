//! The reads by which a watch learns that the catalog has changed. Only their indexes are used.

use std::{
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
    time::Duration,
};

use url::form_urlencoded::byte_serialize;

use super::{AgentClient, ApiError};

/// Vault, Nomad and the CLI share the connections that Consul allows 127.0.0.1, so watches come from here.
const OWN_LOOPBACK_ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 53, 53, 53);
/// A connection that carries hundreds of waiting queries and falls silent must be found out within two seconds.
const PING_INTERVAL: Duration = Duration::from_secs(1);
/// A connection that no query has taken up by then is not needed, and still counts against Consul's limit.
const IDLE_CONNECTION_TIMEOUT: Duration = Duration::from_secs(1);
/// Added to a blocking query's wait, which Consul lengthens by up to a sixteenth.
const REPLY_TIMEOUT: Duration = Duration::from_secs(3);

/// The tables that DNS answers come from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CatalogTable {
    Services,
    Nodes,
    Checks,
}

impl CatalogTable {
    pub const ALL: [Self; 3] = [Self::Services, Self::Nodes, Self::Checks];
}

/// What a read covers.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum WatchScope {
    Service(Arc<str>),
    Table(CatalogTable),
}

impl WatchScope {
    /// Each `filter` matches nothing, which empties the body and keeps the wake-ups. The list of services has none,
    /// since from 1.14 any filter there makes Consul copy every instance. `near` keeps a newer agent from streaming,
    /// which another server may do and ACLs would filter.
    fn path(&self) -> String {
        match self {
            Self::Service(name) => {
                let name: String = byte_serialize(name.as_bytes()).collect();
                let name = name.replace('+', "%20");
                format!("/v1/health/service/{name}?stale&near=_agent&filter=Node.Node%3D%3D%22%22")
            }
            Self::Table(CatalogTable::Services) => "/v1/catalog/services?stale".into(),
            Self::Table(CatalogTable::Nodes) => {
                "/v1/catalog/nodes?stale&filter=Node%3D%3D%22%22".into()
            }
            Self::Table(CatalogTable::Checks) => {
                "/v1/health/state/any?stale&filter=Node%3D%3D%22%22".into()
            }
        }
    }
}

/// Makes a read wait until its index passes `index`, or `wait` ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Blocking {
    pub index: u64,
    pub wait: Duration,
}

#[derive(Debug, Clone, Copy)]
pub struct ScopeIndex {
    pub index: u64,
    /// The reply came over HTTP/2, where a waiting query takes no connection of its own.
    pub is_multiplexed: bool,
}

/// A pool of connections to one agent that only watches use, so that they never hold up a health check. Over HTTP/2
/// the pool has one connection.
#[derive(Clone)]
pub struct WatchLine {
    client: AgentClient,
    http: reqwest::Client,
}

impl WatchLine {
    pub async fn read(
        &self,
        scope: &WatchScope,
        blocking: Option<Blocking>,
    ) -> Result<ScopeIndex, ApiError> {
        let (mut path, mut timeout) = (scope.path(), REPLY_TIMEOUT);
        if let Some(Blocking { index, wait }) = blocking {
            path += &format!("&index={}&wait={}s", index.max(1), wait.as_secs());
            timeout += wait;
        }
        let reply = self.client.get_over(&self.http, path, timeout).await?;
        Ok(ScopeIndex {
            index: reply.required_index()?,
            is_multiplexed: reply.is_multiplexed,
        })
    }
}

impl AgentClient {
    pub fn watch_line(&self) -> Result<WatchLine, ApiError> {
        let mut builder = self
            .http_builder()
            .pool_idle_timeout(IDLE_CONNECTION_TIMEOUT)
            .http2_keep_alive_interval(PING_INTERVAL)
            .http2_keep_alive_timeout(PING_INTERVAL);
        if self.can_watch_from_own_address() {
            builder = builder.local_address(IpAddr::from(OWN_LOOPBACK_ADDRESS));
        }
        Ok(WatchLine {
            client: self.clone(),
            http: builder.build()?,
        })
    }

    /// Whether watches count against the same limit of connections as the other programs of this host that use their
    /// local agent.
    pub fn watches_share_local_limit(&self) -> bool {
        self.is_local() && !self.can_watch_from_own_address()
    }

    fn can_watch_from_own_address(&self) -> bool {
        matches!(self.tcp_address(), Some(IpAddr::V4(address)) if address.is_loopback())
    }
}
