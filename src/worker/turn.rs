//! A worker's loop. Each turn reads a batch from every socket that has one, runs the timers, and sends.

use std::{
    future::poll_fn,
    io,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use foldhash::HashMap;
use tokio::{
    net::TcpStream,
    sync::{mpsc, oneshot},
    task::{self, coop},
};

use super::{
    events::Feeds,
    fetch::Pools,
    handle::Command,
    listeners::Listeners,
    state::{Recipient, SharedState, State},
    stream,
    upstream::UpstreamSockets,
};
use crate::{
    engine::{Blame, Engine, Notice},
    host::shortage,
    policy::RoundRequest,
    sys::timer::Timer,
};

const COMMANDS_PER_TURN: usize = 64;
/// The same blame on the same backend is logged no more often than this.
const NOTICE_INTERVAL: Duration = Duration::from_secs(60);

struct Worker {
    state: SharedState,
    commands: mpsc::Receiver<Command>,
    listeners: Listeners,
    upstream: UpstreamSockets,
    pools: Pools,
    timer: Timer,
    /// When to close what is no longer needed.
    close_unused_at: Option<Instant>,
    feeds: Feeds,
    monitor: Option<mpsc::Sender<RoundRequest>>,
    noticed: HashMap<(std::net::SocketAddr, Blame), Instant>,
    finished: Option<oneshot::Sender<()>>,
}

/// What ends a run of turns.
enum Pause {
    /// More is waiting, but the runtime gets to poll its sockets and run the connection tasks first.
    Yield,
    Exit,
}

pub(super) async fn run(engine: Engine, commands: mpsc::Receiver<Command>) -> io::Result<()> {
    let mut worker = Worker {
        state: State::new(engine),
        commands,
        listeners: Listeners::default(),
        upstream: UpstreamSockets::default(),
        pools: Pools::default(),
        timer: Timer::new()?,
        close_unused_at: None,
        feeds: Feeds::default(),
        monitor: None,
        noticed: HashMap::default(),
        finished: None,
    };
    // A turn bounds its own work, and tokio's budget would starve the sockets that are polled last.
    while let Pause::Yield = coop::unconstrained(poll_fn(|cx| worker.turn(cx))).await {
        task::yield_now().await;
    }
    Ok(())
}

impl Worker {
    fn turn(&mut self, cx: &mut Context<'_>) -> Poll<Pause> {
        let now = Instant::now();
        let mut more = true;
        for _ in 0..COMMANDS_PER_TURN {
            match self.commands.poll_recv(cx) {
                Poll::Ready(Some(command)) => self.handle_command(command, now),
                Poll::Ready(None) => return Poll::Ready(Pause::Exit),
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
            let closing = self.listeners.close_finished(state.engine.is_idle(), now);
            self.close_unused_at = closing.into_iter().chain(self.pools.close_idle(now)).min();
        }
        if let Some(finished) = self
            .finished
            .take_if(|_| state.engine.is_idle() && state.recipients.by_key.is_empty())
        {
            let _ = finished.send(());
        }
        if let Some(due) = state
            .engine
            .next_timeout()
            .into_iter()
            .chain(self.close_unused_at)
            .min()
        {
            self.timer.wake_by(cx, due);
        }
        if more || self.listeners.end_burst() {
            Poll::Ready(Pause::Yield)
        } else {
            Poll::Pending
        }
    }

    /// Empties the outbox. True if there is a new socket to poll.
    fn carry_out(&mut self, state: &mut State, now: Instant) -> bool {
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
            let _ = self
                .monitor
                .as_ref()
                .map(|monitor| monitor.try_send(request));
        }
        if !outbox.events.is_empty() {
            self.feeds.send(&outbox.events);
            outbox.event_detail = self.feeds.detail();
        }
        outbox.clear();
        opened
    }

    fn handle_command(&mut self, command: Command, now: Instant) {
        let mut state = self.state.borrow_mut();
        // A sender that has stopped waiting needs no reply.
        match command {
            Command::Policy(policy) => state.engine.set_policy(policy, now),
            Command::Watch(zone, watch) => state.engine.set_watch(&zone, watch),
            Command::ServiceNews(news) => state.engine.handle_service_news(&news),
            Command::Refresh(overdue) => state.engine.handle_overdue(overdue, now),
            Command::RequestRoundsFrom(monitor) => self.monitor = Some(monitor),
            Command::Round(result) => state.engine.handle_round(&result, now),
            Command::Listen(socket) => {
                if let Err(error) = self.listeners.add(socket) {
                    tracing::error!("a worker cannot poll its listening socket: {error}");
                    std::process::exit(1);
                }
            }
            Command::Unlisten(socket) => {
                self.listeners
                    .stop_reading(Some(&socket), &mut state.engine, now);
                self.close_unused_at = Some(now);
            }
            Command::Serve(stream, peer, permit) => {
                drop(state);
                match TcpStream::from_std(stream) {
                    Ok(stream) => stream::spawn(self.state.clone(), stream, peer, permit),
                    Err(error) => _ = shortage::report_opening("serve a TCP client", &error),
                }
            }
            Command::Finish(finished) => {
                self.listeners.stop_reading(None, &mut state.engine, now);
                state.begin_finishing();
                self.finished = Some(finished);
            }
            Command::Stats(reply) => {
                self.listeners.count_drops(&mut state.counters);
                let mut stats = state.engine.stats(now);
                stats.sockets = state.counters;
                let _ = reply.send(stats);
            }
            Command::Resolve {
                query,
                client,
                transport,
                charge,
                reply,
            } => {
                if !state.finishing {
                    let key = state
                        .recipients
                        .by_key
                        .insert(Recipient::Caller(reply, charge));
                    state.submit(&query, client, transport, key, now);
                }
            }
            Command::Store(reply) => {
                let _ = reply.send(state.engine.store());
            }
            Command::Subscribe(feed) => {
                self.feeds.add(feed);
                state.engine.outbox.event_detail = self.feeds.detail();
            }
        }
    }

    fn log(&mut self, Notice { backend, blame }: Notice, now: Instant) {
        self.noticed.retain(|_, then| now < *then + NOTICE_INTERVAL);
        if *self.noticed.entry((backend, blame)).or_insert(now) == now {
            tracing::info!(
                "avoiding backend {backend} for a moment: {}",
                blame.reason()
            );
        }
    }
}
