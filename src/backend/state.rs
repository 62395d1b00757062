//! A backend's state, as the engine, readiness and every report read it.

use std::{
    fmt,
    net::SocketAddr,
    time::{Duration, Instant, SystemTime},
};

use serde::{Deserialize, Serialize};

/// How far a backend is believed. Backends are asked in this order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Health {
    Good,
    /// The backend answers, but has lost its leader or lags.
    Stale,
    /// The first probe has not finished.
    Unprobed,
    /// The backend was away and passes its probes again, but has yet to show that its catalog is current.
    Returning,
    /// The backend replies, but fails a probe. Its records are believed if no backend is better.
    Wrong,
    /// The backend is known to hold an old catalog, and also fails a probe or has a stale peer with a newer one.
    Behind,
    /// The backend was away, and fails a probe or lacks entries of its leader's log.
    Replaying,
    /// The backend does not reply in time, or its port is closed.
    Silent,
    /// The backend is in another datacenter, where the same names mean other services. It is never asked.
    Foreign,
}

impl Health {
    pub fn state(self) -> BackendState {
        match self {
            Self::Good => BackendState::Good,
            Self::Stale => BackendState::Stale,
            _ => BackendState::Down,
        }
    }

    /// Whether the backend's port was closed, or it was silent or restarted, and it is not believed again yet.
    pub fn is_away(self) -> bool {
        matches!(self, Self::Returning | Self::Replaying | Self::Silent)
    }

    /// Whether the backend's word counts when it says that a name or a type does not exist.
    pub fn is_usable(self) -> bool {
        self <= Self::Stale
    }

    /// Whether the backend's records may be older than the stored ones. Such records are given only when nothing is
    /// stored, and are never stored.
    pub fn may_be_outdated(self) -> bool {
        !self.is_usable() && self != Self::Wrong
    }

    /// Whether the backend replies, but is known to give wrong answers.
    pub fn replies_wrongly(self) -> bool {
        matches!(self, Self::Wrong | Self::Behind | Self::Replaying)
    }

    /// What this health is worth once the backend's port has been closed, or it has been silent or has restarted.
    pub fn after_absence(self) -> Self {
        match self {
            Self::Good | Self::Stale => Self::Returning,
            Self::Wrong | Self::Behind => Self::Replaying,
            other => other,
        }
    }

    /// The health to go by when a backend had both healths at some time during one query.
    pub fn and(self, other: Self) -> Self {
        let worse = self.max(other);
        if self.min(other).may_be_outdated() {
            worse.after_absence()
        } else {
            worse
        }
    }

    /// The best health among the backends that are asked, each given with whether it is drained. A drained backend is
    /// asked only while no other is usable.
    pub fn best_in_use(backends: impl Iterator<Item = (Self, bool)>) -> Self {
        let (mut undrained, mut any) = (Self::Silent, Self::Silent);
        for (health, is_drained) in backends {
            any = any.min(health);
            if !is_drained {
                undrained = undrained.min(health);
            }
        }
        if undrained.is_usable() {
            undrained
        } else {
            any
        }
    }
}

/// A [`Health`] as operators are shown it. A backend is usable unless it is down.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BackendState {
    Good,
    Stale,
    Down,
}

impl BackendState {
    pub const ALL: [Self; 3] = [Self::Good, Self::Stale, Self::Down];
}

impl fmt::Display for BackendState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Why a backend has its health. These are metric labels, so none is ever renamed. `docs/consul.md` explains them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Healthy,
    ApiUnavailable,
    Unprobed,
    NeverAnswered,
    PortClosed,
    NoReply,
    Unreachable,
    Frozen,
    Servfail,
    Refused,
    Nxdomain,
    NoAddress,
    BadReply,
    NeverHadLeader,
    NoLeader,
    LostQuorum,
    NoServers,
    CutOff,
    Lagging,
    Replaying,
    Returning,
    AclDenied,
    WrongDatacenter,
    DatacenterUnreachable,
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// A health and its cause, with an operator's words for both.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Diagnosis {
    pub health: Health,
    pub cause: Cause,
    /// A sentence whose subject is the backend.
    pub reason: String,
    pub remedy: Option<String>,
}

impl Diagnosis {
    pub fn new(health: Health, cause: Cause, reason: impl Into<String>) -> Self {
        Self {
            health,
            cause,
            reason: reason.into(),
            remedy: None,
        }
    }

