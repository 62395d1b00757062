//! The health rounds that this worker has asked for. One request is open for a backend, however many flights wait.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use tracing::debug;

use super::{Upstream, blame::Blame, exchange::AttemptContext, request::FlightRequest};
use crate::{
    backend::Health,
    engine::{
        keys::{AttemptKey, BackendKey, FlightKey, ZoneKey},
        outbox::Outbox,
        zone::{WorkerZone, Zones},
    },
    policy::{RoundRequest, RoundResult},
};

/// A request is lost only if the monitor's queue is full. This is the default timeout of a probe.
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(1);

impl Upstream {
    /// Asks for a health round of the backend. [`Upstream::round_finished`] will name the flight.
    pub fn await_round(
        &mut self,
        backend: BackendKey,
        request: &FlightRequest,
        context: &mut AttemptContext<'_>,
    ) {
        if let Some(round) = self.round_of(backend, context.zone) {
            debug!(
                "{}: waiting for a health round of {}",
                request.lookup, round.backend
            );
            let waiting = Waiting {
                flight: request.flight,
                since: context.now,
                deadline: request.deadline,
            };
            self.rounds
                .await_round(backend, round, waiting, context.outbox);
        }
    }

    /// `None` if nobody probes the backend any more.
    fn round_of(&self, backend: BackendKey, zone: &WorkerZone) -> Option<RoundRequest> {
        let backend = self.backends.get(backend)?;
        if backend.is_retired() || zone.is_retired() {
            return None;
        }
        Some(RoundRequest {
            zone: zone.rules().name.clone(),
            backend: backend.address(),
            port_closed: false,
        })
    }

    /// Returns the flights that waited for this round.
    pub fn round_finished(
        &mut self,
        zone: ZoneKey,
        round: &RoundResult,
        outbox: &mut Outbox,
        now: Instant,
    ) -> Vec<FlightKey> {
        let Some(key) = self.pools[zone].find(round.backend, &self.backends) else {
            return Vec::new();
        };
        let served = self.rounds.finished(key, round.started, outbox, now);
        self.update_health(key);
        served
    }

    fn update_health(&mut self, key: BackendKey) {
        let backend = &mut self.backends[key];
        backend.set_verdict(*backend.verdict(), self.rounds.has_closed_port(key));
        self.pools[backend.zone()].health_changed(&self.backends);
    }

    /// An attempt has met a closed port. The backend is probably restarting, and will answer from an old log before
    /// the next probe, so it is away from now until a verdict takes over.
    pub(super) fn port_closed(
        &mut self,
        attempt: AttemptKey,
        zones: &Zones,
        outbox: &mut Outbox,
        now: Instant,
    ) {
        let key = self.exchanges.attempts()[attempt].backend;
        self.blame(key, Blame::Unreachable, outbox, now);
        let backend = &self.backends[key];
        if backend.verdict().health != Health::Silent
            && !backend.is_retired()
            && let Some(round) = self.round_of(key, &zones[backend.zone()])
        {
            self.rounds.report_closed_port(key, round, outbox, now);
            self.update_health(key);
        }
    }
}

/// A flight that needs a round that starts no earlier than `since`.
#[derive(Debug, Clone, Copy)]
struct Waiting {
    flight: FlightKey,
    since: Instant,
    deadline: Instant,
}

struct Open {
    request: RoundRequest,
    asked: Option<Instant>,
    port_closed: Option<Instant>,
    flights: Vec<Waiting>,
}

impl Open {
    /// Asks for a round if one is still needed, and says whether it is.
    fn ask(&mut self, outbox: &mut Outbox, now: Instant) -> bool {
        self.flights.retain(|waiting| now < waiting.deadline);
        let is_needed = self.port_closed.is_some() || !self.flights.is_empty();
        if is_needed {
            outbox.rounds.push(RoundRequest {
                port_closed: self.port_closed.is_some(),
                ..self.request.clone()
            });
            self.asked = Some(now);
        }
        is_needed
    }
}

#[derive(Default)]
pub(super) struct Rounds(BTreeMap<BackendKey, Open>);

impl Rounds {
    pub fn entries(&self) -> usize {
        self.0.len()
    }

    fn await_round(
        &mut self,
        backend: BackendKey,
        request: RoundRequest,
        waiting: Waiting,
        outbox: &mut Outbox,
    ) {
        let open = self.open(backend, request);
        open.flights.push(waiting);
        if open.asked.is_none() {
            open.ask(outbox, waiting.since);
        }
    }

    fn report_closed_port(
        &mut self,
        backend: BackendKey,
        request: RoundRequest,
        outbox: &mut Outbox,
        now: Instant,
    ) {
        let open = self.open(backend, request);
        if open.port_closed.replace(now).is_none() {
            open.ask(outbox, now);
        }
    }

    fn open(&mut self, backend: BackendKey, request: RoundRequest) -> &mut Open {
        self.0.entry(backend).or_insert(Open {
            request,
            asked: None,
            port_closed: None,
            flights: Vec::new(),
        })
    }

    /// Whether the backend's port was found closed, and no verdict has taken that into account yet.
    pub fn has_closed_port(&self, backend: BackendKey) -> bool {
        self.0
            .get(&backend)
            .is_some_and(|open| open.port_closed.is_some())
    }

    /// Returns the flights that a finished round serves, and asks for another if anything came after its start.
    fn finished(
        &mut self,
        backend: BackendKey,
        started: Instant,
        outbox: &mut Outbox,
        now: Instant,
    ) -> Vec<FlightKey> {
        let Some(open) = self.0.get_mut(&backend) else {
            return Vec::new();
        };
        open.port_closed.take_if(|closed| *closed <= started);
        let served = open
            .flights
            .extract_if(.., |waiting| waiting.since <= started);
        let served = served.map(|waiting| waiting.flight).collect();
        if !open.ask(outbox, now) {
            self.0.remove(&backend);
        }
        served
    }

    pub fn retain_backends(&mut self, is_current: impl Fn(BackendKey) -> bool) {
        self.0.retain(|&backend, _| is_current(backend));
    }

    pub fn next_timeout(&self) -> Option<Instant> {
        self.0
            .values()
            .filter_map(|open| open.asked)
            .min()
            .map(|asked| asked + ASK_AGAIN_AFTER)
    }

    pub fn handle_timeout(&mut self, outbox: &mut Outbox, now: Instant) {
        self.0.retain(|_, open| {
            open.asked
                .is_some_and(|asked| now < asked + ASK_AGAIN_AFTER)
                || open.ask(outbox, now)
        });
    }
}
