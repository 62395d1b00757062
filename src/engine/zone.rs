//! One worker's view of a zone: its rules, its load, and whether its backends are answering.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    freshness,
    lookup::Lookup,
    name_group::{NameGroup, PerGroup},
    outbox::QueryCounts,
    outcome::Outcome,
    presentation::Presentation,
    stats::{BackendStats, ZoneCounters, ZoneStats},
    trust::Trust,
};
use crate::{
    policy::{self, Health, Limits, Oversize, Watch, ZoneKind, consul_name::ConsulName},
    wire::{self, Question, Subnet, Ttl},
};

/// An answer this recent outweighs the probes' word that every backend is silent. Two default probe intervals.
const ANSWER_MEMORY: Duration = Duration::from_secs(2);
/// During an outage, one query in this time goes upstream, so that its end is seen before the probes see it.
const OUTAGE_CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// A name group that has had no answer for this long is failing. It is the client response timer.
const GROUP_FAILING_AFTER: Duration = Duration::from_millis(400);
/// Timers and queues take a little time, and the reply is due *by* the deadline.
const DEADLINE_MARGIN: Duration = Duration::from_millis(10);

#[derive(Default, Clone, Copy)]
struct Load {
    flights: usize,
    waiters: usize,
}

#[derive(Default)]
struct GroupState {
    load: Load,
    /// When a name that used to work last hung, with the whole zone silent.
    last_hang: Option<Instant>,
    has_answered: bool,
    /// The start of its first flight since its last answer.
    unanswered_since: Option<Instant>,
}

/// How a name group's questions have fared lately.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum GroupHealth {
    Answered,
    Untried,
    /// As the names of a dead datacenter do.
    Failing,
}

pub(super) struct Zone {
    pub counts: QueryCounts,
    pub counters: ZoneCounters,
    rules: policy::Zone,
    store_rules: freshness::Rules,
    identity: u64,
    load: Load,
    groups: PerGroup<GroupState>,
    all_silent: bool,
    awaits_verdicts: bool,
    /// When a backend last came or got a better verdict.
    improved: Option<Instant>,
    last_answer: Option<Instant>,
    next_outage_check: Option<Instant>,
    /// No longer in the policy, and kept only for its flights.
    retired: bool,
}

