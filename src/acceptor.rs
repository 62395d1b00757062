//! Accepts connections within a cap and an idle timeout, for the admin and encrypted listeners.
//!
//! At the cap, the connection that has been idle longest makes room, so hoarded connections lock nobody out.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::oneshot,
    task::JoinSet,
    time::{Instant, sleep, sleep_until},
};
use tracing::warn;

/// Clients outside the allow list are kept only to be told so. They have their own cap and displace nobody else.
const UNLISTED_CONNECTIONS: usize = 16;
/// Accepting fails at once for as long as descriptors are short.
const ERROR_PAUSE: Duration = Duration::from_millis(100);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// The terms for one new connection.
pub struct Terms {
    pub allowed: bool,
    pub max_connections: usize,
    pub idle_timeout: Duration,
}

/// When a connection was last active, and a serial number to break ties.
type Rank = (Instant, u64);

/// Open connections, longest idle first. Dropping a sender closes its connection.
#[derive(Default)]
struct Pool {
    open: BTreeMap<Rank, oneshot::Sender<()>>,
    admitted: u64,
}

/// One cap, shared by every listener that it serves.
pub struct Acceptor {
    name: &'static str,
    allowed: Arc<Mutex<Pool>>,
    unlisted: Arc<Mutex<Pool>>,
    last_warning: Mutex<Option<Instant>>,
}

impl Acceptor {
    pub fn new(name: &'static str) -> Self {
        Self { name, allowed: Arc::default(), unlisted: Arc::default(), last_warning: Mutex::default() }
    }

    /// Never returns. Dropping the future closes its connections.
    pub async fn serve<F: Future<Output = ()> + Send + 'static>(
        &self,
        listener: TcpListener,
        terms: impl Fn(IpAddr) -> Terms,
        converse: impl Fn(TcpStream, SocketAddr, Arc<Activity>) -> F,
    ) {
        let mut connections = JoinSet::new();
        loop {
            let accepted = tokio::select! {
                accepted = listener.accept() => accepted,
                Some(_) = connections.join_next() => continue,
            };
            let (stream, client) = match accepted {
                Ok(accepted) => accepted,
                Err(error) => {
                    self.warn(format_args!("cannot accept a connection: {error}"));
                    sleep(ERROR_PAUSE).await;
                    continue;
                }
            };
            // Without it the connection is only slower.
            let _ = stream.set_nodelay(true);
            let client = SocketAddr::new(client.ip().to_canonical(), client.port());
            let terms = terms(client.ip());
            let (activity, evicted) = self.admit(&terms);
            let conversation = converse(stream, client, activity.clone());
            connections.spawn(async move {
                tokio::select! {
                    () = conversation => {}
                    _ = evicted => {}
                    () = activity.idle_for(terms.idle_timeout) => {}
                }
            });
            // Lets an evicted connection close, and this one speak, before a burst brings the next.
            tokio::task::yield_now().await;
        }
    }

    fn admit(&self, terms: &Terms) -> (Arc<Activity>, oneshot::Receiver<()>) {
        let (shared, cap) =
            if terms.allowed { (&self.allowed, terms.max_connections) } else { (&self.unlisted, UNLISTED_CONNECTIONS) };
        let mut pool = shared.lock();
        while pool.open.len() >= cap && pool.open.pop_first().is_some() {
            if terms.allowed {
                self.warn(format_args!("at the cap of {cap} connections; closing those idle longest"));
            }
        }
        pool.admitted += 1;
        let rank = (Instant::now(), pool.admitted);
        let (keep_open, evicted) = oneshot::channel();
        pool.open.insert(rank, keep_open);
        (Arc::new(Activity { pool: shared.clone(), rank: Mutex::new(rank), requests: AtomicUsize::new(0) }), evicted)
    }

    fn warn(&self, message: std::fmt::Arguments) {
        let mut last = self.last_warning.lock();
        if last.is_none_or(|at| at.elapsed() >= WARNING_INTERVAL) {
            *last = Some(Instant::now());
            warn!("{} listener: {message}", self.name);
        }
    }
}

/// A connection's place under the cap.
pub struct Activity {
    pool: Arc<Mutex<Pool>>,
    rank: Mutex<Rank>,
    requests: AtomicUsize,
}

impl Activity {
    /// Counts the connection as busy while a whole request is answered, which must take a bounded time.
    /// Nothing else counts, so trickling bytes or leaving replies unread keeps no connection open.
    pub async fn during<T>(&self, request: impl Future<Output = T>) -> T {
        struct Busy<'a>(&'a Activity);
        impl Drop for Busy<'_> {
            fn drop(&mut self) {
                self.0.requests.fetch_sub(1, Ordering::Relaxed);
                self.0.touch();
            }
        }
        self.requests.fetch_add(1, Ordering::Relaxed);
        self.touch();
        let _busy = Busy(self);
        request.await
    }

    fn touch(&self) {
        let (mut pool, mut rank) = (self.pool.lock(), self.rank.lock());
        if let Some(keep_open) = pool.open.remove(&rank) {
            rank.0 = Instant::now();
            pool.open.insert(*rank, keep_open);
        }
    }

    async fn idle_for(&self, timeout: Duration) {
        loop {
            if self.requests.load(Ordering::Relaxed) > 0 {
                self.touch();
            }
            let last_active = self.rank.lock().0;
            match last_active.checked_add(timeout) {
                Some(expiry) if expiry <= Instant::now() => return,
                Some(expiry) => sleep_until(expiry).await,
                None => std::future::pending().await,
            }
        }
    }
}

impl Drop for Activity {
    fn drop(&mut self) {
        self.pool.lock().open.remove(self.rank.get_mut());
    }
}
