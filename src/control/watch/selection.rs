//! Chooses each zone's server, and passes its generations on to the workers.

use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use tokio::{
    sync::{Notify, watch},
    time::sleep,
};
use tracing::{debug, info, warn};

use super::{
    Plan, WatchReport, WatchReports, ZonePlan,
    agent::{Agent, Duty, State},
    report::Obstacle,
    role::Server,
};
use crate::{
    backend::{Health, Verdict},
    consul::Client,
    policy::{Policy, Watch, consul_name::ConsulName},
    worker::Handle,
};

/// A watch that comes and goes gets one line in this time.
const LOG_INTERVAL: Duration = Duration::from_secs(5);

pub struct Selection {
    workers: Handle,
    reports: watch::Sender<WatchReports>,
    agent_changed: Arc<Notify>,
    agents: Vec<Agent>,
    zones: Vec<Zone>,
}

struct Zone {
    plan: ZonePlan,
    /// The good backends that are in use, each with its place among the agents.
    candidates: Vec<(SocketAddr, usize)>,
    /// What to report when there is no candidate.
    why_none: Obstacle,
    /// The candidate that is watched, or about to be, and since when.
    chosen: Option<(SocketAddr, Instant)>,
    /// What the workers have.
    watch: Option<Arc<Watch>>,
    report: WatchReport,
    logged: Option<(WatchReport, Instant)>,
}

impl Selection {
    pub fn new(workers: Handle, reports: watch::Sender<WatchReports>) -> Self {
        Self {
            workers,
            reports,
            agent_changed: Arc::default(),
            agents: Vec::new(),
            zones: Vec::new(),
        }
    }

    pub async fn run(mut self, mut inputs: watch::Receiver<Option<(Arc<Plan>, Arc<Policy>)>>) {
        loop {
            tokio::select! {
                changed = inputs.changed() => {
                    let input = changed.ok().and_then(|()| inputs.borrow_and_update().clone());
                    let Some((plan, policy)) = input else { return };
                    self.apply(&plan, &policy).await;
                }
                () = self.agent_changed.notified() => {}
                // For a log line that was held back.
                () = sleep(LOG_INTERVAL), if !self.zones.is_empty() => {}
            }
            self.update().await;
        }
    }

    /// Keeps the zones and agents that stay, with their generations.
    async fn apply(&mut self, plan: &Plan, policy: &Policy) {
        let mut earlier_zones: HashMap<_, _> = self
            .zones
            .drain(..)
            .map(|zone| (zone.plan.name.clone(), zone))
            .collect();
        let mut earlier_agents = std::mem::take(&mut self.agents);
        let backends: HashMap<_, _> = policy
            .zones
            .iter()
            .map(|zone| (&zone.name, &zone.backends[..]))
            .collect();
        for plan in &plan.zones {
            let mut zone = earlier_zones
                .remove(&plan.name)
                .unwrap_or_else(|| Zone::new(plan));
            zone.plan = plan.clone();
            zone.candidates.clear();
            zone.why_none = if policy.cache.is_some() {
                Obstacle::NoGoodBackend
            } else {
                Obstacle::CacheDisabled
            };
            let backends = backends.get(&plan.name).filter(|_| policy.cache.is_some());
            for backend in backends.copied().unwrap_or_default() {
                let ip = backend.address.ip();
                let Ok(client) = plan.client.at(ip) else {
                    continue;
                };
                // Whatever its state, so that its blocking queries are not sent twice when it returns.
                let place = self.place_of(client, ip, &mut earlier_agents);
                if can_be_watched(backend) {
                    zone.candidates.push((backend.address, place));
                } else if backend.health == Health::Unprobed {
                    zone.why_none = Obstacle::Starting;
                }
            }
            self.zones.push(zone);
        }
        for name in earlier_zones.keys() {
            self.workers.set_watch(name, None).await;
        }
    }

