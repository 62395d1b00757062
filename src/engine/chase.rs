//! Completes a CNAME chain that leads into another zone, since a cloud forwarder will not.

use std::time::Instant;

use super::{
    Engine, Outcome,
    finish::{Keep, Win},
    flight::{FlightKey, Hold},
};
use crate::wire::{Answer, rebuild, rtype};

/// How many times one chain may cross from zone to zone.
const MAX_DEPTH: u8 = 4;

impl Engine {
    /// Starts to look up the target, if the answer ends in a CNAME that another zone covers. True if it did.
    pub(super) fn chase(&mut self, key: FlightKey, answer: Answer<'_>, win: Win, now: Instant) -> bool {
        let Some(target) = answer.dangling_target() else { return false };
        let flight = &self.flights[key];
        let question = flight.subject.question.about(&target);
        let depth = flight.chasing_for.map_or(0, |(_, depth)| depth) + 1;
        let Some(zone) = self.zones.find(question.name()).filter(|&zone| zone != flight.subject.zone) else {
            return false;
        };
        if matches!(question.qtype(), rtype::CNAME | rtype::ANY) || answer.shape.is_truncated() {
            return false;
        }
        self.zones[flight.subject.zone].counters.cname_chases += 1;
        let subject = self.subject(question, zone, flight.subject.trail.clone(), None);
        self.flights[key].next_attempt = None;
        self.hold(key, win.backend, answer, Hold::Chain);

        let min_ttl = self.zones[zone].rules.min_ttl;
        let fresh = self.policy.cache.and_then(|_| {
            self.shared.cache.with(subject.slot, &subject.question, |stored| {
                stored.remaining(now, min_ttl).map(|_| (stored.answer().to_owned(), stored.age(now).as_secs() as u32))
            })?
        });
        if let Some((target, age)) = fresh {
            self.complete_chain(key, Some((target.view(), Keep::Store)), age, now);
        } else if depth > MAX_DEPTH || self.zones[zone].is_out(now) || !self.has_room_for_flight(&subject) {
            self.complete_chain(key, None, 0, now);
        } else {
            let lookup = self.start_flight(subject, Some((key, depth)), now);
            self.launch(lookup, now);
        }
        true
    }

    /// Ends the flight that holds a chain, given the target's answer, which is `age` seconds old.
    /// Without one, its queries get the last good answer or else the chain alone.
    pub(super) fn complete_chain(
        &mut self,
        key: FlightKey,
        target: Option<(Answer<'_>, Keep)>,
        age: u32,
        now: Instant,
    ) {
        // Its deadline may have come first.
        let Some(held) = self.flights.get(key).and_then(|flight| flight.held.as_ref()) else { return };
        let backend = held.backend;
        match target.and_then(|(target, keep)| Some((rebuild::join(held.answer.view(), target, age)?, keep))) {
            Some((whole, keep)) => self.deliver(key, whole.view(), Win { backend, asked_at: None, keep }, now),
            None => self.fail(key, Outcome::BackendError, now),
        }
    }
}
