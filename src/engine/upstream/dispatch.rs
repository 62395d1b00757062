//! Whom a flight asks next, and whether the budget allows it.

use std::time::Duration;

use rand::rngs::StdRng;
use tracing::debug;

use super::{
    attempt::{Attempt, Response, UpstreamProtocol},
    backend::Rank,
    budget::Expense,
    exchange::{AttemptContext, Exchanges},
    latency::MAX_HEDGE_DELAY,
    pool::{Backends, Candidates, MAX_ATTEMPTS_PER_FLIGHT, Pool},
    request::{Ask, FlightRequest, NotSent, Sent},
};
use crate::{
    backend::Health,
    engine::{
        keys::{AttemptKey, BackendKey},
        zone::Outlook,
    },
    policy::Strategy,
};

/// How long better backends may be silent before one that is trusted less is asked.
const ASK_WORSE_AFTER: Duration = MAX_HEDGE_DELAY;
/// Above the longest hedge delay, and short enough for one resend before a last good answer is given.
const RESEND_AFTER: Duration = Duration::from_millis(300);
/// A handshake, and an answer that takes the backend longer than most: 100 SRV records took eight times as long.
const TCP_DELAY_FACTOR: u32 = 4;
/// A reply that is this late is lost. An overloaded backend's is only queued, and asking again would feed the load.
const LOST_AFTER_HEDGE_DELAYS: u32 = 4;
/// A second attempt is for the case that the first goes to a backend that has just frozen.
const MAX_SPECULATIVE_ATTEMPTS: usize = 2;
/// For a datacenter that answers nothing. Its questions would otherwise take up the connections.
const FAILING_SPECULATION_INTERVAL: Duration = Duration::from_secs(1);

/// One decision about one flight.
pub(super) struct Dispatch<'a, 'b> {
    pub request: &'a mut FlightRequest,
    pub context: &'a mut AttemptContext<'b>,
    pub pool: &'a mut Pool,
    pub backends: &'a mut Backends,
    pub exchanges: &'a mut Exchanges,
    pub rng: &'a mut StdRng,
    pub max_attempts: usize,
    pub outlook: Outlook,
}

impl Dispatch<'_, '_> {
    pub fn ask(&mut self, ask: Ask) -> Result<Sent, NotSent> {
        match ask {
            Ask::First => self.first(),
            Ask::Hedge { worst } => self.hedge(worst),
            Ask::Retry { worst } => self.retry(worst),
            Ask::SecondOpinion { worst, free } => self.second_opinion(worst, free),
            Ask::EveryOpinion { worst } => self.every_opinion(worst),
            Ask::Again(backend, protocol) => self.again(backend, protocol),
        }
    }

    fn first(&mut self) -> Result<Sent, NotSent> {
        let (now, max_attempts) = (self.context.now, self.attempts_for_group());
        self.pool
            .budgets
            .flight_started(self.request.group, self.outlook);
        let watched = self.request.lookup.known.watched_server;
        let from = Candidates {
            backends: self.backends,
            asked: &self.request.attempts,
            max_attempts,
            now,
        };
        let Some(first) = self.pool.choose_first(&from, watched, self.rng) else {
            return Err(if self.pool.has_nobody_to_ask(self.backends) {
                NotSent::EmptyZone
            } else {
                NotSent::NoBackend
            });
        };
        // Only this attempt skips UDP, since the answer may have shrunk, and TCP may be blocked.
        let protocol = if self.request.lookup.known.is_large {
            UpstreamProtocol::Tcp
        } else {
            UpstreamProtocol::Udp
        };
        let mut sent = self.send(first, protocol);
        let rules = self.context.zone.rules();
        let fanout = if rules.strategy == Strategy::Race {
            rules.fanout
        } else {
            1
        };
        for _ in 1..fanout {
            let first = Rank {
                avoided: false,
                ..self.backends[first].rank(now)
            };
            match self.choose(first.health) {
                Some((next, rank)) if rank <= first => {
                    sent = self.send(next, UpstreamProtocol::Udp)
                }
                _ => break,
            }
        }
        Ok(sent)
    }

