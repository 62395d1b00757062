//! What a [`Machine`](super::Machine) asks of a health round, and what the round brings back.

use std::time::{Duration, Instant};

use super::Diagnosis;
use crate::{consul::ApiError, policy::DomainName};

/// A health round that has begun.
#[derive(Debug, Clone, Copy)]
pub struct Round {
    pub started: Instant,
    /// A query waits for this round.
    pub is_requested: bool,
    /// The backend's port was found closed, or the connection to its API broke, since the round before.
    pub may_follow_restart: bool,
    /// The agent has not been in step with its leader since it came, or since something went wrong.
    pub is_in_doubt: bool,
    /// The catalog index that the agent should have reached.
    pub(super) least_index: Option<u64>,
}

impl Round {
    /// Whether an agent whose catalog is at `index` must be compared with its leader.
    pub fn needs_comparison(&self, index: u64) -> bool {
        self.is_requested || self.is_in_doubt || Some(index) < self.least_index
    }
}

#[derive(Debug, Clone)]
pub struct Observation {
    pub contact: Contact,
    /// The time that the slowest probe took, or why a probe failed.
    pub probes: Result<Duration, Diagnosis>,
    /// Probe names that got NXDOMAIN and were left out of `probes`, because all their instances are failing.
    pub failed_canaries: Vec<DomainName>,
    /// Whether the backend understands EDNS, if its replies showed that.
    pub edns: Option<bool>,
    /// `None` in a zone that does not use Consul's API.
    pub api: Option<ApiObservation>,
}

/// Whether a backend is there at all, whatever it says. The strongest evidence sorts first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Contact {
    PortClosed,
    Replied,
    Silent,
    /// This host could not ask, or was not listening, so the round shows nothing.
    Unknown,
}

#[derive(Debug, Clone)]
pub struct ApiObservation {
    /// The agent's URL, for messages.
    pub url: String,
    pub reading: Result<Reading, ApiError>,
}

/// What an agent says about its own copy of the catalog.
#[derive(Debug, Clone)]
pub struct Reading {
    pub at: Instant,
    /// The last log entry that changed a service, a node or a check.
    pub index: u64,
    /// How long before `at` the agent heard from a leader.
    pub last_contact: Option<Duration>,
    pub comparison: Comparison,
    /// In lower case, if the round asked for it.
    pub datacenter: Option<String>,
}

/// How an agent stands to its leader.
#[derive(Debug, Clone)]
pub enum Comparison {
    /// The agent hears from a leader, and the round saw no [need](Round::needs_comparison) to ask that leader.
    NotNeeded,
    /// The agent lacks this many of its leader's log entries, which may be none.
    Lacks(u64),
    /// The leader did not say how far its log goes.
    NoWordFromLeader,
    /// The agent knows no leader, or has not heard from one within `max_lag`.
    OutOfTouch(Diagnosis),
}
