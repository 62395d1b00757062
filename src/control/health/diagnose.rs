//! Asks an agent's HTTP API why it is not right.

use std::{net::SocketAddr, slice, time::Duration};

use hickory_proto::op::ResponseCode;
use tokio::{net::TcpStream, time::Instant};

use super::{
    DatacenterReport, election,
    finding::Finding,
    plan::ZonePlan,
    probe::{Failure, Fault},
};
use crate::{
    backend::Health,
    consul::{ApiError, Client, printable},
    net::exchange::NoReply,
};

/// The member list can be large, so an explanation drawn from it is kept for this long.
const ELECTION_MEMORY: Duration = Duration::from_secs(3);

/// The signs of life of an agent whose DNS is silent.
pub struct Liveness {
    accepts_connections: bool,
    responsive: bool,
    has_leader: Result<bool, ApiError>,
}

impl Liveness {
    pub async fn check(agent: &Client, dns: SocketAddr, timeout: Duration) -> Self {
        let connect = async {
            matches!(
                tokio::time::timeout(timeout, TcpStream::connect(dns)).await,
                Ok(Ok(_))
            )
        };
        let (accepts_connections, responsive, has_leader) = tokio::join!(
            connect,
            agent.is_responsive(timeout),
            agent.has_leader(timeout)
        );
        Self {
            accepts_connections,
            responsive,
            has_leader,
        }
    }
}

pub struct Diagnosis<'a> {
    pub plan: &'a ZonePlan,
    pub address: SocketAddr,
    pub agent: &'a Client,
    /// The API has just refused a read for its rate limit, or this host could not send one. More would not help.
    pub api_is_withheld: bool,
    /// Whether other backends have heard from a leader since this one did.
    pub others_have_leader: bool,
    pub election: &'a mut Option<(Finding, Instant)>,
}

