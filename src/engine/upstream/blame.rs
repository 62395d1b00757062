//! Whether a worker avoids a backend for what that backend did to real queries.

use std::time::{Duration, Instant};

use tracing::debug;

use super::{
    Upstream,
    attempt::Response,
    exchange::AttemptContext,
    request::{FlightRequest, Responder},
};
use crate::{
    engine::{
        keys::BackendKey,
        outbox::{Notice, Outbox},
    },
    policy::Watch,
    wire::{Answer, rcode},
};

/// Faults add points and each proper answer takes one away. This is three silences, two errors or one lie.
const POINTS_TO_AVOID: u8 = 6;
/// One default probe interval, by which time the probes have had their say.
const FIRST_AVOIDANCE: Duration = Duration::from_secs(1);
/// Short, since trying a bad backend again costs one query a hedge delay.
const LONGEST_AVOIDANCE: Duration = Duration::from_secs(4);
/// Avoidance is followed by a retest, which ends after this long, or after this many answers with records.
/// The retest outlasts the slowest log replay that was measured, 4.3 s.
const RETEST: Duration = Duration::from_secs(10);
const RETEST_ANSWERS: u8 = 3;
/// A late answer that comes within this shows a scheduling pause rather than a fault.
const SHORT_PAUSE: Duration = Duration::from_millis(50);

/// What a backend did wrong, while another got the same question right or with its port closed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Blame {
    Silence,
    Error,
    FalseNxdomain,
    Unreachable,
}

impl Blame {
    pub fn reason(self) -> &'static str {
        match self {
            Self::Silence => "it was silent on questions that another backend answered",
            Self::Error => "it gave errors for questions that another backend answered",
            Self::FalseNxdomain => "it said NXDOMAIN for a name that another backend has",
            Self::Unreachable => "its port is closed or unreachable",
        }
    }

    fn points(self) -> u8 {
        match self {
            Self::Silence => 2,
            Self::Error => 3,
            Self::FalseNxdomain | Self::Unreachable => POINTS_TO_AVOID,
        }
    }
}

