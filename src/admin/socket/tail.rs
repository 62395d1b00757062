//! The stream behind `dnsgate tail`.

use std::{
    io,
    net::SocketAddr,
    time::{Duration, Instant, SystemTime},
};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use tokio::{io::AsyncWrite, time::sleep};

use super::line::write_line;
use crate::{
    engine::{Outcome, QueryEvent},
    policy::DomainName,
    text::{name_text, rcode_text, type_text},
    wire,
    worker::Subscription,
};

const TURN: Duration = Duration::from_millis(20);
/// So the filter sees up to 200,000 queries a second.
pub const QUEUE: usize = 4096;
/// So up to 50,000 a second are formatted, on a thread that has other work.
const BATCH: usize = 1024;

/// A query must pass each list that is not empty, by matching any of its entries.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Filter {
    /// Runs of whole labels, found anywhere in the name.
    pub names: Vec<Vec<Vec<u8>>>,
    pub clients: Vec<IpNet>,
    pub types: Vec<u16>,
    pub rcodes: Vec<u16>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Batch {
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
    /// This and the type are absent if the query had no readable question.
    pub name: Option<String>,
    #[serde(rename = "type")]
    pub qtype: Option<String>,
    pub zone: Option<DomainName>,
    /// Absent if no reply was sent.
    pub rcode: Option<String>,
    pub answers: u16,
    pub truncated: bool,
    pub outcome: String,
    pub backend: Option<SocketAddr>,
    pub seconds: f64,
}

impl Filter {
    fn passes(&self, QueryEvent { query, name, .. }: QueryEvent<'_>) -> bool {
        fn any<T>(list: &[T], matches: impl FnMut(&T) -> bool) -> bool {
            list.is_empty() || list.iter().any(matches)
        }
        any(&self.rcodes, |&rcode| {
            rcode == query.rcode && query.outcome != Outcome::Ignored
        }) && any(&self.types, |&qtype| qtype == query.qtype)
            && any(&self.clients, |network| {
                network.contains(&query.client.ip().to_canonical())
            })
            && any(&self.names, |wanted| has_labels(name, wanted))
    }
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
    pub fn new(
        QueryEvent {
            query, name, zone, ..
        }: QueryEvent<'_>,
        time: SystemTime,
    ) -> Self {
        let has_question = !name.is_empty();
        Self {
            time: humantime::format_rfc3339_millis(time).to_string(),
            client: query.client,
            transport: query.transport.as_str().into(),
            name: has_question.then(|| name_text(wire::labels(name))),
            qtype: has_question.then(|| type_text(query.qtype)),
            zone: zone.parse().ok(),
            rcode: (query.outcome != Outcome::Ignored).then(|| rcode_text(query.rcode)),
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
    filter: Filter,
    out: &mut (impl AsyncWrite + Unpin),
) -> io::Result<()> {
    loop {
        sleep(TURN).await;
        let (now, wall_clock) = (Instant::now(), SystemTime::now());
        let (mut queries, mut passed_over) = (Vec::new(), 0);
        let dropped = events.drain(|event| match filter.passes(event) {
            true if queries.len() < BATCH => {
                queries.push((
                    event.query.at,
                    QueryRecord::new(event, event.query.time(now, wall_clock)),
                ));
            }
            true => passed_over += 1,
            false => {}
        });
        // They come worker by worker.
        queries.sort_by_key(|(at, _)| *at);
        let queries: Vec<_> = queries.into_iter().map(|(_, record)| record).collect();
        let dropped = dropped + passed_over;
        if !queries.is_empty() || dropped > 0 {
            write_line(out, &Batch { queries, dropped }).await?;
        }
    }
}
