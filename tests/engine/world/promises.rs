//! The promises that every reply is held to:
//!
//! 1. While one backend can give the right answer, the client gets it, but for the [`Exception`]s.
//! 2. When none can, it gets the last good answer, or else SERVFAIL within the deadline.
//! 3. Nothing but a last good answer is older than its TTL allows, unless a watch vouches for it.
//! 4. An answer is whole, or it says that it is not.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use dnsgate::{
    backend::{Health, Verdict},
    engine::{Client, Outcome, Transport},
    policy::{DomainName, Policy, Zone},
    wire::rtype,
};
use hickory_proto::{op::ResponseCode, rr::RData};

use super::{
    AGENTS, Conduct, Ended, Exception, World, agent::Given, agent_at, catalog::Catalog,
    exceptions::Link, millis, watch,
};

const LONGEST_DEADLINE: Duration = millis(2000);
const LAST_GOOD_WITHIN: Duration = millis(400);
/// Two failed rounds, of which the second may time out, after most of an interval.
pub const FAULT_NOTICED_WITHIN: Duration = millis(4100);
const DEAF_WATCH_ENDS_WITHIN: Duration = millis(2000);

/// What was so when a query was asked.
pub struct Circumstances {
    pub asked: Instant,
    /// The start of the oldest flight that it can have joined.
    pub began: Instant,
    pub is_udp: bool,
    /// Its name in the zone's own spelling.
    name: String,
    /// `None` if no backend's own answer is due.
    zone: Option<Zone>,
    /// Empty if there is no right answer to hold it to.
    pub links: Vec<Link>,
    /// The agents of the zones that the client may use.
    open_agents: Vec<usize>,
    last_good: Option<Given>,
    pub is_near_cap: bool,
    pub budget_refusals: u64,
}

/// What the checks remember.
#[derive(Default)]
pub struct Record {
    /// An agent has denied names while it passed its probes, which cannot be told from a removal.
    pub may_deny_unseen: bool,
    /// By name: an answer that the gateway has no reason to have forgotten.
    last_good: HashMap<String, Given>,
    pub last_failure: HashMap<String, Instant>,
    /// By zone and agent: since when it has been listed, and since when as good and in use.
    pub listed: HashMap<(DomainName, usize), (Instant, Option<Instant>)>,
    /// By agent: when its last fault ended.
    pub healed: [Option<Instant>; AGENTS],
    pauses: Vec<(Instant, Duration)>,
    pub reloaded: Option<Instant>,
    flushed: Option<Instant>,
    /// The longest `min_ttl` that any zone has had.
    min_ttl: Duration,
}

fn zone_of<'a>(policy: &'a Policy, name: &str) -> Option<&'a Zone> {
    let covering = policy
        .zones
        .iter()
        .filter(|zone| name.ends_with(&format!(".{}", zone.name)));
    covering.max_by_key(|zone| zone.name.wire().len())
}

fn unaliased(policy: &Policy, name: &str) -> String {
    let mut aliases = policy
        .zones
        .iter()
        .flat_map(|zone| zone.aliases.iter().map(move |alias| (alias, &zone.name)));
    let translated = aliases
        .find_map(|(alias, zone)| Some(format!("{}{zone}", name.strip_suffix(alias.as_str())?)));
    translated.unwrap_or(name.into())
}

impl Record {
    pub fn published(&mut self, policy: &Policy, now: Instant) {
        let previous = std::mem::take(&mut self.listed);
        for zone in &policy.zones {
            self.min_ttl = self.min_ttl.max(zone.min_ttl);
            for &Verdict {
                address,
                health,
                drained,
                ..
            } in &zone.backends
            {
                let key = (zone.name.clone(), agent_at(address));
                let (listed, good) = previous.get(&key).copied().unwrap_or((now, None));
                let is_good = health == Health::Good && !drained;
                self.listed
                    .insert(key, (listed, is_good.then(|| good.unwrap_or(now))));
            }
        }
    }

    /// Makes what is known now to have been so since `then`.
    pub fn backdate(&mut self, then: Instant) {
        for (listed, good) in self.listed.values_mut().filter(|(_, good)| good.is_some()) {
            (*listed, *good) = (then, Some(then));
        }
    }

