//! Which backends match `prefer_node_meta`.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use super::{READ_TIMEOUT, Topic, api_trouble, roster::is_same_host};
use crate::{
    consul::CatalogNode,
    control::health::{ZoneReport, zone::ZoneMonitor},
    host::LocalAddresses,
};

/// Probe intervals between reads. Node metadata changes only with an agent's configuration, and the read walks
/// every node.
const INTERVALS: u32 = 10;

pub async fn follow(zone: Arc<ZoneMonitor>) {
    let wanted = match &zone.plan.api {
        Some(api) if !api.prefer_node_meta.is_empty() => &api.prefer_node_meta,
        _ => return,
    };
    let (mut read_for, mut intervals_left) = (Vec::new(), 0);
    loop {
        let report = zone.report();
        let backends: Vec<_> = report
            .backends
            .iter()
            .map(|backend| backend.address.ip())
            .collect();
        if intervals_left > 0 && backends == read_for {
            intervals_left -= 1;
        } else {
            let outcome = read(&zone, &report, &backends, wanted).await;
            read_for = backends;
            intervals_left = if outcome.is_ok() { INTERVALS } else { 0 };
            let trouble = match outcome {
                Ok(mistake) => mistake,
                Err(why) => Some(why),
            };
            zone.note(
                Topic::NodeMeta,
                trouble.map(|why| format!("prefer_node_meta cannot be applied: {why}")),
            );
        }
        zone.pause(1).await;
    }
}

/// Updates the roster, and says what is wrong with `wanted`, if anything. An error says why no agent could be read.
async fn read(
    zone: &Arc<ZoneMonitor>,
    report: &ZoneReport,
    backends: &[IpAddr],
    wanted: &BTreeMap<String, String>,
) -> Result<Option<String>, String> {
    let mut local = LocalAddresses::default();
    if backends.iter().any(IpAddr::is_loopback) {
        local = LocalAddresses::read().unwrap_or_default();
    }
    let addresses: Vec<_> = backends.iter().copied().chain(local.hosts()).collect();
    let mut outcome = Ok(None);
    for agent in report.agents() {
        let nodes = match agent.nodes_at(&addresses, READ_TIMEOUT).await {
            Ok(nodes) if nodes.is_empty() => {
                outcome = Ok(Some("the catalog shows no node at a backend's address; the gateway's token needs node:read".into()));
                continue;
            }
            Ok(nodes) => nodes,
            Err(error) => {
                if outcome.is_ok() {
                    outcome = Err(api_trouble(&agent, &error));
                }
                continue;
            }
        };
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
                .any(|&node| is_same_host(*backend, node, &local))
        };
        zone.update_roster(|roster| {
            roster.preferred = backends.iter().copied().filter(is_listed).collect()
        });
        // A value that no backend has is normal, as in a zone without a server. A key that none has is a mistake.
        let missing = wanted
            .keys()
            .find(|key| nodes.iter().all(|node| node.meta(key).is_none()));
        return Ok(missing.map(|key| format!("no backend's node has the key {key:?}; correct it, or add it to the agents' node_meta")));
    }
    outcome
}
