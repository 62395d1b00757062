//! How a flight ends: with an answer, with the last good one, or with an error.

use std::time::Instant;

use super::{
    Blame, Engine, Outcome,
    backend::BackendKey,
    flight::{FlightKey, Hold, Response, Subject, Waiter},
    outbox::{Ending, Serving},
};
use crate::wire::{Answer, OwnedAnswer, Ttl, rcode};

/// Whose answer ends a flight, and what is to become of it.
#[derive(Clone, Copy)]
pub(super) struct Win {
    pub backend: BackendKey,
    /// When the winner was asked. `None` if it did not win a race with the attempts still pending.
    pub asked_at: Option<Instant>,
    pub keep: Keep,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Keep {
    Store,
    /// An unconfirmed NXDOMAIN: it ends the last good answers, but is not reused.
    Forget,
    /// A makeshift, which leaves the cache as it is.
    Nothing,
}

impl Waiter {
    fn ending(&self, now: Instant) -> Ending<'_> {
        Ending { client: &self.client, request: &self.request, question: &self.question, arrived: self.arrived, now }
    }
}

impl Engine {
    pub(super) fn succeed(&mut self, key: FlightKey, answer: Answer<'_>, win: Win, now: Instant) {
        self.settle_with_losers(key, answer, win, now);
        if !self.chase(key, answer, win, now) {
            self.deliver(key, answer, win, now);
        }
    }

    /// This is the only evidence against a backend, short of a closed port: another got the same question right.
    fn settle_with_losers(&mut self, key: FlightKey, answer: Answer<'_>, win: Win, now: Instant) {
        let Some(winner) = self.backends.get_mut(win.backend) else { return self.abandon_attempts(key) };
        winner.counters.wins += 1;
        winner.counters.recent_wins += 1;
        let standing = winner.standing;
        let denied = answer.shape.rcode == rcode::NXDOMAIN;
        // An NXDOMAIN that nobody confirmed may itself be the fault.
        let proven = win.keep == Keep::Store;
        while let Some(asked) = self.flights[key].asked.pop() {
            let Some(loser) = self.backends.get(asked.backend) else { continue };
            let blame = match asked.response {
                Response::Pending(attempt) => {
                    let sent = self.attempts[attempt].sent;
                    let silent = !loser.has_answered_since(sent) && win.asked_at.is_none_or(|then| sent < then);
                    let blame = silent.then_some(Blame::Silence).filter(|_| proven && standing <= loser.standing);
                    let denier = Some(win.backend).filter(|_| denied && loser.standing <= standing);
                    self.orphan(attempt, key, denier, now);
                    blame
                }
                _ if standing > loser.standing => None,
                Response::Failed if proven => Some(Blame::Error),
                Response::Nxdomain if answer.shape.has_data() => {
                    self.zones[self.flights[key].subject.zone].counters.nxdomain_overruled += 1;
                    Some(Blame::FalseNxdomain)
                }
                _ => None,
            };
            if let Some(blame) = blame {
                self.blame(asked.backend, blame, now);
            }
        }
    }

    fn abandon_attempts(&mut self, key: FlightKey) {
        while let Some(asked) = self.flights[key].asked.pop() {
            if let Response::Pending(attempt) = asked.response {
                self.time_out_attempt(attempt);
            }
        }
    }

    pub(super) fn deliver(&mut self, key: FlightKey, answer: Answer<'_>, win: Win, now: Instant) {
        self.remember(&self.flights[key].subject, answer, win.keep, now);
        let backend = self.backends.get(win.backend).map(|backend| backend.address);
        let mut turn = 0;
        while let Some(waiter) = self.take_waiter(key) {
            let subject = &self.flights[key].subject;
            let zone = &mut self.zones[subject.zone];
            let outcome = if waiter.joined { Outcome::Coalesced } else { Outcome::Forwarded };
            let serving = Serving { backend, ..zone.serving(&subject.question, outcome, Ttl::Aged(0), turn) };
            self.outbox.answer(&mut zone.tally, waiter.ending(now), answer, serving);
            turn += 1;
        }
        self.close(key, Some((answer, win.keep)), now);
    }

    fn remember(&self, subject: &Subject, answer: Answer<'_>, keep: Keep, now: Instant) {
        let Some(policy) = self.policy.cache.filter(|_| keep != Keep::Nothing) else { return };
        let absent = answer.shape.rcode == rcode::NXDOMAIN;
        // After a CNAME, the NXDOMAIN is about the target; storing it replaces what this question had.
        let name_absent = absent && answer.shape.answer_count() == 0;
        if name_absent || keep == Keep::Forget {
            self.shared.cache.forget_existing(subject.slot);
        }
        let reusable = answer.shape.ttl > 0 || !self.zones[subject.zone].rules.min_ttl.is_zero();
        if keep == Keep::Store && (reusable || !name_absent && !policy.max_stale.is_zero()) {
            self.shared.cache.store(subject.slot, &subject.question, answer, now);
        }
    }