impl Diagnosis<'_> {
    fn timeout(&self) -> Duration {
        self.plan.health.timeout / 2
    }

    /// A better account of a failed probe than `plain`, the one that DNS gives.
    pub async fn failure(
        &mut self,
        failure: &Failure,
        plain: Finding,
        liveness: Option<Liveness>,
    ) -> Finding {
        let health = plain.health;
        let has_leader = match (&failure.fault, liveness) {
            _ if self.api_is_withheld => return plain,
            // It answers other names.
            (Fault::NoReply(NoReply::Silence), _) if health == Health::Wrong => {
                return self.datacenter_fault(failure).await.unwrap_or(plain);
            }
            (
                Fault::NoReply(NoReply::Silence),
                Some(Liveness {
                    responsive: false,
                    accepts_connections,
                    has_leader,
                }),
            ) => {
                return match (accepts_connections, has_leader) {
                    (true, Err(ApiError::Timeout)) => frozen(),
                    (false, Err(ApiError::Timeout | ApiError::Unreachable(_))) => unreachable(),
                    _ => plain,
                };
            }
            (Fault::NoReply(NoReply::Silence), Some(liveness)) => liveness.has_leader,
            (Fault::Rcode(ResponseCode::ServFail | ResponseCode::NXDomain), _) => {
                self.agent.has_leader(self.timeout()).await
            }
            _ => return plain,
        };
        let nxdomain = failure.fault == Fault::Rcode(ResponseCode::NXDomain);
        match has_leader {
            // NXDOMAIN means that a server was reached and read its catalog, leader or no leader.
            Ok(_) if nxdomain => self.wrong_answer(failure).await.unwrap_or(plain),
            Ok(false) => self.leaderless(health).await,
            Ok(true) if failure.fault == Fault::SILENCE => plain.remedy(
                "its HTTP API works and names a leader: check for overload, and for a firewall on its DNS port",
            ),
            Ok(true) => self.wrong_answer(failure).await.unwrap_or(plain),
            Err(ApiError::Status { code: 500, text }) => no_servers(health, &text),
            Err(ApiError::Timeout) if failure.fault == Fault::SILENCE => no_servers(health, "its calls to them hang"),
            Err(error) => Finding { reason: format!("{}, and its HTTP API {error}", plain.reason), ..plain },
        }
    }

    pub async fn leaderless(&mut self, health: Health) -> Finding {
        let explained = match self
            .election
            .as_ref()
            .filter(|(_, at)| self.api_is_withheld || at.elapsed() < ELECTION_MEMORY)
        {
            Some((finding, _)) => finding,
            None => {
                let (voters, servers) = tokio::join!(
                    self.agent.voters(self.timeout()),
                    self.agent.gossip_servers(self.timeout())
                );
                let finding =
                    election::explain(health, voters.ok().as_deref(), &servers.unwrap_or_default());
                &self.election.insert((finding, Instant::now())).0
            }
        };
        if self.others_have_leader && explained.cause != election::NEVER_HAD_LEADER {
            return Finding::new(
                health,
                "cut_off",
                "it is cut off from the leader, which other backends still hear",
            )
            .remedy("check the network between it and the other servers, on the RPC port (8300)");
        }
        Finding {
            health,
            ..explained.clone()
        }
    }

    /// Whether the probe names a datacenter that the agent does not know, or cannot reach.
    async fn datacenter_fault(&self, failure: &Failure) -> Option<Finding> {
        let wanted = self.plan.datacenter_in(&failure.name)?;
        let known = self.agent.datacenters(self.timeout()).await.ok()?;
        let own = known
            .first()
            .filter(|own| !own.eq_ignore_ascii_case(&wanted))?;
        if !known
            .iter()
            .any(|datacenter| datacenter.eq_ignore_ascii_case(&wanted))
        {
            return Some(Finding::wrong_datacenter(&printable(own), &wanted));
        }
        let why = self
            .agent
            .datacenter_outage(&wanted, self.timeout())
            .await
            .ok()??;
        let reason = format!("it cannot reach datacenter {wanted} ({why})");
        Some(
            Finding::new(Health::Wrong, "datacenter_unreachable", reason)
                .remedy(DatacenterReport::REMEDY),
        )
    }

    async fn wrong_answer(&self, failure: &Failure) -> Option<Finding> {
        if let found @ Some(_) = self.datacenter_fault(failure).await {
            return found;
        }
        let Failure { name, fault } = failure;
        let wrong = |cause, reason: String| Finding::new(Health::Wrong, cause, reason);
        // DNS may have a token of its own, so only DNS can show what it may read. Every cluster has its servers.
        let probe = slice::from_ref(self.plan.local_servers.as_ref()?);
        let servers = self
            .plan
            .prober
            .run(probe, self.plan.kind, self.address, self.timeout())
            .await
            .result;
        let fails_servers_too = servers
            .as_ref()
            .is_err_and(|servers| servers.fault == *fault);
        // With no token the API uses the agent's default one.
        let by_default = self.agent.without_token().servers(self.timeout()).await;

        if *fault == Fault::Rcode(ResponseCode::ServFail) {
            let Err(ApiError::Denied(text)) = by_default else {
                return None;
            };
            let reason = format!(
                "it is blinded by ACLs: Consul rejects the token that is its default ({text}), and its DNS fails"
            );
            return fails_servers_too.then(|| wrong("acl_denied", reason).remedy(DNS_TOKEN));
        }
        if !fails_servers_too {
            let reason = format!("it can read its catalog, but answers {name} with NXDOMAIN");
            return servers.is_ok().then(|| {
                wrong("nxdomain", reason).remedy(
                    "check that the name has a passing instance, that the agent's DNS token may read it, \
                     and that the agent has not formed a cluster of its own",
                )
            });
        }
        let listed = self
            .agent
            .server_health(self.timeout())
            .await
            .unwrap_or_default();
        if !listed.is_empty() && listed.iter().all(|server| server.is_critical()) {
            let reason = format!(
                "it answers {name} with NXDOMAIN, and every server is in maintenance or fails a check"
            );
            return Some(
                wrong("nxdomain", reason)
                    .remedy("run `consul maint -disable` on a server, or fix its checks"),
            );
        }
        let hidden_by_default = by_default.is_ok_and(|servers| servers.body.is_empty());
        let has_acls = hidden_by_default || self.agent.has_acls(self.timeout()).await == Ok(true);
        let reason = format!("it is blinded by ACLs: it answers {name} with NXDOMAIN");
        has_acls.then(|| wrong("acl_denied", reason).remedy(DNS_TOKEN))
    }
}

const DNS_TOKEN: &str = "give the agent a token with node:read and service:read, as acl.tokens.dns (acl.tokens.default before Consul 1.17)";

fn frozen() -> Finding {
    Finding::new(
        Health::Silent,
        "frozen",
        "it is frozen: it accepts connections, but answers neither DNS nor HTTP",
    )
    .remedy(
        "look for a stopped process, or a host out of memory, CPU or disk; then restart the agent",
    )
}

fn unreachable() -> Finding {
    Finding::new(
        Health::Silent,
        "unreachable",
        "it cannot be reached: neither DNS nor HTTP gets through",
    )
    .remedy("check that its host runs, the route to it, and firewalls")
}

pub fn no_servers(health: Health, detail: &str) -> Finding {
    Finding::new(health, "no_servers", format!("it is a client that can reach no servers ({detail})"))
        .remedy("check that the servers run, the agent's retry_join and datacenter, and ports 8300 and 8301")
}
