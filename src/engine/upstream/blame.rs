//! Whether a worker avoids a backend for what it did to real queries.

use std::time::{Duration, Instant};

use crate::engine::outcome::Blame;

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

fn points(blame: Blame) -> u8 {
    match blame {
        Blame::Silence => 2,
        Blame::Error => 3,
        Blame::FalseNxdomain | Blame::Unreachable => POINTS_TO_AVOID,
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
    /// Why it is avoided now, if it is.
    pub fn avoided_for(&self, now: Instant) -> Option<Blame> {
        self.avoidance
            .filter(|avoidance| now < avoidance.until)
            .map(|avoidance| avoidance.blame)
    }

    /// Why it is avoided or being retested, if it is.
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
                // This one decides whether its NXDOMAIN is believed, so it replaces any other.
                if blame == Blame::FalseNxdomain {
                    self.avoidance = Some(Avoidance { blame, ..avoidance });
                }
                return false;
            }
            Some(avoidance) => (avoidance.length * 2).min(LONGEST_AVOIDANCE),
            None => {
                self.points += points(blame);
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
