//! One stored answer, and what is kept beside it to judge it by.

use std::time::Instant;

use foldhash::HashSet;

use super::{
    eviction::{QueuePlace, Worth},
    key::{QuestionKey, Selection},
    subject::SubjectState,
    wholeness::Steadiness,
};
use crate::{
    backend::Health,
    engine::upstream::Origin,
    wire::{Answer, AnswerMember, Contents, OwnedAnswer, Question, Subnet, rcode},
};

/// The index, the eviction queue and the allocator's rounding, for one answer. Under a flood the tables are half empty.
const OVERHEAD: usize = size_of::<Stored>() + 256;
/// Uses within one lifetime that make an answer worth fetching early.
const BUSY_HITS: u32 = 3;

#[derive(Debug, Clone, Copy)]
pub(super) struct Provenance {
    pub origin: Origin,
    /// Until when the answer's backend is known to have followed the catalog. Answers are ordered by this first.
    pub as_of: Option<Instant>,
    /// False for an answer that was loaded from disk, and for an NXDOMAIN that got no second opinion.
    pub reusable: bool,
    /// The backend has given more addresses than this, so no limit has cut the answer.
    pub is_below_limit: bool,
}

impl Provenance {
    pub fn is_newer_than(&self, other: &Self) -> bool {
        (self.as_of, self.origin.sent) > (other.as_of, other.origin.sent)
    }

    /// Nothing vouches for a backend that fails a probe, yet nothing shows that it is behind.
    pub fn may_be_current(&self) -> bool {
        self.origin.health == Health::Wrong
    }

    /// Whether the answer may show a change that came after `other`, although it is not known to be newer.
    pub fn may_be_newer_than(&self, other: &Self) -> bool {
        self.may_be_current() && self.origin.sent > other.origin.sent
    }
}

/// How clients have used a question. The usage outlives each answer to that question.
#[derive(Debug, Clone, Copy)]
pub(super) struct Usage {
    pub last: Instant,
    pub is_repeated: bool,
    /// The question was asked since eviction last passed over its answer.
    pub is_recent: bool,
}

#[derive(Debug, Clone)]
pub(super) struct Stored {
    pub key: QuestionKey,
    pub selection: Selection,
    pub provenance: Provenance,
    pub contents: Contents,
    pub steadiness: Steadiness,
    /// A record that the answer lacks does not exist.
    pub is_complete: bool,
    /// What earlier answers of the subject held, and this answer has shown to be gone.
    pub dropped: Box<[AnswerMember]>,
    /// A newer answer of the subject contradicts this answer, which is therefore not served.
    pub is_outdated: bool,
    /// A newer answer has shown that the subject has changed.
    pub is_suspect: bool,
    /// The answer has changed, or become outdated, since it was last saved.
    pub is_unsaved: bool,
    /// When the question was last chosen to be fetched again with no client waiting.
    pub asked_again: Option<Instant>,
    pub usage: Usage,
    pub worth: Worth,
    pub place: Option<QueuePlace>,
    answer: OwnedAnswer,
    has_foreign_addresses: bool,
    bits: u16,
    subnet: Option<Subnet>,
    /// Uses since the answer was stored. The count also rotates the records.
    hits: u32,
}

/// An answer on its way into the store.
pub(super) struct NewAnswer<'a> {
    pub question: &'a Question,
    pub answer: Answer<'a>,
    pub contents: Contents,
    pub provenance: Provenance,
    pub arrival: Arrival,
}

/// Why an answer has come.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::engine) enum Arrival {
    ForClients,
    /// Such an answer prompts no further fetches, so that the store cannot keep itself busy.
    InBackground,
    FromDisk {
        last_used: Instant,
        saved_as: SavedAs,
    },
}

/// What a saved answer needs beside its message.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SavedAs {
    Ordinary,
    /// Records that are known to be all there are.
    Complete,
    /// An NXDOMAIN for a name that had records.
    Removal,
    /// An answer that a newer one has contradicted, and that is saved only to end its earlier copy.
    Outdated,
}

