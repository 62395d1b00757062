use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use anyhow::Context;

use super::Probe;
use crate::{
    config::{BackendSpec, Config, HealthConfig, ZoneConfig},
    consul::{Client, SavedList},
    policy::{DomainName, ZoneKind},
};

/// What to watch, with every file that it needs already read.
pub struct Plan {
    pub(super) zones: Vec<Arc<ZonePlan>>,
}

pub(super) struct ZonePlan {
    pub name: DomainName,
    pub kind: ZoneKind,
    pub backends: Vec<BackendSpec>,
    pub health: HealthConfig,
    pub probes: Vec<Probe>,
    /// Where a query would come back to this gateway.
    pub listeners: Vec<SocketAddr>,
    pub api: Option<ApiPlan>,
}

pub(super) struct ApiPlan {
    pub client: Client,
    pub max_lag: Duration,
    pub datacenter: Option<String>,
    pub discovery: Option<DiscoveryPlan>,
}

pub(super) struct DiscoveryPlan {
    pub file: SavedList,
    /// What the file held, or why it was ignored.
    pub saved: Result<Vec<IpAddr>, String>,
}

/// Reads tokens, certificates and saved lists, and sends nothing.
pub fn prepare(config: &Config) -> anyhow::Result<Plan> {
    let plan = |zone| ZonePlan::new(config, zone).map(Arc::new);
    Ok(Plan { zones: config.zones.iter().map(plan).collect::<anyhow::Result<_>>()? })
}

impl ZonePlan {
    fn new(config: &Config, zone: &ZoneConfig) -> anyhow::Result<Self> {
        let api = zone.consul.as_ref().map(|consul| {
            let discovery = consul.discover.then(|| {
                let file = SavedList::new(&config.server.state_dir, &zone.name);
                DiscoveryPlan { saved: file.read().map_err(|error| format!("{error:#}")), file }
            });
            let client = Client::new(consul).with_context(|| format!("zone {}", zone.name))?;
            let datacenter = consul.datacenter.as_deref().map(str::to_ascii_lowercase);
            anyhow::Ok(ApiPlan { client, max_lag: consul.max_lag, datacenter, discovery })
        });
        let mut listeners = config.server.listen.clone();
        if config.nftables.enabled && config.nftables.redirect {
            listeners.extend(config.server.listen.iter().map(|listener| SocketAddr::new(listener.ip(), 53)));
        }
        Ok(Self {
            name: zone.name.clone(),
            kind: zone.kind,
            backends: zone.backends.clone(),
            health: config.health.clone(),
            probes: Probe::for_zone(zone),
            listeners,
            api: api.transpose()?,
        })
    }

    pub fn discovery(&self) -> Option<&DiscoveryPlan> {
        self.api.as_ref()?.discovery.as_ref()
    }

    /// The datacenter that the operator asked for.
    pub fn datacenter(&self) -> Option<&str> {
        self.api.as_ref()?.datacenter.as_deref()
    }

    pub fn port(&self, backend: Option<&BackendSpec>) -> u16 {
        let given = backend.and_then(|(BackendSpec::Address { port, .. } | BackendSpec::Host { port, .. })| *port);
        given.unwrap_or(self.kind.default_port())
    }

    pub fn host_names(&self) -> impl Iterator<Item = &DomainName> {
        self.backends.iter().filter_map(|backend| match backend {
            BackendSpec::Host { name, .. } => Some(name),
            BackendSpec::Address { .. } => None,
        })
    }
}
