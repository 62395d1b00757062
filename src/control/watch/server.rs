//! The task for one agent: it finds out whether the agent can be watched, and carries the watches that it is dealt.

use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::{BoxFuture, FutureExt};
use tokio::{
    sync::{Notify, watch},
    task::JoinSet,
    time::{sleep, sleep_until, timeout},
};

use super::{
    allowance::Allowance,
    pulse::{IndexReading, Pulse, READING_INTERVAL, TableQueries},
    report::Obstacle,
    role::ServerRole,
    services::{Actions, ReadPurpose, Service, ServiceRead, ServiceWatches},
};
use crate::{
    consul::{
        AgentClient, ApiError, Blocking, CatalogTable, Indexes, ScopeIndex, WatchLine, WatchScope,
    },
    policy::{DomainName, ServiceEvent, ServiceNews},
    worker::Handle,
};

/// A reading that takes longer would be of no use: the one before it has lapsed by then.
const READING_TIMEOUT: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(8);
/// The pause after an obstacle that only a restart or a reload of the agent removes.
const RETRY_UNFIT: Duration = Duration::from_secs(30);

/// What the zones need of an agent.
#[derive(Debug, Clone, Default)]
pub struct Assignment {
    /// `None` while the agent is no zone's good backend.
    pub max_lag: Option<Duration>,
    /// The zones that rely on its watches, each with the address of its DNS.
    pub audience: Vec<(DomainName, SocketAddr)>,
    /// The services that are dealt to it, with their demand.
    pub services: HashMap<Service, f32>,
    /// The dealt services that a zone's store does not take to be watched here.
    pub unannounced: Vec<Service>,
}

#[derive(Debug, Clone)]
pub enum ServerState {
    Unfit(Obstacle),
    Alive(AliveState),
}

#[derive(Debug, Clone)]
pub struct AliveState {
    pub datacenter: String,
    pub pulse: Pulse,
    /// How many services are watched.
    pub services: usize,
    /// Consul has turned watches away, so fewer are held for a while.
    pub is_limited: bool,
    pub wake_ups: u64,
}

/// One agent's task, which ends when this is dropped.
pub struct WatchCarrier {
    pub client: AgentClient,
    assignment: watch::Sender<Assignment>,
    state: watch::Receiver<ServerState>,
    _task: JoinSet<()>,
}

impl WatchCarrier {
    /// `changed` is notified whenever the state is.
    pub fn start(client: AgentClient, ip: IpAddr, workers: Handle, changed: Arc<Notify>) -> Self {
        let (assignment, assignments) = watch::channel(Assignment::default());
        let (publish, state) = watch::channel(ServerState::Unfit(Obstacle::Starting));
        let allowance = Allowance::new(client.watches_share_local_limit(), Instant::now());
        let task = ServerTask {
            role: ServerRole::new(client.clone(), ip),
            client: client.clone(),
            workers,
            assignments,
            state: publish,
            changed,
            living: None,
            indexes: None,
            retry: READING_INTERVAL,
            lines: Vec::new(),
            services: ServiceWatches::new(allowance),
            service_reads: JoinSet::new(),
            tables: TableQueries::default(),
            table_reads: JoinSet::new(),
            wake_ups: 0,
        };
        let mut tasks = JoinSet::new();
        tasks.spawn(task.run());
        Self {
            client,
            assignment,
            state,
            _task: tasks,
        }
    }

    pub fn state(&self) -> ServerState {
        self.state.borrow().clone()
    }

    pub fn assign(&self, edit: impl FnOnce(&mut Assignment) -> bool) {
        self.assignment.send_if_modified(edit);
    }
}

/// What is known of a server while it is alive.
struct LivingServer {
    datacenter: String,
    pulse: Pulse,
}

/// A check that found the agent fit to be watched.
struct PassedCheck {
    datacenter: String,
    reading: IndexReading,
}

type ServerCheck = Result<PassedCheck, Obstacle>;

