//! Stored answers: fresh and watched ones to reuse, and last good ones to cover an outage.
//!
//! Consul changes by service, so answers are stored by *subject* ([`key`]). An [`entry`] holds all the answers of one
//! subject, and lets each new one end the older ones that it contradicts ([`proof`]). [`freshness`] says what an
//! answer is still good for, by its TTL and by its subject's watch ([`subject`]), and [`wholeness`] whether it may be
//! a random sample. [`eviction`] keeps real services ahead of everything else.
//!
//! A worker uses the store through [`Store`], and every other thread through a [`StoreView`].

mod entry;
mod eviction;
mod freshness;
mod key;
mod proof;
mod rules;
mod shard;
mod shards;
mod stored;
mod subject;
mod survey;
mod view;
mod wholeness;

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

pub use self::{
    freshness::Freshness,
    stored::SavedAs,
    subject::DoubtCause,
    survey::{Demand, Overdue, WatchDoubt, WatchSurvey},
    view::{StoreView, StoredAnswer},
};
use self::{
    freshness::Judge,
    stored::{NewAnswer, Provenance, Stored, denies_name},
    wholeness::LargestAnswers,
};
pub(super) use self::{
    key::{NameHasher, StoreKey},
    rules::StoreRules,
    shards::Shards,
    stored::Arrival,
};
use super::{
    outbox::{Outcome, Presentation},
    query::Lookup,
    stats::CacheStats,
    upstream::{Origin, trimming},
    zone::Zones,
};
use crate::{
    backend::Health,
    policy::{self, CachePolicy, ServiceEvent, ServiceNews},
    wire::{Answer, OwnedAnswer, Question, Ttl, rcode},
};

/// After a wake-up, clients get this long to fetch a busy answer themselves, and the other servers to hear of the
/// change, whose word a removal needs.
const REFRESH_AFTER_WAKE_UP: Duration = Duration::from_millis(150);

/// What the store knows about a question that it cannot answer.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Known {
    pub has_last_good: bool,
    /// The stored answer is too large to trust to UDP.
    pub is_large: bool,
    /// The backend whose answer is likely to be reused.
    pub watched_server: Option<SocketAddr>,
    /// When a watch that covers the name last woke.
    pub woke: Option<Instant>,
    /// When the name's subject was last seen to change, by a watch or in an answer.
    pub changed: Option<Instant>,
}

impl Known {
    /// For a question that has no stored answer, although its subject has others.
    fn of_subject(judge: Judge<'_>) -> Self {
        Self {
            woke: judge.state.woke,
            changed: judge.state.woke.max(judge.state.changed),
            ..Self::default()
        }
    }

    fn of_answer(judge: Judge<'_>, stored: &Stored, freshness: Option<Freshness>) -> Self {
        let woke = judge.last_wake_up(stored);
        Self {
            has_last_good: freshness.is_some() && stored.answer().shape.rcode == rcode::NOERROR,
            is_large: judge.rules.is_consul && trimming::is_large(stored.answer().size()),
            watched_server: judge.watched_server(stored),
            woke,
            changed: woke.max(judge.state.changed),
        }
    }
}

/// A stored answer that can be served.
pub(super) struct Hit<'a> {
    pub answer: Answer<'a>,
    pub age: Duration,
    /// The answer is busy and about to expire, and this caller is the one to fetch it again.
    pub prefetch_due: bool,
    outcome: Outcome,
    ttl: Ttl,
    uses: usize,
}

impl Hit<'_> {
    /// How to present the answer to one more client.
    pub fn next_presentation(&mut self, zone: &policy::Zone, question: &Question) -> Presentation {
        self.uses += 1;
        Presentation::of(zone, question, self.outcome, self.ttl, self.uses - 1)
    }
}

/// What may stand in for a backend's answer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum StandIn {
    LastGood,
    /// For an answer that is [overruled](Store::overrules).
    LastGoodOrRemoval,
}

/// A backend's answer to a lookup.
#[derive(Clone, Copy)]
pub(super) struct Fetched<'a> {
    pub answer: Answer<'a>,
    pub origin: Origin,
    /// For a stale backend: when it last had all that its leader had.
    pub leader_contact: Option<Instant>,
    /// An answer that is not reusable still ends the answers that it contradicts.
    pub is_reusable: bool,
    pub arrival: Arrival,
}

/// One worker's access to the store.
pub(super) struct Store {
    shards: Arc<Shards>,
    /// `None` stores nothing.
    policy: Option<CachePolicy>,
    largest: LargestAnswers,
    /// The latest hit, copied out so that no reply is written under a lock.
    copy: Option<OwnedAnswer>,
}

impl Store {
    pub fn new(shards: Arc<Shards>) -> Self {
        Self {
            shards,
            policy: None,
            largest: LargestAnswers::default(),
            copy: None,
        }
    }

