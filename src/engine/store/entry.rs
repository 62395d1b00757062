//! All the stored answers for one name, kept together so that they cannot contradict each other.

use smallvec::SmallVec;

use crate::{
    engine::freshness::Provenance,
    wire::{Answer, OwnedAnswer, Question, Subnet, rcode},
};

/// The index, the eviction lists and the allocator's rounding, for one answer, as measured in resident memory.
const OVERHEAD: usize = size_of::<Stored>() + 184;
/// Combinations of type and flags for one name: A, AAAA, SRV and one more type, from two kinds of client.
const MAX_ANSWERS: usize = 8;
/// Uses within one lifetime that make an answer worth fetching early.
const BUSY_HITS: u32 = 3;

/// An answer on its way into the store.
pub(super) struct NewAnswer<'a> {
    pub zone: u64,
    pub question: &'a Question,
    pub answer: Answer<'a>,
    pub provenance: Provenance,
    /// It could never be served, and is stored only to end what it contradicts, and to keep that from returning.
    pub only_to_replace: bool,
}

#[derive(Debug, Clone)]
pub(super) struct Stored {
    /// The zone's identity.
    pub zone: u64,
    pub provenance: Provenance,
    answer: OwnedAnswer,
    bits: u16,
    subnet: Option<Subnet>,
    /// Since it was stored. Also rotates the records.
    hits: u32,
    refreshing: bool,
}

impl Stored {
    pub fn answer(&self) -> Answer<'_> {
        self.answer.view()
    }

    pub fn question(&self) -> Question {
        let (name, qtype) = Question::split(self.answer().question());
        Question::new(name, qtype).with_flags(self.bits, self.subnet)
    }

    /// Counts a use, and returns how many there have been.
    pub fn hit(&mut self) -> usize {
        self.hits = self.hits.wrapping_add(1);
        self.hits as usize
    }

    /// True once, and only for an answer that is in demand.
    pub fn claim_prefetch(&mut self) -> bool {
        let due = !self.refreshing && self.hits >= BUSY_HITS;
        self.refreshing |= due;
        due
    }

    pub fn is_for(&self, question: &Question) -> bool {
        self.bits == question.bits()
            && self.subnet == question.subnet
            && self.answer().is_for(question)
    }

    /// Whether only one of the two can be kept.
    pub fn conflicts_with(&self, question: &Question, answer: Answer<'_>) -> bool {
        denies_name(self.answer()) != denies_name(answer) || self.is_for(question)
    }
}

/// After a CNAME, an NXDOMAIN is about the target.
fn denies_name(answer: Answer<'_>) -> bool {
    answer.shape.rcode == rcode::NXDOMAIN && answer.shape.answer_count() == 0
}

pub(super) enum Placement {
    Done,
    Refused,
    /// What it replaces is gone, and [`Entry::add`] must follow.
    NeedsRoom,
}

#[derive(Debug, Clone, Default)]
pub(super) struct Entry(SmallVec<[Stored; 1]>);

impl Entry {
    pub fn weight(&self) -> u64 {
        self.0
            .iter()
            .map(|stored| (stored.answer.allocated() + OVERHEAD) as u64)
            .sum()
    }

    /// In the letter case of the backend's reply.
    pub fn name(&self) -> &[u8] {
        self.0
            .first()
            .map_or(&[], |stored| Question::split(stored.answer().question()).0)
    }

    pub fn answers(&self) -> &[Stored] {
        &self.0
    }

    pub fn find(&mut self, question: &Question) -> Option<&mut Stored> {
        self.0.iter_mut().find(|stored| stored.is_for(question))
    }

    /// Stores an answer over the one that it replaces, if that takes no more memory.
    pub fn place(&mut self, new: &NewAnswer<'_>) -> Placement {
        let conflicts = |stored: &Stored| stored.conflicts_with(new.question, new.answer);
        let (mut replaced, mut last) = (0, 0);
        for (index, stored) in self
            .0
            .iter()
            .enumerate()
            .filter(|(_, stored)| conflicts(stored))
        {
            // Replies may overtake each other, and other workers store too.
            if stored.provenance.origin.sent > new.provenance.origin.sent {
                return Placement::Refused;
            }
            (replaced, last) = (replaced + 1, index);
        }
        if replaced == 0 && new.only_to_replace {
            return Placement::Refused;
        }
        if replaced == 1 && self.0[last].answer.allocated() >= new.answer.size() {
            let stored = &mut self.0[last];
            stored.answer.assign(new.answer);
            (stored.bits, stored.subnet) = (new.question.bits(), new.question.subnet);
            (stored.provenance, stored.hits, stored.refreshing) = (new.provenance, 0, false);
            return Placement::Done;
        }
        self.0.retain(|stored| !conflicts(stored));
        Placement::NeedsRoom
    }

    pub fn add(&mut self, new: &NewAnswer<'_>) {
        if self.0.len() >= MAX_ANSWERS {
            self.0.sort_by_key(|stored| stored.provenance.origin.sent);
            self.0.remove(0);
        }
        self.0.push(Stored {
            zone: new.zone,
            provenance: new.provenance,
            answer: new.answer.to_owned(),
            bits: new.question.bits(),
            subnet: new.question.subnet,
            hits: 0,
            refreshing: false,
        });
    }
}
