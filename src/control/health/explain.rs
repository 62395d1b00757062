//! Why a probe failed, in an operator's words: by what DNS shows, and better by what the agent's HTTP API says.

use std::{net::SocketAddr, slice, time::Duration};

use hickory_proto::op::ResponseCode::{NXDomain, Refused, ServFail};
use tokio::net::TcpStream;

use super::{
    election::Election,
    plan::ZonePlan,
    probe::{Failure, ProbeFault},
};
use crate::{
    backend::{Cause, Contact, Diagnosis, Health},
    consul::{AgentClient, ApiError},
    control::discovery::DatacenterReport,
    host::shortage::Resource,
    net::exchange::NoReply,
    policy::ZoneKind,
    text::excerpt,
};

const DNS_TOKEN: &str = "give the agent a token with node:read and service:read, as acl.tokens.dns (acl.tokens.default before Consul 1.17)";

/// The diagnosis of a round in which this host lacked what it takes to probe.
pub fn not_probed(lacking: Resource) -> Diagnosis {
    let reason = format!("it is not probed yet, as {lacking}");
    Diagnosis::new(Health::Unprobed, Cause::Unprobed, reason).remedy(lacking.remedy())
}

/// What a failed probe shows by itself.
pub fn by_dns(Failure { name, fault }: &Failure, contact: Contact) -> Diagnosis {
    let answers = |what: &str| format!("it answers {name} with {what}");
    let (cause, reason, remedy) = match fault {
        ProbeFault::NoReply(NoReply::Silence) if contact == Contact::Replied => (
            Cause::NoReply,
            format!("it did not answer {name} in time, though it answers other names"),
            "check that the name's datacenter can be reached, and that the backend is not overloaded",
        ),
        ProbeFault::NoReply(NoReply::Silence) => (
            Cause::NoReply,
            format!("it did not answer {name} in time"),
            "check that it runs, and that no firewall drops UDP to its DNS port",
        ),
        ProbeFault::NoReply(NoReply::PortClosed) => (
            Cause::PortClosed,
            "nothing listens on its DNS port".into(),
            "start it, or check the address and port that it listens on",
        ),
        ProbeFault::NoReply(NoReply::Unreachable(error)) => (
            Cause::Unreachable,
            format!("it cannot be reached: {error}"),
            "check its address, the route to it, and firewalls",
        ),
        ProbeFault::NoReply(NoReply::NotSent(lacking @ Resource::Permission)) => (
            Cause::Unreachable,
            format!("it cannot be asked: {lacking}"),
            lacking.remedy(),
        ),
        ProbeFault::NoReply(NoReply::NotSent(lacking)) => return not_probed(*lacking),
        ProbeFault::NoReply(NoReply::Garbage(_)) => (
            Cause::BadReply,
            answers("something that is not a reply to it"),
            "check that the address and port are a DNS server's",
        ),
        ProbeFault::NoAddress => (
            Cause::NoAddress,
            answers("no address"),
            "set zones.probe to a name that has an address",
        ),
        ProbeFault::Rcode(NXDomain) => (
            Cause::Nxdomain,
            answers("NXDOMAIN"),
            "set zones.probe to a name that always exists",
        ),
        ProbeFault::Rcode(ServFail) => (Cause::Servfail, answers("SERVFAIL"), "read its log"),
        ProbeFault::Rcode(Refused) => (
            Cause::Refused,
            answers("REFUSED"),
            "check that it serves this zone, and allows the gateway's address",
        ),
        ProbeFault::Rcode(other) => (
            Cause::BadReply,
            answers(&format!("the error \"{other}\"")),
            "read its log",
        ),
    };
    let health = if contact == Contact::Replied {
        Health::Wrong
    } else {
        Health::Silent
    };
    Diagnosis::new(health, cause, reason).remedy(remedy)
}

