//! Starts each zone's tasks, and passes the workers' requests for a health round to them.

use std::{collections::HashMap, net::SocketAddr, sync::Arc, time::Instant};

use futures_util::future::join_all;
use tokio::sync::{mpsc, watch};

use super::{
    Plan, ZoneReport, ZoneReports,
    zone::{Outlets, ZoneFacts, ZoneMonitor},
};
use crate::{
    backend::Health,
    control::discovery,
    policy::{DomainName, RoundRequest, RoundResult},
};

/// Checks every backend until it is dropped.
pub struct Monitor {
    outlets: Outlets,
    zones: HashMap<DomainName, Arc<ZoneMonitor>>,
    drains: Vec<SocketAddr>,
    requests: Option<mpsc::Receiver<RoundRequest>>,
    /// Bounded by the requests, since each result answers at least one.
    results: mpsc::UnboundedReceiver<RoundResult>,
}

impl Monitor {
    pub fn start(plan: Plan) -> Self {
        let (sender, results) = mpsc::unbounded_channel();
        let mut monitor = Self {
            outlets: Outlets {
                reports: watch::Sender::default(),
                results: sender,
            },
            zones: HashMap::new(),
            drains: Vec::new(),
            requests: None,
            results,
        };
        monitor.apply(plan);
        monitor
    }

    /// Switches to another plan. Backends that stay keep their state.
    pub fn apply(&mut self, plan: Plan) {
        let earlier = std::mem::take(&mut self.zones);
        earlier.values().for_each(|zone| zone.stop());
        let mut zones = Vec::new();
        for plan in plan.zones {
            let earlier = earlier.get(&plan.name).map(Arc::as_ref);
            let zone = ZoneMonitor::new(plan, earlier);
            zone.update(|facts| facts.set.drains.clone_from(&self.drains));
            zones.push(zone);
        }
        let reports = zones.iter().map(|zone| zone.report()).collect();
        self.outlets.reports.send_replace(Arc::new(reports));
        for (slot, zone) in zones.into_iter().enumerate() {
            zone.start(slot, self.outlets.clone());
            discovery::start(&zone);
            self.zones.insert(zone.plan.name.clone(), zone);
        }
    }

    /// Takes the addresses that an operator has drained. They are in the reports when this returns.
    pub fn set_drains(&mut self, drains: Vec<SocketAddr>) {
        if drains != self.drains {
            for zone in self.zones.values() {
                zone.update(|facts| facts.set.drains.clone_from(&drains));
            }
            self.drains = drains;
        }
    }

    /// Receivers wake for any change but that of figures and the wording of reasons.
    pub fn reports(&self) -> watch::Receiver<ZoneReports> {
        self.outlets.reports.subscribe()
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
                Some(result) = self.results.recv() => return result,
                Some(request) = request => request,
            };
            let now = Instant::now();
            let request_round = |facts: &mut ZoneFacts| {
                let Some(machine) = facts.set.machine(backend) else {
                    return false;
                };
                machine.request_round(port_closed, now);
                true
            };
            let is_listed = match self.zones.get(&zone) {
                Some(zone) => zone.update(request_round),
                None => false,
            };
            if !is_listed {
                return RoundResult {
                    zone,
                    backend,
                    started: now,
                    passed: false,
                };
            }
        }
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        self.zones.values().for_each(|zone| zone.stop());
    }
}

/// Discovery and one round of probes, with no daemon. Writes and logs nothing.
pub async fn survey(plan: Plan) -> Vec<ZoneReport> {
    let survey_zone = async |plan| {
        let zone = ZoneMonitor::new(plan, None);
        discovery::resolve_hosts(&zone).await;
        // Only a round shows which backends have an implied API.
        if zone.plan.has_implied_api() {
            zone.check_once(Health::Unprobed).await;
        }
        discovery::read_servers(&zone).await;
        zone.check_once(Health::Unprobed).await;
        // Only the others' results tell an agent that is cut off from a cluster that has no leader.
        zone.check_once(Health::Stale).await;
        discovery::read_datacenters(&zone).await;
        zone.report()
    };
    join_all(plan.zones.into_iter().map(survey_zone)).await
}
