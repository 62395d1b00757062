//! The table of flights, the queries that wait on them, and their timers.

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    ops::{Index, IndexMut},
    time::{Duration, Instant},
};

use hashbrown::HashTable;
use slotmap::SlotMap;

use super::step::{Flight, Purpose, RESPONSE_TIMEOUT};
use crate::{
    engine::{
        keys::FlightKey,
        query::{Client, ClientQuery, Lookup},
        router::Indirection,
        upstream::{AttemptLog, FlightRequest},
        zone::{NameGroup, Outlook, WorkerZone, Zones},
    },
    wire::{self, QuestionBytes},
};

slotmap::new_key_type! { struct WaiterKey; }

/// The client response timer once the zone has begun to fail: several round trips, in case it is back.
const SHORT_RESPONSE_TIMEOUT: Duration = Duration::from_millis(25);
/// Timers of ended flights that may stay in the heap, beyond two for each live flight. Clearing them is then rare.
const HEAP_SLACK: usize = 4096;

/// A query that waits for a flight.
pub(in crate::engine) struct Waiter {
    client: Client,
    request: wire::Request,
    /// As the client spelled it.
    question: QuestionBytes,
    indirection: Indirection,
    arrived: Instant,
    /// The query found the flight already under way.
    pub joined: bool,
}

impl Waiter {
    pub fn of(query: ClientQuery<'_>, indirection: Indirection) -> Self {
        let ClientQuery {
            client,
            request,
            arrived,
            ..
        } = query;
        let question = QuestionBytes::from_slice(query.question);
        Self {
            client: *client,
            request: *request,
            question,
            indirection,
            arrived,
            joined: false,
        }
    }

    pub fn query(&self, now: Instant) -> ClientQuery<'_> {
        let Self {
            client,
            request,
            question,
            indirection,
            arrived,
            ..
        } = self;
        ClientQuery {
            client,
            request,
            question,
            indirection,
            arrived: *arrived,
            now,
        }
    }
}

struct FlightEntry {
    flight: Flight,
    last_waiter: Option<WaiterKey>,
    /// The one time in [`Flights::timers`] that counts for this flight.
    timer: Option<Instant>,
}

/// A place in a flight's list of waiters.
struct WaiterLink {
    /// `None` if the waiter has left early.
    waiter: Option<Waiter>,
    earlier: Option<WaiterKey>,
}

#[derive(Default)]
pub(in crate::engine) struct Flights {
    entries: SlotMap<FlightKey, FlightEntry>,
    by_question: HashTable<(u64, FlightKey)>,
    /// Each flight's waiters form a list through this table, so joining a flight allocates nothing.
    waiters: SlotMap<WaiterKey, WaiterLink>,
    /// For the waiters that spent time on an earlier lookup, and so cannot wait as long as their flight.
    waiter_timers: BinaryHeap<Reverse<(Instant, FlightKey, WaiterKey)>>,
    /// A timer counts only if its flight still exists and is set for that time, so cancelling costs nothing.
    timers: BinaryHeap<Reverse<(Instant, FlightKey)>>,
}

impl Flights {
    pub fn has_waiters(&self) -> bool {
        !self.waiters.is_empty()
    }

    pub fn entries(&self) -> usize {
        self.entries.len() + self.by_question.len() + self.waiters.len()
    }

    pub fn get_mut(&mut self, key: FlightKey) -> Option<&mut Flight> {
        self.entries.get_mut(key).map(|entry| &mut entry.flight)
    }

    /// The flight that a query with this question may join.
    pub fn find(&self, lookup: &Lookup) -> Option<FlightKey> {
        let hash = lookup.hash();
        let same = |&(other, key): &(u64, FlightKey)| {
            other == hash && {
                let theirs = &self[key].request.lookup;
                theirs.zone == lookup.zone && theirs.question == lookup.question
            }
        };
        self.by_question.find(hash, same).map(|&(_, key)| key)
    }

    pub fn insert(
        &mut self,
        lookup: Lookup,
        group: NameGroup,
        purpose: Purpose,
        zone: &mut WorkerZone,
        now: Instant,
    ) -> FlightKey {
        zone.counters.flights += 1;
        zone.load.flights.add(group);
        zone.responsiveness.note_question(group, now);
        let hash = lookup.hash();
        let deadline = zone.deadline_from(now);
        let key = self.entries.insert_with_key(|flight| {
            let request = FlightRequest {
                flight,
                lookup,
                group,
                started: now,
                deadline,
                wanted_by: deadline,
                attempts: AttemptLog::default(),
            };
            FlightEntry {
                flight: Flight::new(request, purpose, zone.rules()),
                last_waiter: None,
                timer: None,
            }
        });
        self.by_question
            .insert_unique(hash, (hash, key), |&(hash, _)| hash);
        key
    }

    /// Removes a flight whose waiters have all been taken.
    pub fn remove(&mut self, key: FlightKey, zone: &mut WorkerZone) {
        zone.load.flights.remove(self[key].request.group);
        self.close_to_joiners(key);
        self.entries.remove(key);
    }

    pub fn close_to_joiners(&mut self, key: FlightKey) {
        if let Ok(entry) = self
            .by_question
            .find_entry(self[key].request.lookup.hash(), |&(_, other)| other == key)
        {
            entry.remove();
        }
    }

