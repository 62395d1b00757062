//! What the health checks and discovery need of a configuration.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use ipnet::IpNet;
use tokio::time::Instant;

use super::{
    probe::{Probe, Prober},
    schedule::Schedule,
};
use crate::{
    backend::{DatacenterRule, Thresholds},
    config::{BackendSpec, Config, ConsulConfig, HealthConfig, ZoneConfig},
    consul::AgentClient,
    control::{
        discovery::{SavedList, SavedServers},
        saved_answers::ZoneSource,
    },
    host::DNS_PORT,
    policy::{
        DomainName, ZoneKind,
        consul_name::{self, ConsulName},
    },
};

/// What to probe, with every file that it needs already read.
pub struct Plan {
    pub(in crate::control) zones: Vec<Arc<ZonePlan>>,
    /// Why a zone cannot use its token or certificates, and so has only its DNS probes.
    pub fault: Option<anyhow::Error>,
}

pub struct ZonePlan {
    pub name: DomainName,
    pub kind: ZoneKind,
    /// Tells a zone that still leads to the same cluster from one that does not.
    pub source: ZoneSource,
    pub backends: Vec<BackendSpec>,
    pub exclude: Vec<IpNet>,
    pub health: HealthConfig,
    pub probes: Vec<Probe>,
    /// For a Consul zone: a probe that every working agent passes.
    pub local_servers: Option<Probe>,
    pub prober: Arc<Prober>,
    pub schedule: Arc<Schedule>,
    /// Where a query would come back to this gateway.
    pub listeners: Vec<SocketAddr>,
    pub api: Option<ApiPlan>,
}

pub struct ApiPlan {
    pub client: AgentClient,
    pub max_lag: Duration,
    pub datacenter: Option<String>,
    pub prefer_node_meta: BTreeMap<String, String>,
    pub discovery: Option<DiscoveryPlan>,
}

pub struct DiscoveryPlan {
    pub file: SavedList,
    /// What the file held, or why it was ignored.
    pub saved: Result<Option<SavedServers>, String>,
}

/// As [`Plan::new`], but a token or certificate that cannot be used is an error.
pub fn prepare(config: &Config) -> anyhow::Result<Plan> {
    let mut plan = Plan::new(config)?;
    match plan.fault.take() {
        Some(fault) => Err(fault),
        None => Ok(plan),
    }
}

impl Plan {
    /// Reads tokens, certificates and saved lists, and sends nothing.
    pub fn new(config: &Config) -> anyhow::Result<Self> {
        let prober = Arc::default();
        let schedule = Arc::new(Schedule::new(config.health.clone(), Instant::now()));
        let (mut zones, mut fault) = (Vec::new(), None);
        for zone in &config.zones {
            let mut api = None;
            if let Some(consul) = zone.api() {
                let client = match AgentClient::new(consul) {
                    Ok(client) => client,
                    Err(error) => {
                        let client = AgentClient::unusable(consul, &error)?;
                        fault.get_or_insert(error.context(format!("zone {}", zone.name)));
                        client
                    }
                };
                api = Some(ApiPlan::new(config, &zone.name, consul, client));
            }
            let plan = ZonePlan::new(config, zone, api, &prober, &schedule);
            zones.push(Arc::new(plan));
        }
        Ok(Self { zones, fault })
    }
}

impl ApiPlan {
    fn new(config: &Config, zone: &DomainName, consul: &ConsulConfig, client: AgentClient) -> Self {
        let mut discovery = None;
        if consul.discover {
            let file = SavedList::new(&config.server.state_dir, zone);
            let saved = file.read().map_err(|error| format!("{error:#}"));
            discovery = Some(DiscoveryPlan { file, saved });
        }
        Self {
            client,
            max_lag: consul.max_lag,
            datacenter: consul.datacenter.as_deref().map(str::to_ascii_lowercase),
            prefer_node_meta: consul.prefer_node_meta.clone(),
            discovery,
        }
    }
}

impl ZonePlan {
    fn new(
        config: &Config,
        zone: &ZoneConfig,
        api: Option<ApiPlan>,
        prober: &Arc<Prober>,
        schedule: &Arc<Schedule>,
    ) -> Self {
        let local_servers = match zone.kind {
            ZoneKind::Consul => Some(Probe::of_local_servers(zone, &config.zones)),
            ZoneKind::Dns => None,
        };
        let mut listeners = config.server.listen.clone();
        if config.nftables.enabled && config.nftables.redirect {
            for listener in &config.server.listen {
                listeners.push(SocketAddr::new(listener.ip(), DNS_PORT));
            }
        }
        Self {
            name: zone.name.clone(),
            kind: zone.kind,
            source: ZoneSource::of(zone),
            backends: zone.backends.clone(),
            exclude: zone.exclude.clone(),
            health: config.health.clone(),
            probes: Probe::for_zone(zone, &config.zones),
            local_servers,
            prober: prober.clone(),
            schedule: schedule.clone(),
            listeners,
            api,
        }
    }

    pub fn has_implied_api(&self) -> bool {
        self.api.as_ref().is_some_and(|api| api.client.is_implied())
    }

    pub fn discovery(&self) -> Option<&DiscoveryPlan> {
        self.api.as_ref()?.discovery.as_ref()
    }

    pub fn thresholds(&self) -> Thresholds {
        Thresholds {
            rise: self.health.rise,
            fall: self.health.fall,
            max_lag: self.api.as_ref().map_or(Duration::ZERO, |api| api.max_lag),
        }
    }

    /// The saved list, unless it is another cluster's.
    pub fn saved_servers(&self) -> Option<&SavedServers> {
        match &self.discovery()?.saved {
            Ok(Some(saved)) if saved.is_for(&self.source) => Some(saved),
            _ => None,
        }
    }

    pub fn datacenter_rule(&self) -> DatacenterRule {
        let Some(api) = &self.api else {
            return DatacenterRule::Any;
        };
        if let Some(wanted) = &api.datacenter {
            return DatacenterRule::Exactly(wanted.clone());
        }
        if self.datacenter_in(&self.name).is_some() {
            return DatacenterRule::Any;
        }
        let first_label = self.name.as_str().split('.').next().unwrap_or_default();
        DatacenterRule::Majority {
            first_label: first_label.into(),
        }
    }

    /// Reads a probe name, or the zone's own, where Consul's domain can be told.
    pub fn parse<'a>(&self, name: &'a DomainName) -> Option<ConsulName<'a>> {
        // A name under `consul` shows its domain by itself. Any other needs the zone's.
        let is_under_consul = name.as_str().ends_with(".consul");
        let domain = consul_name::domain(if is_under_consul {
            name.wire()
        } else {
            self.name.wire()
        })?;
        ConsulName::parse(name.wire(), domain)
    }

    /// The datacenter in a name such as `web.service.dc1.consul`.
    pub fn datacenter_in(&self, name: &DomainName) -> Option<String> {
        Some(String::from_utf8_lossy(self.parse(name)?.datacenter()?).into_owned())
    }

    pub fn excludes(&self, ip: IpAddr) -> bool {
        self.exclude
            .iter()
            .any(|network| network.contains(&ip.to_canonical()))
    }

    pub fn port(&self, backend: Option<&BackendSpec>) -> u16 {
        let given = backend.and_then(BackendSpec::port);
        given.unwrap_or(self.kind.default_port())
    }

    pub fn host_names(&self) -> impl Iterator<Item = &DomainName> {
        self.backends.iter().filter_map(|backend| match backend {
            BackendSpec::Host { name, .. } => Some(name),
            BackendSpec::Address { .. } => None,
        })
    }
}