    /// Stored answers outlive a reload, unless it turns them off or gives their name to another zone.
    pub fn reloaded(&mut self, policy: &Policy, now: Instant) {
        let same_zones = self
            .listed
            .keys()
            .all(|(name, _)| policy.zones.iter().any(|zone| zone.name == *name))
            && policy
                .zones
                .iter()
                .all(|zone| self.listed.keys().any(|(name, _)| zone.name == *name));
        if !same_zones
            || policy.cache.is_none()
            || policy.zones.iter().any(|zone| !zone.confirm_nxdomain)
        {
            self.last_good.clear();
        }
        self.reloaded = Some(now);
    }

    pub fn flushed(&mut self, name: &str, now: Instant) {
        self.last_good.retain(|stored, _| !stored.ends_with(name));
        self.flushed = Some(now);
    }

    pub fn paused(&mut self, from: Instant, time: Duration) {
        self.pauses.push((from, time));
    }

    pub fn conduct_changed(&mut self, agent: usize, from: Conduct, now: Instant) {
        if from != Conduct::Honest {
            self.healed[agent] = Some(now);
        }
    }

    pub fn paused_since(&self, then: Instant) -> Duration {
        self.pauses
            .iter()
            .filter(|&&(from, time)| from + time >= then)
            .map(|&(_, time)| time)
            .sum()
    }
}

impl World {
    /// Also checks that no cap is passed.
    pub(super) fn is_near_cap(&self) -> bool {
        let (limits, mut is_near_cap) = (self.engine.policy().limits, false);
        for zone in self.engine.stats(self.now).zones.values() {
            let attempts = zone
                .backends
                .values()
                .map(|backend| backend.counters.outstanding)
                .max()
                .unwrap_or(0);
            let (flights, waiters) = (zone.counters.flights_active, zone.counters.waiters_active);
            for (count, cap) in [
                (flights, limits.flights),
                (waiters, limits.waiters),
                (attempts, limits.backend_attempts),
            ] {
                assert!(count <= cap as u64, "{count} is over the cap of {cap}");
                // One group of names may take half.
                is_near_cap |= 2 * (count + 1) >= cap as u64;
            }
        }
        is_near_cap
    }

    pub(super) fn circumstances(&self, name: &str, client: &Client) -> Circumstances {
        let (policy, stats) = (self.engine.policy(), self.engine.stats(self.now));
        let name = unaliased(policy, name);
        let is_open = |zone: &&Zone| zone.admits(client.peer.ip());
        let open_backends = policy
            .zones
            .iter()
            .filter(is_open)
            .flat_map(|zone| &zone.backends);
        let link = |name: String| {
            let zone = zone_of(policy, &name).filter(is_open)?.clone();
            let mut fallbacks = policy.zones.iter().filter(is_open);
            let fallback = fallbacks
                .find(|other| zone.fallback.as_ref() == Some(&other.name))
                .cloned();
            Some(Link {
                name,
                zone,
                fallback,
            })
        };
        let mut links = Vec::from_iter(link(name.clone()).filter(|_| !name.starts_with("cycle")));
        if !links.is_empty() {
            links.extend(Catalog::cname_target(&name).and_then(link));
        }
        let has_flights = stats
            .zones
            .values()
            .any(|zone| zone.counters.flights_active > 0);
        Circumstances {
            asked: self.now,
            began: self.now
                - if has_flights {
                    LONGEST_DEADLINE
                } else {
                    Duration::ZERO
                },
            links,
            is_udp: client.transport == Transport::Udp,
            zone: zone_of(policy, &name).filter(is_open).cloned(),
            open_agents: open_backends
                .map(|backend| agent_at(backend.address))
                .collect(),
            last_good: self.record.last_good.get(&name).cloned(),
            name,
            is_near_cap: self.is_near_cap(),
            budget_refusals: stats
                .zones
                .values()
                .map(|zone| zone.counters.budget_exhausted)
                .sum(),
        }
    }

