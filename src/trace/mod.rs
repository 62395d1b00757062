//! Follows one question to every backend, the store, Consul's catalog and the gateway, and says what is wrong.
//!
//! A trace routes the name as the gateway would (`route`), and notes the stored answer. It then asks the zone's
//! backends and the gateway (`exchange`) and Consul's HTTP API (`catalog`), all at once. `diagnosis` turns the
//! replies into a verdict and findings.
//!
//! A running gateway makes the trace itself, with its own token and its own view of the network. If none is running,
//! the command makes it.

mod catalog;
mod diagnosis;
mod exchange;
mod route;
mod subject;

use std::{
    cmp::Reverse,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use hickory_proto::{
    op::{Edns, Message, Query},
    rr::Name,
};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

pub use self::exchange::{AnswerSummary, Exchange, ExtendedErrorText};
use self::{catalog::Catalog, route::NameRoute};
use crate::{
    backend::{BackendReport, BackendState},
    config::{Config, ZoneConfig},
    control::{
        Gateway,
        health::{self, ZoneReport},
        worker_policy,
    },
    engine::{Freshness, Transport},
    host::reachable,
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
pub struct TraceRequest {
    /// The name in text form, with `dig`'s escapes.
    pub name: String,
    pub qtype: u16,
    /// The address that the gateway is to treat as the query's source.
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
    pub answer: AnswerSummary,
    pub age_seconds: f64,
    /// Whether the answer would be served now, rather than only in an outage.
    pub fresh: bool,
    /// The answer is fresh only because the watched catalog has not changed since.
    pub watched: bool,
}

impl TraceRequest {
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
    /// Traces within a running gateway, by its own probes, store and workers.
    pub async fn inside(gateway: &Gateway, question: &TraceRequest) -> Result<Self, String> {
        let snapshot = Snapshot::take(gateway).await;
        let policy = gateway.policy.borrow().clone();
        let inquiry = Inquiry::new(&snapshot.config, &policy, question)?;
        let stored = inquiry.stored_answer(gateway).await;
        let query = inquiry.query.to_vec().map_err(|error| error.to_string())?;
        let ask_gateway = inquiry.ask_workers(gateway, query);
        let mut trace = inquiry.run(&snapshot.zones, stored, ask_gateway).await;
        trace.diagnosis.extend(diagnosis::of_host(&snapshot));
        Ok(trace.sorted())
    }

    /// Probes the configured backends itself, and asks whatever listens at the gateway's address.
    pub async fn outside(config: &Config, question: &TraceRequest) -> anyhow::Result<Self> {
        let policy = worker_policy::build(config, &[]);
        let inquiry = Inquiry::new(config, &policy, question).map_err(anyhow::Error::msg)?;
        let surveyed = Config {
            zones: inquiry.route.zone.cloned().into_iter().collect(),
            ..config.clone()
        };
        // A token that this user cannot read is reported by the catalog lookup; DNS can still be asked.
        let plan = health::Plan::new(&surveyed)?;
        let reports = health::survey(plan).await;
        let Some(&listener) = config.server.listen.first() else {
            anyhow::bail!("server.listen is empty");
        };
        let ask_gateway = inquiry.ask_listener(reachable(listener));
        Ok(inquiry.run(&reports, None, ask_gateway).await.sorted())
    }

    /// The answer that the others are compared with: the commonest among the most trusted backends.
    pub fn consensus(&self) -> Option<&AnswerSummary> {
        let mut answers = Vec::new();
        for backend in &self.backends {
            if let Some(answer) = &backend.exchange.answer {
                answers.push((backend.state, answer));
            }
        }
        let votes = |state: BackendState, answer: &AnswerSummary| {
            answers
                .iter()
                .filter(|(other_state, other)| *other_state == state && other.agrees_with(answer))
                .count()
        };
        // `max_by_key` takes the last of equals, and the first backend is to win a tie.
        let &(_, best) = answers.iter().rev().max_by_key(|&&(state, answer)| {
            (
                answer.is_definite(),
                Reverse(state),
                votes(state, answer),
                answer.records.len(),
            )
        })?;
        Some(best)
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
    question: &'a TraceRequest,
    query: Message,
    route: NameRoute<'a>,
}

impl<'a> Inquiry<'a> {
    fn new(
        config: &'a Config,
        policy: &'a Policy,
        question: &'a TraceRequest,
    ) -> Result<Self, String> {
        let name = wire_name(&parse_name(&question.name)?);
        let route = NameRoute::of(&name, question.qtype, config, policy)?;
        Ok(Self {
            config,
            question,
            query: question.query()?,
            route,
        })
    }

    /// The query's source: the client that was named, or else an address that the allow lists admit, loopback first.
    fn client(&self) -> IpAddr {
        if let Some(client) = self.question.client {
            return client;
        }
        let mut allow_lists = Vec::new();
        if let Some(zone) = self.route.zone
            && let Some(allow) = &zone.allow
        {
            allow_lists.push(allow);
        }
        allow_lists.push(&self.config.server.allow);
        let is_admitted = |address: IpAddr| {
            allow_lists
                .iter()
                .all(|list| AccessList::new(list).contains(address))
        };
        let loopback = IpAddr::from(Ipv4Addr::LOCALHOST);
        if is_admitted(loopback) {
            return loopback;
        }
        for network in allow_lists.iter().copied().flatten() {
            if is_admitted(network.addr()) {
                return network.addr();
            }
        }
        loopback
    }

    fn time_limit(&self) -> Duration {
        match self.route.zone {
            Some(zone) => zone.deadline.min(MAX_TIME_LIMIT),
            None => Duration::ZERO,
        }
    }

    async fn stored_answer(&self, gateway: &Gateway) -> Option<TracedStored> {
        let Ok(Some(store)) = timeout(GATEWAY_GRACE, gateway.workers.store()).await else {
            return None;
        };
        let stored = store.newest(&self.route.name, self.question.qtype, Instant::now())?;
        Some(TracedStored {
            answer: AnswerSummary::decode(&stored.message).ok()?,
            age_seconds: stored.age.as_secs_f64(),
            fresh: stored.freshness != Freshness::LastGood,
            watched: stored.freshness == Freshness::Watched,
        })
    }

    /// Hands the query to a worker as if it had come over TCP, so that the answer is whole.
    async fn ask_workers(&self, gateway: &Gateway, query: Vec<u8>) -> Exchange {
        let client = SocketAddr::new(self.client(), 0);
        let started = Instant::now();
        let reply = gateway.workers.resolve(query, client, Transport::Tcp);
        let answer = match timeout(self.time_limit() + GATEWAY_GRACE, reply).await {
            Ok(Some(bytes)) => AnswerSummary::decode(&bytes),
            Ok(None) | Err(_) => Err("no reply".into()),
        };
        Exchange::finished(started, answer)
    }

    async fn ask_listener(&self, listener: SocketAddr) -> Exchange {
        let time_limit = self.time_limit() + GATEWAY_GRACE;
        let mut exchange = Exchange::ask(listener, ZoneKind::Dns, &self.query, time_limit).await;
        if let Some(why) = &mut exchange.error {
            *why = format!("{listener}: {why}");
        }
        exchange
    }

    /// Asks every backend of the name's zone, whatever its state.
    async fn ask_backends(&self, reports: &[ZoneReport]) -> Vec<BackendTrace> {
        let Some(zone) = self.route.zone else {
            return Vec::new();
        };
        let Some(report) = report_of(zone, reports) else {
            return Vec::new();
        };
        // Backends know the name only in their zone's own spelling, not under an alias.
        let mut query = self.query.clone();
        query.queries[0].name =
            Name::from_labels(wire::labels(&self.route.name)).unwrap_or_default();
        let ask = |backend: &BackendReport| {
            let (address, state, query) = (backend.address, backend.state(), &query);
            async move {
                BackendTrace {
                    address,
                    state,
                    exchange: Exchange::ask(address, zone.kind, query, self.time_limit()).await,
                }
            }
        };
        join_all(report.backends.iter().map(ask)).await
    }

    async fn ask_catalog(&self, reports: &[ZoneReport]) -> Option<Catalog> {
        let zone = self.route.zone?;
        Catalog::look_up(zone, report_of(zone, reports), &self.route.name).await
    }

    async fn run(
        &self,
        reports: &[ZoneReport],
        stored: Option<TracedStored>,
        ask_gateway: impl Future<Output = Exchange>,
    ) -> Trace {
        let (backends, gateway, catalog) = tokio::join!(
            self.ask_backends(reports),
            ask_gateway,
            self.ask_catalog(reports)
        );
        let mut trace = Trace {
            name: name_text(self.query.queries[0].name.to_lowercase().iter()),
            qtype: type_text(self.question.qtype),
            zone: self.route.zone.map(|zone| zone.name.clone()),
            backends,
            stored,
            gateway,
            rewritten: false,
            diagnosis: Vec::new(),
        };
        trace.rewritten = self.route.changes_answer(&trace);
        let explanation = catalog.and_then(|catalog| catalog.explain(trace.consensus()));
        trace.diagnosis = diagnosis::of_answers(&trace, self, reports, explanation);
        trace
    }
}

fn report_of<'a>(zone: &ZoneConfig, reports: &'a [ZoneReport]) -> Option<&'a ZoneReport> {
    reports.iter().find(|report| report.name == zone.name)
}
