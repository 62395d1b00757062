//! Every decision about a query, with no sockets and no clock.
//!
//! A *query* is a client waiting. A *flight* is one distinct question, with any number of queries. An *attempt* is
//! one send to one backend, over a socket that the engine names and the caller owns.
//!
//! A query is [`admit`]ted, and the [`router`] finds its zone. It is answered from the [`store`] if it can be. Otherwise
//! it waits for a [`flight`], which asks [`upstream`] until an answer wins or none can. The result goes back to the
//! router, which may start another lookup for a CNAME or a fallback, and the reply leaves through the [`outbox`]. Those
//! parts own the state and the rules; [`Engine`] passes events between them, from top to bottom in that order.
//! [`ending`] holds the last of those steps, and [`refresh`] starts the flights that no client waits for.
//!
//! Feed the engine with the `handle_*` methods. Call [`Engine::handle_timeout`] once [`Engine::next_timeout`] has
//! passed, after feeding it the replies that have arrived. After any of these, carry out what is in
//! [`Engine::outbox`] and clear it.

mod admit;
mod client;
mod consul;
mod ending;
mod flight;
mod keys;
mod lookup;
mod outbox;
mod outcome;
mod refresh;
mod router;
mod shared;
mod stats;
mod store;
mod upstream;
mod zone;

use std::{sync::Arc, time::Instant};

use rand::rngs::StdRng;
use tracing::debug;