    pub(super) fn hold_to_promises(
        &mut self,
        ended: &Ended,
        then: &Circumstances,
    ) -> Option<Exception> {
        let client_spelling = &ended.name;
        let ended = &Ended {
            name: then.name.clone(),
            ..ended.clone()
        };
        let is_undisturbed = self.record.reloaded < Some(ended.asked - LONGEST_DEADLINE);
        let deadline = then.zone.as_ref().filter(|_| is_undisturbed);
        let deadline = deadline.map_or(LONGEST_DEADLINE, |zone| zone.deadline);
        assert!(
            ended.took <= deadline + self.record.paused_since(ended.asked),
            "past the deadline: {ended:?}"
        );
        if let Some(given) = &ended.given {
            self.check_age(ended, given);
            check_records(ended, given, then.is_udp);
            let has_closed_zone = self
                .engine
                .policy()
                .zones
                .iter()
                .any(|zone| zone.allow.is_some());
            let is_leak = has_closed_zone && !then.open_agents.contains(&given.backend);
            assert!(
                !is_leak,
                "from a zone that is closed to the client: {ended:?}"
            );
        }
        let exception = self.check_right_answer(ended, then);
        if ended.rcode() == ResponseCode::ServFail && !ended.took.is_zero() {
            for link in &then.links {
                self.record.last_failure.insert(link.name.clone(), self.now);
            }
        }
        let Some(zone) = then
            .zone
            .as_ref()
            .filter(|_| Catalog::cname_target(&ended.name).is_none())
        else {
            return exception;
        };
        if let Some(given) = &ended.given {
            let is_own = |address| agent_at(address) == given.backend;
            let is_from_fallback = zone.fallback.is_some()
                && !zone.backends.iter().any(|backend| is_own(backend.address));
            let asked = if is_from_fallback {
                client_spelling
            } else {
                &ended.name
            };
            assert_eq!(&given.name, asked, "another name's: {ended:?}");
        }
        if ended.qtype == rtype::A {
            self.check_last_good(ended, then);
            self.remember(ended, zone);
        }
        exception
    }

    pub(super) fn is_owed_last_good(&self, ended: &Ended, then: &Circumstances) -> bool {
        let Some(owed) = &then.last_good else {
            return false;
        };
        let max_stale = self
            .engine
            .policy()
            .cache
            .map_or(Duration::ZERO, |cache| cache.max_stale);
        // A removal may have been believed with no client waiting, as may the word of one that has not heard of the
        // name's return.
        let may_be_removed = self
            .catalog
            .was_absent_since(&ended.name, owed.sent - FAULT_NOTICED_WITHIN);
        self.record.last_good.contains_key(&ended.name)
            && self.now < owed.sent + max_stale
            && !may_be_removed
            && !self.record.may_deny_unseen
    }

    /// Promise 2.
    fn check_last_good(&self, ended: &Ended, then: &Circumstances) {
        let record = &self.record;
        let Some(owed) = then
            .last_good
            .as_ref()
            .filter(|_| self.is_owed_last_good(ended, then))
        else {
            return;
        };
        let longest_wait = LAST_GOOD_WITHIN + record.paused_since(ended.asked);
        if (ended.addresses() == 0 || ended.took > longest_wait) && self.is_outdated(owed) {
            return;
        }
        let is_own = |zone: &Zone| {
            zone.backends
                .iter()
                .any(|it| Some(agent_at(it.address)) == ended.backend())
        };
        let is_fallbacks = then
            .zone
            .as_ref()
            .is_some_and(|zone| zone.fallback.is_some() && !is_own(zone));
        assert!(
            ended.addresses() > 0 && !is_fallbacks,
            "the last good answer was lost: {ended:?}"
        );
        assert!(
            ended.took <= longest_wait,
            "the last good answer was late: {ended:?}"
        );
        let is_replayed = ended
            .given
            .as_ref()
            .is_some_and(|given| given.conduct == Conduct::Replaying);
        // A restart that fits into a pause of this host is unknown until the first round after it.
        let follows_pause = !record.paused_since(ended.asked - millis(5)).is_zero();
        assert!(
            !is_replayed || follows_pause,
            "a replayed answer replaced {owed:?}: {ended:?}"
        );
    }

    /// Whether the answer to another question has shown that this one's service has changed.
    fn is_outdated(&self, owed: &Given) -> bool {
        self.given.iter().any(|other| {
            other.sent >= owed.sent
                && other.service != owed.service
                && (&other.name, other.qtype) != (&owed.name, owed.qtype)
                && Catalog::service_of(&other.name) == Catalog::service_of(&owed.name)
        })
    }

