//! Follows one question to every backend, the store, Consul's catalog and the gateway, and says what is wrong.
//!
//! A running gateway does this itself, with its own token and its own view of the network. Without one, the command does.

mod catalog;
mod diagnosis;
mod exchange;
mod route;
mod subject;

use std::{
    cmp::Reverse,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::{Duration, Instant},
};

use futures_util::future::{OptionFuture, join_all};
use hickory_proto::{
    op::{Edns, Message, Query},
    rr::Name,
};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

pub use self::exchange::{Answer, Exchange, ExtendedError};
use self::{catalog::Catalog, route::NameRoute};
use crate::{
    backend::{BackendReport, BackendState},
    config::Config,
    control::{
        Gateway,
        health::{self, ZoneReport},
        snapshot,
    },
    engine::{Freshness, Transport},
    observe::{Finding, Snapshot},
    policy::{AccessList, DomainName, Policy, ZoneKind},
    text::{name_text, parse_name, type_text, wire_name},
    wire,
};

const UDP_SIZE: u16 = 1232;
/// A zone's deadline is the time limit for each exchange, up to this.
const MAX_TIME_LIMIT: Duration = Duration::from_secs(8);
/// The gateway may use its whole deadline, and its SERVFAIL is still worth having.
const GATEWAY_GRACE: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Question {
    /// As `dig` would read it.
    pub name: String,
    pub qtype: u16,
    /// Whom the gateway is to take the query as coming from.
    pub client: Option<IpAddr>,
}

/// The output of `dnsgate trace --json`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Trace {
    pub name: String,
    #[serde(rename = "type")]
    pub qtype: String,
    pub zone: Option<DomainName>,
    pub backends: Vec<BackendTrace>,
    /// What was stored before this trace asked the gateway.
    pub stored: Option<TracedStored>,
    pub gateway: Exchange,
    /// An alias, a fixed record or a fallback makes the gateway's answer differ from the backends'.
    #[serde(default)]
    pub rewritten: bool,
    pub diagnosis: Vec<Finding>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct BackendTrace {
    pub address: SocketAddr,
    pub state: BackendState,
    #[serde(flatten)]
    pub exchange: Exchange,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct TracedStored {
    pub answer: Answer,
    pub age_seconds: f64,
    /// Whether it would be served now, rather than only in an outage.
    pub fresh: bool,
    /// The answer is fresh only because the watched catalog has not changed since.
    #[serde(default)]
    pub watched: bool,
}

impl Question {
    pub fn query(&self) -> Result<Message, String> {
        let name = Name::from_labels(parse_name(&self.name)?.iter().map(Vec::as_slice))
            .map_err(|e| e.to_string())?;
        let mut query = Message::query();
        query.metadata.recursion_desired = true;
        query.add_query(Query::query(name, self.qtype.into()));
        query.edns.insert(Edns::new()).set_max_payload(UDP_SIZE);
        Ok(query)
    }
}

impl Trace {
    pub async fn inside(gateway: &Gateway, question: &Question) -> Result<Self, String> {
        let snapshot = Snapshot::take(gateway).await;
        let policy = gateway.policy.borrow().clone();
        let inquiry = Inquiry::new(&snapshot.config, &policy, question)?;
        let store = timeout(GATEWAY_GRACE, gateway.workers.store())
            .await
            .ok()
            .flatten();
        let stored = store.and_then(|store| {
            let stored = store.newest(
                &inquiry.route.name,
                question.qtype,
                std::time::Instant::now(),
            )?;
            let answer = Answer::decode(&stored.message).ok()?;
            Some(TracedStored {
                answer,
                age_seconds: stored.age.as_secs_f64(),
                fresh: stored.freshness != Freshness::LastGood,
                watched: stored.freshness == Freshness::Watched,
            })
        });
        let query = inquiry.query.to_vec().map_err(|error| error.to_string())?;
        let client = SocketAddr::new(inquiry.client(), 0);
        let resolve = async {
            let started = Instant::now();
            // As TCP, for the whole answer.
            let reply = gateway.workers.resolve(query, client, Transport::Tcp);
            let reply = timeout(inquiry.time_limit() + GATEWAY_GRACE, reply)
                .await
                .ok()
                .flatten();
            Exchange::finished(
                started,
                reply
                    .ok_or_else(|| "no reply".into())
                    .and_then(|bytes| Answer::decode(&bytes)),
            )
        };
        let mut trace = inquiry.run(&snapshot.zones, stored, resolve).await;
        trace.diagnosis.extend(diagnosis::of_host(&snapshot));
        Ok(trace.sorted())
    }

    /// Probes the configured backends itself, and asks whatever listens at the gateway's address.
    pub async fn outside(config: &Config, question: &Question) -> anyhow::Result<Self> {
        let policy = snapshot::policy(config, &[]);
        let inquiry = Inquiry::new(config, &policy, question).map_err(anyhow::Error::msg)?;
        let surveyed = Config {
            zones: inquiry.route.zone.cloned().into_iter().collect(),
            ..config.clone()
        };
        // A token that this user cannot read is reported by the catalog lookup; DNS can still be asked.
        let plan = health::Plan::new(&surveyed)?;
        let reports = health::survey(plan).await;
        let listener = config.server.listen.first().copied().map(reachable);
        let listener = listener.ok_or_else(|| anyhow::anyhow!("server.listen is empty"))?;
        let resolve = async {
            let mut exchange = Exchange::with(
                listener,
                ZoneKind::Dns,
                &inquiry.query,
                inquiry.time_limit() + GATEWAY_GRACE,
            )
            .await;
            exchange.error = exchange.error.map(|why| format!("{listener}: {why}"));
            exchange
        };
        Ok(inquiry.run(&reports, None, resolve).await.sorted())
    }

    /// The answer that the others are compared with: the commonest among the most trusted backends.
    pub fn consensus(&self) -> Option<&Answer> {
        let answers = || {
            self.backends
                .iter()
                .filter_map(|b| Some((b.state, b.exchange.answer.as_ref()?)))
        };
        let rank = |&(state, answer): &(BackendState, &Answer)| {
            let votes = answers()
                .filter(|&(other_state, other)| other_state == state && other.agrees_with(answer));
            (
                answer.is_definite(),
                Reverse(state),
                votes.count(),
                answer.records.len(),
            )
        };
        answers().rev().max_by_key(rank).map(|(_, answer)| answer)
    }

    /// The verdict stays first, and the gravest findings follow it.
    fn sorted(mut self) -> Self {
        if let Some((_, findings)) = self.diagnosis.split_first_mut() {
            findings.sort_by_key(|finding| finding.severity);
        }
        self
    }
}

/// A question, and the zone that it falls in.
struct Inquiry<'a> {
    config: &'a Config,
    question: &'a Question,
    query: Message,
    route: NameRoute<'a>,
}

