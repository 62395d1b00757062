//! A backend's state, as the engine, readiness and every report read it.

use std::{net::SocketAddr, time::Instant};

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
    /// The backend was away, and fails a probe or lacks entries of its leader's log.
    Replaying,
    /// The backend does not reply in time, or its port is closed.
    Silent,
}

impl Health {
    /// Whether the backend's word counts when it says that a name or a type does not exist.
    pub fn is_usable(self) -> bool {
        self <= Self::Stale
    }

    /// Whether the backend's records may be older than the stored ones. Such records are given only when nothing is
    /// stored, and are never stored.
    pub fn may_be_replaying(self) -> bool {
        !self.is_usable() && self != Self::Wrong
    }

    /// Whether the backend replies to its probes with something other than the right answer.
    pub fn replies_wrongly(self) -> bool {
        matches!(self, Self::Wrong | Self::Replaying)
    }

    /// What this health is worth once the backend's port has been closed, or it has been silent or has restarted.
    pub fn after_absence(self) -> Self {
        match self {
            Self::Good | Self::Stale => Self::Returning,
            Self::Wrong => Self::Replaying,
            other => other,
        }
    }

    /// The health to go by when a backend had both at some time during one query.
    pub fn and(self, other: Self) -> Self {
        let worse = self.max(other);
        if self.min(other).may_be_replaying() {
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
    fn a_backend_that_was_away_may_be_replaying_whatever_its_probes_say() {
        for health in [Good, Stale, Unprobed, Returning, Wrong, Replaying, Silent] {
            assert!(health.after_absence().may_be_replaying(), "{health:?}");
        }
    }

    #[test]
    fn a_verdict_between_send_and_reply_never_raises_health() {
        assert_eq!(Returning.and(Good), Returning);
        assert_eq!(Good.and(Wrong), Wrong);
        assert!(Wrong.and(Unprobed).may_be_replaying());
    }
}
