//! Asks an agent's HTTP API why it is not right.

use std::{net::SocketAddr, time::Duration};

use hickory_proto::op::ResponseCode;
use tokio::{net::TcpStream, time::Instant};

use super::{
    election,
    finding::Finding,
    probe::{Failure, Fault},
};
use crate::{
    consul::{ApiError, Client, printable},
    policy::{DomainName, Standing},
};

/// The member list can be large, so an explanation drawn from it is kept for this long.
const ELECTION_MEMORY: Duration = Duration::from_secs(3);

/// The signs of life of an agent whose DNS is silent.
pub struct Pulse {
    accepts_connections: bool,
    responsive: bool,
    has_leader: Result<bool, ApiError>,
}

impl Pulse {
    pub async fn take(agent: &Client, dns: SocketAddr, timeout: Duration) -> Self {
        let connect = async { matches!(tokio::time::timeout(timeout, TcpStream::connect(dns)).await, Ok(Ok(_))) };
        let (accepts_connections, responsive, has_leader) =
            tokio::join!(connect, agent.is_responsive(timeout), agent.has_leader(timeout));
        Self { accepts_connections, responsive, has_leader }
    }
}

pub struct Diagnosis<'a> {
    pub agent: &'a Client,
    pub timeout: Duration,
    /// Whether other backends have heard from a leader since this one did.
    pub others_have_leader: bool,
    pub election: &'a mut Option<(Finding, Instant)>,
}

impl Diagnosis<'_> {
    /// A better account of a failed probe than `plain`, the one that DNS gives.
    pub async fn failure(mut self, failure: &Failure, plain: Finding, pulse: Option<Pulse>) -> Finding {
        let standing = plain.standing;
        let has_leader = match (&failure.fault, pulse) {
            (Fault::Silence, Some(Pulse { responsive: false, accepts_connections, has_leader })) => {
                return match (accepts_connections, has_leader) {
                    (true, Err(ApiError::Timeout)) => frozen(),
                    (false, Err(ApiError::Timeout | ApiError::Unreachable(_))) => unreachable(),
                    _ => plain,
                };
            }
            (Fault::Silence, Some(pulse)) => pulse.has_leader,
            (Fault::Rcode(ResponseCode::ServFail | ResponseCode::NXDomain), _) => {
                self.agent.has_leader(self.timeout).await
            }
            _ => return plain,
        };
        let nxdomain = failure.fault == Fault::Rcode(ResponseCode::NXDomain);
        match has_leader {
            // NXDOMAIN means that a server was reached and read its catalog, leader or no leader.
            Ok(_) if nxdomain => self.wrong_answer(failure).await.unwrap_or(plain),
            Ok(false) => self.leaderless(standing).await,
            Ok(true) if failure.fault == Fault::Silence => plain.remedy(
                "its HTTP API works and names a leader: check for overload, and for a firewall on its DNS port",
            ),
            Ok(true) => self.wrong_answer(failure).await.unwrap_or(plain),
            Err(ApiError::Status { code: 500, text }) => no_servers(standing, &text),
            Err(ApiError::Timeout) if failure.fault == Fault::Silence => no_servers(standing, "its calls to them hang"),
            Err(error) => Finding { reason: format!("{}, and its HTTP API {error}", plain.reason), ..plain },
        }
    }

    pub async fn leaderless(&mut self, standing: Standing) -> Finding {
        let explained = match self.election.as_ref().filter(|(_, at)| at.elapsed() < ELECTION_MEMORY) {
            Some((finding, _)) => finding,
            None => {
                let (voters, servers) =
                    tokio::join!(self.agent.voters(self.timeout), self.agent.gossip_servers(self.timeout));
                let finding = election::explain(standing, voters.ok().as_deref(), &servers.unwrap_or_default());
                &self.election.insert((finding, Instant::now())).0
            }
        };
        if self.others_have_leader && explained.cause != election::NEVER_HAD_LEADER {
            return Finding::new(standing, "cut_off", "it is cut off from the leader, which other backends still hear")
                .remedy("check the network between it and the other servers, on the RPC port (8300)");
        }
        Finding { standing, ..explained.clone() }
    }

    async fn wrong_answer(&self, Failure { name, fault }: &Failure) -> Option<Finding> {
        let wrong = |cause, reason: String| Finding::new(Standing::Wrong, cause, reason);
        if let Some(wanted) = datacenter_in(name)
            && let Ok(known) = self.agent.datacenters(self.timeout).await
            && let Some(own) = known.first()
            && !known.iter().any(|datacenter| datacenter.eq_ignore_ascii_case(wanted))
        {
            return Some(Finding::wrong_datacenter(&printable(own), wanted));
        }
        // With no token the API uses the agent's default one, as its DNS does unless it has one of its own.
        let blind = match self.agent.without_token().servers(self.timeout).await {
            Err(ApiError::Denied(text)) if *fault == Fault::Rcode(ResponseCode::ServFail) => {
                let reason = format!("it is blinded by ACLs: Consul rejects the token that its DNS uses ({text})");
                return Some(wrong("acl_denied", reason).remedy(DNS_TOKEN));
            }
            Ok(servers) => servers.body.is_empty(),
            Err(_) => return None,
        };
        (*fault == Fault::Rcode(ResponseCode::NXDomain)).then(|| {
            if blind {
                wrong("acl_denied", format!("it is blinded by ACLs: it answers {name} with NXDOMAIN")).remedy(DNS_TOKEN)
            } else {
                wrong("nxdomain", format!("it can read its catalog, but answers {name} with NXDOMAIN")).remedy(
                    "check that the name has a passing instance, that the agent's DNS token may read it, \
                     and that the agent has not formed a cluster of its own",
                )
            }
        })
    }
}

const DNS_TOKEN: &str =
    "give the agent a token with node:read and service:read, as acl.tokens.dns (acl.tokens.default before Consul 1.17)";

fn frozen() -> Finding {
    Finding::new(Standing::Silent, "frozen", "it is frozen: it accepts connections, but answers neither DNS nor HTTP")
        .remedy("look for a stopped process, or a host out of memory, CPU or disk; then restart the agent")
}

fn unreachable() -> Finding {
    Finding::new(Standing::Silent, "unreachable", "it cannot be reached: neither DNS nor HTTP gets through")
        .remedy("check that its host runs, the route to it, and firewalls")
}

pub fn no_servers(standing: Standing, detail: &str) -> Finding {
    Finding::new(standing, "no_servers", format!("it is a client that can reach no servers ({detail})"))
        .remedy("check that the servers run, the agent's retry_join and datacenter, and ports 8300 and 8301")
}

/// The datacenter in a name such as `web.service.dc1.consul`. Under another domain it cannot be told from the domain.
pub fn datacenter_in(name: &DomainName) -> Option<&str> {
    let label = name.as_str().strip_suffix(".consul")?.rsplit('.').next()?;
    let kinds = ["service", "node", "query", "addr", "connect", "ingress", "virtual", "dc", "peer", "ns", "ap", "sg"];
    (!kinds.contains(&label)).then_some(label)
}
