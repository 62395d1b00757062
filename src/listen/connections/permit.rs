//! One connection's place under its listener's caps and the memory budget.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use tokio::time::sleep_until;

use super::{Charge, Limiter, connection::Connection};

/// Dropping a permit frees its place, so a permit must live as long as its socket.
pub struct Permit {
    pub(super) connection: Arc<Connection>,
    pub(super) limiter: Limiter,
}

impl Permit {
    /// Notes a whole request or reply. Nothing else counts, so trickling bytes keeps no connection open.
    pub fn touch(&self, now: Instant) {
        self.connection.touch(now);
    }

    /// Counts the connection as busy while a request is answered, which must take a bounded time.
    pub async fn during<T>(&self, request: impl Future<Output = T>) -> T {
        struct Busy<'a>(&'a Permit);
        impl Drop for Busy<'_> {
            fn drop(&mut self) {
                self.0.connection.requests.fetch_sub(1, Relaxed);
                self.0.touch(Instant::now());
            }
        }
        self.connection.requests.fetch_add(1, Relaxed);
        self.touch(Instant::now());
        let _busy = Busy(self);
        request.await
    }

    /// Returns when the connection has had no request, new or unanswered, for `timeout`.
    pub async fn idle_for(&self, timeout: Duration) {
        loop {
            let now = Instant::now();
            let expiry = match self.connection.requests.load(Relaxed) {
                0 => self.connection.last_active_at() + timeout,
                _ => now + timeout,
            };
            if expiry <= now {
                return;
            }
            sleep_until(expiry.into()).await;
        }
    }

    /// Returns when the connection should answer what it has read, and close.
    pub async fn closing(&self) {
        self.connection.closing.cancelled().await;
    }

    pub fn is_closing(&self) -> bool {
        self.connection.closing.is_cancelled()
    }

    pub fn begin_closing(&self) {
        self.connection.closing.cancel();
    }

    /// Returns when the connection must be dropped at once, for its descriptor or its memory.
    pub async fn aborted(&self) {
        self.connection.aborted.cancelled().await;
    }

    /// An empty charge, for bytes that are held for this connection.
    pub fn charge(&self) -> Charge {
        Charge::new(self.limiter.memory().clone(), self.connection.clone())
    }

    pub fn is_memory_tight(&self) -> bool {
        self.limiter.memory().is_tight()
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.limiter.release(&self.connection);
    }
}
