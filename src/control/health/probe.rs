//! The DNS question that decides whether a backend is right.

use std::{iter, net::SocketAddr, time::Duration};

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
    /// The name of Consul's servers must. If it gets an error the others are tried, since the domain is a guess.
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
    /// The time that the slowest of those that passed took.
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

/// The time that one probe took, or its failure, and whether the backend understands EDNS.
type ProbeResult = (Result<Duration, Failure>, Option<bool>);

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
pub struct Prober(Coalescer<(Probe, ZoneKind, SocketAddr, Duration), ProbeResult>);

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
            let probe = probe.clone();
            self.0.run(
                (probe.clone(), kind, backend, limit),
                move |joinable| async move {
                    drop(joinable);
                    let started = Instant::now();
                    let mut conversation = Conversation {
                        backend,
                        kind,
                        deadline: started + limit,
                        edns: None,
                    };
                    (
                        probe
                            .send(&mut conversation)
                            .await
                            .map(|()| started.elapsed()),
                        conversation.edns,
                    )
                },
            )
        };
        let mut probed = Probed {
            slowest: Duration::ZERO,
            failures: Vec::new(),
            contact: Contact::Unknown,
            edns: None,
        };
        for (result, edns) in join_all(probes.iter().map(send)).await {
            let contact = result
                .as_ref()
                .map_or_else(|failure| failure.fault.contact(), |_| Contact::Replied);
            probed.contact = probed.contact.min(contact);
            probed.edns = probed.edns.into_iter().chain(edns).min();
            match result {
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
        match zone
            .name
            .as_str()
            .rsplit('.')
            .next()
            .and_then(|top| top.parse::<DomainName>().ok())
        {
            Some(top) if top.as_str() == "consul" => Self::Servers(servers_name(&top), Vec::new()),
            _ => Self::of_servers(zone, zones),
        }
    }

    fn of_servers(zone: &ZoneConfig, zones: &[ZoneConfig]) -> Self {
        let (own, name) = (servers_name(&zone.name), zone.name.wire());
        let has_custom_domain = |zone: &&ZoneConfig| {
            consul_name::domain(zone.name.wire()).is_some()
                && !zone.name.as_str().ends_with(".consul")
                && zone.name.as_str() != "consul"
        };
        if consul_name::domain(name).is_none() {
            // A reverse zone shows no domain, so it takes that of a zone beside it, best one with the same agents.
            let beside = zones.iter().filter(|other| other.kind == ZoneKind::Consul);
            let beside = beside.filter(|other| consul_name::domain(other.name.wire()).is_some());
            let shares_agents =
                |other: &ZoneConfig| other.backends.iter().any(|one| zone.backends.contains(one));
            let nearest =
                beside.min_by_key(|other| (!shares_agents(other), has_custom_domain(other)));
            return match nearest.filter(has_custom_domain) {
                Some(nearest) => Self::Servers(servers_name(&nearest.name), vec![own]),
                None => Self::Servers(own, Vec::new()),
            };
        }
        // Under a custom domain, `east.peer` may name a peer or be part of the domain.
        let text = zone.name.as_str();
        let parents = text
            .match_indices('.')
            .filter_map(|(dot, _)| text[dot + 1..].parse::<DomainName>().ok());
        let selects = |name: ConsulName| {
            [
                name.peer(),
                name.namespace(),
                name.partition(),
                name.sameness_group(),
            ]
            .iter()
            .any(Option::is_some)
        };
        let domains =
            parents.filter(|parent| ConsulName::parse(name, parent.wire()).is_some_and(selects));
        let others = domains
            .filter(|_| has_custom_domain(&zone))
            .map(|domain| servers_name(&domain));
        Self::Servers(own.clone(), others.filter(|other| *other != own).collect())
    }

    fn name(&self) -> &DomainName {
        let (Self::Address(name) | Self::Servers(name, _) | Self::Apex(name)) = self;
        name
    }

    async fn send(&self, conversation: &mut Conversation) -> Result<(), Failure> {
        let mut verdict = self.judge(self.name(), conversation).await;
        if let (Self::Servers(_, others), Err(ProbeFault::Rcode(_))) = (self, &verdict) {
            for other in others {
                if verdict.is_err() && self.judge(other, conversation).await.is_ok() {
                    verdict = Ok(());
                }
            }
        }
        verdict.map_err(|fault| Failure {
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
        let first = if is_apex {
            RecordType::SOA
        } else {
            RecordType::A
        };
        for record_type in iter::once(first).chain((!is_apex).then_some(RecordType::AAAA)) {
            let reply = match conversation.ask(name, record_type).await {
                Err(NoReply::Silence) if record_type != first => break,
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

impl Conversation {
    /// Asks as the workers do, or a backend that chokes on that form would look good while every query fails.
    async fn ask(
        &mut self,
        name: &DomainName,
        record_type: RecordType,
    ) -> Result<Message, NoReply> {
        let (mut bytes, trail) = (
            Vec::new(),
            Trail::extended(&[], rand::random()).unwrap_or_default(),
        );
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
        (query.edns, query.metadata.authentic_data) = (None, false);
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
