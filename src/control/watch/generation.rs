//! Turns readings of a server's catalog into generations, and says when to read next. It does no I/O.
//!
//! Any move of the services' or the nodes' index is a change. A move of the checks' index is often only new output,
//! so it is a change only if the failing checks are others than before, or cannot be compared.

use std::time::{Duration, Instant};

use crate::consul::{FailingChecks, Indexes};

/// How long one reading keeps the watch alive. It is inside the two seconds that an answer may lag behind the server.
const LIFETIME: Duration = Duration::from_millis(1500);
/// Between readings while blocking queries wait. A wake-up that gets lost costs no more than this.
const SLOW_POLL: Duration = Duration::from_millis(500);
/// Between readings while the catalog is on the move. A change then shows after half of this on average.
const FAST_POLL: Duration = Duration::from_millis(50);
/// Each blocking query makes Consul scan a table twice, where a reading scans nothing. So they are sent only after
/// this long without a move.
pub const QUIET: Duration = Duration::from_secs(2);
/// With `use_cache`, which a token without `agent:read` cannot rule out, DNS follows the catalog a little later.
const DNS_DELAY: Duration = Duration::from_millis(250);
/// What lists of failing checks may cost Consul: about 1% of a core.
const LIST_BYTES_PER_SECOND: f64 = 512.0 * 1024.0;
/// After this many readings in a row with a change, which take two seconds, the watch pauses.
const BUSY_READINGS: u32 = 40;
/// It resumes after this many without one. By chance that is rare above 50 changes a second.
const CALM_READINGS: u32 = 3;
/// Between looks at a busy catalog.
const PAUSED_POLL: Duration = Duration::from_secs(1);

/// The times of a [`crate::policy::Watch`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Generation {
    pub unchanged_since: Instant,
    pub doubted_until: Instant,
    pub alive_until: Instant,
}

impl Generation {
    /// One that begins at `start`, or later if this one does.
    pub fn starting_from(self, start: Instant) -> Self {
        Self {
            unchanged_since: self.unchanged_since.max(start),
            ..self
        }
    }

    fn after(reading: &Reading) -> Self {
        Self {
            unchanged_since: reading.ended,
            doubted_until: reading.ended + DNS_DELAY,
            alive_until: reading.started + LIFETIME,
        }
    }
}

/// What some short, non-blocking reads showed. The server's state is one from between the two times.
pub struct Reading {
    pub started: Instant,
    pub ended: Instant,
    pub indexes: Indexes,
    /// Read after the indexes, if it was wanted and can be seen.
    pub failing: Option<FailingChecks>,
}

pub struct Tracker {
    generation: Generation,
    indexes: Indexes,
    /// As they were when the checks' index last moved.
    failing: Option<FailingChecks>,
    next_list_at: Instant,
    last_move: Option<Instant>,
    readings_with_change: u32,
    readings_without_change: u32,
    paused: bool,
}

impl Tracker {
    pub fn new(first: Reading) -> Self {
        Self {
            generation: Generation::after(&first),
            indexes: first.indexes,
            next_list_at: next_list_at(&first).unwrap_or(first.ended),
            failing: first.failing,
            last_move: None,
            readings_with_change: 0,
            readings_without_change: 0,
            paused: false,
        }
    }

    /// `None` while the catalog changes too often for a watch to pay.
    pub fn generation(&self) -> Option<Generation> {
        (!self.paused).then_some(self.generation)
    }

    /// Whether Consul said that ACLs had cut the last list of failing checks.
    pub fn has_hidden_checks(&self) -> bool {
        self.failing.as_ref().is_some_and(|failing| failing.partial)
    }

    /// The index that a blocking query should wait to be passed, if it is time for one.
    pub fn blocking_index(&self, now: Instant) -> Option<u64> {
        self.last_move
            .is_none_or(|moved| now >= moved + QUIET)
            .then(|| self.indexes.latest().max(1))
    }