    /// The flights that wait for verdicts which their zone now has.
    pub fn with_new_verdicts(&self, zones: &Zones) -> Vec<FlightKey> {
        let can_start = |flight: &Flight| {
            flight.awaits_verdicts()
                && !zones[flight.request.lookup.zone]
                    .responsiveness
                    .awaits_verdicts()
        };
        self.entries
            .iter()
            .filter(|(_, entry)| can_start(&entry.flight))
            .map(|(key, _)| key)
            .collect()
    }

    pub fn add_waiter(
        &mut self,
        key: FlightKey,
        query: ClientQuery<'_>,
        joined: bool,
        zone: &mut WorkerZone,
    ) {
        let FlightEntry {
            flight,
            last_waiter,
            ..
        } = &mut self.entries[key];
        let group = flight.request.group;
        let has_last_good = flight.request.lookup.known.has_last_good;
        zone.load.waiters.add(group);
        let is_failing = flight.purpose() == Purpose::OutageCheck
            || has_last_good && zone.responsiveness.outlook(group, query.now) >= Outlook::Hanging;
        let timeout = if is_failing {
            SHORT_RESPONSE_TIMEOUT
        } else {
            RESPONSE_TIMEOUT
        };
        flight.start_response_timer(query.now + timeout);
        let waiter = Waiter {
            joined,
            ..Waiter::of(query, query.indirection.clone())
        };
        let waiter = self.waiters.insert(WaiterLink {
            waiter: Some(waiter),
            earlier: *last_waiter,
        });
        *last_waiter = Some(waiter);
        if let Some(deadline) = query.indirection.deadline {
            let last_good_at =
                (query.arrived + RESPONSE_TIMEOUT).max(query.now + SHORT_RESPONSE_TIMEOUT);
            let due = if has_last_good {
                deadline.min(last_good_at)
            } else {
                deadline
            };
            self.waiter_timers.push(Reverse((due, key, waiter)));
            if !joined {
                flight.request.wanted_by = deadline.min(flight.request.deadline);
            }
        }
        if joined {
            // The first to join a prefetch starts its response timer.
            self.set_timer(key);
        }
    }

    pub fn take_waiter(&mut self, key: FlightKey, zones: &mut Zones) -> Option<(&Lookup, Waiter)> {
        let FlightEntry {
            flight: Flight { request, .. },
            last_waiter,
            ..
        } = &mut self.entries[key];
        loop {
            let WaiterLink { waiter, earlier } = self.waiters.remove((*last_waiter)?)?;
            *last_waiter = earlier;
            if let Some(waiter) = waiter {
                zones[request.lookup.zone]
                    .load
                    .waiters
                    .remove(request.group);
                return Some((&request.lookup, waiter));
            }
        }
    }

    /// A waiter whose own timer has run out.
    pub fn take_overdue_waiter(
        &mut self,
        zones: &mut Zones,
        now: Instant,
    ) -> Option<(Lookup, Waiter)> {
        while let Some(&Reverse((due, key, waiter))) = self.waiter_timers.peek()
            && due <= now
        {
            self.waiter_timers.pop();
            if let Some(link) = self.waiters.get_mut(waiter)
                && let Some(waiter) = link.waiter.take()
            {
                let FlightRequest { lookup, group, .. } = &self[key].request;
                zones[lookup.zone].load.waiters.remove(*group);
                return Some((lookup.clone(), waiter));
            }
        }
        None
    }

    /// Sets a flight's timer to when it is next due.
    pub fn set_timer(&mut self, key: FlightKey) {
        let Self {
            entries, timers, ..
        } = self;
        let due = entries[key].flight.due();
        if entries[key].timer.replace(due) == Some(due) {
            return;
        }
        timers.push(Reverse((due, key)));
        if timers.len() > 2 * entries.len() + HEAP_SLACK {
            timers.retain(|&Reverse((at, key))| {
                entries
                    .get(key)
                    .is_some_and(|entry| entry.timer == Some(at))
            });
        }
    }

    pub fn next_timeout(&mut self) -> Option<Instant> {
        while let Some(Reverse((_, _, waiter))) = self.waiter_timers.peek()
            && !self.waiters.contains_key(*waiter)
        {
            self.waiter_timers.pop();
        }
        let for_waiter = self.waiter_timers.peek().map(|&Reverse((at, ..))| at);
        for_waiter
            .into_iter()
            .chain(self.next_flight_timeout())
            .min()
    }

    fn next_flight_timeout(&mut self) -> Option<Instant> {
        if self.entries.is_empty() {
            self.timers.clear();
        }
        while let Some(&Reverse((at, key))) = self.timers.peek() {
            if self
                .entries
                .get(key)
                .is_some_and(|entry| entry.timer == Some(at))
            {
                return Some(at);
            }
            self.timers.pop();
        }
        None
    }

    /// A flight whose timer has run out. The timer is then unset.
    pub fn take_due(&mut self, now: Instant) -> Option<FlightKey> {
        if now < self.next_flight_timeout()? {
            return None;
        }
        let Reverse((_, key)) = self.timers.pop()?;
        self.entries[key].timer = None;
        Some(key)
    }
}

impl Index<FlightKey> for Flights {
    type Output = Flight;

    fn index(&self, key: FlightKey) -> &Flight {
        &self.entries[key].flight
    }
}

impl IndexMut<FlightKey> for Flights {
    fn index_mut(&mut self, key: FlightKey) -> &mut Flight {
        &mut self.entries[key].flight
    }
}
