//! Holds what is known of one zone, runs its backends' health rounds, and publishes each change.

use std::{
    collections::{BTreeMap, HashMap},
    net::SocketAddr,
    pin::pin,
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, mpsc, watch},
    task::AbortHandle,
    time::{Instant, sleep, sleep_until},
};
use tracing::debug;

use super::{
    ZoneReport, ZoneReports, agent_of, change_log::ChangeLog, pace::RequestPace, plan::ZonePlan,
    report::standing, round::Checker, schedule::Timetable, sounding::Sounding,
};
use crate::{
    backend::{BackendReport, BackendSet, Cause, Health, Machine, Observation, Round},
    consul::{Client, Standing},
    control::discovery::{DatacenterReport, Roster, Topic},
    policy::RoundResult,
};

/// A zone under one plan, shared by its tasks.
pub struct ZoneMonitor {
    pub plan: Arc<ZonePlan>,
    facts: Mutex<ZoneFacts>,
    /// `None` in a survey, and once the plan is replaced. Nothing is then published.
    running: Mutex<Option<Running>>,
}

#[derive(Clone, Default)]
pub struct ZoneFacts {
    pub set: BackendSet,
    pub datacenters: Vec<DatacenterReport>,
    roster: Roster,
    notes: BTreeMap<Topic, String>,
    /// Why an implied API is not used, for each backend where it is not.
    api_failures: HashMap<SocketAddr, String>,
    /// Why addresses of the roster are no backends.
    skipped: Vec<String>,
    /// The results of requested rounds, until their verdicts have been published.
    results: Vec<RoundResult>,
    log: ChangeLog,
}

/// Where zones publish.
#[derive(Clone)]
pub(super) struct Outlets {
    pub reports: watch::Sender<ZoneReports>,
    pub results: mpsc::UnboundedSender<RoundResult>,
}

struct Running {
    /// The zone's place among the reports.
    slot: usize,
    outlets: Outlets,
    discovery: Vec<Task>,
    /// Each backend's task, and what tells it of a request. Another standing needs another client, and so a new task.
    rounds: HashMap<(SocketAddr, Standing), (Task, Arc<Notify>)>,
}

/// Ends when dropped.
struct Task(AbortHandle);

impl Task {
    fn spawn(future: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(tokio::spawn(future).abort_handle())
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl ZoneFacts {
    /// A later note on a topic replaces the earlier.
    pub fn note(&mut self, topic: Topic, text: Option<String>) {
        match text {
            Some(text) => self.notes.insert(topic, text),
            None => self.notes.remove(&topic),
        };
    }

    fn relist(&mut self, plan: &ZonePlan) {
        self.roster.find_anchor(plan);
        let (listings, skipped) = self.roster.list(plan);
        self.skipped = skipped;
        for backend in self.set.relist(listings) {
            let (zone, started) = (plan.name.clone(), std::time::Instant::now());
            self.results.push(RoundResult {
                zone,
                backend,
                started,
                passed: false,
            });
        }
    }

    /// One note for all the working backends whose implied API does not answer.
    fn api_note(&self, backends: &[BackendReport]) -> Option<String> {
        let usable = backends.iter().filter(|backend| backend.health.is_usable());
        let mut failures = usable.filter_map(|backend| self.api_failures.get(&backend.address));
        let first = failures.next()?;
        let others = match failures.count() {
            0 => String::new(),
            count => format!(" (and {count} more)"),
        };
        Some(format!(
            "{first}{others}, so only DNS probes decide health there, and nothing is watched; \
             [zones.consul] takes its address, or enabled = false"
        ))
    }

    fn report(&mut self, plan: &ZonePlan) -> ZoneReport {
        let (mut notes, mut quiet_notes) = (self.skipped.clone(), Vec::new());
        for (topic, text) in &self.notes {
            let list = if topic.is_quiet() {
                &mut quiet_notes
            } else {
                &mut notes
            };
            list.push(text.clone());
        }
        for name in self.set.failed_canaries() {
            notes.push(format!(
                "every instance of the probe name {name} fails its checks, so that name takes no backend out; \
                 mend the service, or change zones.probe"
            ));
        }
        for datacenter in &self.datacenters {
            notes.extend(datacenter.outage_note());
            quiet_notes.extend(datacenter.slowness_note());
        }
        let mut backends = self.set.report(SystemTime::now());
        for backend in &mut backends {
            match backend.cause {
                Cause::ApiUnavailable if plan.has_implied_api() => {
                    (backend.cause, backend.remedy) = (Cause::Healthy, None);
                }
                Cause::NeverAnswered => quiet_notes.push(format!(
                    "the discovered server {} has never answered, so it is not used",
                    backend.address
                )),
                _ => {}
            }
        }
        quiet_notes.extend(self.api_note(&backends));
        ZoneReport {
            name: plan.name.clone(),
            backends,
            datacenter: self.set.datacenter().map(str::to_owned),
            notes,
            quiet_notes,
            datacenters: self.datacenters.clone(),
            api: plan.api.as_ref().map(|api| api.client.clone()),
        }
    }
}

impl ZoneMonitor {
    /// Keeps whatever the zone knew under its `earlier` plan that still applies.
    pub(super) fn new(plan: Arc<ZonePlan>, earlier: Option<&Self>) -> Arc<Self> {
        let mut facts = earlier
            .map(|zone| zone.facts.lock().clone())
            .unwrap_or_default();
        let is_same_cluster =
            earlier.is_some_and(|zone| zone.plan.source.has_same_data_as(&plan.source));
        if !is_same_cluster || plan.api.is_none() {
            facts.roster.forget_cluster();
            facts.datacenters.clear();
        }
        facts.notes.clear();
        if !plan.has_implied_api() {
            facts.api_failures.clear();
        }
        let damage = facts.roster.adapt_to(&plan);
        facts.note(Topic::DamagedList, damage);
        facts.set.datacenter_rule = plan.datacenter_rule();
        facts.relist(&plan);
        Arc::new(Self {
            plan,
            facts: Mutex::new(facts),
            running: Mutex::default(),
        })
    }

    /// Starts the rounds.
    pub(super) fn start(self: &Arc<Self>, slot: usize, outlets: Outlets) {
        *self.running.lock() = Some(Running {
            slot,
            outlets,
            discovery: Vec::new(),
            rounds: HashMap::new(),
        });
        self.update(|_| ());
    }

    pub(super) fn stop(&self) {
        *self.running.lock() = None;
    }

    /// Runs `task` until the zone is stopped.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        if let Some(running) = &mut *self.running.lock() {
            running.discovery.push(Task::spawn(task));
        }
    }