    pub fn set_policy(&mut self, policy: Option<CachePolicy>, now: Instant) {
        let bytes = |policy: Option<CachePolicy>| policy.map_or(0, |policy| policy.bytes);
        if bytes(policy) != bytes(self.policy) {
            self.shards.resize(bytes(policy));
        }
        self.policy = policy;
        self.largest.forget_old(now);
    }

    /// Takes a client's query, and gives an answer that makes it needless to ask a backend. If a backend may have to
    /// be asked, `lookup` learns what is known.
    pub fn fresh(
        &mut self,
        lookup: &mut Lookup,
        rules: &StoreRules,
        now: Instant,
    ) -> Option<Hit<'_>> {
        let stale_ttl = self.policy?.stale_ttl;
        let mut shard = self.shards.lock(lookup.key.subject);
        let entry = shard.get_mut(lookup.key.subject)?;
        let Some(index) = entry.find(&lookup.key, &lookup.question) else {
            lookup.known = Known::of_subject(entry.judge(rules, now));
            return None;
        };
        entry.answers[index].note_query(now);
        if let Some(state) = &mut entry.state
            && entry.answers[index].selection.is_local(rules)
        {
            state.queries = state.queries.saturating_add(1);
        }
        let (judge, stored) = (entry.judge(rules, now), &entry.answers[index]);
        let freshness = judge.freshness(stored);
        let Some(freshness @ (Freshness::Fresh | Freshness::Watched)) = freshness else {
            lookup.known = Known::of_answer(judge, stored, freshness);
            return None;
        };
        let expires_soon = freshness == Freshness::Fresh && judge.expires_soon(stored);
        if expires_soon {
            lookup.known = Known::of_answer(judge, stored, Some(freshness));
        }
        let stored = &mut entry.answers[index];
        let mut hit = hit(stored, freshness, stale_ttl, &mut self.copy, now);
        hit.prefetch_due = expires_soon && stored.claim_prefetch(now);
        Some(hit)
    }

    /// Tells a lookup that no client has asked for what is known. False if its answer is stored no more.
    pub fn prepare(&self, lookup: &mut Lookup, rules: &StoreRules, now: Instant) -> bool {
        let shard = self.shards.lock(lookup.key.subject);
        let Some(entry) = shard.get(lookup.key.subject) else {
            return false;
        };
        let Some(index) = entry.find(&lookup.key, &lookup.question) else {
            return false;
        };
        let (judge, stored) = (entry.judge(rules, now), &entry.answers[index]);
        lookup.known = Known::of_answer(judge, stored, judge.freshness(stored));
        true
    }

    /// The best there is when the backends fail. The answer is fresh if another worker has fetched it meanwhile.
    pub fn stand_in(
        &mut self,
        lookup: &Lookup,
        rules: &StoreRules,
        wanted: StandIn,
        now: Instant,
    ) -> Option<Hit<'_>> {
        let stale_ttl = self.policy?.stale_ttl;
        let mut shard = self.shards.lock(lookup.key.subject);
        let entry = shard.get_mut(lookup.key.subject)?;
        let index = entry.find(&lookup.key, &lookup.question)?;
        let (judge, stored) = (entry.judge(rules, now), &entry.answers[index]);
        let is_removal =
            denies_name(stored.answer()) && !stored.is_outdated && judge.is_kept(stored);
        let freshness = match wanted {
            StandIn::LastGoodOrRemoval if is_removal => Freshness::LastGood,
            _ => judge.freshness(stored)?,
        };
        let stored = &mut entry.answers[index];
        Some(hit(stored, freshness, stale_ttl, &mut self.copy, now))
    }

    /// When the newest of the answers that this NXDOMAIN would end was asked for, if there may be any.
    pub fn ended_by(
        &self,
        lookup: &Lookup,
        rules: &StoreRules,
        denial: Answer<'_>,
        now: Instant,
    ) -> Option<Instant> {
        self.policy?;
        if self.shards.is_loading() {
            return Some(now);
        }
        let shard = self.shards.lock(lookup.key.subject);
        let entry = shard.get(lookup.key.subject)?;
        entry.ended_by(
            &lookup.key,
            &lookup.question,
            denial,
            entry.judge(rules, now),
        )
    }

    /// Whether a backend's answer would take clients back to something older than is stored. A good backend's never
    /// does: a record that a good backend gives again is back.
    pub fn overrules(
        &self,
        lookup: &Lookup,
        rules: &StoreRules,
        fetched: Fetched<'_>,
        now: Instant,
    ) -> bool {
        if fetched.origin.health == Health::Good || self.policy.is_none() {
            return false;
        }
        let new = new_answer(&lookup.question, fetched);
        let shard = self.shards.lock(lookup.key.subject);
        let Some(entry) = shard.get(lookup.key.subject) else {
            return false;
        };
        entry.overrules(&lookup.key, &new, entry.judge(rules, now))
    }

    /// Takes in an answer that is believed. Returns when to fetch its subject's other answers again.
    pub fn insert(
        &mut self,
        lookup: &Lookup,
        rules: &StoreRules,
        fetched: Fetched<'_>,
        now: Instant,
    ) -> Option<Instant> {
        self.policy?;
        let key = &lookup.key;
        let Origin { backend, sent, .. } = fetched.origin;
        let mut new = new_answer(&lookup.question, fetched);
        new.provenance.is_below_limit = self.largest.exceed(backend, new.contents.addresses, sent);
        let is_loading = self.shards.is_loading();

        let mut shard = self.shards.lock(key.subject);
        // Checked under the lock, which a flush takes after it has set the time.
        if self.shards.flushed_since(sent) {
            return None;
        }
        if !is_loading && !is_of_use(key, &new, rules, now) && shard.get(key.subject).is_none() {
            return None;
        }
        let taken = shard.store(key, &new, rules, now)?;
        // The answer that this one replaces may still be in the file.
        if is_loading {
            shard.mark_unsaved(key);
        }
        taken.refresh_at
    }

    /// Takes a watch's news of a service. Returns when to fetch the service's answers again.
    pub fn take_news(&self, subject: u64, news: &ServiceNews) -> Option<Instant> {
        let mut shard = self.shards.lock(subject);
        let state = shard.get_mut(subject)?.state.as_mut()?;
        state.take_news(news);
        match news.event {
            ServiceEvent::Began | ServiceEvent::Woke => {
                state.plan_refresh(news.at + REFRESH_AFTER_WAKE_UP)
            }
            ServiceEvent::Ended => None,
        }
    }

    /// The questions whose stored answers may lack their subject's last change.
    pub fn behind(&self, subject: u64, rules: &StoreRules, now: Instant) -> Vec<Question> {
        let shard = self.shards.lock(subject);
        let Some(entry) = shard.get(subject) else {
            return Vec::new();
        };
        let (judge, answers) = (entry.judge(rules, now), entry.answers.iter());
        answers
            .filter(|stored| judge.is_behind_its_subject(stored))
            .map(Stored::question)
            .collect()
    }

    /// Whether an operator has flushed answers since then.
    pub fn flushed_since(&self, then: Instant) -> bool {
        self.shards.flushed_since(then)
    }

    pub fn view(&self, zones: &Zones) -> StoreView {
        let rules = match self.policy {
            Some(_) => zones
                .current()
                .map(|(_, zone)| zone.store_rules().clone())
                .collect(),
            None => Vec::new(),
        };
        StoreView::new(self.shards.clone(), zones.hasher().clone(), rules)
    }

    pub fn stats(&self) -> CacheStats {
        self.shards.stats()
    }
}

