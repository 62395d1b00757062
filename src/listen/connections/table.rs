//! The open connections under one set of caps, and which of them makes room.
//!
//! At a cap the newcomer still gets in, since refusing it would let idle connections lock everyone out. The address
//! with the most connections loses the one that has been idle longest.

use std::{
    collections::{HashMap, VecDeque},
    net::IpAddr,
    sync::Arc,
    time::Instant,
};

use parking_lot::Mutex;
use tokio::sync::Notify;
use tracing::warn;

use super::{StreamMemory, connection::Connection};
use crate::{policy::AccessList, throttle::LogThrottle};

/// Clients outside the allow list are kept only to be refused. They share this cap, and displace nobody else.
const UNLISTED_CONNECTIONS: usize = 16;
/// Accepting waits while this many aborted connections still hold their descriptors.
const MAX_ABORTED: usize = 8;

#[derive(Default)]
pub struct Caps {
    pub allow: AccessList,
    pub connections: usize,
    pub per_client: usize,
}

/// How many displaced connections may finish their queries. Beyond that, the oldest is aborted.
const fn max_closing(cap: usize) -> usize {
    cap / 8 + 4
}

/// The most connections that can be open besides those that count towards this cap.
pub(super) const fn beyond_cap(cap: usize) -> usize {
    max_closing(cap) + MAX_ABORTED + UNLISTED_CONNECTIONS
}

#[derive(Default)]
struct ConnectionTable {
    caps: Caps,
    open: HashMap<Option<IpAddr>, Vec<Arc<Connection>>>,
    /// How many of those are in the allow list.
    listed: usize,
    closing: VecDeque<Arc<Connection>>,
    aborted: usize,
    warnings: LogThrottle,
}

impl ConnectionTable {
    fn admit(&mut self, name: &str, address: IpAddr) -> Arc<Connection> {
        let client = Some(address).filter(|&address| self.caps.allow.contains(address));
        // Twice, so that the count comes down to a cap that a reload has lowered.
        for _ in 0..2 {
            let Some(displaced) = self.displaced_by(name, client) else {
                break;
            };
            self.remove_open(&displaced);
            displaced.closing.cancel();
            self.closing.push_back(displaced);
        }
        while self.closing.len() > max_closing(self.caps.connections) {
            self.closing
                .pop_front()
                .inspect(|oldest| oldest.aborted.cancel());
            self.aborted += 1;
        }
        let connection = Connection::new(client);
        self.open
            .entry(client)
            .or_default()
            .push(connection.clone());
        self.listed += usize::from(client.is_some());
        connection
    }

    fn displaced_by(&mut self, name: &str, client: Option<IpAddr>) -> Option<Arc<Connection>> {
        let Caps {
            connections: cap,
            per_client,
            ..
        } = self.caps;
        let own_cap = if client.is_some() {
            per_client
        } else {
            UNLISTED_CONNECTIONS
        };
        if let Some(own) = self.open.get(&client).filter(|own| own.len() >= own_cap) {
            return idle_longest(own.iter());
        }
        if client.is_none() || self.listed < cap {
            return None;
        }
        self.warn(
            name,
            format_args!("at the cap of {cap} connections; closing those idle longest"),
        );
        let listed = self
            .open
            .iter()
            .filter(|(client, _)| client.is_some())
            .map(|(_, connections)| connections);
        let most = listed.clone().map(Vec::len).max()?;
        idle_longest(
            listed
                .filter(|connections| connections.len() == most)
                .flatten(),
        )
    }

    /// False if it has been displaced.
    fn remove_open(&mut self, connection: &Arc<Connection>) -> bool {
        let Some(own) = self.open.get_mut(&connection.client) else {
            return false;
        };
        let Some(position) = own.iter().position(|open| Arc::ptr_eq(open, connection)) else {
            return false;
        };
        own.swap_remove(position);
        if own.is_empty() {
            self.open.remove(&connection.client);
        }
        self.listed -= usize::from(connection.client.is_some());
        true
    }

    fn warn(&mut self, name: &str, message: std::fmt::Arguments) {
        if self.warnings.allows(Instant::now()) {
            warn!("{name} listener: {message}");
        }
    }
}

fn idle_longest<'a>(
    connections: impl Iterator<Item = &'a Arc<Connection>>,
) -> Option<Arc<Connection>> {
    connections
        .min_by_key(|connection| connection.last_active())
        .cloned()
}

/// What a limiter shares with its permits.
pub(super) struct SharedTable {
    name: &'static str,
    pub memory: Arc<StreamMemory>,
    table: Mutex<ConnectionTable>,
    aborted_one_ended: Notify,
}

impl SharedTable {
    pub fn new(name: &'static str, memory: Arc<StreamMemory>) -> Self {
        Self {
            name,
            memory,
            table: Mutex::default(),
            aborted_one_ended: Notify::new(),
        }
    }

    pub fn set_caps(&self, caps: Caps) {
        self.table.lock().caps = caps;
    }

    pub fn warn(&self, message: std::fmt::Arguments) {
        self.table.lock().warn(self.name, message);
    }

    pub async fn wait_for_room(&self) {
        loop {
            let ended = self.aborted_one_ended.notified();
            if self.table.lock().aborted < MAX_ABORTED {
                return;
            }
            ended.await;
        }
    }

    pub fn admit(&self, address: IpAddr) -> Arc<Connection> {
        let connection = self.table.lock().admit(self.name, address);
        self.memory.add(&connection);
        connection
    }

    pub fn release(&self, connection: &Arc<Connection>) {
        self.memory.remove(connection);
        let mut table = self.table.lock();
        if table.remove_open(connection) {
            return;
        }
        match table
            .closing
            .iter()
            .position(|closing| Arc::ptr_eq(closing, connection))
        {
            Some(position) => drop(table.closing.remove(position)),
            None => {
                table.aborted -= 1;
                self.aborted_one_ended.notify_waiters();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_address_with_the_most_connections_makes_room_and_few_stay_closing() {
        let allow = AccessList::new(&["10.0.0.0/8".parse().unwrap()]);
        let mut table = ConnectionTable {
            caps: Caps {
                allow,
                connections: 4,
                per_client: 4,
            },
            ..ConnectionTable::default()
        };
        let modest = table.admit("test", [10, 0, 0, 1].into());
        let greedy: Vec<_> = (0..10)
            .map(|_| table.admit("test", [10, 0, 0, 2].into()))
            .collect();
        let count =
            |is: fn(&Connection) -> bool| greedy.iter().filter(|connection| is(connection)).count();
        assert!(!modest.closing.is_cancelled());
        assert_eq!(
            (
                count(|it| it.closing.is_cancelled()),
                count(|it| it.aborted.is_cancelled())
            ),
            (7, 3)
        );
    }
}
