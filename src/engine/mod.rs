//! Every decision about a query, with no sockets and no clock.
//!
//! A *query* is a client waiting. A *flight* is one distinct question, with any number of queries. An *attempt* is
//! one send to one backend, over a socket that the engine names and the caller owns.
//!
//! A query is [`admit`]ted, and the [`router`] finds its zone. It is answered from the [`store`] if it can be. Otherwise
//! it waits for a [`flight`], which asks [`upstream`] until an answer wins or none can. The result goes back to the
//! router, which may start another lookup for a CNAME or a fallback, and the reply leaves through the [`outbox`]. Those
//! parts own the state and the rules, and the [`stages`] pass events between them.
//!
//! Feed the engine with the `handle_*` methods. Call [`Engine::handle_timeout`] once [`Engine::next_timeout`] has
//! passed, after feeding it the replies that have arrived. After any of these, carry out what is in
//! [`Engine::outbox`] and clear it.

mod admit;
mod flight;
mod keys;
mod outbox;
mod query;
mod router;
mod stages;
mod stats;
mod store;
mod upstream;
mod zone;

use std::{sync::Arc, time::Instant};

use rand::{RngExt, rngs::StdRng};

use self::{
    admit::{Admission, SharedAdmission},
    flight::{Classifier, Event, Failures, Flights},
    router::Router,
    stages::Refreshes,
    store::{NameHasher, Shards, Store},
    upstream::{HungQuestions, Upstream},
    zone::Zones,
};
pub use self::{
    keys::{AttemptKey, SocketKey},
    outbox::{
        AnsweredQuery, Batch, DeferredReply, Destination, EndedQuery, EventBatch, EventDetail,
        Fetch, Notice, Outbox, Outcome, QueryEvent,
    },
    query::{Client, Transport},
    stats::*,
    store::{
        Demand, DoubtCause, Freshness, Overdue, SavedAs, StoreView, StoredAnswer, WatchDoubt,
        WatchSurvey,
    },
    upstream::{
        Blame, Culprit,
        trimming::{MAX_UPSTREAM_DATAGRAM, may_be_partial},
    },
};
use crate::policy::{DomainName, Policy, Watch};

/// What all the engines of a process have in common.
pub struct Shared {
    admission: Arc<SharedAdmission>,
    answers: Arc<Shards>,
    hung: Arc<HungQuestions>,
    hasher: NameHasher,
}

impl Shared {
    pub fn new(now: Instant, rng: &mut StdRng) -> Self {
        Self {
            admission: SharedAdmission::new(now, rng),
            answers: Arc::new(Shards::new(now)),
            hung: Arc::new(HungQuestions::new(now)),
            hasher: NameHasher::new(rng.random()),
        }
    }
}

pub struct Engine {
    pub outbox: Outbox,
    policy: Arc<Policy>,
    admission: Admission,
    zones: Zones,
    router: Router,
    store: Store,
    flights: Flights,
    classifier: Classifier,
    failures: Failures,
    refreshes: Refreshes,
    upstream: Upstream,
}

impl Engine {
    pub fn new(policy: Arc<Policy>, shared: &Shared, rng: &mut StdRng, now: Instant) -> Self {
        let mut engine = Self {
            outbox: Outbox::default(),
            policy: policy.clone(),
            admission: Admission::new(shared.admission.clone()),
            zones: Zones::new(shared.hasher.clone()),
            router: Router::default(),
            store: Store::new(shared.answers.clone()),
            flights: Flights::default(),
            classifier: Classifier::default(),
            failures: Failures::default(),
            refreshes: Refreshes::default(),
            upstream: Upstream::new(shared.hung.clone(), rng),
        };
        engine.set_policy(policy, now);
        engine
    }

    /// Flights under way carry on, with the new backends for any further attempt.
    pub fn set_policy(&mut self, policy: Arc<Policy>, now: Instant) {
        self.zones.update(&policy, now);
        self.upstream
            .update(&self.zones, policy.limits.backend_attempts);
        self.router.set_policy(&policy);
        self.store.set_policy(policy.cache, now);
        self.outbox.set_policy(&policy);
        self.policy = policy;
        for key in self.flights.with_new_verdicts(&self.zones) {
            self.advance(key, Event::Start, now);
        }
        self.continue_queries(now);
    }

    /// Replaces the servers that a zone watches.
    pub fn set_watch(&mut self, zone: &DomainName, watch: Option<Arc<Watch>>) {
        if let Some(zone) = self.zones.named(zone) {
            self.zones[zone].set_watch(watch);
        }
    }

    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    pub fn next_timeout(&mut self) -> Option<Instant> {
        let timeouts = [
            self.flights.next_timeout(),
            self.upstream.next_timeout(),
            self.refreshes.next_timeout(),
        ];
        let due = timeouts.into_iter().flatten().min();
        self.upstream.expect_timer(due);
        due
    }

    /// Whether a reply is expected on this socket. Such sockets should be read before [`Engine::handle_timeout`].
    pub fn is_awaiting(&self, socket: SocketKey) -> bool {
        self.upstream.is_awaiting(socket)
    }

    /// Whether a flight still waits for this attempt.
    pub fn is_wanted(&self, attempt: AttemptKey) -> bool {
        self.upstream.flight_of(attempt).is_some()
    }

    /// Whether no client is waiting.
    pub fn is_idle(&self) -> bool {
        !self.flights.has_waiters()
    }

    /// Entries in all the tables that should be empty once traffic has stopped and every timer has run.
    pub fn entries_in_use(&self) -> usize {
        self.flights.entries() + self.upstream.entries() + self.refreshes.entries()
    }

    pub fn stats(&self, now: Instant) -> Stats {
        Stats {
            zones: self.zones.stats(|zone| self.upstream.stats(zone, now)),
            zoneless: self.zones.zoneless().queries(),
            sockets: SocketCounters::default(),
            cache: self.store.stats(),
            last_cloud_query: self.admission.last_cloud_query(),
        }
    }

    pub fn store(&self) -> StoreView {
        self.store.view(&self.zones)
    }
}