    fn hedge(&mut self, worst: Option<Health>) -> Result<Sent, NotSent> {
        let now = self.context.now;
        let pending = self
            .request
            .attempts
            .pending()
            .map(|attempt| self.exchanges.attempts()[attempt]);
        let best_awaited = pending
            .clone()
            .map(|attempt| self.backends[attempt.backend].health())
            .min();
        let is_young = now < self.request.started + ASK_WORSE_AFTER;
        let worst = match (worst, best_awaited) {
            (Some(worst), _) => worst,
            (None, Some(best_awaited)) if is_young => best_awaited,
            _ => Health::Silent,
        };
        let leaves_suspects = pending.into_iter().all(|attempt| {
            let backend = &self.backends[attempt.backend];
            backend.is_suspect(now) && !backend.has_answered_since(attempt.sent)
        });

        let sent = if let Some((backend, _)) = self.choose(worst) {
            self.pay(Expense::Extra, leaves_suspects)?;
            self.send(backend, UpstreamProtocol::Udp)
        } else if let Some(backend) = self.skipped_udp() {
            // Free once the fetch is far too late, or a name would fail for good at a modest rate of queries.
            self.pay(Expense::Extra, !is_young)?;
            self.send(backend, UpstreamProtocol::Udp)
        } else if !is_young && let Some(backend) = self.may_have_lost_fragments() {
            self.pay(Expense::Extra, false)?;
            self.speculate(backend)
        } else {
            let attempt = self.due_for_resend().ok_or(NotSent::NoBackend)?;
            self.pay(Expense::Extra, false)?;
            self.resend(attempt)
        };
        self.context.zone.counters.hedges += 1;
        Ok(sent)
    }

    fn skipped_udp(&self) -> Option<BackendKey> {
        self.request
            .attempts
            .skipped_udp()
            .filter(|&backend| self.may_ask_again(backend))
    }

    /// A backend that passes its probes, yet is silent on this question over UDP. Consul is offered room for any answer,
    /// so its reply may have come in fragments that something on the way has dropped.
    fn may_have_lost_fragments(&mut self) -> Option<BackendKey> {
        let now = self.context.now;
        if !self.context.zone.rules().is_consul()
            || self.request.attempts.count_speculative() >= MAX_SPECULATIVE_ATTEMPTS
        {
            return None;
        }
        if self.outlook >= Outlook::Failing
            && let Some(group) = self.request.remote_group(self.context.zone)
            && let Some(last) = self.pool.distances.get(group).last_speculation
            && now < last + FAILING_SPECULATION_INTERVAL
        {
            return None;
        }
        let (far_delay, log) = (self.far_hedge_delay(), &self.request.attempts);
        let is_worth_asking = |attempt: &Attempt| {
            let backend = &self.backends[attempt.backend];
            let delay = far_delay.unwrap_or(backend.hedge_delay());
            backend.health().is_usable()
                && now >= attempt.sent + delay * LOST_AFTER_HEDGE_DELAYS
                && log.over_tcp(attempt.backend).is_none()
                && backend.is_below(self.max_attempts)
        };
        log.pending()
            .map(|attempt| self.exchanges.attempts()[attempt])
            .filter(is_worth_asking)
            .map(|attempt| attempt.backend)
            .min_by_key(|&backend| self.backends[backend].rank(now))
    }

    fn speculate(&mut self, backend: BackendKey) -> Sent {
        if let Some(group) = self.request.remote_group(self.context.zone) {
            self.pool.distances.get(group).last_speculation = Some(self.context.now);
        }
        let sent = self.send(backend, UpstreamProtocol::Tcp);
        self.request.attempts.mark_last_speculative();
        sent
    }

    fn may_ask_again(&self, backend: BackendKey) -> bool {
        self.backends
            .get(backend)
            .is_some_and(|backend| backend.is_below(self.max_attempts))
    }

