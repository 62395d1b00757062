//! The store as other threads use it: to list, flush, save and load answers.

use std::{
    cell::Cell,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;

use super::{
    entry::{Entry, NewAnswer, Stored},
    shards::Shards,
};
use crate::{
    backend::Health,
    engine::{
        freshness::{Freshness, Provenance, Rules},
        lookup::NameHasher,
        origin::Origin,
    },
    policy::DomainName,
    wire::{self, Query, Question, Trail},
};

/// A stored answer that could be served.
#[derive(Debug, Clone)]
pub struct StoredAnswer {
    pub zone: DomainName,
    /// A DNS query with the name, type, flags and client subnet that it answers.
    pub query: Vec<u8>,
    /// A DNS message, with the TTLs that the backend gave.
    pub message: Vec<u8>,
    /// Since its query was sent.
    pub age: Duration,
    pub backend: SocketAddr,
    /// How far that backend was trusted then.
    pub health: Health,
    pub freshness: Freshness,
}

/// It judges answers by the zones and watches of the moment at which it was made, so take a new one for each job.
pub struct StoreView {
    shards: Arc<Shards>,
    hasher: NameHasher,
    /// By the zone's identity.
    rules: HashMap<u64, Rules>,
    identities: HashMap<Box<[u8]>, u64>,
}

impl StoreView {
    pub(super) fn new(shards: Arc<Shards>, hasher: NameHasher, rules: HashMap<u64, Rules>) -> Self {
        let identities = rules
            .iter()
            .map(|(&identity, rules)| (rules.zone.wire().into(), identity))
            .collect();
        Self {
            shards,
            hasher,
            rules,
            identities,
        }
    }

    /// The answers for a name in wire form and for all names below it, in no order. Only one shard's are held in
    /// memory at a time.
    pub fn list<'a>(
        &'a self,
        name: &'a [u8],
        now: Instant,
    ) -> impl Iterator<Item = StoredAnswer> + 'a {
        let entries = self.shards.copies(move |entry| is_at_or_below(entry, name));
        entries.flat_map(move |entry| {
            entry
                .answers()
                .iter()
                .filter_map(|stored| self.describe(stored, now))
                .collect::<Vec<_>>()
        })
    }

    /// The answers whose query was sent since then. An NXDOMAIN is among them even if it cannot be served, because
    /// it ends earlier answers, so their `freshness` means nothing.
    pub fn asked_since(
        &self,
        then: Instant,
        now: Instant,
    ) -> impl Iterator<Item = StoredAnswer> + '_ {
        let is_recent = move |stored: &&Stored| stored.provenance.origin.sent >= then;
        let entries = self
            .shards
            .copies(move |entry| entry.answers().iter().any(|stored| is_recent(&stored)));
        entries.flat_map(move |entry| {
            let describe = |stored: &Stored| {
                Some(copy_out(
                    stored,
                    self.rules.get(&stored.zone)?,
                    &stored.question(),
                    Freshness::LastGood,
                    now,
                ))
            };
            entry
                .answers()
                .iter()
                .filter(is_recent)
                .filter_map(describe)
                .collect::<Vec<_>>()
        })
    }

    /// The newest answer for a name and type, whatever flags it was asked with.
    pub fn newest(&self, name: &[u8], qtype: u16, now: Instant) -> Option<StoredAnswer> {
        let question = Question::new(name, qtype);
        let name_hash = self.hasher.name_hash(self.zone_of(&question)?, &question);
        let stored = self.shards.peek(name_hash, |entry| {
            let matching = entry
                .answers()
                .iter()
                .filter(|stored| stored.answer().is_for(&question));
            matching
                .max_by_key(|stored| stored.provenance.origin.sent)
                .cloned()
        })?;
        self.describe(&stored, now)
    }

    /// Drops what [`StoreView::list`] would give, and returns how many answers that is. The reply to a query that is
    /// already under way goes to the clients that wait for it, and to no later ones.
    pub fn flush(&self, name: &[u8], now: Instant) -> usize {
        let dropped = Cell::new(0);
        let unwanted = |entry: &Entry| {
            let matches = is_at_or_below(entry, name);
            let usable = entry
                .answers()
                .iter()
                .filter(|stored| matches && self.judge(stored, now).is_some());
            dropped.set(dropped.get() + usable.count());
            matches
        };
        self.shards.flush(unwanted, now);
        dropped.get()
    }

    /// Takes in a saved answer as a last good one, whatever its `freshness` was. False if it does not parse, is too
    /// old, now belongs to another zone, or a newer one is stored or there was a flush. An NXDOMAIN only ends the
    /// answers that it contradicts.
    pub fn restore(&self, saved: &StoredAnswer, now: Instant) -> bool {
        self.try_restore(saved, now).unwrap_or(false)
    }

    fn try_restore(&self, saved: &StoredAnswer, now: Instant) -> Option<bool> {
        let query = Query::parse(&saved.query).filter(|query| query.fault.is_none())?;
        let mut question = Question::of(&query);
        question.subnet = query.request.subnet;
        let mut scratch = None;
        let answer =
            wire::scan(&saved.message, &mut scratch).filter(|answer| answer.is_for(&question))?;

        let fallback = |zone: &u64| {
            self.identities
                .get(self.rules[zone].fallback.as_ref()?.wire())
                .copied()
        };
        let mut zones = std::iter::successors(self.zone_of(&question), fallback);
        let zone = zones.find(|zone| self.rules[zone].zone == saved.zone)?;
        let origin = Origin {
            backend: saved.backend,
            sent: now.checked_sub(saved.age)?,
            health: saved.health,
        };
        let provenance = Provenance {
            origin,
            reusable: false,
        };
        let only_to_replace = self.rules[&zone]
            .freshness(question.name(), answer, &provenance, now)
            .is_none();
        let new = NewAnswer {
            zone,
            question: &question,
            answer,
            provenance,
            only_to_replace,
        };
        Some(
            self.shards
                .store(self.hasher.name_hash(zone, &question), &new),
        )
    }

    fn zone_of(&self, question: &Question) -> Option<u64> {
        wire::suffixes(question.name()).find_map(|suffix| self.identities.get(suffix).copied())
    }

    fn judge(&self, stored: &Stored, now: Instant) -> Option<(&Rules, Question, Freshness)> {
        let (rules, question) = (self.rules.get(&stored.zone)?, stored.question());
        let freshness =
            rules.freshness(question.name(), stored.answer(), &stored.provenance, now)?;
        Some((rules, question, freshness))
    }

    fn describe(&self, stored: &Stored, now: Instant) -> Option<StoredAnswer> {
        let (rules, question, freshness) = self.judge(stored, now)?;
        Some(copy_out(stored, rules, &question, freshness, now))
    }
}

fn copy_out(
    stored: &Stored,
    rules: &Rules,
    question: &Question,
    freshness: Freshness,
    now: Instant,
) -> StoredAnswer {
    let Origin {
        backend,
        sent,
        health,
    } = stored.provenance.origin;
    let mut query = Vec::new();
    question.write(&mut query, 0, u16::MAX, &Trail::default());
    let (zone, message) = (rules.zone.clone(), stored.answer().to_message());
    StoredAnswer {
        zone,
        query,
        message,
        age: now - sent,
        backend,
        health,
        freshness,
    }
}

fn is_at_or_below(entry: &Entry, name: &[u8]) -> bool {
    wire::suffixes(entry.name()).any(|suffix| suffix.eq_ignore_ascii_case(name))
}
