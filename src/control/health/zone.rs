//! Runs the health rounds of one zone's backends, and publishes what its tasks find.

use std::{collections::HashMap, net::SocketAddr, pin::pin, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, mpsc, watch},
    task::AbortHandle,
    time::{Instant, sleep, sleep_until},
};
use tracing::debug;

use super::{
    ZoneReport,
    change_log::ChangeLog,
    finding::Finding,
    membership::{Member, Membership},
    plan::ZonePlan,
    round::{Checker, Round},
    schedule::Timetable,
};
use crate::{consul::Pace, policy::RoundResult};

/// Requested rounds of one backend: this many at once, so that a lone removal is confirmed without a wait...
const REQUEST_BURST: u32 = 3;
/// ...and then one in this time, which is half of what a query waits before it gets its last good answer.
const REQUEST_SPACING: Duration = Duration::from_millis(200);

pub(super) type Reports = Arc<Vec<ZoneReport>>;

/// A zone under one plan, shared by its tasks.
pub(super) struct Zone {
    pub plan: Arc<ZonePlan>,
    slot: usize,
    reports: watch::Sender<Reports>,
    results: mpsc::UnboundedSender<RoundResult>,
    /// Wakes this zone's tasks when its report changes.
    changes: watch::Sender<()>,
    state: Mutex<State>,
}

struct State {
    membership: Membership,
    log: ChangeLog,
    /// `None` once the plan is replaced, after which nothing is published.
    tasks: Option<Tasks>,
}

#[derive(Default)]
struct Tasks {
    discovery: Vec<Task>,
    /// Each backend's task, and what tells it of a request.
    rounds: HashMap<SocketAddr, (Task, Arc<Notify>)>,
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
    /// `earlier` is what [`Zone::stop`] gave under the previous plan.
    pub fn new(
        plan: Arc<ZonePlan>,
        slot: usize,
        earlier: Option<(Membership, ChangeLog)>,
        reports: watch::Sender<Reports>,
        results: mpsc::UnboundedSender<RoundResult>,
    ) -> Arc<Self> {
        let (membership, log) = earlier.unzip();
        let membership = Membership::new(plan.clone(), membership);
        let state = Mutex::new(State {
            membership,
            log: log.unwrap_or_default(),
            tasks: Some(Tasks::default()),
        });
        Arc::new(Self {
            plan,
            slot,
            reports,
            results,
            changes: watch::Sender::default(),
            state,
        })
    }

    /// Runs `task` until the zone is stopped.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        if let Some(Tasks { discovery, .. }) = &mut self.state.lock().tasks {
            discovery.push(Task::spawn(task));
        }
    }

    pub fn stop(&self) -> (Membership, ChangeLog) {
        let mut state = self.state.lock();
        state.tasks = None;
        (state.membership.clone(), state.log.clone())
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    pub fn read<R>(&self, read: impl FnOnce(&Membership) -> R) -> R {
        read(&self.state.lock().membership)
    }

    /// Changes the membership, then brings the tasks, the log and the published report in line with it.
    pub fn update<R>(self: &Arc<Self>, change: impl FnOnce(&mut Membership) -> R) -> R {
        let State {
            membership,
            log,
            tasks,
        } = &mut *self.state.lock();
        let result = change(membership);
        let Some(Tasks { rounds, .. }) = tasks else {
            return result;
        };
        rounds.retain(|&address, _| membership.member(address).is_some());
        for member in membership.members() {
            let address = member.report.address;
            let (_, requests) = rounds.entry(address).or_insert_with(|| {
                let (requests, timetable) = (
                    Arc::default(),
                    self.plan.schedule.add(address, &self.plan.probes),
                );
                (
                    Task::spawn(
                        self.clone()
                            .run_rounds(address, timetable, Arc::clone(&requests)),
                    ),
                    requests,
                )
            });
            if member.has_request() {
                requests.notify_one();
            }
        }
        let report = membership.report();
        log.write(&report, std::time::Instant::now());
        let changed = self.reports.send_if_modified(|zones| {
            let earlier = std::mem::replace(&mut Arc::make_mut(zones)[self.slot], report);
            earlier.differs_from(&zones[self.slot])
        });
        if changed {
            self.changes.send_replace(());
        }
        for result in membership.take_results() {
            // Only a monitor that is being dropped refuses.
            let _ = self.results.send(result);
        }
        result
    }

    async fn run_rounds(
        self: Arc<Self>,
        address: SocketAddr,
        timetable: Timetable,
        requests: Arc<Notify>,
    ) {
        let checker = Checker::new(self.plan.clone(), address);
        let mut disconnection = pin!(checker.disconnected(None));
        let mut pace = Pace::with(REQUEST_BURST, REQUEST_SPACING, Instant::now());
        let (mut regular, mut extra) = (None, Some(Instant::now()));
        loop {
            let extra_round = async {
                if let Some(moment) = extra.filter(|&moment| moment > Instant::now()) {
                    sleep_until(moment).await;
                }
                timetable.wait_for_extra().await;
            };
            let disconnected = tokio::select! {
                biased;
                () = &mut disconnection => true,
                () = self.request(address, &requests, &pace) => false,
                () = extra_round, if extra.is_some() => false,
                () = sleep_until(regular.unwrap_or_else(Instant::now)), if regular.is_some() => false,
            };
            if disconnected {
                disconnection
                    .set(checker.disconnected(Some(Instant::now() + self.plan.health.interval)));
                timetable.wait_for_extra().await;
            }

            let mut inputs = self.read(|membership| membership.inputs(address));
            let requested = inputs.requested;
            if requested {
                pace.take(Instant::now());
            }
            if disconnected {
                inputs.history.suspect_restart();
            }
            let mut round = checker.run(inputs).await;
            round.finding.certain |= disconnected;
            let started = round.started;
            let recovering = self.record(address, round, requested);
            regular = Some(timetable.next_regular(started));
            extra = recovering.then(|| timetable.next_in_recovery(started));
        }
    }

    /// Ends when a worker has asked for a round, and the pace allows one.
    async fn request(&self, address: SocketAddr, requests: &Notify, pace: &Pace) {
        while !self.read(|membership| membership.member(address).is_some_and(Member::has_request)) {
            requests.notified().await;
        }
        let delay = pace.delay(Instant::now());
        if !delay.is_zero() {
            sleep(delay).await;
        }
    }

    fn record(self: &Arc<Self>, backend: SocketAddr, round: Round, requested: bool) -> bool {
        let (Finding { cause, reason, .. }, passed) = (round.finding.clone(), round.passed);
        self.update(|membership| {
            let recovering = membership.record(backend, round, requested);
            if let Some(Member { report, .. }) = membership.member(backend) {
                let (zone, state, away) = (self.plan.name.as_str(), report.state(), report.away);
                debug!(zone, %backend, requested, passed, cause, state, away, "health round: {reason}");
            }
            recovering
        })
    }
}