impl Zone {
    pub fn new(rules: &policy::Zone) -> Self {
        let mut counts = QueryCounts::default();
        counts.zone = Some(rules.name.clone());
        Self {
            counts,
            counters: ZoneCounters::default(),
            rules: rules.clone(),
            store_rules: freshness::Rules {
                zone: rules.name.clone(),
                fallback: None,
                min_ttl: rules.min_ttl,
                max_stale: Duration::ZERO,
                best_trust: Trust::Away,
                watch: None,
            },
            identity: 0,
            load: Load::default(),
            groups: PerGroup::default(),
            all_silent: true,
            awaits_verdicts: false,
            improved: None,
            last_answer: None,
            next_outage_check: None,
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
        let has_improved = |new: &policy::Backend| {
            let old = self
                .rules
                .backends
                .iter()
                .find(|old| old.address == new.address);
            old.is_none_or(|old| Trust::of(new) < Trust::of(old) || old.drained && !new.drained)
        };
        if rules.backends != self.rules.backends && rules.backends.iter().any(has_improved) {
            self.improved = Some(now);
        }
        let best_trust = rules
            .backends
            .iter()
            .map(Trust::of)
            .min()
            .unwrap_or(Trust::Away);
        let mut states = rules.backends.iter().map(|backend| backend.health);
        self.awaits_verdicts =
            best_trust != Trust::Good && states.clone().any(|it| it == Health::Unprobed);
        self.all_silent = states.all(|it| it == Health::Silent);
        let (fallback, min_ttl) = (rules.fallback.clone(), rules.min_ttl);
        self.store_rules = freshness::Rules {
            fallback,
            min_ttl,
            max_stale,
            best_trust,
            ..self.store_rules.clone()
        };
        (self.rules, self.identity, self.retired) = (rules.clone(), identity, false);
    }

    pub fn retire(&mut self) {
        self.retired = true;
    }

    pub fn set_watch(&mut self, watch: Option<Arc<Watch>>) {
        self.store_rules.watch = watch;
    }

    /// The backend whose answer to this name could be reused on the watch's word.
    pub fn watched_server(&self, name: &[u8], now: Instant) -> Option<SocketAddr> {
        let watch = self.store_rules.watch.as_ref()?;
        watch
            .covers(&self.consul_name(name)?, now)
            .then_some(watch.server)
    }

    pub fn store_rules(&self) -> &freshness::Rules {
        &self.store_rules
    }

    pub fn identity(&self) -> u64 {
        self.identity
    }

    /// Whether no backend is good, and some have yet to be probed.
    pub fn awaits_verdicts(&self) -> bool {
        self.awaits_verdicts
    }

    pub fn improved(&self) -> Option<Instant> {
        self.improved
    }

    pub fn has_flights(&self) -> bool {
        self.load.flights > 0
    }

    pub fn rules(&self) -> &policy::Zone {
        &self.rules
    }

    pub fn deadline_from(&self, start: Instant) -> Instant {
        start + self.rules.deadline.saturating_sub(DEADLINE_MARGIN)
    }

    pub fn asks_cloud_resolver(&self) -> bool {
        self.rules
            .backends
            .first()
            .is_some_and(|backend| policy::is_cloud_resolver(backend.address.ip()))
    }

    pub fn is_consul(&self) -> bool {
        self.rules.kind == ZoneKind::Consul
    }

    pub fn is_retired(&self) -> bool {
        self.retired
    }

    pub fn consul_name<'a>(&self, name: &'a [u8]) -> Option<ConsulName<'a>> {
        self.is_consul()
            .then(|| ConsulName::parse(name, self.rules.name.wire()))?
    }

    fn is_prepared_query(&self, name: &[u8]) -> bool {
        // Most names are ruled out without being parsed.
        wire::labels(name).any(|label| label == b"query")
            && self
                .consul_name(name)
                .is_some_and(|name| name.is_prepared_query())
    }

    /// A subnet goes upstream only where it can change the answer, because it keeps queries from sharing one.
    pub fn subnet_for(&self, name: &[u8], given: Option<Subnet>, client: IpAddr) -> Option<Subnet> {
        if given.is_none() && !self.rules.client_subnet {
            return None;
        }
        let prepared = self.is_prepared_query(name);
        let own = (prepared && self.rules.client_subnet).then(|| Subnet::host(client));
        given.filter(|_| prepared || !self.is_consul()).or(own)
    }

    /// How to present an answer that has been used `uses` times before.
    pub fn presentation(
        &self,
        question: &Question,
        outcome: Outcome,
        ttl: Ttl,
        uses: usize,
    ) -> Presentation {
        let subset = self.rules.oversize == Oversize::Subset;
        let is_ordered = (uses > 0 || subset) && self.is_prepared_query(question.name());
        Presentation {
            outcome,
            ttl,
            rotation: if is_ordered { 0 } else { uses },
            subset,
            is_ordered,
            scoped: question.subnet.is_some(),
            backend: None,
        }
    }

    pub fn group_of(&self, name: &[u8]) -> NameGroup {
        NameGroup::of(name, self.rules.name.wire())
    }

    /// A group may take half of what the others leave free. Names known to work may take all of it.
    fn load_against(&mut self, lookup: &Lookup, group: NameGroup) -> Load {
        let own = if lookup.has_last_good {
            Load::default()
        } else {
            self.groups.get(group).load
        };
        Load {
            flights: self.load.flights + own.flights,
            waiters: self.load.waiters + own.waiters,
        }
    }

    pub fn has_room_for_flight(
        &mut self,
        lookup: &Lookup,
        group: NameGroup,
        limits: &Limits,
    ) -> bool {
        self.load_against(lookup, group).flights < limits.flights
    }

    pub fn has_room_for_waiter(
        &mut self,
        lookup: &Lookup,
        group: NameGroup,
        limits: &Limits,
    ) -> bool {
        self.load_against(lookup, group).waiters < limits.waiters
    }

    pub fn flight_started(&mut self, group: NameGroup, now: Instant) {
        self.counters.flights += 1;
        self.load.flights += 1;
        let group = self.groups.get(group);
        group.load.flights += 1;
        group.unanswered_since.get_or_insert(now);
    }

    pub fn flight_ended(&mut self, group: NameGroup) {
        self.load.flights -= 1;
        self.groups.get(group).load.flights -= 1;
    }

    pub fn waiter_added(&mut self, group: NameGroup) {
        self.load.waiters += 1;
        self.groups.get(group).load.waiters += 1;
    }

    pub fn waiter_left(&mut self, group: NameGroup) {
        self.load.waiters -= 1;
        self.groups.get(group).load.waiters -= 1;
    }

    pub fn note_answer(&mut self, group: NameGroup, now: Instant) {
        self.last_answer = Some(now);
        let group = self.groups.get(group);
        (group.has_answered, group.unanswered_since) = (true, None);
    }

    pub fn group_health(&mut self, group: NameGroup, now: Instant) -> GroupHealth {
        let group = self.groups.get(group);
        match group.unanswered_since {
            Some(since) if now - since > GROUP_FAILING_AFTER => GroupHealth::Failing,
            _ if group.has_answered => GroupHealth::Answered,
            _ => GroupHealth::Untried,
        }
    }

    /// Notes that a name that used to work has had no answer since `started`.
    pub fn note_hang(&mut self, group: NameGroup, started: Instant, now: Instant) {
        if self.last_answer.is_none_or(|then| then <= started) {
            self.groups.get(group).last_hang = Some(now);
        }
    }

    /// Whether a name of this group has hung, and no backend has answered anything since.
    pub fn is_hanging(&mut self, group: NameGroup) -> bool {
        self.groups.get(group).last_hang > self.last_answer
    }

    pub fn is_in_outage(&self, now: Instant) -> bool {
        self.all_silent
            && self
                .last_answer
                .is_none_or(|then| now >= then + ANSWER_MEMORY)
    }

    /// Whether a query may go upstream in spite of the outage.
    pub fn claim_outage_check(&mut self, now: Instant) -> bool {
        let due = self.next_outage_check.is_none_or(|next| now >= next);
        if due {
            self.next_outage_check = Some(now + OUTAGE_CHECK_INTERVAL);
        }
        due
    }

    pub fn stats(&self, backends: BTreeMap<SocketAddr, BackendStats>) -> ZoneStats {
        let counters = ZoneCounters {
            truncated: self.counts.truncated,
            flights_active: self.load.flights as u64,
            waiters_active: self.load.waiters as u64,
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
