//! The rare replies that cannot be edited in place, rebuilt with hickory-proto.

use hickory_proto::{
    op::Message,
    rr::{RData, Record},
};

use super::{Answer, OwnedAnswer, reply::scan_in_place};

/// No record is shorter, which bounds how many can fit in a reply.
const MIN_RECORD_LEN: usize = 11;

fn encode(message: &Message) -> Option<OwnedAnswer> {
    Some(scan_in_place(&message.to_vec().ok()?)?.to_owned())
}

fn decode(answer: Answer<'_>) -> Option<Message> {
    Message::from_vec(&answer.to_message()).ok()
}

/// Drops an OPT record that is not last. Cutting it out would move the names that later ones point to.
pub(super) fn without_opt(message: &[u8]) -> Option<OwnedAnswer> {
    let mut message = Message::from_vec(message).ok()?;
    message.edns = None;
    message.signature = None;
    encode(&message)
}

/// As many answers as fit in `room`, from position `rotation` on, each with the additional records of its target.
pub(super) fn subset(answer: Answer<'_>, room: usize, rotation: usize) -> Option<OwnedAnswer> {
    let mut message = decode(answer)?;
    let (mut answers, additionals) = (std::mem::take(&mut message.answers), std::mem::take(&mut message.additionals));
    if answers.iter().all(|record| matches!(record.data, RData::SRV(_))) {
        let places = rotation.checked_rem(answers.len())?;
        answers.rotate_left(places);
    }
    let (mut fits, mut too_many, mut best) = (0, answers.len().min(room / MIN_RECORD_LEN) + 1, None);
    while too_many - fits > 1 {
        let count = fits.midpoint(too_many);
        message.answers = answers[..count].to_vec();
        let is_target = |extra: &&Record| {
            answers[..count].iter().any(|record| matches!(&record.data, RData::SRV(srv) if srv.target == extra.name))
        };
        message.additionals = additionals.iter().filter(is_target).cloned().collect();
        match encode(&message).filter(|candidate| candidate.view().size() <= room) {
            Some(candidate) => (fits, best) = (count, Some(candidate)),
            None => too_many = count,
        }
    }
    best
}

/// Continues a CNAME chain with the answer for its target, which was stored `age` seconds ago.
pub fn join(chain: Answer<'_>, target: Answer<'_>, age: u32) -> Option<OwnedAnswer> {
    let (mut message, mut rest) = (decode(chain)?, decode(target)?);
    for record in [&mut rest.answers, &mut rest.authorities, &mut rest.additionals].into_iter().flatten() {
        record.ttl = record.ttl.saturating_sub(age);
    }
    message.metadata.response_code = rest.metadata.response_code;
    message.metadata.truncation |= rest.metadata.truncation;
    message.metadata.authentic_data &= rest.metadata.authentic_data;
    message.answers.append(&mut rest.answers);
    message.authorities = rest.authorities;
    message.additionals = rest.additionals;
    encode(&message)
}
