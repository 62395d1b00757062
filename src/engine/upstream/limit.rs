//! The limit on unanswered attempts at one backend. Consul works through its queue in order, so a long queue makes
//! every answer late, and goes on doing so after the load has passed. A short one sheds the excess here instead.

use std::time::{Duration, Instant};

/// The queue that a limited backend is given: more than the longest hedge delay, and within the client response timer.
const TARGET_DELAY: Duration = Duration::from_millis(250);
/// Half the default deadline. An attempt that is given up still sits in the backend's queue.
const MAX_TARGET_DELAY: Duration = Duration::from_secs(1);
/// Answers are judged in intervals of at least this, by the quickest of each, which slow names do not raise.
const INTERVAL: Duration = Duration::from_millis(100);
/// Intervals in a row that must each be slower than the last, with more attempts unanswered, before there is a limit.
/// A backend that has merely become slow gives one or two, and a burst's queue gets shorter while it is answered.
const RISES: u8 = 3;
/// Enough to keep a backend busy across the network, and to go on measuring it.
const MIN_LIMIT: usize = 4;
/// The limit is lifted once it has not been reached for a default deadline.
const LIFT_AFTER: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, Copy)]
struct Interval {
    started: Instant,
    answers: u32,
    quickest: Duration,
}

#[derive(Debug, Clone, Copy)]
struct Limit {
    attempts: usize,
    target: Duration,
    last_reached: Instant,
}

#[derive(Debug, Default)]
pub(super) struct AdaptiveLimit {
    interval: Option<Interval>,
    previous_quickest: Duration,
    /// The attempts that were unanswered at the end of the last interval.
    previous_outstanding: usize,
    rises: u8,
    limit: Option<Limit>,
}

impl AdaptiveLimit {
    pub fn allows(&self, outstanding: usize, now: Instant) -> bool {
        self.in_force(now)
            .is_none_or(|limit| outstanding < limit.attempts)
    }

    /// Records an answer. `outstanding` includes its attempt.
    pub fn answered(&mut self, round_trip: Duration, outstanding: usize, now: Instant) {
        if self.limit.is_some() {
            self.limit = self.in_force(now);
        }
        if let Some(limit) = &mut self.limit
            && outstanding >= limit.attempts
        {
            limit.last_reached = now;
        }
        let new = Interval {
            started: now,
            answers: 0,
            quickest: Duration::MAX,
        };
        let interval = self.interval.get_or_insert(new);
        interval.answers += 1;
        interval.quickest = interval.quickest.min(round_trip);
        if now - interval.started >= INTERVAL {
            let ended = std::mem::replace(interval, new);
            self.adapt(ended, outstanding, now);
        }
    }

    fn adapt(&mut self, ended: Interval, outstanding: usize, now: Instant) {
        let Interval {
            started,
            answers,
            quickest,
        } = ended;
        let has_risen =
            quickest > self.previous_quickest && outstanding > self.previous_outstanding;
        self.rises = if has_risen {
            self.rises.saturating_add(1)
        } else {
            0
        };
        self.previous_quickest = quickest;
        self.previous_outstanding = outstanding;
        if self.rises >= RISES && quickest > TARGET_DELAY {
            self.limit.get_or_insert(Limit {
                attempts: usize::MAX,
                target: TARGET_DELAY,
                last_reached: now,
            });
        }
        let Some(limit) = &mut self.limit else { return };
        if outstanding <= MIN_LIMIT && quickest > limit.target {
            // With so little queued, that is the backend's own delay.
            limit.target = (quickest * 2).min(MAX_TARGET_DELAY);
        }
        // Little's law. A backend that is not busy answers faster than the target, so its limit grows.
        let answers_in_target = f64::from(answers) * limit.target.div_duration_f64(now - started);
        limit.attempts = (answers_in_target.ceil() as usize).max(MIN_LIMIT);
    }

    fn in_force(&self, now: Instant) -> Option<Limit> {
        self.limit
            .filter(|limit| now < limit.last_reached + LIFT_AFTER)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether 100 attempts are allowed after 200 answers in a second. `answer` gives each one's round trip in
    /// milliseconds, and the attempts then unanswered.
    fn allows_many(answer: impl Fn(u64) -> (u64, u64)) -> bool {
        let (mut limit, start) = (AdaptiveLimit::default(), Instant::now());
        for index in 0..200 {
            let (millis, outstanding) = answer(index);
            limit.answered(
                Duration::from_millis(millis),
                outstanding as usize,
                start + Duration::from_millis(5 * index),
            );
        }
        assert!(
            limit.allows(100, start + Duration::from_secs(4)),
            "a limit outlasts the load"
        );
        limit.allows(100, start + Duration::from_secs(1))
    }

    #[test]
    fn only_a_queue_that_keeps_growing_sets_a_limit() {
        assert!(!allows_many(|index| (3 * index, 2 * index)), "overload");
        assert!(allows_many(|index| (5 * index, 400 - index)), "a burst");
        assert!(
            allows_many(|index| (if index < 50 { 1 } else { 600 }, 2 * index)),
            "a slow network"
        );
        assert!(
            allows_many(|index| (if index % 4 == 0 { 1 } else { 5 * index }, 2 * index)),
            "some slow names"
        );
    }
}
