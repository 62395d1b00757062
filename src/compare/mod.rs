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
    asking::Replies,
    difference::{Delivery, DifferenceKind, ServerDifference, Sighting},
};

const SIGHTINGS_TO_REPORT: usize = 3;
/// Reached only if the kind of difference keeps changing. The last kind is then reported.
const MAX_TRIES: usize = 5;
/// Longer than a change takes to reach every Consul server, and every gateway that watches them.
const FIRST_PAUSE: Duration = Duration::from_millis(500);
/// A later pause outlasts the answers' TTL, within these bounds, since a cache may rightly be that far behind.
const SHORTEST_LATER_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_LATER_PAUSE: Duration = Duration::from_secs(11);
/// Enough to keep the pace while every question pauses. A pausing question holds no reply, so it takes little
/// memory.
const MAX_UNSETTLED: usize = 1024;

/// How one question ended.
pub struct Settled<'a> {
    question: &'a NameAndType,
    /// `None` if the servers agreed.
    sighting: Option<Sighting>,
    replies: Vec<Replies>,
    tries: usize,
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
    let mut seen = Sightings::default();
    loop {
        let replies = asker.ask(question).await?;
        let tries = seen.kinds.len() + 1;
        let Some(mut sighting) = ServerDifference::among(&replies) else {
            return Ok(Settled {
                question,
                sighting: None,
                replies,
                tries,
            });
        };
        let kind = sighting.difference.kind;
        seen.add(&sighting, &replies);
        if seen.count(kind) == SIGHTINGS_TO_REPORT || tries == MAX_TRIES {
            if kind == DifferenceKind::OtherRecords && seen.every_server_changed() {
                sighting.difference = ServerDifference {
                    kind: DifferenceKind::Changing,
                    servers: (0..replies.len()).collect(),
                };
            }
            return Ok(Settled {
                question,
                sighting: Some(sighting),
                replies,
                tries,
            });
        }
        let pause = match tries {
            1 => FIRST_PAUSE,
            _ => later_pause(&sighting, &replies),
        };
        drop(replies);
        sleep(pause).await;
    }
}

fn later_pause(sighting: &Sighting, replies: &[Replies]) -> Duration {
    let may_be_cached = matches!(
        sighting.difference.kind,
        DifferenceKind::OtherRecords | DifferenceKind::OnlySomeAnswer
    );
    if !may_be_cached {
        return SHORTEST_LATER_PAUSE;
    }
    let ttl = |replies| Delivery::of(replies, sighting.way).substance()?.ttl;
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
    fn add(&mut self, sighting: &Sighting, replies: &[Replies]) {
        let hash = |replies| {
            let answer = Delivery::of(replies, sighting.way).substance();
            FixedState::default().hash_one(answer.map(|answer| &answer.records))
        };
        self.hashes.push(replies.iter().map(hash).collect());
        self.kinds.push(sighting.difference.kind);
    }

    fn count(&self, kind: DifferenceKind) -> usize {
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
