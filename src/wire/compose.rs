//! Writes the answers that are the gateway's own.

use super::{
    Answer, CLASS_IN, HEADER_LEN, Header, Question, edns, flag, name, rcode, reply::scan_in_place,
    rtype,
};

/// The mailbox of a zone that a server makes up locally (RFC 6303 section 3).
const SOA_MAILBOX: &[u8] = b"\x06nobody\x07invalid\0";
/// The refresh, retry and expire fields, from the same place. Only a secondary server would read them.
const SOA_TIMERS: [u32; 3] = [3600, 1200, 604_800];

/// A negative answer (RFC 2308).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Denial {
    /// True gives NODATA, and false NXDOMAIN.
    pub name_exists: bool,
    /// For how many seconds a client may keep the answer.
    pub ttl: u32,
    /// The serial of the backend's SOA, if a backend has denied the name. Consul puts the time of its answer there.
    pub serial: Option<u32>,
}

impl Denial {
    /// A NODATA of the gateway's own.
    pub fn no_data(ttl: u32) -> Self {
        Self {
            name_exists: true,
            ttl,
            serial: None,
        }
    }
}

/// An authoritative answer to `question`, written into `buffer`. `data` holds one record each, all of one type.
pub fn compose<'b>(
    buffer: &'b mut Vec<u8>,
    question: &Question,
    rtype: u16,
    ttl: u32,
    data: &[Box<[u8]>],
) -> Option<Answer<'b>> {
    begin(
        buffer,
        question,
        rcode::NOERROR,
        [data.len().try_into().ok()?, 0, 0],
    );
    for data in data {
        write_record_head(buffer, HEADER_LEN, rtype, ttl);
        edns::with_length(buffer, |out| out.extend_from_slice(data));
    }
    scan_in_place(buffer)
}

/// An authoritative denial, written into `buffer`. Its SOA is owned by `apex`, a suffix of the question's name.
pub fn compose_denial<'b>(
    buffer: &'b mut Vec<u8>,
    question: &Question,
    denial: Denial,
    apex: &[u8],
) -> Option<Answer<'b>> {
    let apex = HEADER_LEN + question.name().len().checked_sub(apex.len())?;
    let rcode = if denial.name_exists {
        rcode::NOERROR
    } else {
        rcode::NXDOMAIN
    };
    begin(buffer, question, rcode, [0, 1, 0]);
    write_record_head(buffer, apex, rtype::SOA, denial.ttl);
    edns::with_length(buffer, |out| {
        out.extend(name::pointer_to(apex));
        out.extend_from_slice(SOA_MAILBOX);
        out.extend(denial.serial.unwrap_or(1).to_be_bytes());
        out.extend_from_slice(SOA_TIMERS.map(u32::to_be_bytes).as_flattened());
        out.extend(denial.ttl.to_be_bytes());
    });
    scan_in_place(buffer)
}

fn begin(buffer: &mut Vec<u8>, question: &Question, rcode: u16, counts: [u16; 3]) {
    let header = Header {
        id: 0,
        flags: flag::QR | flag::AA | rcode,
        questions: 1,
        counts,
    };
    buffer.clear();
    buffer.extend(header.to_bytes());
    buffer.extend_from_slice(question.bytes());
}

/// All that comes before the length of the data. `owner` is where that name already stands in the message.
fn write_record_head(buffer: &mut Vec<u8>, owner: usize, rtype: u16, ttl: u32) {
    buffer.extend(name::pointer_to(owner));
    buffer.extend(rtype.to_be_bytes());
    buffer.extend(CLASS_IN.to_be_bytes());
    buffer.extend(ttl.to_be_bytes());
}
