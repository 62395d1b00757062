//! All the stored answers of one subject, kept together so that none outlives what a newer one has shown.

use std::{ops::Range, time::Instant};

use super::{
    eviction::Worth,
    freshness::{Cover, Judge, is_the_catalogs},
    key::{Inclusion, QuestionKey, Selection, StoreKey, SubjectKind, is_main_type},
    proof::{Proof, dropped_by},
    rules::StoreRules,
    stored::{Arrival, NewAnswer, SavedAs, Stored, denies_name},
    subject::{DoubtCause, SubjectState},
};
use crate::{
    backend::Health,
    wire::{Answer, AnswerMember, Question, rcode},
};

/// Made-up tags and odd types, for one subject.
const MAX_OTHER_ANSWERS: usize = 64;

#[derive(Debug)]
pub(super) struct Entry {
    /// The zone's identity.
    pub zone: u64,
    pub kind: SubjectKind,
    /// Sorted by key.
    pub answers: Vec<Stored>,
    /// Only a subject that has had records has one.
    pub state: Option<Box<SubjectState>>,
}

/// What came of storing an answer.
pub(super) struct Placed {
    pub index: usize,
    /// Some answer of the subject must be saved soon.
    pub is_unsaved: bool,
    /// When to fetch the subject's other answers again.
    pub refresh_at: Option<Instant>,
}

/// How an answer differs from the one before it.
#[derive(Default)]
struct Difference {
    is_change: bool,
    /// The answer may tell its subject's others something that they do not know.
    is_news: bool,
    /// The answer has as many addresses as the one before it, and nothing shows yet that they are all.
    may_be_sample: bool,
    surprise: Option<DoubtCause>,
}

impl Entry {
    pub fn new(zone: u64, kind: SubjectKind) -> Self {
        Self {
            zone,
            kind,
            answers: Vec::with_capacity(1),
            state: None,
        }
    }

    pub fn judge<'a>(&'a self, rules: &'a StoreRules, now: Instant) -> Judge<'a> {
        Judge {
            rules,
            kind: self.kind,
            state: self.state.as_deref().unwrap_or(&SubjectState::NONE),
            now,
        }
    }

    pub fn position(&self, key: &QuestionKey) -> Result<usize, usize> {
        self.answers.binary_search_by(|stored| stored.key.cmp(key))
    }

    pub fn find(&self, key: &StoreKey, question: &Question) -> Option<usize> {
        let index = self.position(&key.question).ok()?;
        // Two names may have one hash.
        if self.answers[index].answer().is_for(question) {
            Some(index)
        } else {
            None
        }
    }

    /// The places of all the answers for the same name.
    pub fn same_name(&self, index: usize) -> Range<usize> {
        let name = self.answers[index].key.name_hash;
        let start = self.answers.partition_point(|it| it.key.name_hash < name);
        start..self.answers.partition_point(|it| it.key.name_hash <= name)
    }

    /// The answer that must go, if the subject has too many that are worth little.
    pub fn surplus(&self) -> Option<usize> {
        if self.answers.len() <= MAX_OTHER_ANSWERS {
            return None;
        }
        let answers = self.answers.iter().enumerate();
        let others = answers.filter(|(_, stored)| stored.worth == Worth::Other);
        if others.clone().count() <= MAX_OTHER_ANSWERS {
            return None;
        }
        let value = |stored: &Stored| {
            let finds_service = is_main_type(stored.qtype()) && !denies_name(stored.answer());
            (finds_service, stored.usage.last)
        };
        let (index, _) = others.min_by_key(|(_, stored)| value(stored))?;
        Some(index)
    }