struct ServerTask {
    client: AgentClient,
    role: ServerRole,
    workers: Handle,
    assignments: watch::Receiver<Assignment>,
    state: watch::Sender<ServerState>,
    changed: Arc<Notify>,
    living: Option<LivingServer>,
    /// The indexes of the last reading. They fall when a snapshot is restored.
    indexes: Option<Indexes>,
    retry: Duration,
    lines: Vec<WatchLine>,
    services: ServiceWatches,
    service_reads: JoinSet<(ServiceRead, Result<ScopeIndex, ApiError>)>,
    tables: TableQueries,
    /// Each read gives its table, and whether the table has moved.
    table_reads: JoinSet<(CatalogTable, bool)>,
    wake_ups: u64,
}

impl ServerTask {
    async fn run(mut self) {
        let mut check = self.check_after(Duration::ZERO);
        loop {
            let mut actions = Actions::default();
            tokio::select! {
                result = &mut check => {
                    let pause = self.take_check(result, &mut actions);
                    check = self.check_after(pause);
                }
                changed = self.assignments.changed() => {
                    if changed.is_err() {
                        return;
                    }
                    if self.take_assignment(&mut actions) {
                        check = self.check_after(Duration::ZERO);
                    }
                }
                Some(Ok((read, reply))) = self.service_reads.join_next() => {
                    self.services.take_reply(&read, reply, Instant::now(), &mut actions);
                }
                Some(Ok((table, has_moved))) = self.table_reads.join_next() => {
                    self.take_table_reply(table, has_moved);
                }
            }
            self.carry_out(actions).await;
        }
    }

