//! The watches on single services that one server carries. Nothing here does I/O.
//!
//! A watch begins with a short read of its service's index, and goes on as one blocking query after another. Any
//! reply that is not plainly a wake-up or the end of a wait ends the watch, which begins again in its turn.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use super::allowance::{Allowance, MOST_STREAMS};
use crate::{
    consul::{ApiError, Blocking, ScopeIndex},
    policy::ServiceEvent,
};

/// A flapping service is asked about no more often than this, so its changes show this much later at most.
const QUERY_SPACING: Duration = Duration::from_millis(100);
/// Go's HTTP/2 server allows 250 streams on a connection.
const STREAMS_PER_LINE: usize = 200;
/// How many spot checks may be under way. Each reading that finds the catalog moved starts some.
const SPOT_CHECKS: usize = 2;
/// A watched service keeps its place against one that is asked for up to this many times as often.
const INCUMBENT_WEIGHT: f32 = 1.5;

pub type Service = Arc<str>;

/// A read to make.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ServiceRead {
    pub service: Service,
    pub purpose: ReadPurpose,
    /// Which of the server's lines carries it.
    pub line: usize,
    pub at: Instant,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ReadPurpose {
    Begin,
    Wait(Blocking),
    /// Finds a change that a blocking query has slept through, as behind a proxy that swallows them.
    SpotCheck,
}

/// What the caller must do next.
#[derive(Debug, Default)]
pub struct Actions {
    pub reads: Vec<ServiceRead>,
    pub news: Vec<(Service, ServiceEvent)>,
}

/// A watch has one read under way for as long as it is in the table.
struct Slot {
    line: usize,
    phase: WatchPhase,
    /// The catalog's index when the service's own was last read.
    checked_at: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum WatchPhase {
    Beginning,
    Held {
        index: u64,
    },
    /// The watch has ended, and its read has yet to return.
    Ending,
}

pub struct ServiceWatches {
    pub allowance: Allowance,
    slots: HashMap<Service, Slot>,
    /// The most asked for first.
    wanted: Vec<Service>,
    spot_checks: usize,
}

impl ServiceWatches {
    pub fn new(allowance: Allowance) -> Self {
        Self {
            allowance,
            slots: HashMap::new(),
            wanted: Vec::new(),
            spot_checks: 0,
        }
    }

    pub fn is_held(&self, service: &str) -> bool {
        let slot = self.slots.get(service);
        slot.is_some_and(|slot| matches!(slot.phase, WatchPhase::Held { .. }))
    }

    pub fn held(&self) -> usize {
        self.slots
            .keys()
            .filter(|service| self.is_held(service))
            .count()
    }

    /// Takes the services that are dealt to this server, each with its demand, and ends the watches on the others.
    pub fn want(&mut self, demand: HashMap<Service, f32>, now: Instant, actions: &mut Actions) {
        let mut ranked: Vec<_> = demand.into_iter().collect();
        for (service, queries) in &mut ranked {
            if self.is_held(service) {
                *queries *= INCUMBENT_WEIGHT;
            }
        }
        ranked.sort_unstable_by(|a, b| b.1.total_cmp(&a.1).then_with(|| a.0.cmp(&b.0)));
        ranked.truncate(self.allowance.most(now));
        self.wanted = ranked.into_iter().map(|(service, _)| service).collect();

        let wanted: HashSet<_> = self.wanted.iter().collect();
        for (service, slot) in &mut self.slots {
            if !wanted.contains(service) {
                slot.end(service, actions);
            }
        }
    }

    /// The server is in doubt. Its reads keep their places until they return.
    pub fn end_all(&mut self, actions: &mut Actions) {
        for (service, slot) in &mut self.slots {
            slot.end(service, actions);
        }
    }

    /// The caller has dropped every read.
    pub fn forget_reads(&mut self) {
        self.slots.clear();
        self.spot_checks = 0;
    }