use self::{
    admit::{Admission, Refusal},
    client::ClientQuery,
    flight::{Classifier, Confidence, Event, Failures, Flights, Purpose, Step},
    keys::FlightKey,
    lookup::Lookup,
    refresh::Refreshes,
    router::{Indirection, Router, Scope},
    store::{StandIn, Store},
    upstream::origin::Origin,
    upstream::{Context, Upstream},
    zone::Outlook,
    zone::zones::Zones,
};
pub use self::{
    client::Client,
    consul::{MAX_UPSTREAM_DATAGRAM, may_be_partial},
    keys::{AttemptKey, SocketKey},
    outbox::answered::AnsweredQuery,
    outbox::deferred::DeferredReply,
    outbox::event::{EndedQuery, EventBatch, EventDetail, QueryEvent},
    outbox::{Batch, Destination, Fetch, Notice, Outbox},
    outcome::{Blame, Outcome, Transport},
    shared::Shared,
    stats::*,
    store::{
        Demand, DoubtCause, Freshness, Overdue, SavedAs, StoreView, StoredAnswer, WatchDoubt,
        WatchSurvey,
    },
    upstream::Culprit,
};
use crate::{
    policy::{DomainName, Policy, RoundResult, Watch},
    wire::{self, Query},
};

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

    // A query's way in.

    pub fn handle_query(&mut self, packet: &[u8], client: &Client, now: Instant) {
        let Some(parsed) = Query::parse(packet) else {
            return self.outbox.ignore(self.zones.counts(None), client);
        };
        let (request, question) = (&parsed.request, parsed.question);
        let query = ClientQuery {
            client,
            request,
            question,
            indirection: &Indirection::NONE,
            arrived: now,
            now,
        };
        let (question, trail) =
            match self
                .admission
                .admit(&parsed, client, &self.policy, &self.zones, now)
            {
                Ok(admitted) => admitted,
                Err(Refusal::Fault(fault)) => {
                    return self
                        .outbox
                        .reject(self.zones.counts(None), query, fault, packet);
                }
                Err(Refusal::Policy(outcome, zone)) => {
                    return self.outbox.fail(self.zones.counts(zone), query, outcome);
                }
            };
        let scope = &mut Scope {
            zones: &mut self.zones,
            outbox: &mut self.outbox,
        };
        if let Some((lookup, alias)) = self.router.route(question, trail, query, scope) {
            self.look_up(
                lookup,
                ClientQuery {
                    indirection: &Indirection {
                        alias,
                        ..Indirection::NONE
                    },
                    ..query
                },
            );
        }
        self.continue_queries(now);
    }

    /// Starts the next lookup of each query that has met a CNAME or a fallback.
    fn continue_queries(&mut self, now: Instant) {
        while let Some((lookup, waiter)) = self.router.next_continued() {
            self.look_up(lookup, waiter.query(now));
        }
    }

    fn look_up(&mut self, mut lookup: Lookup, query: ClientQuery<'_>) {
        let zone = &self.zones[lookup.zone];
        let Some(mut hit) = self.store.fresh(&mut lookup, zone.store_rules(), query.now) else {
            return self.wait_for_flight(lookup, query);
        };
        let presentation = hit.next_presentation(zone.rules(), &lookup.question);
        debug!(
            "{lookup}: {} answer, {:?} old",
            presentation.outcome.as_str(),
            hit.age
        );
        let scope = &mut Scope {
            zones: &mut self.zones,
            outbox: &mut self.outbox,
        };
        self.router
            .answer(&lookup, query, hit.answer, presentation, scope);
        if hit.prefetch_due && self.flights.find(&lookup).is_none() {
            debug!("{lookup}: fetching it again before it expires");
            self.zones[lookup.zone].counters.prefetches += 1;
            self.start_if_room(lookup, Purpose::Prefetch, query.now);
        }
    }

    fn wait_for_flight(&mut self, lookup: Lookup, query: ClientQuery<'_>) {
        let existing = self.joinable_flight(&lookup, query.now);
        let (now, limits) = (query.now, &self.policy.limits);
        let zone = &mut self.zones[lookup.zone];
        if let Some(outcome) =
            self.failures
                .remembered(&lookup, zone.responsiveness.improved(), now)
        {
            zone.counters.remembered_failures += 1;
            return self.fail_query(&lookup, query, outcome);
        }
        let group = zone.group_of(lookup.question.name());
        let in_outage = zone.responsiveness.outlook(group, now) == Outlook::Outage;
        if in_outage && (existing.is_some() || !zone.responsiveness.claim_outage_check(now)) {
            return self.fail_query(&lookup, query, Outcome::Outage);
        }
        let has_flight =
            existing.is_some() || zone.load.flights.has_room(&lookup, group, limits.flights);
        if !has_flight || !zone.load.waiters.has_room(&lookup, group, limits.waiters) {
            return self.fail_query(&lookup, query, Outcome::Shed);
        }
        if let Some(flight) = existing {
            if zone.rules().asks_cloud_resolver()
                && self.policy.cloud.contains(query.client.peer.ip())
            {
                debug!("{lookup}: Cloud DNS has sent this flight's own query back");
                return self.fail_query(&lookup, query, Outcome::Loop);
            }
            if !(self.flights[flight].is_overdue() && self.serve_last_good(&lookup, query)) {
                debug!("{lookup}: joining the flight under way");
                self.flights
                    .add_waiter(flight, query, true, &mut self.zones[lookup.zone]);
            }
            return;
        }
        let purpose = if in_outage {
            Purpose::OutageCheck
        } else {
            Purpose::Query
        };
        let flight = self.flights.insert(lookup, group, purpose, zone, now);
        self.flights.add_waiter(flight, query, false, zone);
        self.start(flight, now);
    }

    /// The reply to a flight from before a pause may have waited in its socket for any length of time. The reply to one
    /// from before a flush or a change may hold what is gone.
    fn joinable_flight(&mut self, lookup: &Lookup, now: Instant) -> Option<FlightKey> {
        let key = self.flights.find(lookup)?;
        let started = self.flights[key].request.started;
        if self.upstream.was_paused(started, now)
            || self.store.flushed_since(started)
            || lookup.known.changed > Some(started)
        {
            self.flights.close_to_joiners(key);
            return None;
        }
        Some(key)
    }

    /// Ends a query that gets no flight, or cannot wait for its own.
    fn fail_query(&mut self, lookup: &Lookup, query: ClientQuery<'_>, outcome: Outcome) {
        debug!(
            "{lookup}: a query waits for no backend: {}",
            outcome.as_str()
        );
        if !self.serve_last_good(lookup, query) {
            self.router.fail(
                lookup,
                query,
                outcome,
                &mut Scope {
                    zones: &mut self.zones,
                    outbox: &mut self.outbox,
                },
            );
        }
    }

    fn serve_last_good(&mut self, lookup: &Lookup, query: ClientQuery<'_>) -> bool {
        let zone = &self.zones[lookup.zone];
        let Some(mut hit) =
            self.store
                .stand_in(lookup, zone.store_rules(), StandIn::LastGood, query.now)
        else {
            return false;
        };
        let presentation = hit.next_presentation(zone.rules(), &lookup.question);
        self.router.answer(
            lookup,
            query,
            hit.answer,
            presentation,
            &mut Scope {
                zones: &mut self.zones,
                outbox: &mut self.outbox,
            },
        );
        true
    }

    // A flight's life.

    fn start(&mut self, key: FlightKey, now: Instant) {
        let lookup = &self.flights[key].request.lookup;
        let zone = &self.zones[lookup.zone];
        let Some((label, question)) =
            self.classifier
                .datacenters
                .check_for(lookup.question.name(), zone, now)
        else {
            let event = if zone.responsiveness.awaits_verdicts() {
                Event::StartWithoutVerdicts
            } else {
                Event::Start
            };
            return self.advance(key, event, now);
        };
        let check = self
            .zones
            .lookup(lookup.zone, question, lookup.trail.clone());
        debug!("{lookup}: first asking for {check}");
        self.advance(key, Event::AwaitDatacenter, now);
        if !self.start_if_room(check, Purpose::DatacenterCheck { parent: key, label }, now) {
            self.advance(key, Event::DatacenterChecked, now);
        }
    }

    /// For a flight that no client has asked for.
    fn start_if_room(&mut self, lookup: Lookup, purpose: Purpose, now: Instant) -> bool {
        let zone = &mut self.zones[lookup.zone];
        let group = zone.group_of(lookup.question.name());
        if !zone
            .load
            .flights
            .has_room(&lookup, group, self.policy.limits.flights)
        {
            return false;
        }
        let flight = self.flights.insert(lookup, group, purpose, zone, now);
        self.start(flight, now);
        true
    }

    /// Gives a flight an event, and carries out its steps until it waits or ends.
    fn advance(&mut self, key: FlightKey, mut event: Event<'_>, now: Instant) {
        // A flight may have met its deadline while its datacenter was checked.
        while let Some(flight) = self.flights.get_mut(key) {
            let step = flight.step(event, now);
            let zone = &mut self.zones[flight.request.lookup.zone];
            let mut context = Context {
                zone,
                outbox: &mut self.outbox,
                now,
            };
            event = match step {
                Step::Wait => return self.flights.set_timer(key),
                Step::Ask(ask) => Event::Asked(
                    ask,
                    self.upstream.ask(ask, &mut flight.request, &mut context),
                ),
                Step::AwaitRound(backend) => {
                    self.upstream
                        .await_round(backend, &flight.request, &mut context);
                    return self.flights.set_timer(key);
                }
                Step::StopWaiting => {
                    self.stop_waiting(key, now);
                    Event::Timer
                }
                Step::Won(resolution) => {
                    let (winner, proven) = (
                        &resolution.source,
                        resolution.confidence == Confidence::Believed,
                    );
                    self.upstream.settle(
                        &mut flight.request,
                        (winner, resolution.answer()),
                        proven,
                        &mut context,
                    );
                    return self.deliver(key, &resolution, now);
                }
                Step::Fail(outcome, last_resort) => {
                    return self.fail(key, outcome, last_resort.as_deref(), now);
                }
            };
        }
    }

    /// Takes a datagram that arrived on an upstream socket. Anything but a well-formed reply to an attempt is ignored.
    pub fn handle_reply(&mut self, socket: SocketKey, reply: &[u8], now: Instant) {
        let attempt = self.upstream.attempt_for(socket, reply);
        if !attempt.is_some_and(|attempt| self.accept_reply(attempt, reply, now)) {
            self.upstream.note_stray(socket);
        }
        self.continue_queries(now);
    }

    /// Takes the result of a TCP fetch.
    pub fn handle_fetched(
        &mut self,
        attempt: AttemptKey,
        reply: Result<&[u8], Culprit>,
        now: Instant,
    ) {
        if !reply.is_ok_and(|reply| self.accept_reply(attempt, reply, now)) {
            self.fail_attempt(attempt, reply.err().unwrap_or(Culprit::Backend), now);
        }
        self.continue_queries(now);
    }

    /// The socket could not be opened, or the kernel says that its backend cannot be reached.
    pub fn handle_socket_error(&mut self, socket: SocketKey, culprit: Culprit, now: Instant) {
        for attempt in
            self.upstream
                .socket_failed(socket, culprit, &self.zones, &mut self.outbox, now)
        {
            self.fail_attempt(attempt, culprit, now);
        }
        self.continue_queries(now);
    }

    /// The kernel had no room for some of the datagrams that were just sent.
    pub fn handle_lost_sends(&mut self, now: Instant) {
        self.upstream.note_lost_sends(now);
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        self.upstream.handle_timeout(&mut self.outbox, now);
        while let Some(flight) = self.flights.take_due(now) {
            self.advance(flight, Event::Timer, now);
        }
        while let Some((lookup, waiter)) = self.flights.take_overdue_waiter(&mut self.zones, now) {
            self.fail_query(&lookup, waiter.query(now), Outcome::Timeout);
        }
        self.start_due_refreshes(now);
        self.continue_queries(now);
    }

    /// Takes the result of a health round, after the policy that holds its verdict.
    pub fn handle_round(&mut self, round: &RoundResult, now: Instant) {
        let Some(zone) = self.zones.named(&round.zone) else {
            return;
        };
        for flight in self
            .upstream
            .round_finished(zone, round, &mut self.outbox, now)
        {
            self.advance(
                flight,
                Event::RoundFinished {
                    passed: round.passed,
                },
                now,
            );
        }
        self.continue_queries(now);
    }

    /// False if this is no reply to the attempt.
    fn accept_reply(&mut self, attempt: AttemptKey, reply: &[u8], now: Instant) -> bool {
        let mut request = self
            .upstream
            .flight_of(attempt)
            .map(|key| &mut self.flights[key].request);
        let question = request.as_ref().map(|request| &request.lookup.question);
        let mut scratch = None;
        let is_reply = self.upstream.is_reply_to(attempt, question, reply);
        let scanned = is_reply.then(|| wire::scan(reply, &mut scratch)).flatten();
        let is_denial = match (scanned, &request) {
            (Some(answer), Some(request)) => {
                flight::is_denial(answer, request, &self.zones[request.lookup.zone])
            }
            _ => false,
        };
        let is_error = match scanned {
            Some(answer) => answer.shape.is_error() && !is_denial,
            None => is_reply && wire::is_bare_error(reply),
        };
        if is_error {
            self.upstream.note_reply(attempt, now);
            let asks_again = wire::rejects_edns(reply)
                && request.is_some_and(|request| {
                    let zone = &mut self.zones[request.lookup.zone];
                    let mut context = Context {
                        zone,
                        outbox: &mut self.outbox,
                        now,
                    };
                    self.upstream
                        .ask_without_edns(attempt, request, &mut context)
                });
            if !asks_again {
                self.fail_attempt(attempt, Culprit::Backend, now);
            }
            return true;
        }
        let Some(answer) = scanned else { return false };
        let log = request.as_mut().map(|request| &mut request.attempts);
        let source = self
            .upstream
            .answered(attempt, answer, log, &mut self.outbox, now);
        if let Some((request, source)) = request.zip(source) {
            let (
                Origin {
                    backend, health, ..
                },
                rcode,
            ) = (source.origin, answer.shape.rcode);
            debug!(
                "{}: rcode {rcode} from {backend} ({health:?})",
                request.lookup
            );
            let (key, zone) = (request.flight, &mut self.zones[request.lookup.zone]);
            let event = self.classifier.classify(
                (answer, source),
                request,
                zone,
                (&self.upstream, &self.store),
                now,
            );
            self.advance(key, event, now);
        }
        true
    }

    fn fail_attempt(&mut self, attempt: AttemptKey, culprit: Culprit, now: Instant) {
        let flight = self.upstream.flight_of(attempt);
        let log = flight.map(|key| &mut self.flights[key].request.attempts);
        self.upstream
            .failed(attempt, culprit, log, &mut self.outbox);
        if let Some(key) = flight {
            debug!(
                "{}: an attempt has failed ({culprit:?})",
                self.flights[key].request.lookup
            );
            self.advance(key, Event::AttemptFailed, now);
        }
    }

    // What the worker sets and asks.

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
        let due = self
            .flights
            .next_timeout()
            .into_iter()
            .chain(self.upstream.next_timeout())
            .chain(self.refreshes.next_timeout())
            .min();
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