/// Like [`by_dns`], in a zone that does not use the API, where the remedy can only list what is likely.
pub fn without_api(failure: &Failure, contact: Contact, kind: ZoneKind) -> Diagnosis {
    let plain = by_dns(failure, contact);
    let likely = match &failure.fault {
        _ if kind != ZoneKind::Consul => return plain,
        ProbeFault::NoReply(NoReply::Silence) if contact == Contact::Silent => {
            "a cluster with no leader, a frozen agent, or a firewall"
        }
        ProbeFault::Rcode(ServFail) => {
            "a client with no servers, a deleted token, or the wrong datacenter or domain"
        }
        ProbeFault::Rcode(NXDomain) => {
            "ACLs that hide the name, a log being replayed, the wrong datacenter, or no passing instance"
        }
        _ => return plain,
    };
    plain.remedy(format!(
        "look for {likely}; with Consul's HTTP API, the gateway tells which"
    ))
}

/// The signs of life of an agent whose DNS is silent.
pub struct Liveness {
    accepts_connections: bool,
    is_responsive: bool,
    has_leader: Result<bool, ApiError>,
}

impl Liveness {
    pub async fn check(agent: &AgentClient, dns: SocketAddr, timeout: Duration) -> Self {
        let connect = tokio::time::timeout(timeout, TcpStream::connect(dns));
        let (connected, is_responsive, has_leader) = tokio::join!(
            connect,
            agent.is_responsive(timeout),
            agent.has_leader(timeout)
        );
        Self {
            accepts_connections: matches!(connected, Ok(Ok(_))),
            is_responsive,
            has_leader,
        }
    }

    /// For an agent whose API is as silent as its DNS.
    fn explain_silence(&self) -> Option<Diagnosis> {
        let (cause, reason, remedy) = match (self.accepts_connections, &self.has_leader) {
            (true, Err(ApiError::Timeout)) => (
                Cause::Frozen,
                "it is frozen: it accepts connections, but answers neither DNS nor HTTP",
                "look for a stopped process, or a host out of memory, CPU or disk; then restart the agent",
            ),
            (false, Err(ApiError::Timeout | ApiError::Unreachable(_))) => (
                Cause::Unreachable,
                "it cannot be reached: neither DNS nor HTTP gets through",
                "check that its host runs, the route to it, and firewalls",
            ),
            _ => return None,
        };
        Some(Diagnosis::new(Health::Silent, cause, reason).remedy(remedy))
    }
}

/// Asks an agent's API why its DNS fails a probe.
pub struct ApiExplainer<'a> {
    pub plan: &'a ZonePlan,
    pub address: SocketAddr,
    pub agent: &'a AgentClient,
    pub election: &'a mut Election,
}