    /// Begins the watches for which there is room, and some spot checks. The server must be known to be alive.
    pub fn advance(&mut self, catalog_index: u64, now: Instant, actions: &mut Actions) {
        let mut loads = [0; MOST_STREAMS / STREAMS_PER_LINE];
        for slot in self.slots.values() {
            loads[slot.line] += 1;
        }
        for service in &self.wanted {
            if self.slots.contains_key(service) {
                continue;
            }
            let Some(line) = loads.iter().position(|&load| load < STREAMS_PER_LINE) else {
                break;
            };
            if self.slots.len() >= self.allowance.most(now) || !self.allowance.take_turn(now) {
                break;
            }
            loads[line] += 1;
            let slot = Slot {
                line,
                phase: WatchPhase::Beginning,
                checked_at: catalog_index,
            };
            actions
                .reads
                .push(slot.read(service, ReadPurpose::Begin, now));
            self.slots.insert(service.clone(), slot);
        }
        self.spot_check(catalog_index, now, actions);
    }

    fn spot_check(&mut self, catalog_index: u64, now: Instant, actions: &mut Actions) {
        while self.spot_checks < SPOT_CHECKS {
            let unchecked = self.slots.iter_mut().filter(|(_, slot)| {
                matches!(slot.phase, WatchPhase::Held { .. }) && slot.checked_at < catalog_index
            });
            let Some((service, slot)) = unchecked.min_by_key(|(_, slot)| slot.checked_at) else {
                return;
            };
            slot.checked_at = catalog_index;
            self.spot_checks += 1;
            actions
                .reads
                .push(slot.read(service, ReadPurpose::SpotCheck, now));
        }
    }

    fn take_spot_check(
        &mut self,
        service: &Service,
        reply: Result<ScopeIndex, ApiError>,
        actions: &mut Actions,
    ) {
        self.spot_checks = self.spot_checks.saturating_sub(1);
        if let (Ok(reply), Some(slot)) = (reply, self.slots.get_mut(service))
            && matches!(slot.phase, WatchPhase::Held { index } if reply.index > index)
        {
            slot.phase = WatchPhase::Held { index: reply.index };
            actions.news.push((service.clone(), ServiceEvent::Woke));
        }
    }

    pub fn take_reply(
        &mut self,
        read: &ServiceRead,
        reply: Result<ScopeIndex, ApiError>,
        now: Instant,
        actions: &mut Actions,
    ) {
        let service = &read.service;
        if read.purpose == ReadPurpose::SpotCheck {
            return self.take_spot_check(service, reply, actions);
        }
        let open = self.slots.len();
        let Some(slot) = self.slots.get_mut(service) else {
            return;
        };
        let index = match (reply, read.purpose) {
            _ if slot.phase == WatchPhase::Ending => None,
            (Ok(reply), ReadPurpose::Wait(blocking)) => {
                let has_waited = now >= read.at + blocking.wait;
                if reply.index > blocking.index {
                    actions.news.push((service.clone(), ServiceEvent::Woke));
                }
                // A query that returns early with no higher index is what a restored snapshot looks like.
                let is_plain =
                    reply.index > blocking.index || reply.index == blocking.index && has_waited;
                if is_plain { Some(reply.index) } else { None }
            }
            (Ok(reply), _) => {
                self.allowance.set_multiplexed(reply.is_multiplexed);
                actions.news.push((service.clone(), ServiceEvent::Began));
                Some(reply.index)
            }
            (Err(error), purpose) => {
                if is_refusal(&error, purpose, &self.allowance) {
                    self.allowance.note_refusal(open, now);
                }
                None
            }
        };
        let Some(index) = index else {
            if slot.phase != WatchPhase::Ending {
                self.allowance.note_failure(now);
            }
            slot.end(service, actions);
            self.slots.remove(service);
            return;
        };
        slot.phase = WatchPhase::Held { index };
        let blocking = Blocking {
            index,
            wait: self.allowance.wait(),
        };
        let at = match read.purpose {
            ReadPurpose::Begin => now,
            _ => now.max(read.at + QUERY_SPACING),
        };
        actions
            .reads
            .push(slot.read(service, ReadPurpose::Wait(blocking), at));
    }
}

impl Slot {
    fn read(&self, service: &Service, purpose: ReadPurpose, at: Instant) -> ServiceRead {
        ServiceRead {
            service: service.clone(),
            purpose,
            line: self.line,
            at,
        }
    }

