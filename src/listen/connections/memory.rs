//! One budget for the queries and unsent replies of all stream clients.
//!
//! - Past half of the budget, each connection gets few queries at a time.
//! - Past seven eighths, connections that hold more than their share are aborted, idle longest first, until the rest
//!   hold three quarters.
//! - Aborted connections take a moment to go. Past the whole budget meanwhile, a connection that holds more than one
//!   reply is aborted as it grows.

use std::{
    collections::{HashMap, HashSet},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;

use super::connection::Connection;
use crate::host::shortage::Resource;

/// The largest DNS message, and its query.
const ONE_REPLY: usize = 72 << 10;

#[derive(Default)]
struct Holders {
    all: HashMap<u64, Arc<Connection>>,
    /// The ids of the connections that are aborted, and not yet gone.
    leaving: HashSet<u64>,
}

#[derive(Default)]
pub struct StreamMemory {
    budget: AtomicUsize,
    used: AtomicUsize,
    holders: Mutex<Holders>,
}

impl StreamMemory {
    pub(in crate::listen) fn set_budget(&self, bytes: usize) {
        self.budget.store(bytes, Relaxed);
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    pub(super) fn is_tight(&self) -> bool {
        self.used() > self.eighths(4)
    }

    pub(super) fn add(&self, connection: &Arc<Connection>) {
        self.holders
            .lock()
            .all
            .insert(connection.id, connection.clone());
    }

    pub(super) fn remove(&self, connection: &Connection) {
        let mut holders = self.holders.lock();
        holders.all.remove(&connection.id);
        if holders.leaving.remove(&connection.id) {
            self.make_room(&mut holders);
        }
    }

    fn eighths(&self, count: usize) -> usize {
        self.budget.load(Relaxed) / 8 * count
    }

    fn grow(&self, connection: &Connection, bytes: usize) {
        let own = connection.bytes.fetch_add(bytes, Relaxed) + bytes;
        let used = self.used.fetch_add(bytes, Relaxed) + bytes;
        if used > self.eighths(7) {
            let mut holders = self.holders.lock();
            let some_were_leaving = !holders.leaving.is_empty();
            self.make_room(&mut holders);
            if some_were_leaving && used > self.eighths(8) && own > ONE_REPLY {
                holders.abort(connection);
            }
        }
    }

    fn shrink(&self, connection: &Connection, bytes: usize) {
        connection.bytes.fetch_sub(bytes, Relaxed);
        self.used.fetch_sub(bytes, Relaxed);
    }

    fn make_room(&self, holders: &mut Holders) {
        if !holders.leaving.is_empty() || self.used() <= self.eighths(7) {
            return;
        }
        let mut holdings = holders.holdings();
        holdings.sort_unstable_by_key(|holding| holding.last_active);
        let target = self.eighths(6);
        let share = target / holdings.len().max(1);
        let mut left: usize = holdings.iter().map(|holding| holding.bytes).sum();
        for holding in holdings {
            if left > target && holding.bytes > share {
                holders.abort(&holding.connection);
                left -= holding.bytes;
            }
        }
    }
}

/// A connection's figures at one moment. Other threads go on changing the connection's own, which would upset a sort.
struct Holding {
    connection: Arc<Connection>,
    last_active: u64,
    bytes: usize,
}

impl Holders {
    /// Leaves out the connections that hold nothing.
    fn holdings(&self) -> Vec<Holding> {
        let all = self.all.values().map(|connection| Holding {
            connection: connection.clone(),
            last_active: connection.last_active(),
            bytes: connection.bytes.load(Relaxed),
        });
        all.filter(|holding| holding.bytes > 0).collect()
    }

    fn abort(&mut self, connection: &Connection) {
        if self.all.contains_key(&connection.id) && self.leaving.insert(connection.id) {
            connection.aborted.cancel();
            Resource::StreamMemory.report("keep every connection open");
        }
    }
}

/// Bytes held for one connection. Dropping the charge gives them back.
pub struct Charge {
    memory: Arc<StreamMemory>,
    connection: Arc<Connection>,
    bytes: usize,
}

impl Charge {
    pub(super) fn new(memory: Arc<StreamMemory>, connection: Arc<Connection>) -> Self {
        Self {
            memory,
            connection,
            bytes: 0,
        }
    }

    pub fn set(&mut self, bytes: usize) {
        let before = std::mem::replace(&mut self.bytes, bytes);
        if bytes > before {
            self.memory.grow(&self.connection, bytes - before);
        } else if bytes < before {
            self.memory.shrink(&self.connection, before - bytes);
        }
    }

    pub fn add(&mut self, bytes: usize) {
        self.set(self.bytes + bytes);
    }

    /// Nothing more should be kept for an aborted connection.
    pub fn is_aborted(&self) -> bool {
        self.connection.aborted.is_cancelled()
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn last_active(&self) -> u64 {
        self.connection.last_active()
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn those_idle_longest_with_more_than_their_share_go_first_and_then_whoever_grows() {
        let memory = Arc::new(StreamMemory::default());
        memory.set_budget(800 << 10);
        let hold = |kib: usize| {
            let connection = Connection::new(None);
            memory.add(&connection);
            let mut charge = Charge::new(memory.clone(), connection);
            charge.set(kib << 10);
            charge
        };
        let mut charges = Vec::from([1, 300, 300].map(hold));
        assert!(!charges.iter().any(Charge::is_aborted));
        charges.extend([150, 60, 100].map(hold));
        let aborted: Vec<_> = charges.iter().map(Charge::is_aborted).collect();
        assert_eq!(aborted, [false, true, false, false, false, true]);
        drop(charges);
        assert_eq!(memory.used(), 0);
    }
}