    fn place_of(&mut self, client: Client, ip: IpAddr, earlier: &mut Vec<Agent>) -> usize {
        let find = |agents: &[Agent]| agents.iter().position(|agent| agent.client == client);
        if let Some(place) = find(&self.agents) {
            return place;
        }
        let kept = find(earlier).map(|place| earlier.swap_remove(place));
        self.agents
            .push(kept.unwrap_or_else(|| Agent::start(client, ip, self.agent_changed.clone())));
        self.agents.len() - 1
    }

    async fn update(&mut self) {
        let states: Vec<_> = self.agents.iter().map(Agent::state).collect();
        let mut duties = vec![Duty::None; states.len()];
        for zone in &mut self.zones {
            let chosen = zone.choose(&states);
            for &(address, place) in &zone.candidates {
                let is_chosen = chosen.is_some_and(|(chosen, _)| chosen == address);
                duties[place] = match duties[place] {
                    Duty::Watch { max_lag } if is_chosen => Duty::Watch {
                        max_lag: max_lag.min(zone.plan.max_lag),
                    },
                    _ if is_chosen => Duty::Watch {
                        max_lag: zone.plan.max_lag,
                    },
                    Duty::None => Duty::Standby,
                    duty => duty,
                };
            }
            let watch = chosen.and_then(|(_, place)| zone.watch_from(&states[place]));
            if watch.as_ref() != zone.watch.as_deref() {
                zone.count_generation(watch.as_ref());
                zone.watch = watch.map(Arc::new);
                self.workers
                    .set_watch(&zone.plan.name, zone.watch.clone())
                    .await;
            }
            zone.describe(chosen, &states);
            zone.log();
        }
        self.agents
            .iter()
            .zip(duties)
            .for_each(|(agent, duty)| agent.assign(duty));
        self.reports.send_replace(Arc::new(
            self.zones.iter().map(|zone| zone.report.clone()).collect(),
        ));
    }
}

fn can_be_watched(backend: &Verdict) -> bool {
    backend.health == Health::Good && !backend.drained
}

impl Zone {
    fn new(plan: &ZonePlan) -> Self {
        let starting = Obstacle::Starting;
        let report = WatchReport {
            zone: plan.name.clone(),
            server: None,
            cause: starting.cause(),
            reason: starting.to_string(),
            remedy: None,
            since: SystemTime::now(),
            generations: 0,
        };
        let plan = plan.clone();
        Self {
            plan,
            candidates: Vec::new(),
            why_none: starting,
            chosen: None,
            watch: None,
            report,
            logged: None,
        }
    }