    /// Whether the reading that found `indexes` should go on to list the failing checks.
    pub fn wants_failing_checks(&self, indexes: Indexes, now: Instant) -> bool {
        indexes.checks != self.indexes.checks && now >= self.next_list_at
    }

    /// How long to wait for the next reading. `blocking` says that blocking queries wait on every table.
    pub fn poll_interval(&self, blocking: bool) -> Duration {
        // While paused, readings come in pairs, since only the second of a pair can show a calm moment.
        let pair_is_over =
            self.readings_with_change > 0 && self.readings_with_change.is_multiple_of(2);
        match self.paused {
            true if pair_is_over => PAUSED_POLL,
            false if blocking => SLOW_POLL,
            _ => FAST_POLL,
        }
    }

    pub fn record(&mut self, reading: Reading) {
        let checks_moved = reading.indexes.checks != self.indexes.checks;
        let comparable = self.failing.as_ref().zip(reading.failing.as_ref());
        let same_checks = comparable.filter(|(before, now)| before.is_same_as(now));
        let changed = reading.indexes.catalog != self.indexes.catalog
            || checks_moved && same_checks.is_none();

        if changed {
            self.generation = Generation::after(&reading);
        } else {
            self.generation.alive_until = reading.started + LIFETIME;
            // A check can fail and recover between two lists, but not within one log entry.
            if same_checks
                .is_some_and(|(_, now)| now.index != self.indexes.latest().saturating_add(1))
            {
                self.generation.doubted_until = self.generation.doubted_until.max(reading.ended);
            }
        }
        self.count(changed);
        if reading.indexes != self.indexes {
            self.last_move = Some(reading.ended);
        }
        self.indexes = reading.indexes;
        self.next_list_at = next_list_at(&reading).unwrap_or(self.next_list_at);
        if checks_moved {
            self.failing = reading.failing;
        }
    }

    fn count(&mut self, changed: bool) {
        (self.readings_with_change, self.readings_without_change) = match changed {
            true => (self.readings_with_change.wrapping_add(1), 0),
            false => (0, self.readings_without_change.saturating_add(1)),
        };
        self.paused = match self.paused {
            true => self.readings_without_change < CALM_READINGS,
            false => self.readings_with_change >= BUSY_READINGS,
        };
    }
}

