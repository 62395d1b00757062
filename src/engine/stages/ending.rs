//! How a flight ends: what is stored, and what each of its waiting queries gets.

use std::time::Instant;

use tracing::debug;

use crate::{
    engine::{
        Engine,
        flight::{self, Confidence, Purpose, Resolution},
        keys::FlightKey,
        outbox::{Outcome, Presentation},
        router::Scope,
        store::{Arrival, Fetched, StandIn},
    },
    wire::Ttl,
};

impl Engine {
    pub(super) fn deliver(&mut self, key: FlightKey, resolution: &Resolution<'_>, now: Instant) {
        let fetched = self.fetched(key, resolution);
        let lookup = &self.flights[key].request.lookup;
        let backend = fetched.origin.backend;
        let rules = self.zones[lookup.zone].store_rules();
        debug!(
            "{lookup}: the answer of {backend} is {:?}",
            resolution.confidence
        );
        if self.store.overrules(lookup, rules, fetched, now) {
            debug!("{lookup}: the store knows better than {backend}");
            self.give_waiters_stored(key, StandIn::LastGoodOrRemoval, now);
            self.fail_waiters(key, Outcome::BackendError, now);
            return self.end_flight(key, Ok(resolution), now);
        }
        if resolution.confidence != Confidence::LastResort
            && let Some(at) = self.store.insert(lookup, rules, fetched, now)
        {
            self.refreshes
                .add_subject(lookup.zone, lookup.key.subject, at);
        }
        if resolution.answer().shape.is_error() {
            return self.fail(key, Outcome::BackendError, None, now);
        }
        self.failures.answered(lookup, now);
        self.give_waiters(key, resolution, now);
        self.end_flight(key, Ok(resolution), now);
    }

    /// A flight's result as the store takes it.
    fn fetched<'a>(&self, key: FlightKey, resolution: &'a Resolution<'_>) -> Fetched<'a> {
        let answer = resolution.answer();
        let is_error = answer.shape.is_error();
        Fetched {
            answer: if is_error {
                flight::as_nxdomain(answer)
            } else {
                answer
            },
            origin: resolution.source.origin,
            leader_contact: self.upstream.leader_contact(resolution.source.backend),
            is_reusable: resolution.confidence == Confidence::Believed && !is_error,
            arrival: match self.flights[key].purpose() {
                Purpose::Refresh => Arrival::InBackground,
                _ => Arrival::ForClients,
            },
        }
    }

    pub(super) fn fail(
        &mut self,
        key: FlightKey,
        outcome: Outcome,
        last_resort: Option<&Resolution<'_>>,
        now: Instant,
    ) {
        let lookup = &self.flights[key].request.lookup;
        debug!("{lookup}: no answer is believed: {}", outcome.as_str());
        self.give_waiters_stored(key, StandIn::LastGood, now);
        if let Some(last_resort) = last_resort {
            return self.deliver(key, last_resort, now);
        }
        let request = &self.flights[key].request;
        self.failures
            .failed(&request.lookup, outcome, request.started, now);
        self.fail_waiters(key, outcome, now);
        self.end_flight(key, Err(outcome), now);
    }

    /// The flight goes on, to refresh the stored answer, but its queries wait no longer if they need not.
    pub(super) fn stop_waiting(&mut self, key: FlightKey, now: Instant) {
        if self.give_waiters_stored(key, StandIn::LastGood, now) {
            let request = &self.flights[key].request;
            let zone = &mut self.zones[request.lookup.zone];
            zone.responsiveness
                .note_hang(request.group, request.started);
        }
        if self.flights[key].purpose() == Purpose::OutageCheck {
            self.fail_waiters(key, Outcome::Outage, now);
        }
    }

    fn give_waiters(&mut self, key: FlightKey, resolution: &Resolution<'_>, now: Instant) {
        let origin = resolution.source.origin;
        let ttl = Ttl::after(now - origin.sent);
        let scope = &mut Scope {
            zones: &mut self.zones,
            outbox: &mut self.outbox,
        };
        let (mut answer, mut uses) = (resolution.answer(), 0);
        while let Some((lookup, waiter)) = self.flights.take_waiter(key, scope.zones) {
            if uses == 1 {
                answer = answer.ready_to_rotate();
            }
            let outcome = if waiter.joined {
                Outcome::Coalesced
            } else {
                Outcome::Forwarded
            };
            let rules = scope.zones[lookup.zone].rules();
            let presentation = Presentation {
                backend: Some(origin.backend),
                ..Presentation::of(rules, &lookup.question, outcome, ttl, uses)
            };
            self.router
                .answer(lookup, waiter.query(now), answer, presentation, scope);
            uses += 1;
        }
    }

    /// False if nothing is stored that the flight's waiters could be given.
    fn give_waiters_stored(&mut self, key: FlightKey, stand_in: StandIn, now: Instant) -> bool {
        let lookup = &self.flights[key].request.lookup;
        let rules = self.zones[lookup.zone].store_rules();
        let Some(mut hit) = self.store.stand_in(lookup, rules, stand_in, now) else {
            return false;
        };
        let scope = &mut Scope {
            zones: &mut self.zones,
            outbox: &mut self.outbox,
        };
        while let Some((lookup, waiter)) = self.flights.take_waiter(key, scope.zones) {
            let rules = scope.zones[lookup.zone].rules();
            let presentation = hit.next_presentation(rules, &lookup.question);
            self.router
                .answer(lookup, waiter.query(now), hit.answer, presentation, scope);
        }
        true
    }

    fn fail_waiters(&mut self, key: FlightKey, outcome: Outcome, now: Instant) {
        let scope = &mut Scope {
            zones: &mut self.zones,
            outbox: &mut self.outbox,
        };
        while let Some((lookup, waiter)) = self.flights.take_waiter(key, scope.zones) {
            self.router.fail(lookup, waiter.query(now), outcome, scope);
        }
    }

    fn end_flight(
        &mut self,
        key: FlightKey,
        result: Result<&Resolution<'_>, Outcome>,
        now: Instant,
    ) {
        let flight = &mut self.flights[key];
        self.upstream
            .flight_ended(&mut flight.request, result.is_ok(), &mut self.outbox, now);
        let (purpose, zone) = (flight.purpose(), flight.request.lookup.zone);
        self.flights.remove(key, &mut self.zones[zone]);
        if let Purpose::DatacenterCheck { parent, label } = purpose {
            let answer = result.map(Resolution::answer);
            self.classifier.datacenters.checked(label, answer, now);
            self.advance(parent, flight::Event::DatacenterChecked, now);
        }
    }
}
