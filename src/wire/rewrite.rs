//! Writes an answer anew, for the queries whose answer is not one backend's as it came: under an alias, after a CNAME,
//! or from fixed records. Names are compressed as they are written, so a large answer grows little.

use std::{hash::BuildHasher, ops::Range};

use arrayvec::ArrayVec;
use foldhash::fast::RandomState;
use hashbrown::HashTable;

use super::{
    Answer, CLASS_IN, HEADER_LEN, Header, Question, Ttl, flag,
    name::{self, MAX_NAME_LEN, POINTER_REACH},
    rcode,
    record::Record,
    reply::scan_in_place,
    rtype,
};

/// Leaves room for an OPT record with every option.
const MAX_MESSAGE_LEN: usize = 65_100;
/// Its one name is never compressed (RFC 3403 section 4.1).
const NAPTR: u16 = 35;

pub type NameBytes = ArrayVec<u8, MAX_NAME_LEN>;

/// Moves the names at and below one suffix to another. Both are in wire form.
#[derive(Debug, Clone, Copy)]
pub struct Renaming<'a> {
    pub from: &'a [u8],
    pub to: &'a [u8],
}

impl Renaming<'_> {
    /// `None` if the name would become too long.
    pub fn apply(&self, name: &[u8]) -> Option<NameBytes> {
        let is_below = name::suffixes(name).any(|suffix| suffix.eq_ignore_ascii_case(self.from));
        let (kept, suffix) = if is_below {
            (&name[..name.len() - self.from.len()], self.to)
        } else {
            (name, &[][..])
        };
        let mut renamed = NameBytes::try_from(kept).ok()?;
        renamed.try_extend_from_slice(suffix).ok()?;
        Some(renamed)
    }
}

/// One of the answers that make up a reply.
#[derive(Clone, Copy)]
pub struct Part<'a> {
    pub answer: Answer<'a>,
    pub ttl: Ttl,
    pub renaming: Option<Renaming<'a>>,
}

/// Why parts could not be joined.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RewriteError {
    NameTooLong,
    /// A record of an obsolete type may hold a compressed name in a place that is not known here.
    UnknownNames,
}

/// Keeps its buffers from one answer to the next.
#[derive(Debug, Default)]
pub struct Rewriter {
    message: Vec<u8>,
    /// The names in `message` that can be pointed to: where each is in `spellings`, and where in `message`.
    written: HashTable<(Range<usize>, usize)>,
    spellings: Vec<u8>,
    hasher: RandomState,
}

