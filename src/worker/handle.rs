//! The commands that a worker takes, and the handle that sends them.

use std::{
    hash::BuildHasher,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use foldhash::fast::FixedState;
use socket2::Socket;
use tokio::sync::{mpsc, oneshot};

use super::{
    Reply,
    events::{Feed, Subscription},
};
use crate::{
    engine::{AnsweredQuery, EventDetail, Overdue, Stats, StoreView, Transport},
    listen::{
        Accepted,
        connections::{Charge, Permit},
    },
    policy::{DomainName, Policy, RoundRequest, RoundResult, ServiceNews, Watch},
};

/// A worker that takes longer than this to reply to a command counts as stuck.
const TIME_LIMIT: Duration = Duration::from_secs(3);

/// Each worker asks for one round of a backend at a time, so this is room for a few hundred backends.
const ROUND_QUEUE: usize = 1024;

/// The two ends of a client's connection.
#[derive(Debug, Clone, Copy)]
pub struct ConnectionEnds {
    pub peer: SocketAddr,
    pub local: SocketAddr,
    pub transport: Transport,
}

pub(super) enum WorkerCommand {
    Policy(Arc<Policy>),
    Watch(DomainName, Option<Arc<Watch>>),
    ServiceNews(ServiceNews),
    Refresh(Vec<Overdue>),
    RequestRoundsFrom(mpsc::Sender<RoundRequest>),
    Round(RoundResult),
    Listen(Arc<Socket>),
    Unlisten(Arc<Socket>),
    Serve(Accepted, SocketAddr, Permit),
    Finish(oneshot::Sender<()>),
    Stats(oneshot::Sender<Stats>),
    Answered(oneshot::Sender<Vec<AnsweredQuery>>),
    Resolve {
        query: Vec<u8>,
        ends: ConnectionEnds,
        charge: Option<Charge>,
        reply: oneshot::Sender<Reply>,
    },
    Store(oneshot::Sender<StoreView>),
    Subscribe(Feed),
}

/// How the rest of the process reaches the workers.
#[derive(Clone)]
pub struct Handle {
    workers: Arc<[mpsc::Sender<WorkerCommand>]>,
    turn: Arc<AtomicUsize>,
}

impl Handle {
    pub(super) fn new(workers: Vec<mpsc::Sender<WorkerCommand>>) -> Self {
        Self {
            workers: workers.into(),
            turn: Arc::default(),
        }
    }

    pub async fn set_policy(&self, policy: Arc<Policy>) {
        self.broadcast(|| WorkerCommand::Policy(policy.clone()))
            .await;
    }

    /// Replaces the servers that a zone watches. `None` ends the reuse of its answers.
    pub async fn set_watch(&self, zone: &DomainName, watch: Option<Arc<Watch>>) {
        self.broadcast(|| WorkerCommand::Watch(zone.clone(), watch.clone()))
            .await;
    }

    /// One worker takes all the news of a service, so that the news stays in order.
    pub async fn report_service(&self, news: ServiceNews) {
        let turn = FixedState::default().hash_one(&news.service) as usize;
        tell(
            &self.workers[turn % self.count()],
            WorkerCommand::ServiceNews(news),
        )
        .await;
    }

    /// Has the next worker ask these stored questions again.
    pub async fn refresh(&self, overdue: Vec<Overdue>) {
        tell(self.next(), WorkerCommand::Refresh(overdue)).await;
    }

    /// The health rounds that the workers want. One that finds the queue full is dropped, and is asked for again.
    pub async fn round_requests(&self) -> mpsc::Receiver<RoundRequest> {
        let (sender, requests) = mpsc::channel(ROUND_QUEUE);
        self.broadcast(|| WorkerCommand::RequestRoundsFrom(sender.clone()))
            .await;
        requests
    }

    /// Must follow the [`Handle::set_policy`] that has the round's verdict.
    pub async fn report_round(&self, result: RoundResult) {
        self.broadcast(|| WorkerCommand::Round(result.clone()))
            .await;
    }

    /// Deals out the UDP sockets of one address. With more sockets than workers, some take several.
    pub async fn listen(&self, sockets: &[Arc<Socket>]) {
        for (socket, worker) in sockets.iter().zip(self.workers.iter().cycle()) {
            tell(worker, WorkerCommand::Listen(socket.clone())).await;
        }
    }

    /// Closes a UDP socket, once its queue has been answered.
    pub async fn unlisten(&self, socket: &Arc<Socket>) {
        self.broadcast(|| WorkerCommand::Unlisten(socket.clone()))
            .await;
    }

    /// Gives a TCP or TLS client to the next worker.
    pub async fn serve(&self, stream: Accepted, client: SocketAddr, permit: Permit) {
        tell(self.next(), WorkerCommand::Serve(stream, client, permit)).await;
    }

    /// Stops reading queries, and returns when all those already read have been answered.
    pub async fn finish(&self) {
        let finish = |worker| ask(worker, WorkerCommand::Finish);
        futures_util::future::join_all(self.workers.iter().map(finish)).await;
    }

    pub fn count(&self) -> usize {
        self.workers.len()
    }

    /// Every worker's counters, summed. `None` means that a worker is stuck.
    pub async fn stats(&self) -> Option<Stats> {
        let mut total = Stats::default();
        for worker in self.workers.iter() {
            let stats = tokio::time::timeout(TIME_LIMIT, ask(worker, WorkerCommand::Stats))
                .await
                .ok()??;
            total.merge(&stats);
            total.cache = stats.cache;
        }
        Some(total)
    }

    /// A sample of the queries that were answered lately.
    pub async fn answered(&self) -> Vec<AnsweredQuery> {
        let mut all = Vec::new();
        for worker in self.workers.iter() {
            if let Ok(Some(sample)) =
                tokio::time::timeout(TIME_LIMIT, ask(worker, WorkerCommand::Answered)).await
            {
                all.extend(sample);
            }
        }
        all
    }

    /// Treats `query` as if it had come from `client`, access list and all. `None` if no reply is due.
    pub async fn resolve(
        &self,
        query: Vec<u8>,
        client: SocketAddr,
        transport: Transport,
    ) -> Option<Vec<u8>> {
        let ends = ConnectionEnds {
            peer: client,
            local: SocketAddr::new(client.ip(), 0),
            transport,
        };
        let mut reply = self.resolve_charged(query, ends, None).await?;
        Some(std::mem::take(reply.message()))
    }

    /// The same for a client's connection, to which the reply is charged from the moment that it exists.
    pub async fn resolve_charged(
        &self,
        query: Vec<u8>,
        ends: ConnectionEnds,
        charge: Option<Charge>,
    ) -> Option<Reply> {
        ask(self.next(), |reply| WorkerCommand::Resolve {
            query,
            ends,
            charge,
            reply,
        })
        .await
    }

    /// The stored answers, for use on any thread. `None` if the workers have ended.
    pub async fn store(&self) -> Option<StoreView> {
        ask(self.next(), WorkerCommand::Store).await
    }

    /// Covers every query that ends after this returns. Each worker queues up to `capacity` of them.
    pub async fn subscribe(&self, capacity: usize, detail: EventDetail) -> Subscription {
        let mut subscription = Subscription::default();
        for worker in self.workers.iter() {
            tell(
                worker,
                WorkerCommand::Subscribe(subscription.add_feed(capacity, detail)),
            )
            .await;
        }
        subscription
    }

    /// The capacity to subscribe with from the control thread. One worker may have most of the queries, but that
    /// thread's work must not grow with the cores.
    pub fn queue_share(&self, queue: usize) -> usize {
        (2 * queue).div_ceil(self.count()).min(queue)
    }

    async fn broadcast(&self, command: impl Fn() -> WorkerCommand) {
        for worker in self.workers.iter() {
            tell(worker, command()).await;
        }
    }

    fn next(&self) -> &mpsc::Sender<WorkerCommand> {
        &self.workers[self.turn.fetch_add(1, Ordering::Relaxed) % self.workers.len()]
    }
}

async fn tell(worker: &mpsc::Sender<WorkerCommand>, command: WorkerCommand) {
    // Only a worker that has died refuses, and that ends the process.
    let _ = worker.send(command).await;
}

async fn ask<T>(
    worker: &mpsc::Sender<WorkerCommand>,
    command: impl FnOnce(oneshot::Sender<T>) -> WorkerCommand,
) -> Option<T> {
    let (sender, receiver) = oneshot::channel();
    worker.send(command(sender)).await.ok()?;
    receiver.await.ok()
}
