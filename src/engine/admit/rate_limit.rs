//! A per-client rate limit in fixed memory: the generic cell rate algorithm over a hashed table.

use std::{
    hash::BuildHasher,
    net::IpAddr,
    sync::{
        OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

use foldhash::quality::FixedState;

use crate::policy::RateLimit;

/// With two cells a client, a few thousand busy clients rarely share both.
const CELLS: usize = 1 << 16;

pub(super) struct RateLimiter {
    epoch: Instant,
    hasher: FixedState,
    /// When each cell will have paid off its queries, in nanoseconds since `epoch`. Allocated on first use.
    cells: OnceLock<Box<[AtomicU64]>>,
}

impl RateLimiter {
    pub fn new(epoch: Instant, seed: u64) -> Self {
        Self {
            epoch,
            hasher: FixedState::with_seed(seed),
            cells: OnceLock::new(),
        }
    }

    /// Each client has two cells and is judged by the emptier, so it rarely suffers for sharing one.
    pub fn admits(&self, limit: &RateLimit, client: IpAddr, now: Instant) -> bool {
        if limit.exempt.contains(client) {
            return true;
        }
        let hash = match client.to_canonical() {
            IpAddr::V4(ip) => self.hasher.hash_one(ip),
            IpAddr::V6(ip) => self.hasher.hash_one(ip.to_bits() >> 64),
        };
        let cells = self
            .cells
            .get_or_init(|| (0..CELLS).map(|_| AtomicU64::new(0)).collect());
        let cells = [hash, hash >> 32].map(|hash| &cells[hash as usize % CELLS]);
        let now = (now - self.epoch).as_nanos() as u64;
        let cost = 1_000_000_000 / u64::from(limit.queries_per_second.max(1));
        let paid_off = cells[0].load(Relaxed).min(cells[1].load(Relaxed)).max(now) + cost;
        if paid_off - now > cost * u64::from(limit.burst.max(1)) {
            return false;
        }
        for cell in cells {
            cell.fetch_max(paid_off, Relaxed);
        }
        true
    }
}