fn hit<'a>(
    stored: &mut Stored,
    freshness: Freshness,
    stale_ttl: u32,
    copy: &'a mut Option<OwnedAnswer>,
    now: Instant,
) -> Hit<'a> {
    let age = now - stored.sent();
    let (outcome, ttl) = match freshness {
        Freshness::Fresh => (Outcome::Cached, Ttl::after(age)),
        Freshness::Watched => (Outcome::Watched, Ttl::after(age)),
        Freshness::LastGood => (Outcome::Stale, Ttl::Fixed(stale_ttl)),
    };
    let uses = stored.hit();
    let copy = copy.get_or_insert_with(|| stored.answer().to_owned());
    copy.assign(stored.answer());
    Hit {
        answer: copy.view(),
        age,
        prefetch_due: false,
        outcome,
        ttl,
        uses,
    }
}

fn new_answer<'a>(question: &'a Question, fetched: Fetched<'a>) -> NewAnswer<'a> {
    let origin = fetched.origin;
    let as_of = match origin.health {
        Health::Good => Some(origin.sent),
        Health::Stale => fetched.leader_contact.min(Some(origin.sent)),
        _ => None,
    };
    NewAnswer {
        question,
        answer: fetched.answer,
        contents: fetched.answer.contents(),
        provenance: Provenance {
            origin,
            as_of,
            reusable: fetched.is_reusable,
            is_below_limit: false,
        },
        arrival: fetched.arrival,
    }
}

/// Whether an answer that contradicts nothing could ever be served, or begin a watch.
fn is_of_use(key: &StoreKey, new: &NewAnswer<'_>, rules: &StoreRules, now: Instant) -> bool {
    let shape = new.answer.shape;
    if shape.rcode == rcode::NOERROR && !rules.retention().is_zero() {
        return true;
    }
    let backend = new.provenance.origin.backend;
    let server = rules
        .watch()
        .and_then(|watch| watch.living_server(backend, now));
    let is_watched =
        key.kind.is_in_catalog() && server.is_some_and(|server| server.still_since.is_some());
    new.provenance.reusable && (is_watched || !rules.lifetime(&shape).is_zero())
}