    /// When the newest of the answers that this NXDOMAIN would end was asked for, if there are any.
    pub fn ended_by(
        &self,
        key: &StoreKey,
        question: &Question,
        denial: Answer<'_>,
        judge: Judge<'_>,
    ) -> Option<Instant> {
        let selection = Selection::of(question, self.kind, judge.rules);
        let own = self.find(key, question).map(|index| &self.answers[index]);
        let dropped = own.map(|own| self.dropped_by(denial, own));
        let is_complete = selection.is_universal || own.is_some_and(has_proved_its_spelling);
        let dropped = dropped.unwrap_or_default();
        let proof = Proof::new(denial, selection, is_complete, &dropped, self.kind);
        let is_ended = |stored: &&Stored| {
            stored.answer().shape.rcode == rcode::NOERROR
                && (stored.key == key.question
                    || proof.contradicts(stored.answer(), &stored.selection, judge.rules))
                && !stored.is_outdated
                && judge.is_kept(stored)
        };
        self.answers.iter().filter(is_ended).map(Stored::sent).max()
    }

    /// Whether an answer from a backend that is not good would take clients back to something older than is stored.
    pub fn overrules(&self, key: &StoreKey, new: &NewAnswer<'_>, judge: Judge<'_>) -> bool {
        let own = self
            .find(key, new.question)
            .map(|index| &self.answers[index]);
        if own.is_some_and(|own| own.contents == new.contents && !own.is_outdated) {
            return false;
        }
        let asked = Selection::of(new.question, self.kind, judge.rules);
        self.answers.iter().any(|stored| {
            if stored.provenance.as_of <= new.provenance.as_of || !judge.is_kept(stored) {
                return false;
            }
            let proof = Proof::of(stored, self.kind);
            if stored.is_outdated {
                return proof.has_dropped(new.answer, &asked, judge.rules);
            }
            // Here a difference may be a later change, so only what has been seen to go counts.
            if new.provenance.may_be_current() {
                return proof.saw_leave(new.answer, &asked, judge.rules);
            }
            stored.key == key.question || proof.contradicts(new.answer, &asked, judge.rules)
        })
    }

    /// Stores an answer, and holds it against the others. `None` if a newer one to the same question is stored.
    pub fn place(
        &mut self,
        key: &StoreKey,
        new: &NewAnswer<'_>,
        rules: &StoreRules,
        now: Instant,
    ) -> Option<Placed> {
        let (index, difference) = match self.position(&key.question) {
            Ok(index) => (index, self.replace(index, new, rules, now)?),
            Err(index) => (index, self.add(index, key, new, rules)),
        };
        self.raise_worth(index, key, new);
        let mut is_change = difference.is_change;
        let mut has_suspects = false;
        if difference.is_news && self.answers.len() > 1 {
            // Nothing would fetch again what a sample in the background had wrongly ended.
            if !(difference.may_be_sample && new.arrival == Arrival::InBackground) {
                is_change |= self.end_older_answers(index, rules);
            }
            self.answers[index].is_outdated = self.is_contradicted(index, rules);
            // A denial that proves nothing of the others is still a reason to ask for them.
            if is_change || denies_name(new.answer) && !self.answers[index].is_complete {
                has_suspects = self.suspect_others(index, rules);
            }
        }
        let is_live = !matches!(new.arrival, Arrival::FromDisk { .. });
        let stored = &mut self.answers[index];
        stored.is_unsaved |= is_live && is_change;

        let mut refresh_at = None;
        if is_live && let Some(state) = &mut self.state {
            if let Some(cause) = difference.surprise {
                state.note_surprise(new.provenance.origin.backend, cause, now);
            }
            if is_change && difference.is_news {
                state.changed = Some(now);
                let selection = stored.selection;
                if denies_name(new.answer) && selection.is_local(rules) && !selection.has_tag() {
                    state.removed = Some(now);
                }
            }
            if has_suspects && new.arrival == Arrival::ForClients {
                refresh_at = state.plan_refresh(now);
            }
        }
        Some(Placed {
            index,
            is_unsaved: stored.is_unsaved,
            refresh_at,
        })
    }

