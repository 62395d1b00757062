//! The endpoints that a watch reads, to learn when the catalog changes.

use std::{collections::HashMap, net::IpAddr, time::Duration};

use serde::{Deserialize, de::IgnoredAny};

use super::{
    ApiError, Client, Reply,
    api::{CHECKS, SERVICES},
};

/// About what a check takes in Consul's JSON, without its output.
const CHECK_BYTES: usize = 400;

/// A major and a minor version of Consul.
pub type Version = (u32, u32);

/// The tables that DNS answers come from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Table {
    Services,
    Nodes,
    Checks,
}

impl Table {
    pub const ALL: [Self; 3] = [Self::Services, Self::Nodes, Self::Checks];

    /// Each `filter` matches nothing, which empties the body. `node-meta` would do so too, but it loses wake-ups.
    fn blocking_path(self) -> &'static str {
        match self {
            Self::Services => "/v1/catalog/services?stale&filter=ServiceName%3D%3D%22%22",
            Self::Nodes => "/v1/catalog/nodes?stale&filter=Node%3D%3D%22%22",
            Self::Checks => "/v1/health/state/any?stale&filter=Node%3D%3D%22%22",
        }
    }
}

/// The log entries that last changed the tables. ACLs do not affect them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Indexes {
    /// Of services and nodes together.
    pub catalog: u64,
    pub checks: u64,
}

impl Indexes {
    pub fn latest(self) -> u64 {
        self.catalog.max(self.checks)
    }
}

/// Every check that is critical or warning. The others take nothing out of an answer.
#[derive(Debug, Clone)]
pub struct FailingChecks {
    /// In a fixed order.
    pub checks: Vec<FailingCheck>,
    pub index: u64,
    /// Whether Consul said that ACLs hid some.
    pub partial: bool,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct FailingCheck {
    node: String,
    #[serde(rename = "CheckID")]
    id: String,
    #[serde(rename = "ServiceID")]
    service_id: String,
    status: String,
    output: String,
}

impl FailingCheck {
    /// All of it that can show in a DNS answer.
    fn effect(&self) -> [&str; 4] {
        [&self.node, &self.id, &self.service_id, &self.status]
    }
}

impl FailingChecks {
    /// Whether both lists are whole, and differ at most in the checks' output.
    pub fn is_same_as(&self, other: &Self) -> bool {
        let [ours, theirs] = [self, other].map(|list| list.checks.iter().map(FailingCheck::effect));
        !self.partial && !other.partial && ours.eq(theirs)
    }

    /// What it took Consul to send.
    pub fn approximate_bytes(&self) -> usize {
        self.checks
            .iter()
            .map(|check| CHECK_BYTES + check.output.len())
            .sum()
    }
}

/// What an agent says of itself.
#[derive(Debug, Clone)]
pub struct Description {
    pub datacenter: String,
    pub advertised: IpAddr,
    pub is_server: bool,
    pub dns_uses_cache: bool,
    /// False also if the agent does not say.
    pub acls_disabled: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct AgentSelf {
    config: AgentConfig,
    member: AgentMember,
    #[serde(default)]
    debug_config: DebugConfig,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct AgentConfig {
    datacenter: String,
    server: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct AgentMember {
    addr: IpAddr,
}

/// Consul does not promise to keep these names.
#[derive(Default, Deserialize)]
struct DebugConfig {
    #[serde(rename = "ACLsEnabled")]
    acls_enabled: Option<bool>,
    #[serde(rename = "DNSUseCache")]
    dns_use_cache: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ServerInstance {
    service_meta: Option<HashMap<String, String>>,
}

impl ServerInstance {
    fn version(&self) -> Option<Version> {
        let mut numbers = self
            .service_meta
            .as_ref()?
            .get("version")?
            .split('.')
            .map(|number| number.parse().ok());
        numbers.next()?.zip(numbers.next()?)
    }
}

impl Client {
    /// The indexes of the agent's own copy of the catalog. The cost does not grow with the catalog.
    pub async fn indexes(&self, timeout: Duration) -> Result<Reply<Indexes>, ApiError> {
        let read = async |path| {
            self.get::<IgnoredAny>(&format!("{path}&stale"), timeout)
                .await
        };
        let (catalog, checks) = tokio::try_join!(read(SERVICES), read(CHECKS))?;
        let indexes = Indexes {
            catalog: catalog.required_index()?,
            checks: checks.required_index()?,
        };
        Ok(checks.with_body(indexes))
    }

    pub async fn failing_checks(&self, timeout: Duration) -> Result<FailingChecks, ApiError> {
        let read = async |state| {
            self.get::<Option<Vec<FailingCheck>>>(
                &format!("/v1/health/state/{state}?stale"),
                timeout,
            )
            .await
        };
        let (critical, warning) = tokio::try_join!(read("critical"), read("warning"))?;
        let index = critical.required_index()?.max(warning.required_index()?);
        let partial = critical.filtered_by_acls || warning.filtered_by_acls;
        let mut checks: Vec<_> = [critical.body, warning.body]
            .into_iter()
            .flatten()
            .flatten()
            .collect();
        checks.sort_unstable_by(|a, b| a.effect().cmp(&b.effect()));
        Ok(FailingChecks {
            checks,
            index,
            partial,
        })
    }

    /// Returns when the table's index passes `index`, or the wait ends.
    pub async fn table_passes(&self, table: Table, index: u64) -> Result<(), ApiError> {
        self.get_blocking::<IgnoredAny>(table.blocking_path(), index)
            .await
            .map(drop)
    }

    /// It takes `agent:read`.
    pub async fn description(&self, timeout: Duration) -> Result<Description, ApiError> {
        let AgentSelf {
            config,
            member,
            debug_config,
        } = self.get("/v1/agent/self", timeout).await?.body;
        Ok(Description {
            datacenter: config.datacenter,
            advertised: member.addr,
            is_server: config.server,
            dns_uses_cache: debug_config.dns_use_cache == Some(true),
            acls_disabled: debug_config.acls_enabled == Some(false),
        })
    }

    /// One for each server that the token may see.
    pub async fn server_versions(
        &self,
        timeout: Duration,
    ) -> Result<Vec<Option<Version>>, ApiError> {
        let servers = self
            .get::<Vec<ServerInstance>>("/v1/catalog/service/consul?stale", timeout)
            .await?
            .body;
        Ok(servers.iter().map(ServerInstance::version).collect())
    }
}
