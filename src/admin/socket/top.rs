//! The stream behind `dnsgate top`: one frame a second.
//!
//! A frame has the gateway's status, and rankings of names and clients. The rankings come from a sample: a query that
//! is taken from a worker's queue also stands for its share of those that did not fit. The weights fade after each
//! frame, so a rate is a moving average.

use std::{
    io,
    net::IpAddr,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};
use tokio::{io::AsyncWrite, time::sleep};

use super::{protocol::write_line, sketch::Sketch};
use crate::{
    control::Gateway,
    engine::{EndedQuery, EventBatch, QueryEvent},
    observe::{Snapshot, status::Status},
    text::{name_text, rcode_text, type_text},
    wire,
    worker::Subscription,
};

/// How often the workers' queues are emptied.
const TURN: Duration = Duration::from_millis(25);
/// The most queries that are taken in a turn, so up to 20,000 a second are seen.
pub const QUEUE: usize = 512;
const FRAME: Duration = Duration::from_secs(1);
const SKETCH_KEYS: usize = 2048;
const ROWS: usize = 50;
/// The rankings are moving averages with this time constant.
const MEMORY_SECONDS: f64 = 10.0;

#[derive(Debug, Serialize, Deserialize)]
pub struct TopFrame {
    /// Rates and latencies come from these counters, and so are exact.
    pub status: Status,
    pub rankings: Rankings,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Rankings {
    pub names: Vec<Ranked>,
    /// Names with any rcode but NOERROR.
    pub failing: Vec<Ranked>,
    pub clients: Vec<Ranked>,
    /// Whether some queries since the last frame went unseen.
    pub sampled: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Ranked {
    /// Queries a second.
    pub rate: f64,
    /// The type of a busy name, or the rcode of a failing one.
    pub kind: String,
    pub text: String,
}

/// A name in wire form, with a type or an rcode.
type NameAndCode = (Vec<u8>, u16);

struct TopTally {
    names: Sketch<NameAndCode>,
    failing: Sketch<NameAndCode>,
    clients: Sketch<IpAddr>,
    sampled: bool,
    /// The time that the sketches cover, faded as they are.
    remembered_seconds: f64,
}

impl TopTally {
    fn new() -> Self {
        Self {
            names: Sketch::new(SKETCH_KEYS),
            failing: Sketch::new(SKETCH_KEYS),
            clients: Sketch::new(SKETCH_KEYS),
            sampled: false,
            remembered_seconds: 0.0,
        }
    }

    fn add(&mut self, events: &EventBatch, dropped: u64) {
        self.sampled |= dropped > 0;
        let weight = 1.0 + dropped as f64 / events.len().max(1) as f64;
        for QueryEvent { query, name, .. } in events.iter() {
            let EndedQuery {
                client,
                qtype,
                rcode,
                ..
            } = *query;
            self.clients.add(client.ip().to_canonical(), weight);
            if name.is_empty() {
                continue;
            }
            // A label's length is below 'A', so this leaves the lengths alone.
            let name = name.to_ascii_lowercase();
            if rcode != 0 {
                self.failing.add((name.clone(), rcode), weight);
            }
            self.names.add((name, qtype), weight);
        }
    }

    /// Ends a frame that lasted `seconds`: ranks what the sketches hold, and then lets it fade.
    fn finish(&mut self, seconds: f64) -> Rankings {
        self.remembered_seconds += seconds;
        let rankings = Rankings {
            names: self.rank_names(&self.names, type_text),
            failing: self.rank_names(&self.failing, rcode_text),
            clients: self.rank_clients(),
            sampled: self.sampled,
        };
        let fading = (-seconds / MEMORY_SECONDS).exp();
        self.names.fade(fading);
        self.failing.fade(fading);
        self.clients.fade(fading);
        self.remembered_seconds *= fading;
        self.sampled = false;
        rankings
    }

    fn rank_names(&self, names: &Sketch<NameAndCode>, code_text: fn(u16) -> String) -> Vec<Ranked> {
        let heaviest = names.heaviest(ROWS).into_iter();
        heaviest
            .map(|((name, code), weight)| Ranked {
                rate: weight / self.remembered_seconds,
                kind: code_text(*code),
                text: name_text(wire::labels(name)),
            })
            .collect()
    }

    fn rank_clients(&self) -> Vec<Ranked> {
        let heaviest = self.clients.heaviest(ROWS).into_iter();
        heaviest
            .map(|(client, weight)| Ranked {
                rate: weight / self.remembered_seconds,
                kind: String::new(),
                text: client.to_string(),
            })
            .collect()
    }
}

pub async fn stream(
    mut events: Subscription,
    gateway: &Gateway,
    out: &mut (impl AsyncWrite + Unpin),
) -> io::Result<()> {
    let mut tally = TopTally::new();
    let mut rankings = Rankings::default();
    let mut began = Instant::now();
    loop {
        let status = Status::of(Snapshot::take(gateway).await);
        write_line(out, &TopFrame { status, rankings }).await?;
        let elapsed = loop {
            sleep(TURN).await;
            events.drain_by_worker(|taken, dropped| tally.add(taken, dropped));
            if began.elapsed() >= FRAME {
                break began.elapsed();
            }
        };
        began += elapsed;
        rankings = tally.finish(elapsed.as_secs_f64());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn batch(names_and_rcodes: &[(&[u8], u16)]) -> EventBatch {
        let mut batch = EventBatch::default();
        for &(name, rcode) in names_and_rcodes {
            batch.push(QueryEvent {
                query: &EndedQuery {
                    rcode,
                    ..EndedQuery::example()
                },
                name,
                zone: "",
                reply: &[],
            });
        }
        batch
    }

    #[test]
    fn a_sample_stands_for_the_dropped_events() {
        let mut tally = TopTally::new();
        tally.add(
            &batch(&[
                (b"\x01a\0", 0),
                (b"\x01A\0", 0),
                (b"\x01a\0", 0),
                (b"\x01b\0", 3),
            ]),
            396,
        );
        let Rankings {
            names,
            failing,
            clients,
            sampled,
        } = tally.finish(2.0);
        assert!(sampled);
        assert_eq!((names[0].text.as_str(), names[0].rate), ("a", 150.0));
        assert_eq!(
            (
                failing[0].text.as_str(),
                failing[0].kind.as_str(),
                failing[0].rate
            ),
            ("b", "NXDOMAIN", 50.0)
        );
        assert_eq!(
            (clients[0].text.as_str(), clients[0].rate),
            ("10.0.0.1", 200.0)
        );
    }

    #[test]
    fn a_steady_name_keeps_its_rate_as_the_past_fades() {
        let mut tally = TopTally::new();
        for _ in 0..30 {
            tally.add(&batch(&[(&b"\x03web\0"[..], 0); 7]), 0);
            assert!((tally.finish(1.0).names[0].rate - 7.0).abs() < 1e-6);
        }
    }
}
