//! A flight under way: each reply, error and timer becomes an event, and the flight's steps are carried out.

use std::time::Instant;

use tracing::debug;

use crate::{
    engine::{
        Engine,
        flight::{self, Confidence, Event, Purpose, ReplyContext, Step},
        keys::{AttemptKey, FlightKey, SocketKey},
        outbox::Outcome,
        query::Lookup,
        upstream::{AttemptContext, Culprit, Origin},
    },
    policy::RoundResult,
    wire::{self, Answer},
};

impl Engine {
    pub(super) fn start(&mut self, key: FlightKey, now: Instant) {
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

    /// Starts a flight that no client has asked for. False if its zone has no room.
    pub(super) fn start_if_room(&mut self, lookup: Lookup, purpose: Purpose, now: Instant) -> bool {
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
    pub(in crate::engine) fn advance(
        &mut self,
        key: FlightKey,
        mut event: Event<'_>,
        now: Instant,
    ) {
        // A flight may have met its deadline while its datacenter was checked.
        while let Some(flight) = self.flights.get_mut(key) {
            let step = flight.step(event, now);
            let zone = &mut self.zones[flight.request.lookup.zone];
            let mut context = AttemptContext {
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
                    let is_proven = resolution.confidence == Confidence::Believed;
                    self.upstream.settle(
                        &mut flight.request,
                        &resolution.source,
                        resolution.answer(),
                        is_proven,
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
        let is_accepted = match self.upstream.attempt_for(socket, reply) {
            Some(attempt) => self.accept_reply(attempt, reply, now),
            None => false,
        };
        if !is_accepted {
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
        match reply {
            Ok(reply) => {
                if !self.accept_reply(attempt, reply, now) {
                    self.fail_attempt(attempt, Culprit::Backend, now);
                }
            }
            Err(culprit) => self.fail_attempt(attempt, culprit, now),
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
        let flight = self.upstream.flight_of(attempt);
        let request = flight.map(|key| &self.flights[key].request);
        let question = request.map(|request| &request.lookup.question);
        if !self.upstream.is_reply_to(attempt, question, reply) {
            return false;
        }
        let is_denial = |answer| {
            request.is_some_and(|request| {
                flight::is_denial(answer, request, &self.zones[request.lookup.zone])
            })
        };
        match wire::scan(reply, &mut None) {
            Some(answer) if !answer.shape.is_error() || is_denial(answer) => {
                self.take_answer(attempt, flight, answer, now)
            }
            Some(_) => self.take_error(attempt, flight, reply, now),
            None if wire::is_bare_error(reply) => self.take_error(attempt, flight, reply, now),
            None => return false,
        }
        true
    }

    /// `flight` is `None` if the attempt has outlived its flight.
    fn take_answer(
        &mut self,
        attempt: AttemptKey,
        flight: Option<FlightKey>,
        answer: Answer<'_>,
        now: Instant,
    ) {
        let log = flight.map(|key| &mut self.flights[key].request.attempts);
        let source = self
            .upstream
            .answered(attempt, answer, log, &mut self.outbox, now);
        let (Some(key), Some(source)) = (flight, source) else {
            return;
        };
        let request = &self.flights[key].request;
        let Origin {
            backend, health, ..
        } = source.origin;
        debug!(
            "{}: rcode {} from {backend} ({health:?})",
            request.lookup, answer.shape.rcode
        );
        let context = ReplyContext {
            request,
            zone: &mut self.zones[request.lookup.zone],
            upstream: &self.upstream,
            store: &self.store,
            now,
        };
        let event = self.classifier.classify(answer, source, context);
        self.advance(key, event, now);
    }

    fn take_error(
        &mut self,
        attempt: AttemptKey,
        flight: Option<FlightKey>,
        reply: &[u8],
        now: Instant,
    ) {
        self.upstream.note_reply(attempt, now);
        if let Some(key) = flight
            && wire::rejects_edns(reply)
        {
            let request = &mut self.flights[key].request;
            let mut context = AttemptContext {
                zone: &mut self.zones[request.lookup.zone],
                outbox: &mut self.outbox,
                now,
            };
            if self
                .upstream
                .ask_without_edns(attempt, request, &mut context)
            {
                return;
            }
        }
        self.fail_attempt(attempt, Culprit::Backend, now);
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
}
