//! One worker's view of a zone: its rules, its [`Load`], and the [`Responsiveness`] of its backends.

mod load;
mod name_group;
mod responsiveness;
mod zones;

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use self::{load::Load, responsiveness::Responsiveness};
pub(super) use self::{
    name_group::{NameGroup, PerGroup},
    responsiveness::Outlook,
    zones::Zones,
};
use super::{
    outbox::QueryCounts,
    stats::{BackendStats, ZoneCounters, ZoneStats},
    store::StoreRules,
};
use crate::policy::{self, Watch};

/// Timers and queues take a little time, and the reply is due *by* the deadline.
const DEADLINE_MARGIN: Duration = Duration::from_millis(10);

pub(super) struct WorkerZone {
    pub counts: QueryCounts,
    pub counters: ZoneCounters,
    pub load: Load,
    pub responsiveness: Responsiveness,
    rules: policy::Zone,
    store_rules: StoreRules,
    /// No longer in the policy, and kept only for its flights.
    retired: bool,
}

impl WorkerZone {
    pub fn new(rules: &policy::Zone) -> Self {
        let mut counts = QueryCounts::default();
        counts.zone = Some(rules.name.clone());
        Self {
            counts,
            counters: ZoneCounters::default(),
            load: Load::default(),
            responsiveness: Responsiveness::default(),
            rules: rules.clone(),
            store_rules: StoreRules::new(rules, 0, Duration::ZERO),
            retired: false,
        }
    }

    pub fn update(
        &mut self,
        rules: &policy::Zone,
        identity: u64,
        max_stale: Duration,
        now: Instant,
    ) {
        self.responsiveness.take_verdicts(&self.rules, rules, now);
        let watch = self.store_rules.watch().cloned();
        self.store_rules = StoreRules::new(rules, identity, max_stale);
        self.store_rules.set_watch(watch);
        (self.rules, self.retired) = (rules.clone(), false);
    }

    pub fn retire(&mut self) {
        self.retired = true;
    }

    pub fn is_retired(&self) -> bool {
        self.retired
    }

    pub fn set_watch(&mut self, watch: Option<Arc<Watch>>) {
        self.store_rules.set_watch(watch);
    }

    pub fn rules(&self) -> &policy::Zone {
        &self.rules
    }

    pub fn store_rules(&self) -> &StoreRules {
        &self.store_rules
    }

    pub fn identity(&self) -> u64 {
        self.store_rules.identity
    }

    pub fn deadline_from(&self, start: Instant) -> Instant {
        start + self.rules.deadline.saturating_sub(DEADLINE_MARGIN)
    }

    pub fn group_of(&self, name: &[u8]) -> NameGroup {
        NameGroup::of(name, self.rules.name.wire())
    }

    pub fn stats(&self, backends: BTreeMap<SocketAddr, BackendStats>) -> ZoneStats {
        let counters = ZoneCounters {
            truncated: self.counts.truncated,
            flights_active: self.load.flights.total() as u64,
            waiters_active: self.load.waiters.total() as u64,
            ..self.counters
        };
        ZoneStats {
            queries: self.counts.queries(),
            latency: self.counts.latency.clone(),
            counters,
            backends,
        }
    }
}
