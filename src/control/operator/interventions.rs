//! The changes that are in force, and the part of them that is saved.

use std::{fmt, net::SocketAddr, sync::Arc, time::SystemTime};

use serde::{Deserialize, Serialize};

use super::{Override, drain::with_node};
use crate::{
    backend::BackendReport,
    config::{Config, LogLevel},
    policy::{Policy, Routes},
};

/// Who made a change, and how long it lasts.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Term {
    pub uid: u32,
    #[serde(with = "humantime_serde")]
    pub since: SystemTime,
    #[serde(with = "humantime_serde")]
    pub until: Option<SystemTime>,
}

impl Term {
    fn has_ended(&self, now: SystemTime) -> bool {
        self.until.is_some_and(|until| until <= now)
    }
}

impl fmt::Display for Term {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.until {
            Some(until) => write!(f, "until {}", humantime::format_rfc3339_seconds(until)),
            None => f.write_str("until further notice"),
        }
    }
}

/// A drain outlasts the backend's place in a zone, since a server that restarts may leave the catalog and come back.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Drain {
    pub address: SocketAddr,
    /// The server's name when the drain began.
    #[serde(default)]
    pub node: Option<String>,
    #[serde(flatten)]
    pub term: Term,
}

impl Drain {
    pub fn backend(&self) -> String {
        with_node(self.address, self.node.as_deref())
    }
}

impl fmt::Display for Drain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "drain of {} {}", self.backend(), self.term)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct LevelChange {
    pub level: LogLevel,
    #[serde(flatten)]
    pub term: Term,
}

impl fmt::Display for LevelChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "log level {} {}", self.level, self.term)
    }
}

#[derive(Debug, Clone, Default)]
pub struct Interventions {
    pub drains: Vec<Drain>,
    pub overrides: Vec<Override>,
    pub log_level: Option<LevelChange>,
    /// Rises with each change.
    revision: u64,
}

/// The contents of the file. A log level is left out, so that a restart is a way back to the configured one.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Saved {
    drains: Vec<Drain>,
    overrides: Vec<Override>,
}

impl Interventions {
    pub(super) fn restored(Saved { drains, overrides }: Saved) -> Self {
        Self {
            drains,
            overrides,
            ..Self::default()
        }
    }

    /// `None` if there is nothing to save.
    pub(super) fn to_saved(&self) -> Option<Saved> {
        if self.drains.is_empty() && self.overrides.is_empty() {
            return None;
        }
        Some(Saved {
            drains: self.drains.clone(),
            overrides: self.overrides.clone(),
        })
    }

    pub(super) fn revision(&self) -> u64 {
        self.revision
    }

    /// A copy to make the next change in.
    pub(super) fn successor(&self) -> Self {
        Self {
            revision: self.revision + 1,
            ..self.clone()
        }
    }

    /// The policy with the overrides in it. The drains reach it through the backends' reports.
    pub fn applied_to(&self, mut policy: Policy) -> Arc<Policy> {
        let routes = Routes::new(&policy.zones);
        for entry in &self.overrides {
            entry.add_to(&mut policy.fixed, &routes);
        }
        Arc::new(policy)
    }

    pub fn drained_addresses(&self) -> Vec<SocketAddr> {
        self.drains.iter().map(|drain| drain.address).collect()
    }

    pub(super) fn is_drained(&self, backend: SocketAddr) -> bool {
        self.drains.iter().any(|drain| drain.address == backend)
    }

    /// Whether a backend would be drained under these interventions, by a command or by Consul's maintenance mode.
    pub(super) fn takes_out(&self, backend: &BackendReport) -> bool {
        backend.maintenance || self.is_drained(backend.address)
    }

    pub fn level(&self, config: &Config) -> LogLevel {
        match self.log_level {
            Some(change) => change.level,
            None => config.log.level,
        }
    }

    pub(super) fn next_end(&self) -> Option<SystemTime> {
        let drains = self.drains.iter().map(|drain| drain.term);
        let overrides = self.overrides.iter().map(|entry| entry.term);
        let log_level = self.log_level.map(|change| change.term);
        let terms = drains.chain(overrides).chain(log_level);
        terms.filter_map(|term| term.until).min()
    }

    /// Removes what has ended, and describes it.
    pub(super) fn end_due(&mut self, now: SystemTime) -> Vec<String> {
        let ended = Self {
            drains: self
                .drains
                .extract_if(.., |drain| drain.term.has_ended(now))
                .collect(),
            overrides: self
                .overrides
                .extract_if(.., |entry| entry.term.has_ended(now))
                .collect(),
            log_level: self.log_level.take_if(|change| change.term.has_ended(now)),
            revision: 0,
        };
        self.revision += 1;
        ended.describe()
    }

    pub(super) fn describe(&self) -> Vec<String> {
        let drains = self.drains.iter().map(Drain::to_string);
        let overrides = self.overrides.iter().map(Override::to_string);
        let log_level = self.log_level.map(|change| change.to_string());
        drains.chain(overrides).chain(log_level).collect()
    }
}
