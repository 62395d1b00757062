use std::{net::Ipv4Addr, path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};
use url::Url;

use super::BackendSpec;
use crate::policy::{DomainName, Oversize, Strategy, ZoneKind};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ZoneConfig {
    pub name: DomainName,
    pub backends: Vec<BackendSpec>,
    pub kind: ZoneKind,
    /// Each must resolve to an address. Empty means the kind's default probe.
    pub probe: Vec<DomainName>,
    #[serde(with = "humantime_serde")]
    pub deadline: Duration,
    #[serde(with = "humantime_serde")]
    pub min_ttl: Duration,
    pub strategy: Strategy,
    /// How many backends the `race` strategy asks at once.
    pub fanout: usize,
    pub confirm_nxdomain: bool,
    pub oversize: Oversize,
    /// Adds the client's subnet to prepared queries.
    pub client_subnet: bool,
    /// Makes the gateway unready while this zone has no usable backend, whatever the others have.
    pub required: bool,
    pub consul: Option<ConsulConfig>,
}

impl Default for ZoneConfig {
    fn default() -> Self {
        Self {
            name: "consul".parse().expect("a valid name"),
            backends: vec![BackendSpec::Address { ip: Ipv4Addr::LOCALHOST.into(), port: None }],
            kind: ZoneKind::default(),
            probe: Vec::new(),
            deadline: Duration::from_secs(2),
            min_ttl: Duration::ZERO,
            strategy: Strategy::default(),
            fanout: 2,
            confirm_nxdomain: true,
            oversize: Oversize::default(),
            client_subnet: false,
            required: false,
            consul: None,
        }
    }
}

/// Consul's HTTP API. A key that is absent falls back on its usual `CONSUL_*` variable.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ConsulConfig {
    /// Without it: `CONSUL_HTTP_ADDR`, else `http://127.0.0.1:8500`.
    pub http: Option<Url>,
    pub discover: bool,
    /// An agent that last heard from its leader longer ago than this is stale.
    #[serde(with = "humantime_serde")]
    pub max_lag: Duration,
    /// The datacenter that the backends must be in. Without it, it is inferred.
    pub datacenter: Option<String>,
    pub token_file: Option<PathBuf>,
    pub ca_file: Option<PathBuf>,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    pub tls_server_name: Option<String>,
}

impl Default for ConsulConfig {
    fn default() -> Self {
        Self {
            http: None,
            discover: true,
            max_lag: Duration::from_secs(2),
            datacenter: None,
            token_file: None,
            ca_file: None,
            cert_file: None,
            key_file: None,
            tls_server_name: None,
        }
    }
}
