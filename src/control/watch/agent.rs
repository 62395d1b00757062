//! The task for one agent: it finds what the agent is, and on request follows its catalog.
//!
//! Only short, non-blocking readings are believed. A blocking query merely says when to read, because one that never
//! returns looks the same as a catalog that never changes.

use std::{
    convert::Infallible,
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::{
    sync::{Notify, watch},
    task::JoinSet,
    time::{sleep, timeout},
};

use super::{
    generation::{Generation, QUIET, Reading, Tracker},
    report::Obstacle,
    role::Server,
};
use crate::consul::{ApiError, Client, Table};

/// A reading that takes longer would be of no use: the one before it has lapsed by then.
const READING_TIMEOUT: Duration = Duration::from_secs(1);
/// How soon a new leader takes over the watch.
const ROLE_INTERVAL: Duration = Duration::from_secs(5);
/// After a failure. It doubles, since each try at a leader that cannot be watched interrupts a follower that can.
const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(8);
/// For what only a restart or a reload of the agent changes.
const RETRY_UNFIT: Duration = Duration::from_secs(30);

/// What the zones need of an agent.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Duty {
    /// It is not good, or it is drained.
    None,
    /// Be ready to take over.
    Standby,
    Watch {
        max_lag: Duration,
    },
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum State {
    Unfit(Obstacle),
    Standby(Server),
    Watching {
        server: Server,
        /// `None` while the catalog changes too often.
        generation: Option<Generation>,
        /// Whether new output of a check can be told from a change.
        sees_checks: bool,
    },
}

/// Its task ends when it is dropped.
pub struct Agent {
    pub client: Client,
    duty: watch::Sender<Duty>,
    state: watch::Receiver<State>,
    _task: JoinSet<()>,
}

impl Agent {
    /// `changed` is notified whenever the state is.
    pub fn start(client: Client, ip: IpAddr, changed: Arc<Notify>) -> Self {
        let (duty, duties) = watch::channel(Duty::None);
        let (publish, state) = watch::channel(State::Unfit(Obstacle::Starting));
        let follower = Follower {
            client: client.clone(),
            ip,
            duty: duties,
            state: publish,
            changed,
            blocking: Default::default(),
        };
        let mut task = JoinSet::new();
        task.spawn(follower.run());
        Self {
            client,
            duty,
            state,
            _task: task,
        }
    }

    pub fn state(&self) -> State {
        self.state.borrow().clone()
    }

    pub fn assign(&self, duty: Duty) {
        self.duty
            .send_if_modified(|current| std::mem::replace(current, duty) != duty);
    }
}

struct Follower {
    client: Client,
    ip: IpAddr,
    duty: watch::Receiver<Duty>,
    state: watch::Sender<State>,
    changed: Arc<Notify>,
    /// These outlive a failure, because Consul holds a dropped query's connection until its wait ends.
    blocking: BlockingQueries,
}

impl Follower {
    async fn run(mut self) {
        let mut duty = self.duty.clone();
        while duty.wait_for(|duty| *duty != Duty::None).await.is_ok() {
            tokio::select! {
                never = self.serve_with_retries() => match never {},
                _ = async { duty.wait_for(|duty| *duty == Duty::None).await.is_ok() } => {}
            }
            self.publish(State::Unfit(Obstacle::Starting));
        }
    }

    async fn serve_with_retries(&mut self) -> Infallible {
        let mut retry = FIRST_RETRY;
        loop {
            let began = Instant::now();
            let Err(obstacle) = self.serve().await;
            let is_lasting = matches!(obstacle, Obstacle::NotAServer | Obstacle::AgentCache);
            self.publish(State::Unfit(obstacle));
            if began.elapsed() > LONGEST_RETRY {
                retry = FIRST_RETRY;
            }
            sleep(if is_lasting { RETRY_UNFIT } else { retry }).await;
            retry = LONGEST_RETRY.min(retry * 2);
        }
    }

    async fn serve(&mut self) -> Result<Infallible, Obstacle> {
        let mut server = Server::identify(&self.client, self.ip).await?;
        loop {
            self.publish(State::Standby(server.clone()));
            let wanted = self
                .duty
                .wait_for(|duty| matches!(duty, Duty::Watch { .. }));
            if timeout(ROLE_INTERVAL, wanted)
                .await
                .is_ok_and(|wanted| wanted.is_ok())
            {
                // It may have restarted with other settings while it stood by.
                server = Server::identify(&self.client, self.ip).await?;
                self.follow(&mut server).await?;
            } else {
                server.refresh(&self.client).await?;
            }
        }
    }

    fn max_lag_while_wanted(&self) -> Option<Duration> {
        match *self.duty.borrow() {
            Duty::Watch { max_lag } => Some(max_lag),
            Duty::None | Duty::Standby => None,
        }
    }

    /// Follows the catalog for as long as a zone wants it.
    async fn follow(&mut self, server: &mut Server) -> Result<(), Obstacle> {
        self.blocking.forget_finished();
        let mut check_reader = server.check_reader(&self.client).await?;
        let mut role_read = Instant::now();
        let mut tracker: Option<Tracker> = None;
        while let Some(max_lag) = self.max_lag_while_wanted() {
            let reading = self.read(tracker.as_ref(), check_reader.as_ref(), max_lag);
            let reading = timeout(READING_TIMEOUT, reading)
                .await
                .map_err(|_| ApiError::Timeout)??;
            let tracker = match &mut tracker {
                Some(tracker) => {
                    tracker.record(reading);
                    tracker
                }
                none => none.insert(Tracker::new(reading)),
            };
            let sees_checks = check_reader.is_some() && !tracker.has_hidden_checks();
            self.publish(State::Watching {
                server: server.clone(),
                generation: tracker.generation(),
                sees_checks,
            });

            if let Some(index) = tracker.blocking_index(Instant::now()) {
                self.blocking.send_missing(&self.client, index);
            }
            let mut pause = tracker.poll_interval(self.blocking.covers_every_table());
            if role_read.elapsed() >= ROLE_INTERVAL {
                role_read = Instant::now();
                let refresh = async {
                    server
                        .refresh(&self.client)
                        .await
                        .and(server.check_reader(&self.client).await)
                };
                // Readings must not wait for this, and it can be tried again.
                if let Ok(reader) = timeout(READING_TIMEOUT / 4, refresh).await {
                    check_reader = reader?;
                }
                pause = pause.saturating_sub(role_read.elapsed());
            }
            timeout(pause, self.blocking.next_return())
                .await
                .unwrap_or(Ok(()))?;
        }
        Ok(())
    }

    async fn read(
        &self,
        tracker: Option<&Tracker>,
        check_reader: Option<&Client>,
        max_lag: Duration,
    ) -> Result<Reading, Obstacle> {
        let started = Instant::now();
        let reply = self.client.indexes(READING_TIMEOUT).await?;
        if !reply.is_in_touch(max_lag) {
            return Err(Obstacle::OutOfTouch);
        }
        let indexes = reply.body;
        let wanted =
            tracker.is_none_or(|tracker| tracker.wants_failing_checks(indexes, Instant::now()));
        let failing = match check_reader.filter(|_| wanted) {
            Some(reader) => Some(reader.failing_checks(READING_TIMEOUT).await?),
            None => None,
        };
        Ok(Reading {
            started,
            ended: Instant::now(),
            indexes,
            failing,
        })
    }

    fn publish(&self, state: State) {
        self.state.send_replace(state);
        self.changed.notify_one();
    }
}

/// At most one for each table.
#[derive(Default)]
struct BlockingQueries {
    tasks: JoinSet<(Table, Result<(), ApiError>)>,
    waiting: Vec<Table>,
    last_sent: Option<Instant>,
}

impl BlockingQueries {
    fn covers_every_table(&self) -> bool {
        self.waiting.len() == Table::ALL.len()
    }

    fn send_missing(&mut self, client: &Client, index: u64) {
        // A proxy that never lets a query block must not cause a busy loop.
        if self.covers_every_table() || self.last_sent.is_some_and(|sent| sent.elapsed() < QUIET) {
            return;
        }
        self.last_sent = Some(Instant::now());
        for table in Table::ALL
            .into_iter()
            .filter(|table| !self.waiting.contains(table))
        {
            let client = client.clone();
            self.tasks
                .spawn(async move { (table, client.table_passes(table, index).await) });
        }
        self.waiting = Table::ALL.into();
    }

    async fn next_return(&mut self) -> Result<(), ApiError> {
        let Some(Ok((table, result))) = self.tasks.join_next().await else {
            return std::future::pending().await;
        };
        self.waiting.retain(|waiting| *waiting != table);
        result
    }

    fn forget_finished(&mut self) {
        while let Some(Ok((table, _))) = self.tasks.try_join_next() {
            self.waiting.retain(|waiting| *waiting != table);
        }
    }
}
