//! The task that joins zones and servers: it deals out the services, and tells the workers which servers are alive.

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::{
    sync::{Notify, watch},
    task::spawn_blocking,
    time::{MissedTickBehavior, interval},
};

use super::{
    WatchPlan, WatchReports,
    report::Obstacle,
    server::{Assignment, WatchCarrier},
    zone::{Candidate, WatchedZone},
};
use crate::{
    backend::Health,
    consul::AgentClient,
    control::health::{ZoneReport, ZoneReports, agent_of},
    engine::WatchSurvey,
    worker::Handle,
};

/// A service that is asked for the first time is watched after this long at most.
const DEAL_INTERVAL: Duration = Duration::from_secs(1);
const COUNT_INTERVAL: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Input {
    pub plan: Arc<WatchPlan>,
    pub zones: ZoneReports,
}

pub struct Dealer {
    workers: Handle,
    reports: watch::Sender<WatchReports>,
    server_changed: Arc<Notify>,
    servers: Vec<WatchCarrier>,
    zones: Vec<WatchedZone>,
}

impl Dealer {
    pub fn new(workers: Handle, reports: watch::Sender<WatchReports>) -> Self {
        Self {
            workers,
            reports,
            server_changed: Arc::default(),
            servers: Vec::new(),
            zones: Vec::new(),
        }
    }

    pub async fn run(mut self, mut inputs: watch::Receiver<Option<Input>>) {
        let [mut deals, mut counts] = [DEAL_INTERVAL, COUNT_INTERVAL].map(|period| {
            let mut ticks = interval(period);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            ticks
        });
        loop {
            let is_watching = self.zones.iter().any(|zone| zone.watch.is_some());
            tokio::select! {
                changed = inputs.changed() => {
                    if changed.is_err() {
                        return;
                    }
                    let Some(input) = inputs.borrow_and_update().clone() else { return };
                    self.apply(&input.plan, &input.zones).await;
                }
                () = self.server_changed.notified() => {}
                _ = deals.tick(), if is_watching => self.deal().await,
                _ = counts.tick(), if !self.zones.is_empty() => self.record_savings().await,
            }
            self.update().await;
        }
    }

    /// Keeps the zones and servers that stay, with their watches.
    async fn apply(&mut self, plan: &WatchPlan, reports: &[ZoneReport]) {
        let mut earlier_zones: HashMap<_, _> = self
            .zones
            .drain(..)
            .map(|zone| (zone.plan.name.clone(), zone))
            .collect();
        let mut earlier_servers = std::mem::take(&mut self.servers);
        let reports: HashMap<_, _> = reports
            .iter()
            .map(|report| (&report.name, report))
            .collect();
        for zone_plan in &plan.zones {
            let report = reports.get(&zone_plan.name).copied();
            if report.is_some_and(ZoneReport::lacks_implied_api) {
                continue;
            }
            let earlier = earlier_zones.remove(&zone_plan.name);
            let mut zone = earlier.unwrap_or_else(|| WatchedZone::new(zone_plan));
            zone.plan = zone_plan.clone();
            zone.candidates.clear();
            zone.why_none = Obstacle::NoGoodBackend;
            if !plan.has_cache {
                zone.why_none = Obstacle::CacheDisabled;
            } else if let Some(report) = report {
                self.find_candidates(&mut zone, report, &mut earlier_servers);
            }
            self.zones.push(zone);
        }
        for name in earlier_zones.keys() {
            self.workers.set_watch(name, None).await;
        }
    }

    fn find_candidates(
        &mut self,
        zone: &mut WatchedZone,
        report: &ZoneReport,
        earlier: &mut Vec<WatchCarrier>,
    ) {
        let Some(api) = &report.api else { return };
        for backend in &report.backends {
            let Some(client) = agent_of(api, backend) else {
                continue;
            };
            let address = backend.address;
            let may_answer = backend.api_answers || !client.is_implied();
            // A backend keeps its carrier in any state, so that the queries that still wait on it count when it returns.
            let server = self.place_of(client, address.ip(), earlier);
            if backend.health == Health::Good && !backend.drained && may_answer {
                zone.candidates.push(Candidate { address, server });
            } else if backend.health == Health::Unprobed {
                zone.why_none = Obstacle::Starting;
            }
        }
    }

