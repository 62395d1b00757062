//! Everything about backends: choosing one, its latency and blame, budgets, sockets and attempts.

mod attempt;
mod backend;
mod blame;
mod budget;
mod dispatch;
mod exchange;
mod hung;
mod latency;
mod limit;
mod pause;
mod pool;
mod request;
mod rounds;
mod socket;
pub(super) mod trimming;

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use rand::{SeedableRng, rngs::StdRng};
use slotmap::SecondaryMap;
use tracing::debug;

pub(super) use self::{
    attempt::{AttemptLog, UpstreamProtocol},
    exchange::AttemptContext,
    hung::HungQuestions,
    request::{Ask, Better, FlightRequest, NotSent, Origin, Responder, Sent},
};
use self::{
    attempt::{AttemptOwner, Form, Response},
    dispatch::Dispatch,
    exchange::Exchanges,
    pause::Pauses,
    pool::{Backends, Pool},
    rounds::Rounds,
};
pub use self::{blame::Blame, request::Culprit};
use super::{
    keys::{AttemptKey, BackendKey, FlightKey, SocketKey, ZoneKey},
    outbox::Outbox,
    stats::BackendStats,
    zone::Zones,
};
use crate::{
    backend::Health,
    wire::{Answer, Question, rcode},
};

pub(super) struct Upstream {
    backends: Backends,
    pools: SecondaryMap<ZoneKey, Pool>,
    exchanges: Exchanges,
    rounds: Rounds,
    pauses: Pauses,
    hung: Arc<HungQuestions>,
    rng: StdRng,
    max_attempts: usize,
}

impl Upstream {
    pub fn new(hung: Arc<HungQuestions>, rng: &mut StdRng) -> Self {
        let (backends, pools, rounds, pauses) = Default::default();
        let exchanges = Exchanges::new(StdRng::from_rng(rng));
        Self {
            backends,
            pools,
            exchanges,
            rounds,
            pauses,
            hung,
            rng: StdRng::from_rng(rng),
            max_attempts: 0,
        }
    }

    /// A removed zone's flights go on with the backends that they had.
    pub fn update(&mut self, zones: &Zones, max_attempts: usize) {
        let mut previous = std::mem::take(&mut self.pools);
        for (key, zone) in zones.iter() {
            let mut pool = previous.remove(key).unwrap_or_default();
            pool.update(key, zone.rules(), &mut self.backends, &self.rounds);
            self.pools.insert(key, pool);
        }
        for &key in previous.values().flat_map(Pool::members) {
            self.backends[key].retire();
        }
        self.backends
            .retain(|_, backend| !backend.is_retired() || backend.counters.outstanding > 0);
        // Nobody probes what has left the policy.
        let is_probed = |key| {
            self.backends
                .get(key)
                .is_some_and(|it| !it.is_retired() && !zones[it.zone()].is_retired())
        };
        self.rounds.retain_backends(is_probed);
        self.max_attempts = max_attempts;
    }

    pub fn ask(
        &mut self,
        ask: Ask,
        request: &mut FlightRequest,
        context: &mut AttemptContext<'_>,
    ) -> Result<Sent, NotSent> {
        let is_extra = matches!(ask, Ask::Hedge { .. } | Ask::Retry { .. });
        if is_extra && !self.hung.allows_extra_attempt(request, context.now) {
            return Err(NotSent::Hung);
        }
        let Self {
            backends,
            pools,
            exchanges,
            rng,
            max_attempts,
            ..
        } = self;
        let pool = &mut pools[request.lookup.zone];
        let outlook = context
            .zone
            .responsiveness
            .outlook(request.group, context.now);
        Dispatch {
            request,
            context,
            pool,
            backends,
            exchanges,
            rng,
            max_attempts: *max_attempts,
            outlook,
        }
        .ask(ask)
    }

    /// Whether the flight could do better than an answer that is trusted so far.
    pub fn better_than(&self, health: Health, request: &FlightRequest) -> Better {
        if health == Health::Good {
            return Better::None;
        }
        let (pool, log) = (&self.pools[request.lookup.zone], &request.attempts);
        let is_better = |key: BackendKey| {
            let backend = &self.backends[key];
            backend.health() < health && backend.health().is_usable() && pool.may_use(backend)
        };
        if log
            .pending()
            .any(|attempt| is_better(self.exchanges.attempts()[attempt].backend))
        {
            return Better::Awaited;
        }
        let has_unasked = pool
            .members()
            .iter()
            .any(|&key| is_better(key) && log.count_to(key) == 0);
        if has_unasked {
            Better::Unasked
        } else {
            Better::None
        }
    }

