//! Whom to ask, and when to ask another.

use std::time::{Duration, Instant};

use rand::RngExt;

use super::{
    AttemptKey, Engine, Outcome,
    backend::{BackendKey, Rank},
    budget::Spend,
    flight::{FlightKey, Response},
    zone::Streak,
};
use crate::policy::{Standing, Strategy};

/// Flights of one batch that go to the same backend before the choice is made again.
const STREAK: u8 = 64;
const MAX_BACKENDS_ASKED: usize = 8;
/// How long better backends may be silent before one of worse standing is asked.
const DESCEND_AFTER: Duration = Duration::from_millis(200);
const RESEND_AFTER: Duration = Duration::from_millis(300);
/// With no budget for a retry, how long to wait for a token, or for the blame that makes it free.
const RETRY_GRACE: Duration = Duration::from_millis(50);
const MIN_RECHECK: Duration = Duration::from_millis(5);

impl Engine {
    /// Makes a new flight's first attempts.
    pub(super) fn launch(&mut self, key: FlightKey, now: Instant) {
        let Some(first) = self.first_choice(key, now) else {
            let no_backends = self.zones[self.flights[key].subject.zone].members.is_empty();
            return self.fail(key, if no_backends { Outcome::Outage } else { Outcome::Shed }, now);
        };
        self.ask(key, first, now);
        let rules = &self.zones[self.flights[key].subject.zone].rules;
        if rules.strategy == Strategy::Race {
            for _ in 1..rules.fanout {
                let Some((next, Rank { avoided: false, .. })) = self.choose(key, self.backends[first].standing, now)
                else {
                    break;
                };
                self.ask(key, next, now);
            }
        }
        self.arm(key, now);
    }

    fn first_choice(&mut self, key: FlightKey, now: Instant) -> Option<BackendKey> {
        let zone = self.flights[key].subject.zone;
        if let Some(streak) = &mut self.zones[zone].streak
            && streak.batch == now
            && streak.left > 0
            && let backend = &self.backends[streak.backend]
            && !backend.is_suspect(now)
            && (backend.counters.outstanding as usize) < self.policy.limits.backend_attempts
        {
            streak.left -= 1;
            return Some(streak.backend);
        }
        let (backend, _) = self.choose(key, Standing::Silent, now)?;
        self.zones[zone].streak = Some(Streak { batch: now, backend, left: STREAK - 1 });
        Some(backend)
    }

    /// Among the best-ranked backends that the flight has not asked, of standing `worst` or better: the first
    /// listed, or a random one weighted towards the fast and the idle.
    pub(super) fn choose(&mut self, key: FlightKey, worst: Standing, now: Instant) -> Option<(BackendKey, Rank)> {
        let flight = &self.flights[key];
        let zone = &self.zones[flight.subject.zone];
        if flight.asked.len() >= MAX_BACKENDS_ASKED {
            return None;
        }
        let mut best: Option<(BackendKey, Rank)> = None;
        let mut total_weight = 0.0;
        for &member in &zone.members {
            let backend = &self.backends[member];
            // One that replies wrongly may serve another datacenter's addresses, so anything else comes first.
            if backend.standing > worst
                || backend.standing == Standing::Wrong && !zone.best.is_down()
                || backend.counters.outstanding as usize >= self.policy.limits.backend_attempts
                || flight.asked.iter().any(|asked| asked.backend == member)
            {
                continue;
            }
            let (rank, weight) = (backend.rank(now), backend.weight(now));
            match best {
                Some((_, leading)) if rank > leading => {}
                Some((_, leading)) if rank == leading => {
                    total_weight += weight;
                    if zone.rules.strategy != Strategy::Ordered && self.rng.random::<f32>() * total_weight < weight {
                        best = Some((member, rank));
                    }
                }
                _ => (best, total_weight) = (Some((member, rank)), weight),
            }
        }
        best
    }

