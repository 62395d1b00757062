//! Many timers, presented as one next deadline.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, VecDeque},
    time::{Duration, Instant},
};

use super::{AttemptKey, Engine, LinkKey, Outcome, flight::FlightKey};

const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
/// Entries of ended flights that may stay in the heap, beyond two for each live flight.
const HEAP_SLACK: usize = 4096;

#[derive(Default)]
pub(super) struct Timers {
    /// An entry counts only if its flight still exists and is set for that time, so cancelling costs nothing.
    flights: BinaryHeap<Reverse<(Instant, FlightKey)>>,
    /// Attempts without a flight. They all linger equally long, so a queue keeps them in order.
    lingering: VecDeque<(Instant, AttemptKey)>,
    sweep: Option<Instant>,
}

impl Timers {
    pub fn linger(&mut self, attempt: AttemptKey, until: Instant) {
        self.lingering.push_back((until, attempt));
    }
}

impl Engine {
    /// Sets the flight's timer, if it still exists.
    pub(super) fn arm(&mut self, key: FlightKey, now: Instant) {
        let Some(flight) = self.flights.get(key) else { return };
        let due = flight.due();
        if self.flights[key].wake.replace(due) == Some(due) {
            return;
        }
        let Self { timers, flights, .. } = self;
        timers.sweep.get_or_insert_with(|| now + SWEEP_INTERVAL);
        timers.flights.push(Reverse((due, key)));
        if timers.flights.len() > 2 * flights.count() + HEAP_SLACK {
            timers.flights.retain(|&Reverse((at, key))| flights.get(key).is_some_and(|flight| flight.wake == Some(at)));
        }
    }

    fn next_flight_timer(&mut self) -> Option<(Instant, FlightKey)> {
        if self.flights.count() == 0 {
            self.timers.flights.clear();
        }
        while let Some(&Reverse((at, key))) = self.timers.flights.peek() {
            if self.flights.get(key).is_some_and(|flight| flight.wake == Some(at)) {
                return Some((at, key));
            }
            self.timers.flights.pop();
        }
        None
    }

    pub fn next_timeout(&mut self) -> Option<Instant> {
        while self.timers.lingering.pop_front_if(|(_, attempt)| !self.attempts.contains_key(*attempt)).is_some() {}
        let lingering = self.timers.lingering.front().map(|&(at, _)| at);
        [self.next_flight_timer().map(|(at, _)| at), lingering, self.timers.sweep].into_iter().flatten().min()
    }

    /// Whether a reply is expected on this link. Such links should be read before [`Engine::handle_timeout`].
    pub fn is_awaiting(&self, link: LinkKey) -> bool {
        self.links.is_awaiting(link)
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        while let Some((_, key)) = self.next_flight_timer().filter(|&(at, _)| at <= now) {
            self.timers.flights.pop();
            self.flights[key].wake = None;
            self.attend(key, now);
            self.arm(key, now);
        }
        while let Some((_, attempt)) = self.timers.lingering.pop_front_if(|(at, _)| *at <= now) {
            self.time_out_attempt(attempt);
        }
        if self.timers.sweep.is_some_and(|at| at <= now) {
            self.backends.values_mut().for_each(|backend| backend.counters.recent_wins /= 2);
            self.links.sweep(now, &mut self.outbox.closed);
            self.timers.sweep = (!self.links.is_empty()).then(|| now + SWEEP_INTERVAL);
        }
    }

    fn attend(&mut self, key: FlightKey, now: Instant) {
        let flight = &mut self.flights[key];
        let opinion_overdue =
            flight.awaited_opinion().is_some_and(|(_, until)| until.is_some_and(|until| until <= now));
        if flight.deadline <= now || opinion_overdue {
            return self.give_up(key, Outcome::Timeout, now);
        }
        if flight.patience.take_if(|at| *at <= now).is_some() {
            self.lose_patience(key, now);
        }
        if self.flights[key].next_attempt.take_if(|at| *at <= now).is_some() {
            self.press(key, now);
        }
    }
}
