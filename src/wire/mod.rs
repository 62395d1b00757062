//! Reads and edits DNS messages in place. Only [`compose`], [`rebuild`] and [`rewrite`] write records anew, off the
//! fast path.

mod compose;
mod contents;
mod edns;
mod identity;
mod name;
pub mod padding;
mod query;
mod rebuild;
mod record;
mod reply;
mod respond;
mod rewrite;
mod rotation;
mod sections;
mod signature;

pub use compose::{Denial, compose, compose_denial};
pub use contents::{AnswerMember, Contents};
pub use edns::{ExtendedError, Subnet, Trail};
pub use identity::Identity;
pub use name::{MAX_NAME_LEN, NameBytes, is_reverse_name, is_within, labels, suffixes};
pub use query::{Fault, Query, Question, QuestionBytes, Request};
pub use rebuild::{Subset, scan};
pub use reply::{
    Answer, OwnedAnswer, Shape, answers_question, is_bare_error, mark_truncated, rejects_edns,
};
pub use respond::{Edits, Opt, Summary, Ttl, write_answer, write_error};
pub use rewrite::{Part, RecordEdit, Renaming, RewriteError, Rewriter};
pub use sections::{MAX_CHAIN_LEN, RecordView, Section};
pub use signature::append_bad_key;

pub const HEADER_LEN: usize = 12;
/// What every client takes over UDP.
pub const MIN_UDP_SIZE: u16 = 512;
/// Fits the smallest MTU in common use, 1,280 bytes (DNS Flag Day 2020).
pub const UNFRAGMENTED_UDP_SIZE: u16 = 1232;
/// The most that an IPv4 datagram can carry.
pub const MAX_UDP_SIZE: u16 = 65_507;

pub mod rtype {
    pub const A: u16 = 1;
    pub const NS: u16 = 2;
    pub const CNAME: u16 = 5;
    pub const SOA: u16 = 6;
    pub const PTR: u16 = 12;
    pub const MX: u16 = 15;
    pub const TXT: u16 = 16;
    pub const SIG: u16 = 24;
    pub const AAAA: u16 = 28;
    pub const SRV: u16 = 33;
    pub const NAPTR: u16 = 35;
    pub const DNAME: u16 = 39;
    pub const OPT: u16 = 41;
    pub const RRSIG: u16 = 46;
    pub const HTTPS: u16 = 65;
    pub const TSIG: u16 = 250;
    pub const IXFR: u16 = 251;
    pub const AXFR: u16 = 252;
    pub const ANY: u16 = 255;

    pub fn is_address(rtype: u16) -> bool {
        matches!(rtype, A | AAAA)
    }
}

pub mod rcode {
    pub const NOERROR: u16 = 0;
    pub const FORMERR: u16 = 1;
    pub const SERVFAIL: u16 = 2;
    pub const NXDOMAIN: u16 = 3;
    pub const NOTIMP: u16 = 4;
    pub const REFUSED: u16 = 5;
    pub const YXDOMAIN: u16 = 6;
    pub const NOTAUTH: u16 = 9;
    pub const BADVERS: u16 = 16;

    /// Whether a server that does not know EDNS, or one of its options, would give this rcode.
    pub fn rejects_the_form(rcode: u16) -> bool {
        matches!(rcode, FORMERR | NOTIMP)
    }
}

/// Bits of the header's second word.
mod flag {
    pub const QR: u16 = 0x8000;
    pub const OPCODE: u16 = 0x7800;
    pub const AA: u16 = 0x0400;
    pub const TC: u16 = 0x0200;
    pub const RD: u16 = 0x0100;
    pub const RA: u16 = 0x0080;
    pub const AD: u16 = 0x0020;
    pub const CD: u16 = 0x0010;
    pub const RCODE: u16 = 0x000f;
}

const CLASS_IN: u16 = 1;
const CLASS_CHAOS: u16 = 3;
const CLASS_ANY: u16 = 255;

#[derive(Debug, Clone, Copy)]
struct Header {
    id: u16,
    flags: u16,
    questions: u16,
    /// Records in the answer, authority and additional sections.
    counts: [u16; 3],
}

impl Header {
    fn read(message: &[u8]) -> Option<Self> {
        let (words, _) = message.first_chunk::<HEADER_LEN>()?.as_chunks();
        let word = |index: usize| u16::from_be_bytes(words[index]);
        Some(Self {
            id: word(0),
            flags: word(1),
            questions: word(2),
            counts: [word(3), word(4), word(5)],
        })
    }

    /// Whether the message is the reply to an ordinary query.
    fn is_reply(self) -> bool {
        self.flags & (flag::QR | flag::OPCODE) == flag::QR
    }

    fn to_bytes(self) -> [u8; HEADER_LEN] {
        let [answers, authorities, additionals] = self.counts;
        let words = [
            self.id,
            self.flags,
            self.questions,
            answers,
            authorities,
            additionals,
        ];
        let mut bytes = [0; HEADER_LEN];
        bytes.copy_from_slice(words.map(u16::to_be_bytes).as_flattened());
        bytes
    }
}

/// `None` if the message is too short to have an id.
pub fn message_id(message: &[u8]) -> Option<u16> {
    read_u16(message, 0)
}

fn read_u16(bytes: &[u8], at: usize) -> Option<u16> {
    bytes
        .get(at..)?
        .first_chunk()
        .copied()
        .map(u16::from_be_bytes)
}

fn read_u32(bytes: &[u8], at: usize) -> Option<u32> {
    bytes
        .get(at..)?
        .first_chunk()
        .copied()
        .map(u32::from_be_bytes)
}
