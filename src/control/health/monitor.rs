//! Runs each zone's tasks, and publishes what they find.

use std::{collections::HashMap, net::SocketAddr, pin::pin, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::watch,
    task::AbortHandle,
    time::{Instant, sleep_until},
};

use super::{Plan, ZoneReport, catalog, examine::Examiner, hosts, journal::Journal, plan::ZonePlan, roster::Roster};

/// A backend on its way back is probed this many times as often.
const RECOVERY_HASTE: u32 = 5;

type Reports = Arc<Vec<ZoneReport>>;

/// Watches every backend until it is dropped.
pub struct Monitor {
    reports: watch::Sender<Reports>,
    zones: Vec<Arc<Zone>>,
}

impl Monitor {
    pub fn start(plan: Plan) -> Self {
        let mut monitor = Self { reports: watch::Sender::default(), zones: Vec::new() };
        monitor.apply(plan);
        monitor
    }

    /// Switches to another plan. Backends that stay keep their verdicts.
    pub fn apply(&mut self, plan: Plan) {
        let mut earlier: HashMap<_, _> =
            self.zones.drain(..).map(|zone| (zone.plan.name.clone(), zone.stop())).collect();
        for (slot, plan) in plan.zones.into_iter().enumerate() {
            let (roster, journal) = earlier.remove(&plan.name).unzip();
            let roster = Roster::new(plan.clone(), roster);
            let state =
                Mutex::new(State { roster, journal: journal.unwrap_or_default(), tasks: Some(Tasks::default()) });
            self.zones.push(Arc::new(Zone { plan, slot, reports: self.reports.clone(), state }));
        }
        self.reports.send_replace(Arc::new(self.zones.iter().map(|zone| zone.read(Roster::report)).collect()));
        self.zones.iter().for_each(Zone::start);
    }

    /// The plan's zones, in order. Receivers wake for a change of members, standing, cause or notes; the figures and
    /// the wording of reasons are kept up to date without waking them.
    pub fn reports(&self) -> watch::Receiver<Reports> {
        self.reports.subscribe()
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        for zone in &self.zones {
            zone.stop();
        }
    }
}

/// A zone under one plan, shared by its tasks.
pub(super) struct Zone {
    pub plan: Arc<ZonePlan>,
    slot: usize,
    reports: watch::Sender<Reports>,
    state: Mutex<State>,
}

struct State {
    roster: Roster,
    journal: Journal,
    /// `None` once the plan is replaced, after which nothing is published.
    tasks: Option<Tasks>,
}

#[derive(Default)]
struct Tasks {
    discovery: Vec<Task>,
    probes: HashMap<SocketAddr, Task>,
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

impl Zone {
    fn start(self: &Arc<Self>) {
        if let Some(Tasks { discovery, .. }) = &mut self.state.lock().tasks {
            discovery.extend(self.plan.host_names().map(|name| Task::spawn(hosts::follow(self.clone(), name.clone()))));
            discovery.push(Task::spawn(catalog::follow(self.clone())));
        }
        self.update(|_| ());
    }

    fn stop(&self) -> (Roster, Journal) {
        let mut state = self.state.lock();
        state.tasks = None;
        (state.roster.clone(), state.journal.clone())
    }

    pub fn changes(&self) -> watch::Receiver<Reports> {
        self.reports.subscribe()
    }

    pub fn read<R>(&self, read: impl FnOnce(&Roster) -> R) -> R {
        read(&self.state.lock().roster)
    }

    /// Changes the roster, then brings the probes, the log and the published report in line with it.
    pub fn update<R>(self: &Arc<Self>, change: impl FnOnce(&mut Roster) -> R) -> R {
        let State { roster, journal, tasks } = &mut *self.state.lock();
        let result = change(roster);
        let Some(Tasks { probes, .. }) = tasks else { return result };
        let report = roster.report();
        probes.retain(|address, _| report.backends.iter().any(|backend| backend.address == *address));
        for backend in &report.backends {
            probes.entry(backend.address).or_insert_with(|| Task::spawn(self.clone().watch_over(backend.address)));
        }
        journal.write(&report, std::time::Instant::now());
        self.reports.send_if_modified(|zones| {
            let earlier = std::mem::replace(&mut Arc::make_mut(zones)[self.slot], report);
            differs(&earlier, &zones[self.slot])
        });
        result
    }

    async fn watch_over(self: Arc<Self>, address: SocketAddr) {
        let examiner = Examiner::new(self.plan.clone(), address);
        let interval = self.plan.health.interval;
        let mut disconnection = pin!(examiner.disconnected(Duration::ZERO));
        let mut disconnected = false;
        loop {
            let started = Instant::now();
            let (mut chart, peers) = self.read(|roster| roster.brief(address));
            if disconnected {
                chart.suspect_restart();
            }
            let mut finding = examiner.examine(&mut chart, peers).await;
            finding.certain |= disconnected;
            let recovering = self.update(|roster| roster.record(address, chart, finding));
            let next_round = started + if recovering { interval / RECOVERY_HASTE } else { interval };
            disconnected = tokio::select! {
                biased;
                () = &mut disconnection => true,
                () = sleep_until(next_round) => false,
            };
            if disconnected {
                disconnection.set(examiner.disconnected(interval));
            }
        }
    }
}

fn differs(earlier: &ZoneReport, now: &ZoneReport) -> bool {
    let [before, after] = [earlier, now].map(|zone| {
        zone.backends.iter().map(|backend| (backend.address, backend.origin, backend.standing, backend.cause))
    });
    earlier.notes != now.notes || before.ne(after)
}
