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

    /// Whether the flight may make another attempt. Once a question has stalled, the flights that overlap the
    /// first may do so only until the last quarter of that one's time.
    pub fn allows_extra_attempt(&self, flight: &Flight, now: Instant) -> bool {
        let (cell, tag) = self.cell(flight);
        let entry = cell.load(Relaxed);
        let ends = self.epoch + Duration::from_millis(entry & TIME_MASK);
        if entry & !TIME_MASK == tag && flight.started < ends {
            return now + (flight.deadline - flight.started) / 4 < ends;
        }
        if now >= flight.started + STALLED_AFTER {
            cell.store(tag | (flight.deadline - self.epoch).as_millis() as u64 & TIME_MASK, Relaxed);
        }
        true
    }

    /// Forgets the stall of a question that has been answered after all.
    pub fn answered(&self, flight: &Flight, now: Instant) {
        if now >= flight.started + STALLED_AFTER {
            let (cell, tag) = self.cell(flight);
            if cell.load(Relaxed) & !TIME_MASK == tag {
                cell.store(0, Relaxed);
            }
        }
    }
}