    /// Promise 3.
    fn check_age(&self, ended: &Ended, given: &Given) {
        let ttl = Catalog::ttl(&given.name);
        let lifetime = Duration::from_secs(ttl.into()).max(self.record.min_ttl);
        let age = ended.asked.saturating_duration_since(given.sent);
        let is_marked = ended
            .reply
            .edns
            .as_ref()
            .is_some_and(|edns| !edns.options().options.is_empty());
        let is_young_enough = match ended.outcome {
            Outcome::Stale => {
                is_marked
                    && self
                        .engine
                        .policy()
                        .cache
                        .is_some_and(|it| age < lifetime + it.max_stale)
            }
            Outcome::Watched => self.is_vouched_for(given, ended.asked),
            // A chain's outcome may be that of an earlier part.
            _ if given.name != ended.name => {
                age < LONGEST_DEADLINE.max(lifetime) || self.is_vouched_for(given, ended.asked)
            }
            // Its flight was under way, and the reply had not been waiting for the worker.
            _ if age.is_zero() || ended.outcome != Outcome::Cached && !ended.took.is_zero() => {
                let waited = self.record.pauses.iter().any(|&(from, time)| {
                    time > millis(300)
                        && given.sent <= from
                        && from + time <= ended.asked
                        && age >= lifetime
                });
                age < LONGEST_DEADLINE.max(lifetime) && !waited
            }
            _ => age < lifetime,
        };
        assert!(is_young_enough, "{age:?} old: {ended:?}");
        let left = ttl.saturating_sub(age.as_secs() as u32);
        let mut addresses = ended
            .reply
            .answers
            .iter()
            .filter(|record| matches!(record.data, RData::A(_)));
        assert!(
            ended.is_last_good() || addresses.all(|record| record.ttl <= left),
            "a TTL was renewed: {ended:?}"
        );
    }

    fn is_vouched_for(&self, given: &Given, asked: Instant) -> bool {
        let Some(watcher) = &self.watcher else {
            return false;
        };
        let replaced = self
            .catalog
            .replaced(&given.name, given.service.version)
            .filter(|_| given.is_true);
        let shows_within = |changed: Instant| match watcher.missed >= Some(changed) {
            true => DEAF_WATCH_ENDS_WITHIN,
            false => watch::LONGEST_WAKE_UP + self.record.paused_since(changed),
        };
        given.backend == watcher.server
            && asked < given.sent + watch::MAX_AGE
            && replaced.is_none_or(|changed| asked <= changed + shows_within(changed))
    }

    fn remember(&mut self, ended: &Ended, zone: &Zone) {
        let record = &mut self.record;
        let Some(given) = ended.given.as_ref().filter(|_| {
            ended.is_right() && ended.addresses() > 0 && !ended.reply.metadata.truncation
        }) else {
            return;
        };
        let good_since = record
            .listed
            .get(&(zone.name.clone(), given.backend))
            .and_then(|&(_, good)| good);
        // A closed port makes an agent away for this worker before any verdict does. A reply to a repeated datagram
        // may be to its first copy, so the agent must have been good from the start.
        let is_believed = good_since.is_some_and(|at| at < ended.asked.min(given.sent))
            && given.conduct == Conduct::Honest;
        let is_undisturbed =
            record.reloaded.max(record.flushed) < Some(ended.asked - LONGEST_DEADLINE);
        if is_believed
            && is_undisturbed
            && self.engine.policy().cache.is_some()
            && zone.confirm_nxdomain
            && ended.outcome == Outcome::Forwarded
        {
            record.last_good.insert(ended.name.clone(), given.clone());
        }
    }
}

/// Promise 4.
fn check_records(ended: &Ended, given: &Given, is_udp: bool) {
    let expected = if matches!(ended.qtype, rtype::A | rtype::SRV) {
        given.service.instances.into()
    } else {
        0
    };
    let records = ended
        .reply
        .answers
        .iter()
        .filter(|record| u16::from(record.record_type()) == ended.qtype);
    let is_whole = records.count() == expected;
    assert!(
        is_whole || ended.reply.metadata.truncation,
        "records were dropped in silence: {ended:?}"
    );
    assert!(
        is_udp || is_whole || !ended.is_last_good(),
        "part of an answer was stored: {ended:?}"
    );
    assert_eq!(
        ended.rcode() == ResponseCode::NXDomain,
        given.service.instances == 0,
        "{ended:?}"
    );
}
