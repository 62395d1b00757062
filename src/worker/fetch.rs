//! Queries to backends over pooled TCP, one at a time on a connection, because Consul answers them in order.

use std::{
    cell::RefCell,
    io,
    net::SocketAddr,
    rc::Rc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
    sync::Semaphore,
};

use super::{state::SharedState, upstream::culprit_of_opening};
use crate::{
    engine::{Culprit, Fetch},
    listen::framing,
};

/// For each backend and worker.
const MAX_CONNECTIONS: usize = 32;
/// Consul closes a connection after 128 queries, or 8 s without one.
const MAX_USES: u32 = 100;
const MAX_IDLE: Duration = Duration::from_secs(4);
/// A pooled connection that is silent for this long may have been dropped on the way, so a new one is tried. The
/// limit is far above the time of the largest answer, and leaves most of the default deadline.
const POOLED_TIMEOUT: Duration = Duration::from_millis(500);

struct PooledConnection {
    /// Buffered, so that a reply and its length take one read.
    stream: BufReader<TcpStream>,
    uses: u32,
    last_used: Instant,
}

/// The connections to one backend.
struct ConnectionPool {
    idle: RefCell<Vec<PooledConnection>>,
    permits: Semaphore,
}

#[derive(Default)]
pub(super) struct Pools(HashMap<SocketAddr, Rc<ConnectionPool>>);

impl Pools {
    pub fn start(&mut self, fetch: Fetch, state: SharedState) {
        let new = || {
            Rc::new(ConnectionPool {
                idle: RefCell::default(),
                permits: Semaphore::new(MAX_CONNECTIONS),
            })
        };
        let pool = self.0.entry(fetch.address).or_insert_with(new).clone();
        tokio::task::spawn_local(async move {
            let result =
                tokio::time::timeout_at(fetch.deadline.into(), pool.fetch(&fetch, &state)).await;
            // At the deadline the engine ends the attempt itself.
            if let Ok(reply) = result {
                let mut state = state.borrow_mut();
                state.engine.handle_fetched(
                    fetch.attempt,
                    reply.as_deref().map_err(|&culprit| culprit),
                    Instant::now(),
                );
                state.wake();
            }
        });
    }

    /// Closes idle connections, and says when to call again.
    pub fn close_idle(&mut self, now: Instant) -> Option<Instant> {
        self.0.retain(|_, pool| {
            let mut idle = pool.idle.borrow_mut();
            idle.retain(|connection| now < connection.last_used + MAX_IDLE);
            let is_fetching = Rc::strong_count(pool) > 1;
            is_fetching || !idle.is_empty()
        });
        if self.0.is_empty() {
            None
        } else {
            Some(now + MAX_IDLE)
        }
    }
}

impl ConnectionPool {
    async fn fetch(&self, fetch: &Fetch, state: &SharedState) -> Result<Vec<u8>, Culprit> {
        let _permit = self.permits.acquire().await.map_err(|_| Culprit::Host)?;
        if !state.borrow().engine.is_wanted(fetch.attempt) {
            return Err(Culprit::Host);
        }
        // The backend may have closed a pooled connection at any time, which is no fault of its own.
        let pooled = self.idle.borrow_mut().pop();
        if let Some(connection) = pooled
            && connection.last_used.elapsed() < MAX_IDLE
            && let Ok(Ok(reply)) =
                tokio::time::timeout(POOLED_TIMEOUT, self.exchange(connection, &fetch.query)).await
        {
            return Ok(reply);
        }
        let stream = TcpStream::connect(fetch.address)
            .await
            .map_err(|error| culprit_of_opening(&error))?;
        stream.set_nodelay(true).map_err(|_| Culprit::Host)?;
        let connection = PooledConnection {
            stream: BufReader::new(stream),
            uses: 0,
            last_used: Instant::now(),
        };
        self.exchange(connection, &fetch.query)
            .await
            .map_err(|_| Culprit::Backend)
    }

    async fn exchange(
        &self,
        mut connection: PooledConnection,
        query: &[u8],
    ) -> io::Result<Vec<u8>> {
        let stream = &mut connection.stream;
        let mut framed = Vec::with_capacity(2 + query.len());
        framing::append(&mut framed, |out| out.extend_from_slice(query));
        stream.write_all(&framed).await?;
        let mut reply = vec![0; stream.read_u16().await?.into()];
        stream.read_exact(&mut reply).await?;
        if reply.get(..2) != query.get(..2) {
            return Err(io::Error::other("the reply has another id"));
        }
        connection.uses += 1;
        connection.last_used = Instant::now();
        if connection.uses < MAX_USES {
            self.idle.borrow_mut().push(connection);
        }
        Ok(reply)
    }
}