    pub(super) fn try_spend(&mut self, key: FlightKey, spend: Spend, now: Instant) -> bool {
        let subject = &self.flights[key].subject;
        self.zones[subject.zone].try_spend(subject.lane, spend, now)
    }

    /// Decides what a flight does next, now that its attempts are late or have failed.
    pub(super) fn press(&mut self, key: FlightKey, now: Instant) {
        let flight = &self.flights[key];
        let awaited = flight.pending().map(|attempt| self.backends[self.attempts[attempt].backend].standing).min();
        match (awaited, self.shared.stalls.allows_extra_attempt(flight, now)) {
            (Some(standing), true) => self.hedge(key, standing, now),
            (None, true) => self.retry(key, now),
            (Some(_), false) => {}
            (None, false) => self.give_up(key, Outcome::BackendError, now),
        }
    }

    fn hedge(&mut self, key: FlightKey, awaited: Standing, now: Instant) {
        let flight = &self.flights[key];
        let age = now - flight.started;
        let worst = match flight.awaited_opinion() {
            Some((standing, _)) => standing,
            None if age >= DESCEND_AFTER => Standing::Silent,
            None => awaited,
        };
        let free = flight.pending().all(|attempt| {
            let attempt = &self.attempts[attempt];
            let backend = &self.backends[attempt.backend];
            backend.is_suspect(now) && !backend.has_answered_since(attempt.sent)
        });
        let zone = flight.subject.zone;
        if let Some((backend, _)) = self.choose(key, worst, now) {
            if free || self.try_spend(key, Spend::Extra, now) {
                self.zones[zone].counters.hedges += 1;
                return self.ask(key, backend, now);
            }
        } else if let Some(attempt) = self.due_for_resend(key, now)
            && self.try_spend(key, Spend::Extra, now)
        {
            self.zones[zone].counters.hedges += 1;
            self.resend(key, attempt, now);
        }
        self.flights[key].next_attempt = Some(now + age.clamp(MIN_RECHECK, DESCEND_AFTER / 4));
    }

    /// The best backend's attempt, if the flight has sent nothing for a while: a datagram may simply be lost.
    fn due_for_resend(&self, key: FlightKey, now: Instant) -> Option<AttemptKey> {
        let pending = self.flights[key].pending();
        let over_udp = pending.clone().filter(|&attempt| self.attempts[attempt].link.is_some());
        let best = over_udp.min_by_key(|&attempt| {
            let attempt = &self.attempts[attempt];
            (self.backends[attempt.backend].rank(now), attempt.last_sent)
        })?;
        let last_sent = pending.map(|attempt| self.attempts[attempt].last_sent).max()?;
        (now >= last_sent + RESEND_AFTER || now >= self.attempts[best].last_sent + RESEND_AFTER * 3 / 2).then_some(best)
    }

    fn retry(&mut self, key: FlightKey, now: Instant) {
        let flight = &self.flights[key];
        let zone = flight.subject.zone;
        // Waiting for a backend that is known to be silent would turn every quick error into a slow one.
        let worst =
            flight.awaited_opinion().map_or(self.zones[zone].best.max(Standing::Wrong), |(standing, _)| standing);
        let last_failed = flight.asked.iter().rfind(|asked| asked.response == Response::Failed);
        let free = last_failed.is_none_or(|asked| {
            self.backends.get(asked.backend).is_none_or(|backend| {
                // When every backend is down, leaving one for another is no escape from blame.
                backend.is_suspect(now) && !self.zones[zone].best.is_down()
            })
        });
        let in_grace = now < flight.started + RETRY_GRACE;
        match self.choose(key, worst, now) {
            Some((backend, _)) if free || self.try_spend(key, Spend::Extra, now) => {
                self.zones[zone].counters.retries += 1;
                self.ask(key, backend, now);
            }
            Some(_) if in_grace => self.flights[key].next_attempt = Some(now + RETRY_GRACE / 4),
            _ => self.give_up(key, Outcome::BackendError, now),
        }
    }
}
