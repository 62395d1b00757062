//! Questions that have hung on some worker, so that all the workers stop pressing them at the same time.
//!
//! This ends a forwarding loop that strips the trail. A query that comes back may land on another worker and start a
//! flight there, whose later resends would start new flights as the old ones end, for ever.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use super::flight::Flight;

const CELLS: usize = 2048;
/// A flight this old has hung, rather than met one late backend.
const STALLED_AFTER: Duration = Duration::from_millis(200);
const TIME_BITS: u32 = 40;
const TIME_MASK: u64 = (1 << TIME_BITS) - 1;

pub(super) struct Stalls {
    epoch: Instant,
    /// Part of a question's hash, and the deadline of its first stalled flight in milliseconds since `epoch`.
    cells: Box<[AtomicU64]>,
}

impl Stalls {
    pub fn new(epoch: Instant) -> Self {
        Self { epoch, cells: (0..CELLS).map(|_| AtomicU64::new(0)).collect() }
    }

    fn cell(&self, flight: &Flight) -> (&AtomicU64, u64) {
        let hash = flight.subject.hash();
        (&self.cells[hash as usize % CELLS], hash & !TIME_MASK)
    }

    /// When the stall that this flight overlaps stops allowing attempts: a quarter of a deadline before it ends.
    fn cutoff(&self, flight: &Flight) -> Option<Instant> {
        let (cell, tag) = self.cell(flight);
        let entry = Some(cell.load(Relaxed)).filter(|entry| entry & !TIME_MASK == tag)?;
        let ends = self.epoch + Duration::from_millis(entry & TIME_MASK);
        ends.checked_sub((flight.deadline - flight.started) / 4).filter(|_| flight.started < ends)
    }

    /// Whether the flight may make another attempt. Its first hedges and retries are always allowed.
    pub fn allows_extra_attempt(&self, flight: &Flight, now: Instant) -> bool {
        if now < flight.started + STALLED_AFTER {
            return true;
        }
        if let Some(cutoff) = self.cutoff(flight) {
            return now < cutoff;
        }
        let (cell, tag) = self.cell(flight);
        cell.store(tag | (flight.deadline - self.epoch).as_millis() as u64 & TIME_MASK, Relaxed);
        true
    }

    /// Forgets the stall if a flight's end shows that the question does not hang: an answer, or an early error.
    pub fn flight_ended(&self, flight: &Flight, answered: bool, now: Instant) {
        if now >= flight.started + STALLED_AFTER && self.cutoff(flight).is_some_and(|cutoff| answered || now < cutoff) {
            self.cell(flight).0.store(0, Relaxed);
        }
    }
}
