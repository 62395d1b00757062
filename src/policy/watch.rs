//! What the watch on Consul's catalog tells the workers.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use super::DomainName;

/// The servers that a zone watches. A worker gets a new value whenever any part of it changes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Watch {
    /// The datacenter that the servers are in.
    pub datacenter: String,
    /// How long a watched answer may be kept, since some changes, such as to an ACL, wake no watch.
    pub max_age: Duration,
    pub servers: Vec<WatchedServer>,
    /// When a watch on the whole catalog last woke.
    pub catalog_woke: Option<Instant>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct WatchedServer {
    /// The server's DNS address.
    pub address: SocketAddr,
    /// Any doubt that the server is alive ends all its watches, so a watch that began before this time does not count.
    pub alive_since: Instant,
    /// The server is not known to be alive after this time.
    pub alive_until: Instant,
    /// Since when the server's catalog has not changed. `None` unless the whole catalog is watched.
    pub still_since: Option<Instant>,
}

impl Watch {
    /// For how long servers may disagree after a change. A follower hears of a change up to 100 ms after its leader,
    /// and the rest allows for a busy follower.
    pub const FOLLOWER_DELAY: Duration = Duration::from_millis(250);

    pub fn living_server(&self, address: SocketAddr, now: Instant) -> Option<&WatchedServer> {
        self.servers
            .iter()
            .find(|server| server.address == address && now < server.alive_until)
    }
}

/// What has happened to the watch on one service.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ServiceNews {
    pub zone: DomainName,
    /// In lower case.
    pub service: Arc<str>,
    pub server: SocketAddr,
    pub event: ServiceEvent,
    pub at: Instant,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ServiceEvent {
    /// From now on, every change of the service wakes the watch.
    Began,
    /// The service has changed, or may have. The watch goes on.
    Woke,
    Ended,
}
