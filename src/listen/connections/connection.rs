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

/// What the limiter and the budget know of a connection.
pub(super) struct Connection {
    pub id: u64,
    /// `None` for a client outside the allow list.
    pub client: Option<IpAddr>,
    /// Charged to the budget.
    pub bytes: AtomicUsize,
    pub closing: CancellationToken,
    /// Cancelling this token also cancels `closing`.
    pub aborted: CancellationToken,
    /// In nanoseconds since [`EPOCH`].
    last_active: AtomicU64,
    /// Being answered now.
    pub requests: AtomicUsize,
}

impl Connection {
    pub fn new(client: Option<IpAddr>) -> Arc<Self> {
        static IDS: AtomicU64 = AtomicU64::new(0);
        let (id, aborted) = (IDS.fetch_add(1, Relaxed), CancellationToken::new());
        let (bytes, requests) = Default::default();
        let last_active = AtomicU64::new(EPOCH.elapsed().as_nanos() as u64);
        Arc::new(Self {
            id,
            client,
            bytes,
            closing: aborted.child_token(),
            aborted,
            last_active,
            requests,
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
