use std::sync::atomic::Ordering;

use crate::{
    engine::QueryEvent,
    worker::{Handle, Subscription},
};

/// Finished queries, collected on a timer: a worker never has to wake this thread, and a flood costs it one queueful a
/// turn.
pub struct Events(Subscription);

impl Events {
    pub async fn subscribe(workers: &Handle, queue: usize) -> Self {
        Self(workers.subscribe(queue).await)
    }

    /// What is queued, and how many events found the queue full since the last call.
    pub fn take(&mut self) -> (Vec<QueryEvent>, u64) {
        let queued = (0..self.0.events.len()).map_while(|_| self.0.events.try_recv().ok()).collect();
        (queued, self.0.dropped.swap(0, Ordering::Relaxed))
    }
}
