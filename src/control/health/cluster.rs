//! What the catalog says about a zone's backends and its other datacenters, read through one agent.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use tokio::time::{Instant, sleep_until};

use super::{
    DatacenterReport,
    catalog::READ_TIMEOUT,
    membership::{Member, Membership, Topic, is_same_host},
    plan::{ApiPlan, ZonePlan},
    zone::Zone,
};
use crate::{
    consul::{CatalogNode, Client, printable},
    host::LocalAddresses,
    policy::consul_name,
};

/// Node metadata changes only with an agent's configuration, and the read walks every node.
const NODE_META_INTERVALS: u32 = 10;
/// Each read crosses the WAN, and the alert waits for minutes anyway.
const DATACENTER_INTERVALS: u32 = 3;
/// A read of a dead datacenter can hang, and must leave the agent's other connections to the rounds.
const PARALLEL_DATACENTERS: usize = 2;
/// Bounds the series in the metrics, and the time that one pass takes.
const MAX_DATACENTERS: usize = 64;

impl Zone {
    /// Waits for some probe intervals. Zones wake at the same moment, and so share their reads.
    async fn pause(&self, intervals: u32) {
        let schedule = &self.plan.schedule;
        sleep_until(schedule.tick(
            Duration::ZERO,
            schedule.interval() * intervals,
            Instant::now(),
        ))
        .await;
    }

    /// An agent that can be asked, once there is a usable backend.
    async fn agent(&self, api: &ApiPlan) -> Client {
        let mut changes = self.changes();
        loop {
            match self.read(|membership| best_agent(membership, api)) {
                Some(agent) => return agent,
                // The zone holds the sender, so this cannot fail.
                None => drop(changes.changed().await),
            }
        }
    }
}

/// The best backend whose API answers, or else the configured URL. `None` while no backend is usable.
pub fn best_agent(membership: &Membership, api: &ApiPlan) -> Option<Client> {
    let usable = membership
        .members()
        .iter()
        .filter(|member| member.report.health.is_usable());
    let lacks_api = |member: &Member| member.history.catalog.last_finding().is_none();
    let best = usable.min_by_key(|member| (lacks_api(member), member.report.health))?;
    let own = api
        .client
        .at(best.report.address.ip())
        .ok()
        .filter(|_| !lacks_api(best));
    Some(own.unwrap_or_else(|| api.client.clone()))
}

/// Follows which of the discovered servers are in maintenance mode. An error changes nothing.
pub async fn follow_maintenance(zone: Arc<Zone>) {
    let Some(api) = zone.plan.api.as_ref().filter(|api| api.discovery.is_some()) else {
        return;
    };
    loop {
        if let Ok(servers) = zone.agent(api).await.server_health(READ_TIMEOUT).await {
            let in_maintenance = servers.iter().filter(|server| server.is_in_maintenance());
            let addresses: Vec<_> = in_maintenance
                .filter_map(|server| server.node.ip())
                .collect();
            if zone.read(|membership| membership.in_maintenance() != addresses) {
                zone.update(|membership| membership.set_in_maintenance(addresses));
            }
        }
        zone.pause(1).await;
    }
}

/// Follows which backends match `prefer_node_meta`. An error leaves the preference as it was.
pub async fn follow_node_meta(zone: Arc<Zone>) {
    let Some(api) = zone
        .plan
        .api
        .as_ref()
        .filter(|api| !api.prefer_node_meta.is_empty())
    else {
        return;
    };
    let addresses = |membership: &Membership| -> Vec<_> {
        membership
            .members()
            .iter()
            .map(|member| member.report.address.ip())
            .collect()
    };
    loop {
        let agent = zone.agent(api).await;
        let backends = zone.read(addresses);
        let has_loopback = backends.iter().any(IpAddr::is_loopback);
        let local = if has_loopback {
            LocalAddresses::read().unwrap_or_default()
        } else {
            LocalAddresses::default()
        };
        let wanted: Vec<_> = backends.iter().copied().chain(local.hosts()).collect();
        let nodes = agent.nodes_at(&wanted, READ_TIMEOUT).await;
        zone.update(|membership| {
            let trouble = match &nodes {
                Ok(nodes) => {
                    membership.set_preferred(matching(
                        &backends,
                        nodes,
                        &api.prefer_node_meta,
                        &local,
                    ));
                    missing_key(nodes, &api.prefer_node_meta)
                }
                Err(error) => Some(format!(
                    "the HTTP API at {agent} {error}; {}",
                    error.remedy()
                )),
            };
            membership.note(
                Topic::NodeMeta,
                trouble.map(|why| format!("prefer_node_meta cannot be applied: {why}")),
            );
        });
        for _ in 0..if nodes.is_ok() {
            NODE_META_INTERVALS
        } else {
            1
        } {
            zone.pause(1).await;
            if zone.read(addresses) != backends {
                break;
            }
        }
    }
}

