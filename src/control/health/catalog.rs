//! Follows the servers in Consul's catalog, through whichever known agent is best placed to list them.

use std::{collections::HashMap, net::IpAddr, sync::Arc, time::Duration};

use tokio::{
    task::spawn_blocking,
    time::{Instant, sleep},
};

use super::{
    finding::Finding,
    membership::{Membership, Topic},
    plan::{ApiPlan, DiscoveryPlan},
    zone::Zone,
};
use crate::{
    backend::Health,
    consul::{ApiError, CatalogNode, Client, Pace, next_index, printable},
};

/// How long an agent that failed to give the list is passed over, while another can give it.
const PENALTY: Duration = Duration::from_secs(60);
/// For a read that does not block.
pub const READ_TIMEOUT: Duration = Duration::from_secs(2);

/// An agent that may be asked for the list.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Source {
    /// `None` is the configured URL.
    ip: Option<IpAddr>,
    /// Whether the probes leave no doubt that its catalog is current.
    good: bool,
}

struct Follower<'a> {
    zone: &'a Arc<Zone>,
    api: &'a ApiPlan,
    discovery: &'a DiscoveryPlan,
    pace: Pace,
    failed: HashMap<Option<IpAddr>, Instant>,
    saved: Vec<IpAddr>,
}

pub async fn follow(zone: Arc<Zone>) {
    let (Some(api), Some(discovery)) = (&zone.plan.api, zone.plan.discovery()) else {
        return;
    };
    let saved = discovery.saved.clone().unwrap_or_default();
    let mut follower = Follower {
        zone: &zone,
        api,
        discovery,
        pace: Pace::new(Instant::now()),
        failed: HashMap::new(),
        saved,
    };
    // Since the last list: the configured URL's failure, which is the one to fix, or else the first.
    let mut outage: Option<(Option<IpAddr>, String)> = None;
    loop {
        let source = follower.best(None).await;
        let untried = follower.penalty(source).is_none();
        // Moving on to an agent that has not failed is no repeat, and need not wait.
        if outage.is_none() || !untried {
            sleep(follower.pace.take(Instant::now())).await;
        }
        let mut listed = false;
        let trouble = follower.read_from(source, &mut listed).await.err();
        outage.take_if(|_| listed);
        if let Some(trouble) = trouble {
            follower.failed.retain(|_, at| at.elapsed() < PENALTY);
            follower.failed.insert(source.ip, Instant::now());
            if source.ip.is_none() || outage.as_ref().is_none_or(|(ip, _)| *ip == source.ip) {
                outage = Some((source.ip, trouble));
            }
        }
        // A source that failed lately is chosen only when all have.
        if !untried && !listed {
            zone.update(|membership| {
                membership.note(
                    Topic::Catalog,
                    outage.as_ref().map(|(_, text)| text.clone()),
                )
            });
        }
    }
}

