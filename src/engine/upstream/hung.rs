//! Questions that have hung on some worker, so that all the workers stop asking them at the same time.
//!
//! This ends a forwarding loop that strips the trail. A query that comes back may land on another worker and start a
//! flight there, whose later resends would start new flights as the old ones end, for ever.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use super::request::FlightRequest;

/// A collision only lets a loop live for one more deadline, so the table can be small.
const CELLS: usize = 2048;
/// The longest hedge delay. A flight this old has hung, rather than met one late backend.
const HUNG_AFTER: Duration = Duration::from_millis(200);
/// Milliseconds for 34 years.
const TIME_MASK: u64 = (1 << 40) - 1;

pub(in crate::engine) struct HungQuestions {
    epoch: Instant,
    /// Part of a question's hash, and the deadline of its first hung flight in milliseconds since `epoch`.
    cells: Box<[AtomicU64]>,
}

impl HungQuestions {
    pub fn new(epoch: Instant) -> Self {
        Self {
            epoch,
            cells: (0..CELLS).map(|_| AtomicU64::new(0)).collect(),
        }
    }

    fn cell(&self, request: &FlightRequest) -> (&AtomicU64, u64) {
        let hash = request.lookup.hash();
        (&self.cells[hash as usize % CELLS], hash & !TIME_MASK)
    }

    /// When the hang that this flight overlaps stops allowing attempts: a quarter of a deadline before it ends.
    fn cutoff(&self, request: &FlightRequest) -> Option<Instant> {
        let (cell, tag) = self.cell(request);
        let entry = cell.load(Relaxed);
        let ends = self.epoch + Duration::from_millis(entry & TIME_MASK);
        if entry & !TIME_MASK != tag || request.started >= ends {
            return None;
        }
        ends.checked_sub((request.deadline - request.started) / 4)
    }

    /// Whether the flight may make another attempt. Its first hedges and retries are always allowed.
    pub(super) fn allows_extra_attempt(&self, request: &FlightRequest, now: Instant) -> bool {
        if now < request.started + HUNG_AFTER {
            return true;
        }
        if let Some(cutoff) = self.cutoff(request) {
            return now < cutoff;
        }
        let (cell, tag) = self.cell(request);
        let deadline = (request.deadline - self.epoch).as_millis() as u64;
        cell.store(tag | deadline & TIME_MASK, Relaxed);
        true
    }

    /// Forgets the hang if a flight's end shows that the question does not hang: an answer, or an early error.
    pub(super) fn flight_ended(&self, request: &FlightRequest, answered: bool, now: Instant) {
        if now >= request.started + HUNG_AFTER
            && self
                .cutoff(request)
                .is_some_and(|cutoff| answered || now < cutoff)
        {
            self.cell(request).0.store(0, Relaxed);
        }
    }
}
