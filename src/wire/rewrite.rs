//! Writes an answer anew, when it is not one backend's as it came: under an alias, after a CNAME, or with records
//! left out. Names are compressed as they are written, so a large answer grows little.

use std::{hash::BuildHasher, ops::Range};

use foldhash::fast::RandomState;
use hashbrown::HashTable;

use super::{
    Answer, HEADER_LEN, Header, NameBytes, Question, RecordView, Shape, Ttl, edns, flag,
    name::{self, POINTER_REACH},
    reply::scan_in_place,
    rtype,
};

/// Leaves room for an OPT record with every option.
const MAX_MESSAGE_LEN: usize = 65_100;

/// Moves the names at and below one suffix to another. Both are in wire form.
#[derive(Debug, Clone, Copy)]
pub struct Renaming<'a> {
    pub from: &'a [u8],
    pub to: &'a [u8],
}

impl Renaming<'_> {
    /// `None` if the name would become too long.
    pub fn apply(&self, name: &[u8]) -> Option<NameBytes> {
        if !name::is_within(name, self.from) {
            return NameBytes::try_from(name).ok();
        }
        let mut renamed = NameBytes::try_from(&name[..name.len() - self.from.len()]).ok()?;
        renamed.try_extend_from_slice(self.to).ok()?;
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

impl Part<'_> {
    fn renamed(&self, name: NameBytes) -> Result<NameBytes, RewriteError> {
        match self.renaming {
            Some(renaming) => renaming.apply(&name).ok_or(RewriteError::NameTooLong),
            None => Ok(name),
        }
    }

    fn owner_of(&self, record: RecordView<'_>) -> Result<NameBytes, RewriteError> {
        let owner = name::expand(self.answer.bytes, record.bounds.start);
        // The SOA of `dc1.consul` is owned by `consul`, which a resolver would discard as no part of the alias.
        if record.rtype() == rtype::SOA
            && let Some(Renaming { from, to }) = self.renaming
            && name::is_within(from, &owner)
            && name::is_within(&self.answer.last_name(), from)
        {
            return NameBytes::try_from(to).map_err(|_| RewriteError::NameTooLong);
        }
        self.renamed(owner)
    }
}

/// What becomes of one record in [`Rewriter::edit`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RecordEdit<'a> {
    Keep,
    Drop,
    /// Records of the same owner and type take its place. Their data holds no name.
    Replace {
        ttl: u32,
        data: &'a [Box<[u8]>],
    },
}

/// Why an answer could not be written anew.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RewriteError {
    NameTooLong,
    /// A record of an obsolete type may hold a compressed name in a place that is not known here.
    UnknownNames,
}

/// One record of the new answer.
#[derive(Clone, Copy)]
struct NewRecord<'a> {
    part: Part<'a>,
    record: RecordView<'a>,
    ttl: u32,
    /// In place of the record's own.
    data: Option<&'a [u8]>,
}

impl<'a> NewRecord<'a> {
    fn copy(part: Part<'a>, record: RecordView<'a>) -> Self {
        Self {
            part,
            record,
            ttl: part.ttl.of(record.bounds.lifetime()),
            data: None,
        }
    }
}