impl ApiExplainer<'_> {
    fn timeout(&self) -> Duration {
        self.plan.health.timeout / 2
    }

    pub async fn explain(
        &mut self,
        failure: &Failure,
        contact: Contact,
        liveness: Option<Liveness>,
    ) -> Diagnosis {
        let mut plain = by_dns(failure, contact);
        let (is_silent, timeout) = (failure.fault == ProbeFault::SILENCE, self.timeout());
        let has_leader = match (&failure.fault, liveness) {
            _ if is_silent && contact == Contact::Replied => {
                return self.datacenter_fault(failure).await.unwrap_or(plain);
            }
            (_, Some(liveness)) if is_silent && !liveness.is_responsive => {
                return liveness.explain_silence().unwrap_or(plain);
            }
            (_, Some(liveness)) if is_silent => liveness.has_leader,
            (ProbeFault::Rcode(ServFail | NXDomain), _) => self.agent.has_leader(timeout).await,
            _ => return plain,
        };
        match has_leader {
            // NXDOMAIN means that a server was reached and read its catalog, leader or no leader.
            Ok(false) if failure.fault != ProbeFault::Rcode(NXDomain) => {
                self.election.explain(self.agent, plain.health, timeout).await
            }
            Ok(_) if is_silent => plain
                .remedy("its HTTP API works and names a leader: check for overload, and for a firewall on its DNS port"),
            Ok(_) => self.wrong_answer(failure).await.unwrap_or(plain),
            Err(ApiError::Status { code: 500, text }) => Diagnosis::no_servers(plain.health, &text),
            Err(ApiError::Timeout) if is_silent => Diagnosis::no_servers(plain.health, "its calls to them hang"),
            Err(error) => {
                plain.reason += &format!(", and its HTTP API {error}");
                plain
            }
        }
    }

    /// Whether the probe names a datacenter that the agent does not know, or cannot reach.
    async fn datacenter_fault(&self, failure: &Failure) -> Option<Diagnosis> {
        let wanted = self.plan.datacenter_in(&failure.name)?;
        let known = self.agent.datacenters(self.timeout()).await.ok()?;
        // The agent's own datacenter comes first.
        let own = known.first()?;
        if own.eq_ignore_ascii_case(&wanted) {
            return None;
        }
        if !known.iter().any(|name| name.eq_ignore_ascii_case(&wanted)) {
            return Some(Diagnosis::wrong_datacenter(&excerpt(own), &wanted));
        }
        let Ok(Some(why)) = self.agent.datacenter_outage(&wanted, self.timeout()).await else {
            return None;
        };
        let reason = format!("it cannot reach datacenter {wanted} ({why})");
        let diagnosis = Diagnosis::new(Health::Wrong, Cause::DatacenterUnreachable, reason);
        Some(diagnosis.remedy(DatacenterReport::REMEDY))
    }

    async fn wrong_answer(&self, failure: &Failure) -> Option<Diagnosis> {
        if let found @ Some(_) = self.datacenter_fault(failure).await {
            return found;
        }
        let (Failure { name, fault }, timeout) = (failure, self.timeout());
        let wrong = |cause, reason: String, remedy: &str| {
            Some(Diagnosis::new(Health::Wrong, cause, reason).remedy(remedy))
        };
        // DNS may have a token of its own, so only DNS can show what it may read. Every cluster has its servers.
        let probe = slice::from_ref(self.plan.local_servers.as_ref()?);
        let servers = self
            .plan
            .prober
            .run(probe, self.plan.kind, self.address, timeout)
            .await;
        if servers.failures.is_empty() && *fault == ProbeFault::Rcode(NXDomain) {
            let remedy = "check that the name has a passing instance, that the agent's DNS token may read it, \
                          and that the agent has not formed a cluster of its own";
            return wrong(
                Cause::Nxdomain,
                format!("it can read its catalog, but answers {name} with NXDOMAIN"),
                remedy,
            );
        }
        if servers.most_telling_failure()?.fault != *fault {
            return None;
        }
        // With no token the API uses the agent's default one.
        let by_default = self.agent.without_token().server_health(timeout).await;
        if *fault == ProbeFault::Rcode(ServFail) {
            let Err(ApiError::Denied(text)) = by_default else {
                return None;
            };
            let reason = format!(
                "it is blinded by ACLs: Consul rejects the token that is its default ({text}), and its DNS fails"
            );
            return wrong(Cause::AclDenied, reason, DNS_TOKEN);
        }
        if let Ok(listed) = self.agent.server_health(timeout).await
            && !listed.body.is_empty()
            && !listed.body.iter().any(|server| server.is_passing())
        {
            let reason = format!(
                "it answers {name} with NXDOMAIN, and every server is in maintenance or fails a check"
            );
            return wrong(
                Cause::Nxdomain,
                reason,
                "run `consul maint -disable` on a server, or fix its checks",
            );
        }
        let is_hidden_by_default = by_default.is_ok_and(|servers| servers.body.is_empty());
        if is_hidden_by_default || self.agent.has_acls(timeout).await == Ok(true) {
            return wrong(
                Cause::AclDenied,
                format!("it is blinded by ACLs: it answers {name} with NXDOMAIN"),
                DNS_TOKEN,
            );
        }
        None
    }
}
