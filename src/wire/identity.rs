//! The name by which one gateway is told from the others behind a balancer.

use super::{
    Answer, CLASS_CHAOS, Header, OwnedAnswer, Question, edns, flag, read_u16, reply::scan_in_place,
    rtype,
};

/// RFC 4892 section 2.3.
const ID_SERVER: &[u8] = b"\x02id\x06server\0";

#[derive(Debug)]
pub struct Identity {
    text: Box<[u8]>,
    id_server: OwnedAnswer,
}

impl Identity {
    /// `None` if the text is too long for a TXT record's string.
    pub fn new(text: &str) -> Option<Self> {
        let length = u8::try_from(text.len()).ok()?;
        let question = [
            ID_SERVER,
            &rtype::TXT.to_be_bytes(),
            &CLASS_CHAOS.to_be_bytes(),
        ]
        .concat();
        let header = Header {
            id: 0,
            flags: flag::QR | flag::AA,
            questions: 1,
            counts: [1, 0, 0],
        };
        let mut message = [
            &header.to_bytes()[..],
            &question,
            &question,
            &0_u32.to_be_bytes(),
        ]
        .concat();
        edns::with_length(&mut message, |out| {
            out.extend([length].iter().chain(text.as_bytes()))
        });
        Some(Self {
            text: text.as_bytes().into(),
            id_server: scan_in_place(&message)?.to_owned(),
        })
    }

    /// The data of the NSID option (RFC 5001).
    pub fn nsid(&self) -> &[u8] {
        &self.text
    }

    /// The answer to a question section, if that asks for the identity.
    pub fn answer_to(&self, question: &[u8]) -> Option<Answer<'_>> {
        let (name, qtype) = Question::split(question);
        let is_chaos = read_u16(question, name.len() + 2) == Some(CLASS_CHAOS);
        if is_chaos
            && matches!(qtype, rtype::TXT | rtype::ANY)
            && name.eq_ignore_ascii_case(ID_SERVER)
        {
            Some(self.id_server.view())
        } else {
            None
        }
    }
}
