//! Starts each zone's tasks, and passes the workers' requests for a health round to them.

use std::{collections::HashMap, sync::Arc};

use tokio::{
    sync::{mpsc, watch},
    time::Instant,
};

use super::{
    Plan, catalog, cluster, hosts,
    membership::Membership,
    zone::{Reports, Zone},
};
use crate::policy::{DomainName, RoundRequest, RoundResult};

/// Watches every backend until it is dropped.
pub struct Monitor {
    reports: watch::Sender<Reports>,
    zones: HashMap<DomainName, Arc<Zone>>,
    requests: Option<mpsc::Receiver<RoundRequest>>,
    /// Bounded by the requests, since each result answers at least one.
    results: (
        mpsc::UnboundedSender<RoundResult>,
        mpsc::UnboundedReceiver<RoundResult>,
    ),
}

impl Monitor {
    pub fn start(plan: Plan) -> Self {
        let results = mpsc::unbounded_channel();
        let mut monitor = Self {
            reports: watch::Sender::default(),
            zones: HashMap::new(),
            requests: None,
            results,
        };
        monitor.apply(plan);
        monitor
    }

    /// Switches to another plan. Backends that stay keep their verdicts.
    pub fn apply(&mut self, plan: Plan) {
        let mut earlier: HashMap<_, _> = self
            .zones
            .drain()
            .map(|(name, zone)| (name, zone.stop()))
            .collect();
        let mut zones = Vec::new();
        for (slot, plan) in plan.zones.into_iter().enumerate() {
            let earlier = earlier.remove(&plan.name);
            zones.push(Zone::new(
                plan,
                slot,
                earlier,
                self.reports.clone(),
                self.results.0.clone(),
            ));
        }
        self.reports.send_replace(Arc::new(
            zones
                .iter()
                .map(|zone| zone.read(Membership::report))
                .collect(),
        ));
        zones.iter().for_each(start_tasks);
        self.zones = zones
            .into_iter()
            .map(|zone| (zone.plan.name.clone(), zone))
            .collect();
    }

    /// The plan's zones, in order. Receivers wake for any change but that of figures and the wording of reasons.
    pub fn reports(&self) -> watch::Receiver<Reports> {
        self.reports.subscribe()
    }

    pub fn take_requests_from(&mut self, requests: mpsc::Receiver<RoundRequest>) {
        self.requests = Some(requests);
    }

    /// Serves the workers' requests until a round that they asked for ends. Its verdict is in the reports by then.
    ///
    /// Nothing is lost if this is cancelled.
    pub async fn next_result(&mut self) -> RoundResult {
        loop {
            let request = async { self.requests.as_mut()?.recv().await };
            let RoundRequest {
                zone,
                backend,
                port_closed,
            } = tokio::select! {
                Some(result) = self.results.1.recv() => return result,
                Some(request) = request => request,
            };
            let now = Instant::now();
            match self.zones.get(&zone) {
                Some(zone) => {
                    zone.update(|membership| membership.request_round(backend, port_closed, now))
                }
                None => {
                    return RoundResult {
                        zone,
                        backend,
                        started: now.into_std(),
                        passed: false,
                    };
                }
            }
        }
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        for zone in self.zones.values() {
            zone.stop();
        }
    }
}

fn start_tasks(zone: &Arc<Zone>) {
    for name in zone.plan.host_names() {
        zone.spawn(hosts::follow(zone.clone(), name.clone()));
    }
    zone.spawn(catalog::follow(zone.clone()));
    zone.spawn(cluster::follow_maintenance(zone.clone()));
    zone.spawn(cluster::follow_node_meta(zone.clone()));
    zone.spawn(cluster::follow_datacenters(zone.clone()));
    // This starts the rounds.
    zone.update(|_| ());
}