impl Follower<'_> {
    /// Waits until the best source is another than `current`.
    async fn best(&self, current: Option<Source>) -> Source {
        let mut changes = self.zone.changes();
        loop {
            match self
                .zone
                .read(|membership| self.choose(membership, current))
            {
                Some(best) if Some(best) != current => return best,
                // The zone holds the sender, so this cannot fail.
                _ => drop(changes.changed().await),
            }
        }
    }

    /// When the source failed, if that was lately.
    fn penalty(&self, source: Source) -> Option<Instant> {
        self.failed
            .get(&source.ip)
            .copied()
            .filter(|at| at.elapsed() < PENALTY)
    }

    fn choose(&self, membership: &Membership, current: Option<Source>) -> Option<Source> {
        let is_configured = |ip| self.api.client.is_at(ip);
        let lone_url = membership
            .members()
            .iter()
            .all(|member| !is_configured(member.report.address.ip()));
        let backends = membership.members().iter().filter_map(|member| {
            let (report, ip) = (&member.report, member.report.address.ip());
            let source = Source {
                ip: Some(ip).filter(|&ip| !is_configured(ip)),
                good: report.health == Health::Good,
            };
            let fit =
                report.health != Health::Unprobed && report.cause != Finding::WRONG_DATACENTER;
            fit.then_some((source, report.health, member.is_discovered()))
        });
        let url = lone_url.then_some((
            Source {
                ip: None,
                good: true,
            },
            Health::Good,
            false,
        ));
        let best = url
            .into_iter()
            .chain(backends)
            .min_by_key(|&(source, health, discovered)| {
                // An agent that the operator named comes first, or an old list could hold on to an old cluster.
                (
                    self.penalty(source),
                    !source.good,
                    !health.is_usable(),
                    discovered,
                    Some(source) != current,
                )
            });
        best.map(|(source, ..)| source)
    }

    /// Follows one agent's list until it fails, or until another is better placed.
    async fn read_from(&mut self, source: Source, listed: &mut bool) -> Result<(), String> {
        let agent = source
            .ip
            .map_or_else(|| Ok(self.api.client.clone()), |ip| self.api.client.at(ip));
        let agent = agent.map_err(|error| trouble(&self.api.client, &error))?;
        let mut index = 0;
        loop {
            let reply = if index == 0 {
                agent.servers(READ_TIMEOUT).await
            } else {
                // A frozen or partitioned agent would hold the query and never tell of a change.
                tokio::select! {
                    reply = agent.servers_after(index) => reply,
                    _ = self.best(Some(source)) => return Ok(()),
                }
            };
            let reply = reply.map_err(|error| trouble(&agent, &error))?;
            index = next_index(index, reply.index);
            let in_touch = reply.is_in_touch(self.api.max_lag);
            self.zone.update(|membership| {
                adopt(membership, &agent, reply.body, source.good && in_touch)
            })?;
            *listed = true;
            self.save().await;
            if in_touch || !source.good {
                self.failed.remove(&source.ip);
            } else {
                // No probe watches a URL that is not a backend's, so its reply is the only sign.
                self.failed.insert(source.ip, Instant::now());
            }
            sleep(self.pace.take(Instant::now())).await;
        }
    }

    async fn save(&mut self) {
        let servers = self.zone.read(|membership| membership.servers().to_vec());
        if servers == self.saved {
            return;
        }
        let (file, contents) = (self.discovery.file.clone(), servers.clone());
        let Ok(written) = spawn_blocking(move || file.write(contents)).await else {
            return;
        };
        self.zone.update(|membership| {
            let trouble = written
                .as_ref()
                .err()
                .map(|error| format!("{error:#}; make server.state_dir writable"));
            membership.note(Topic::UnsavedList, trouble);
            if written.is_ok() {
                membership.note(Topic::DamagedList, None);
                self.saved = servers;
            }
        });
    }
}

pub fn trouble(agent: &Client, error: &ApiError) -> String {
    format!(
        "servers cannot be discovered: the HTTP API at {agent} {error}; {}",
        error.remedy()
    )
}

/// Takes a list from the catalog, unless nothing in it is of use.
pub fn adopt(
    membership: &mut Membership,
    agent: &Client,
    list: Vec<CatalogNode>,
    current: bool,
) -> Result<(), String> {
    let refuse = |why: String| {
        Err(format!(
            "servers cannot be discovered: the catalog at {agent} {why}"
        ))
    };
    let Some(first) = list.first() else {
        return refuse(
            "shows none; give the gateway a token with node:read and service:read".into(),
        );
    };
    if let Some(wanted) = membership.datacenter()
        && !first.datacenter.is_empty()
        && !first.datacenter.eq_ignore_ascii_case(wanted)
    {
        return refuse(format!(
            "is that of {}, not {wanted}; check zones.consul.http",
            printable(&first.datacenter)
        ));
    }
    let servers: Vec<_> = list.iter().filter_map(CatalogNode::ip).collect();
    let odd = list
        .iter()
        .find(|server| server.ip().is_none())
        .map(|server| printable(&server.address));
    let skipped = |address| {
        format!("{address:?}, from Consul's catalog, is skipped: it is not an IP address")
    };
    membership.note(Topic::CatalogEntry, odd.map(skipped));
    if servers.iter().all(IpAddr::is_unspecified) {
        return refuse(
            "shows none with an address of its own; set advertise_addr on the servers".into(),
        );
    }
    membership.set_servers(servers, current);
    membership.note(Topic::Catalog, None);
    Ok(())
}
