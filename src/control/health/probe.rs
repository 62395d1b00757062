//! The DNS question that decides whether a backend is right.

use std::{net::SocketAddr, time::Duration};

use futures_util::future::join_all;
use hickory_proto::{
    op::{Message, ResponseCode},
    rr::RecordType,
};
use tokio::time::Instant;

use crate::{
    backend::Contact,
    config::ZoneConfig,
    host::shortage::Resource,
    net::{
        coalesce::Coalescer,
        exchange::{self, NoReply, rejects_the_form},
    },
    policy::{
        DomainName, ZoneKind,
        consul_name::{self, ConsulName, servers_name},
    },
    wire::{Question, Trail},
};

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Probe {
    /// The name must resolve to an address.
    Address(DomainName),
    /// The name of Consul's servers must resolve. After an error the other names are tried, since the domain is a guess.
    Servers(DomainName, Vec<DomainName>),
    /// The zone's SOA must get NOERROR or NXDOMAIN.
    Apex(DomainName),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ProbeFault {
    NoReply(NoReply),
    Rcode(ResponseCode),
    NoAddress,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Failure {
    pub name: DomainName,
    pub fault: ProbeFault,
}

/// What all of a zone's probes showed.
#[derive(Debug, Clone)]
pub struct Probed {
    /// The time of the slowest probe that passed.
    pub slowest: Duration,
    pub failures: Vec<Failure>,
    pub contact: Contact,
    /// Whether the backend understands EDNS, if its replies showed that.
    pub edns: Option<bool>,
}

impl Probed {
    pub fn most_telling_failure(&self) -> Option<&Failure> {
        self.failures
            .iter()
            .min_by_key(|failure| failure.fault.contact())
    }
}

/// One probe's questions to one backend.
struct Conversation {
    backend: SocketAddr,
    kind: ZoneKind,
    deadline: Instant,
    edns: Option<bool>,
}

/// Zones share a probe only if all of this is equal.
#[derive(Clone, PartialEq, Eq, Hash)]
struct ProbeRequest {
    probe: Probe,
    kind: ZoneKind,
    backend: SocketAddr,
    limit: Duration,
}

#[derive(Clone)]
struct ProbeResult {
    /// The time that the probe took, or its failure.
    outcome: Result<Duration, Failure>,
    edns: Option<bool>,
}

impl ProbeRequest {
    async fn send(self) -> ProbeResult {
        let started = Instant::now();
        let mut conversation = Conversation {
            backend: self.backend,
            kind: self.kind,
            deadline: started + self.limit,
            edns: None,
        };
        let outcome = self.probe.send(&mut conversation).await;
        ProbeResult {
            outcome: outcome.map(|()| started.elapsed()),
            edns: conversation.edns,
        }
    }
}

impl ProbeFault {
    pub const SILENCE: Self = Self::NoReply(NoReply::Silence);

    fn contact(&self) -> Contact {
        match self {
            Self::NoReply(NoReply::PortClosed) => Contact::PortClosed,
            Self::NoReply(NoReply::Silence | NoReply::Unreachable(_)) => Contact::Silent,
            // A rule can bar one backend for good, and queries must then go to the others.
            Self::NoReply(NoReply::NotSent(Resource::Permission)) => Contact::Silent,
            Self::NoReply(NoReply::NotSent(_)) => Contact::Unknown,
            Self::NoReply(NoReply::Garbage(_)) | Self::Rcode(_) | Self::NoAddress => {
                Contact::Replied
            }
        }
    }
}

/// Sends probes. Zones that want the same one at the same moment share it.
#[derive(Default)]
pub struct Prober(Coalescer<ProbeRequest, ProbeResult>);

impl Prober {
    /// Sends the probes at once.
    pub async fn run(
        &self,
        probes: &[Probe],
        kind: ZoneKind,
        backend: SocketAddr,
        limit: Duration,
    ) -> Probed {
        let send = |probe: &Probe| {
            let request = ProbeRequest {
                probe: probe.clone(),
                kind,
                backend,
                limit,
            };
            self.0.run(request.clone(), move |joinable| async move {
                // A round that begins later needs a later probe.
                drop(joinable);
                request.send().await
            })
        };
        let mut probed = Probed {
            slowest: Duration::ZERO,
            failures: Vec::new(),
            contact: Contact::Unknown,
            edns: None,
        };
        for ProbeResult { outcome, edns } in join_all(probes.iter().map(send)).await {
            let contact = match &outcome {
                Ok(_) => Contact::Replied,
                Err(failure) => failure.fault.contact(),
            };
            probed.contact = probed.contact.min(contact);
            if let Some(edns) = edns {
                *probed.edns.get_or_insert(true) &= edns;
            }
            match outcome {
                Ok(time) => probed.slowest = probed.slowest.max(time),
                Err(failure) => probed.failures.push(failure),
            }
        }
        probed
    }
}

impl Probe {
    /// The zone's configured probes, or its kind's default. `zones` are all that are configured.
    pub fn for_zone(zone: &ZoneConfig, zones: &[ZoneConfig]) -> Vec<Self> {
        match zone.kind {
            _ if !zone.probe.is_empty() => zone.probe.iter().cloned().map(Self::Address).collect(),
            ZoneKind::Consul => vec![Self::of_servers(zone, zones)],
            ZoneKind::Dns => vec![Self::Apex(zone.name.clone())],
        }
    }

    /// A probe that any working agent passes, even while the zone's datacenter cannot be reached.
    pub fn of_local_servers(zone: &ZoneConfig, zones: &[ZoneConfig]) -> Self {
        let top_label = zone.name.as_str().rsplit('.').next().unwrap_or_default();
        match top_label.parse::<DomainName>() {
            Ok(top) if top.as_str() == "consul" => Self::Servers(servers_name(&top), Vec::new()),
            _ => Self::of_servers(zone, zones),
        }
    }

    fn of_servers(zone: &ZoneConfig, zones: &[ZoneConfig]) -> Self {
        let own = servers_name(&zone.name);
        if !shows_domain(zone) {
            return match nearest_forward_zone(zone, zones) {
                Some(nearest) if has_custom_domain(nearest) => {
                    Self::Servers(servers_name(&nearest.name), vec![own])
                }
                _ => Self::Servers(own, Vec::new()),
            };
        }
        let mut others = Vec::new();
        if has_custom_domain(zone) {
            others.extend(shorter_domains(&zone.name).iter().map(servers_name));
            others.retain(|other| *other != own);
        }
        Self::Servers(own, others)
    }

    fn name(&self) -> &DomainName {
        let (Self::Address(name) | Self::Servers(name, _) | Self::Apex(name)) = self;
        name
    }

    async fn send(&self, conversation: &mut Conversation) -> Result<(), Failure> {
        let Err(fault) = self.judge(self.name(), conversation).await else {
            return Ok(());
        };
        if let (Self::Servers(_, others), ProbeFault::Rcode(_)) = (self, &fault) {
            for other in others {
                if self.judge(other, conversation).await.is_ok() {
                    return Ok(());
                }
            }
        }
        Err(Failure {
            name: self.name().clone(),
            fault,
        })
    }

    async fn judge(
        &self,
        name: &DomainName,
        conversation: &mut Conversation,
    ) -> Result<(), ProbeFault> {
        let is_apex = matches!(self, Self::Apex(_));
        let record_types: &[RecordType] = if is_apex {
            &[RecordType::SOA]
        } else {
            &[RecordType::A, RecordType::AAAA]
        };
        for &record_type in record_types {
            let reply = match conversation.ask(name, record_type).await {
                Err(NoReply::Silence) if record_type == RecordType::AAAA => break,
                reply => reply.map_err(ProbeFault::NoReply)?,
            };
            match reply.metadata.response_code {
                ResponseCode::NoError | ResponseCode::NXDomain if is_apex => return Ok(()),
                ResponseCode::NoError if has_address(&reply) => return Ok(()),
                ResponseCode::NoError => {}
                rcode => return Err(ProbeFault::Rcode(rcode)),
            }
        }
        Err(ProbeFault::NoAddress)
    }
}

/// Whether Consul's domain can be told from the zone's name, which a reverse zone's does not allow.
fn shows_domain(zone: &ZoneConfig) -> bool {
    consul_name::domain(zone.name.wire()).is_some()
}

fn has_custom_domain(zone: &ZoneConfig) -> bool {
    let name = zone.name.as_str();
    shows_domain(zone) && !name.ends_with(".consul") && name != "consul"
}

/// The Consul zone from which a reverse zone takes its domain: at best a zone with the same agents.
fn nearest_forward_zone<'a>(zone: &ZoneConfig, zones: &'a [ZoneConfig]) -> Option<&'a ZoneConfig> {
    let shares_agents = |other: &ZoneConfig| {
        other
            .backends
            .iter()
            .any(|backend| zone.backends.contains(backend))
    };
    zones
        .iter()
        .filter(|other| other.kind == ZoneKind::Consul && shows_domain(other))
        .min_by_key(|other| (!shares_agents(other), has_custom_domain(other)))
}

