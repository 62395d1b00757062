//! One worker's zones.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    ops::{Index, IndexMut},
    time::{Duration, Instant},
};

use slotmap::SlotMap;

use crate::{
    engine::{
        keys::ZoneKey,
        outbox::QueryCounts,
        query::{ClientQuery, Lookup},
        stats::{BackendStats, ZoneStats},
        store::{Known, NameHasher},
        zone::WorkerZone,
    },
    policy::{DomainName, Policy, Routes},
    wire::{Question, Trail},
};

pub(in crate::engine) struct Zones {
    zones: SlotMap<ZoneKey, WorkerZone>,
    /// The policy's zones, in its order.
    keys: Vec<ZoneKey>,
    routes: Routes,
    hasher: NameHasher,
    zoneless: QueryCounts,
}

impl Zones {
    pub fn new(hasher: NameHasher) -> Self {
        let (zones, keys, routes, zoneless) = Default::default();
        Self {
            zones,
            keys,
            routes,
            hasher,
            zoneless,
        }
    }

    pub fn routes(&self) -> &Routes {
        &self.routes
    }

    /// For a position that [`Zones::routes`] gave.
    pub fn key_at(&self, position: usize) -> ZoneKey {
        self.keys[position]
    }

    /// A lookup with the client's subnet, where the zone passes it on.
    pub fn lookup_for(
        &self,
        query: ClientQuery<'_>,
        zone: ZoneKey,
        mut question: Question,
        trail: Trail,
    ) -> Lookup {
        question.subnet = self.zones[zone].rules().subnet_for(
            question.name(),
            query.request.subnet,
            query.client.peer.ip(),
        );
        self.lookup(zone, question, trail)
    }

    pub fn lookup(&self, zone: ZoneKey, question: Question, trail: Trail) -> Lookup {
        Lookup {
            key: self.hasher.key(self.zones[zone].store_rules(), &question),
            question,
            zone,
            trail,
            known: Known::default(),
        }
    }

    /// `None` if the zone has left the policy.
    pub fn get_current(&self, key: ZoneKey) -> Option<&WorkerZone> {
        self.zones.get(key).filter(|zone| !zone.is_retired())
    }

    pub fn named(&self, name: &DomainName) -> Option<ZoneKey> {
        self.routes
            .zone_named(name)
            .map(|position| self.key_at(position))
    }

    pub fn hasher(&self) -> &NameHasher {
        &self.hasher
    }

    /// The policy's zones.
    pub fn current(&self) -> impl Iterator<Item = (ZoneKey, &WorkerZone)> {
        self.iter().filter(|(_, zone)| !zone.is_retired())
    }

    /// Every zone, retired or not.
    pub fn iter(&self) -> impl Iterator<Item = (ZoneKey, &WorkerZone)> {
        self.zones.iter()
    }

    /// Where the queries of a zone are counted, or those that reached none that still exists.
    pub fn counts(&mut self, zone: Option<ZoneKey>) -> &mut QueryCounts {
        match zone.and_then(|zone| self.zones.get_mut(zone)) {
            Some(zone) => &mut zone.counts,
            None => &mut self.zoneless,
        }
    }

    pub fn zoneless(&self) -> &QueryCounts {
        &self.zoneless
    }

    pub fn stats(
        &self,
        backends: impl Fn(ZoneKey) -> BTreeMap<SocketAddr, BackendStats>,
    ) -> BTreeMap<DomainName, ZoneStats> {
        self.current()
            .map(|(key, zone)| (zone.rules().name.clone(), zone.stats(backends(key))))
            .collect()
    }

    /// Zones that stay keep their counters and what was learned about them.
    pub fn update(&mut self, policy: &Policy, now: Instant) {
        self.zones.values_mut().for_each(WorkerZone::retire);
        let max_stale = policy.cache.map_or(Duration::ZERO, |cache| cache.max_stale);
        let mut keys = Vec::new();
        for rules in &policy.zones {
            let key = self
                .named(&rules.name)
                .unwrap_or_else(|| self.zones.insert(WorkerZone::new(rules)));
            self.zones[key].update(rules, self.hasher.identity(rules), max_stale, now);
            keys.push(key);
        }
        self.keys = keys;
        self.routes = Routes::new(&policy.zones);
        self.zones
            .retain(|_, zone| !zone.is_retired() || zone.load.flights.total() > 0);
    }
}

impl Index<ZoneKey> for Zones {
    type Output = WorkerZone;

    fn index(&self, key: ZoneKey) -> &WorkerZone {
        &self.zones[key]
    }
}

impl IndexMut<ZoneKey> for Zones {
    fn index_mut(&mut self, key: ZoneKey) -> &mut WorkerZone {
        &mut self.zones[key]
    }
}