    /// The place of an agent's carrier in `self.servers`. The carrier is taken from `earlier`, or else started.
    fn place_of(
        &mut self,
        client: AgentClient,
        ip: IpAddr,
        earlier: &mut Vec<WatchCarrier>,
    ) -> usize {
        let find =
            |servers: &[WatchCarrier]| servers.iter().position(|server| server.client == client);
        if let Some(place) = find(&self.servers) {
            return place;
        }
        let server = match find(earlier) {
            Some(place) => earlier.swap_remove(place),
            None => WatchCarrier::start(
                client,
                ip,
                self.workers.clone(),
                self.server_changed.clone(),
            ),
        };
        self.servers.push(server);
        self.servers.len() - 1
    }

    /// Gives each zone its servers' states, each server the zones that rely on it, and the workers what has changed.
    async fn update(&mut self) {
        let states: Vec<_> = self.servers.iter().map(WatchCarrier::state).collect();
        let mut max_lags = vec![None::<Duration>; states.len()];
        let mut audiences = vec![Vec::new(); states.len()];
        let (now, mut changed) = (Instant::now(), Vec::new());
        for zone in &mut self.zones {
            if zone.update(&states, now) {
                changed.push((zone.plan.name.clone(), zone.watch.clone()));
            }
            for candidate in &zone.candidates {
                let max_lag = max_lags[candidate.server].get_or_insert(zone.plan.max_lag);
                *max_lag = zone.plan.max_lag.min(*max_lag);
            }
            for member in &zone.members {
                audiences[member.server].push((zone.plan.name.clone(), member.address));
            }
        }
        // Before anything is awaited, so that a zone gets all the news from the moment that it relies on a server.
        for ((server, max_lag), audience) in self.servers.iter().zip(max_lags).zip(audiences) {
            server.assign(|assignment| {
                let is_new = assignment.max_lag != max_lag || assignment.audience != audience;
                if is_new {
                    assignment.max_lag = max_lag;
                    assignment.audience = audience;
                    assignment.unannounced.clear();
                }
                is_new
            });
        }
        for (zone, watch) in changed {
            self.workers.set_watch(&zone, watch).await;
        }
        let reports = self.zones.iter().map(|zone| zone.report.clone());
        self.reports.send_replace(Arc::new(reports.collect()));
    }

    /// Deals the services that clients ask for over the servers, and gives each zone the store's doubts.
    async fn deal(&mut self) {
        let Some(store) = self.workers.store().await else {
            return;
        };
        let survey = spawn_blocking(move || store.survey_for_watch(Instant::now())).await;
        let WatchSurvey { demand, doubts } = survey.unwrap_or_default();
        let mut zones = HashMap::new();
        for zone in &mut self.zones {
            zone.doubts.clear();
            zones.insert(zone.plan.name.clone(), zone);
        }
        for doubt in doubts {
            if let Some(zone) = zones.get_mut(&doubt.zone) {
                zone.doubts.push(doubt);
            }
        }
        let mut hands = vec![Assignment::default(); self.servers.len()];
        for demand in demand {
            let zone = zones.get(&demand.zone);
            let Some(member) = zone.and_then(|zone| zone.member_for(&demand.service)) else {
                continue;
            };
            let hand = &mut hands[member.server];
            if demand.watched_on.is_none() {
                hand.unannounced.push(demand.service.clone());
            }
            *hand.services.entry(demand.service).or_default() += demand.queries;
        }
        for (server, hand) in self.servers.iter().zip(hands) {
            server.assign(|assignment| {
                assignment.services = hand.services;
                assignment.unannounced = hand.unannounced;
                assignment.max_lag.is_some()
            });
        }
    }

    async fn record_savings(&mut self) {
        let Some(stats) = self.workers.stats().await else {
            return;
        };
        for zone in &mut self.zones {
            if let Some(stats) = stats.zones.get(&zone.plan.name) {
                zone.savings.record(stats, Instant::now());
            }
        }
    }
}
