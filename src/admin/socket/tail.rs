//! The stream behind `dnsgate tail`.

use std::{
    io,
    net::SocketAddr,
    time::{Duration, Instant, SystemTime},
};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use tokio::{io::AsyncWrite, time::sleep};

use super::protocol::write_line;
use crate::{
    engine::QueryEvent,
    observe::services::ServiceReader,
    policy::DomainName,
    text::{name_text, rcode_text, type_text},
    wire,
    worker::Subscription,
};

/// How often the workers' queues are emptied.
const TURN: Duration = Duration::from_millis(20);
/// The most queries that are taken in a turn, so the filter sees up to 200,000 a second.
pub const QUEUE: usize = 4096;
/// The most queries that are formatted in a turn, which makes 50,000 a second. The thread has other work too.
const BATCH: usize = 1024;

/// A query must pass each list that is not empty, by matching any entry.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct TailFilter {
    /// Runs of whole labels, found anywhere in the name.
    pub names: Vec<Vec<Vec<u8>>>,
    /// In lower case.
    pub services: Vec<Vec<u8>>,
    pub clients: Vec<IpNet>,
    pub types: Vec<u16>,
    pub rcodes: Vec<u16>,
    /// The least time that a query took.
    pub slow: Duration,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct TailBatch {
    pub queries: Vec<QueryRecord>,
    /// Queries that were passed over since the last batch, whether or not they would have matched.
    pub dropped: u64,
}

/// One line of `dnsgate tail --json`.
#[derive(Debug, Serialize, Deserialize)]
pub struct QueryRecord {
    pub time: String,
    pub client: SocketAddr,
    pub transport: String,
    /// The name and the type are absent if the query had no readable question.
    pub name: Option<String>,
    #[serde(rename = "type")]
    pub qtype: Option<String>,
    pub zone: Option<DomainName>,
    /// The service that the name is about, whatever its spelling.
    pub service: Option<String>,
    pub rcode: String,
    pub answers: u16,
    pub truncated: bool,
    pub outcome: String,
    pub backend: Option<SocketAddr>,
    pub seconds: f64,
}

impl TailFilter {
    fn passes(&self, event: QueryEvent<'_>, reader: &mut ServiceReader) -> bool {
        let QueryEvent { query, name, .. } = event;
        let client = query.client.ip().to_canonical();
        query.latency >= self.slow
            && allows(&self.rcodes, |&rcode| rcode == query.rcode)
            && allows(&self.types, |&qtype| qtype == query.qtype)
            && allows(&self.clients, |network| network.contains(&client))
            && allows(&self.names, |wanted| has_labels(name, wanted))
            && self.allows_service_of(name, reader)
    }

    fn allows_service_of(&self, name: &[u8], reader: &mut ServiceReader) -> bool {
        if self.services.is_empty() {
            return true;
        }
        reader
            .service(name)
            .is_some_and(|service| self.services.iter().any(|wanted| wanted[..] == service[..]))
    }
}

fn allows<T>(list: &[T], matches: impl FnMut(&T) -> bool) -> bool {
    list.is_empty() || list.iter().any(matches)
}

fn has_labels(name: &[u8], wanted: &[Vec<u8>]) -> bool {
    wire::suffixes(name).any(|suffix| {
        let mut labels = wire::labels(suffix);
        wanted.iter().all(|wanted| {
            labels
                .next()
                .is_some_and(|label| label.eq_ignore_ascii_case(wanted))
        })
    })
}

impl QueryRecord {
    pub fn new(event: QueryEvent<'_>, service: Option<&[u8]>, time: SystemTime) -> Self {
        let QueryEvent {
            query, name, zone, ..
        } = event;
        let (name, qtype) = match name {
            [] => (None, None),
            name => (
                Some(name_text(wire::labels(name))),
                Some(type_text(query.qtype)),
            ),
        };
        Self {
            time: humantime::format_rfc3339_millis(time).to_string(),
            client: query.client,
            transport: query.transport.as_str().into(),
            name,
            qtype,
            zone: zone.parse().ok(),
            service: service.map(|label| name_text([label].into_iter())),
            rcode: rcode_text(query.rcode),
            answers: query.answers,
            truncated: query.truncated,
            outcome: query.outcome.as_str().into(),
            backend: query.backend,
            seconds: query.latency.as_secs_f64(),
        }
    }
}

pub async fn stream(
    mut events: Subscription,
    filter: TailFilter,
    mut reader: ServiceReader,
    out: &mut (impl AsyncWrite + Unpin),
) -> io::Result<()> {
    loop {
        sleep(TURN).await;
        let (now, wall_clock) = (Instant::now(), SystemTime::now());
        let mut queries = Vec::new();
        let mut passed_over = 0;
        let dropped = events.drain(|event| {
            if !filter.passes(event, &mut reader) {
                return;
            }
            if queries.len() == BATCH {
                passed_over += 1;
                return;
            }
            let service = reader.service(event.name);
            let time = event.query.time(now, wall_clock);
            let record = QueryRecord::new(event, service.as_deref(), time);
            queries.push((event.query.at, record));
        });
        // The events come worker by worker, not in order of time.
        queries.sort_by_key(|(at, _)| *at);
        let queries: Vec<_> = queries.into_iter().map(|(_, record)| record).collect();
        let dropped = dropped + passed_over;
        if !queries.is_empty() || dropped > 0 {
            write_line(out, &TailBatch { queries, dropped }).await?;
        }
    }
}