    fn add(
        &mut self,
        index: usize,
        key: &StoreKey,
        new: &NewAnswer<'_>,
        rules: &StoreRules,
    ) -> Difference {
        let selection = Selection::of(new.question, self.kind, rules);
        let mut stored = Stored::new(key.question, selection, new);
        stored.is_complete = is_complete(new, &stored);
        // Most subjects have one or two answers, and doubling would waste much of the cache.
        if self.answers.len() < MAX_OTHER_ANSWERS {
            self.answers.reserve_exact(1);
        }
        self.answers.insert(index, stored);
        Difference {
            is_news: true,
            ..Difference::default()
        }
    }

    fn replace(
        &mut self,
        index: usize,
        new: &NewAnswer<'_>,
        rules: &StoreRules,
        now: Instant,
    ) -> Option<Difference> {
        let (judge, old) = (self.judge(rules, now), &self.answers[index]);
        let origin = new.provenance.origin;
        // Replies may overtake each other, and other workers store too.
        if origin.sent < old.sent() && new.provenance.as_of <= old.provenance.as_of {
            return None;
        }
        let is_complete =
            is_complete(new, old) || denies_name(new.answer) && has_proved_its_spelling(old);
        let addresses = new.contents.addresses;
        let is_at_limit = is_at_limit(new, old);
        let may_be_sample = is_at_limit && !old.steadiness.has_settled();
        let has_woken = judge.last_wake_up(old) >= Some(old.sent());
        if new.contents == old.contents {
            let proves_more = is_complete && !old.is_complete;
            let is_news = old.is_outdated || proves_more || judge.state.changed >= Some(old.sent());
            let stored = &mut self.answers[index];
            stored.is_unsaved |= stored.is_outdated;
            if has_woken {
                stored.steadiness.note_wake_up(addresses);
            } else {
                stored.steadiness.note_same();
            }
            stored.is_complete = is_complete;
            stored.replace(new);
            return Some(Difference {
                is_news,
                may_be_sample,
                ..Difference::default()
            });
        }

        let is_exchange = is_at_limit && !has_woken;
        let is_surprise = judge.cover(old) == Cover::Unbroken
            && is_the_catalogs(old)
            && old.provenance.reusable
            && origin.backend == old.provenance.origin.backend
            && origin.health == Health::Good
            && !new.answer.shape.is_truncated();
        let surprise = if !is_surprise {
            None
        } else if is_at_limit && !old.steadiness.rules_out_chance(addresses) {
            Some(DoubtCause::Sampled)
        } else {
            Some(DoubtCause::Unexplained)
        };
        let dropped = if is_complete {
            self.dropped_by(new.answer, old)
        } else if new.provenance.may_be_current() {
            old.dropped.clone()
        } else {
            Box::default()
        };

        let stored = &mut self.answers[index];
        if is_exchange {
            stored.steadiness.note_exchange();
        } else if is_at_limit {
            stored.steadiness.note_wake_up(addresses);
        } else {
            stored.steadiness = Default::default();
        }
        stored.is_complete = is_complete;
        stored.dropped = dropped;
        stored.replace(new);
        Some(Difference {
            is_change: true,
            is_news: !(is_exchange && stored.steadiness.keeps_varying()),
            may_be_sample,
            surprise,
        })
    }

    fn dropped_by(&self, successor: Answer<'_>, stored: &Stored) -> Box<[AnswerMember]> {
        match self.kind {
            SubjectKind::OtherName => Box::default(),
            _ => dropped_by(successor, stored),
        }
    }

    /// An answer's worth never falls, so that a removal is remembered as long as the records would have been.
    fn raise_worth(&mut self, index: usize, key: &StoreKey, new: &NewAnswer<'_>) {
        let is_saved_removal = matches!(
            new.arrival,
            Arrival::FromDisk {
                saved_as: SavedAs::Removal,
                ..
            }
        );
        if new.answer.shape.has_data() || is_saved_removal {
            self.answers[index].worth = key.worth(new.question);
        }
        // An empty answer is worth what its name's records are. Consul gives one for any made-up node's SRV too.
        let (worth, same_name) = (self.answers[index].worth, self.same_name(index));
        let worths = self.answers[same_name.clone()].iter().map(|it| it.worth);
        let names_worth = worths.max().unwrap_or(worth);
        for stored in &mut self.answers[same_name] {
            if stored.answer().shape.rcode == rcode::NOERROR && is_main_type(stored.qtype()) {
                stored.worth = names_worth;
            }
        }
        if names_worth > Worth::Other && self.state.is_none() {
            let queries = u32::from(new.arrival == Arrival::ForClients);
            self.state.get_or_insert_default().queries = queries;
        }
    }