    /// Whether this worker has been paused since `then`.
    pub fn was_paused(&mut self, then: Instant, now: Instant) -> bool {
        self.pauses.check(now);
        self.pauses.any_since(then)
    }

    /// Takes the time by which the worker has promised to run its timers.
    pub fn expect_timer(&mut self, due: Option<Instant>) {
        self.pauses.expect_timer(due);
    }

    /// Notes that the host has dropped queries, so that no backend is blamed for its silence.
    pub fn note_lost_sends(&mut self, now: Instant) {
        self.pauses.note(now + Duration::from_nanos(1));
    }

    /// The attempt that a datagram claims to answer.
    pub fn attempt_for(&self, socket: SocketKey, reply: &[u8]) -> Option<AttemptKey> {
        self.exchanges.find(socket, reply)
    }

    /// The flight that still waits for this attempt.
    pub fn flight_of(&self, attempt: AttemptKey) -> Option<FlightKey> {
        match self.exchanges.attempts().get(attempt)?.owner {
            AttemptOwner::Flight(flight) => Some(flight),
            AttemptOwner::Nobody { .. } => None,
        }
    }

    pub fn is_reply_to(
        &self,
        attempt: AttemptKey,
        question: Option<&Question>,
        reply: &[u8],
    ) -> bool {
        let attempt = self.exchanges.attempts().get(attempt);
        attempt.is_some_and(|attempt| self.exchanges.is_reply_to(attempt, question, reply))
    }

    pub fn note_stray(&mut self, socket: SocketKey) {
        if let Some(key) = self.exchanges.note_stray(socket)
            && let Some(backend) = self.backends.get_mut(key)
        {
            backend.counters.rejected_replies += 1;
        }
    }

    /// Ends an attempt that got a proper answer or a denial. `log` is that of the attempt's flight, unless the
    /// flight has ended.
    pub fn answered(
        &mut self,
        key: AttemptKey,
        answer: Answer<'_>,
        log: Option<&mut AttemptLog>,
        outbox: &mut Outbox,
        now: Instant,
    ) -> Option<Responder> {
        self.exchanges.note_reply(key, now);
        let attempt = self.exchanges.end(key, &mut self.backends, outbox)?;
        let round_trip = if self.was_paused(attempt.sent, now) {
            None
        } else {
            Some(now - attempt.sent)
        };
        let backend = &mut self.backends[attempt.backend];
        backend.answered(round_trip, answer.shape.answer_count() > 0, now);
        if let Some(round_trip) = round_trip {
            let mut is_own = true;
            if let Some(group) = attempt.remote
                && let Some(pool) = self.pools.get_mut(backend.zone())
            {
                let distance = pool.distances.get(group);
                distance.record(round_trip, now);
                is_own = !distance.is_far();
            }
            if is_own {
                backend.note_latency(round_trip, now);
            }
        }
        if attempt.form == Form::Fallback {
            backend.note_rejected_edns(now);
        }
        let health = attempt.health.and(backend.health());
        let source = Responder {
            backend: attempt.backend,
            origin: Origin {
                backend: backend.address(),
                sent: attempt.sent,
                health,
            },
            protocol: attempt.protocol(),
        };
        if let Some(log) = log {
            let response = match answer.shape.rcode {
                rcode::NXDOMAIN | rcode::SERVFAIL => Response::Denied,
                _ => Response::Answered,
            };
            log.record(key, response);
            self.end_speculation(attempt.backend, log, outbox);
        }
        if let AttemptOwner::Nobody {
            denier: Some(denier),
            ..
        } = attempt.owner
            && answer.shape.has_data()
            && health.is_usable()
        {
            self.blame(denier, Blame::FalseNxdomain, outbox, now);
        }
        Some(source)
    }

    /// Notes that an attempt's socket works, although its reply is an error.
    pub fn note_reply(&mut self, key: AttemptKey, now: Instant) {
        self.exchanges.note_reply(key, now);
    }

