//! Queries on their way to backends, and the replies that come back: sockets, ids and attempts.

use std::{
    hash::BuildHasher,
    time::{Duration, Instant},
};

use foldhash::quality::FixedState;
use rand::{RngExt, rngs::StdRng};

use super::{
    attempt::{Attempt, AttemptOwner, Attempts, Form, UpstreamProtocol},
    backend::Backend,
    pool::Backends,
    request::FlightRequest,
    socket::Sockets,
};
use crate::{
    engine::{
        keys::{AttemptKey, BackendKey, SocketKey},
        outbox::{Destination, Fetch, Outbox},
        zone::WorkerZone,
    },
    wire::{self, HEADER_LEN, Question},
};

/// How often sockets that no traffic replaces are looked at, and the backends' recent wins are halved.
const CLEANUP_INTERVAL: Duration = Duration::from_secs(5);

/// Where an attempt's effects go.
pub(in crate::engine) struct AttemptContext<'a> {
    pub zone: &'a mut WorkerZone,
    pub outbox: &'a mut Outbox,
    pub now: Instant,
}

pub(super) struct Exchanges {
    attempts: Attempts,
    sockets: Sockets,
    /// A CSPRNG, because upstream ids must not be guessable.
    rng: StdRng,
    hasher: FixedState,
    cleanup_at: Option<Instant>,
}

impl Exchanges {
    pub fn new(mut rng: StdRng) -> Self {
        let hasher = FixedState::with_seed(rng.random());
        Self {
            attempts: Attempts::default(),
            sockets: Sockets::default(),
            rng,
            hasher,
            cleanup_at: None,
        }
    }

    pub fn attempts(&self) -> &Attempts {
        &self.attempts
    }

    pub fn entries(&self) -> usize {
        self.attempts.count() + self.sockets.entries()
    }

    pub fn is_awaiting(&self, socket: SocketKey) -> bool {
        self.sockets.is_awaiting(socket)
    }

    pub fn send(
        &mut self,
        request: &mut FlightRequest,
        key: BackendKey,
        backend: &mut Backend,
        protocol: UpstreamProtocol,
        form: Form,
        context: &mut AttemptContext<'_>,
    ) {
        let AttemptContext { zone, outbox, now } = context;
        let (now, address) = (*now, backend.address());
        backend.counters.attempts += 1;
        backend.counters.outstanding += 1;
        self.cleanup_at
            .get_or_insert_with(|| now + CLEANUP_INTERVAL);

        let socket = match protocol {
            UpstreamProtocol::Udp => {
                let slot = self.sockets.slot(address, now, &mut self.rng);
                Some(self.sockets.usable(slot, key, now, &mut outbox.closed))
            }
            UpstreamProtocol::Tcp => None,
        };
        let attempt = self.attempts.insert_with(|attempt| {
            let id = match socket {
                Some(socket) => self.sockets.claim(socket, attempt, &mut self.rng, now),
                None => self.rng.random(),
            };
            let (owner, health) = (AttemptOwner::Flight(request.flight), backend.health());
            Attempt {
                owner,
                backend: key,
                health,
                socket,
                form,
                remote: request.remote_group(zone),
                id,
                sent: now,
                last_sent: now,
            }
        });
        request.attempts.push(key, protocol, attempt);

        let id = self.attempts[attempt].id;
        if let Some(socket) = socket {
            outbox
                .datagrams
                .push(Destination { socket, address }, |out| {
                    write_query(out, id, form, request, zone)
                });
        } else {
            let mut query = Vec::new();
            write_query(&mut query, id, form, request, zone);
            outbox.fetches.push(Fetch {
                attempt,
                address,
                query,
                deadline: request.deadline,
            });
            zone.counters.tcp_fetches += 1;
        }
    }

    /// Sends a datagram again with the same id, so that a reply to either copy counts.
    pub fn resend(
        &mut self,
        request: &FlightRequest,
        key: AttemptKey,
        backend: &mut Backend,
        context: &mut AttemptContext<'_>,
    ) {
        let attempt = &mut self.attempts[key];
        let Some(socket) = attempt.socket else { return };
        backend.counters.attempts += 1;
        attempt.last_sent = context.now;
        let destination = Destination {
            socket,
            address: backend.address(),
        };
        context.outbox.datagrams.push(destination, |out| {
            write_query(out, attempt.id, attempt.form, request, context.zone)
        });
    }

