//! What the table, the memory budget and the task that serves a client share of one connection.

use std::{
    net::IpAddr,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use tokio_util::sync::CancellationToken;

static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

pub(super) struct Connection {
    pub id: u64,
    /// `None` for a client outside the allow list.
    pub client: Option<IpAddr>,
    /// The sum of the connection's charges to the memory budget.
    pub bytes: AtomicUsize,
    pub closing: CancellationToken,
    /// Cancelling this token also cancels `closing`.
    pub aborted: CancellationToken,
    /// In nanoseconds since [`EPOCH`].
    last_active: AtomicU64,
    /// How many requests are being answered now.
    pub requests: AtomicUsize,
}

impl Connection {
    pub fn new(client: Option<IpAddr>) -> Arc<Self> {
        static IDS: AtomicU64 = AtomicU64::new(0);
        let aborted = CancellationToken::new();
        Arc::new(Self {
            id: IDS.fetch_add(1, Relaxed),
            client,
            bytes: AtomicUsize::new(0),
            closing: aborted.child_token(),
            aborted,
            last_active: AtomicU64::new(EPOCH.elapsed().as_nanos() as u64),
            requests: AtomicUsize::new(0),
        })
    }

    pub fn last_active(&self) -> u64 {
        self.last_active.load(Relaxed)
    }

    pub fn last_active_at(&self) -> Instant {
        *EPOCH + Duration::from_nanos(self.last_active())
    }

    pub fn touch(&self, now: Instant) {
        self.last_active
            .store((now - *EPOCH).as_nanos() as u64, Relaxed);
    }
}
