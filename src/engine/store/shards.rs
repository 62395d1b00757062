//! The stored answers of all the workers, in shards that each have a lock.
//!
//! The eviction policy (quick_cache's) keeps names that were asked again ahead of any flood of new ones.

use std::{
    sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    time::{Duration, Instant},
};

use parking_lot::{Mutex, MutexGuard};
use quick_cache::{Weighter, unsync};

use super::entry::{Entry, NewAnswer, Placement};
use crate::engine::stats::CacheStats;

/// Workers rarely meet at a lock with several times as many shards as a large host has cores.
const MAX_SHARDS: usize = 64;
/// Smaller shards could not hold a few of the largest answers.
const MIN_SHARD_BYTES: u64 = 1 << 20;

#[derive(Clone)]
struct Bytes;

impl Weighter<u64, Entry> for Bytes {
    fn weight(&self, _: &u64, entry: &Entry) -> u64 {
        entry.weight()
    }
}

type Shard = unsync::Cache<u64, Entry, Bytes, foldhash::fast::FixedState>;

/// Keyed by a keyed hash of zone, name and subnet. Every read checks the question itself.
pub(in crate::engine) struct Shards {
    shards: Box<[Mutex<Shard>]>,
    /// How many of them are used, a power of two. It changes only while all are locked.
    in_use: AtomicUsize,
    capacity: AtomicU64,
    epoch: Instant,
    /// The time of the last flush, in nanoseconds since `epoch` plus one; zero if there was none.
    flushed: AtomicU64,
}

fn new_shard(capacity: u64) -> Shard {
    Shard::with(capacity, Bytes, Default::default(), Default::default())
}

fn shard_index(name_hash: u64, in_use: usize) -> usize {
    (name_hash >> 32) as usize & (in_use - 1)
}

impl Shards {
    /// With no room until [`Shards::resize`].
    pub fn new(epoch: Instant) -> Self {
        let shards = (0..MAX_SHARDS).map(|_| Mutex::new(new_shard(0))).collect();
        Self {
            shards,
            in_use: AtomicUsize::new(1),
            capacity: AtomicU64::new(0),
            epoch,
            flushed: AtomicU64::new(0),
        }
    }

    pub(super) fn resize(&self, bytes: u64) {
        let mut shards: Vec<_> = self.shards.iter().map(Mutex::lock).collect();
        self.capacity.store(bytes, Relaxed);
        let count = 1
            << (bytes / MIN_SHARD_BYTES)
                .clamp(1, MAX_SHARDS as u64)
                .ilog2();
        let share = bytes / count as u64;
        if self.in_use.swap(count, Relaxed) == count {
            return shards[..count]
                .iter_mut()
                .for_each(|shard| shard.set_capacity(share));
        }
        let previous: Vec<_> = shards
            .iter_mut()
            .map(|shard| std::mem::replace(&mut **shard, new_shard(share)))
            .collect();
        for mut shard in previous {
            for (name_hash, entry) in shard.drain() {
                shards[shard_index(name_hash, count)].insert(name_hash, entry);
            }
        }
    }

    fn lock(&self, name_hash: u64) -> MutexGuard<'_, Shard> {
        loop {
            let in_use = self.in_use.load(Relaxed);
            let shard = self.shards[shard_index(name_hash, in_use)].lock();
            if self.in_use.load(Relaxed) == in_use {
                return shard;
            }
        }
    }

    /// Runs `visit` under the shard's lock, and counts that as a use of the name.
    pub(super) fn with<R>(
        &self,
        name_hash: u64,
        visit: impl FnOnce(&mut Entry) -> Option<R>,
    ) -> Option<R> {
        let mut shard = self.lock(name_hash);
        let mut entry = shard.get_mut(&name_hash)?;
        visit(&mut entry)
    }

    /// Runs `visit` under the shard's lock.
    pub(super) fn peek<R>(
        &self,
        name_hash: u64,
        visit: impl FnOnce(&Entry) -> Option<R>,
    ) -> Option<R> {
        visit(self.lock(name_hash).peek(&name_hash)?)
    }

    /// False if it was not stored.
    pub(super) fn store(&self, name_hash: u64, new: &NewAnswer<'_>) -> bool {
        let mut shard = self.lock(name_hash);
        // Checked under the lock, which a flush takes after it has set the time.
        if self.flushed_since(new.provenance.origin.sent) {
            return false;
        }
        let mut grown = match shard.peek_mut(&name_hash) {
            Some(mut entry) => match entry.place(new) {
                Placement::Done => return true,
                Placement::Refused => return false,
                Placement::NeedsRoom => std::mem::take(&mut *entry),
            },
            None if new.only_to_replace => return false,
            None => Entry::default(),
        };
        // An entry that grows goes through `insert`, which is what enforces the capacity.
        grown.add(new);
        shard.insert(name_hash, grown);
        true
    }

    /// Copies of the entries that are wanted, made one shard at a time as the iterator advances.
    pub(super) fn copies(&self, wanted: impl Fn(&Entry) -> bool) -> impl Iterator<Item = Entry> {
        self.shards.iter().flat_map(move |shard| {
            shard
                .lock()
                .iter()
                .map(|(_, entry)| entry)
                .filter(|entry| wanted(entry))
                .cloned()
                .collect::<Vec<_>>()
        })
    }

    /// Drops the entries that are unwanted, and refuses every answer whose query has been sent already.
    pub(super) fn flush(&self, unwanted: impl Fn(&Entry) -> bool, now: Instant) {
        self.flushed
            .fetch_max((now - self.epoch).as_nanos() as u64 + 1, Relaxed);
        // A resize between two shards could move an entry behind the sweep.
        let mut swept = 0;
        while swept != self.in_use.load(Relaxed) {
            swept = self.in_use.load(Relaxed);
            self.shards
                .iter()
                .for_each(|shard| shard.lock().retain(|_, entry| !unwanted(entry)));
        }
    }

    pub(super) fn flushed_since(&self, then: Instant) -> bool {
        let flushed = self.flushed.load(Relaxed);
        flushed != 0 && self.epoch + Duration::from_nanos(flushed) > then
    }

    pub(super) fn stats(&self) -> CacheStats {
        let mut stats = CacheStats {
            capacity_bytes: self.capacity.load(Relaxed),
            ..CacheStats::default()
        };
        for shard in &self.shards {
            let shard = shard.lock();
            stats.names += shard.len() as u64;
            stats.bytes += shard.weight();
        }
        stats
    }
}
