//! One backend of a zone: the verdict on it, whether it is away, and the round that it is owed.

use std::{
    net::{IpAddr, SocketAddr},
    time::{Duration, SystemTime},
};

use tokio::time::Instant;

use crate::{
    backend::Health,
    config::HealthConfig,
    control::health::{
        BackendReport, Origin,
        away::Away,
        finding::Finding,
        freshness::{CatchUp, Freshness},
        probe::Contact,
        round::{HealthHistory, Inputs, Peers, Round},
        tracker::Tracker,
    },
};

/// Servers that lose their leader together last heard from it within this time of each other.
const OUTDATED: Duration = Duration::from_secs(2);
/// Each round works the last contact out anew from an age. A smaller difference is the network's, and no news.
const CONTACT_JITTER: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct Member {
    pub history: HealthHistory,
    /// The tracker's verdict, unless a comparison with the others overrules it.
    pub report: BackendReport,
    /// Its address in the catalog, if discovery lists it among the servers.
    pub(super) listed_as: Option<IpAddr>,
    tracker: Tracker,
    away: Option<Away>,
    /// When a worker last asked for a round, unless one has started since.
    requested: Option<Instant>,
    /// The same for a worker that found the port closed.
    port_closed: Option<Instant>,
}

impl Member {
    pub(super) fn new(address: SocketAddr, origin: Origin) -> Self {
        let Finding {
            health,
            cause,
            reason,
            remedy,
            ..
        } = Finding::unprobed();
        let report = BackendReport {
            address,
            origin,
            health,
            cause,
            reason,
            remedy,
            since: SystemTime::now(),
            probe_latency: None,
            staleness: None,
            away: false,
            leader_contact: None,
            maintenance: false,
            preferred: true,
            edns: true,
        };
        let (history, tracker) = (HealthHistory::default(), Tracker::new());
        Self {
            history,
            report,
            listed_as: None,
            tracker,
            away: None,
            requested: None,
            port_closed: None,
        }
    }

    pub fn is_discovered(&self) -> bool {
        matches!(self.report.origin, Origin::Catalog | Origin::SavedList)
    }

    pub fn has_request(&self) -> bool {
        self.requested.is_some()
    }

    pub(super) fn request_round(&mut self, port_closed: bool, now: Instant) {
        self.requested = Some(now);
        if port_closed {
            self.port_closed = Some(now);
            self.away.get_or_insert(Away::new(now)).missed(now);
        }
    }

    pub(super) fn inputs(&self, peers: Peers) -> Inputs {
        let mut history = self.history.clone();
        if self.port_closed.is_some() {
            history.suspect_restart();
        }
        Inputs {
            history,
            peers,
            requested: self.has_request(),
        }
    }

    /// Returns whether it is on its way back.
    pub(super) fn record(&mut self, round: Round, requested: bool, health: &HealthConfig) -> bool {
        let Round {
            started,
            history,
            finding,
            contact,
            catch_up,
            ..
        } = round;
        self.requested.take_if(|at| requested && *at <= started);
        self.port_closed.take_if(|at| requested && *at <= started);
        self.history = history;
        let replaying = matches!(
            self.history.catalog.last_finding(),
            Some(Freshness::Replaying(_))
        );
        let restarted = replaying && catch_up == CatchUp::Behind;
        self.tracker.observe(finding, health);

        // One lost probe is no absence, so silence counts only once it is the verdict.
        let silent = contact == Contact::Silent && self.tracker.verdict().health == Health::Silent;
        if contact == Contact::PortClosed || silent || restarted {
            self.away.get_or_insert(Away::new(started));
        }
        if self
            .away
            .take_if(|away| away.observe(started, contact, catch_up, health.rise))
            .is_some()
        {
            self.tracker.end_silence();
        }
        let returning = self
            .away
            .as_ref()
            .is_some_and(|away| away.may_end_soon(contact, health.rise, started));
        restarted || returning || self.tracker.is_rising()
    }

    /// When it last heard from a leader, and its catalog's index, if it is stale and they are known.
    pub(super) fn recency(&self) -> Option<(Instant, u64)> {
        let catalog = &self.history.catalog;
        catalog
            .leader_contact
            .zip(catalog.index)
            .filter(|_| self.tracker.verdict().health == Health::Stale)
    }

    /// Brings the report up to date. `newest` is the best recency in the zone.
    pub(super) fn show(&mut self, datacenter: Option<&str>, newest: Option<(Instant, u64)>) {
        // In an election all are stale, and one that was cut off long before must not come back into use.
        let outdated = self
            .recency()
            .zip(newest)
            .is_some_and(|(own, newest)| own.0 + OUTDATED < newest.0 && own.1 < newest.1);
        let (tracked, history) = (self.tracker.verdict(), &self.history);
        let verdict = match (history.datacenter.as_deref(), datacenter) {
            (Some(own), Some(wanted)) if own != wanted && tracked.health.is_usable() => {
                &Finding::wrong_datacenter(own, wanted)
            }
            _ if outdated => &Finding {
                health: Health::Wrong,
                reason: format!("{}; other stale backends have newer data", tracked.reason),
                ..tracked.clone()
            },
            _ => tracked,
        };
        let report = &mut self.report;
        let state = report.state();
        (report.health, report.cause) = (verdict.health, verdict.cause);
        report.reason.clone_from(&verdict.reason);
        report.remedy.clone_from(&verdict.remedy);
        (report.probe_latency, report.staleness) =
            (history.probe_latency, history.catalog.staleness);
        report.edns = history.edns.unwrap_or(true);
        if !report.edns {
            report.reason += "; it rejects EDNS, and is asked without";
        }
        if report.maintenance {
            report.reason += "; it is drained while it is in Consul's maintenance mode";
        } else if !report.preferred {
            report.reason += "; it is asked after those that match prefer_node_meta";
        }
        report.away = self.away.is_some();
        let contact = history
            .catalog
            .complete_until
            .filter(|_| report.health == Health::Stale);
        report.leader_contact = match (report.leader_contact, contact.map(Instant::into_std)) {
            (Some(known), Some(new)) if known.max(new) - known.min(new) < CONTACT_JITTER => {
                Some(known)
            }
            (_, new) => new,
        };
        if report.state() != state {
            report.since = SystemTime::now();
        }
    }
}
