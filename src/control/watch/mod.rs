//! Watches Consul's catalog, so that the workers can reuse a server's answers until they change.
//!
//! A *watch* is a blocking query on one good server. Its scope is one service ([`services`]), or the whole catalog
//! while that is still ([`pulse`]). The gateway never builds an answer from what it reads here: a watch only says that
//! what its server last answered is still true.
//!
//! Once a second the [`dealer`] takes from the store the services that clients ask for, and deals them over each
//! [`zone`]'s good servers by a stable hash. One task for each [`server`] checks its [`role`], holds as many watches as
//! its [`allowance`] lets it, and sends each wake-up straight to a worker. Zones share those tasks, and a reload keeps
//! them. Every doubt ends a watch, which costs only efficiency.

mod allowance;
mod dealer;
mod pulse;
mod report;
mod role;
mod server;
mod services;
mod zone;

use std::{sync::Arc, time::Duration};

use tokio::{sync::watch, task::JoinSet};

use self::dealer::Dealer;
pub use self::report::{WatchReport, WatchReports, WatchedOn};
use crate::{config::Config, control::health::ZoneReports, policy::DomainName, worker::Handle};

/// The part of `watch_max_age` for which an answer is reused. The rest is for the lookup that follows, so that a
/// change shows within the whole.
const REUSED_PART: f64 = 0.95;

/// The zones to watch.
struct WatchPlan {
    has_cache: bool,
    zones: Vec<ZoneWatchPlan>,
}

#[derive(Clone)]
struct ZoneWatchPlan {
    name: DomainName,
    max_age: Duration,
    max_lag: Duration,
}

impl WatchPlan {
    fn new(config: &Config) -> Self {
        let mut zones = Vec::new();
        for zone in &config.zones {
            let Some(api) = zone.api() else { continue };
            if !api.watch || zone.is_reverse() {
                continue;
            }
            zones.push(ZoneWatchPlan {
                name: zone.name.clone(),
                max_age: api.watch_max_age.mul_f64(REUSED_PART),
                max_lag: api.max_lag,
            });
        }
        Self {
            has_cache: config.cache.enabled,
            zones,
        }
    }
}

/// Keeps the watches until it is dropped.
pub struct Watcher {
    input: watch::Sender<Option<dealer::Input>>,
    reports: watch::Receiver<WatchReports>,
    _task: JoinSet<()>,
}

impl Watcher {
    /// Nothing is watched until [`Watcher::follow`] names the backends.
    pub fn start(workers: Handle) -> Self {
        let (input, inputs) = watch::channel(None);
        let (publish, reports) = watch::channel(WatchReports::default());
        let mut task = JoinSet::new();
        task.spawn(Dealer::new(workers, publish).run(inputs));
        Self {
            input,
            reports,
            _task: task,
        }
    }

    /// `zones` are the reports of `config`'s zones. They say which backends are good, and which are drained.
    pub fn follow(&self, config: &Config, zones: ZoneReports) {
        let plan = Arc::new(WatchPlan::new(config));
        self.input.send_replace(Some(dealer::Input { plan, zones }));
    }

    /// One report for each zone that has a watch.
    pub fn reports(&self) -> watch::Receiver<WatchReports> {
        self.reports.clone()
    }
}
