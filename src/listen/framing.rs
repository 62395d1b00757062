//! DNS messages on a client's stream, each behind its length.

use crate::wire::HEADER_LEN;

/// A real query takes a few hundred bytes, even with padding or a signature.
const MAX_QUERY: usize = 8192;

#[derive(Debug, PartialEq, Eq)]
pub enum NextQuery<'a> {
    /// A query, and what follows it.
    Whole(&'a [u8], &'a [u8]),
    /// The header of a query that is too long to wait for. The header alone gets FORMERR, and the connection must then
    /// close.
    TooLong(&'a [u8]),
    Incomplete,
}

pub fn next_query(input: &[u8]) -> NextQuery<'_> {
    let Some((length, body)) = input.split_first_chunk() else {
        return NextQuery::Incomplete;
    };
    let length = usize::from(u16::from_be_bytes(*length));
    if length > MAX_QUERY {
        return match body.get(..HEADER_LEN) {
            Some(header) => NextQuery::TooLong(header),
            None => NextQuery::Incomplete,
        };
    }
    match body.split_at_checked(length) {
        Some((query, rest)) => NextQuery::Whole(query, rest),
        None => NextQuery::Incomplete,
    }
}

/// Appends the message that `write` appends, behind its length.
pub fn append(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    out.extend_from_slice(&[0, 0]);
    let start = out.len();
    write(out);
    let length = (out.len() - start) as u16;
    out[start - 2..start].copy_from_slice(&length.to_be_bytes());
}
