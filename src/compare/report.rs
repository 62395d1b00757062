//! What a comparison found, in groups. The types are also the form of `dnsgate compare --json`.

use std::net::SocketAddr;

use serde::Serialize;

use super::{
    NameAndType, Settled,
    asking::{Replies, Way},
    difference::{Delivery, DifferenceKind, ServerDifference, Sighting},
};
use crate::{text::counted, trace::AnswerSummary};

/// A large fleet has more subsets of servers than a report could list. Past this, a kind's new subsets share a group.
const MAX_GROUPS: usize = 64;
const EXAMPLES_IN_A_GROUP: usize = 3;
const RECORDS_IN_AN_EXAMPLE: usize = 3;

#[derive(Debug, Serialize)]
pub struct CompareReport<'a> {
    pub servers: &'a [SocketAddr],
    pub questions: usize,
    /// Fewer than `questions` if the comparison was interrupted.
    pub compared: usize,
    pub agreed: Agreed,
    pub differed: usize,
    /// The gravest first.
    pub differences: Vec<DifferenceGroup<'a>>,
}

/// The questions on which the servers agreed. The other counts are parts of `total`.
#[derive(Debug, Default, Serialize)]
pub struct Agreed {
    pub total: usize,
    pub with_records: usize,
    /// Every server gave the same error, or none replied.
    pub on_an_error: usize,
    pub on_a_last_good_answer: usize,
    pub when_asked_again: usize,
}

#[derive(Debug, Serialize)]
pub struct DifferenceGroup<'a> {
    #[serde(skip)]
    difference: ServerDifference,
    pub kind: DifferenceKind,
    /// The servers that the summary names.
    pub servers: Vec<SocketAddr>,
    pub summary: String,
    pub explanation: &'static str,
    /// The replies to the first few of `questions`.
    pub examples: Vec<Example<'a>>,
    pub questions: Vec<&'a NameAndType>,
}

#[derive(Debug, Serialize)]
pub struct Example<'a> {
    #[serde(flatten)]
    pub question: &'a NameAndType,
    pub replies: Vec<RepliesInWords>,
}

#[derive(Debug, Serialize)]
pub struct RepliesInWords {
    pub server: SocketAddr,
    pub plain: String,
    pub edns: String,
    pub tcp: String,
    /// The server's first records that another lacks, or why the server gave none.
    pub details: Vec<String>,
}

impl<'a> CompareReport<'a> {
    pub fn new(servers: &'a [SocketAddr], questions: usize) -> Self {
        Self {
            servers,
            questions,
            compared: 0,
            agreed: Agreed::default(),
            differed: 0,
            differences: Vec::new(),
        }
    }

    pub fn add(&mut self, settled: Settled<'a>) {
        self.compared += 1;
        match settled.sighting {
            Some(sighting) => self.add_difference(settled.question, sighting, &settled.replies),
            None => self.add_agreement(&settled.replies, settled.tries > 1),
        }
    }

    fn add_agreement(&mut self, replies: &[Replies], was_asked_again: bool) {
        let answers = || {
            replies
                .iter()
                .filter_map(|replies| Delivery::of(replies, Way::Edns).substance())
        };
        self.agreed.total += 1;
        self.agreed.with_records += usize::from(answers().any(|answer| !answer.records.is_empty()));
        self.agreed.on_an_error += usize::from(!answers().any(AnswerSummary::is_definite));
        self.agreed.on_a_last_good_answer += usize::from(answers().any(AnswerSummary::is_stale));
        self.agreed.when_asked_again += usize::from(was_asked_again);
    }

    fn add_difference(
        &mut self,
        question: &'a NameAndType,
        sighting: Sighting,
        replies: &[Replies],
    ) {
        self.differed += 1;
        let example = Example {
            question,
            replies: in_words(self.servers, replies, sighting.way),
        };
        let group = self.group_for(sighting.difference);
        // Questions end nearly in order, so the place is near the end.
        let place = group.questions.partition_point(|&known| known < question);
        group.questions.insert(place, question);
        if place < EXAMPLES_IN_A_GROUP {
            group.examples.insert(place, example);
            group.examples.truncate(EXAMPLES_IN_A_GROUP);
        }
    }

    fn group_for(&mut self, mut difference: ServerDifference) -> &mut DifferenceGroup<'a> {
        let find = |difference: &ServerDifference| {
            self.differences
                .binary_search_by(|group| group.difference.cmp(difference))
        };
        if self.differences.len() >= MAX_GROUPS && find(&difference).is_err() {
            difference.servers.clear();
        }
        let place = match find(&difference) {
            Ok(place) => place,
            Err(place) => {
                self.differences
                    .insert(place, DifferenceGroup::new(difference, self.servers));
                place
            }
        };
        &mut self.differences[place]
    }
}

impl DifferenceGroup<'_> {
    fn new(difference: ServerDifference, all: &[SocketAddr]) -> Self {
        let servers: Vec<_> = difference.servers.iter().map(|&index| all[index]).collect();
        let named = match &servers[..] {
            [] => "various servers".into(),
            servers => address_list(servers),
        };
        Self {
            kind: difference.kind,
            summary: format!("{} {named}", difference.kind.title()),
            explanation: difference.kind.explanation(),
            servers,
            difference,
            examples: Vec::new(),
            questions: Vec::new(),
        }
    }
}

pub fn address_list(servers: &[SocketAddr]) -> String {
    let addresses: Vec<_> = servers.iter().map(SocketAddr::to_string).collect();
    addresses.join(", ")
}

fn in_words(servers: &[SocketAddr], replies: &[Replies], way: Way) -> Vec<RepliesInWords> {
    let answers: Vec<_> = replies
        .iter()
        .filter_map(|replies| Delivery::of(replies, way).substance())
        .collect();
    let describe = |(&server, replies)| RepliesInWords {
        server,
        plain: delivery_in_words(Delivery::of(replies, Way::Plain)),
        edns: delivery_in_words(Delivery::of(replies, Way::Edns)),
        tcp: delivery_in_words(Delivery::of(replies, Way::Tcp)),
        details: details(Delivery::of(replies, way), &answers),
    };
    servers.iter().zip(replies).map(describe).collect()
}

fn delivery_in_words(delivery: Delivery) -> String {
    match delivery {
        Delivery::Nothing(_) => "no reply".into(),
        Delivery::Truncated(_) => "needs TCP".into(),
        Delivery::Part { count, whole } => format!("{count} of {}", whole.records.len()),
        Delivery::Whole(answer) if answer.rcode == "NOERROR" => {
            counted(answer.records.len(), "record")
        }
        Delivery::Whole(answer) => answer.rcode.clone(),
    }
}

fn details(delivery: Delivery, all: &[&AnswerSummary]) -> Vec<String> {
    if let Delivery::Nothing(why) = delivery {
        return vec![why.to_string()];
    }
    let Some(answer) = delivery.substance() else {
        return Vec::new();
    };
    let another_lacks = |record: &&String| all.iter().any(|other| !other.has(record));
    let mut own = answer.records.iter().filter(another_lacks);
    let mut details: Vec<_> = own.by_ref().take(RECORDS_IN_AN_EXAMPLE).cloned().collect();
    let more = own.count();
    if more > 0 {
        details.push(format!("and {more} more"));
    }
    if let Some(error) = &answer.extended_error {
        details.push(error.to_string());
    }
    details
}
