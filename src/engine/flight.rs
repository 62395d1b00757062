//! The table of flights, and the queries that wait on them.

use std::{
    ops::{Index, IndexMut},
    time::Instant,
};

use hashbrown::HashTable;
use slotmap::SlotMap;
use smallvec::SmallVec;

use super::{AttemptKey, Client, backend::BackendKey, zone::ZoneKey};
use crate::{
    policy::Standing,
    wire::{OwnedAnswer, Question, QuestionBytes, Request, Trail},
};

slotmap::new_key_type! {
    pub(super) struct FlightKey;
    struct WaiterKey;
}

/// A question, with what was worked out about it on the way in.
pub(super) struct Subject {
    pub question: Question,
    pub zone: ZoneKey,
    pub lane: u8,
    /// Its name's place in the cache.
    pub slot: u64,
    pub trail: Trail,
    /// A last good answer is stored for it.
    pub known: bool,
    /// That answer is too large to trust to UDP.
    pub large: bool,
}

impl Subject {
    pub fn hash(&self) -> u64 {
        let variant = u64::from(self.question.qtype()) << 16 | u64::from(self.question.bits());
        self.slot ^ variant.wrapping_mul(0x9e37_79b9_7f4a_7c15)
    }
}

pub(super) struct Flight {
    pub subject: Subject,
    pub started: Instant,
    pub deadline: Instant,
    /// When to consider asking another backend.
    pub next_attempt: Option<Instant>,
    /// When the queries stop waiting, if there is something else to give them.
    pub patience: Option<Instant>,
    /// The patience has run out, so queries that join do not wait either.
    pub overdue: bool,
    /// It tests whether an outage is over.
    pub trial: bool,
    /// When its timer is set for.
    pub wake: Option<Instant>,
    pub asked: SmallVec<[Asked; 3]>,
    pub held: Option<Box<Held>>,
    /// The flight whose CNAME this one follows, and how many came before it.
    pub chasing_for: Option<(FlightKey, u8)>,
    last_waiter: Option<WaiterKey>,
}

/// A backend that a flight has asked, and what came of it.
#[derive(Clone, Copy)]
pub(super) struct Asked {
    pub backend: BackendKey,
    pub response: Response,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Response {
    Pending(AttemptKey),
    Failed,
    Nxdomain,
    Answered,
}

/// An answer that is not good enough to send yet.
pub(super) struct Held {
    pub answer: OwnedAnswer,
    pub backend: BackendKey,
    pub why: Hold,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Hold {
    /// An NXDOMAIN that awaits a second opinion from a backend of this standing, until then.
    /// One from a doubted backend has no such time: it is not sent on its own word while there is another to ask.
    Opinion { standing: Standing, until: Option<Instant> },
    /// Better than SERVFAIL and worse than the last good answer: a partial answer, or a dubious one.
    Fallback,
    /// A CNAME chain whose target is being looked up. It too can serve as a fallback.
    Chain,
}

impl Flight {
    pub fn new(subject: Subject, started: Instant, deadline: Instant) -> Self {
        Self {
            subject,
            started,
            deadline,
            next_attempt: None,
            patience: None,
            overdue: false,
            trial: false,
            wake: None,
            asked: SmallVec::new(),
            held: None,
            chasing_for: None,
            last_waiter: None,
        }
    }

    pub fn pending(&self) -> impl Iterator<Item = AttemptKey> + Clone {
        self.asked.iter().filter_map(|asked| match asked.response {
            Response::Pending(attempt) => Some(attempt),
            _ => None,
        })
    }

    pub fn set_response(&mut self, backend: BackendKey, response: Response) {
        match self.asked.iter_mut().find(|asked| asked.backend == backend) {
            Some(asked) => asked.response = response,
            None => self.asked.push(Asked { backend, response }),
        }
    }

    pub fn has_failures(&self) -> bool {
        self.asked.iter().any(|asked| asked.response == Response::Failed)
    }

    /// Whether part of an answer has been seen, which no NXDOMAIN can overrule.
    pub fn holds_records(&self) -> bool {
        self.held.as_ref().is_some_and(|held| held.answer.view().shape.has_data())
    }

    /// The standing and the time of the [`Hold::Opinion`] in force.
    pub fn awaited_opinion(&self) -> Option<(Standing, Option<Instant>)> {
        match self.held.as_ref()?.why {
            Hold::Opinion { standing, until } => Some((standing, until)),
            _ => None,
        }
    }

    /// The next moment at which it needs attention.
    pub fn due(&self) -> Instant {
        let opinion = self.awaited_opinion().and_then(|(_, until)| until);
        [self.next_attempt, self.patience, opinion].into_iter().flatten().fold(self.deadline, Instant::min)
    }
}

pub(super) struct Waiter {
    pub client: Client,
    pub request: Request,
    /// As the client spelled it.
    pub question: QuestionBytes,
    pub arrived: Instant,
    /// It found the flight already under way.
    pub joined: bool,
}

#[derive(Default)]
pub(super) struct Flights {
    flights: SlotMap<FlightKey, Flight>,
    by_question: HashTable<(u64, FlightKey)>,
    /// Each flight's waiters form a list through this table, so joining one allocates nothing.
    waiters: SlotMap<WaiterKey, (Waiter, Option<WaiterKey>)>,
}

impl Flights {
    pub fn count(&self) -> usize {
        self.flights.len()
    }

    pub fn waiting(&self) -> usize {
        self.waiters.len()
    }

    pub fn entries(&self) -> usize {
        self.flights.len() + self.by_question.len() + self.waiters.len()
    }

    pub fn get(&self, key: FlightKey) -> Option<&Flight> {
        self.flights.get(key)
    }

    pub fn find(&self, subject: &Subject) -> Option<FlightKey> {
        let hash = subject.hash();
        let same = |&(other, key): &(u64, FlightKey)| {
            other == hash && {
                let theirs = &self.flights[key].subject;
                theirs.zone == subject.zone && theirs.question == subject.question
            }
        };
        self.by_question.find(hash, same).map(|&(_, key)| key)
    }

    /// Nothing joins a flight that chases a CNAME: with a cycle of names, two would wait for each other.
    pub fn insert(&mut self, flight: Flight) -> FlightKey {
        let (hash, joinable) = (flight.subject.hash(), flight.chasing_for.is_none());
        let key = self.flights.insert(flight);
        if joinable {
            self.by_question.insert_unique(hash, (hash, key), |&(hash, _)| hash);
        }
        key
    }

    /// Removes a flight whose waiters have all been taken.
    pub fn remove(&mut self, key: FlightKey) {
        if let Ok(entry) = self.by_question.find_entry(self.flights[key].subject.hash(), |&(_, other)| other == key) {
            entry.remove();
        }
        self.flights.remove(key);
    }

    pub fn add_waiter(&mut self, key: FlightKey, waiter: Waiter) {
        let last = &mut self.flights[key].last_waiter;
        *last = Some(self.waiters.insert((waiter, *last)));
    }

    pub fn take_waiter(&mut self, key: FlightKey) -> Option<Waiter> {
        let last = &mut self.flights[key].last_waiter;
        let (waiter, earlier) = self.waiters.remove((*last)?)?;
        *last = earlier;
        Some(waiter)
    }
}

impl Index<FlightKey> for Flights {
    type Output = Flight;

    fn index(&self, key: FlightKey) -> &Flight {
        &self.flights[key]
    }
}

impl IndexMut<FlightKey> for Flights {
    fn index_mut(&mut self, key: FlightKey) -> &mut Flight {
        &mut self.flights[key]
    }
}
