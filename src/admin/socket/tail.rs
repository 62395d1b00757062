//! The stream behind `dnsgate tail`.

use std::{
    io,
    net::SocketAddr,
    time::{Duration, SystemTime},
};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use tokio::{io::AsyncWrite, time::sleep};

use super::{events::Events, protocol::write_line};
use crate::{
    engine::{Outcome, QueryEvent},
    policy::DomainName,
    trace::text::{name_text, rcode_text, type_text},
    wire,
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
    fn passes(&self, event: &QueryEvent) -> bool {
        fn any<T>(list: &[T], matches: impl FnMut(&T) -> bool) -> bool {
            list.is_empty() || list.iter().any(matches)
        }
        any(&self.rcodes, |&rcode| rcode == event.rcode && event.outcome != Outcome::Ignored)
            && any(&self.types, |&qtype| qtype == event.qtype)
            && any(&self.clients, |network| network.contains(&event.client.ip().to_canonical()))
            && any(&self.names, |wanted| has_labels(&event.name, wanted))
    }
}

fn has_labels(name: &[u8], wanted: &[Vec<u8>]) -> bool {
    wire::suffixes(name).any(|suffix| {
        let mut labels = wire::labels(suffix);
        wanted.iter().all(|wanted| labels.next().is_some_and(|label| label.eq_ignore_ascii_case(wanted)))
    })
}

impl QueryRecord {
    fn new(event: QueryEvent, time: &str) -> Self {
        let has_question = !event.name.is_empty();
        Self {
            time: time.to_owned(),
            client: event.client,
            transport: event.transport.as_str().into(),
            name: has_question.then(|| name_text(wire::labels(&event.name))),
            qtype: has_question.then(|| type_text(event.qtype)),
            zone: event.zone,
            rcode: (event.outcome != Outcome::Ignored).then(|| rcode_text(event.rcode)),
            answers: event.answers,
            truncated: event.truncated,
            outcome: event.outcome.as_str().into(),
            backend: event.backend,
            seconds: event.latency.as_secs_f64(),
        }
    }
}

pub async fn stream(mut events: Events, filter: Filter, out: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
    loop {
        sleep(TURN).await;
        let (mut taken, dropped) = events.take();
        taken.retain(|event| filter.passes(event));
        let dropped = dropped + taken.len().saturating_sub(BATCH) as u64;
        if taken.is_empty() && dropped == 0 {
            continue;
        }
        let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        let queries = taken.into_iter().take(BATCH).map(|event| QueryRecord::new(event, &time)).collect();
        write_line(out, &Batch { queries, dropped }).await?;
    }
}
