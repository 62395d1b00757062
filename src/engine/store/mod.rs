//! Stored answers: fresh ones to reuse, and last good ones to cover an outage.

mod entry;
mod shards;
mod view;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use self::entry::NewAnswer;
pub(super) use self::shards::Shards;
pub use self::view::{StoreView, StoredAnswer};
use super::{
    consul,
    freshness::{Freshness, Provenance},
    lookup::Lookup,
    origin::Origin,
    outcome::Outcome,
    presentation::Presentation,
    stats::CacheStats,
    zone::Zone,
    zones::Zones,
};
use crate::{
    policy::CachePolicy,
    wire::{Answer, OwnedAnswer, Question, Ttl, rcode},
};

/// A stored answer that can be served.
pub(super) struct Hit<'a> {
    pub answer: Answer<'a>,
    pub age: Duration,
    /// It is busy and about to expire, and this caller is the one to fetch it again.
    pub prefetch_due: bool,
    outcome: Outcome,
    ttl: Ttl,
    uses: usize,
}

impl Hit<'_> {
    /// How to present it to one more client.
    pub fn next_presentation(&mut self, zone: &Zone, question: &Question) -> Presentation {
        self.uses += 1;
        Presentation::of(
            zone.rules(),
            question,
            self.outcome,
            self.ttl,
            self.uses - 1,
        )
    }
}

/// One worker's access to the store.
pub(super) struct Store {
    shards: Arc<Shards>,
    /// `None` stores nothing.
    policy: Option<CachePolicy>,
    /// The latest hit, copied out so that no reply is written under a lock.
    copy: Option<OwnedAnswer>,
}

impl Store {
    pub fn new(shards: Arc<Shards>) -> Self {
        Self {
            shards,
            policy: None,
            copy: None,
        }
    }

    pub fn set_policy(&mut self, policy: Option<CachePolicy>) {
        let bytes = |policy: Option<CachePolicy>| policy.map_or(0, |policy| policy.bytes);
        if bytes(policy) != bytes(self.policy) {
            self.shards.resize(bytes(policy));
        }
        self.policy = policy;
    }

    /// An answer that makes it needless to ask a backend. Notes in `lookup` what else is stored.
    pub fn fresh(&mut self, lookup: &mut Lookup, zone: &Zone, now: Instant) -> Option<Hit<'_>> {
        let (mut has_last_good, mut size) = (false, 0);
        let hit = self.read(lookup, zone, now, |freshness, answer| {
            (has_last_good, size) = (answer.shape.rcode == rcode::NOERROR, answer.size());
            freshness != Freshness::LastGood
        });
        lookup.has_last_good = has_last_good;
        lookup.is_large = zone.rules().is_consul() && consul::is_large(size);
        hit
    }

    /// The best there is when the backends fail. It is fresh if another worker has fetched it meanwhile.
    pub fn last_good(&mut self, lookup: &Lookup, zone: &Zone, now: Instant) -> Option<Hit<'_>> {
        self.read(lookup, zone, now, |_, _| true)
    }

    fn read(
        &mut self,
        lookup: &Lookup,
        zone: &Zone,
        now: Instant,
        wanted: impl FnOnce(Freshness, Answer<'_>) -> bool,
    ) -> Option<Hit<'_>> {
        let (rules, stale_ttl) = (zone.store_rules(), self.policy?.stale_ttl);
        let (question, copy) = (&lookup.question, &mut self.copy);
        self.shards.with(lookup.name_hash, |entry| {
            let stored = entry.find(question)?;
            let freshness =
                rules.freshness(question.name(), stored.answer(), &stored.provenance, now)?;
            if !wanted(freshness, stored.answer()) {
                return None;
            }
            let age = now - stored.provenance.origin.sent;
            let (outcome, ttl) = match freshness {
                Freshness::Fresh => (Outcome::Cached, Ttl::after(age)),
                Freshness::Watched => (Outcome::Watched, Ttl::after(age)),
                Freshness::LastGood => (Outcome::Stale, Ttl::Fixed(stale_ttl)),
            };
            let uses = stored.hit();
            let expires_soon =
                freshness == Freshness::Fresh && rules.expires_soon(&stored.answer().shape, age);
            let prefetch_due = expires_soon && stored.claim_prefetch();
            let copy = copy.get_or_insert_with(|| stored.answer().to_owned());
            copy.assign(stored.answer());
            Some(Hit {
                answer: copy.view(),
                age,
                prefetch_due,
                outcome,
                ttl,
                uses,
            })
        })
    }

    /// When the newest of the usable answers that this NXDOMAIN would end was asked for, if there are any.
    pub fn ended_by(
        &self,
        lookup: &Lookup,
        zone: &Zone,
        denial: Answer<'_>,
        now: Instant,
    ) -> Option<Instant> {
        let (rules, question) = (zone.store_rules(), &lookup.question);
        self.policy?;
        self.shards.peek(lookup.name_hash, |entry| {
            let ended = entry.answers().iter().filter(|stored| {
                stored.answer().shape.rcode == rcode::NOERROR
                    && stored.conflicts_with(question, denial)
                    && rules
                        .freshness(question.name(), stored.answer(), &stored.provenance, now)
                        .is_some()
            });
            ended.map(|stored| stored.provenance.origin.sent).max()
        })
    }

    /// Takes in an answer that is believed. One that is not `reusable` only ends the answers that it contradicts.
    pub fn insert(
        &self,
        lookup: &Lookup,
        zone: &Zone,
        (answer, origin): (Answer<'_>, Origin),
        reusable: bool,
    ) {
        if self.policy.is_none() {
            return;
        }
        let (rules, question) = (zone.store_rules(), &lookup.question);
        let provenance = Provenance { origin, reusable };
        let is_last_good = answer.shape.rcode == rcode::NOERROR && rules.keeps_last_good();
        let is_usable = is_last_good
            || rules
                .freshness(question.name(), answer, &provenance, origin.sent)
                .is_some();
        let new = NewAnswer {
            zone: zone.identity(),
            question,
            answer,
            provenance,
            only_to_replace: !is_usable,
        };
        self.shards.store(lookup.name_hash, &new);
    }

    /// Whether an operator has flushed answers since then.
    pub fn flushed_since(&self, then: Instant) -> bool {
        self.shards.flushed_since(then)
    }

    pub fn view(&self, zones: &Zones) -> StoreView {
        let stored_zones = zones.current().filter(|_| self.policy.is_some());
        let rules = stored_zones
            .map(|(_, zone)| (zone.identity(), zone.store_rules().clone()))
            .collect();
        StoreView::new(self.shards.clone(), zones.hasher().clone(), rules)
    }

    pub fn stats(&self) -> CacheStats {
        self.shards.stats()
    }
}
