//! Ended queries, for `top`, `tail`, the query log and the metrics by service. Recorded only while somebody subscribes.

use std::{
    net::SocketAddr,
    time::{Duration, Instant, SystemTime},
};

use crate::engine::{outbox::Outcome, query::Transport};

/// A burst may grow a batch past these, but it does not stay so. They hold 50 ms at 160,000 queries a second.
const KEPT_EVENTS: usize = 8192;
const KEPT_BYTES: usize = 2 << 20;

/// How much of each query a subscriber needs. More sorts last.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum EventDetail {
    Summary,
    WithReply,
}

/// The part of an event that has a fixed size.
#[derive(Debug, Clone, Copy)]
pub struct EndedQuery {
    pub at: Instant,
    pub client: SocketAddr,
    /// The address that was asked. The port is 0 if the query came through no listener.
    pub local: SocketAddr,
    pub transport: Transport,
    pub qtype: u16,
    pub outcome: Outcome,
    /// With the extended bits, so BADVERS is 16.
    pub rcode: u16,
    pub answers: u16,
    pub truncated: bool,
    pub backend: Option<SocketAddr>,
    pub latency: Duration,
}

impl EndedQuery {
    /// When the query ended by the wall clock, given one reading of both clocks.
    pub fn time(&self, now: Instant, wall_clock: SystemTime) -> SystemTime {
        wall_clock - now.saturating_duration_since(self.at)
    }
}

#[derive(Debug, Clone, Copy)]
pub struct QueryEvent<'a> {
    pub query: &'a EndedQuery,
    /// In wire form, as the client sent it: any bytes at all. Empty if the query had no readable question.
    pub name: &'a [u8],
    /// Empty if the query reached no zone.
    pub zone: &'a str,
    /// The reply as it was sent. Empty without [`EventDetail::WithReply`].
    pub reply: &'a [u8],
}

/// Events in reused buffers, so that recording one allocates nothing.
#[derive(Debug, Default)]
pub struct EventBatch {
    queries: Vec<(EndedQuery, Lengths)>,
    /// Each event's name and then its reply, end to end.
    bytes: Vec<u8>,
    zones: String,
}

#[derive(Debug, Clone, Copy)]
struct Lengths {
    name: usize,
    zone: usize,
    reply: usize,
}

impl EventBatch {
    pub fn push(&mut self, event: QueryEvent<'_>) {
        let QueryEvent {
            query,
            name,
            zone,
            reply,
        } = event;
        let lengths = Lengths {
            name: name.len(),
            zone: zone.len(),
            reply: reply.len(),
        };
        self.queries.push((*query, lengths));
        self.bytes.extend_from_slice(name);
        self.bytes.extend_from_slice(reply);
        self.zones.push_str(zone);
    }

    pub fn iter(&self) -> impl Iterator<Item = QueryEvent<'_>> {
        let (mut bytes, mut zones) = (self.bytes.as_slice(), self.zones.as_str());
        self.queries.iter().map(move |(query, lengths)| {
            let (name, reply, zone);
            (name, bytes) = bytes.split_at(lengths.name);
            (reply, bytes) = bytes.split_at(lengths.reply);
            (zone, zones) = zones.split_at(lengths.zone);
            QueryEvent {
                query,
                name,
                zone,
                reply,
            }
        })
    }

    pub fn len(&self) -> usize {
        self.queries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.queries.is_empty()
    }

    /// The bytes that the names and replies take.
    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    pub fn clear(&mut self) {
        self.queries.clear();
        self.bytes.clear();
        self.zones.clear();
    }

    /// Gives back what an earlier burst took, beyond what the present events need.
    pub fn shrink(&mut self) {
        self.queries
            .shrink_to(KEPT_EVENTS.max(2 * self.queries.len()));
        self.bytes.shrink_to(KEPT_BYTES.max(2 * self.bytes.len()));
        self.zones.shrink_to(KEPT_BYTES.max(2 * self.zones.len()));
    }
}

#[cfg(test)]
impl EndedQuery {
    pub fn example() -> Self {
        Self {
            at: Instant::now(),
            client: ([10, 0, 0, 1], 1000).into(),
            local: ([10, 0, 0, 53], 53).into(),
            transport: Transport::Udp,
            qtype: 1,
            outcome: Outcome::Forwarded,
            rcode: 0,
            answers: 1,
            truncated: false,
            backend: None,
            latency: Duration::ZERO,
        }
    }
}