/// The parents of a zone that may be Consul's domain. Under a custom domain, `east.peer` may name a peer or be part
/// of the domain.
fn shorter_domains(zone: &DomainName) -> Vec<DomainName> {
    let has_scope = |name: ConsulName| {
        name.peer().is_some()
            || name.namespace().is_some()
            || name.partition().is_some()
            || name.sameness_group().is_some()
    };
    let text = zone.as_str();
    text.match_indices('.')
        .filter_map(|(dot, _)| text[dot + 1..].parse::<DomainName>().ok())
        .filter(|parent| ConsulName::parse(zone.wire(), parent.wire()).is_some_and(has_scope))
        .collect()
}

impl Conversation {
    /// Asks as the workers do, or a backend that chokes on that form would look good while every query fails.
    async fn ask(
        &mut self,
        name: &DomainName,
        record_type: RecordType,
    ) -> Result<Message, NoReply> {
        let mut bytes = Vec::new();
        let trail = Trail::extended(&[], rand::random()).unwrap_or_default();
        Question::new(name.wire(), record_type.into()).write(
            &mut bytes,
            rand::random(),
            self.kind.udp_size(),
            &trail,
        );
        let mut query = Message::from_vec(&bytes).map_err(std::io::Error::other)?;
        let reply = self.exchange(&query).await?;
        // RFC 6891 section 7. Consul is not asked again, since without EDNS it gives three records at most.
        if !rejects_the_form(&reply) || self.kind == ZoneKind::Consul {
            self.edns.get_or_insert(true);
            return Ok(reply);
        }
        query.edns = None;
        query.metadata.authentic_data = false;
        let reply = self.exchange(&query).await?;
        if !rejects_the_form(&reply) {
            self.edns = Some(false);
        }
        Ok(reply)
    }