    fn end(&mut self, service: &Service, actions: &mut Actions) {
        if let WatchPhase::Held { .. } = std::mem::replace(&mut self.phase, WatchPhase::Ending) {
            actions.news.push((service.clone(), ServiceEvent::Ended));
        }
    }
}

/// At its limit of connections, an older Consul closes a new one without a word.
fn is_refusal(error: &ApiError, purpose: ReadPurpose, allowance: &Allowance) -> bool {
    match error {
        ApiError::RateLimited(_) => true,
        ApiError::Unreachable(_) => purpose == ReadPurpose::Begin && !allowance.is_multiplexed(),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ServiceEvent::*;

    struct Rig {
        watches: ServiceWatches,
        start: Instant,
        reads: Vec<ServiceRead>,
    }

    impl Rig {
        fn new() -> Self {
            let start = Instant::now();
            Self {
                watches: ServiceWatches::new(Allowance::new(false, start)),
                start,
                reads: Vec::new(),
            }
        }

        fn at(&self, millis: u64) -> Instant {
            self.start + Duration::from_millis(millis)
        }

        fn step(
            &mut self,
            millis: u64,
            step: impl FnOnce(&mut ServiceWatches, Instant, &mut Actions),
        ) -> Vec<ServiceEvent> {
            let (now, mut actions) = (self.at(millis), Actions::default());
            step(&mut self.watches, now, &mut actions);
            self.reads.extend(actions.reads);
            actions.news.into_iter().map(|(_, event)| event).collect()
        }

        fn want(&mut self, millis: u64, demand: &[(&str, f32)]) -> Vec<ServiceEvent> {
            let demand = demand.iter().map(|&(name, queries)| (name.into(), queries));
            self.step(millis, |watches, now, actions| {
                watches.want(demand.collect(), now, actions);
                watches.advance(1, now, actions);
            })
        }

        /// Answers the latest read.
        fn reply(&mut self, millis: u64, index: u64) -> Vec<ServiceEvent> {
            let read = self.reads.pop().unwrap();
            let reply = Ok(ScopeIndex {
                index,
                is_multiplexed: false,
            });
            self.step(millis, |watches, now, actions| {
                watches.take_reply(&read, reply, now, actions)
            })
        }
    }

    #[test]
    fn only_a_higher_index_or_a_whole_wait_keeps_a_watch() {
        let mut rig = Rig::new();
        rig.want(0, &[("web", 1.0)]);
        assert_eq!(rig.reply(1, 7), [Began]);
        assert_eq!(rig.reply(5100, 7), []);
        assert_eq!(rig.reply(5110, 8), [Woke]);
        assert_eq!(rig.reads[0].at, rig.at(5200), "a flapping service is paced");
        assert_eq!(rig.reply(6000, 8), [Ended], "a snapshot was restored");

        rig.want(6500, &[("web", 1.0)]);
        assert!(rig.reads.is_empty(), "a failure pauses new watches");
        rig.want(7000, &[("web", 1.0)]);
        assert_eq!(rig.reply(7001, 3), [Began]);
    }

    #[test]
    fn a_spot_check_finds_what_a_blocking_query_slept_through() {
        let mut rig = Rig::new();
        rig.want(0, &[("web", 1.0)]);
        rig.reply(1, 7);
        for (catalog_index, own_index, news) in [(8, 7, &[][..]), (9, 9, &[Woke])] {
            rig.step(500, |watches, now, actions| {
                watches.advance(catalog_index, now, actions)
            });
            assert_eq!(rig.reply(501, own_index), news);
        }
        assert_eq!(rig.reads.len(), 1, "the blocking query still waits");
    }

    #[test]
    fn an_ended_watch_keeps_its_connection_until_its_read_returns() {
        let mut rig = Rig::new();
        let names: Vec<_> = (0..20).map(|n| format!("s{n:02}")).collect();
        let demand =
            |from: usize| Vec::from_iter(names[from..][..10].iter().map(|it| (&**it, 1.0)));
        rig.want(1000, &demand(0));
        assert_eq!(rig.reads.len(), 8);
        rig.want(2000, &demand(10));
        assert_eq!(rig.reads.len(), 8);
        assert_eq!(rig.reply(2001, 7), []);
        rig.want(3000, &demand(10));
        assert_eq!((rig.reads.len(), &*rig.reads[7].service), (8, "s10"));
    }
}
