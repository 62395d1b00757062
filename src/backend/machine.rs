//! Turns the observations of one backend into its health.
//!
//! Three things are kept apart until [`Machine::diagnosis`] joins them:
//!
//! - the *verdict* of the rounds, which moves only after `rise` or `fall` of them agree, so that it does not flap;
//! - whether the backend is *away*: its port was closed, it was silent or it restarted, and it may be serving old data;
//! - the [freshness](super::freshness) of its catalog.
//!
//! Call [`Machine::begin_round`] and [`Machine::observe`] in turn. The other inputs may come at any time.

use std::{
    cmp::Ordering,
    mem,
    time::{Duration, Instant},
};

use super::{
    Cause, Contact, Diagnosis, Health, Observation, Round, Verdict,
    freshness::{CatalogRecord, CatchUp},
};
use crate::policy::DomainName;

/// How long a restarted backend that replies is kept away while its API cannot say whether it has caught up. The
/// longest replay that was measured, of 3,000 entries over 5 Mbit/s, took 4.3 s.
const MAX_UNCONFIRMED: Duration = Duration::from_secs(10);
/// A port that closed this lately is most likely in a restart, and so worth probing quickly.
const RESTART_TIME: Duration = Duration::from_secs(10);
/// When the leader dies, all lose it within one heartbeat, which is at most this long.
const HEARTBEAT: Duration = Duration::from_secs(1);
/// Each round works the last contact out anew from an age. A smaller difference is the network's, and no news.
const CONTACT_JITTER: Duration = Duration::from_millis(250);

#[derive(Debug, Clone, Copy)]
pub struct Thresholds {
    pub rise: u32,
    pub fall: u32,
    pub max_lag: Duration,
}

/// The best that a zone's other usable backends have shown.
#[derive(Debug, Clone, Copy, Default)]
pub struct Peers {
    pub index: Option<u64>,
    /// The latest contact with a leader among those that are good.
    pub leader_contact: Option<Instant>,
    /// Some other backend resolves every probe name.
    pub resolve_canaries: bool,
}

#[derive(Debug, Clone)]
pub struct Machine {
    verdict: Diagnosis,
    streak: Option<Streak>,
    /// The last reply that was wrong, since the backend was last silent.
    wrong_reply: Option<Diagnosis>,
    away: Option<Absence>,
    pub(super) catalog: CatalogRecord,
    /// When a worker last asked for a round, unless one has started since.
    requested: Option<Instant>,
    /// A worker has found the port closed since the last round began.
    port_was_closed: bool,
    /// The connection to the API has broken since the last round began.
    was_disconnected: bool,
    is_recovering: bool,
    pub(super) has_replied: bool,
    /// The backend went down for denying a probe name that others resolved, so that name's failure does not clear it.
    lacks_canary: bool,
    failed_canaries: Vec<DomainName>,
    pub(super) probe_latency: Option<Duration>,
    pub(super) edns: bool,
    /// As in the [`Verdict`].
    pub(super) leader_contact: Option<Instant>,
}

/// The latest rounds in a row that would move the verdict the same way.
#[derive(Debug, Clone, Copy)]
struct Streak {
    /// How the state that these rounds saw compares with the verdict's. `Less` is better.
    direction: Ordering,
    rounds: u32,
}

#[derive(Debug, Clone, Copy)]
struct Absence {
    since: Instant,
    /// When the backend was last seen to be gone. A round that began earlier says nothing about its return.
    last_missed: Instant,
    replies: u32,
    unconfirmed_since: Option<Instant>,
}

impl Default for Machine {
    fn default() -> Self {
        Self {
            verdict: Diagnosis::new(
                Health::Unprobed,
                Cause::Unprobed,
                "its first probe has not finished",
            ),
            streak: None,
            wrong_reply: None,
            away: None,
            catalog: CatalogRecord::default(),
            requested: None,
            port_was_closed: false,
            was_disconnected: false,
            is_recovering: false,
            has_replied: false,
            lacks_canary: false,
            failed_canaries: Vec::new(),
            probe_latency: None,
            edns: true,
            leader_contact: None,
        }
    }
}

impl Machine {
    /// A worker wants a round that begins after `now`. If the worker found the port closed, the backend is away at once.
    pub fn request_round(&mut self, port_closed: bool, now: Instant) {
        self.requested = Some(now);
        if port_closed {
            self.port_was_closed = true;
            self.note_absence(now);
        }
    }

    /// The connection that is held to the agent's API has broken. A restart can fit between two rounds.
    pub fn note_disconnection(&mut self) {
        self.was_disconnected = true;
    }

    pub fn has_request(&self) -> bool {
        self.requested.is_some()
    }

