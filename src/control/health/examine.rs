//! One round with one backend: the DNS probes and, beside them, what Consul's API says.

use std::{future::pending, net::SocketAddr, pin::pin, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};

use super::{
    diagnose::{Diagnosis, Pulse, no_servers},
    finding::Finding,
    freshness::{Freshness, History},
    plan::ZonePlan,
    probe::{self, Failure, Fault},
};
use crate::{
    consul::{ApiError, Client, printable},
    policy::{Standing, ZoneKind},
};

/// The best that the zone's other backends have shown.
#[derive(Debug, Clone, Copy, Default)]
pub struct Peers {
    pub index: Option<u64>,
    pub leader_contact: Option<Instant>,
}

/// What the rounds so far have shown about a backend.
#[derive(Debug, Clone, Default)]
pub struct Chart {
    pub history: History,
    pub datacenter: Option<String>,
    pub probe_latency: Option<Duration>,
    election: Option<(Finding, Instant)>,
}

impl Chart {
    pub fn suspect_restart(&mut self) {
        self.history.suspect_restart();
        self.election = None;
    }
}

pub struct Examiner {
    plan: Arc<ZonePlan>,
    address: SocketAddr,
    /// `None` without `[zones.consul]`.
    agent: Option<Client>,
}

impl Examiner {
    pub fn new(plan: Arc<ZonePlan>, address: SocketAddr) -> Self {
        let agent = plan.api.as_ref().and_then(|api| api.client.at(address.ip()).ok());
        Self { plan, address, agent }
    }

    /// Ends when a connection to the agent breaks. A restart can fit between two rounds, and must not go unseen.
    pub async fn disconnected(&self, mut pause: Duration) {
        let Some(agent) = &self.agent else { return pending().await };
        loop {
            sleep(pause).await;
            if let Err(ApiError::Unreachable(_)) = agent.hold().await {
                // A dying process closes its sockets one by one.
                return sleep(Duration::from_millis(10)).await;
            }
            pause = self.plan.health.interval;
        }
    }

    pub async fn examine(&self, chart: &mut Chart, peers: Peers) -> Finding {
        let (Some(agent), Some(api)) = (&self.agent, &self.plan.api) else {
            let probed = self.probe().await;
            chart.probe_latency = probed.as_ref().ok().copied();
            return probed.map_or_else(|failure| self.by_dns_alone(&failure), |_| Finding::healthy());
        };
        let timeout = self.plan.health.timeout;
        let was_current = chart.history.is_current();
        let ((mut probed, pulse), freshness) =
            tokio::join!(self.probe_with_pulse(agent), chart.history.check(agent, peers.index, api.max_lag, timeout));
        let caught_up = !was_current && chart.history.is_current();
        // A restart may have moved it.
        if caught_up || (chart.datacenter.is_none() && freshness.is_ok()) {
            let datacenters = agent.datacenters(timeout).await.unwrap_or_default();
            let own = datacenters.first().map(|name| printable(name).to_ascii_lowercase());
            chart.datacenter = own.or(chart.datacenter.take());
        }
        if caught_up {
            chart.election = None;
            if let Err(Failure { fault: Fault::Rcode(_), .. }) = probed {
                // It may have caught up since it was asked.
                probed = self.probe().await;
            }
        }
        chart.probe_latency = probed.as_ref().ok().copied();

        // When the leader dies, all lose it within one heartbeat, which is at most a second.
        let others_have_leader = peers.leader_contact.is_some_and(|theirs| {
            theirs.elapsed() < api.max_lag + self.plan.health.interval
                && chart.history.leader_contact.is_none_or(|own| theirs > own + Duration::from_secs(1))
        });
        let mut diagnosis =
            Diagnosis { agent, timeout: timeout / 2, others_have_leader, election: &mut chart.election };
        match (probed, freshness) {
            (_, Ok(Freshness::Replaying(entries))) => replaying(entries),
            (Err(failure), _) => diagnosis.failure(&failure, Finding::failed(&failure), pulse).await,
            (Ok(_), Ok(Freshness::Current)) => {
                Finding { reason: "it answers the probe and is in step with its leader".into(), ..Finding::healthy() }
            }
            (Ok(_), Ok(Freshness::OutOfTouch)) => diagnosis.leaderless(Standing::Stale).await.certain(),
            (Ok(_), Ok(Freshness::Lagging(entries))) => {
                lagging(format!("it lags {entries} log entries behind its leader")).certain()
            }
            (Ok(_), Ok(Freshness::Unconfirmed)) => lagging("its leader has not confirmed that it is up to date".into()),
            // Its DNS answers from its cache.
            (Ok(_), Err(ApiError::Status { code: 500, text })) if text.contains("No known Consul servers") => {
                no_servers(Standing::Stale, &text).certain()
            }
            (Ok(_), Err(error)) => {
                let reason =
                    format!("it answers the probe; its freshness is unknown, as its HTTP API at {agent} {error}");
                Finding::new(Standing::Good, "api_unavailable", reason).remedy(error.remedy())
            }
        }
    }

    async fn probe(&self) -> Result<Duration, Failure> {
        probe::run(&self.plan.probes, self.address, self.plan.health.timeout).await
    }

    /// Takes the pulse while a slow probe runs out, so that a silent backend costs one timeout a round.
    async fn probe_with_pulse(&self, agent: &Client) -> (Result<Duration, Failure>, Option<Pulse>) {
        let third = self.plan.health.timeout / 3;
        let mut probing = pin!(self.probe());
        if let Ok(probed) = tokio::time::timeout(third, &mut probing).await {
            return (probed, None);
        }
        let (probed, pulse) = tokio::join!(probing, Box::pin(Pulse::take(agent, self.address, third * 2)));
        (probed, Some(pulse))
    }

    fn by_dns_alone(&self, failure: &Failure) -> Finding {
        use hickory_proto::op::ResponseCode::{NXDomain, ServFail};
        let likely = match failure.fault {
            _ if self.plan.kind != ZoneKind::Consul => return Finding::failed(failure),
            Fault::Silence => "a cluster with no leader, a frozen agent, or a firewall",
            Fault::Rcode(ServFail) => "a client with no servers, a deleted token, or the wrong datacenter or domain",
            Fault::Rcode(NXDomain) => "ACLs that hide the name, a log being replayed, or no passing instance",
            _ => return Finding::failed(failure),
        };
        Finding::failed(failure).remedy(format!("look for {likely}; with [zones.consul] set, the gateway tells which"))
    }
}

fn replaying(entries: u64) -> Finding {
    let reason = format!("it is still replaying its log after a restart, and is {entries} entries behind");
    Finding::new(Standing::Wrong, Finding::REPLAYING, reason).remedy("wait; it is used once it has caught up").certain()
}

fn lagging(reason: String) -> Finding {
    Finding::new(Standing::Stale, "lagging", reason).remedy("check its disk, its CPU, and the network to its leader")
}
