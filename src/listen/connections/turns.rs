//! Thousands of large replies may be due at once. They take turns, so that other clients are served in between.

use std::{
    hash::{BuildHasher, RandomState},
    net::IpAddr,
    sync::Arc,
};

use tokio::{sync::Semaphore, task::yield_now};

/// A large write takes up to 0.1 ms, so a thread is back at its other sockets within a millisecond.
const WRITES_PER_TURN: usize = 8;
/// Clients queue by a hash of their address first, so that a client seldom waits behind all the
/// connections of another.
const CLIENT_QUEUES: usize = 256;

struct Queues {
    hasher: RandomState,
    by_client: [Semaphore; CLIENT_QUEUES],
    all: Semaphore,
}

thread_local! {
    static QUEUES: Arc<Queues> = Arc::new(Queues {
        hasher: RandomState::new(),
        by_client: std::array::from_fn(|_| Semaphore::new(WRITES_PER_TURN)),
        all: Semaphore::new(WRITES_PER_TURN),
    });
}

/// Waits until one large reply may be written to `client` from this thread.
pub async fn turn_for_large_write(client: IpAddr) {
    let queues = QUEUES.with(Arc::clone);
    let own_queue = queues.hasher.hash_one(client) as usize % CLIENT_QUEUES;
    let _turn_of_client = queues.by_client[own_queue].acquire().await;
    let _turn_of_thread = queues.all.acquire().await;
    yield_now().await;
}
