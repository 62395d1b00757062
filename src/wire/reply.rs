//! A backend's reply: whether it can be trusted to parse, and where its parts are.

use super::{
    HEADER_LEN, Header, Question, edns, flag, name, rcode, read_u16, read_u32, record::Record,
    rotation::Run, rtype,
};

/// What one pass over a reply learned. The shape stands in for the header, which is rewritten for each client.
#[derive(Debug, Clone, Copy)]
pub struct Shape {
    pub(super) flags: u16,
    /// With the extended bits.
    pub rcode: u16,
    /// Records in each section, leaving out the OPT.
    pub(super) counts: [u16; 3],
    /// The message's length, leaving out the OPT.
    pub(super) len: u16,
    /// For how many seconds the answer may be reused: its lowest TTL, or RFC 2308's rule for a negative answer.
    pub ttl: u32,
    /// Where each section starts, if it has records.
    pub(super) starts: [u16; 3],
    /// `None` until the answer is made [ready to rotate](Answer::ready_to_rotate).
    pub(super) run: Option<Run>,
    has_cname: bool,
    /// Some owner is spelled out rather than compressed, and may need the client's letter case.
    pub(super) spelled_owner: bool,
    pub(super) extended_error: Option<u16>,
    /// What the OPT record advertises.
    pub udp_size: Option<u16>,
    /// Records follow the OPT, which therefore cannot simply be cut off.
    pub(super) opt_inside: bool,
}

impl Shape {
    pub fn answer_count(&self) -> u16 {
        self.counts[0]
    }

    pub fn has_authorities(&self) -> bool {
        self.counts[1] > 0
    }

    pub fn has_additionals(&self) -> bool {
        self.counts[2] > 0
    }

    /// Whether the answer proves that the name exists and has records.
    pub fn has_data(&self) -> bool {
        self.rcode == rcode::NOERROR && self.answer_count() > 0
    }

    pub fn has_cname(&self) -> bool {
        self.has_cname
    }

    pub fn is_truncated(&self) -> bool {
        self.flags & flag::TC != 0
    }

    pub fn set_truncated(&mut self) {
        self.flags |= flag::TC;
    }

    /// For an answer that has been cut back to its first CNAMEs, which are whole whatever came after them.
    pub fn end_at_cname(&mut self) {
        self.flags &= !flag::TC;
        self.rcode = rcode::NOERROR;
        self.extended_error = None;
    }

    /// Whether the backend reported an error instead of saying anything about the name.
    pub fn is_error(&self) -> bool {
        is_error(self.rcode)
    }
}

fn is_error(code: u16) -> bool {
    !matches!(code, rcode::NOERROR | rcode::NXDOMAIN | rcode::YXDOMAIN)
}

/// Whether `message` is an error reply without a question, as some servers send for REFUSED and FORMERR.
pub fn is_bare_error(message: &[u8]) -> bool {
    let Some(header) = Header::read(message) else {
        return false;
    };
    let lacks_question = header.questions == 0 || message.len() == HEADER_LEN;
    lacks_question && header.is_reply() && is_error(header.flags & flag::RCODE)
}

/// Whether an error reply to a query with EDNS suggests asking without (RFC 6891 section 7).
pub fn rejects_edns(message: &[u8]) -> bool {
    Header::read(message).is_some_and(|header| rcode::rejects_the_form(header.flags & flag::RCODE))
}

/// A reply that walks cleanly, without its OPT record.
#[derive(Debug, Clone, Copy)]
pub struct Answer<'a> {
    pub(super) bytes: &'a [u8],
    pub shape: Shape,
}

impl<'a> Answer<'a> {
    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    /// The question section, in the backend's letter case.
    pub fn question(&self) -> &'a [u8] {
        let end = name::skip(self.bytes, HEADER_LEN).map_or(HEADER_LEN, |name_end| name_end + 4);
        &self.bytes[HEADER_LEN..end]
    }

    /// Whether the question section is this question's, whatever the letter case.
    pub fn is_for(&self, question: &Question) -> bool {
        has_question(self.bytes, question)
    }

    /// A complete message, with a header that agrees with the contents.
    pub fn to_message(&self) -> Vec<u8> {
        let flags = self.shape.flags & !flag::RCODE | self.shape.rcode & flag::RCODE;
        let header = Header {
            id: 0,
            flags,
            questions: 1,
            counts: self.shape.counts,
        };
        [&header.to_bytes(), &self.bytes[HEADER_LEN..]].concat()
    }

    /// Whether the two make the same replies. What was left out of their bytes is in the shape.
    pub fn has_same_content_as(&self, other: &Answer<'_>) -> bool {
        let rest = |shape: &Shape| (shape.flags, shape.rcode, shape.counts, shape.extended_error);
        self.bytes == other.bytes && rest(&self.shape) == rest(&other.shape)
    }

    /// Finds the records that can change places, which every reply with a rotation would otherwise do for itself.
    pub fn ready_to_rotate(mut self) -> Self {
        self.shape.run = Some(self.run());
        self
    }

    pub(super) fn run(self) -> Run {
        self.shape.run.unwrap_or_else(|| Run::of(self))
    }

    pub fn to_owned(&self) -> OwnedAnswer {
        OwnedAnswer {
            bytes: self.bytes.to_vec(),
            shape: self.shape,
        }
    }
}

#[derive(Debug, Clone)]
pub struct OwnedAnswer {
    bytes: Vec<u8>,
    shape: Shape,
}