impl Rewriter {
    /// The answer to `question` that has the answer sections of `cnames`, and then all of `last`.
    pub fn join<'p>(
        &mut self,
        question: &[u8],
        cnames: impl Iterator<Item = Part<'p>> + Clone,
        last: Part<'p>,
    ) -> Result<Answer<'_>, RewriteError> {
        let parts = cnames.map(|part| (part, 1)).chain([(last, 3)]);
        // RFC 2782 forbids compressed targets, but every client reads them, and that is better than losing records.
        let mut written = self.write_records(question, parts.clone(), false)?;
        if !written.is_whole {
            written = self.write_records(question, parts.clone(), true)?;
        }
        let mut flags = flag::QR
            | flag::AD
            | last.answer.shape.flags & flag::AA
            | last.answer.shape.rcode & flag::RCODE;
        for (
            Part {
                answer, renaming, ..
            },
            _,
        ) in parts
        {
            flags |= answer.shape.flags & flag::TC;
            flags &= if renaming.is_some() {
                !flag::AD
            } else {
                answer.shape.flags | !flag::AD
            };
        }
        flags |= if written.is_whole { 0 } else { flag::TC };
        self.message[..HEADER_LEN].copy_from_slice(
            &Header {
                id: 0,
                flags,
                questions: 1,
                counts: written.counts,
            }
            .to_bytes(),
        );
        let mut answer = scan_in_place(&self.message).ok_or(RewriteError::UnknownNames)?;
        answer.shape.extended_error = last.answer.shape.extended_error;
        Ok(answer)
    }

    /// Each part comes with the number of its sections that are wanted.
    fn write_records<'p>(
        &mut self,
        question: &[u8],
        parts: impl Iterator<Item = (Part<'p>, usize)>,
        compresses_targets: bool,
    ) -> Result<Written, RewriteError> {
        self.written.clear();
        self.spellings.clear();
        self.message.clear();
        self.message.resize(HEADER_LEN, 0);
        let (name, _) = Question::split(question);
        self.write_name(name, false);
        self.message.extend_from_slice(&question[name.len()..]);

        let mut counts = [0; 3];
        for (part, sections) in parts {
            let Answer { bytes, shape } = part.answer;
            let mut records = Record::all_from(bytes, HEADER_LEN + part.answer.question().len());
            for (section, &count) in shape.counts.iter().enumerate().take(sections) {
                for record in records.by_ref().take(count.into()) {
                    let start = self.message.len();
                    self.write_record(&part, &record, compresses_targets)?;
                    if self.message.len() > MAX_MESSAGE_LEN {
                        self.message.truncate(start);
                        return Ok(Written {
                            counts,
                            is_whole: false,
                        });
                    }
                    counts[section] += 1;
                }
            }
        }
        Ok(Written {
            counts,
            is_whole: true,
        })
    }

    fn write_record(
        &mut self,
        part: &Part<'_>,
        record: &Record,
        compresses_targets: bool,
    ) -> Result<(), RewriteError> {
        let source = part.answer.bytes;
        if !record.has_known_names() && record.rtype != NAPTR {
            return Err(RewriteError::UnknownNames);
        }
        self.copy_name(part, record.start, true)?;
        self.message
            .extend_from_slice(&source[record.owner_end()..record.ttl_offset()]);
        self.message
            .extend_from_slice(&part.ttl.of(record).to_be_bytes());
        self.message.extend_from_slice(&[0; 2]);
        let (data_start, mut at) = (self.message.len(), record.data);
        for name_start in record.names(source).skip(1) {
            self.message.extend_from_slice(&source[at..name_start]);
            at = self.copy_name(
                part,
                name_start,
                record.rtype != rtype::SRV || compresses_targets,
            )?;
        }
        self.message.extend_from_slice(&source[at..record.end]);
        let data_len = (self.message.len() - data_start) as u16;
        self.message[data_start - 2..data_start].copy_from_slice(&data_len.to_be_bytes());
        Ok(())
    }

    /// Returns where the name ends in the part.
    fn copy_name(
        &mut self,
        part: &Part<'_>,
        start: usize,
        compress: bool,
    ) -> Result<usize, RewriteError> {
        let mut name = NameBytes::new();
        let end = name::walk(part.answer.bytes, start, |label| {
            name.extend(label.iter().copied())
        });
        if let Some(renaming) = part.renaming {
            name = renaming.apply(&name).ok_or(RewriteError::NameTooLong)?;
        }
        self.write_name(&name, compress);
        end.ok_or(RewriteError::UnknownNames)
    }

    fn write_name(&mut self, name: &[u8], compress: bool) {
        let Self {
            message,
            written,
            spellings,
            hasher,
        } = self;
        let start = spellings.len();
        spellings.extend(name.iter().map(u8::to_ascii_lowercase));
        let (end, known_before) = (spellings.len(), written.len());
        let mut rest: &[u8] = &[0];
        let mut pointer = [0; 2];
        for suffix in name::suffixes(name).filter(|suffix| suffix.len() > 1) {
            let spelling = end - suffix.len()..end;
            let hash = hasher.hash_one(&spellings[spelling.clone()]);
            match written.find(hash, |(other, _)| {
                spellings[other.clone()] == spellings[spelling.clone()]
            }) {
                Some(&(_, place)) => {
                    name::write_pointer(&mut pointer, place);
                    rest = if compress { &pointer } else { suffix };
                    break;
                }
                None if message.len() < POINTER_REACH => {
                    let rehash = |(other, _): &(Range<usize>, usize)| {
                        hasher.hash_one(&spellings[other.clone()])
                    };
                    written.insert_unique(hash, (spelling, message.len()), rehash);
                }
                None => {}
            }
            message.extend_from_slice(&suffix[..=usize::from(suffix[0])]);
        }
        message.extend_from_slice(rest);
        if written.len() == known_before {
            spellings.truncate(start);
        }
    }
}

struct Written {
    counts: [u16; 3],
    is_whole: bool,
}

/// An authoritative answer to `question`, written into `buffer`. `data` holds one record each, all of one type.
pub fn compose<'b>(
    buffer: &'b mut Vec<u8>,
    question: &Question,
    (rtype, ttl): (u16, u32),
    data: &[Box<[u8]>],
) -> Option<Answer<'b>> {
    let counts = [data.len().try_into().ok()?, 0, 0];
    buffer.clear();
    buffer.extend(
        Header {
            id: 0,
            flags: flag::QR | flag::AA | rcode::NOERROR,
            questions: 1,
            counts,
        }
        .to_bytes(),
    );
    buffer.extend_from_slice(question.bytes());
    let mut owner = [0; 2];
    name::write_pointer(&mut owner, HEADER_LEN);
    for data in data {
        buffer
            .extend_from_slice([owner, rtype.to_be_bytes(), CLASS_IN.to_be_bytes()].as_flattened());
        buffer.extend(ttl.to_be_bytes());
        buffer.extend(u16::try_from(data.len()).ok()?.to_be_bytes());
        buffer.extend_from_slice(data);
    }
    scan_in_place(buffer)
}
