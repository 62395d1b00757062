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
pub(super) mod origin;
mod pause;
mod pool;
mod request;
mod rounds;
mod socket;

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use rand::{SeedableRng, rngs::StdRng};
use slotmap::SecondaryMap;
use tracing::debug;

pub use self::request::Culprit;
pub(super) use self::{
    attempt::{AttemptLog, UpstreamProtocol},
    exchange::Context,
    hung::HungQuestions,
    request::{Ask, Better, FlightRequest, NotSent, Responder, Sent},
};
use self::{
    attempt::{AttemptOwner, Form, Response},
    dispatch::Dispatch,
    exchange::Exchanges,
    pause::Pauses,
    pool::{Backends, Pool},
    rounds::{Rounds, Waiting},
};
use super::{
    keys::{AttemptKey, BackendKey, FlightKey, SocketKey, ZoneKey},
    outbox::{Notice, Outbox},
    outcome::Blame,
    stats::BackendStats,
    upstream::origin::Origin,
    zone::Zone,
    zone::zones::Zones,
};
use crate::{
    backend::Health,
    policy::{RoundRequest, RoundResult, Watch},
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
            pool.update((key, zone.rules()), &mut self.backends, &self.rounds);
            self.pools.insert(key, pool);
        }
        previous
            .values()
            .flat_map(Pool::members)
            .for_each(|&key| self.backends[key].retire());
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
        context: &mut Context<'_>,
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

    /// Asks for a health round of the backend. [`Upstream::round_finished`] will name the flight.
    pub fn await_round(
        &mut self,
        backend: BackendKey,
        request: &FlightRequest,
        context: &mut Context<'_>,
    ) {
        if let Some(round) = self.round_of(backend, context.zone) {
            debug!(
                "{}: waiting for a health round of {}",
                request.lookup, round.backend
            );
            let waiting = Waiting {
                flight: request.flight,
                since: context.now,
                deadline: request.deadline,
            };
            self.rounds
                .await_round((backend, round), waiting, context.outbox);
        }
    }

    /// `None` if nobody probes it any more.
    fn round_of(&self, backend: BackendKey, zone: &Zone) -> Option<RoundRequest> {
        let backend = self
            .backends
            .get(backend)
            .filter(|backend| !backend.is_retired() && !zone.is_retired())?;
        Some(RoundRequest {
            zone: zone.rules().name.clone(),
            backend: backend.address(),
            port_closed: false,
        })
    }

    /// Returns the flights that waited for this round.
    pub fn round_finished(
        &mut self,
        zone: ZoneKey,
        round: &RoundResult,
        outbox: &mut Outbox,
        now: Instant,
    ) -> Vec<FlightKey> {
        let Some(key) = self.pools[zone].find(round.backend, &self.backends) else {
            return Vec::new();
        };
        let served = self.rounds.finished(key, round.started, outbox, now);
        self.update_health(key);
        served
    }

    fn update_health(&mut self, key: BackendKey) {
        let backend = &mut self.backends[key];
        backend.set_verdict(*backend.verdict(), self.rounds.has_closed_port(key));
        self.pools[backend.zone()].health_changed(&self.backends);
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
        if let Some(backend) = self
            .exchanges
            .note_stray(socket)
            .and_then(|key| self.backends.get_mut(key))
        {
            backend.counters.rejected_replies += 1;
        }
    }

    /// Ends an attempt that got a proper answer or a denial. `log` is its flight's, if it still has one.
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
        let round_trip = (!self.was_paused(attempt.sent, now)).then(|| now - attempt.sent);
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
            log.record(
                key,
                if matches!(answer.shape.rcode, rcode::NXDOMAIN | rcode::SERVFAIL) {
                    Response::Denied
                } else {
                    Response::Answered
                },
            );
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
        context: &mut Context<'_>,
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
            (attempt.backend, backend),
            (attempt.protocol(), form),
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
        let is_backends = culprit == Culprit::Backend;
        self.backends[attempt.backend].counters.errors += u64::from(is_backends);
        if let Some(log) = log {
            log.record(
                key,
                if is_backends {
                    Response::Failed
                } else {
                    Response::NotSent
                },
            );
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
            lost.iter()
                .for_each(|&attempt| self.port_closed(attempt, zones, outbox, now));
        }
        lost
    }

    /// An attempt has met a closed port. The backend is probably restarting, and will answer from an old log before
    /// the next probe, so it is away from now until a verdict takes over.
    fn port_closed(
        &mut self,
        attempt: AttemptKey,
        zones: &Zones,
        outbox: &mut Outbox,
        now: Instant,
    ) {
        let key = self.exchanges.attempts()[attempt].backend;
        self.blame(key, Blame::Unreachable, outbox, now);
        let backend = &self.backends[key];
        if backend.verdict().health != Health::Silent
            && !backend.is_retired()
            && let Some(round) = self.round_of(key, &zones[backend.zone()])
        {
            self.rounds.report_closed_port((key, round), outbox, now);
            self.update_health(key);
        }
    }

    /// Whether its NXDOMAIN counts for anything on its own: not if it was lately caught denying a name that exists.
    pub fn is_credible(&self, backend: BackendKey, now: Instant) -> bool {
        self.backends
            .get(backend)
            .is_some_and(|backend| backend.health().is_usable() && !backend.is_doubted(now))
    }

    /// When a stale backend last heard from a leader, if that is known.
    pub fn leader_contact(&self, backend: BackendKey) -> Option<Instant> {
        self.backends.get(backend)?.verdict().leader_contact
    }

    /// Credits the backend whose answer ends a flight, and blames those that got the same question wrong. That is the
    /// only evidence against a backend, short of a closed port. An answer that is not `proven` may itself be the fault.
    pub fn settle(
        &mut self,
        request: &mut FlightRequest,
        (winner, answer): (&Responder, Answer<'_>),
        proven: bool,
        context: &mut Context<'_>,
    ) {
        if let Some(backend) = self.backends.get_mut(winner.backend) {
            backend.counters.wins += 1;
            backend.counters.recent_wins += 1;
        }
        // Just after a wake-up, the watched server may deny a name only because it has heard of the removal first.
        let woke = request.lookup.known.woke;
        let may_be_early = woke.is_some_and(|at| request.started < at + Watch::FOLLOWER_DELAY);
        while let Some((key, response)) = request.attempts.pop() {
            let Some(loser) = self.backends.get_mut(key) else {
                continue;
            };
            let is_peer = key != winner.backend && winner.origin.health <= loser.health();
            let blame = match response {
                Response::Pending(attempt) => {
                    let sent = self.exchanges.attempts()[attempt].sent;
                    let was_silent = sent < winner.origin.sent
                        && !loser.has_answered_since(sent)
                        && !self.pauses.any_since(sent);
                    let can_refute = answer.shape.rcode == rcode::NXDOMAIN
                        && loser.health() <= winner.origin.health
                        && !may_be_early;
                    let denier = can_refute.then_some(winner.backend);
                    self.exchanges
                        .detach(attempt, &request.lookup.question, denier, context.now);
                    (was_silent && proven).then_some(Blame::Silence)
                }
                Response::Failed => proven.then_some(Blame::Error),
                Response::Denied if may_be_early => None,
                Response::Denied => answer.shape.has_data().then_some(Blame::FalseNxdomain),
                Response::Answered | Response::Discarded | Response::NotSent => None,
            };
            if let Some(blame) = blame.filter(|_| is_peer) {
                debug!(
                    "{}: counted against {}: {}",
                    request.lookup,
                    loser.address(),
                    blame.reason()
                );
                context.zone.counters.nxdomain_overruled +=
                    u64::from(blame == Blame::FalseNxdomain);
                self.blame(key, blame, context.outbox, context.now);
            }
        }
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

    fn blame(&mut self, key: BackendKey, blame: Blame, outbox: &mut Outbox, now: Instant) {
        if let Some(backend) = self.backends.get_mut(key)
            && backend.fault(blame, now)
        {
            outbox.notices.push(Notice {
                backend: backend.address(),
                blame,
            });
        }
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