    fn again(&mut self, backend: BackendKey, protocol: UpstreamProtocol) -> Result<Sent, NotSent> {
        let earlier = match protocol {
            UpstreamProtocol::Tcp => self.request.attempts.over_tcp(backend),
            UpstreamProtocol::Udp => None,
        };
        match earlier {
            Some(Response::Pending(_)) => Ok(self.expectation(backend, protocol)),
            None | Some(Response::Denied) if self.may_ask_again(backend) => {
                Ok(self.send(backend, protocol))
            }
            _ => Err(NotSent::NoBackend),
        }
    }

    /// The best backend's attempt, if the flight has sent no datagram for a while: a datagram may simply be lost.
    fn due_for_resend(&self) -> Option<AttemptKey> {
        let (attempts, now) = (self.exchanges.attempts(), self.context.now);
        let pending = self.request.attempts.pending();
        let over_udp = pending.filter(|&key| attempts[key].socket.is_some());
        let best = over_udp.clone().min_by_key(|&key| {
            (
                self.backends[attempts[key].backend].rank(now),
                attempts[key].last_sent,
            )
        })?;
        let last_sent = over_udp.map(|key| attempts[key].last_sent).max()?;
        let flight_is_quiet = now >= last_sent + RESEND_AFTER;
        let best_is_overdue = now >= attempts[best].last_sent + RESEND_AFTER * 3 / 2;
        if flight_is_quiet || best_is_overdue {
            Some(best)
        } else {
            None
        }
    }

    fn retry(&mut self, worst: Option<Health>) -> Result<Sent, NotSent> {
        let (best, now) = (self.pool.best(), self.context.now);
        if let Some(backend) = self.skipped_udp()
            && !self.backends[backend].is_suspect(now)
        {
            return Ok(self.send(backend, UpstreamProtocol::Udp));
        }
        // Waiting for a backend that is known to be silent would turn every quick error into a slow one.
        let worst = worst.unwrap_or(best.max(Health::Behind));
        let last_failed = self
            .request
            .attempts
            .last_failed()
            .and_then(|backend| self.backends.get(backend));
        // When every backend is down, leaving one for another is no escape from blame.
        let leaves_suspect =
            last_failed.is_none_or(|backend| backend.is_suspect(now) && best.is_usable());

        let backend = match self.choose(worst) {
            Some((backend, _)) => backend,
            None => self.skipped_udp().ok_or(NotSent::NoBackend)?,
        };
        self.pay(
            Expense::Extra,
            leaves_suspect || self.request.attempts.last_was_not_sent(),
        )?;
        self.context.zone.counters.retries += 1;
        Ok(self.send(backend, UpstreamProtocol::Udp))
    }

    fn second_opinion(&mut self, worst: Health, free: bool) -> Result<Sent, NotSent> {
        let pending = self
            .request
            .attempts
            .pending()
            .map(|attempt| self.exchanges.attempts()[attempt].backend);
        let awaited = pending
            .filter(|&backend| self.backends[backend].health() <= worst)
            .last();
        // A backend that is already late is unlikely to give its opinion soon, so one not yet asked is preferred.
        let why_not = match self.choose(worst) {
            Some((backend, rank)) if awaited.is_none() || !rank.avoided => {
                match self.pay(Expense::SecondOpinion, free) {
                    Ok(()) => {
                        self.context.zone.counters.second_opinions += 1;
                        return Ok(self.send(backend, UpstreamProtocol::Udp));
                    }
                    Err(why) => why,
                }
            }
            _ => NotSent::NoBackend,
        };
        match awaited {
            Some(backend) => Ok(self.expectation(backend, UpstreamProtocol::Udp)),
            None => Err(why_not),
        }
    }

