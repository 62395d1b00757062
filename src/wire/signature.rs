//! Signed queries. The gateway holds no keys, and a signature would not survive forwarding.

use super::{
    CLASS_ANY, HEADER_LEN, Header, MIN_UDP_SIZE, edns, name, read_u16, record::Record, rtype,
};

const BADKEY: u16 = 17;
/// When a TSIG was made, and the error allowed in that.
const TIME_FIELDS_LEN: usize = 8;

/// TSIG (RFC 8945), or SIG(0), which covers no type (RFC 2931).
pub(super) fn is_signature(message: &[u8], record: &Record) -> bool {
    record.rtype == rtype::TSIG
        || record.rtype == rtype::SIG && message[record.data..record.end].starts_with(&[0, 0])
}

/// Adds the unsigned TSIG that says "unknown key" (RFC 8945 section 5.2.1) to the error reply at `start`. The record
/// is left out if `query` has no readable TSIG, or the names are too long for every client to take.
pub fn append_bad_key(out: &mut Vec<u8>, start: usize, query: &[u8], question: &[u8]) {
    let Some(record) = bad_key(query, question) else {
        return;
    };
    let Some(mut header) = Header::read(&out[start..]) else {
        return;
    };
    if out.len() - start + record.len() <= MIN_UDP_SIZE.into() {
        header.counts[2] += 1;
        out[start..][..HEADER_LEN].copy_from_slice(&header.to_bytes());
        out.extend_from_slice(&record);
    }
}

fn bad_key(query: &[u8], question: &[u8]) -> Option<Vec<u8>> {
    let tsig = Record::all_from(query, HEADER_LEN + question.len())
        .find(|record| record.rtype == rtype::TSIG)?;
    let query = &query[..tsig.end];
    let algorithm_end = name::check(query, tsig.data)?;
    let mut data = name::expand(query, tsig.data).to_vec();
    data.extend_from_slice(query.get(algorithm_end..algorithm_end + TIME_FIELDS_LEN)?);
    let (mac_len, id, other_len) = (0, read_u16(query, 0)?, 0);
    data.extend_from_slice(
        [mac_len, id, BADKEY, other_len]
            .map(u16::to_be_bytes)
            .as_flattened(),
    );

    name::check(query, tsig.start)?;
    let mut record = name::expand(query, tsig.start).to_vec();
    record.extend_from_slice(
        [rtype::TSIG, CLASS_ANY]
            .map(u16::to_be_bytes)
            .as_flattened(),
    );
    record.extend_from_slice(&0_u32.to_be_bytes());
    edns::with_length(&mut record, |out| out.extend_from_slice(&data));
    Some(record)
}
