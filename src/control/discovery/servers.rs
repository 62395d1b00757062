//! Who the servers are.
//!
//! Anyone with `service:write` can register an instance named `consul`, so the catalog cannot say. Only Raft's list
//! does, read from an agent that the operator named or from a server that such an agent listed. The catalog adds each
//! server's name and maintenance mode.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use tokio::task::spawn_blocking;

use super::{
    READ_TIMEOUT, SavedServers, Topic, api_trouble,
    roster::{Roster, ServerNode},
};
use crate::{
    backend::Health,
    consul::{AgentClient, InstanceHealth},
    control::health::zone::ZoneMonitor,
    text::excerpt,
};

const HIDDEN_CATALOG: &str = "Consul's catalog shows no server, so their names and maintenance mode are unknown; \
                              give the gateway a token with node:read and service:read";

pub async fn follow(zone: Arc<ZoneMonitor>) {
    let mut saved = match zone.plan.discovery() {
        Some(discovery) => discovery.saved.clone().unwrap_or_default(),
        None => None,
    };
    loop {
        if read(&zone).await {
            save(&zone, &mut saved).await;
        }
        zone.pause(1).await;
    }
}

/// Asks the zone's agents in turn, until it has a current list and the servers' nodes. False if no agent gave a list.
pub async fn read(zone: &Arc<ZoneMonitor>) -> bool {
    let (Some(api), report) = (&zone.plan.api, zone.report()) else {
        return false;
    };
    let mut has_list = false;
    let mut has_current_list = false;
    let mut has_nodes = false;
    let mut is_hidden = false;
    let mut trouble = None;
    for agent in report.agents() {
        let (peers, entries) =
            tokio::join!(agent.peers(READ_TIMEOUT), agent.server_health(READ_TIMEOUT));
        let is_in_touch = entries
            .as_ref()
            .map(|reply| reply.is_in_touch(api.max_lag))
            .ok();
        let health = report.backend_behind(&agent).map(|backend| backend.health);
        let peers = match peers {
            Ok(peers) => vet(zone, &agent, &peers, report.datacenter.as_deref()).await,
            Err(error) => Err(api_trouble(&agent, &error)),
        };
        match peers {
            Ok(_) if has_current_list => {}
            Ok(peers) => {
                // No probe checks an agent that is not a backend, so then its reply is the only sign.
                has_current_list = match health {
                    Some(health) => health == Health::Good && is_in_touch != Some(false),
                    None => is_in_touch == Some(true),
                };
                has_list = true;
                zone.update_roster(|roster| roster.take_servers(peers, has_current_list));
            }
            Err(why) => {
                // The configured agent's failure is the one to mend.
                if trouble.is_none() || agent == api.client {
                    trouble = Some(why);
                }
                continue;
            }
        }
        if let Ok(entries) = entries
            && !has_nodes
            && is_in_touch == Some(true)
            && !health.is_some_and(Health::is_away)
        {
            has_nodes = !entries.body.is_empty();
            is_hidden = !has_nodes;
            if has_nodes {
                zone.update_roster(|roster| roster.nodes = nodes(&entries.body, &roster.servers));
            }
        }
        if has_current_list && has_nodes {
            break;
        }
    }
    if api.discovery.is_some() {
        // Nobody asked for implied discovery, so its failure needs no attention.
        let servers_note = match trouble {
            Some(why) if !has_list && !api.client.is_implied() => {
                Some(format!("servers cannot be discovered: {why}"))
            }
            _ => None,
        };
        zone.note(Topic::Servers, servers_note);
        let catalog_note = if is_hidden {
            Some(HIDDEN_CATALOG.into())
        } else {
            None
        };
        zone.note(Topic::HiddenCatalog, catalog_note);
    }
    has_list
}

/// Refuses an empty list, and a changed list from an agent of another datacenter.
async fn vet(
    zone: &ZoneMonitor,
    agent: &AgentClient,
    peers: &[SocketAddr],
    datacenter: Option<&str>,
) -> Result<BTreeSet<IpAddr>, String> {
    let peers: BTreeSet<_> = peers.iter().map(|peer| peer.ip().to_canonical()).collect();
    if peers.is_empty() {
        return Err(format!(
            "the agent at {agent} has joined no cluster, so its Raft lists none"
        ));
    }
    let wanted = match datacenter {
        Some(wanted) if peers != zone.roster().servers => wanted,
        _ => return Ok(peers),
    };
    match agent.datacenters(READ_TIMEOUT).await.as_deref() {
        Ok([own, ..]) if !own.eq_ignore_ascii_case(wanted) => Err(format!(
            "the agent at {agent} is in {}, not {wanted}; check zones.consul.http",
            excerpt(own)
        )),
        Ok(_) => Ok(peers),
        Err(error) => Err(api_trouble(agent, error)),
    }
}

/// Any node may claim a server's address, so the oldest entry at an address is taken for the server's own.
fn nodes(entries: &[InstanceHealth], servers: &BTreeSet<IpAddr>) -> BTreeMap<IpAddr, ServerNode> {
    let mut entries: Vec<_> = entries.iter().collect();
    entries.sort_by_key(|entry| entry.node.create_index);
    let mut nodes = BTreeMap::new();
    for entry in entries {
        if let Some(ip) = entry.node.ip()
            && servers.contains(&ip)
        {
            nodes.entry(ip).or_insert(ServerNode {
                name: excerpt(&entry.node.node),
                is_in_maintenance: entry.is_in_maintenance(),
            });
        }
    }
    nodes
}

/// `saved` is what the file holds.
async fn save(zone: &Arc<ZoneMonitor>, saved: &mut Option<SavedServers>) {
    let Some(discovery) = zone.plan.discovery() else {
        return;
    };
    let Roster {
        mut servers,
        anchor,
        ..
    } = zone.roster();
    if zone.plan.has_implied_api() {
        match anchor {
            // So that the next start knows too that the list is this zone's to use.
            Some(anchor) => _ = servers.insert(anchor),
            None => servers.clear(),
        }
    }
    let list = SavedServers::confirmed(servers, zone.report().datacenter, zone.plan.source.clone());
    if saved.as_ref() == Some(&list) {
        return;
    }
    let (file, contents) = (discovery.file.clone(), list.clone());
    match spawn_blocking(move || file.write(&contents)).await {
        Ok(Ok(())) => {
            *saved = Some(list);
            zone.note(Topic::UnsavedList, None);
            zone.note(Topic::DamagedList, None);
        }
        Ok(Err(error)) => zone.note(
            Topic::UnsavedList,
            Some(format!("{error:#}; make server.state_dir writable")),
        ),
        Err(_) => {}
    }
}