    /// Whether the backend is on its way back, and so worth a round before the next regular one.
    pub fn is_recovering(&self) -> bool {
        self.is_recovering
    }

    pub fn begin_round(&mut self, thresholds: Thresholds, now: Instant) -> Round {
        let port_was_closed = mem::take(&mut self.port_was_closed);
        let may_follow_restart = mem::take(&mut self.was_disconnected) || port_was_closed;
        if port_was_closed {
            self.catalog.note_restart();
        } else if may_follow_restart {
            self.catalog.suspect_restart();
        }
        Round {
            started: now,
            is_requested: self.has_request(),
            may_follow_restart,
            is_in_doubt: self.catalog.is_in_doubt(),
            least_index: self.catalog.least_index(thresholds.max_lag, now),
        }
    }

    /// Returns whether the backend passed: every probe name resolved, and it is not known to lack log entries.
    pub fn observe(
        &mut self,
        round: Round,
        seen: Observation,
        peers: Peers,
        thresholds: Thresholds,
    ) -> bool {
        if round.is_requested && self.requested.is_some_and(|at| at <= round.started) {
            self.requested = None;
        }
        if seen.contact == Contact::Unknown {
            if let (Health::Unprobed, Err(why)) = (self.verdict.health, seen.probes) {
                self.verdict = why;
            }
            return false;
        }
        self.has_replied |= seen.contact == Contact::Replied;
        self.edns = seen.edns.unwrap_or(self.edns);
        self.probe_latency = seen.probes.as_ref().ok().copied();
        let mut catch_up = CatchUp::Done;
        match &seen.api {
            Some(api) => catch_up = self.catalog.observe(api, peers.index),
            None => self.catalog.forget_readings(),
        }
        if seen.contact == Contact::PortClosed {
            self.catalog.note_restart();
        }

        self.lacks_canary &= seen.probes.is_err() || !seen.failed_canaries.is_empty();
        let failure = match seen.probes {
            Ok(_) if self.lacks_canary => Some(self.verdict.clone()),
            probes => probes.err(),
        };
        self.failed_canaries = seen.failed_canaries;
        let passed = failure.is_none() && !self.catalog.lacks_entries();
        let (diagnosis, is_certain) = match (failure, &seen.api) {
            (Some(failure), _) if !self.catalog.is_replaying() => (failure, round.is_requested),
            (_, Some(api)) => (
                self.catalog.diagnose(api),
                self.catalog.is_certain(round.is_requested),
            ),
            (_, None) => (
                Diagnosis::new(Health::Good, Cause::Healthy, "it answers the probe"),
                false,
            ),
        };
        let diagnosis = self.beside_peers(diagnosis, peers);
        let is_certain =
            is_certain || round.may_follow_restart || seen.contact == Contact::PortClosed;
        self.count(diagnosis, is_certain, thresholds);
        let denies = matches!(self.verdict.cause, Cause::Nxdomain | Cause::AclDenied);
        self.lacks_canary = denies && (self.lacks_canary || !passed && peers.resolve_canaries);

        self.follow_absence(round.started, seen.contact, catch_up, thresholds.rise);
        self.note_leader_contact();
        passed
    }

    /// An agent cannot tell by itself whether the leader is gone or it alone has lost it.
    fn beside_peers(&self, diagnosis: Diagnosis, peers: Peers) -> Diagnosis {
        let own = self.catalog.leader_contact;
        let others_have_leader = peers.leader_contact > own.map(|own| own + HEARTBEAT);
        if !others_have_leader || !matches!(diagnosis.cause, Cause::NoLeader | Cause::LostQuorum) {
            return diagnosis;
        }
        let reason = "it is cut off from the leader, which other backends still hear";
        Diagnosis::new(diagnosis.health, Cause::CutOff, reason)
            .remedy("check the network between it and the other servers, on the RPC port (8300)")
    }

    /// Counts a round towards a rise or a fall. The first round decides at once, and so does a certain round that is
    /// no better than the verdict.
    fn count(&mut self, diagnosis: Diagnosis, is_certain: bool, thresholds: Thresholds) {
        match diagnosis.health {
            Health::Wrong => self.wrong_reply = Some(diagnosis.clone()),
            Health::Silent => self.wrong_reply = None,
            _ => {}
        }
        let direction = diagnosis.health.state().cmp(&self.verdict.health.state());
        let needed = match direction {
            _ if self.verdict.health == Health::Unprobed => 1,
            Ordering::Less => thresholds.rise,
            _ if is_certain && diagnosis.health != Health::Good => 1,
            Ordering::Greater => thresholds.fall,
            Ordering::Equal if diagnosis.cause == self.verdict.cause => 1,
            Ordering::Equal => 2,
        };
        let rounds = match self.streak.take() {
            Some(streak) if streak.direction == direction => streak.rounds + 1,
            _ => 1,
        };
        if rounds >= needed {
            self.verdict = diagnosis;
        } else {
            self.streak = Some(Streak { direction, rounds });
        }
    }