    fn server_in<'a>(&self, state: &'a State) -> Result<&'a Server, Obstacle> {
        let server = match state {
            State::Unfit(obstacle) => return Err(obstacle.clone()),
            State::Standby(server) | State::Watching { server, .. } => server,
        };
        let zone = self.plan.name.wire();
        match ConsulName::parse(zone, zone).and_then(|name| name.datacenter()) {
            Some(wanted) if !wanted.eq_ignore_ascii_case(server.datacenter.as_bytes()) => {
                Err(Obstacle::OtherDatacenter)
            }
            _ => Ok(server),
        }
    }

    /// The leader hears of a change first. Otherwise the server stays, or is one that another zone watches already.
    fn choose(&mut self, states: &[State]) -> Option<(SocketAddr, usize)> {
        let current = self.chosen.map(|(address, _)| address);
        let ranked = self.candidates.iter().filter_map(|&(address, place)| {
            let server = self.server_in(&states[place]).ok()?;
            let is_watched = matches!(states[place], State::Watching { .. });
            Some((
                (!server.is_leader, Some(address) != current, !is_watched),
                (address, place),
            ))
        });
        let (_, best) = ranked.min_by_key(|(rank, _)| *rank).unzip();
        if best.map(|(address, _)| address) != current {
            self.chosen = best.map(|(address, _)| (address, Instant::now()));
        }
        best
    }

    fn watch_from(&self, state: &State) -> Option<Watch> {
        let (
            State::Watching {
                server, generation, ..
            },
            Some((address, since)),
        ) = (state, self.chosen)
        else {
            return None;
        };
        // Another zone may have watched it while this zone's probes doubted it.
        let generation = generation.as_ref()?.starting_from(since);
        Some(Watch {
            server: address,
            datacenter: server.datacenter.clone(),
            unchanged_since: generation.unchanged_since,
            doubted_until: generation.doubted_until,
            alive_until: generation.alive_until,
            max_age: self.plan.max_age,
        })
    }

    fn count_generation(&mut self, next: Option<&Watch>) {
        let before = self.watch.as_ref().map(|watch| watch.unchanged_since);
        if next.is_some_and(|next| Some(next.unchanged_since) != before) {
            self.report.generations += 1;
            debug!("zone {}: watched answers start afresh", self.plan.name);
        }
    }

    fn describe(&mut self, chosen: Option<(SocketAddr, usize)>, states: &[State]) {
        let off = |obstacle: &Obstacle, reason| (None, obstacle.cause(), reason, obstacle.remedy());
        let off_for = |obstacle: &Obstacle| off(obstacle, obstacle.to_string());
        let (server, cause, reason, remedy) = match chosen
            .map(|(address, place)| (address, &states[place]))
        {
            Some((
                address,
                State::Watching {
                    server,
                    generation: Some(_),
                    sees_checks,
                },
            )) => {
                let role = if server.is_leader {
                    "the leader"
                } else {
                    "a follower"
                };
                if *sees_checks {
                    (
                        Some(address),
                        "watching",
                        format!("watching {address}, {role}"),
                        None,
                    )
                } else {
                    let reason = format!(
                        "watching {address}, {role}; ACLs may hide checks, so new output of any check counts as a change"
                    );
                    (
                        Some(address),
                        "narrow_token",
                        reason,
                        Some("let the gateway's token read every node and service"),
                    )
                }
            }
            Some((_, State::Watching { .. })) => off_for(&Obstacle::BusyCatalog),
            Some(_) => off_for(&Obstacle::Starting),
            None => match self.nearest_miss(states) {
                Some((_, Obstacle::Starting)) => off_for(&Obstacle::Starting),
                Some((address, obstacle)) => off(&obstacle, format!("{address} {obstacle}")),
                None => off_for(&self.why_none),
            },
        };
        let report = &mut self.report;
        if (server, cause) != (report.server, report.cause) {
            report.since = SystemTime::now();
        }
        (report.server, report.cause, report.reason, report.remedy) =
            (server, cause, reason, remedy);
    }

    /// A server's trouble says more than the fact that a client agent is no server.
    fn nearest_miss(&self, states: &[State]) -> Option<(SocketAddr, Obstacle)> {
        let obstacles = self
            .candidates
            .iter()
            .filter_map(|&(address, place)| Some((address, self.server_in(&states[place]).err()?)));
        obstacles.min_by_key(|(_, obstacle)| *obstacle == Obstacle::NotAServer)
    }

    fn log(&mut self) {
        let WatchReport {
            zone,
            server,
            cause,
            reason,
            remedy,
            ..
        } = &self.report;
        let is_due = self.logged.as_ref().is_none_or(|(logged, at)| {
            (logged.server, logged.cause) != (*server, *cause) && at.elapsed() >= LOG_INTERVAL
        });
        if !is_due || *cause == Obstacle::Starting.cause() {
            return;
        }
        let remedy = remedy
            .map(|remedy| format!("; {remedy}"))
            .unwrap_or_default();
        match server {
            Some(_) => info!("zone {zone}: {reason}{remedy}"),
            None => warn!(
                "zone {zone}: nothing is watched, so every query is forwarded: {reason}{remedy}"
            ),
        }
        self.logged = Some((self.report.clone(), Instant::now()));
    }
}