    /// Waits for some probe intervals. Zones wake at the same moment, and so share their reads.
    pub async fn pause(&self, intervals: u32) {
        let schedule = &self.plan.schedule;
        sleep_until(schedule.tick(
            Duration::ZERO,
            schedule.interval() * intervals,
            Instant::now(),
        ))
        .await;
    }

    pub fn report(&self) -> ZoneReport {
        self.facts.lock().report(&self.plan)
    }

    pub fn roster(&self) -> Roster {
        self.facts.lock().roster.clone()
    }

    /// Changes what discovery knows, and then the list of backends to match.
    pub fn update_roster(self: &Arc<Self>, change: impl FnOnce(&mut Roster)) {
        let mut facts = self.facts.lock();
        let before = facts.roster.clone();
        change(&mut facts.roster);
        if facts.roster != before {
            facts.relist(&self.plan);
            self.publish(&mut facts);
        }
    }

    pub fn note(self: &Arc<Self>, topic: Topic, text: Option<String>) {
        if self.facts.lock().notes.get(&topic) != text.as_ref() {
            self.update(|facts| facts.note(topic, text));
        }
    }

    pub fn update<R>(self: &Arc<Self>, change: impl FnOnce(&mut ZoneFacts) -> R) -> R {
        let mut facts = self.facts.lock();
        let result = change(&mut facts);
        self.publish(&mut facts);
        result
    }

    /// Brings the tasks, the log and the published report in line with the facts.
    fn publish(self: &Arc<Self>, facts: &mut ZoneFacts) {
        let Some(running) = &mut *self.running.lock() else {
            return;
        };
        let report = facts.report(&self.plan);
        let mut earlier = std::mem::take(&mut running.rounds);
        for (backend, (_, machine)) in report.backends.iter().zip(facts.set.machines()) {
            let key = (backend.address, standing(backend));
            let (task, requests) = earlier.remove(&key).unwrap_or_else(|| {
                let requests = Arc::new(Notify::new());
                let rounds = self.clone().run_rounds(
                    self.checker(backend),
                    self.sounding(backend),
                    self.timetable(backend),
                    requests.clone(),
                );
                (Task::spawn(rounds), requests)
            });
            if machine.has_request() {
                requests.notify_one();
            }
            running.rounds.insert(key, (task, requests));
        }
        facts.log.write(&report, std::time::Instant::now());
        running.outlets.reports.send_if_modified(|zones| {
            let earlier = std::mem::replace(&mut Arc::make_mut(zones)[running.slot], report);
            earlier.differs_from(&zones[running.slot])
        });
        for result in facts.results.drain(..) {
            // Only a monitor that is being dropped refuses.
            let _ = running.outlets.results.send(result);
        }
    }

    fn agent(&self, backend: &BackendReport) -> Option<Client> {
        agent_of(&self.plan.api.as_ref()?.client, backend)
    }

    fn checker(&self, backend: &BackendReport) -> Checker {
        let is_known_to_answer = backend.api_answers || !self.plan.has_implied_api();
        let agent = self.agent(backend).filter(|_| is_known_to_answer);
        Checker::new(self.plan.clone(), backend.address, agent)
    }

    fn sounding(&self, backend: &BackendReport) -> Option<Sounding> {
        if !self.plan.has_implied_api() {
            return None;
        }
        let health = self.plan.health.clone();
        Some(Sounding::new(
            self.agent(backend)?,
            health,
            backend.api_answers,
        ))
    }

