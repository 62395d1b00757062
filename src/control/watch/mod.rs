//! Watches Consul's catalog, so that the workers can reuse a server's answers until it changes.
//!
//! One task for each [`agent`] finds its [`role`], and on request follows its catalog through each [`generation`].
//! The [`selection`] picks a server for each zone and tells the workers. Zones share the agents, and a reload keeps
//! them.

mod agent;
mod generation;
mod report;
mod role;
mod selection;

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use tokio::{sync::watch, task::JoinSet};

pub use report::{WatchReport, WatchReports};
use selection::Selection;

use crate::{
    config::{Config, ZoneConfig},
    consul::Client,
    policy::{DomainName, Policy},
    worker::Handle,
};

/// Of `watch_max_age`. The rest is for the lookup that follows, so that a change shows within the whole.
const REUSED_PART: f64 = 0.95;

/// The zones to watch, with their tokens and certificates already read.
pub struct Plan {
    zones: Vec<ZonePlan>,
}

#[derive(Clone)]
struct ZonePlan {
    name: DomainName,
    client: Client,
    max_age: Duration,
    max_lag: Duration,
}

impl Plan {
    /// Reads tokens and certificates, and sends nothing.
    pub fn new(config: &Config) -> anyhow::Result<Self> {
        let plan = |zone: &ZoneConfig| {
            let consul = zone.api().filter(|consul| consul.watch)?;
            let (name, max_age, max_lag) = (
                zone.name.clone(),
                consul.watch_max_age.mul_f64(REUSED_PART),
                consul.max_lag,
            );
            let client = Client::new(consul).with_context(|| format!("zone {name}"));
            Some(client.map(|client| ZonePlan {
                name,
                client,
                max_age,
                max_lag,
            }))
        };
        Ok(Self {
            zones: config
                .zones
                .iter()
                .filter_map(plan)
                .collect::<anyhow::Result<_>>()?,
        })
    }
}

/// Keeps the watches until it is dropped.
pub struct Watcher {
    plan: Arc<Plan>,
    input: watch::Sender<Option<(Arc<Plan>, Arc<Policy>)>>,
    reports: watch::Receiver<WatchReports>,
    _task: JoinSet<()>,
}

impl Watcher {
    /// Nothing is watched until [`Watcher::set_policy`] names the backends.
    pub fn start(plan: Plan, workers: Handle) -> Self {
        let (input, inputs) = watch::channel(None);
        let (publish, reports) = watch::channel(WatchReports::default());
        let mut task = JoinSet::new();
        task.spawn(Selection::new(workers, publish).run(inputs));
        Self {
            plan: Arc::new(plan),
            input,
            reports,
            _task: task,
        }
    }

    /// Takes effect with the next policy.
    pub fn set_plan(&mut self, plan: Plan) {
        self.plan = Arc::new(plan);
    }

    /// The policy says which backends are good, and which are drained.
    pub fn set_policy(&self, policy: Arc<Policy>) {
        self.input.send_replace(Some((self.plan.clone(), policy)));
    }

    /// One report for each zone with `watch = true`.
    pub fn reports(&self) -> watch::Receiver<WatchReports> {
        self.reports.clone()
    }
}
