//! A zone's backends, and the choice among them.

use std::{net::SocketAddr, time::Instant};

use foldhash::HashMap;
use rand::{RngExt, rngs::StdRng};
use slotmap::SlotMap;

use super::{
    attempt::AttemptLog,
    backend::{Backend, Rank},
    budget::Budgets,
    latency::Distance,
    rounds::Rounds,
};
use crate::{
    backend::Health,
    engine::{
        keys::{BackendKey, ZoneKey},
        zone::PerGroup,
    },
    policy::{self, Strategy},
};

pub(super) type Backends = SlotMap<BackendKey, Backend>;

/// Flights of one batch that go to the same backend: as many as the kernel takes as one segmented message.
const BATCH_FLIGHTS: u8 = 64;
/// More than any Consul cluster has servers. It bounds the cost of a name that fails everywhere.
pub(super) const MAX_ATTEMPTS_PER_FLIGHT: usize = 8;

/// The backend that this batch's flights go to, so that they leave in one system call.
#[derive(Clone, Copy)]
struct BatchChoice {
    batch: Instant,
    backend: BackendKey,
    flights_left: u8,
}

/// What a choice is made from.
pub(super) struct Candidates<'a> {
    pub backends: &'a Backends,
    pub asked: &'a AttemptLog,
    pub max_attempts: usize,
    pub now: Instant,
}

pub(super) struct Pool {
    pub budgets: Budgets,
    pub distances: PerGroup<Distance>,
    members: Vec<BackendKey>,
    best: Health,
    /// Some member that is not drained is usable.
    can_spare_drained: bool,
    in_listed_order: bool,
    batch_choice: Option<BatchChoice>,
}

impl Default for Pool {
    fn default() -> Self {
        Self {
            budgets: Budgets::default(),
            distances: PerGroup::default(),
            members: Vec::new(),
            best: Health::Silent,
            can_spare_drained: false,
            in_listed_order: false,
            batch_choice: None,
        }
    }
}

impl Pool {
    /// Backends that stay keep their counters and what was learned about them.
    pub fn update(
        &mut self,
        zone: ZoneKey,
        rules: &policy::Zone,
        backends: &mut Backends,
        rounds: &Rounds,
    ) {
        let mut known: HashMap<_, _> = self
            .members
            .drain(..)
            .map(|key| (backends[key].address(), key))
            .collect();
        for &verdict in &rules.backends {
            let key = known
                .remove(&verdict.address)
                .unwrap_or_else(|| backends.insert(Backend::new(zone, verdict)));
            backends[key].set_verdict(verdict, rounds.has_closed_port(key));
            self.members.push(key);
        }
        for key in known.into_values() {
            backends[key].retire();
        }
        self.in_listed_order = rules.strategy == Strategy::Ordered;
        self.health_changed(backends);
    }

    pub fn health_changed(&mut self, backends: &Backends) {
        let mut members = self.members.iter().map(|&key| &backends[key]);
        let drains = members
            .clone()
            .map(|backend| (backend.health(), backend.verdict().drained));
        self.best = Health::best_in_use(drains);
        self.can_spare_drained =
            members.any(|backend| backend.health().is_usable() && !backend.verdict().drained);
        self.batch_choice = None;
    }

    pub fn find(&self, address: SocketAddr, backends: &Backends) -> Option<BackendKey> {
        self.members
            .iter()
            .copied()
            .find(|&key| backends[key].address() == address)
    }

    pub fn members(&self) -> &[BackendKey] {
        &self.members
    }

    pub fn has_nobody_to_ask(&self, backends: &Backends) -> bool {
        let mut healths = self.members.iter().map(|&key| backends[key].health());
        healths.all(|health| health == Health::Foreign)
    }

    pub fn best(&self) -> Health {
        self.best
    }

    /// The backend for a flight's first attempt: the `watched` one if nothing speaks against it.
    pub fn choose_first(
        &mut self,
        from: &Candidates<'_>,
        watched: Option<SocketAddr>,
        rng: &mut StdRng,
    ) -> Option<BackendKey> {
        if let Some(key) = watched.and_then(|address| self.find(address, from.backends))
            && let backend = &from.backends[key]
            && let Rank {
                health: Health::Good,
                avoided: false,
                drained: false,
                ..
            } = backend.rank(from.now)
            && backend.has_room(from.max_attempts, from.now)
        {
            return Some(key);
        }
        if let Some(choice) = &mut self.batch_choice
            && choice.batch == from.now
            && choice.flights_left > 0
            && let backend = &from.backends[choice.backend]
            && !backend.is_suspect(from.now)
            && backend.has_room(from.max_attempts, from.now)
        {
            choice.flights_left -= 1;
            return Some(choice.backend);
        }
        let (backend, _) = self.choose(from, Health::Silent, rng)?;
        self.batch_choice = Some(BatchChoice {
            batch: from.now,
            backend,
            flights_left: BATCH_FLIGHTS - 1,
        });
        Some(backend)
    }

    /// Among the best-ranked backends that the flight has not asked, and that are trusted as `worst` or more: the first
    /// listed, or a random one weighted towards the fast and the idle.
    pub fn choose(
        &self,
        from: &Candidates<'_>,
        worst: Health,
        rng: &mut StdRng,
    ) -> Option<(BackendKey, Rank)> {
        if from.asked.count() >= MAX_ATTEMPTS_PER_FLIGHT {
            return None;
        }
        let mut best: Option<(BackendKey, Rank)> = None;
        let mut total_weight = 0.0;
        for &member in &self.members {
            let backend = &from.backends[member];
            let available = self.may_use(backend) && backend.has_room(from.max_attempts, from.now);
            if !available || backend.health() > worst || from.asked.count_to(member) > 0 {
                continue;
            }
            let (rank, weight) = (backend.rank(from.now), backend.weight(from.now));
            match best {
                Some((_, leading)) if rank > leading => {}
                Some((_, leading)) if rank == leading => {
                    total_weight += weight;
                    if !self.in_listed_order && rng.random::<f32>() * total_weight < weight {
                        best = Some((member, rank));
                    }
                }
                _ => (best, total_weight) = (Some((member, rank)), weight),
            }
        }
        best
    }

    pub fn may_use(&self, backend: &Backend) -> bool {
        // A backend that fails its probe may serve another cluster's addresses, so it is not even a hedge.
        let is_last_resort = backend.health().replies_wrongly();
        !(is_last_resort && self.best.is_usable()
            || backend.verdict().drained && self.can_spare_drained)
    }
}
