//! What one answer proves about the older answers of its subject.
//!
//! A denial ends the names that it includes, and records end a denial that includes them. A complete answer ends any
//! that holds an instance which it lacks. Where it is not known whether two names mean the same datacenter, only what
//! has been seen to leave counts.

use super::{
    key::{Inclusion, Selection, SubjectKind},
    rules::StoreRules,
    stored::{Stored, denies_name, has_foreign_addresses},
};
use crate::wire::{Answer, AnswerMember, Question, rtype};

/// Members that an answer remembers having lost, beyond those that it lost last.
const DROPPED_REMEMBERED: usize = 32;

pub(super) struct Proof {
    selection: Selection,
    is_denial: bool,
    is_complete: bool,
    /// The types of which the answer holds every record.
    listed_types: &'static [u16],
    /// `members` and `dropped` are sorted.
    members: Vec<AnswerMember>,
    dropped: Vec<AnswerMember>,
}

impl Proof {
    pub fn of(stored: &Stored, kind: SubjectKind) -> Self {
        let Stored {
            selection,
            is_complete,
            ..
        } = *stored;
        Self::new(
            stored.answer(),
            selection,
            is_complete,
            &stored.dropped,
            kind,
        )
    }

    pub fn new(
        answer: Answer<'_>,
        selection: Selection,
        is_complete: bool,
        dropped: &[AnswerMember],
        kind: SubjectKind,
    ) -> Self {
        let listed_types: &[u16] = match Question::split(answer.question()).1 {
            _ if kind == SubjectKind::OtherName || answer.shape.has_cname() => &[],
            rtype::A => &[rtype::A],
            rtype::AAAA => &[rtype::AAAA],
            rtype::PTR => &[rtype::PTR],
            rtype::SRV if answer.shape.has_additionals() => &[rtype::SRV, rtype::A],
            rtype::SRV => &[rtype::SRV],
            _ => &[],
        };
        Self {
            selection,
            is_denial: denies_name(answer),
            is_complete,
            listed_types,
            members: match listed_types {
                [] => Vec::new(),
                _ => sorted(answer.members()),
            },
            dropped: sorted(dropped.iter().copied()),
        }
    }

    /// Whether an older answer no longer holds.
    pub fn contradicts(&self, older: Answer<'_>, asked: &Selection, rules: &StoreRules) -> bool {
        if denies_name(older) {
            return !self.is_denial && asked.includes(&self.selection, rules) == Inclusion::Certain;
        }
        self.saw_leave(older, asked, rules) || !self.gone_from(older, asked, rules).is_empty()
    }

    /// The members of an older answer that this one would hold if they still existed.
    pub fn gone_from(
        &self,
        older: Answer<'_>,
        asked: &Selection,
        rules: &StoreRules,
    ) -> Vec<AnswerMember> {
        if !self.speaks_for(asked, rules) {
            return Vec::new();
        }
        let can_compare_addresses = !has_foreign_addresses(older);
        let is_lacking = |member: &AnswerMember| {
            self.listed_types.contains(&member.rtype)
                && (can_compare_addresses || !rtype::is_address(member.rtype))
                && !self.holds(member)
        };
        older.members().filter(is_lacking).collect()
    }

    /// Whether an answer holds something that was seen to be removed or replaced.
    pub fn saw_leave(&self, answer: Answer<'_>, asked: &Selection, rules: &StoreRules) -> bool {
        if denies_name(answer) {
            return false;
        }
        self.is_denial && self.speaks_for(asked, rules) || self.has_dropped(answer, asked, rules)
    }

    /// Whether an answer holds a member that this one has lost. That stays so when this one is outdated.
    pub fn has_dropped(&self, answer: Answer<'_>, asked: &Selection, rules: &StoreRules) -> bool {
        if self.dropped.is_empty() || self.selection.includes(asked, rules) == Inclusion::None {
            return false;
        }
        let mut members = answer.members();
        members.any(|member| self.dropped.binary_search(&member).is_ok())
    }

    /// The members that an older answer has lost, less those that this one shows to be back.
    pub fn still_dropped(&self, older: &Stored, rules: &StoreRules) -> Box<[AnswerMember]> {
        if older.selection.includes(&self.selection, rules) == Inclusion::None {
            return older.dropped.clone();
        }
        let dropped = older.dropped.iter().copied();
        dropped.filter(|member| !self.holds(member)).collect()
    }

    fn holds(&self, member: &AnswerMember) -> bool {
        self.members.binary_search(member).is_ok()
    }

    fn speaks_for(&self, asked: &Selection, rules: &StoreRules) -> bool {
        self.is_complete && self.selection.includes(asked, rules) == Inclusion::Certain
    }
}

/// What `stored` holds or has lost, and its complete successor lacks. The latest losses come first.
pub(super) fn dropped_by(successor: Answer<'_>, stored: &Stored) -> Box<[AnswerMember]> {
    let (kept, answer) = (sorted(successor.members()), stored.answer());
    let earlier = stored.dropped.iter().copied().take(DROPPED_REMEMBERED);
    answer
        .members()
        .chain(earlier)
        .filter(|member| kept.binary_search(member).is_err())
        .collect()
}

fn sorted(members: impl Iterator<Item = AnswerMember>) -> Vec<AnswerMember> {
    let mut members: Vec<_> = members.collect();
    members.sort_unstable();
    members
}
