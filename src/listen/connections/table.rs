//! The open connections under one set of caps, and which of them makes room.
//!
//! At a cap the newcomer still gets in, since refusing it would let idle connections lock everyone out. The address
//! with the most connections loses the one that has been idle longest. A displaced connection may finish
//! its queries, but when too many are closing, the oldest is aborted.

use std::{
    collections::{HashMap, VecDeque},
    net::IpAddr,
    sync::Arc,
    time::Instant,
};

use tracing::warn;

use super::connection::Connection;
use crate::{policy::AccessList, throttle::LogThrottle};

/// Clients outside the allow list are kept only to be refused. They share this cap, and displace nobody else.
const UNLISTED_CONNECTIONS: usize = 16;
/// Accepting waits while this many aborted connections still hold their descriptors.
const MAX_ABORTED: usize = 8;

#[derive(Default)]
pub(in crate::listen) struct Caps {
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

/// Where the table had a connection that has ended.
#[derive(PartialEq, Eq)]
pub(super) enum ConnectionStage {
    Open,
    Closing,
    Aborted,
}

#[derive(Default)]
pub(super) struct ConnectionTable {
    /// The kind of listener, for the log.
    name: &'static str,
    pub caps: Caps,
    /// By [`Connection::client`].
    open: HashMap<Option<IpAddr>, Vec<Arc<Connection>>>,
    /// How many open connections are from clients in the allow list.
    listed: usize,
    /// Displaced connections, oldest first.
    closing: VecDeque<Arc<Connection>>,
    /// How many displaced connections have been aborted and have not yet ended.
    aborted: usize,
    warnings: LogThrottle,
}

impl ConnectionTable {
    pub fn new(name: &'static str) -> Self {
        Self {
            name,
            ..Self::default()
        }
    }

    pub fn has_room(&self) -> bool {
        self.aborted < MAX_ABORTED
    }

    pub fn admit(&mut self, address: IpAddr) -> Arc<Connection> {
        let client = if self.caps.allow.contains(address) {
            Some(address)
        } else {
            None
        };
        // First, so that it counts as idle since before anything that follows from making room.
        let connection = Connection::new(client);
        // Twice, so that the count comes down to a cap that a reload has lowered.
        for _ in 0..2 {
            let Some(displaced) = self.displaced_by(client) else {
                break;
            };
            self.remove_open(&displaced);
            displaced.closing.cancel();
            self.closing.push_back(displaced);
        }
        while self.closing.len() > max_closing(self.caps.connections)
            && let Some(oldest) = self.closing.pop_front()
        {
            oldest.aborted.cancel();
            self.aborted += 1;
        }
        self.open
            .entry(client)
            .or_default()
            .push(connection.clone());
        self.listed += usize::from(client.is_some());
        connection
    }

    pub fn remove(&mut self, connection: &Arc<Connection>) -> ConnectionStage {
        if self.remove_open(connection) {
            return ConnectionStage::Open;
        }
        let is_same = |closing| Arc::ptr_eq(closing, connection);
        if let Some(position) = self.closing.iter().position(is_same) {
            self.closing.remove(position);
            return ConnectionStage::Closing;
        }
        self.aborted -= 1;
        ConnectionStage::Aborted
    }

    /// The connection that must close if `client` opens another.
    fn displaced_by(&mut self, client: Option<IpAddr>) -> Option<Arc<Connection>> {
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
        if let Some(own) = self.open.get(&client)
            && own.len() >= own_cap
        {
            return idle_longest(own.iter());
        }
        if client.is_none() || self.listed < cap {
            return None;
        }
        self.warn(format_args!(
            "at the cap of {cap} connections; closing those idle longest"
        ));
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

    /// False if the connection had been displaced, and so was not among the open ones.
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

    pub fn warn(&mut self, message: std::fmt::Arguments) {
        if self.warnings.allows(Instant::now()) {
            warn!("{} listener: {message}", self.name);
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
        let modest = table.admit([10, 0, 0, 1].into());
        let greedy: Vec<_> = (0..10).map(|_| table.admit([10, 0, 0, 2].into())).collect();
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