    /// No better answer is coming. An NXDOMAIN that waited in vain for a second opinion stands.
    pub(super) fn give_up(&mut self, key: FlightKey, outcome: Outcome, now: Instant) {
        match self.flights[key].held.take_if(|held| matches!(held.why, Hold::Opinion { until: Some(_), .. })) {
            Some(held) => {
                let win = Win { backend: held.backend, asked_at: None, keep: Keep::Forget };
                self.succeed(key, held.answer.view(), win, now);
            }
            None => self.fail(key, outcome, now),
        }
    }

    pub(super) fn fail(&mut self, key: FlightKey, outcome: Outcome, now: Instant) {
        self.abandon_attempts(key);
        self.serve_waiters_last_good(key, now);
        match self.flights[key].held.take() {
            Some(held) if matches!(held.why, Hold::Fallback | Hold::Chain) => {
                let win = Win { backend: held.backend, asked_at: None, keep: Keep::Nothing };
                self.deliver(key, held.answer.view(), win, now);
            }
            _ => {
                self.fail_waiters(key, outcome, now);
                self.close(key, None, now);
            }
        }
    }

    /// The flight goes on, to refresh the stored answer, but its queries wait no longer if they need not.
    pub(super) fn lose_patience(&mut self, key: FlightKey, now: Instant) {
        // An NXDOMAIN is an answer, and the cache never overrides it.
        if let Some((_, Some(until))) = self.flights[key].awaited_opinion() {
            return self.flights[key].patience = Some(until);
        }
        let covered = self.serve_waiters_last_good(key, now);
        let flight = &mut self.flights[key];
        flight.overdue = true;
        let zone = &mut self.zones[flight.subject.zone];
        if covered && zone.last_answer.is_none_or(|then| then <= flight.started) {
            zone.lane(flight.subject.lane).faltered = Some(now);
        }
        if flight.trial {
            self.fail_waiters(key, Outcome::Outage, now);
        }
    }

    fn fail_waiters(&mut self, key: FlightKey, outcome: Outcome, now: Instant) {
        while let Some(waiter) = self.take_waiter(key) {
            self.outbox.fail(&mut self.zones[self.flights[key].subject.zone].tally, waiter.ending(now), outcome);
        }
    }

    fn take_waiter(&mut self, key: FlightKey) -> Option<Waiter> {
        let waiter = self.flights.take_waiter(key)?;
        let subject = &self.flights[key].subject;
        let zone = &mut self.zones[subject.zone];
        zone.waiters -= 1;
        zone.lane(subject.lane).waiters -= 1;
        Some(waiter)
    }

    fn close(&mut self, key: FlightKey, result: Option<(Answer<'_>, Keep)>, now: Instant) {
        let flight = &self.flights[key];
        let zone = &mut self.zones[flight.subject.zone];
        self.shared.stalls.flight_ended(flight, result.is_some(), now);
        zone.flights -= 1;
        zone.lane(flight.subject.lane).flights -= 1;
        let parent = flight.chasing_for;
        self.flights.remove(key);
        if let Some((parent, _)) = parent {
            self.complete_chain(parent, result, 0, now);
        }
    }

    /// Ends a query that gets no flight.
    pub(super) fn fall_back(&mut self, subject: &Subject, ending: Ending<'_>, outcome: Outcome) {
        if !self.serve_last_good(subject, ending) {
            self.outbox.fail(&mut self.zones[subject.zone].tally, ending, outcome);
        }
    }

    pub(super) fn serve_last_good(&mut self, subject: &Subject, ending: Ending<'_>) -> bool {
        let Some(last_good) = self.last_good(subject, ending.now) else { return false };
        let zone = &mut self.zones[subject.zone];
        let serving = zone.serving(&subject.question, last_good.outcome, last_good.ttl, last_good.turn);
        self.outbox.answer(&mut zone.tally, ending, last_good.answer.view(), serving);
        true
    }

    fn serve_waiters_last_good(&mut self, key: FlightKey, now: Instant) -> bool {
        let Some(mut last_good) = self.last_good(&self.flights[key].subject, now) else { return false };
        while let Some(waiter) = self.take_waiter(key) {
            let subject = &self.flights[key].subject;
            let zone = &mut self.zones[subject.zone];
            let serving = zone.serving(&subject.question, last_good.outcome, last_good.ttl, last_good.turn);
            self.outbox.answer(&mut zone.tally, waiter.ending(now), last_good.answer.view(), serving);
            last_good.turn += 1;
        }
        true
    }

    fn last_good(&self, subject: &Subject, now: Instant) -> Option<LastGood> {
        let policy = self.policy.cache?;
        let min_ttl = self.zones[subject.zone].rules.min_ttl;
        self.shared.cache.with(subject.slot, &subject.question, |stored| {
            // Another worker may have refreshed it meanwhile.
            let (outcome, ttl) = if stored.remaining(now, min_ttl).is_some() {
                (Outcome::Cached, Ttl::Aged(stored.age(now).as_secs() as u32))
            } else if stored.covers_outage(now, min_ttl, policy.max_stale) {
                (Outcome::Stale, Ttl::Fixed(policy.stale_ttl))
            } else {
                return None;
            };
            Some(LastGood { turn: stored.hit(), answer: stored.answer().to_owned(), outcome, ttl })
        })?
    }
}

struct LastGood {
    answer: OwnedAnswer,
    outcome: Outcome,
    ttl: Ttl,
    turn: usize,
}