    /// The next reading, once the agent is some zone's good backend. After a doubt its role is found anew, since it
    /// may have restarted with other settings.
    fn check_after(&self, pause: Duration) -> BoxFuture<'static, ServerCheck> {
        let (client, role) = (self.client.clone(), self.role.clone());
        let mut assignments = self.assignments.clone();
        let known = self.living.as_ref().map(|living| living.datacenter.clone());
        let check = async move {
            sleep(pause).await;
            let assigned = assignments
                .wait_for(|assignment| assignment.max_lag.is_some())
                .await;
            let max_lag = assigned.map_err(|_| Obstacle::Starting)?.max_lag;
            let datacenter = match known {
                Some(datacenter) => datacenter,
                None => role.datacenter_if_fit().await?,
            };
            let started = Instant::now();
            let reply = timeout(READING_TIMEOUT, client.indexes(READING_TIMEOUT)).await;
            let reply = reply.map_err(|_| ApiError::Timeout)??;
            if !reply.is_in_touch(max_lag.unwrap_or_default()) {
                return Err(Obstacle::OutOfTouch);
            }
            let reading = IndexReading {
                started,
                ended: Instant::now(),
                indexes: reply.body,
            };
            Ok(PassedCheck {
                datacenter,
                reading,
            })
        };
        check.boxed()
    }

    /// Returns the pause before the next check.
    fn take_check(&mut self, check: ServerCheck, actions: &mut Actions) -> Duration {
        let PassedCheck {
            datacenter,
            reading,
        } = match check {
            Ok(found) => found,
            Err(obstacle) => {
                let is_lasting = matches!(obstacle, Obstacle::NotAServer | Obstacle::AgentCache);
                let pause = if is_lasting { RETRY_UNFIT } else { self.retry };
                self.retry = LONGEST_RETRY.min(self.retry * 2);
                self.doubt(obstacle, actions);
                return pause;
            }
        };
        self.retry = READING_INTERVAL;
        let earlier = self.indexes.replace(reading.indexes);
        if earlier.is_some_and(|earlier| reading.indexes.has_fallen_from(earlier)) {
            self.end_watches(actions);
            self.living = None;
        }
        if let Some(living) = &self.living
            && reading.ended > living.pulse.alive_until
        {
            self.doubt(Obstacle::Starting, actions);
        }
        let living = self.living.get_or_insert(LivingServer {
            datacenter,
            pulse: Pulse::new(reading),
        });
        living.pulse.record(reading);
        let (pulse, now) = (living.pulse, reading.ended);
        self.services.advance(pulse.latest_index(), now, actions);
        for (table, blocking) in self.tables.take_missing(&pulse, now) {
            self.read_table(table, blocking);
        }
        self.publish_alive();
        READING_INTERVAL.saturating_sub(reading.started.elapsed())
    }

    /// True if the check under way no longer counts.
    fn take_assignment(&mut self, actions: &mut Actions) -> bool {
        let (assignment, now) = (self.assignments.borrow_and_update().clone(), Instant::now());
        if assignment.max_lag.is_none() {
            self.retry = READING_INTERVAL;
            self.end_watches(actions);
            self.doubt(Obstacle::Starting, actions);
            return true;
        }
        self.services.want(assignment.services, now, actions);
        if let Some(living) = &self.living {
            for service in assignment.unannounced {
                if self.services.is_held(&service) {
                    actions.news.push((service, ServiceEvent::Began));
                }
            }
            self.services
                .advance(living.pulse.latest_index(), now, actions);
        }
        false
    }

    fn take_table_reply(&mut self, table: CatalogTable, has_moved: bool) {
        self.tables.note_return(table);
        if has_moved && let Some(living) = &mut self.living {
            living.pulse.note_move(Instant::now());
            self.publish_alive();
        }
    }

    /// Ends the reuse of every answer that the server has given.
    fn doubt(&mut self, obstacle: Obstacle, actions: &mut Actions) {
        self.living = None;
        // Pings show whether an HTTP/2 connection lives, so its waiting queries can serve again. Nothing shows
        // that of an HTTP/1 connection.
        if !self.services.allowance.is_multiplexed() {
            self.end_watches(actions);
        }
        self.publish(ServerState::Unfit(obstacle));
    }

    fn end_watches(&mut self, actions: &mut Actions) {
        self.services.end_all(actions);
        // A dropped stream costs nothing, while a dropped connection counts until its wait ends.
        if self.services.allowance.is_multiplexed() {
            self.service_reads = JoinSet::new();
            self.services.forget_reads();
        }
    }

    async fn carry_out(&mut self, actions: Actions) {
        // The time is taken before any new query is sent, so that no change falls between the two.
        let at = Instant::now();
        for read in actions.reads {
            let line = self.line(read.line);
            self.service_reads.spawn(read_service(line, read));
        }
        if actions.news.is_empty() {
            return;
        }
        let audience = self.assignments.borrow().audience.clone();
        for (service, event) in actions.news {
            self.wake_ups += u64::from(event != ServiceEvent::Ended);
            for (zone, server) in audience.iter().cloned() {
                let news = ServiceNews {
                    zone,
                    service: service.clone(),
                    server,
                    event,
                    at,
                };
                self.workers.report_service(news).await;
            }
        }
    }

    fn read_table(&mut self, table: CatalogTable, blocking: Blocking) {
        let line = self.line(0);
        self.table_reads.spawn(async move {
            let read = async { line?.read(&WatchScope::Table(table), Some(blocking)).await };
            // After a failure the readings go on watching, if more slowly.
            let has_moved = read.await.is_ok_and(|reply| reply.index > blocking.index);
            (table, has_moved)
        });
    }

    fn line(&mut self, number: usize) -> Result<WatchLine, ApiError> {
        while self.lines.len() <= number {
            self.lines.push(self.client.watch_line()?);
        }
        Ok(self.lines[number].clone())
    }

    fn publish_alive(&self) {
        if let Some(LivingServer { datacenter, pulse }) = &self.living {
            self.publish(ServerState::Alive(AliveState {
                datacenter: datacenter.clone(),
                pulse: *pulse,
                services: self.services.held(),
                is_limited: self.services.allowance.is_halved(Instant::now()),
                wake_ups: self.wake_ups,
            }));
        }
    }

    fn publish(&self, state: ServerState) {
        self.state.send_replace(state);
        self.changed.notify_one();
    }
}

async fn read_service(
    line: Result<WatchLine, ApiError>,
    read: ServiceRead,
) -> (ServiceRead, Result<ScopeIndex, ApiError>) {
    if read.at > Instant::now() {
        sleep_until(read.at.into()).await;
    }
    let blocking = match read.purpose {
        ReadPurpose::Wait(blocking) => Some(blocking),
        ReadPurpose::Begin | ReadPurpose::SpotCheck => None,
    };
    let scope = WatchScope::Service(read.service.clone());
    let reply = async { line?.read(&scope, blocking).await }.await;
    (read, reply)
}
