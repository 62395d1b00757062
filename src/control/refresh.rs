//! Keeps up to date the last good answers that no watch covers, and drops those that have expired.

use std::time::{Duration, Instant};

use tokio::{task::spawn_blocking, time::sleep};

use crate::worker::Handle;

/// The store's budget is for one call in this time.
const INTERVAL: Duration = Duration::from_secs(1);
const TURNS_PER_EXPIRY: u64 = 60;

pub async fn run(workers: Handle) {
    for turn in 1_u64.. {
        sleep(INTERVAL).await;
        let Some(store) = workers.store().await else {
            return;
        };
        let walk = spawn_blocking(move || {
            if turn.is_multiple_of(TURNS_PER_EXPIRY) {
                store.drop_expired(Instant::now());
            }
            store.take_overdue(Instant::now())
        });
        let overdue = walk.await.unwrap_or_default();
        if !overdue.is_empty() {
            workers.refresh(overdue).await;
        }
    }
}
