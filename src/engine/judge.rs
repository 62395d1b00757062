//! What a backend's reply is worth.

use std::time::{Duration, Instant};

use super::{
    AttemptKey, Blame, Engine, LinkKey,
    attempt::{Attempt, Owner, Via},
    backend::BackendKey,
    budget::Spend,
    consul,
    finish::{Keep, Win},
    flight::{FlightKey, Held, Hold, Response},
};
use crate::wire::{self, Answer, rcode};

/// The least wait for a second opinion from a backend in good repute. The hedge delay alone would let an ordinary
/// scheduling pause pass a false NXDOMAIN to clients, who cache it.
const OPINION_WAIT: Duration = Duration::from_millis(100);
/// The same for a name that is known to have existed.
const KNOWN_NAME_OPINION_WAIT: Duration = Duration::from_millis(250);
const ABSENCE_MEMORY: Duration = Duration::from_secs(2);
const ABSENCE_SLOTS: usize = 1024;

/// Names that two backends lately agreed do not exist. A newer name may push an older one out.
pub(super) struct Absences(Box<[Option<(u64, Instant)>]>);

impl Default for Absences {
    fn default() -> Self {
        Self(vec![None; ABSENCE_SLOTS].into())
    }
}

impl Absences {
    fn entry(&mut self, slot: u64) -> &mut Option<(u64, Instant)> {
        &mut self.0[slot as usize % ABSENCE_SLOTS]
    }

    fn contains(&mut self, slot: u64, now: Instant) -> bool {
        self.entry(slot).is_some_and(|(name, until)| name == slot && now < until)
    }
}

impl Engine {
    /// Takes a datagram that arrived on a link. Anything but a well-formed reply to an attempt is ignored.
    pub fn handle_reply(&mut self, link: LinkKey, reply: &[u8], now: Instant) {
        let attempt = wire::message_id(reply).and_then(|id| self.links.find(link, id));
        if attempt.is_some_and(|attempt| self.accept(attempt, reply, now)) {
            return;
        }
        self.links.note_stray(link);
        if let Some(backend) = self.links.backend(link).and_then(|key| self.backends.get_mut(key)) {
            backend.counters.rejected_replies += 1;
        }
    }

    /// Takes the result of a TCP fetch; `None` if it failed.
    pub fn handle_fetched(&mut self, key: AttemptKey, reply: Option<&[u8]>, now: Instant) {
        let Some(attempt) = self.attempts.get(key) else { return };
        let reply = reply.filter(|reply| wire::message_id(reply) == Some(attempt.id));
        if !reply.is_some_and(|reply| self.accept(key, reply, now)) {
            self.fail_attempt(key, now);
        }
    }

    /// The link could not be opened, or the kernel says that its backend cannot be reached.
    pub fn handle_link_error(&mut self, link: LinkKey, now: Instant) {
        let lost = self.attempts.iter().filter(|(_, attempt)| attempt.link == Some(link));
        for (attempt, backend) in lost.map(|(key, attempt)| (key, attempt.backend)).collect::<Vec<_>>() {
            self.blame(backend, Blame::Unreachable, now);
            self.fail_attempt(attempt, now);
        }
    }

    fn fail_attempt(&mut self, key: AttemptKey, now: Instant) {
        let Some(attempt) = self.end_attempt(key) else { return };
        self.backends[attempt.backend].counters.errors += 1;
        if let Owner::Flight(flight) = attempt.owner {
            if std::mem::take(&mut self.flights[flight].subject.large) && !self.backends[attempt.backend].retired {
                // UDP was skipped, but the answer may have shrunk, or TCP may be blocked.
                self.ask(flight, attempt.backend, now);
            } else {
                self.move_on(flight, attempt.backend, now);
            }
            self.arm(flight, now);
        }
    }

    /// Notes that a backend's reply was of no use. While others are awaited, the flight's timer decides what is next.
    fn move_on(&mut self, key: FlightKey, backend: BackendKey, now: Instant) {
        let flight = &mut self.flights[key];
        flight.set_response(backend, Response::Failed);
        if flight.pending().next().is_none() {
            self.press(key, now);
        }
    }

    fn accept(&mut self, key: AttemptKey, reply: &[u8], now: Instant) -> bool {
        let attempt = self.attempts[key];
        let mut scratch = None;
        let Some(answer) = wire::scan(reply, &mut scratch).filter(|_| self.is_reply_to(&attempt, reply)) else {
            return false;
        };
        if answer.shape.is_error() {
            self.fail_attempt(key, now);
            return true;
        }
        self.end_attempt(key);
        self.backends[attempt.backend].answered(now - attempt.sent, answer.shape.answer_count() > 0, now);
        match attempt.owner {
            Owner::Flight(flight) => {
                self.flights[flight].set_response(attempt.backend, Response::Answered);
                self.weigh(flight, &attempt, answer, now);
                self.arm(flight, now);
            }
            Owner::Nobody { denier: Some(denier), .. } if answer.shape.has_data() => {
                self.blame(denier, Blame::FalseNxdomain, now)
            }
            Owner::Nobody { .. } => {}
        }
        true
    }

