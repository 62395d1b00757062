//! The task that runs one zone's health rounds with one backend, one round at a time.
//!
//! The next round begins at the first of these moments:
//!
//! - a worker has asked for a round, and the [`RequestPace`] allows one;
//! - an *extra* round is due: the first, or an early one for a backend that is on its way back;
//! - the *regular* round is due;
//! - the connection that is held to the agent's API breaks, which also abandons the round under way.

use std::{future::pending, net::SocketAddr, pin::pin, sync::Arc, time::Duration};

use tokio::{
    sync::Notify,
    time::{Instant, sleep, sleep_until},
};
use tracing::debug;

use super::{
    agent_of, implied_api::ImpliedApi, pace::RequestPace, round::Checker, schedule::Timetable,
    zone::ZoneMonitor,
};
use crate::backend::{BackendReport, Health, Machine, Observation, Round};

pub struct BackendTask {
    zone: Arc<ZoneMonitor>,
    address: SocketAddr,
    checker: Checker,
    implied_api: Option<ImpliedApi>,
    timetable: Timetable,
}

impl BackendTask {
    /// Reads only the zone's plan, so the caller may hold the zone's locks.
    pub fn new(zone: Arc<ZoneMonitor>, backend: &BackendReport) -> Self {
        let (plan, address) = (&zone.plan, backend.address);
        let mut agent = plan
            .api
            .as_ref()
            .and_then(|api| agent_of(&api.client, backend));
        let mut implied_api = None;
        if plan.has_implied_api()
            && let Some(implied) = agent.clone()
        {
            let health = plan.health.clone();
            implied_api = Some(ImpliedApi::new(implied, health, backend.api_answers));
            if !backend.api_answers {
                agent = None;
            }
        }
        Self {
            address,
            checker: Checker::new(plan.clone(), address, agent),
            implied_api,
            timetable: plan.schedule.add(address, &plan.probes),
            zone,
        }
    }

    /// For a command, which has only one round.
    pub async fn run_once(mut self) {
        self.implied_api = self.implied_api.map(ImpliedApi::patient);
        self.timetable.wait_for_extra().await;
        self.run_round().await;
    }

    /// `requests` is notified when a worker has asked for a round.
    pub async fn run(mut self, requests: Arc<Notify>) {
        let mut disconnection = pin!(self.checker.disconnection(Duration::ZERO));
        let mut pace = RequestPace::new(Instant::now());
        let mut regular = None;
        let mut extra = Some(Instant::now());
        let mut follows_disconnection = false;
        loop {
            let had_api = self.checker.has_api();
            let next_round = async {
                tokio::select! {
                    biased;
                    () = self.wait_for_request(&requests, &pace) => {}
                    () = self.wait_for_extra(extra) => {}
                    () = wait_for_regular(regular) => {}
                }
                let started = Instant::now();
                if self.has_request() {
                    pace.take_token(started);
                }
                self.run_round().await;
                started
            };
            let started = tokio::select! {
                biased;
                // A round that waits for an agent's dead process would leave its next process unchecked. The round
                // that follows always finishes, or an API that keeps breaking would leave no verdict at all.
                () = &mut disconnection, if !follows_disconnection => {
                    self.zone.with_machine(self.address, Machine::note_disconnection);
                    disconnection.set(self.checker.disconnection(self.zone.plan.health.interval));
                    extra = Some(Instant::now());
                    follows_disconnection = true;
                    continue;
                }
                started = next_round => started,
            };
            follows_disconnection = false;
            if self.checker.has_api() != had_api {
                disconnection.set(self.checker.disconnection(Duration::ZERO));
            }
            regular = Some(self.timetable.next_regular(started));
            extra = if self.is_recovering() {
                Some(self.timetable.next_in_recovery(started))
            } else {
                None
            };
        }
    }

    fn has_request(&self) -> bool {
        self.zone
            .with_machine(self.address, |machine| machine.has_request())
            == Some(true)
    }

    fn is_recovering(&self) -> bool {
        self.zone
            .with_machine(self.address, |machine| machine.is_recovering())
            == Some(true)
    }

    async fn wait_for_request(&self, requests: &Notify, pace: &RequestPace) {
        while !self.has_request() {
            requests.notified().await;
        }
        let delay = pace.delay(Instant::now());
        if !delay.is_zero() {
            sleep(delay).await;
        }
    }

    async fn wait_for_extra(&self, due: Option<Instant>) {
        let Some(due) = due else {
            return pending().await;
        };
        if due > Instant::now() {
            sleep_until(due).await;
        }
        self.timetable.wait_for_extra().await;
    }

    async fn run_round(&mut self) {
        let (backend, thresholds) = (self.address, self.zone.plan.thresholds());
        let begin =
            |machine: &mut Machine| machine.begin_round(thresholds, std::time::Instant::now());
        let Some(round) = self.zone.with_machine(backend, begin) else {
            return;
        };
        let seen = match &mut self.implied_api {
            Some(api) => Box::pin(observe_implied(&self.zone, round, &mut self.checker, api)).await,
            None => self.checker.observe(round, &self.zone).await,
        };
        debug!(zone = self.zone.plan.name.as_str(), %backend, requested = round.is_requested, "health round: {seen:?}");
        self.zone.record_round(backend, round, seen);
    }
}

async fn wait_for_regular(due: Option<Instant>) {
    match due {
        Some(due) => sleep_until(due).await,
        None => pending().await,
    }
}

/// A round in a zone whose API is only implied. The checker is replaced when that API is found or given up.
async fn observe_implied(
    zone: &ZoneMonitor,
    round: Round,
    checker: &mut Checker,
    api: &mut ImpliedApi,
) -> Observation {
    let address = checker.address();
    // Side by side, so that the probes of a backend with no API stay in step with those of other zones.
    let (mut seen, is_found) = tokio::join!(checker.observe(round, zone), api.try_api());
    if is_found {
        *checker = Checker::new(zone.plan.clone(), address, Some(api.agent()));
        seen = checker.observe(round, zone).await;
    }
    let health = zone.with_machine(address, |machine| machine.health());
    if api.gives_up_after(&seen, health == Some(Health::Stale)) {
        *checker = Checker::new(zone.plan.clone(), address, None);
    }
    zone.set_api_failure(address, api.failure());
    seen
}