impl OwnedAnswer {
    /// Takes over what the OPT record of `original` said.
    pub(super) fn keep_opt_of(&mut self, original: &Shape) {
        let Shape {
            rcode,
            extended_error,
            udp_size,
            ..
        } = *original;
        self.shape = Shape {
            rcode,
            extended_error,
            udp_size,
            ..self.shape
        };
    }

    pub fn view(&self) -> Answer<'_> {
        Answer {
            bytes: &self.bytes,
            shape: self.shape,
        }
    }

    /// See [`Answer::ready_to_rotate`].
    pub fn make_ready_to_rotate(&mut self) {
        if self.shape.run.is_none() {
            self.shape = self.view().ready_to_rotate().shape;
        }
    }

    /// Takes on another answer, in the same allocation if that is large enough.
    pub fn assign(&mut self, answer: Answer<'_>) {
        self.bytes.clear();
        self.bytes.reserve_exact(answer.bytes.len());
        self.bytes.extend_from_slice(answer.bytes);
        self.shape = answer.shape;
    }

    pub fn allocated(&self) -> usize {
        self.bytes.capacity()
    }
}

/// Whether `message` is a reply to exactly this question. One about another subnet is not (RFC 7871 section 7.3).
pub fn answers_question(message: &[u8], question: &Question) -> bool {
    let has_one_question =
        Header::read(message).is_some_and(|header| header.is_reply() && header.questions == 1);
    if !has_one_question || !has_question(message, question) {
        return false;
    }
    match question.subnet {
        Some(sent) => echoed_subnet(message, question).is_none_or(|echo| sent.is_echoed_by(echo)),
        None => true,
    }
}

/// The data of the reply's client subnet option.
fn echoed_subnet<'a>(message: &'a [u8], question: &Question) -> Option<&'a [u8]> {
    let mut records = Record::all_from(message, HEADER_LEN + question.bytes().len());
    let opt = records.find(|record| record.rtype == rtype::OPT)?;
    let mut echo = None;
    edns::read_options(&message[opt.data..opt.end], |code, data| {
        if code == edns::SUBNET {
            echo.get_or_insert(data);
        }
        Some(())
    })?;
    echo
}

fn has_question(message: &[u8], question: &Question) -> bool {
    let ours = question.bytes();
    let name_len = question.name().len();
    let Some(theirs) = message.get(HEADER_LEN..HEADER_LEN + ours.len()) else {
        return false;
    };
    theirs == ours
        || theirs[..name_len].eq_ignore_ascii_case(&ours[..name_len])
            && theirs[name_len..] == ours[name_len..]
}

/// Sets TC on a datagram that the receive buffer cut short.
pub fn mark_truncated(message: &mut [u8]) {
    if let Some(byte) = message.get_mut(2) {
        *byte |= flag::TC.to_be_bytes()[0];
    }
}

/// Checks every record of a reply.
pub(super) fn scan_in_place(message: &[u8]) -> Option<Answer<'_>> {
    let header = Header::read(message)?;
    if header.questions != 1 || message.len() > u16::MAX.into() {
        return None;
    }
    let mut at = name::check(message, HEADER_LEN)? + 4;
    message.get(..at)?;
    let mut shape = Shape {
        flags: header.flags,
        rcode: header.flags & flag::RCODE,
        counts: [0; 3],
        len: at as u16,
        ttl: u32::MAX,
        starts: [0; 3],
        run: None,
        has_cname: false,
        spelled_owner: false,
        extended_error: None,
        udp_size: None,
        opt_inside: false,
    };
    let (mut seen_opt, mut seen_soa) = (false, false);
    'sections: for (section, count) in header.counts.into_iter().enumerate() {
        shape.starts[section] = at as u16;
        for _ in 0..count {
            let record = match Record::checked(message, at) {
                Some(record) => record,
                // A truncated reply may stop anywhere.
                None if shape.is_truncated() => break 'sections,
                None => return None,
            };
            at = record.end;
            if record.rtype == rtype::OPT {
                if section != 2 || std::mem::replace(&mut seen_opt, true) {
                    return None;
                }
                shape.note_opt(message, &record)?;
                continue;
            }
            shape.opt_inside |= seen_opt;
            shape.note_record(message, &record, section);
            if section == 1 && record.rtype == rtype::SOA {
                seen_soa = true;
                shape.ttl = shape.ttl.min(read_u32(message, record.end - 4)?);
            }
        }
    }
    if !seen_soa && (shape.answer_count() == 0 || shape.rcode != rcode::NOERROR) {
        shape.ttl = 0;
    }
    Some(Answer {
        bytes: &message[..shape.len.into()],
        shape,
    })
}

impl Shape {
    fn note_opt(&mut self, message: &[u8], opt: &Record) -> Option<()> {
        self.rcode |= u16::from(opt.ttl.to_be_bytes()[0]) << 4;
        self.udp_size = Some(opt.class);
        edns::read_options(&message[opt.data..opt.end], |code, data| {
            if code == edns::EXTENDED_ERROR {
                self.extended_error = self.extended_error.or(read_u16(data, 0));
            }
            Some(())
        })
    }

    fn note_record(&mut self, message: &[u8], record: &Record, section: usize) {
        self.counts[section] += 1;
        self.len = record.end as u16;
        self.ttl = self.ttl.min(record.lifetime());
        self.spelled_owner |= message[record.owner_end() - 1] == 0 && message[record.start] < 0xc0;
        self.has_cname |= section == 0 && record.rtype == rtype::CNAME;
    }
}
