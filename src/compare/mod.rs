//! `dnsgate compare`: asks several DNS servers the same questions, and finds where they differ.
//!
//! The catalog changes meanwhile, so a question that shows a difference is asked again after a pause. One try on which
//! the servers agree settles the question, and a difference is reported when its kind has been seen three times.

mod asking;
mod difference;
pub mod questions;
mod report;

use std::{hash::BuildHasher, time::Duration};

use foldhash::quality::FixedState;
use futures_util::{Stream, StreamExt, stream};
use tokio::time::sleep;

pub use self::{
    asking::Asker,
    questions::NameAndType,
    report::{Agreed, CompareReport, DifferenceGroup, address_list},
};
use self::{
    asking::{Replies, Way},
    difference::{Delivery, DifferenceKind, ServerDifference},
};

const SIGHTINGS: usize = 3;
/// Reached only if the kind of difference keeps changing. The last one is then reported.
const MAX_TRIES: usize = 5;
/// Longer than a change takes to reach every Consul server, and every gateway that watches them.
const FIRST_PAUSE: Duration = Duration::from_millis(500);
/// A later pause outlasts the answers' TTL, within these bounds, since a cache may rightly be that far behind.
const SHORTEST_LATER_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_LATER_PAUSE: Duration = Duration::from_secs(11);
/// Enough to keep the pace while every question pauses. A question holds no reply then, so each takes little memory.
const MAX_UNSETTLED: usize = 1024;

/// How one question ended.
pub struct Settled<'a> {
    question: &'a NameAndType,
    difference: Option<(ServerDifference, Way)>,
    replies: Vec<Replies>,
    tries: usize,
}

impl<'a> CompareReport<'a> {
    pub fn add(&mut self, settled: Settled<'a>) {
        match settled.difference {
            Some((difference, way)) => {
                self.add_difference(settled.question, difference, &settled.replies, way)
            }
            None => self.add_agreement(&settled.replies, settled.tries > 1),
        }
    }
}

pub fn settle_all<'a>(
    asker: &'a Asker,
    questions: impl IntoIterator<Item = &'a NameAndType>,
) -> impl Stream<Item = anyhow::Result<Settled<'a>>> {
    stream::iter(questions)
        .map(|question| settle(asker, question))
        .buffer_unordered(MAX_UNSETTLED)
}

async fn settle<'a>(asker: &Asker, question: &'a NameAndType) -> anyhow::Result<Settled<'a>> {
    let mut history = Sightings::default();
    loop {
        let replies = asker.ask(question).await?;
        let tries = history.kinds.len() + 1;
        let Some((mut difference, way)) = ServerDifference::among(&replies) else {
            return Ok(Settled {
                question,
                difference: None,
                replies,
                tries,
            });
        };
        if history.add(difference.kind, &replies, way) == SIGHTINGS || tries == MAX_TRIES {
            if difference.kind == DifferenceKind::OtherRecords && history.every_server_changed() {
                difference = ServerDifference {
                    kind: DifferenceKind::Changing,
                    servers: (0..replies.len()).collect(),
                };
            }
            return Ok(Settled {
                question,
                difference: Some((difference, way)),
                replies,
                tries,
            });
        }
        let pause = match tries {
            1 => FIRST_PAUSE,
            _ => later_pause(difference.kind, &replies, way),
        };
        drop(replies);
        sleep(pause).await;
    }
}

fn later_pause(kind: DifferenceKind, replies: &[Replies], way: Way) -> Duration {
    if !matches!(
        kind,
        DifferenceKind::OtherRecords | DifferenceKind::OnlySomeAnswer
    ) {
        return SHORTEST_LATER_PAUSE;
    }
    let ttl = |replies| Delivery::of(replies, way).substance()?.ttl;
    let longest = replies.iter().filter_map(ttl).max().unwrap_or(0);
    Duration::from_secs(u64::from(longest) + 1).clamp(SHORTEST_LATER_PAUSE, LONGEST_LATER_PAUSE)
}

/// What the tries of one question have shown.
#[derive(Default)]
struct Sightings {
    kinds: Vec<DifferenceKind>,
    /// For each try, a hash of each server's records.
    hashes: Vec<Vec<u64>>,
}

impl Sightings {
    /// Returns how often this kind has now been seen.
    fn add(&mut self, kind: DifferenceKind, replies: &[Replies], way: Way) -> usize {
        let hash = |replies| {
            let answer = Delivery::of(replies, way).substance();
            FixedState::default().hash_one(answer.map(|answer| &answer.records))
        };
        self.hashes.push(replies.iter().map(hash).collect());
        self.kinds.push(kind);
        self.kinds.iter().filter(|&&seen| seen == kind).count()
    }

    fn every_server_changed(&self) -> bool {
        let first = &self.hashes[0];
        (0..first.len()).all(|server| {
            self.hashes
                .iter()
                .any(|later| later[server] != first[server])
        })
    }
}