    /// The result tells of the slowest of the backends that are then awaited.
    fn every_opinion(&mut self, worst: Health) -> Result<Sent, NotSent> {
        while let Some((backend, _)) = self.choose(worst) {
            self.context.zone.counters.second_opinions += 1;
            self.send(backend, UpstreamProtocol::Udp);
        }
        let mut all: Option<Sent> = None;
        for index in 0..self.pool.members().len() {
            let key = self.pool.members()[index];
            let (backend, log) = (&self.backends[key], &self.request.attempts);
            if backend.health() > worst || !self.pool.may_use(backend) {
                continue;
            }
            if log.count_to(key) == 0 && log.count() < MAX_ATTEMPTS_PER_FLIGHT {
                return Err(NotSent::NoRoom);
            }
            if log
                .pending()
                .any(|attempt| self.exchanges.attempts()[attempt].backend == key)
            {
                let sent = self.expectation(key, UpstreamProtocol::Udp);
                let all = all.get_or_insert(sent);
                all.late_after = all.late_after.max(sent.late_after);
                all.to_avoided &= sent.to_avoided;
            }
        }
        all.ok_or(NotSent::NoBackend)
    }

    /// Names that fail leave half of each backend's attempts to those that do not.
    fn attempts_for_group(&self) -> usize {
        if self.outlook >= Outlook::Failing {
            self.max_attempts.div_ceil(2)
        } else {
            self.max_attempts
        }
    }

    fn choose(&mut self, worst: Health) -> Option<(BackendKey, Rank)> {
        let (asked, now) = (&self.request.attempts, self.context.now);
        let from = Candidates {
            backends: self.backends,
            asked,
            max_attempts: self.attempts_for_group(),
            now,
        };
        self.pool.choose(&from, worst, self.rng)
    }

    fn pay(&mut self, expense: Expense, free: bool) -> Result<(), NotSent> {
        if free
            || self.pool.budgets.try_spend(
                self.request.group,
                self.outlook,
                expense,
                self.context.now,
            )
        {
            return Ok(());
        }
        self.context.zone.counters.budget_exhausted += 1;
        Err(NotSent::NoBudget)
    }

    fn send(&mut self, key: BackendKey, protocol: UpstreamProtocol) -> Sent {
        let backend = &mut self.backends[key];
        debug!(
            "{}: asking {} over {protocol:?}",
            self.request.lookup,
            backend.address()
        );
        let form = backend.form(self.context.now);
        self.exchanges
            .send(self.request, key, backend, protocol, form, self.context);
        self.expectation(key, protocol)
    }

    fn resend(&mut self, attempt: AttemptKey) -> Sent {
        let key = self.exchanges.attempts()[attempt].backend;
        let log = &self.request.attempts;
        let may_add = log.count_to(key) == 1
            && log.count() < MAX_ATTEMPTS_PER_FLIGHT
            && self.may_ask_again(key);
        if may_add && self.exchanges.retire_if_silent(attempt, self.context) {
            return self.send(key, UpstreamProtocol::Udp);
        }
        debug!(
            "{}: asking {} again",
            self.request.lookup,
            self.backends[key].address()
        );
        self.exchanges
            .resend(self.request, attempt, &mut self.backends[key], self.context);
        self.expectation(key, UpstreamProtocol::Udp)
    }

    /// The hedge delay of the name's datacenter, if that is so far away that the backend's own delay does not apply.
    fn far_hedge_delay(&mut self) -> Option<Duration> {
        let group = self.request.remote_group(self.context.zone)?;
        let distance = self.pool.distances.get(group);
        if distance.is_far() {
            Some(distance.hedge_delay())
        } else {
            None
        }
    }

    fn expectation(&mut self, backend: BackendKey, protocol: UpstreamProtocol) -> Sent {
        let far_delay = self.far_hedge_delay();
        let backend = &self.backends[backend];
        let factor = if protocol == UpstreamProtocol::Tcp {
            TCP_DELAY_FACTOR
        } else {
            1
        };
        // Another backend must have time to answer before a last good answer is given, or the deadline comes.
        let longest = MAX_HEDGE_DELAY.min((self.request.wanted_by - self.request.started) / 3);
        let delay = far_delay.unwrap_or(backend.hedge_delay());
        Sent {
            late_after: longest.min(delay * factor),
            to_avoided: backend.rank(self.context.now).avoided,
        }
    }
}
