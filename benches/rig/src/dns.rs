//! Just enough DNS to ask, answer and check. It shares no code with the product that it judges.

use std::net::Ipv4Addr;

pub const HEADER: usize = 12;
pub const A: u16 = 1;
pub const SRV: u16 = 33;
/// The root label, type A and class IN, which end most questions that the rig asks.
pub const QUESTION_END: [u8; 5] = [0, 0, 1, 0, 1];
/// An OPT record with the buffer size that most resolvers offer: 1,232 bytes.
pub const CLIENT_OPT: [u8; 11] = [0, 0, 41, 0x04, 0xd0, 0, 0, 0, 0, 0, 0];
const A_IN: [u8; 4] = [0, 1, 0, 1];
const OPT: [u8; 11] = [0, 0, 41, 0x10, 0, 0, 0, 0, 0, 0, 0];

/// The labels of `name` in wire form, without the root label.
pub fn labels(name: &str) -> Vec<u8> {
    let encode = |label: &str| [&[label.len() as u8], label.as_bytes()].concat();
    name.split('.').flat_map(encode).collect()
}

/// The header of a recursive query with one question.
pub fn query_header(id: u16, has_opt: bool) -> [u8; HEADER] {
    let [high, low] = id.to_be_bytes();
    [high, low, 1, 0, 0, 1, 0, 0, 0, 0, 0, has_opt.into()]
}

pub fn query(id: u16, name: &str) -> Vec<u8> {
    [&query_header(id, false)[..], &labels(name), &QUESTION_END].concat()
}

pub fn query_with_edns(id: u16, name: &str) -> Vec<u8> {
    [
        &query_header(id, true)[..],
        &labels(name),
        &QUESTION_END,
        &CLIENT_OPT,
    ]
    .concat()
}

pub fn id(message: &[u8]) -> Option<u16> {
    message.first_chunk().copied().map(u16::from_be_bytes)
}

/// The number of answer records, if this is a whole NOERROR reply.
pub fn answer_count(reply: &[u8]) -> Option<u16> {
    let header: &[u8; HEADER] = reply.first_chunk()?;
    let whole_reply = header[2] & 0x82 == 0x80;
    (whole_reply && header[3] & 0x0f == 0).then(|| u16::from_be_bytes([header[6], header[7]]))
}

pub struct AddressRecord {
    pub ttl: u32,
    pub address: Ipv4Addr,
}

/// The answer section of a whole NOERROR reply, if it holds only addresses.
pub fn address_records(reply: &[u8]) -> Option<Vec<AddressRecord>> {
    let mut at = end_of_name(reply, HEADER)? + 4;
    let mut records = Vec::new();
    for _ in 0..answer_count(reply)? {
        at = end_of_name(reply, at)?;
        let fields = reply.get(at..at + 14)?.strip_prefix(&A_IN)?;
        records.push(AddressRecord {
            ttl: u32::from_be_bytes(*fields.first_chunk()?),
            address: Ipv4Addr::from(*fields.last_chunk::<4>()?),
        });
        at += 14;
    }
    Some(records)
}

/// Each name has an address of its own, so that one name's answer cannot pass for another's.
pub fn address_of(question: &[u8]) -> [u8; 4] {
    let hash = question.iter().fold(0x811c_9dc5_u32, |hash, byte| {
        (hash ^ u32::from(byte.to_ascii_lowercase())).wrapping_mul(0x0100_0193)
    });
    let [a, b, c, d] = hash.to_be_bytes();
    [10, a ^ b, c, d]
}

pub fn end_of_name(message: &[u8], mut at: usize) -> Option<usize> {
    loop {
        match *message.get(at)? {
            0 => return Some(at + 1),
            0xc0.. => return Some(at + 2),
            length => at += 1 + usize::from(length),
        }
    }
}

/// Appends the instant backend's reply to `query`: an address for type A, no records otherwise.
pub fn write_reply(query: &[u8], ttl: u32, out: &mut Vec<u8>) -> Option<()> {
    let question = query.get(HEADER..end_of_name(query, HEADER)? + 4)?;
    let wants_address = question.ends_with(&A_IN);
    let has_opt = query[10..HEADER] != [0, 0];
    out.extend([query[0], query[1], 0x84 | (query[2] & 1), 0x80]);
    out.extend([0, 1, 0, wants_address.into(), 0, 0, 0, has_opt.into()]);
    out.extend(question);
    if wants_address {
        write_address_record(ttl, address_of(question), out);
    }
    if has_opt {
        out.extend(OPT);
    }
    Some(())
}

