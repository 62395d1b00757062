//! A worker's loop. Each turn reads a batch from every socket that has one, runs the timers, and sends.

use std::{
    future::poll_fn,
    io,
    net::SocketAddr,
    task::{Context, Poll},
    time::Instant,
};

use foldhash::HashMap;
use tokio::{
    sync::{mpsc, oneshot},
    task::{self, coop},
};

use super::{
    events::Feeds,
    fetch::Pools,
    handle::WorkerCommand,
    listeners::UdpListeners,
    state::{Recipient, SharedState, WorkerState},
    stream,
    upstream::UpstreamSockets,
};
use crate::{
    engine::{Blame, Engine, Notice},
    host::shortage,
    listen::ClientStream,
    policy::RoundRequest,
    sys::timer::Timer,
    throttle::LogThrottle,
};

const COMMANDS_PER_TURN: usize = 64;

struct Worker {
    state: SharedState,
    commands: mpsc::Receiver<WorkerCommand>,
    listeners: UdpListeners,
    upstream: UpstreamSockets,
    pools: Pools,
    timer: Timer,
    /// When to close what is no longer needed.
    close_unused_at: Option<Instant>,
    feeds: Feeds,
    monitor: Option<mpsc::Sender<RoundRequest>>,
    blames_logged: HashMap<(SocketAddr, Blame), LogThrottle>,
    /// Told when the last query has been answered, once the process is ending.
    finished: Option<oneshot::Sender<()>>,
}

/// How a turn ends, when the worker does not go to sleep.
enum TurnEnd {
    /// More is waiting, but the runtime gets to poll its sockets and run the connection tasks first.
    Yield,
    Exit,
}

pub(super) async fn run(engine: Engine, commands: mpsc::Receiver<WorkerCommand>) -> io::Result<()> {
    let mut worker = Worker {
        state: WorkerState::new(engine),
        commands,
        listeners: UdpListeners::default(),
        upstream: UpstreamSockets::default(),
        pools: Pools::default(),
        timer: Timer::new()?,
        close_unused_at: None,
        feeds: Feeds::default(),
        monitor: None,
        blames_logged: HashMap::default(),
        finished: None,
    };
    // A turn bounds its own work, and tokio's budget would starve the sockets that are polled last.
    while let TurnEnd::Yield = coop::unconstrained(poll_fn(|cx| worker.turn(cx))).await {
        task::yield_now().await;
    }
    Ok(())
}

impl Worker {
    fn turn(&mut self, cx: &mut Context<'_>) -> Poll<TurnEnd> {
        let now = Instant::now();
        let mut more = true;
        for _ in 0..COMMANDS_PER_TURN {
            match self.commands.poll_recv(cx) {
                Poll::Ready(Some(command)) => self.handle_command(command, now),
                Poll::Ready(None) => return Poll::Ready(TurnEnd::Exit),
                Poll::Pending => {
                    more = false;
                    break;
                }
            }
        }

        let shared = self.state.clone();
        let state = &mut *shared.borrow_mut();
        state.waker.clone_from(cx.waker());
        // Queries first, so that they can still join the flights whose replies are waiting.
        more |= self.listeners.read(cx, &mut state.engine, now);
        more |= self.upstream.read(cx, &mut state.engine, now);
        if state.engine.next_timeout().is_some_and(|at| at <= now) {
            self.upstream.catch_up(&mut state.engine, now);
            state.engine.handle_timeout(now);
        }
        more |= self.carry_out(state, now);

        if self.close_unused_at.is_some_and(|at| at <= now) {
            let listeners_due = self.listeners.close_finished(state.engine.is_idle(), now);
            self.close_unused_at = earlier(listeners_due, self.pools.close_idle(now));
        }
        if state.is_idle()
            && let Some(finished) = self.finished.take()
        {
            let _ = finished.send(());
        }
        if let Some(due) = earlier(state.engine.next_timeout(), self.close_unused_at) {
            self.timer.wake_by(cx, due);
        }
        if more || self.listeners.end_burst() {
            Poll::Ready(TurnEnd::Yield)
        } else {
            Poll::Pending
        }
    }