impl Stored {
    pub fn new(key: QuestionKey, selection: Selection, new: &NewAnswer<'_>) -> Self {
        let last = match new.arrival {
            Arrival::FromDisk { last_used, .. } => last_used,
            _ => new.provenance.origin.sent,
        };
        Self {
            key,
            selection,
            provenance: new.provenance,
            contents: new.contents,
            steadiness: Steadiness::default(),
            is_complete: false,
            dropped: Box::default(),
            is_outdated: false,
            is_suspect: false,
            is_unsaved: false,
            asked_again: None,
            usage: Usage {
                last,
                is_repeated: false,
                is_recent: false,
            },
            worth: Worth::Other,
            place: None,
            answer: new.answer.to_owned(),
            has_foreign_addresses: has_foreign_addresses(new.answer),
            bits: new.question.bits(),
            subnet: new.question.subnet,
            hits: 0,
        }
    }

    /// Takes on a later answer to the same question, in the same memory if that is large enough.
    pub fn replace(&mut self, new: &NewAnswer<'_>) {
        self.answer.assign(new.answer);
        self.provenance = Provenance {
            as_of: new.provenance.as_of.max(self.provenance.as_of),
            ..new.provenance
        };
        if std::mem::replace(&mut self.contents, new.contents) != new.contents {
            self.has_foreign_addresses = has_foreign_addresses(new.answer);
        }
        (self.is_outdated, self.is_suspect) = (false, false);
        (self.hits, self.asked_again) = (0, None);
    }

    /// Adds to what the answer has shown to be gone. The latest losses come first.
    pub fn note_dropped(&mut self, gone: Vec<AnswerMember>) {
        let mut seen = HashSet::default();
        let mut dropped = [&gone, &*self.dropped].concat();
        dropped.retain(|member| seen.insert(*member));
        self.dropped = dropped.into();
    }

    pub fn answer(&self) -> Answer<'_> {
        self.answer.view()
    }

    /// Whether only a change of its subject can change the answer. What lies behind a CNAME or a host name is another
    /// subject's, and an answer at Consul's limit of size is a random part.
    pub fn is_decided_by_subject(&self) -> bool {
        let shape = self.answer().shape;
        !shape.has_cname() && !shape.is_truncated() && !self.has_foreign_addresses
    }

    pub fn sent(&self) -> Instant {
        self.provenance.origin.sent
    }

    /// In the letter case of the backend's reply.
    pub fn name(&self) -> &[u8] {
        Question::split(self.answer().question()).0
    }

    pub fn qtype(&self) -> u16 {
        Question::split(self.answer().question()).1
    }

    pub fn question(&self) -> Question {
        Question::new(self.name(), self.qtype()).with_flags(self.bits, self.subnet)
    }

    pub fn saved_as(&self) -> SavedAs {
        if self.is_outdated {
            SavedAs::Outdated
        } else if self.worth > Worth::Other && denies_name(self.answer()) {
            SavedAs::Removal
        } else if self.is_complete && !denies_name(self.answer()) {
            SavedAs::Complete
        } else {
            SavedAs::Ordinary
        }
    }

    pub fn weight(&self) -> u32 {
        // Any such answer may be the only one to keep its subject's state.
        let state = match self.worth {
            Worth::Other => 0,
            Worth::Indirect | Worth::Catalog => size_of::<SubjectState>(),
        };
        (self.answer.allocated() + size_of_val(&*self.dropped) + state + OVERHEAD) as u32
    }

    pub fn note_query(&mut self, now: Instant) {
        self.usage = Usage {
            last: now,
            is_repeated: true,
            is_recent: true,
        };
    }

    /// Counts a use of this answer, and returns how many there have been. Each use rotates the records.
    pub fn hit(&mut self) -> usize {
        self.answer.make_ready_to_rotate();
        self.hits = self.hits.wrapping_add(1);
        self.hits as usize
    }

    /// True once, and only for an answer that is in demand.
    pub fn claim_prefetch(&mut self, now: Instant) -> bool {
        let is_due = self.asked_again.is_none() && self.hits >= BUSY_HITS;
        if is_due {
            self.asked_again = Some(now);
        }
        is_due
    }
}

/// After a CNAME, an NXDOMAIN is about the target.
pub(super) fn denies_name(answer: Answer<'_>) -> bool {
    answer.shape.rcode == rcode::NXDOMAIN && answer.shape.answer_count() == 0
}

/// Whether Consul has looked up an instance that is registered by host name. Its A answer leaves such instances out.
pub(super) fn has_foreign_addresses(answer: Answer<'_>) -> bool {
    let is_consuls =
        |label: &[u8]| label.eq_ignore_ascii_case(b"node") || label.eq_ignore_ascii_case(b"addr");
    let mut addresses = answer.additional_addresses();
    addresses.any(|record| !record.owner_labels().any(is_consuls) && !record.is_about_question())
}