    pub fn remedy(self, remedy: impl Into<String>) -> Self {
        Self {
            remedy: Some(remedy.into()),
            ..self
        }
    }

    pub fn wrong_datacenter(own: &str, wanted: &str) -> Self {
        let reason = format!("it is in the wrong datacenter: {own}, not {wanted}");
        Self::new(Health::Wrong, Cause::WrongDatacenter, reason)
            .remedy("correct the zone's name, its backends or zones.consul.datacenter, or the agent's datacenter")
    }

    pub fn no_servers(health: Health, detail: &str) -> Self {
        let reason = format!("it is a client that can reach no servers ({detail})");
        Self::new(health, Cause::NoServers, reason)
            .remedy("check that the servers run, the agent's retry_join and datacenter, and ports 8300 and 8301")
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BackendOrigin {
    Configured,
    HostName,
    /// Raft lists the backend.
    Catalog,
    SavedList,
}

impl BackendOrigin {
    /// Whether the operator did not name the backend.
    pub fn is_discovered(self) -> bool {
        matches!(self, Self::Catalog | Self::SavedList)
    }
}

/// All that is known of a backend. `/status` shows these fields under these names.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct BackendReport {
    pub address: SocketAddr,
    pub origin: BackendOrigin,
    /// Raft lists the backend as a server.
    pub server: bool,
    /// A server's name in the catalog.
    pub node: Option<String>,
    pub health: Health,
    pub cause: Cause,
    pub reason: String,
    pub remedy: Option<String>,
    /// When the [state](Health::state) last changed.
    #[serde(with = "humantime_serde")]
    pub since: SystemTime,
    /// A command, or Consul's maintenance mode, has taken the backend out of use.
    pub drained: bool,
    pub maintenance: bool,
    /// The backend matches `prefer_node_meta`, or no backend of its zone does.
    #[serde(skip)]
    pub preferred: bool,
    #[serde(skip)]
    pub edns: bool,
    pub api_answers: bool,
    /// How long ago the backend heard from its leader, if its API says.
    pub staleness_seconds: Option<f64>,
    #[serde(skip)]
    pub probe_latency: Option<Duration>,
    /// As in the [`Verdict`].
    #[serde(skip)]
    pub leader_contact: Option<Instant>,
}

impl BackendReport {
    pub fn state(&self) -> BackendState {
        self.health.state()
    }

    pub fn verdict(&self) -> Verdict {
        Verdict {
            address: self.address,
            health: self.health,
            leader_contact: self.leader_contact,
            drained: self.drained,
            preferred: self.preferred,
            edns: self.edns,
        }
    }

    /// Whether more than figures and wording has changed.
    pub fn differs_from(&self, other: &Self) -> bool {
        let facts = |report: &Self| Self {
            reason: String::new(),
            remedy: None,
            staleness_seconds: None,
            probe_latency: None,
            ..report.clone()
        };
        facts(self) != facts(other)
    }
}

/// All that the workers are told about a backend.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Verdict {
    pub address: SocketAddr,
    pub health: Health,
    /// For a stale backend: when it last had all that its leader had, if its API says.
    pub leader_contact: Option<Instant>,
    /// An operator, or Consul's maintenance mode, has taken the backend out of use.
    pub drained: bool,
    /// A backend that is not preferred is asked only after the preferred ones are late or have failed.
    pub preferred: bool,
    /// The backend understands EDNS, as far as the probes know.
    pub edns: bool,
}

impl Verdict {
    pub fn new(address: SocketAddr, health: Health) -> Self {
        Self {
            address,
            health,
            leader_contact: None,
            drained: false,
            preferred: true,
            edns: true,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Health::*;

    #[test]
    fn a_backend_that_was_away_may_be_outdated_whatever_its_probes_say() {
        for health in [
            Good, Stale, Unprobed, Returning, Wrong, Behind, Replaying, Silent,
        ] {
            assert!(health.after_absence().may_be_outdated(), "{health:?}");
        }
    }

    #[test]
    fn a_verdict_between_send_and_reply_never_raises_health() {
        assert_eq!(Returning.and(Good), Returning);
        assert_eq!(Good.and(Wrong), Wrong);
        assert!(Wrong.and(Unprobed).may_be_outdated());
    }
}