struct WrittenRecords {
    counts: [u16; 3],
    is_whole: bool,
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
        let mut shape = last.answer.shape;
        for part in cnames.clone().chain([last]) {
            shape.flags |= part.answer.shape.flags & flag::TC;
            if part.renaming.is_some() || part.answer.shape.flags & flag::AD == 0 {
                shape.flags &= !flag::AD;
            }
        }
        let earlier = cnames.flat_map(|part| {
            part.answer
                .answers()
                .map(move |record| NewRecord::copy(part, record))
        });
        let rest = last
            .answer
            .records()
            .map(|record| NewRecord::copy(last, record));
        self.write(question, earlier.chain(rest), &shape)
    }

    /// `answer` with one edit for each of its records, in their order.
    pub fn edit(
        &mut self,
        answer: Answer<'_>,
        ttl: Ttl,
        edits: &[RecordEdit<'_>],
    ) -> Result<Answer<'_>, RewriteError> {
        let part = Part {
            answer,
            ttl,
            renaming: None,
        };
        let mut records = Vec::new();
        for (record, &edit) in answer.records().zip(edits) {
            match edit {
                RecordEdit::Keep => records.push(NewRecord::copy(part, record)),
                RecordEdit::Drop => {}
                RecordEdit::Replace { ttl, data } => {
                    records.extend(data.iter().map(|data| NewRecord {
                        part,
                        record,
                        ttl,
                        data: Some(data),
                    }))
                }
            }
        }
        self.write(answer.question(), records.iter().copied(), &answer.shape)
    }

    /// The new answer takes its flags, its rcode and its extended error from `model`.
    fn write<'p>(
        &mut self,
        question: &[u8],
        records: impl Iterator<Item = NewRecord<'p>> + Clone,
        model: &Shape,
    ) -> Result<Answer<'_>, RewriteError> {
        // RFC 2782 forbids compressed targets, but every client reads them, and that is better than losing records.
        let mut written = self.write_records(question, records.clone(), false)?;
        if !written.is_whole {
            written = self.write_records(question, records, true)?;
        }
        let mut flags =
            flag::QR | model.flags & (flag::AA | flag::AD | flag::TC) | model.rcode & flag::RCODE;
        if !written.is_whole {
            flags |= flag::TC;
        }
        let header = Header {
            id: 0,
            flags,
            questions: 1,
            counts: written.counts,
        };
        self.message[..HEADER_LEN].copy_from_slice(&header.to_bytes());
        let mut answer = scan_in_place(&self.message).ok_or(RewriteError::UnknownNames)?;
        answer.shape.extended_error = model.extended_error;
        Ok(answer)
    }

    fn write_records<'p>(
        &mut self,
        question: &[u8],
        records: impl Iterator<Item = NewRecord<'p>>,
        compresses_targets: bool,
    ) -> Result<WrittenRecords, RewriteError> {
        self.written.clear();
        self.spellings.clear();
        self.message.clear();
        self.message.resize(HEADER_LEN, 0);
        let (name, _) = Question::split(question);
        self.write_name(name, false);
        self.message.extend_from_slice(&question[name.len()..]);

        let mut written = WrittenRecords {
            counts: [0; 3],
            is_whole: true,
        };
        for new in records {
            let start = self.message.len();
            self.write_record(&new, compresses_targets)?;
            if self.message.len() > MAX_MESSAGE_LEN {
                self.message.truncate(start);
                written.is_whole = false;
                break;
            }
            written.counts[new.record.section as usize] += 1;
        }
        Ok(written)
    }

    fn write_record(
        &mut self,
        new: &NewRecord<'_>,
        compresses_targets: bool,
    ) -> Result<(), RewriteError> {
        let NewRecord { part, record, .. } = new;
        let (source, bounds) = (part.answer.bytes, record.bounds);
        // The one name of a NAPTR record is never compressed (RFC 3403 section 4.1).
        if !bounds.has_known_names() && bounds.rtype != rtype::NAPTR {
            return Err(RewriteError::UnknownNames);
        }
        self.write_name(&part.owner_of(*record)?, true);
        self.message
            .extend_from_slice(&source[bounds.owner_end()..bounds.ttl_offset()]);
        self.message.extend_from_slice(&new.ttl.to_be_bytes());
        if let Some(data) = new.data {
            edns::with_length(&mut self.message, |out| out.extend_from_slice(data));
            return Ok(());
        }
        self.message.extend_from_slice(&[0; 2]);
        let data_start = self.message.len();
        let mut at = bounds.data;
        for name_start in bounds.names(source).skip(1) {
            self.message.extend_from_slice(&source[at..name_start]);
            let name = part.renamed(name::expand(source, name_start))?;
            self.write_name(&name, bounds.rtype != rtype::SRV || compresses_targets);
            at = name::skip(source, name_start).ok_or(RewriteError::UnknownNames)?;
        }
        self.message.extend_from_slice(&source[at..bounds.end]);
        let data_len = (self.message.len() - data_start) as u16;
        self.message[data_start - 2..data_start].copy_from_slice(&data_len.to_be_bytes());
        Ok(())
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
        let end = spellings.len();
        let known_before = written.len();
        for suffix in name::suffixes(name) {
            if suffix == [0] {
                message.push(0);
                break;
            }
            let spelling = end - suffix.len()..end;
            let hash = hasher.hash_one(&spellings[spelling.clone()]);
            let is_same = |(other, _): &(Range<usize>, usize)| {
                spellings[other.clone()] == spellings[spelling.clone()]
            };
            if let Some(&(_, place)) = written.find(hash, is_same) {
                if compress {
                    message.extend(name::pointer_to(place));
                } else {
                    message.extend_from_slice(suffix);
                }
                break;
            }
            if message.len() < POINTER_REACH {
                let rehash =
                    |(other, _): &(Range<usize>, usize)| hasher.hash_one(&spellings[other.clone()]);
                written.insert_unique(hash, (spelling, message.len()), rehash);
            }
            message.extend_from_slice(&suffix[..=usize::from(suffix[0])]);
        }
        if written.len() == known_before {
            spellings.truncate(start);
        }
    }
}