fn matching(
    backends: &[IpAddr],
    nodes: &[CatalogNode],
    wanted: &BTreeMap<String, String>,
    local: &LocalAddresses,
) -> Vec<IpAddr> {
    let matches = |node: &&CatalogNode| {
        wanted
            .iter()
            .all(|(key, value)| node.meta(key) == Some(value))
    };
    let listed: Vec<_> = nodes
        .iter()
        .filter(matches)
        .filter_map(CatalogNode::ip)
        .collect();
    let is_listed = |backend: &IpAddr| {
        listed
            .iter()
            .any(|&node| is_same_host(*backend, node, local))
    };
    backends.iter().copied().filter(is_listed).collect()
}

/// A value that no backend has is normal, as in a zone without a server. A key that none has is a mistake.
fn missing_key(nodes: &[CatalogNode], wanted: &BTreeMap<String, String>) -> Option<String> {
    if nodes.is_empty() {
        return Some(
            "the catalog shows no node at a backend's address; the gateway's token needs node:read"
                .into(),
        );
    }
    let key = wanted
        .keys()
        .find(|key| nodes.iter().all(|node| node.meta(key).is_none()))?;
    Some(format!(
        "no backend's node has the key {key:?}; correct it, or add it to the agents' node_meta"
    ))
}

/// Follows whether the other datacenters of the federation can be reached.
pub async fn follow_datacenters(zone: Arc<Zone>) {
    let Some(api) = &zone.plan.api else { return };
    loop {
        let agent = zone.agent(api).await;
        let known = zone.read(|membership| membership.datacenters().to_vec());
        if let Some(found) = read_datacenters(&zone.plan, &agent, &known)
            .await
            .filter(|found| *found != known)
        {
            zone.update(|membership| membership.set_datacenters(found));
        }
        zone.pause(DATACENTER_INTERVALS).await;
    }
}

/// The other datacenters that the zone's names can ask for. Where a read leaves the state open, `known` stands.
pub async fn read_datacenters(
    plan: &ZonePlan,
    agent: &Client,
    known: &[DatacenterReport],
) -> Option<Vec<DatacenterReport>> {
    let is_reverse = consul_name::domain(plan.name.wire()).is_none() && plan.name.as_str() != ".";
    if is_reverse {
        return Some(Vec::new());
    }
    let only = plan.datacenter_in(&plan.name);
    let mut others: Vec<_> = agent
        .datacenters(READ_TIMEOUT)
        .await
        .ok()?
        .into_iter()
        .skip(1)
        .collect();
    others.retain(|name| {
        only.as_ref()
            .is_none_or(|only| only.eq_ignore_ascii_case(name))
    });
    others.sort_unstable();
    let read = async |name: String| {
        let mut outage = agent.datacenter_outage(&name, READ_TIMEOUT).await;
        // Consul moves on to another server after an error, so one dead server is no outage.
        if matches!(outage, Ok(Some(_))) {
            outage = agent.datacenter_outage(&name, READ_TIMEOUT).await;
        }
        let name = printable(&name);
        let earlier = known.iter().find(|known| known.name == name);
        match (outage, earlier) {
            // The words of the error vary from read to read, and are no news.
            (Ok(Some(_)), Some(earlier)) if earlier.outage.is_some() => Some(earlier.clone()),
            (Ok(outage), _) => Some(DatacenterReport { name, outage }),
            (Err(_), earlier) => earlier.cloned(),
        }
    };
    let reads: Vec<_> = others.into_iter().take(MAX_DATACENTERS).map(read).collect();
    let reports: Vec<_> = stream::iter(reads)
        .buffered(PARALLEL_DATACENTERS)
        .collect()
        .await;
    Some(reports.into_iter().flatten().collect())
}