impl<'a> Inquiry<'a> {
    fn new(config: &'a Config, policy: &'a Policy, question: &'a Question) -> Result<Self, String> {
        let name = wire_name(&parse_name(&question.name)?);
        let route = NameRoute::of(&name, question.qtype, config, policy)?;
        Ok(Self {
            config,
            question,
            query: question.query()?,
            route,
        })
    }

    /// Unless one is given, loopback, or else the first address that the allow lists admit.
    fn client(&self) -> IpAddr {
        let of_zone = self.route.zone.and_then(|zone| zone.allow.as_ref());
        let lists: Vec<_> = of_zone
            .into_iter()
            .chain([&self.config.server.allow])
            .collect();
        let loopback = IpAddr::from(Ipv4Addr::LOCALHOST);
        let mut candidates = [loopback].into_iter().chain(
            lists
                .iter()
                .copied()
                .flatten()
                .map(|network| network.addr()),
        );
        let admitted = candidates.find(|&address| {
            lists
                .iter()
                .all(|list| AccessList::new(list).contains(address))
        });
        self.question.client.or(admitted).unwrap_or(loopback)
    }

    fn time_limit(&self) -> Duration {
        self.route
            .zone
            .map_or(Duration::ZERO, |zone| zone.deadline.min(MAX_TIME_LIMIT))
    }

    async fn run(
        &self,
        reports: &[ZoneReport],
        stored: Option<TracedStored>,
        gateway: impl Future<Output = Exchange>,
    ) -> Trace {
        let NameRoute { name, zone, .. } = &self.route;
        let report = reports
            .iter()
            .find(|report| zone.is_some_and(|zone| zone.name == report.name));
        let members = report.map_or(&[][..], |report| &report.backends);
        let kind = zone.map(|zone| zone.kind).unwrap_or_default();
        let mut query = self.query.clone();
        query.queries[0].name = Name::from_labels(wire::labels(name)).unwrap_or_default();
        let ask = |backend: &BackendReport| {
            let (address, state, query) = (backend.address, backend.state(), &query);
            async move {
                BackendTrace {
                    address,
                    state,
                    exchange: Exchange::with(address, kind, query, self.time_limit()).await,
                }
            }
        };
        let catalog = OptionFuture::from(zone.map(|zone| Catalog::look_up(zone, report, name)));
        let (backends, gateway, catalog) =
            tokio::join!(join_all(members.iter().map(ask)), gateway, catalog);
        let mut trace = Trace {
            name: name_text(self.query.queries[0].name.to_lowercase().iter()),
            qtype: type_text(self.question.qtype),
            zone: zone.map(|zone| zone.name.clone()),
            backends,
            stored,
            gateway,
            rewritten: false,
            diagnosis: Vec::new(),
        };
        trace.rewritten = self.route.changes_answer(&trace);
        let explanation = catalog
            .flatten()
            .and_then(|catalog| catalog.explain(trace.consensus()));
        trace.diagnosis = diagnosis::of_answers(&trace, self, reports, explanation);
        trace
    }
}

/// Where a listener can be reached from this host.
pub fn reachable(listener: SocketAddr) -> SocketAddr {
    match listener.ip() {
        ip if !ip.is_unspecified() => listener,
        IpAddr::V4(_) => (Ipv4Addr::LOCALHOST, listener.port()).into(),
        IpAddr::V6(_) => (Ipv6Addr::LOCALHOST, listener.port()).into(),
    }
}