    fn note_absence(&mut self, now: Instant) {
        let (since, last_missed) = match self.away {
            Some(away) => (away.since, away.last_missed.max(now)),
            None => (now, now),
        };
        self.away = Some(Absence {
            since,
            last_missed,
            replies: 0,
            unconfirmed_since: None,
        });
    }

    /// An absence ends after `rise` replies in a row, once the backend has caught up or nobody can tell.
    fn follow_absence(&mut self, started: Instant, contact: Contact, catch_up: CatchUp, rise: u32) {
        let is_replaying = self.catalog.is_replaying() && catch_up == CatchUp::Behind;
        let is_gone = match contact {
            Contact::PortClosed => true,
            // One lost probe is no absence, so silence begins an absence only once silence is the verdict.
            Contact::Silent => self.away.is_some() || self.verdict.health == Health::Silent,
            _ => is_replaying && self.away.is_none(),
        };
        if is_gone {
            self.note_absence(started);
        }
        let is_rising = self.streak.is_some_and(|streak| streak.direction.is_lt());
        self.is_recovering = is_replaying || is_rising;
        let Some(away) = &mut self.away else { return };
        if contact != Contact::Replied {
            self.is_recovering |=
                contact == Contact::PortClosed && started < away.since + RESTART_TIME;
            return;
        }
        if started >= away.last_missed {
            away.replies = away.replies.saturating_add(1);
        }
        let is_caught_up = if catch_up == CatchUp::Unknown {
            started >= *away.unconfirmed_since.get_or_insert(started) + MAX_UNCONFIRMED
        } else {
            away.unconfirmed_since = None;
            catch_up == CatchUp::Done
        };
        if away.replies < rise || !is_caught_up {
            self.is_recovering |= away.replies < rise || started < away.last_missed + RESTART_TIME;
            return;
        }
        self.away = None;
        // A backend that is back is not silent, even if its replies have been too mixed to move the verdict.
        if self.verdict.health == Health::Silent
            && let Some(wrong_reply) = self.wrong_reply.take()
        {
            self.verdict = wrong_reply;
        }
    }

    fn note_leader_contact(&mut self) {
        let is_stale = self.verdict.health == Health::Stale;
        self.leader_contact = match (self.leader_contact, self.catalog.complete_until) {
            _ if !is_stale => None,
            (Some(known), Some(new)) if known.max(new) - known.min(new) < CONTACT_JITTER => {
                Some(known)
            }
            (_, new) => new,
        };
    }

    pub fn health(&self) -> Health {
        match self.verdict.health {
            health if self.away.is_some() => health.after_absence(),
            Health::Wrong if self.catalog.is_behind() => Health::Behind,
            health => health,
        }
    }

    pub fn diagnosis(&self) -> Diagnosis {
        let mut diagnosis = Diagnosis {
            health: self.health(),
            ..self.verdict.clone()
        };
        match self.verdict.health {
            Health::Good if self.away.is_some() => {
                let reason = "it was closed, silent or restarted, and has yet to show that its catalog is current";
                diagnosis = Diagnosis::new(diagnosis.health, Cause::Returning, reason)
                    .remedy("wait for a few probes; if it lasts, check that its HTTP API works");
            }
            Health::Stale if self.away.is_some() => {
                diagnosis.reason +=
                    "; it had stopped answering, and may have restarted with an old catalog";
            }
            _ => {}
        }
        diagnosis
    }

    /// `listed`, with the fields that the rounds decide filled in.
    pub fn verdict(&self, listed: Verdict) -> Verdict {
        Verdict {
            health: self.health(),
            leader_contact: self.leader_contact,
            edns: self.edns,
            ..listed
        }
    }

    /// The probe names that the last round left out, because all their instances are failing.
    pub fn failed_canaries(&self) -> &[DomainName] {
        &self.failed_canaries
    }
}

impl Peers {
    pub fn of<'a>(others: impl Iterator<Item = &'a Machine>) -> Self {
        let mut peers = Self::default();
        for other in others.filter(|other| other.health().is_usable()) {
            peers.index = peers.index.max(other.catalog.index);
            peers.resolve_canaries |=
                other.probe_latency.is_some() && other.failed_canaries.is_empty();
            if other.health() == Health::Good && other.catalog.staleness.is_some() {
                peers.leader_contact = peers.leader_contact.max(other.catalog.leader_contact);
            }
        }
        peers
    }
}