    /// A round's observation, with an implied API if that answers.
    async fn observe_sounding(
        &self,
        round: Round,
        checker: &mut Checker,
        sounding: &mut Sounding,
    ) -> Observation {
        let address = checker.address();
        // Side by side, so that the probes of a backend with no API stay in step with those of other zones.
        let (mut seen, is_found) = tokio::join!(checker.observe(round, self), sounding.try_api());
        if is_found {
            *checker = Checker::new(self.plan.clone(), address, sounding.agent());
            seen = checker.observe(round, self).await;
        }
        if sounding.gives_up_after(&seen) {
            *checker = Checker::new(self.plan.clone(), address, None);
        }
        let failures = &mut self.facts.lock().api_failures;
        match sounding.failure() {
            Some(why) => failures.insert(address, why),
            None => failures.remove(&address),
        };
        seen
    }

    fn timetable(&self, backend: &BackendReport) -> Timetable {
        self.plan.schedule.add(backend.address, &self.plan.probes)
    }

    fn with_machine<R>(
        &self,
        address: SocketAddr,
        apply: impl FnOnce(&mut Machine) -> R,
    ) -> Option<R> {
        self.facts.lock().set.machine(address).map(apply)
    }

    /// One round with each backend that has this health.
    pub(super) async fn check_once(self: &Arc<Self>, health: Health) {
        let mut backends = self.report().backends;
        backends.retain(|backend| backend.health == health);
        let check = async |backend| {
            let timetable = self.timetable(backend);
            timetable.wait_for_extra().await;
            let mut sounding = self.sounding(backend).map(Sounding::patient);
            self.run_round(&mut self.checker(backend), sounding.as_mut())
                .await;
        };
        join_all(backends.iter().map(check)).await;
    }

    async fn run_rounds(
        self: Arc<Self>,
        mut checker: Checker,
        mut sounding: Option<Sounding>,
        timetable: Timetable,
        requests: Arc<Notify>,
    ) {
        let address = checker.address();
        let mut disconnection = pin!(checker.disconnection(Duration::ZERO));
        let mut pace = RequestPace::new(Instant::now());
        let (mut regular, mut extra) = (None, Some(Instant::now()));
        let mut follows_disconnection = false;
        loop {
            let had_api = checker.has_api();
            let next_round = async {
                let extra_round = async {
                    if let Some(moment) = extra.filter(|&moment| moment > Instant::now()) {
                        sleep_until(moment).await;
                    }
                    timetable.wait_for_extra().await;
                };
                tokio::select! {
                    biased;
                    () = self.request(address, &requests, &pace) => {}
                    () = extra_round, if extra.is_some() => {}
                    () = sleep_until(regular.unwrap_or_else(Instant::now)), if regular.is_some() => {}
                }
                let started = Instant::now();
                if self.has_request(address) {
                    pace.take_token(started);
                }
                self.run_round(&mut checker, sounding.as_mut()).await;
                started
            };
            let started = tokio::select! {
                biased;
                // A round that waits for the process that has ended would leave the next one unchecked. The round after
                // it always finishes, or an API that keeps breaking would leave no verdict at all.
                () = &mut disconnection, if !follows_disconnection => {
                    self.with_machine(address, Machine::note_disconnection);
                    disconnection.set(checker.disconnection(self.plan.health.interval));
                    (extra, follows_disconnection) = (Some(Instant::now()), true);
                    continue;
                }
                started = next_round => started,
            };
            follows_disconnection = false;
            if checker.has_api() != had_api {
                disconnection.set(checker.disconnection(Duration::ZERO));
            }
            let is_recovering =
                self.with_machine(address, |machine| machine.is_recovering()) == Some(true);
            regular = Some(timetable.next_regular(started));
            extra = is_recovering.then(|| timetable.next_in_recovery(started));
        }
    }

    fn has_request(&self, address: SocketAddr) -> bool {
        self.with_machine(address, |machine| machine.has_request()) == Some(true)
    }

    /// Ends when a worker has asked for a round, and the pace allows one.
    async fn request(&self, address: SocketAddr, requests: &Notify, pace: &RequestPace) {
        while !self.has_request(address) {
            requests.notified().await;
        }
        let delay = pace.delay(Instant::now());
        if !delay.is_zero() {
            sleep(delay).await;
        }
    }

    async fn run_round(self: &Arc<Self>, checker: &mut Checker, sounding: Option<&mut Sounding>) {
        let (backend, thresholds) = (checker.address(), self.plan.thresholds());
        let begin =
            |machine: &mut Machine| machine.begin_round(thresholds, std::time::Instant::now());
        let Some(round) = self.with_machine(backend, begin) else {
            return;
        };
        let seen = match sounding {
            Some(sounding) => Box::pin(self.observe_sounding(round, checker, sounding)).await,
            None => checker.observe(round, self).await,
        };
        debug!(zone = self.plan.name.as_str(), %backend, requested = round.is_requested, "health round: {seen:?}");
        self.update(|facts| {
            let passed = facts.set.observe(backend, round, seen, thresholds);
            if round.is_requested {
                let (zone, started) = (self.plan.name.clone(), round.started);
                facts.results.push(RoundResult {
                    zone,
                    backend,
                    started,
                    passed,
                });
            }
        });
    }
}
