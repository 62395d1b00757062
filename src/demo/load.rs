//! The demo's own clients.

use std::{net::SocketAddr, time::Duration};

use hickory_proto::rr::RecordType;
use tokio::time::sleep;

use crate::{
    policy::ZoneKind,
    trace::{Exchange, TraceRequest},
};

const TIME_LIMIT: Duration = Duration::from_secs(3);
const LOAD_PAUSE: Duration = Duration::from_millis(20);
/// A name that is listed more often is asked more often. The last name is misspelt, so that some queries fail.
const LOAD: [(&str, RecordType); 8] = [
    ("web.service.consul", RecordType::A),
    ("web.service.consul", RecordType::A),
    ("web.service.consul", RecordType::A),
    ("web.service.consul", RecordType::SRV),
    ("primary.db.service.consul", RecordType::A),
    ("primary.db.service.consul", RecordType::A),
    ("web-1.node.consul", RecordType::A),
    ("wbe.service.consul", RecordType::A),
];

/// How some queries in a row fared.
#[derive(Debug, Default)]
pub struct Burst {
    pub answered: usize,
    /// How many of the answers were last good answers.
    pub last_good: usize,
    pub slowest_seconds: f64,
}

impl Burst {
    pub const QUERIES: usize = 20;

    pub async fn send(gateway: SocketAddr) -> anyhow::Result<Self> {
        let mut burst = Self::default();
        for _ in 0..Self::QUERIES {
            let exchange = ask(gateway, "web.service.consul", RecordType::A).await?;
            burst.slowest_seconds = burst.slowest_seconds.max(exchange.seconds);
            if let Some(answer) = exchange.answer {
                burst.answered += usize::from(!answer.records.is_empty());
                burst.last_good += usize::from(answer.is_stale());
            }
        }
        Ok(burst)
    }
}

/// Up to 50 queries a second, until dropped.
pub async fn steady_load(gateway: SocketAddr) -> anyhow::Result<()> {
    loop {
        let (name, qtype) = LOAD[rand::random_range(0..LOAD.len())];
        ask(gateway, name, qtype).await?;
        sleep(LOAD_PAUSE).await;
    }
}

async fn ask(gateway: SocketAddr, name: &str, qtype: RecordType) -> anyhow::Result<Exchange> {
    let question = TraceRequest {
        name: name.into(),
        qtype: qtype.into(),
        client: None,
    };
    let query = question.query().map_err(anyhow::Error::msg)?;
    Ok(Exchange::ask(gateway, ZoneKind::Dns, &query, TIME_LIMIT).await)
}
