//! The stored answers of all the workers, in shards that each have a lock. A subject lies wholly in one shard.

use std::{
    sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
    time::{Duration, Instant},
};

use parking_lot::{Mutex, MutexGuard};

use super::{entry::Entry, shard::Shard, stored::Stored};
use crate::engine::stats::CacheStats;

/// Workers rarely meet at a lock with several times as many shards as a large host has cores.
const MAX_SHARDS: usize = 64;
/// Smaller shards could not hold every spelling of a few of the largest services.
const MIN_SHARD_BYTES: u64 = 4 << 20;

pub(in crate::engine) struct Shards {
    shards: Box<[Mutex<Shard>]>,
    /// How many shards are used, a power of two. The number changes only while all are locked.
    in_use: AtomicUsize,
    capacity: AtomicU64,
    epoch: Instant,
    /// The time of the last flush, in nanoseconds since `epoch` plus one; zero if there was none.
    flushed: AtomicU64,
    /// Saved answers are still being loaded, so any name may yet turn out to have had records.
    is_loading: AtomicBool,
}

fn shard_index(subject: u64, in_use: usize) -> usize {
    (subject >> 32) as usize & (in_use - 1)
}

impl Shards {
    /// The shards have no room until [`Shards::resize`].
    pub fn new(epoch: Instant) -> Self {
        Self {
            shards: (0..MAX_SHARDS).map(|_| Mutex::default()).collect(),
            in_use: AtomicUsize::new(1),
            capacity: AtomicU64::new(0),
            epoch,
            flushed: AtomicU64::new(0),
            is_loading: AtomicBool::new(false),
        }
    }

    pub(super) fn resize(&self, bytes: u64) {
        let mut shards: Vec<_> = self.shards.iter().map(Mutex::lock).collect();
        self.capacity.store(bytes, Relaxed);
        let count = 1
            << (bytes / MIN_SHARD_BYTES)
                .clamp(1, MAX_SHARDS as u64)
                .ilog2();
        if self.in_use.swap(count, Relaxed) != count {
            let previous: Vec<_> = shards
                .iter_mut()
                .map(|shard| std::mem::take(&mut **shard))
                .collect();
            for (subject, entry) in previous.into_iter().flat_map(Shard::into_entries) {
                shards[shard_index(subject, count)].adopt(subject, entry);
            }
        }
        for shard in &mut shards[..count] {
            shard.set_capacity(bytes / count as u64);
        }
    }

    pub(super) fn lock(&self, subject: u64) -> MutexGuard<'_, Shard> {
        loop {
            let in_use = self.in_use.load(Relaxed);
            let shard = self.shards[shard_index(subject, in_use)].lock();
            if self.in_use.load(Relaxed) == in_use {
                return shard;
            }
        }
    }

    /// Each shard is locked as the iterator reaches it.
    pub(super) fn each(&self) -> impl Iterator<Item = MutexGuard<'_, Shard>> {
        self.shards.iter().map(Mutex::lock)
    }

    pub(super) fn remove_where(&self, mut is_unwanted: impl FnMut(&Entry, &Stored) -> bool) {
        // A resize between two shards could move an entry behind the sweep.
        let mut swept = 0;
        while swept != self.in_use.load(Relaxed) {
            swept = self.in_use.load(Relaxed);
            for mut shard in self.each() {
                shard.remove_where(&mut is_unwanted);
            }
        }
    }

    /// From now on, no answer is stored whose query has been sent already.
    pub(super) fn note_flush(&self, now: Instant) {
        self.flushed
            .fetch_max((now - self.epoch).as_nanos() as u64 + 1, Relaxed);
    }

    pub(super) fn flushed_since(&self, then: Instant) -> bool {
        let flushed = self.flushed.load(Relaxed);
        flushed != 0 && self.epoch + Duration::from_nanos(flushed) > then
    }

    pub(super) fn set_loading(&self, is_loading: bool) {
        self.is_loading.store(is_loading, Relaxed);
    }

    pub(super) fn is_loading(&self) -> bool {
        self.is_loading.load(Relaxed)
    }

    pub(super) fn stats(&self) -> CacheStats {
        let mut stats = CacheStats {
            capacity_bytes: self.capacity.load(Relaxed),
            ..CacheStats::default()
        };
        for shard in self.each() {
            stats.names += shard.names();
            stats.bytes += shard.bytes();
        }
        stats
    }
}
