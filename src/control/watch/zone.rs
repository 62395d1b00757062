//! One zone's part of the watch: which servers it relies on, what its workers are told, and what is reported.

use std::{
    hash::BuildHasher,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use foldhash::quality::FixedState;
use tracing::{info, warn};

use super::{
    ZoneWatchPlan,
    report::{Obstacle, Savings, Shortfall, WatchReport, WatchedOn},
    server::{AliveState, ServerState},
};
use crate::{
    engine::{DoubtCause, WatchDoubt},
    policy::{Watch, WatchedServer, consul_name::ConsulName},
    text::counted,
    throttle::LogThrottle,
};

/// With unexplained changes in this many subjects at once, the cause is the server's, as `use_cache` is.
const UNEXPLAINED_FOR_A_SERVER: usize = 3;
/// A server whose API fails keeps its services this long, and they are forwarded meanwhile. Dealing them out again at
/// each hiccup would add to the overload that caused it.
const SERVICES_STAY_FOR: Duration = Duration::from_secs(5);

/// A good backend that is in use.
pub struct Candidate {
    pub address: SocketAddr,
    /// The backend's place among the carriers.
    pub server: usize,
}

/// A candidate that the zone deals services to.
pub struct DealtServer {
    pub address: SocketAddr,
    pub server: usize,
    /// Since when the zone has had the server's news.
    since: Instant,
    alive_until: Instant,
    wake_ups: u64,
}

pub struct WatchedZone {
    pub plan: ZoneWatchPlan,
    pub candidates: Vec<Candidate>,
    /// What to report when there is no candidate.
    pub why_none: Obstacle,
    pub doubts: Vec<WatchDoubt>,
    pub savings: Savings,
    pub members: Vec<DealtServer>,
    pub report: WatchReport,
    /// The watch that the workers were last given.
    pub watch: Option<Arc<Watch>>,
    logged_cause: &'static str,
    log_throttle: LogThrottle<12>,
}

impl WatchedZone {
    pub fn new(plan: &ZoneWatchPlan) -> Self {
        let starting = Obstacle::Starting;
        Self {
            plan: plan.clone(),
            candidates: Vec::new(),
            doubts: Vec::new(),
            savings: Savings::default(),
            members: Vec::new(),
            report: WatchReport {
                zone: plan.name.clone(),
                servers: Vec::new(),
                cause: starting.cause(),
                reason: starting.to_string(),
                remedy: None,
                since: SystemTime::now(),
                wake_ups: 0,
                spared: None,
            },
            why_none: starting,
            watch: None,
            logged_cause: "",
            log_throttle: LogThrottle::new(),
        }
    }

    /// The member that a service is dealt to. When a member comes or goes, no other member's services move.
    pub fn member_for(&self, service: &str) -> Option<&DealtServer> {
        let weight =
            |member: &&DealtServer| FixedState::default().hash_one((service, member.address));
        self.members.iter().max_by_key(weight)
    }

    /// Takes the servers' states. True if the workers must be told.
    pub fn update(&mut self, states: &[ServerState], now: Instant) -> bool {
        let mut earlier = std::mem::take(&mut self.members);
        let mut watch = self.watch.as_deref().cloned();
        let mut servers = Vec::new();
        let mut obstacles = Vec::new();
        let mut is_limited = false;
        self.report.servers.clear();
        for &Candidate { address, server } in &self.candidates {
            let kept = earlier
                .extract_if(.., |member| member.address == address)
                .next();
            let alive = match &states[server] {
                ServerState::Alive(alive) => alive,
                ServerState::Unfit(obstacle) => {
                    if let Some(member) = kept
                        && now < member.alive_until + SERVICES_STAY_FOR
                    {
                        self.members.push(DealtServer { server, ..member });
                    }
                    obstacles.push((address, obstacle.clone()));
                    continue;
                }
            };
            let AliveState {
                datacenter, pulse, ..
            } = alive;
            is_limited |= alive.is_limited;
            if let Some(obstacle) = self.obstacle_of(address, datacenter) {
                obstacles.push((address, obstacle));
                continue;
            }
            let mut since = now;
            if let Some(member) = kept {
                since = member.since;
                self.report.wake_ups += alive.wake_ups.saturating_sub(member.wake_ups);
            }
            self.members.push(DealtServer {
                address,
                server,
                since,
                alive_until: pulse.alive_until,
                wake_ups: alive.wake_ups,
            });
            servers.push(WatchedServer {
                address,
                alive_since: pulse.alive_since.max(since),
                alive_until: pulse.alive_until,
                still_since: pulse.still_since().map(|still| still.max(since)),
            });
            self.report.servers.push(WatchedOn {
                address,
                services: alive.services,
                whole_catalog: pulse.still_since().is_some(),
            });
            let catalog_woke = watch.as_ref().and_then(|watch| watch.catalog_woke);
            self.report.wake_ups += u64::from(pulse.woke > catalog_woke);
            watch = Some(Watch {
                datacenter: datacenter.clone(),
                max_age: self.plan.max_age,
                servers: Vec::new(),
                catalog_woke: catalog_woke.max(pulse.woke),
            });
        }
        if self.report.servers.is_empty() {
            self.report_obstacle(obstacles);
        } else {
            self.report_watching(is_limited);
        }
        self.report.spared = self.savings.spared();
        self.log(now);

        // With no server left the watch stays, so that the store goes on counting demand and doubts.
        let watch = watch.map(|watch| Arc::new(Watch { servers, ..watch }));
        std::mem::replace(&mut self.watch, watch) != self.watch
    }

    /// Why a living server is of no use to this zone.
    fn obstacle_of(&self, address: SocketAddr, datacenter: &str) -> Option<Obstacle> {
        let zone = self.plan.name.wire();
        let wanted = ConsulName::parse(zone, zone).and_then(|name| name.datacenter());
        if wanted.is_some_and(|wanted| !wanted.eq_ignore_ascii_case(datacenter.as_bytes())) {
            return Some(Obstacle::OtherDatacenter);
        }
        let unexplained = self
            .doubts
            .iter()
            .filter(|doubt| doubt.server == address && doubt.cause == DoubtCause::Unexplained);
        if unexplained.count() >= UNEXPLAINED_FOR_A_SERVER {
            return Some(Obstacle::Unexplained);
        }
        None
    }

    fn shortfall(&self, is_limited: bool) -> Option<Shortfall> {
        let count = |cause| {
            self.doubts
                .iter()
                .filter(|doubt| doubt.cause == cause)
                .count()
        };
        match (count(DoubtCause::Unexplained), count(DoubtCause::Sampled)) {
            (0, 0) if is_limited => Some(Shortfall::Refused),
            (0, 0) => None,
            (0, sampled) => Some(Shortfall::Sampled(sampled)),
            (unexplained, _) => Some(Shortfall::Unexplained(unexplained)),
        }
    }

    fn report_obstacle(&mut self, obstacles: Vec<(SocketAddr, Obstacle)>) {
        // A server's trouble says more than the fact that a client agent is no server.
        let nearest_miss = obstacles
            .into_iter()
            .min_by_key(|(_, obstacle)| *obstacle == Obstacle::NotAServer);
        let (reason, obstacle) = match nearest_miss {
            Some((_, starting @ Obstacle::Starting)) => (starting.to_string(), starting),
            Some((address, obstacle)) => (format!("{address} {obstacle}"), obstacle),
            None => (self.why_none.to_string(), self.why_none.clone()),
        };
        self.set_cause(obstacle.cause(), reason, obstacle.remedy());
    }

    fn report_watching(&mut self, is_limited: bool) {
        let watched = self.report.servers.iter().map(|server| {
            let services = counted(server.services, "service");
            format!("{services} on {}", server.address)
        });
        let mut reason = format!("watching {}", watched.collect::<Vec<_>>().join(", "));
        if self
            .report
            .servers
            .iter()
            .any(|server| server.whole_catalog)
        {
            reason += ", and the whole catalog while it is still";
        }
        match self.shortfall(is_limited) {
            Some(shortfall) => {
                reason += &format!("; {shortfall}");
                self.set_cause(shortfall.cause(), reason, Some(shortfall.remedy()));
            }
            None => self.set_cause("watching", reason, None),
        }
    }

    fn set_cause(&mut self, cause: &'static str, reason: String, remedy: Option<&'static str>) {
        if cause != self.report.cause {
            self.report.since = SystemTime::now();
        }
        self.report.cause = cause;
        self.report.reason = reason;
        self.report.remedy = remedy;
    }

    fn log(&mut self, now: Instant) {
        let WatchReport {
            zone,
            cause,
            reason,
            remedy,
            ..
        } = &self.report;
        let is_news = *cause != self.logged_cause && *cause != Obstacle::Starting.cause();
        if !is_news || !self.log_throttle.allows(now) {
            return;
        }
        let remedy = remedy
            .map(|remedy| format!("; {remedy}"))
            .unwrap_or_default();
        if self.report.servers.is_empty() {
            warn!("zone {zone}: nothing is watched, so every query is forwarded: {reason}{remedy}");
        } else {
            info!("zone {zone}: {reason}{remedy}");
        }
        self.logged_cause = cause;
    }
}
