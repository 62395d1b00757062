//! Finds the agents to ask about what only Consul's HTTP API shows.

use std::{collections::BTreeSet, time::Duration};

use futures_util::future::join_all;

use super::{
    Scene, Step,
    catalog::{self, REQUEST_TIMEOUT},
    recursors::{self, Agent},
};
use crate::{
    config::{ConsulConfig, ZoneConfig},
    consul::{ApiError, Client},
    control::health::agent_of,
    observe::status::{BackendStatus, ZoneStatus},
    policy::ZoneKind,
};

/// For the whole catalog, which takes one request a service.
const CATALOG_TIMEOUT: Duration = Duration::from_secs(15);

/// The `recursors` and `catalog` steps.
pub async fn examine(scene: &Scene, zones: &[ZoneStatus]) -> (Step, Step) {
    let (mut recursors, mut catalog) = (Step::new("recursors"), Step::new("catalog"));
    let mut examined = BTreeSet::new();
    for config in scene
        .config
        .zones
        .iter()
        .filter(|zone| zone.kind == ZoneKind::Consul)
    {
        let zone = zones.iter().find(|zone| zone.name == config.name);
        let clients = clients(scene, config, zone.map_or(&[], |zone| &zone.backends));
        if clients.is_empty() {
            let remedy = match config.api() {
                Some(_) => "see the configuration step",
                None => "give that zone a [zones.consul] table with `http`",
            };
            for step in [&mut recursors, &mut catalog] {
                step.warn(
                    format!(
                        "not checked for zone {}, which has no usable HTTP API",
                        config.name
                    ),
                    remedy,
                );
            }
        }
        let agents = join_all(
            clients
                .iter()
                .map(|client| client.get::<Agent>("/v1/agent/self", REQUEST_TIMEOUT)),
        )
        .await;
        for (client, agent) in clients.iter().zip(&agents) {
            match agent {
                Ok(agent) => recursors::judge(&mut recursors, scene, config, client, &agent.body),
                Err(error @ ApiError::Denied(_)) => {
                    recursors.warn(
                        unchecked(client, error),
                        "give the token agent:read, or read `recursors` there",
                    );
                }
                Err(error) => recursors.warn(unchecked(client, error), error.remedy()),
            }
        }
        // Any agent has the whole catalog, and one that denies agent:read is at least there.
        let first_alive = agents
            .iter()
            .position(|agent| matches!(agent, Ok(_) | Err(ApiError::Denied(_))));
        if let Some(client) = clients
            .get(first_alive.unwrap_or(0))
            .filter(|client| examined.insert(client.to_string()))
            && let Err(error) = catalog::judge(&mut catalog, client, CATALOG_TIMEOUT).await
        {
            catalog.warn(unchecked(client, &error), error.remedy());
        }
    }
    (
        recursors.or_ok("no zone is Consul's"),
        catalog.or_ok("no zone is Consul's"),
    )
}

fn unchecked(client: &Client, error: &ApiError) -> String {
    format!("not checked: the HTTP API at {client} {error}")
}

/// The configured API, then each backend's. With none configured, only an agent on this host is tried.
fn clients(scene: &Scene, zone: &ZoneConfig, backends: &[BackendStatus]) -> Vec<Client> {
    let Ok(api) = Client::new(zone.api().unwrap_or(&ConsulConfig::default())) else {
        return Vec::new();
    };
    let mut clients = Vec::from_iter(zone.api().map(|_| api.clone()));
    for BackendStatus { report, .. } in backends {
        if zone.api().is_some() || scene.local.contains(report.address.ip()) {
            clients.extend(agent_of(&api, report).filter(|agent| !clients.contains(agent)));
        }
    }
    clients
}