    /// Marks the older answers that this one contradicts, and notes what has gone or come back. True if any was marked.
    fn end_older_answers(&mut self, index: usize, rules: &StoreRules) -> bool {
        let newer = &self.answers[index];
        let (proof, provenance) = (Proof::of(newer, self.kind), newer.provenance);
        let is_denial = denies_name(newer.answer());
        let (mut ended_worth, mut gone) = (None, Vec::new());
        for (other, older) in self.answers.iter_mut().enumerate() {
            if other == index
                || older.provenance.is_newer_than(&provenance)
                || older.provenance.may_be_newer_than(&provenance)
            {
                continue;
            }
            if provenance.origin.health == Health::Good {
                older.dropped = proof.still_dropped(older, rules);
            }
            if !older.is_outdated && proof.contradicts(older.answer(), &older.selection, rules) {
                (older.is_outdated, older.is_unsaved) = (true, true);
                ended_worth = ended_worth.max(Some(older.worth));
                gone.extend(proof.gone_from(older.answer(), &older.selection, rules));
            }
        }
        let Some(worth) = ended_worth else {
            return false;
        };
        let newer = &mut self.answers[index];
        newer.note_dropped(gone);
        if is_denial {
            newer.worth = worth.max(newer.worth);
        }
        true
    }

    fn is_contradicted(&self, index: usize, rules: &StoreRules) -> bool {
        let older = &self.answers[index];
        self.answers.iter().any(|newer| {
            newer.provenance.is_newer_than(&older.provenance)
                && !older.provenance.may_be_newer_than(&newer.provenance)
                && !newer.is_outdated
                && Proof::of(newer, self.kind).contradicts(older.answer(), &older.selection, rules)
        })
    }

    /// Marks the older answers that a change in this one may have touched. True if there are any.
    fn suspect_others(&mut self, index: usize, rules: &StoreRules) -> bool {
        let (selection, sent) = (self.answers[index].selection, self.answers[index].sent());
        let mut has_suspects = false;
        for (other, stored) in self.answers.iter_mut().enumerate() {
            if other != index
                && stored.worth > Worth::Other
                && stored.sent() <= sent
                && selection.shares_datacenter(&stored.selection, rules) != Inclusion::None
            {
                (stored.is_suspect, has_suspects) = (true, true);
            }
        }
        has_suspects
    }
}

/// Whether what `new` lacks does not exist. `history` is the answer that it replaces, or else its own stored form.
fn is_complete(new: &NewAnswer<'_>, history: &Stored) -> bool {
    if denies_name(new.answer) {
        return history.selection.is_universal;
    }
    if let Arrival::FromDisk { saved_as, .. } = new.arrival {
        return saved_as == SavedAs::Complete;
    }
    let is_likely_a_sample = is_at_limit(new, history) && history.steadiness.has_varied();
    new.provenance.origin.health.is_usable()
        && !new.answer.shape.is_truncated()
        && !is_likely_a_sample
}

/// Whether a limit on the number of addresses could explain a difference between the two.
fn is_at_limit(new: &NewAnswer<'_>, old: &Stored) -> bool {
    new.contents.addresses == old.contents.addresses && !new.provenance.is_below_limit
}

/// Whether Consul has shown that it knows this answer's spelling, by giving records for it.
fn has_proved_its_spelling(stored: &Stored) -> bool {
    !denies_name(stored.answer()) || stored.is_complete
}