/// Appends a reply with this many addresses, or with none and TC.
pub fn write_large_reply(query: &[u8], addresses: Option<u16>, out: &mut Vec<u8>) -> Option<()> {
    let question = query.get(HEADER..end_of_name(query, HEADER)? + 4)?;
    let count = addresses.unwrap_or(0);
    let truncated = if addresses.is_none() { 0x02 } else { 0 };
    out.extend([query[0], query[1], 0x85 | truncated, 0x80]);
    out.extend([1, count, 0, 0].map(u16::to_be_bytes).as_flattened());
    out.extend(question);
    for [high, low] in (0..count).map(u16::to_be_bytes) {
        write_address_record(0, [10, 0, high, low], out);
    }
    Some(())
}

/// Appends a record for the question's name.
fn write_address_record(ttl: u32, address: [u8; 4], out: &mut Vec<u8>) {
    out.extend([0xc0, HEADER as u8]);
    out.extend(A_IN);
    out.extend(ttl.to_be_bytes());
    out.extend([0, 4]);
    out.extend(address);
}

fn repeats(reply: &[u8], question: &[u8]) -> bool {
    reply.get(HEADER..HEADER + question.len()) == Some(question)
}

/// Whether `reply` repeats `question` and gives exactly the instant backend's address for it.
pub fn is_right(reply: &[u8], question: &[u8]) -> bool {
    let record = end_of_name(reply, HEADER + question.len()).and_then(|at| reply.get(at..at + 14));
    let Some(record) = record else {
        return false;
    };
    answer_count(reply) == Some(1)
        && repeats(reply, question)
        && record[..4] == A_IN
        && record[8..10] == [0, 4]
        && record[10..] == address_of(question)
}

/// Whether `reply` is NOERROR for `question`, with `records` answers. `None` accepts a reply that was cut to size.
pub fn has_records(reply: &[u8], question: &[u8], records: Option<u16>) -> bool {
    repeats(reply, question)
        && reply[3] & 0x0f == 0
        && (records.is_none() || answer_count(reply) == records)
}

/// Appends what `write` produces, behind TCP's length prefix.
pub fn write_frame(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.extend([0, 0]);
    write(out);
    let length = (out.len() - start - 2) as u16;
    out[start..start + 2].copy_from_slice(&length.to_be_bytes());
}

/// Removes each complete TCP message from `stream` and hands it to `each`.
pub fn take_frames(stream: &mut Vec<u8>, mut each: impl FnMut(&[u8])) {
    let mut rest = stream.as_slice();
    while let Some((length, body)) = rest.split_first_chunk()
        && let Some((message, after)) = body.split_at_checked(u16::from_be_bytes(*length).into())
    {
        each(message);
        rest = after;
    }
    let used = stream.len() - rest.len();
    stream.drain(..used);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_whole_answer_to_the_same_question_is_right() {
        let asked = query(7, "web.service.consul");
        let mut reply = Vec::new();
        write_reply(&asked, 0, &mut reply).unwrap();
        let question = &asked[HEADER..];
        assert!(is_right(&reply, question));

        let (truncated, servfail, other_name) = ((2, 0x02), (3, 0x02), (HEADER + 1, 0x01));
        let other_address = (reply.len() - 1, 0x01);
        for (at, bits) in [truncated, servfail, other_name, other_address] {
            let mut wrong = reply.clone();
            wrong[at] ^= bits;
            assert!(!is_right(&wrong, question), "byte {at}");
        }
        assert!((0..reply.len()).all(|length| !is_right(&reply[..length], question)));
    }

    #[test]
    fn a_split_frame_waits_for_its_rest() {
        let mut stream = vec![0, 1, b'a', 0, 2, b'b'];
        let mut messages = Vec::new();
        take_frames(&mut stream, |message| messages.push(message.to_vec()));
        stream.push(b'c');
        take_frames(&mut stream, |message| messages.push(message.to_vec()));
        assert_eq!(messages, [&b"a"[..], b"bc"]);
        assert!(stream.is_empty());
    }
}