    async fn exchange(&self, query: &Message) -> Result<Message, NoReply> {
        let (reply, _) = exchange::over_udp(self.backend, query, self.deadline).await?;
        if reply.metadata.truncation && reply.answers.is_empty() {
            return exchange::over_tcp(self.backend, query, self.deadline).await;
        }
        Ok(reply)
    }
}

fn has_address(reply: &Message) -> bool {
    reply
        .answers
        .iter()
        .filter_map(|record| record.data.ip_addr())
        .any(|ip| !ip.to_canonical().is_unspecified())
}

#[cfg(test)]
mod tests {
    use std::iter;

    use super::*;

    /// The names that the first zone's default probe tries, without `consul.service.`.
    fn default_probe(zones: &[&str]) -> String {
        let zone = |name: &&str| ZoneConfig {
            name: name.parse().unwrap(),
            ..ZoneConfig::default()
        };
        let zones: Vec<_> = zones.iter().map(zone).collect();
        let Probe::Servers(first, others) = Probe::of_servers(&zones[0], &zones) else {
            panic!("another probe")
        };
        let names = iter::once(first)
            .chain(others)
            .map(|name| name.as_str().replace("consul.service.", ""));
        names.collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn the_default_probe_suits_the_zone() {
        for (zones, expected) in [
            (&["service.dc1.consul"][..], "dc1.consul"),
            (&["east.peer.consul"], "consul"),
            (&["."], "consul"),
            (&["10.in-addr.arpa", "dc2.consul"], "consul"),
            (&["10.in-addr.arpa", "lon", "consul"], "consul"),
            (&["10.in-addr.arpa", "service.lon"], "lon consul"),
            (&["sd.example.com"], "sd.example.com"),
            (&["team.ns.lon"], "team.ns.lon lon"),
        ] {
            assert_eq!(default_probe(zones), expected, "{zones:?}");
        }
    }
}
