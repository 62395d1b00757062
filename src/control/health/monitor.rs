use std::{net::SocketAddr, sync::Arc, time::SystemTime};

use futures_util::future::join_all;
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{Instant, sleep_until},
};

use super::{BackendReport, Origin, Plan, ZoneReport, finding::Finding, plan::ZonePlan, probe, tracker::Tracker};
use crate::config::BackendSpec;

/// Probes every backend until it is dropped.
pub struct Monitor {
    reports: watch::Sender<Arc<Vec<ZoneReport>>>,
    tasks: JoinSet<()>,
}

impl Monitor {
    pub fn start(plan: Plan) -> Self {
        let mut monitor = Self { reports: watch::Sender::default(), tasks: JoinSet::new() };
        monitor.apply(plan);
        monitor
    }

    /// Switches to another plan. Backends that stay keep their verdicts.
    pub fn apply(&mut self, plan: Plan) {
        self.tasks = JoinSet::new();
        let old = self.reports.borrow().clone();
        let mut zones = Vec::new();
        for (slot, zone) in plan.zones.iter().enumerate() {
            let known = old.iter().filter(|old| old.name == zone.config.name).flat_map(|old| &old.backends);
            let mut backends = Vec::new();
            for address in addresses(zone) {
                let kept = known.clone().find(|backend| backend.address == address).cloned();
                self.tasks.spawn(follow(zone.clone(), address, self.reports.clone(), (slot, backends.len())));
                backends.push(kept.unwrap_or_else(|| report(address, Finding::unprobed())));
            }
            zones.push(ZoneReport { name: zone.config.name.clone(), backends, notes: Vec::new() });
        }
        self.reports.send_replace(Arc::new(zones));
    }

    /// The plan's zones, in order.
    pub fn reports(&self) -> watch::Receiver<Arc<Vec<ZoneReport>>> {
        self.reports.subscribe()
    }
}

/// One round with no daemon, writing nothing.
pub async fn survey(plan: Plan) -> Vec<ZoneReport> {
    join_all(plan.zones.iter().map(async |zone| {
        let backends = join_all(addresses(zone).map(async |address| report(address, examine(zone, address).await)));
        ZoneReport { name: zone.config.name.clone(), backends: backends.await, notes: Vec::new() }
    }))
    .await
}

fn addresses(zone: &ZonePlan) -> impl Iterator<Item = SocketAddr> {
    zone.config.backends.iter().filter_map(|spec| match spec {
        BackendSpec::Address { ip, port } => Some((*ip, port.unwrap_or(zone.config.kind.default_port())).into()),
        BackendSpec::Host { .. } => None,
    })
}

async fn examine(zone: &ZonePlan, address: SocketAddr) -> Finding {
    let outcome = probe::run(&zone.probes, address, zone.health.timeout).await;
    outcome.map_or_else(|failure| Finding::failed(&failure), |_| Finding::healthy())
}

fn report(address: SocketAddr, Finding { standing, cause, reason, remedy, .. }: Finding) -> BackendReport {
    let (origin, since) = (Origin::Configured, SystemTime::now());
    BackendReport { address, origin, standing, cause, reason, remedy, since, probe_latency: None, staleness: None }
}

async fn follow(
    zone: Arc<ZonePlan>,
    address: SocketAddr,
    reports: watch::Sender<Arc<Vec<ZoneReport>>>,
    at: (usize, usize),
) {
    let mut tracker = Tracker::new();
    loop {
        let started = Instant::now();
        tracker.observe(examine(&zone, address).await, &zone.health);
        reports.send_if_modified(|zones| {
            let changed = zones[at.0].backends[at.1].cause != tracker.verdict().cause;
            if changed {
                let new = report(address, tracker.verdict().clone());
                tracing::info!("backend {address} of {} is {}: {}", zone.config.name, new.state(), new.reason);
                Arc::make_mut(zones)[at.0].backends[at.1] = new;
            }
            changed
        });
        sleep_until(started + zone.health.interval / if tracker.is_rising() { 5 } else { 1 }).await;
    }
}
