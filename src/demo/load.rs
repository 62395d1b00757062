//! The demo's own clients.

use std::{net::SocketAddr, time::Duration};

use hickory_proto::rr::RecordType;
use rand::seq::IndexedRandom;
use tokio::time::sleep;

use crate::trace::{Answer, Exchange, Question};

const TIME_LIMIT: Duration = Duration::from_secs(3);
const LOAD_PAUSE: Duration = Duration::from_millis(20);
/// Repeats make a name busier. One is misspelt, so that something fails.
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
    /// How many of those were last good answers.
    pub stale: usize,
    pub slowest_seconds: f64,
}

impl Burst {
    pub const QUERIES: usize = 20;

    pub async fn send(gateway: SocketAddr) -> anyhow::Result<Self> {
        let mut burst = Self::default();
        for _ in 0..Self::QUERIES {
            let Exchange {
                seconds, answer, ..
            } = ask(gateway, LOAD[0]).await?;
            burst.answered += usize::from(
                answer
                    .as_ref()
                    .is_some_and(|answer| !answer.records.is_empty()),
            );
            burst.stale += usize::from(answer.as_ref().is_some_and(Answer::is_stale));
            burst.slowest_seconds = burst.slowest_seconds.max(seconds);
        }
        Ok(burst)
    }
}

/// Up to 50 queries a second, until dropped.
pub async fn steady_load(gateway: SocketAddr) -> anyhow::Result<()> {
    while let Some(&question) = { LOAD.choose(&mut rand::rng()) } {
        ask(gateway, question).await?;
        sleep(LOAD_PAUSE).await;
    }
    Ok(())
}

async fn ask(gateway: SocketAddr, (name, qtype): (&str, RecordType)) -> anyhow::Result<Exchange> {
    let query = Question {
        name: name.into(),
        qtype: qtype.into(),
        client: None,
    }
    .query()
    .map_err(anyhow::Error::msg)?;
    Ok(Exchange::with(gateway, &query, TIME_LIMIT).await)
}