    fn weigh(&mut self, key: FlightKey, attempt: &Attempt, mut answer: Answer<'_>, now: Instant) {
        let flight = &self.flights[key];
        let question = &flight.subject.question;
        let zone = &mut self.zones[flight.subject.zone];
        let standing = self.backends[attempt.backend].standing;
        let has_records = answer.shape.answer_count() > 0;
        let is_consul = zone.is_consul();

        if flight.awaited_opinion().is_some_and(|(needed, _)| standing > needed) {
            return self.move_on(key, attempt.backend, now);
        }
        if attempt.link.is_some() && (answer.shape.is_truncated() || is_consul && consul::may_be_trimmed(answer.size()))
        {
            answer.shape.set_truncated();
            self.hold(key, attempt.backend, answer, Hold::Fallback);
            return self.send(key, attempt.backend, Via::Tcp, now);
        }
        if is_consul && consul::at_tcp_limit(answer, question.qtype()) {
            answer.shape.set_truncated();
        }
        if answer.shape.rcode == rcode::NXDOMAIN && !has_records && zone.is_structural(question.name()) {
            answer.shape.rcode = rcode::NOERROR;
        }
        let absent = answer.shape.rcode == rcode::NXDOMAIN;
        if standing.is_down() && (absent || !has_records) {
            // An agent that is blinded or still replaying says exactly this about names that exist.
            if !(absent && is_consul) && flight.held.is_none() {
                self.hold(key, attempt.backend, answer, Hold::Fallback);
            }
            return self.move_on(key, attempt.backend, now);
        }

        if absent && flight.holds_records() {
            return self.move_on(key, attempt.backend, now);
        }

        zone.last_answer = Some(now);
        let win = Win { backend: attempt.backend, asked_at: Some(attempt.sent), keep: Keep::Store };
        if absent && zone.rules.confirm_nxdomain {
            return self.weigh_nxdomain(key, answer, win, now);
        }
        let slot = flight.subject.slot;
        self.absences.entry(slot).take_if(|(name, _)| *name == slot);
        self.succeed(key, answer, win, now);
    }

    /// One agent's NXDOMAIN is weak: a restarted or blinded one says it for services that exist.
    fn weigh_nxdomain(&mut self, key: FlightKey, answer: Answer<'_>, win: Win, now: Instant) {
        let flight = &mut self.flights[key];
        flight.set_response(win.backend, Response::Nxdomain);
        let (slot, known, zone) = (flight.subject.slot, flight.subject.known, flight.subject.zone);
        let credible = |backend| self.backends.get(backend).is_some_and(|backend| !backend.is_doubted(now));
        let witnesses =
            flight.asked.iter().filter(|asked| asked.response == Response::Nxdomain && credible(asked.backend));
        let (witnesses, doubted) = (witnesses.count(), !credible(win.backend));
        if witnesses >= 2 {
            *self.absences.entry(slot) = Some((slot, now + ABSENCE_MEMORY));
            return self.succeed(key, answer, win, now);
        }
        if !doubted && !known && self.absences.contains(slot, now) {
            return self.succeed(key, answer, win, now);
        }

        let standing = self.backends[win.backend].standing;
        let awaited = self.flights[key].pending().map(|attempt| self.attempts[attempt].backend);
        let awaited = awaited.filter(|&backend| self.backends[backend].standing <= standing).last();
        // A backend that is already late makes a poor witness, so a fresh one is preferred.
        let second = match (self.choose(key, standing, now), awaited) {
            (Some((fresh, rank)), _)
                if (awaited.is_none() || !rank.avoided)
                    && (doubted || known || self.try_spend(key, Spend::Opinion, now)) =>
            {
                self.zones[zone].counters.second_opinions += 1;
                self.ask(key, fresh, now);
                fresh
            }
            (_, Some(awaited)) => awaited,
            (Some(_), None) => return self.succeed(key, answer, Win { keep: Keep::Forget, ..win }, now),
            (None, None) if doubted && witnesses == 0 && self.flights[key].has_failures() => {
                return self.move_on(key, win.backend, now);
            }
            (None, None) => return self.succeed(key, answer, win, now),
        };
        if doubted && self.flights[key].awaited_opinion().is_some() {
            return;
        }
        let second = &self.backends[second];
        let least = match (second.rank(now).avoided, known) {
            (true, false) => Duration::ZERO,
            (false, true) => KNOWN_NAME_OPINION_WAIT,
            _ => OPINION_WAIT,
        };
        let until = (!doubted).then(|| now + second.hedge_delay().max(least));
        self.hold(key, win.backend, answer, Hold::Opinion { standing, until });
    }

    pub(super) fn hold(&mut self, key: FlightKey, backend: BackendKey, answer: Answer<'_>, why: Hold) {
        self.flights[key].held = Some(Box::new(Held { answer: answer.to_owned(), backend, why }));
    }
}
