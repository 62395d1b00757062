//! A query's way in, until the store has answered it or it waits for a flight.

use std::time::Instant;

use tracing::debug;

use crate::{
    engine::{
        Engine,
        admit::Refusal,
        flight::Purpose,
        keys::FlightKey,
        outbox::Outcome,
        query::{Client, ClientQuery, Lookup},
        router::{Indirection, Scope},
        store::StandIn,
        zone::Outlook,
    },
    wire::Query,
};

impl Engine {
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
            let indirection = &Indirection {
                alias,
                ..Indirection::NONE
            };
            self.look_up(
                lookup,
                ClientQuery {
                    indirection,
                    ..query
                },
            );
        }
        self.continue_queries(now);
    }

    /// Starts the next lookup of each query that has met a CNAME or a fallback.
    pub(in crate::engine) fn continue_queries(&mut self, now: Instant) {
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
            return self.join(flight, &lookup, query);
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

    fn join(&mut self, flight: FlightKey, lookup: &Lookup, query: ClientQuery<'_>) {
        if self.zones[lookup.zone].rules().asks_cloud_resolver()
            && self.policy.cloud.contains(query.client.peer.ip())
        {
            debug!("{lookup}: Cloud DNS has sent the gateway's own query back");
            return self.fail_query(lookup, query, Outcome::Loop);
        }
        if self.flights[flight].is_overdue() && self.serve_last_good(lookup, query) {
            return;
        }
        debug!("{lookup}: joining the same question, which is under way");
        self.flights
            .add_waiter(flight, query, true, &mut self.zones[lookup.zone]);
    }

    /// The reply to a flight from before a pause may have waited in its socket for any length of time. The reply to one
    /// from before a flush or a change may hold what is gone.
    pub(super) fn joinable_flight(&mut self, lookup: &Lookup, now: Instant) -> Option<FlightKey> {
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
    pub(super) fn fail_query(&mut self, lookup: &Lookup, query: ClientQuery<'_>, outcome: Outcome) {
        debug!(
            "{lookup}: a query waits for no backend: {}",
            outcome.as_str()
        );
        if self.serve_last_good(lookup, query) {
            return;
        }
        let scope = &mut Scope {
            zones: &mut self.zones,
            outbox: &mut self.outbox,
        };
        self.router.fail(lookup, query, outcome, scope);
    }

    /// False if there is no last good answer.
    fn serve_last_good(&mut self, lookup: &Lookup, query: ClientQuery<'_>) -> bool {
        let zone = &self.zones[lookup.zone];
        let Some(mut hit) =
            self.store
                .stand_in(lookup, zone.store_rules(), StandIn::LastGood, query.now)
        else {
            return false;
        };
        let presentation = hit.next_presentation(zone.rules(), &lookup.question);
        let scope = &mut Scope {
            zones: &mut self.zones,
            outbox: &mut self.outbox,
        };
        self.router
            .answer(lookup, query, hit.answer, presentation, scope);
        true
    }
}
