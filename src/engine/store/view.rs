//! The store as other threads use it: to list, flush, save and load answers.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;

use super::{
    Fetched,
    entry::Entry,
    freshness::{Freshness, Judge},
    key::NameHasher,
    new_answer,
    rules::StoreRules,
    shards::Shards,
    stored::{Arrival, SavedAs, Stored},
};
use crate::{
    backend::Health,
    engine::upstream::Origin,
    policy::DomainName,
    wire::{self, Query, Question, Trail, rcode},
};

/// Two saved copies of one answer may disagree by this much on when it was asked for.
const SAVED_AGE_PRECISION: Duration = Duration::from_millis(5);

/// A copy of a stored answer.
#[derive(Debug, Clone)]
pub struct StoredAnswer {
    pub zone: DomainName,
    /// A DNS query with the name, type, flags and client subnet of the question.
    pub query: Vec<u8>,
    /// A DNS message, with the TTLs that the backend gave.
    pub message: Vec<u8>,
    /// The time since the query was sent.
    pub age: Duration,
    /// The time since a client last asked the question.
    pub idle: Duration,
    pub backend: SocketAddr,
    /// That backend's health then.
    pub health: Health,
    /// How long before the query the catalog behind the answer was last known to be current, if it ever was.
    pub lag: Option<Duration>,
    pub saved_as: SavedAs,
    /// Meaningless in a copy that is made to be saved.
    pub freshness: Freshness,
}

/// Judges answers by the zones and watches of the moment at which it was made, so take a new one for each job.
pub struct StoreView {
    pub(super) shards: Arc<Shards>,
    hasher: NameHasher,
    /// By the zone's identity.
    rules: HashMap<u64, StoreRules>,
    identities: HashMap<Box<[u8]>, u64>,
}

impl StoreView {
    pub(super) fn new(shards: Arc<Shards>, hasher: NameHasher, rules: Vec<StoreRules>) -> Self {
        let rules: HashMap<_, _> = rules
            .into_iter()
            .map(|rules| (rules.identity, rules))
            .collect();
        let identities = rules
            .values()
            .map(|rules| (rules.zone.wire().into(), rules.identity))
            .collect();
        Self {
            shards,
            hasher,
            rules,
            identities,
        }
    }

