//! The life of an attempt: sent, then answered, failed or given up.

use std::{
    hash::BuildHasher,
    time::{Duration, Instant},
};

use rand::RngExt;

use super::{
    Blame, Engine, Fetch, LinkKey, Notice, Upstream,
    backend::BackendKey,
    flight::{FlightKey, Response},
};
use crate::wire::{HEADER_LEN, Question, answers_question};

slotmap::new_key_type! { pub struct AttemptKey; }

/// How long an attempt that lost is still listened for, so that its backend's true latency is learned.
const LINGER: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub(super) struct Attempt {
    pub owner: Owner,
    pub backend: BackendKey,
    /// `None` over TCP.
    pub link: Option<LinkKey>,
    pub id: u16,
    pub sent: Instant,
    pub last_sent: Instant,
}

#[derive(Clone, Copy)]
pub(super) enum Owner {
    Flight(FlightKey),
    /// Its flight has ended. The hash still tells a true reply from a stray one.
    Nobody {
        question_hash: u64,
        question_len: usize,
        /// The backend whose NXDOMAIN was relayed, which records from this one would refute.
        denier: Option<BackendKey>,
    },
}

/// How an attempt travels.
#[derive(Clone, Copy)]
pub(super) enum Via {
    Udp,
    Tcp,
}

impl Engine {
    /// Whether a flight still waits for this attempt.
    pub fn is_wanted(&self, attempt: AttemptKey) -> bool {
        self.attempts.get(attempt).is_some_and(|attempt| matches!(attempt.owner, Owner::Flight(_)))
    }

    /// Sends over UDP, unless the answer is known not to fit.
    pub(super) fn ask(&mut self, key: FlightKey, backend: BackendKey, now: Instant) {
        self.send(key, backend, if self.flights[key].subject.large { Via::Tcp } else { Via::Udp }, now);
    }

    pub(super) fn send(&mut self, key: FlightKey, backend_key: BackendKey, via: Via, now: Instant) {
        let flight = &mut self.flights[key];
        let backend = &mut self.backends[backend_key];
        let zone = &mut self.zones[flight.subject.zone];
        backend.counters.attempts += 1;
        backend.counters.outstanding += 1;
        let (owner, address) = (Owner::Flight(key), backend.address);
        let attempt =
            self.attempts.insert(Attempt { owner, backend: backend_key, link: None, id: 0, sent: now, last_sent: now });
        flight.set_response(backend_key, Response::Pending(attempt));
        let (question, trail) = (&flight.subject.question, &flight.subject.trail);
        let mut delay = backend.hedge_delay();
        match via {
            Via::Udp => {
                let place = (address, self.links.place(now, &mut self.rng));
                let link = self.links.usable(place, backend_key, now, &mut self.outbox.closed);
                let id = self.links.claim(link, attempt, &mut self.rng);
                (self.attempts[attempt].link, self.attempts[attempt].id) = (Some(link), id);
                self.outbox
                    .datagrams
                    .push(Upstream { link, address }, |out| question.write(out, id, zone.udp_size(), trail));
            }
            Via::Tcp => {
                let id = self.rng.random();
                self.attempts[attempt].id = id;
                let mut query = Vec::new();
                question.write(&mut query, id, zone.udp_size(), trail);
                self.outbox.fetches.push(Fetch { attempt, address, query, deadline: flight.deadline });
                zone.counters.tcp_fetches += 1;
                // A handshake, and an answer that takes the backend longer than most.
                delay *= 4;
            }
        }
        flight.next_attempt = Some(now + delay);
    }

    /// Sends a datagram again with the same id, so that a reply to either copy counts.
    pub(super) fn resend(&mut self, key: FlightKey, attempt: AttemptKey, now: Instant) {
        let attempt = &mut self.attempts[attempt];
        let Some(link) = attempt.link else { return };
        let (subject, backend) = (&self.flights[key].subject, &mut self.backends[attempt.backend]);
        backend.counters.attempts += 1;
        attempt.last_sent = now;
        let write =
            |out: &mut _| subject.question.write(out, attempt.id, self.zones[subject.zone].udp_size(), &subject.trail);
        self.outbox.datagrams.push(Upstream { link, address: backend.address }, write);
    }

    pub(super) fn end_attempt(&mut self, key: AttemptKey) -> Option<Attempt> {
        let attempt = self.attempts.remove(key)?;
        self.backends[attempt.backend].counters.outstanding -= 1;
        if let Some(link) = attempt.link {
            self.links.release(link, attempt.id, &mut self.outbox.closed);
        }
        Some(attempt)
    }

    pub(super) fn time_out_attempt(&mut self, key: AttemptKey) {
        if let Some(attempt) = self.end_attempt(key) {
            self.backends[attempt.backend].counters.timeouts += 1;
        }
    }

    /// Detaches an attempt from a flight that another backend has won.
    pub(super) fn orphan(&mut self, key: AttemptKey, flight: FlightKey, denier: Option<BackendKey>, now: Instant) {
        let question = self.flights[flight].subject.question.bytes();
        self.attempts[key].owner = Owner::Nobody {
            question_hash: self.shared.hasher.hash_one(question),
            question_len: question.len(),
            denier,
        };
        self.timers.linger(key, now + LINGER);
    }

    /// Whether `reply` repeats the question that the attempt asked.
    pub(super) fn is_reply_to(&self, attempt: &Attempt, reply: &[u8]) -> bool {
        match attempt.owner {
            Owner::Flight(flight) => answers_question(reply, &self.flights[flight].subject.question),
            Owner::Nobody { question_hash, question_len, .. } => {
                reply.get(HEADER_LEN..HEADER_LEN + question_len).is_some_and(|theirs| {
                    let (name, qtype) = Question::split(theirs);
                    self.shared.hasher.hash_one(Question::new(name, qtype).bytes()) == question_hash
                })
            }
        }
    }

    pub(super) fn blame(&mut self, key: BackendKey, blame: Blame, now: Instant) {
        if let Some(backend) = self.backends.get_mut(key)
            && backend.fault(blame, now)
        {
            self.outbox.notices.push(Notice { backend: backend.address, blame });
        }
    }
}
