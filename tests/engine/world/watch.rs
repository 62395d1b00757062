//! A model of the watch on one server: each service that clients ask for, and the whole catalog while that is still.

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, Instant},
};

use dnsgate::{
    engine::Engine,
    policy::{DomainName, ServiceEvent, ServiceNews, Watch, WatchedServer},
};

use crate::fixture::backend_address;

/// The longest time from a change to the wake-up of a working watch.
pub const LONGEST_WAKE_UP: Duration = Duration::from_millis(80);
pub const HEARTBEAT: Duration = Duration::from_millis(500);
pub const MAX_AGE: Duration = Duration::from_secs(5);
const ALIVE_FOR: Duration = Duration::from_millis(1500);
const STILL_FOR: Duration = Duration::from_secs(2);

pub struct Watcher {
    pub server: usize,
    /// It hears nothing, and does not know.
    pub is_deaf: bool,
    /// When it last missed a change.
    pub missed: Option<Instant>,
    alive_since: Option<Instant>,
    last_move: Option<Instant>,
    catalog_woke: Option<Instant>,
    services: HashSet<Arc<str>>,
}

impl Watcher {
    pub fn new(server: usize) -> Self {
        Self {
            server,
            is_deaf: false,
            missed: None,
            alive_since: None,
            last_move: None,
            catalog_woke: None,
            services: HashSet::new(),
        }
    }

    /// The server has replied, perhaps that a service has changed.
    pub fn heard(&mut self, changed: Option<&str>, engine: &mut Engine, now: Instant) {
        if self.alive_since <= self.missed {
            self.alive_since = Some(now);
            self.services.clear();
        }
        let is_still =
            |last_move: Option<Instant>| last_move.is_none_or(|at| now >= at + STILL_FOR);
        if changed.is_some() && is_still(self.last_move.replace(now)) {
            self.catalog_woke = Some(now);
        }
        let (zone, address) = (
            "consul".parse::<DomainName>().unwrap(),
            backend_address(self.server),
        );
        let server = WatchedServer {
            address,
            alive_since: self.alive_since.unwrap(),
            alive_until: now + ALIVE_FOR,
            still_since: self
                .alive_since
                .max(self.last_move)
                .filter(|_| is_still(self.last_move)),
        };
        let watch = Watch {
            datacenter: "dc1".into(),
            max_age: MAX_AGE,
            servers: vec![server],
            catalog_woke: self.catalog_woke,
        };
        engine.set_watch(&zone, Some(Arc::new(watch)));

        let mut news = Vec::new();
        match changed {
            Some(service) if self.services.contains(service) => {
                news.push((service.into(), ServiceEvent::Woke))
            }
            Some(_) => {}
            None => {
                let demand = engine.store().survey_for_watch(now).demand;
                for unwatched in demand.into_iter().filter(|it| it.watched_on.is_none()) {
                    self.services.insert(unwatched.service.clone());
                    news.push((unwatched.service, ServiceEvent::Began));
                }
            }
        }
        for (service, event) in news {
            engine.handle_service_news(&ServiceNews {
                zone: zone.clone(),
                service,
                server: address,
                event,
                at: now,
            });
        }
    }
}