    /// Replaces the sockets to an unanswered attempt's backend that have heard nothing since the send. True if the
    /// attempt's own socket is no longer in use.
    pub fn retire_if_silent(&mut self, key: AttemptKey, context: &mut AttemptContext<'_>) -> bool {
        let Attempt { socket, sent, .. } = self.attempts[key];
        let Some(socket) = socket else { return false };
        self.sockets
            .retire_if_silent(socket, sent, &mut context.outbox.closed)
    }

    /// Notes that a reply has come on the attempt's socket.
    pub fn note_reply(&mut self, key: AttemptKey, now: Instant) {
        if let Some(socket) = self.attempts.get(key).and_then(|attempt| attempt.socket) {
            self.sockets.note_reply(socket, now);
        }
    }

    /// The attempt that a datagram claims to answer.
    pub fn find(&self, socket: SocketKey, reply: &[u8]) -> Option<AttemptKey> {
        self.sockets.find(socket, wire::message_id(reply)?)
    }

    /// Whether `reply` has the attempt's id and repeats its question, which is `question` while it has a flight. An
    /// error need not repeat it, since some servers send one without reading that far.
    pub fn is_reply_to(
        &self,
        attempt: &Attempt,
        question: Option<&Question>,
        reply: &[u8],
    ) -> bool {
        let repeats_question = match attempt.owner {
            AttemptOwner::Flight(_) => {
                question.is_some_and(|question| wire::answers_question(reply, question))
            }
            AttemptOwner::Nobody {
                question_hash,
                question_len,
                ..
            } => reply
                .get(HEADER_LEN..HEADER_LEN + question_len)
                .is_some_and(|theirs| {
                    let (name, qtype) = Question::split(theirs);
                    self.hasher.hash_one(Question::new(name, qtype).bytes()) == question_hash
                }),
        };
        (repeats_question || wire::is_bare_error(reply))
            && wire::message_id(reply) == Some(attempt.id)
    }

    /// Notes a datagram that matched nothing, and returns the backend that the socket leads to.
    pub fn note_stray(&mut self, socket: SocketKey) -> Option<BackendKey> {
        self.sockets.note_stray(socket);
        self.sockets.backend(socket)
    }

    pub fn end(
        &mut self,
        key: AttemptKey,
        backends: &mut Backends,
        outbox: &mut Outbox,
    ) -> Option<Attempt> {
        let attempt = self.attempts.remove(key)?;
        backends[attempt.backend].counters.outstanding -= 1;
        if let Some(socket) = attempt.socket {
            self.sockets.release(socket, attempt.id, &mut outbox.closed);
        }
        Some(attempt)
    }

    pub fn time_out(&mut self, key: AttemptKey, backends: &mut Backends, outbox: &mut Outbox) {
        if let Some(attempt) = self.end(key, backends, outbox) {
            backends[attempt.backend].counters.timeouts += 1;
        }
    }

    /// Goes on listening for an attempt whose flight another has won.
    pub fn detach(
        &mut self,
        key: AttemptKey,
        question: &Question,
        denier: Option<BackendKey>,
        now: Instant,
    ) {
        let question = question.bytes();
        let owner = AttemptOwner::Nobody {
            question_hash: self.hasher.hash_one(question),
            question_len: question.len(),
            denier,
        };
        self.attempts.keep_listening(key, owner, now);
    }

    pub fn next_timeout(&mut self) -> Option<Instant> {
        self.attempts
            .next_timeout()
            .into_iter()
            .chain(self.cleanup_at)
            .min()
    }

    pub fn handle_timeout(&mut self, backends: &mut Backends, outbox: &mut Outbox, now: Instant) {
        while let Some(attempt) = self.attempts.take_timed_out(now) {
            self.time_out(attempt, backends, outbox);
        }
        if self.cleanup_at.is_some_and(|at| at <= now) {
            for backend in backends.values_mut() {
                backend.counters.recent_wins /= 2;
            }
            self.sockets.close_unused(now, &mut outbox.closed);
            self.cleanup_at = if self.sockets.is_empty() {
                None
            } else {
                Some(now + CLEANUP_INTERVAL)
            };
        }
    }
}

fn write_query(out: &mut Vec<u8>, id: u16, form: Form, request: &FlightRequest, zone: &WorkerZone) {
    let lookup = &request.lookup;
    match form {
        Form::Edns => lookup
            .question
            .write(out, id, zone.rules().kind.udp_size(), &lookup.trail),
        Form::WithoutEdns | Form::Fallback => lookup.question.write_without_edns(out, id),
    }
}
