//! Padding (RFC 7830), which hides the size of an encrypted reply.

use super::{HEADER_LEN, Header, edns, name, record::Record, rtype};

const PADDING: u16 = 12;
const OPTION_HEADER_LEN: usize = 4;
/// RFC 8467 section 4.1.
const REPLY_BLOCK: usize = 468;

/// A reply is padded only if its query was.
pub fn is_requested(query: &[u8]) -> bool {
    let mut is_padded = false;
    if let Some(opt) = find_opt(query) {
        edns::read_options(&query[opt.data..opt.end], |code, _| {
            is_padded |= code == PADDING;
            Some(())
        });
    }
    is_padded
}

/// Pads a reply that ends in its OPT record to a whole number of blocks, or as far as a message can go.
pub fn pad(reply: &mut Vec<u8>) {
    let opt = match find_opt(reply) {
        Some(opt) if opt.end == reply.len() => opt,
        _ => return,
    };
    let unpadded = reply.len() + OPTION_HEADER_LEN;
    let padded = unpadded.next_multiple_of(REPLY_BLOCK).min(u16::MAX.into());
    let Some(zeros) = padded.checked_sub(unpadded) else {
        return;
    };
    reply.extend_from_slice([PADDING, zeros as u16].map(u16::to_be_bytes).as_flattened());
    reply.resize(padded, 0);
    reply[opt.data - 2..opt.data].copy_from_slice(&((padded - opt.data) as u16).to_be_bytes());
}

fn find_opt(message: &[u8]) -> Option<Record> {
    let mut records = HEADER_LEN;
    for _ in 0..Header::read(message)?.questions {
        records = name::skip(message, records)? + 4;
    }
    Record::all_from(message, records).find(|record| record.rtype == rtype::OPT)
}
