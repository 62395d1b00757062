//! How far a backend is believed, and where an answer came from.

use std::{net::SocketAddr, time::Instant};

use crate::policy::{self, Health};

/// Backends are asked in this order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Trust {
    Good,
    /// It has lost its leader, or lags. Its NXDOMAIN ends only answers older than its last contact with a leader.
    Stale,
    /// Not probed yet, or back from away and not yet checked. It is believed no more than one that is away.
    Unchecked,
    /// It replies, but fails a probe name. Its records are believed if no backend is better, and its NXDOMAIN never.
    FailsProbe,
    /// Its port was closed, it was silent, or it restarted and may be replaying old data. Its records are given only
    /// when nothing is stored, and are never stored.
    Away,
}

impl Trust {
    pub(super) fn of(verdict: &policy::Backend) -> Self {
        let by_standing = match verdict.health {
            Health::Good => Self::Good,
            Health::Stale => Self::Stale,
            Health::Unprobed => Self::Unchecked,
            Health::Wrong => Self::FailsProbe,
            Health::Silent => Self::Away,
        };
        if verdict.away {
            by_standing.and(Self::Unchecked)
        } else {
            by_standing
        }
    }

    /// The trust that is left when both were true at some time.
    pub(super) fn and(self, other: Self) -> Self {
        match (self.min(other), self.max(other)) {
            (Self::Unchecked, Self::FailsProbe) => Self::Away,
            (_, worse) => worse,
        }
    }

    /// Whether what it says about a missing name or type counts.
    pub(super) fn is_usable(self) -> bool {
        self <= Self::Stale
    }

    /// Whether its records may be older than the stored ones.
    pub(super) fn may_be_replaying(self) -> bool {
        matches!(self, Self::Unchecked | Self::Away)
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Good => "good",
            Self::Stale => "stale",
            Self::Unchecked => "unchecked",
            Self::FailsProbe => "fails its probe",
            Self::Away => "away",
        }
    }
}

/// Who gave an answer, and when it was asked.
#[derive(Debug, Clone, Copy)]
pub(super) struct Origin {
    pub backend: SocketAddr,
    /// An answer's age counts from here, since its reply may have waited anywhere on the way.
    pub sent: Instant,
    /// The worse of the backend's trust at the send and at the reply.
    pub trust: Trust,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backend_that_is_away_may_be_replaying_whatever_its_verdict() {
        for health in [
            Health::Good,
            Health::Stale,
            Health::Unprobed,
            Health::Wrong,
            Health::Silent,
        ] {
            let verdict = policy::Backend {
                away: true,
                ..policy::Backend::new(([127, 0, 0, 1], 1).into(), health)
            };
            assert!(Trust::of(&verdict).may_be_replaying(), "{health:?}");
        }
    }

    #[test]
    fn a_verdict_between_send_and_reply_never_raises_trust() {
        assert_eq!(Trust::Unchecked.and(Trust::Good), Trust::Unchecked);
        assert_eq!(Trust::Good.and(Trust::FailsProbe), Trust::FailsProbe);
        assert!(Trust::FailsProbe.and(Trust::Unchecked).may_be_replaying());
    }
}
