//! The rare replies that cannot be edited in place, rebuilt with hickory-proto.

use std::{hash::BuildHasher, net::IpAddr};

use foldhash::{HashMap, HashSet, quality::FixedState};
use hickory_proto::{
    op::Message,
    rr::{Name, RData, Record},
};

use super::{Answer, OwnedAnswer, reply::scan_in_place};

/// No record is shorter, which bounds how many can fit in a reply.
const MIN_RECORD_LEN: usize = 11;

/// Which records are given, without TC, when not all fit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Subset {
    /// The first records, since their order means something.
    First,
    /// The records that this client gets from every gateway, in whatever order the backend lists them.
    For(IpAddr),
}

/// Checks every record of a reply, and rebuilds it in `scratch` if its OPT record is not last.
pub fn scan<'a>(message: &'a [u8], scratch: &'a mut Option<OwnedAnswer>) -> Option<Answer<'a>> {
    let answer = scan_in_place(message)?;
    if answer.shape.opt_inside {
        let mut rebuilt = without_opt(message)?;
        rebuilt.keep_opt_of(&answer.shape);
        return Some(scratch.insert(rebuilt).view());
    }
    Some(answer)
}

fn encode(message: &Message) -> Option<OwnedAnswer> {
    Some(scan_in_place(&message.to_vec().ok()?)?.to_owned())
}

fn decode(answer: Answer<'_>) -> Option<Message> {
    Message::from_vec(&answer.to_message()).ok()
}

/// Drops an OPT record that is not last. Cutting the record out would move the names that later ones point to.
fn without_opt(message: &[u8]) -> Option<OwnedAnswer> {
    let mut message = Message::from_vec(message).ok()?;
    message.edns = None;
    message.signature = None;
    encode(&message)
}

/// As many answers as fit in `room`, each with the additional records of its target.
pub(super) fn subset(answer: Answer<'_>, room: usize, which: Subset) -> Option<OwnedAnswer> {
    let mut message = decode(answer)?;
    let mut answers: Vec<_> = std::mem::take(&mut message.answers)
        .into_iter()
        .enumerate()
        .collect();
    let mut additionals = HashMap::<Name, Vec<Record>>::default();
    for record in std::mem::take(&mut message.additionals) {
        additionals
            .entry(record.name.clone())
            .or_default()
            .push(record);
    }
    if let Subset::For(client) = which {
        // Rendezvous hashing: an instance that comes or goes changes at most its own place in each client's subset.
        let rank =
            |record: &Record| FixedState::default().hash_one((client.to_canonical(), &record.data));
        answers.sort_by_cached_key(|(position, record)| match &record.data {
            RData::CNAME(_) => (None, *position as u64),
            RData::SRV(service) => (Some(service.priority), rank(record)),
            _ => (Some(0), rank(record)),
        });
    }

    let mut encode_within_room = |chosen: &[(usize, Record)]| {
        message.answers = chosen.iter().map(|(_, record)| record.clone()).collect();
        let mut seen = HashSet::default();
        let targets = chosen.iter().filter_map(|(_, record)| match &record.data {
            RData::SRV(service) if seen.insert(&service.target) => additionals.get(&service.target),
            _ => None,
        });
        message.additionals = targets.flatten().cloned().collect();
        encode(&message).filter(|candidate| candidate.view().size() <= room)
    };
    // A binary search for the most answers that fit.
    let mut fits = 0;
    let mut too_many = answers.len().min(room / MIN_RECORD_LEN) + 1;
    let mut best = None;
    while too_many - fits > 1 {
        let count = fits.midpoint(too_many);
        match encode_within_room(&answers[..count]) {
            Some(candidate) => (fits, best) = (count, Some(candidate)),
            None => too_many = count,
        }
    }
    // The backend's order spreads the clients that take the first record, though it may compress less well.
    answers[..fits].sort_by_key(|&(position, _)| position);
    best.map(|ranked| encode_within_room(&answers[..fits]).unwrap_or(ranked))
}
