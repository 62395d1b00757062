//! Holds what is known of one zone, keeps a task for each of its backends, and publishes each change.

use std::{
    collections::{BTreeMap, HashMap},
    net::SocketAddr,
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, mpsc, watch},
    task::AbortHandle,
    time::{Instant, sleep_until},
};

use super::{
    ZoneReport, ZoneReports, backend_task::BackendTask, change_log::ChangeLog, plan::ZonePlan,
    report::standing,
};
use crate::{
    backend::{BackendReport, BackendSet, Cause, Health, Machine, Observation, Round},
    consul::Standing,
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
    /// Another standing needs another client, and so a new task.
    backends: HashMap<(SocketAddr, Standing), RunningBackend>,
}

struct RunningBackend {
    _task: Task,
    /// Tells the task that a worker has asked for a round.
    requests: Arc<Notify>,
}

impl RunningBackend {
    fn start(task: BackendTask) -> Self {
        let requests = Arc::new(Notify::new());
        Self {
            _task: Task::spawn(task.run(requests.clone())),
            requests,
        }
    }
}

/// A task that is aborted when this is dropped.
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
    fn note(&mut self, topic: Topic, text: Option<String>) {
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
            self.results.push(RoundResult {
                zone: plan.name.clone(),
                backend,
                started: std::time::Instant::now(),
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
        let mut facts = match earlier {
            Some(zone) => zone.facts.lock().clone(),
            None => ZoneFacts::default(),
        };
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
        facts.set.saved_datacenter = plan
            .saved_servers()
            .and_then(|saved| saved.datacenter.clone());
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
            backends: HashMap::new(),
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
        let period = schedule.interval() * intervals;
        sleep_until(schedule.tick(Duration::ZERO, period, Instant::now())).await;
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
        let mut earlier = std::mem::take(&mut running.backends);
        for (backend, (_, machine)) in report.backends.iter().zip(facts.set.machines()) {
            let key = (backend.address, standing(backend));
            let task = match earlier.remove(&key) {
                Some(task) => task,
                None => RunningBackend::start(BackendTask::new(self.clone(), backend)),
            };
            if machine.has_request() {
                task.requests.notify_one();
            }
            running.backends.insert(key, task);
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

    /// Publishes nothing. `None` if the backend has left.
    pub(super) fn with_machine<R>(
        &self,
        address: SocketAddr,
        apply: impl FnOnce(&mut Machine) -> R,
    ) -> Option<R> {
        self.facts.lock().set.machine(address).map(apply)
    }

    /// Keeps why a backend's implied API is not used. The end of the round publishes that.
    pub(super) fn set_api_failure(&self, backend: SocketAddr, why: Option<String>) {
        let failures = &mut self.facts.lock().api_failures;
        match why {
            Some(why) => failures.insert(backend, why),
            None => failures.remove(&backend),
        };
    }

    pub(super) fn record_round(
        self: &Arc<Self>,
        backend: SocketAddr,
        round: Round,
        seen: Observation,
    ) {
        self.update(|facts| {
            let passed = facts
                .set
                .observe(backend, round, seen, self.plan.thresholds());
            if round.is_requested {
                facts.results.push(RoundResult {
                    zone: self.plan.name.clone(),
                    backend,
                    started: round.started,
                    passed,
                });
            }
        });
    }

    /// One round with each backend that has this health.
    pub(super) async fn check_once(self: &Arc<Self>, health: Health) {
        let mut rounds = Vec::new();
        for backend in self.report().backends {
            if backend.health == health {
                rounds.push(BackendTask::new(self.clone(), &backend).run_once());
            }
        }
        join_all(rounds).await;
    }
}