    /// Replaces an attempt whose EDNS was rejected (RFC 6891 section 7). False if that cannot help, as with Consul,
    /// which knows EDNS and would give three records at most without it.
    pub fn ask_without_edns(
        &mut self,
        key: AttemptKey,
        request: &mut FlightRequest,
        context: &mut AttemptContext<'_>,
    ) -> bool {
        let attempt = self.exchanges.attempts()[key];
        if attempt.form != Form::Edns || context.zone.rules().is_consul() {
            return false;
        }
        self.exchanges.end(key, &mut self.backends, context.outbox);
        request.attempts.forget(key);
        let backend = &mut self.backends[attempt.backend];
        debug!(
            "{}: asking {} again without EDNS",
            request.lookup,
            backend.address()
        );
        // One client's subnet must not cost all the others their EDNS.
        let form = if request.lookup.question.subnet.is_some() {
            Form::WithoutEdns
        } else {
            Form::Fallback
        };
        self.exchanges.send(
            request,
            attempt.backend,
            backend,
            attempt.protocol(),
            form,
            context,
        );
        true
    }

    /// Ends an attempt that got an error, or could not be made.
    pub fn failed(
        &mut self,
        key: AttemptKey,
        culprit: Culprit,
        log: Option<&mut AttemptLog>,
        outbox: &mut Outbox,
    ) {
        let Some(attempt) = self.exchanges.end(key, &mut self.backends, outbox) else {
            return;
        };
        let response = match culprit {
            Culprit::Backend => {
                self.backends[attempt.backend].counters.errors += 1;
                Response::Failed
            }
            Culprit::Host => Response::NotSent,
        };
        if let Some(log) = log {
            log.record(key, response);
            self.end_speculation(attempt.backend, log, outbox);
        }
    }

    /// The backend's reply has come after all. Where TCP is dropped, waiting for that too would last to the deadline.
    fn end_speculation(&mut self, backend: BackendKey, log: &mut AttemptLog, outbox: &mut Outbox) {
        if let Some(attempt) = log.speculation_at(backend) {
            self.exchanges.end(attempt, &mut self.backends, outbox);
            log.forget(attempt);
        }
    }

    /// Returns the attempts that are lost with the socket.
    pub fn socket_failed(
        &mut self,
        socket: SocketKey,
        culprit: Culprit,
        zones: &Zones,
        outbox: &mut Outbox,
        now: Instant,
    ) -> Vec<AttemptKey> {
        let lost = self.exchanges.attempts().on_socket(socket);
        if culprit == Culprit::Backend {
            for &attempt in &lost {
                self.port_closed(attempt, zones, outbox, now);
            }
        }
        lost
    }

    /// When a stale backend last heard from a leader, if that is known.
    pub fn leader_contact(&self, backend: BackendKey) -> Option<Instant> {
        self.backends.get(backend)?.verdict().leader_contact
    }

    /// Gives up whatever attempts a flight still has.
    pub fn flight_ended(
        &mut self,
        request: &mut FlightRequest,
        answered: bool,
        outbox: &mut Outbox,
        now: Instant,
    ) {
        while let Some((_, response)) = request.attempts.pop() {
            if let Response::Pending(attempt) = response {
                self.exchanges.time_out(attempt, &mut self.backends, outbox);
            }
        }
        self.hung.flight_ended(request, answered, now);
    }

    pub fn is_awaiting(&self, socket: SocketKey) -> bool {
        self.exchanges.is_awaiting(socket)
    }

    pub fn next_timeout(&mut self) -> Option<Instant> {
        self.exchanges
            .next_timeout()
            .into_iter()
            .chain(self.rounds.next_timeout())
            .min()
    }

    pub fn handle_timeout(&mut self, outbox: &mut Outbox, now: Instant) {
        self.pauses.check(now);
        self.exchanges
            .handle_timeout(&mut self.backends, outbox, now);
        self.rounds.handle_timeout(outbox, now);
    }

    pub fn entries(&self) -> usize {
        self.exchanges.entries() + self.rounds.entries()
    }

    pub fn stats(&self, zone: ZoneKey, now: Instant) -> BTreeMap<SocketAddr, BackendStats> {
        let backends = self.pools[zone]
            .members()
            .iter()
            .map(|&key| &self.backends[key]);
        backends
            .map(|backend| (backend.address(), backend.stats(now)))
            .collect()
    }
}