    /// Empties the outbox. True if there is a new socket to poll.
    fn carry_out(&mut self, state: &mut WorkerState, now: Instant) -> bool {
        let opened = self.upstream.send(&mut state.engine, now);
        self.listeners
            .send(&state.engine.outbox.replies, &mut state.counters);
        state.post_replies();
        let outbox = &mut state.engine.outbox;
        for fetch in outbox.fetches.drain(..) {
            self.pools.start(fetch, self.state.clone());
            self.close_unused_at.get_or_insert(now);
        }
        for notice in outbox.notices.drain(..) {
            self.log(notice, now);
        }
        for request in outbox.rounds.drain(..) {
            if let Some(monitor) = &self.monitor {
                let _ = monitor.try_send(request);
            }
        }
        if !outbox.events.is_empty() {
            self.feeds.send(&outbox.events);
            outbox.event_detail = self.feeds.detail();
        }
        outbox.clear();
        opened
    }

    fn handle_command(&mut self, command: WorkerCommand, now: Instant) {
        let mut state = self.state.borrow_mut();
        // A sender that has stopped waiting needs no reply.
        match command {
            WorkerCommand::Policy(policy) => state.engine.set_policy(policy, now),
            WorkerCommand::Watch(zone, watch) => state.engine.set_watch(&zone, watch),
            WorkerCommand::ServiceNews(news) => state.engine.handle_service_news(&news),
            WorkerCommand::Refresh(overdue) => state.engine.handle_overdue(overdue, now),
            WorkerCommand::RequestRoundsFrom(monitor) => self.monitor = Some(monitor),
            WorkerCommand::Round(result) => state.engine.handle_round(&result, now),
            WorkerCommand::Listen(socket) => {
                if let Err(error) = self.listeners.add(socket) {
                    tracing::error!("a worker cannot poll its listening socket: {error}");
                    std::process::exit(1);
                }
            }
            WorkerCommand::Unlisten(socket) => {
                self.listeners
                    .stop_reading(Some(&socket), &mut state.engine, now);
                self.close_unused_at = Some(now);
            }
            WorkerCommand::Serve(stream, peer, permit) => {
                drop(state);
                match ClientStream::adopt(stream, &permit) {
                    Ok(stream) => stream::spawn(self.state.clone(), stream, peer, permit),
                    Err(error) => {
                        shortage::report_opening("serve a TCP or TLS client", &error);
                    }
                }
            }
            WorkerCommand::Finish(finished) => {
                self.listeners.stop_reading(None, &mut state.engine, now);
                state.begin_finishing();
                self.finished = Some(finished);
            }
            WorkerCommand::Stats(reply) => {
                self.listeners.count_drops(&mut state.counters);
                let mut stats = state.engine.stats(now);
                stats.sockets = state.counters;
                let _ = reply.send(stats);
            }
            WorkerCommand::Answered(reply) => {
                drop(reply.send(state.engine.outbox.answered.recent(now)))
            }
            WorkerCommand::Resolve {
                query,
                ends,
                charge,
                reply,
            } => {
                if !state.finishing {
                    let key = state
                        .recipients
                        .by_key
                        .insert(Recipient::Caller(reply, charge));
                    state.submit(&query, ends, key, now);
                }
            }
            WorkerCommand::Store(reply) => {
                let _ = reply.send(state.engine.store());
            }
            WorkerCommand::Subscribe(feed) => {
                self.feeds.add(feed);
                state.engine.outbox.event_detail = self.feeds.detail();
            }
        }
    }

    fn log(&mut self, Notice { backend, blame }: Notice, now: Instant) {
        self.blames_logged
            .retain(|_, throttle| !throttle.is_over(now));
        let throttle = self.blames_logged.entry((backend, blame)).or_default();
        if throttle.allows(now) {
            tracing::info!(
                "avoiding backend {backend} for a moment: {}",
                blame.reason()
            );
        }
    }
}

fn earlier(one: Option<Instant>, other: Option<Instant>) -> Option<Instant> {
    one.into_iter().chain(other).min()
}
