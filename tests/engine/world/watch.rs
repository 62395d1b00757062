//! A model of the watch on Consul's catalog, which hands the engine its generations.

use std::time::{Duration, Instant};

use dnsgate::policy::Watch;

use crate::fixture::backend_address;

/// The longest time from a change to the wake-up of a working watch.
pub const LONGEST_WAKE_UP: Duration = Duration::from_millis(80);
pub const HEARTBEAT: Duration = Duration::from_millis(500);
pub const MAX_AGE: Duration = Duration::from_secs(5);
const ALIVE_FOR: Duration = Duration::from_millis(1500);

pub struct Watcher {
    pub server: usize,
    /// It hears nothing, and does not know.
    pub is_deaf: bool,
    /// When it last missed a change.
    pub missed: Option<Instant>,
    generation: Option<Watch>,
}

impl Watcher {
    pub fn new(server: usize) -> Self {
        Self {
            server,
            is_deaf: false,
            missed: None,
            generation: None,
        }
    }

    /// The server has replied. A change, or a change that may have been missed, starts a generation.
    pub fn heard(&mut self, has_changed: bool, now: Instant) -> Watch {
        let is_unbroken =
            |watch: &Watch| !has_changed && self.missed.is_none_or(|at| at < watch.unchanged_since);
        let unchanged_since = self
            .generation
            .take()
            .filter(is_unbroken)
            .map_or(now, |watch| watch.unchanged_since);
        let watch = Watch {
            server: backend_address(self.server),
            datacenter: "dc1".into(),
            unchanged_since,
            doubted_until: unchanged_since,
            alive_until: now + ALIVE_FOR,
            max_age: MAX_AGE,
        };
        self.generation.insert(watch).clone()
    }
}
