//! The health rounds that this worker has asked for. It has one request a backend open, whatever waits on it.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use crate::{
    engine::{
        keys::{BackendKey, FlightKey},
        outbox::Outbox,
    },
    policy::RoundRequest,
};

/// A request is lost only if the monitor's queue is full. This is the default timeout of a probe.
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(1);

/// A flight that needs a round that starts no earlier than `since`.
#[derive(Debug, Clone, Copy)]
pub(super) struct Waiting {
    pub flight: FlightKey,
    pub since: Instant,
    pub deadline: Instant,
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

    pub fn await_round(
        &mut self,
        backend: (BackendKey, RoundRequest),
        waiting: Waiting,
        outbox: &mut Outbox,
    ) {
        let open = self.open(backend);
        open.flights.push(waiting);
        if open.asked.is_none() {
            open.ask(outbox, waiting.since);
        }
    }

    pub fn report_closed_port(
        &mut self,
        backend: (BackendKey, RoundRequest),
        outbox: &mut Outbox,
        now: Instant,
    ) {
        let open = self.open(backend);
        if open.port_closed.replace(now).is_none() {
            open.ask(outbox, now);
        }
    }

    fn open(&mut self, (backend, request): (BackendKey, RoundRequest)) -> &mut Open {
        self.0.entry(backend).or_insert(Open {
            request,
            asked: None,
            port_closed: None,
            flights: Vec::new(),
        })
    }

    /// Whether its port was found closed, and no verdict has taken that into account yet.
    pub fn has_closed_port(&self, backend: BackendKey) -> bool {
        self.0
            .get(&backend)
            .is_some_and(|open| open.port_closed.is_some())
    }

    /// Returns the flights that a finished round serves, and asks for another if anything came after its start.
    pub fn finished(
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