impl Upstream {
    /// Credits the backend whose answer ends a flight, and blames those that got the same question wrong. That is the
    /// only evidence against a backend, short of a closed port. An answer that is not proven may itself be the fault.
    pub fn settle(
        &mut self,
        request: &mut FlightRequest,
        winner: &Responder,
        answer: Answer<'_>,
        is_proven: bool,
        context: &mut AttemptContext<'_>,
    ) {
        if let Some(backend) = self.backends.get_mut(winner.backend) {
            backend.counters.wins += 1;
            backend.counters.recent_wins += 1;
        }
        // Just after a wake-up, the watched server may deny a name only because it has heard of the removal first.
        let woke = request.lookup.known.woke;
        let may_be_early = woke.is_some_and(|at| request.started < at + Watch::FOLLOWER_DELAY);
        let has_lost_fragments = request.attempts.shows_lost_fragments();
        while let Some((key, response)) = request.attempts.pop() {
            let Some(loser) = self.backends.get_mut(key) else {
                continue;
            };
            let is_peer = key != winner.backend && winner.origin.health <= loser.health();
            let (blame, is_shown) = match response {
                Response::Pending(attempt) => {
                    let sent = self.exchanges.attempts()[attempt].sent;
                    let was_silent = sent < winner.origin.sent
                        && !loser.has_answered_since(sent)
                        && !self.pauses.any_since(sent);
                    let can_refute = answer.shape.rcode == rcode::NXDOMAIN
                        && loser.health() <= winner.origin.health
                        && !may_be_early;
                    let denier = if can_refute {
                        Some(winner.backend)
                    } else {
                        None
                    };
                    self.exchanges
                        .detach(attempt, &request.lookup.question, denier, context.now);
                    (
                        Blame::Silence,
                        was_silent && is_proven && !has_lost_fragments,
                    )
                }
                Response::Failed => (Blame::Error, is_proven),
                Response::Denied => (
                    Blame::FalseNxdomain,
                    answer.shape.has_data() && !may_be_early,
                ),
                Response::Answered | Response::Discarded | Response::NotSent => continue,
            };
            if is_shown && is_peer {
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

    pub(super) fn blame(
        &mut self,
        key: BackendKey,
        blame: Blame,
        outbox: &mut Outbox,
        now: Instant,
    ) {
        if let Some(backend) = self.backends.get_mut(key)
            && backend.fault(blame, now)
        {
            outbox.notices.push(Notice {
                backend: backend.address(),
                blame,
            });
        }
    }

    /// Whether a backend's NXDOMAIN counts on its own: not if the backend was lately caught denying a name that exists.
    pub fn is_credible(&self, backend: BackendKey, now: Instant) -> bool {
        self.backends
            .get(backend)
            .is_some_and(|backend| backend.health().is_usable() && !backend.is_doubted(now))
    }
}

#[derive(Debug, Clone, Copy)]
struct Avoidance {
    blame: Blame,
    until: Instant,
    length: Duration,
    answers_needed: u8,
}

#[derive(Debug, Default)]
pub(super) struct BlameRecord {
    points: u8,
    avoidance: Option<Avoidance>,
}

impl BlameRecord {
    /// Why the backend is avoided now, if it is.
    pub fn avoided_for(&self, now: Instant) -> Option<Blame> {
        match self.avoidance {
            Some(avoidance) if now < avoidance.until => Some(avoidance.blame),
            _ => None,
        }
    }

    /// Why the backend is avoided or being retested, if it is.
    pub fn suspected_of(&self, now: Instant) -> Option<Blame> {
        self.in_force(now).map(|avoidance| avoidance.blame)
    }

    fn in_force(&self, now: Instant) -> Option<Avoidance> {
        self.avoidance
            .filter(|avoidance| now < avoidance.until + RETEST)
    }

    pub fn answered(&mut self, round_trip: Duration, has_records: bool, now: Instant) {
        self.points = self.points.saturating_sub(1);
        let Some(avoidance) = &mut self.avoidance else {
            return;
        };
        if has_records && now >= avoidance.until {
            avoidance.answers_needed = avoidance.answers_needed.saturating_sub(1);
        }
        let first_silence =
            avoidance.blame == Blame::Silence && avoidance.length == FIRST_AVOIDANCE;
        if avoidance.answers_needed == 0 || first_silence && round_trip < SHORT_PAUSE {
            self.avoidance = None;
        }
    }

    /// True if this fault takes the backend out of use.
    pub fn fault(&mut self, blame: Blame, now: Instant) -> bool {
        let length = match self.in_force(now) {
            Some(avoidance) if now < avoidance.until => {
                // This blame decides whether the backend's NXDOMAIN is believed, so it replaces any other.
                if blame == Blame::FalseNxdomain {
                    self.avoidance = Some(Avoidance { blame, ..avoidance });
                }
                return false;
            }
            Some(avoidance) => (avoidance.length * 2).min(LONGEST_AVOIDANCE),
            None => {
                self.points += blame.points();
                if self.points < POINTS_TO_AVOID {
                    return false;
                }
                FIRST_AVOIDANCE
            }
        };
        self.points = 0;
        self.avoidance = Some(Avoidance {
            blame,
            until: now + length,
            length,
            answers_needed: RETEST_ANSWERS,
        });
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_takes_three_silences_two_errors_or_one_lie() {
        let now = Instant::now();
        for (blame, count) in [
            (Blame::Silence, 3),
            (Blame::Error, 2),
            (Blame::FalseNxdomain, 1),
        ] {
            let mut record = BlameRecord::default();
            assert_eq!((1..=9).find(|_| record.fault(blame, now)), Some(count));
            assert_eq!(record.avoided_for(now), Some(blame));
        }
    }

    #[test]
    fn a_relapse_doubles_the_time_up_to_a_limit() {
        let (mut record, mut now) = (BlameRecord::default(), Instant::now());
        for seconds in [1, 2, 4, 4] {
            assert!(record.fault(Blame::Unreachable, now));
            now += Duration::from_secs(seconds);
            assert!(
                record.avoided_for(now - Duration::from_millis(1)).is_some()
                    && record.avoided_for(now).is_none()
            );
        }
    }

    #[test]
    fn only_answers_with_records_end_the_retest() {
        let (mut record, start) = (BlameRecord::default(), Instant::now());
        record.fault(Blame::FalseNxdomain, start);
        let now = start + FIRST_AVOIDANCE;
        (0..9).for_each(|_| record.answered(Duration::ZERO, false, now));
        assert_eq!(record.suspected_of(now), Some(Blame::FalseNxdomain));
        (0..3).for_each(|_| record.answered(Duration::ZERO, true, now));
        assert_eq!(record.suspected_of(now), None);
    }
}
