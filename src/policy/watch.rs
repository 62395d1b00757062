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
    /// The servers' own.
    pub datacenter: String,
    /// Bounds what wakes no watch, such as an ACL change.
    pub max_age: Duration,
    pub servers: Vec<WatchedServer>,
    /// When a watch on the whole catalog last woke.
    pub catalog_woke: Option<Instant>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct WatchedServer {
    /// That of its DNS.
    pub address: SocketAddr,
    /// A doubt ends all of a server's watches, so none that began before this counts.
    pub alive_since: Instant,
    /// The server is not known to be alive after this.
    pub alive_until: Instant,
    /// While its whole catalog is watched: since when that has not moved.
    pub still_since: Option<Instant>,
}

impl Watch {
    /// For how long servers may disagree after a change. A follower hears of one up to 100 ms after its leader, and
    /// this allows for a busy one.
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