fn next_list_at(reading: &Reading) -> Option<Instant> {
    let bytes = reading.failing.as_ref()?.approximate_bytes();
    Some(reading.started + Duration::from_secs_f64(bytes as f64 / LIST_BYTES_PER_SECOND))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// A catalog that is read as the agent's task would read it, on a clock of its own.
    struct Catalog {
        now: Instant,
        indexes: Indexes,
        failing: Vec<(&'static str, String)>,
        hidden: bool,
        lists_read: u32,
    }

    impl Catalog {
        fn watched() -> (Self, Tracker) {
            let indexes = Indexes {
                catalog: 10,
                checks: 10,
            };
            let mut catalog = Self {
                now: Instant::now(),
                indexes,
                failing: Vec::new(),
                hidden: false,
                lists_read: 0,
            };
            let tracker = Tracker::new(catalog.reading(true));
            (catalog, tracker)
        }

        fn reading(&mut self, with_checks: bool) -> Reading {
            let check =
                |(id, output): &(_, _)| json!({ "Node": "n", "CheckID": id, "Output": output });
            let checks = serde_json::from_value(self.failing.iter().map(check).collect()).unwrap();
            let failing = FailingChecks {
                checks,
                index: self.indexes.checks,
                partial: self.hidden,
            };
            self.lists_read += u32::from(with_checks);
            let started = self.now;
            self.now += Duration::from_millis(1);
            Reading {
                started,
                ended: self.now,
                indexes: self.indexes,
                failing: with_checks.then_some(failing),
            }
        }

        /// Waits for the next poll and reads. True if a new generation began.
        fn poll(&mut self, tracker: &mut Tracker) -> bool {
            self.now += tracker.poll_interval(false);
            let with_checks = tracker.wants_failing_checks(self.indexes, self.now);
            tracker.record(self.reading(with_checks));
            tracker.generation.unchanged_since == self.now
        }

        fn write_service(&mut self) {
            self.indexes.catalog = self.indexes.latest() + 1;
        }

        fn write_check(&mut self) {
            self.indexes.checks = self.indexes.latest() + 1;
        }
    }

    #[test]
    fn a_service_a_failing_check_and_a_lower_index_are_changes_but_output_is_not() {
        let (mut catalog, mut tracker) = Catalog::watched();
        assert!(!catalog.poll(&mut tracker));
        catalog.write_service();
        assert!(catalog.poll(&mut tracker));
        catalog.write_check();
        assert!(!catalog.poll(&mut tracker), "a passing check's output");
        catalog.failing.push(("web", "refused".into()));
        catalog.write_check();
        assert!(catalog.poll(&mut tracker));
        catalog.failing[0].1 = "timed out".into();
        catalog.write_check();
        assert!(!catalog.poll(&mut tracker), "a failing check's output");
        catalog.indexes.catalog = 5;
        assert!(catalog.poll(&mut tracker), "a restored snapshot");
    }

    #[test]
    fn a_list_that_acls_have_cut_proves_nothing() {
        let (mut catalog, mut tracker) = Catalog::watched();
        for (hidden, changed) in [(true, true), (true, true), (false, true), (false, false)] {
            catalog.hidden = hidden;
            catalog.write_check();
            assert_eq!(catalog.poll(&mut tracker), changed);
        }
    }

    #[test]
    fn two_writes_between_readings_put_earlier_answers_in_doubt() {
        let (mut catalog, mut tracker) = Catalog::watched();
        catalog.now += DNS_DELAY;
        for (writes, doubted) in [(1, false), (2, true)] {
            (0..writes).for_each(|_| catalog.write_check());
            assert!(!catalog.poll(&mut tracker));
            assert_eq!(tracker.generation.doubted_until == catalog.now, doubted);
        }
    }

    #[test]
    fn a_slow_reading_keeps_the_watch_alive_only_from_its_start() {
        let (mut catalog, mut tracker) = Catalog::watched();
        let reading = Reading {
            ended: catalog.now + Duration::from_secs(1),
            ..catalog.reading(false)
        };
        let started = reading.started;
        tracker.record(reading);
        assert_eq!(tracker.generation.alive_until, started + LIFETIME);
    }

    #[test]
    fn long_lists_are_read_seldom_and_a_move_in_between_is_a_change() {
        let (mut catalog, mut tracker) = Catalog::watched();
        catalog.failing = vec![("web", "x".repeat(4000)); 250];
        for _ in 0..20 {
            catalog.write_check();
            assert!(catalog.poll(&mut tracker));
        }
        assert_eq!(catalog.lists_read, 2);
    }

    #[test]
    fn constant_change_pauses_the_watch_and_its_polling_until_it_ends() {
        let (mut catalog, mut tracker) = Catalog::watched();
        let churn = |catalog: &mut Catalog, tracker: &mut Tracker, seconds| {
            let (end, mut readings) = (catalog.now + Duration::from_secs(seconds), 0);
            while catalog.now < end {
                catalog.write_service();
                catalog.poll(tracker);
                assert_eq!(tracker.blocking_index(catalog.now), None);
                readings += 1;
            }
            readings
        };
        churn(&mut catalog, &mut tracker, 3);
        assert!(churn(&mut catalog, &mut tracker, 60) <= 120);
        assert_eq!(tracker.generation(), None);

        let calm_from = catalog.now;
        while tracker.generation().is_none() {
            catalog.poll(&mut tracker);
            assert!(catalog.now < calm_from + Duration::from_secs(2));
        }
        assert_eq!(
            tracker.blocking_index(calm_from + QUIET),
            Some(catalog.indexes.latest())
        );
    }
}