    /// The answers that could be served for a name in wire form and for all names below it, in no order.
    pub fn list<'a>(
        &'a self,
        name: &'a [u8],
        now: Instant,
    ) -> impl Iterator<Item = StoredAnswer> + 'a {
        self.copies(now, move |judge, stored| {
            if !wire::is_within(stored.name(), name) {
                return None;
            }
            judge.freshness(stored)
        })
    }

    /// The newest answer for a name and type, whatever flags it was asked with.
    pub fn newest(&self, name: &[u8], qtype: u16, now: Instant) -> Option<StoredAnswer> {
        let question = Question::new(name, qtype);
        let rules = self.zone_of(&question)?;
        let subject = self.hasher.key(rules, &question).subject;
        let shard = self.shards.lock(subject);
        let entry = shard.get(subject)?;
        let answers = entry.answers.iter();
        let stored = answers
            .filter(|stored| stored.answer().is_for(&question))
            .max_by_key(|stored| stored.sent())?;
        let freshness = entry.judge(rules, now).freshness(stored)?;
        Some(copy_out(stored, rules, freshness, now))
    }

    /// Drops the answers at and below a name, and returns how many of them could have been served. The reply to a
    /// query that is already under way goes to the clients that wait for it, and to no later ones.
    pub fn flush(&self, name: &[u8], now: Instant) -> usize {
        let mut servable = 0;
        self.shards.note_flush(now);
        self.shards.remove_where(|entry, stored| {
            if !wire::is_within(stored.name(), name) {
                return false;
            }
            let judge = self.judge(entry, now);
            servable += usize::from(judge.and_then(|it| it.freshness(stored)).is_some());
            true
        });
        servable
    }

    /// Drops the answers that a zone asked for before then.
    pub fn forget_zone(&self, zone: &DomainName, before: Instant) {
        if let Some(&identity) = self.identities.get(zone.wire()) {
            self.shards.note_flush(before);
            self.shards
                .remove_where(|entry, stored| entry.zone == identity && stored.sent() < before);
        }
    }

    /// What the next process needs: the last good answers and the removals.
    pub fn all_to_save(&self, now: Instant) -> impl Iterator<Item = StoredAnswer> + '_ {
        self.copies_to_save(now, |stored| match stored.saved_as() {
            SavedAs::Ordinary | SavedAs::Complete => stored.answer().shape.rcode == rcode::NOERROR,
            SavedAs::Removal => true,
            SavedAs::Outdated => false,
        })
    }

    /// The answers whose query was sent since then. Denials and outdated answers are among them, since they end
    /// copies that were saved earlier.
    pub fn asked_since(
        &self,
        then: Instant,
        now: Instant,
    ) -> impl Iterator<Item = StoredAnswer> + '_ {
        self.copies_to_save(now, move |stored| stored.sent() >= then)
    }

    /// The answers that have changed or become outdated since the last call.
    pub fn take_changes(&self, now: Instant) -> Vec<StoredAnswer> {
        let mut changes = Vec::new();
        for mut shard in self.shards.each() {
            shard.take_unsaved(|entry, stored| {
                if let Some(judge) = self.judge(entry, now)
                    && may_be_saved(&judge, stored)
                {
                    changes.push(copy_out(stored, judge.rules, Freshness::LastGood, now));
                }
            });
        }
        changes
    }

    /// While saved answers are being loaded, every NXDOMAIN is checked and kept as if it ended one of them.
    pub fn set_loading(&self, is_loading: bool) {
        self.shards.set_loading(is_loading);
    }

    pub fn is_loading(&self) -> bool {
        self.shards.is_loading()
    }

    /// Takes in a saved answer, as a last good one at best. False if it does not parse, is too old, now belongs to
    /// another zone, or a newer one is stored or there was a flush.
    pub fn restore(&self, saved: &StoredAnswer, now: Instant) -> bool {
        self.try_restore(saved, now).is_some()
    }

    fn try_restore(&self, saved: &StoredAnswer, now: Instant) -> Option<()> {
        let query = Query::parse(&saved.query)?;
        if query.fault.is_some() {
            return None;
        }
        let mut question = Question::of(&query);
        question.subnet = query.request.subnet;
        let mut scratch = None;
        let answer = wire::scan(&saved.message, &mut scratch)?;
        if !answer.is_for(&question) {
            return None;
        }
        let rules = self.zone_that_holds(&question, &saved.zone)?;
        let key = self.hasher.key(rules, &question);
        let sent = now.checked_sub(saved.age)?;
        let fetched = Fetched {
            answer,
            origin: Origin {
                backend: saved.backend,
                sent,
                health: saved.health,
            },
            leader_contact: None,
            is_reusable: false,
            arrival: Arrival::FromDisk {
                last_used: now.checked_sub(saved.idle)?,
                saved_as: saved.saved_as,
            },
        };
        let mut new = new_answer(&question, fetched);
        if let Some(lag) = saved.lag {
            new.provenance.as_of = sent.checked_sub(lag);
        }

        let mut shard = self.shards.lock(key.subject);
        if saved.saved_as == SavedAs::Outdated {
            let entry = shard.get_mut(key.subject)?;
            let index = entry.find(&key, &question)?;
            let stored = &mut entry.answers[index];
            stored.is_outdated |= stored.sent() <= sent + SAVED_AGE_PRECISION;
            return Some(());
        }
        let is_needed = answer.shape.rcode == rcode::NOERROR
            || saved.saved_as == SavedAs::Removal
            || shard.get(key.subject).is_some();
        let is_recent = saved.age < rules.lifetime(&answer.shape) + rules.max_stale;
        // A flush waits for the load, and a zone that is forgotten meanwhile is forgotten again after it.
        let is_flushed = self.shards.flushed_since(sent) && !self.is_loading();
        if !is_needed || !is_recent || is_flushed {
            return None;
        }
        shard.store(&key, &new, rules, now).map(drop)
    }

    /// The zone of that name, if the question is still its own or it is some zone's fallback.
    fn zone_that_holds(&self, question: &Question, zone: &DomainName) -> Option<&StoreRules> {
        let rules = &self.rules[self.identities.get(zone.wire())?];
        let is_own = self.zone_of(question).is_some_and(|own| own.zone == *zone);
        let is_fallback = || {
            let mut all = self.rules.values();
            all.any(|other| other.fallback.as_ref() == Some(zone))
        };
        if is_own || is_fallback() {
            Some(rules)
        } else {
            None
        }
    }

    fn zone_of(&self, question: &Question) -> Option<&StoreRules> {
        let mut suffixes = wire::suffixes(question.name());
        let identity = suffixes.find_map(|suffix| self.identities.get(suffix))?;
        Some(&self.rules[identity])
    }

    pub(super) fn rules_of(&self, entry: &Entry) -> Option<&StoreRules> {
        self.rules.get(&entry.zone)
    }

    pub(super) fn longest_retention(&self) -> Duration {
        let all = self.rules.values();
        all.map(StoreRules::retention).max().unwrap_or_default()
    }

    /// `None` if the entry's zone is gone.
    pub(super) fn judge<'a>(&'a self, entry: &'a Entry, now: Instant) -> Option<Judge<'a>> {
        Some(entry.judge(self.rules_of(entry)?, now))
    }

    fn copies_to_save<'a>(
        &'a self,
        now: Instant,
        is_needed: impl Fn(&Stored) -> bool + 'a,
    ) -> impl Iterator<Item = StoredAnswer> + 'a {
        self.copies(now, move |judge, stored| {
            if is_needed(stored) && may_be_saved(judge, stored) {
                Some(Freshness::LastGood)
            } else {
                None
            }
        })
    }

    /// Only one shard's copies are held in memory at a time.
    fn copies<'a>(
        &'a self,
        now: Instant,
        wanted: impl Fn(&Judge<'_>, &Stored) -> Option<Freshness> + 'a,
    ) -> impl Iterator<Item = StoredAnswer> + 'a {
        self.shards.each().flat_map(move |mut shard| {
            let mut copies = Vec::new();
            for (_, entry) in shard.entries() {
                let Some(judge) = self.judge(entry, now) else {
                    continue;
                };
                for stored in &entry.answers {
                    if let Some(freshness) = wanted(&judge, stored) {
                        copies.push(copy_out(stored, judge.rules, freshness, now));
                    }
                }
            }
            copies
        })
    }
}

fn may_be_saved(judge: &Judge<'_>, stored: &Stored) -> bool {
    judge.is_kept(stored) && judge.may_be_served_stale(stored)
}

fn copy_out(
    stored: &Stored,
    rules: &StoreRules,
    freshness: Freshness,
    now: Instant,
) -> StoredAnswer {
    let origin = stored.provenance.origin;
    let mut query = Vec::new();
    stored
        .question()
        .write(&mut query, 0, u16::MAX, &Trail::default());
    StoredAnswer {
        zone: rules.zone.clone(),
        query,
        message: stored.answer().to_message(),
        age: now - origin.sent,
        idle: now - stored.usage.last,
        backend: origin.backend,
        health: origin.health,
        lag: stored.provenance.as_of.map(|as_of| origin.sent - as_of),
        saved_as: stored.saved_as(),
        freshness,
    }
}
