use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering},
    },
    time::Duration,
};

use tokio::sync::{mpsc, oneshot};

use crate::engine::{QueryEvent, Stats, StoredAnswer, Transport};

/// A worker that takes longer than this to reply to a command counts as stuck.
const PATIENCE: Duration = Duration::from_secs(3);

pub enum Command {
    Stats(oneshot::Sender<Stats>),
    Resolve { query: Vec<u8>, client: SocketAddr, transport: Transport, reply: oneshot::Sender<Vec<u8>> },
    Stored { name: Vec<u8>, qtype: u16, reply: oneshot::Sender<Option<StoredAnswer>> },
    Watch(Tap),
}

/// A worker's end of a [`Subscription`].
pub struct Tap {
    pub events: mpsc::Sender<QueryEvent>,
    pub dropped: Arc<AtomicU64>,
}

/// Finished queries from every worker. Dropping it ends their cost.
pub struct Subscription {
    pub events: mpsc::Receiver<QueryEvent>,
    /// Events that found the queue full.
    pub dropped: Arc<AtomicU64>,
}

/// How the rest of the process reaches the workers.
#[derive(Clone)]
pub struct Handle {
    workers: Arc<[mpsc::Sender<Command>]>,
    turn: Arc<AtomicUsize>,
}

impl Handle {
    pub fn count(&self) -> usize {
        self.workers.len()
    }

    /// Every worker's counters, summed. `None` means that a worker is not turning over.
    pub async fn stats(&self) -> Option<Stats> {
        let mut total = Stats::default();
        for worker in self.workers.iter() {
            let stats = tokio::time::timeout(PATIENCE, ask(worker, Command::Stats)).await.ok()??;
            total.merge(&stats);
            total.cache = stats.cache;
        }
        Some(total)
    }

    /// Treats `query` as if it had come from `client`, access list and all. `None` if it deserves no reply.
    pub async fn resolve(&self, query: Vec<u8>, client: SocketAddr, transport: Transport) -> Option<Vec<u8>> {
        ask(self.next(), |reply| Command::Resolve { query, client, transport, reply }).await
    }

    /// The newest stored answer for a name in wire form.
    pub async fn stored(&self, name: Vec<u8>, qtype: u16) -> Option<StoredAnswer> {
        ask(self.next(), |reply| Command::Stored { name, qtype, reply }).await?
    }

    pub async fn subscribe(&self, capacity: usize) -> Subscription {
        let (sender, events) = mpsc::channel(capacity);
        let dropped = Arc::<AtomicU64>::default();
        self.broadcast(|| Command::Watch(Tap { events: sender.clone(), dropped: dropped.clone() })).await;
        Subscription { events, dropped }
    }

    async fn broadcast(&self, command: impl Fn() -> Command) {
        for worker in self.workers.iter() {
            // Only a worker that has finished refuses, and it needs no more commands.
            let _ = worker.send(command()).await;
        }
    }

    fn next(&self) -> &mpsc::Sender<Command> {
        &self.workers[self.turn.fetch_add(1, Ordering::Relaxed) % self.workers.len()]
    }
}

async fn ask<T>(worker: &mpsc::Sender<Command>, command: impl FnOnce(oneshot::Sender<T>) -> Command) -> Option<T> {
    let (sender, receiver) = oneshot::channel();
    worker.send(command(sender)).await.ok()?;
    receiver.await.ok()
}
