//! Accepts connections within a cap.

use std::{
    net::{IpAddr, SocketAddr},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::Notify,
    task::{JoinSet, yield_now},
    time::sleep,
};

use super::{
    Caps, Permit, StreamMemory,
    connection::Connection,
    table::{self, ConnectionStage, ConnectionTable},
};
use crate::host::shortage;

/// Accepting fails at once for as long as descriptors are short.
const ERROR_PAUSE: Duration = Duration::from_millis(50);

/// One set of caps, over all the listeners that it serves.
#[derive(Clone)]
pub struct Limiter(Arc<LimiterState>);

struct LimiterState {
    table: Mutex<ConnectionTable>,
    memory: Arc<StreamMemory>,
    aborted_connection_ended: Notify,
}

impl Limiter {
    /// `name` is for the log.
    pub(in crate::listen) fn new(name: &'static str, memory: Arc<StreamMemory>) -> Self {
        Self(Arc::new(LimiterState {
            table: Mutex::new(ConnectionTable::new(name)),
            memory,
            aborted_connection_ended: Notify::new(),
        }))
    }

    /// The most descriptors that a limiter's connections hold under this cap.
    pub(in crate::listen) const fn descriptors_for(cap: usize) -> usize {
        cap + table::beyond_cap(cap)
    }

    pub(in crate::listen) fn set_caps(&self, caps: Caps) {
        self.0.table.lock().caps = caps;
    }

    /// Cancelling this future loses no connection.
    pub async fn accept(&self, listener: &TcpListener) -> (TcpStream, SocketAddr, Permit) {
        loop {
            self.wait_for_room().await;
            match listener.accept().await {
                Ok((stream, client)) => {
                    // A failure only makes the connection slower.
                    let _ = stream.set_nodelay(true);
                    let client = SocketAddr::new(client.ip().to_canonical(), client.port());
                    return (stream, client, self.admit(client.ip()));
                }
                Err(error) => {
                    if shortage::report_opening("accept a connection", &error).is_none() {
                        let mut table = self.0.table.lock();
                        table.warn(format_args!("cannot accept a connection: {error}"));
                    }
                    sleep(ERROR_PAUSE).await;
                }
            }
        }
    }

    /// Runs a task for each connection until `stop`, and then waits for those tasks. Cancelling this future ends
    /// the tasks.
    pub async fn serve<F: Future<Output = ()> + Send + 'static>(
        &self,
        listener: TcpListener,
        stop: impl Future<Output = ()>,
        serve_client: impl Fn(TcpStream, SocketAddr, Permit) -> F,
    ) {
        let (mut tasks, mut stop) = (JoinSet::new(), pin!(stop));
        loop {
            tokio::select! {
                (stream, client, permit) = self.accept(&listener) => {
                    tasks.spawn(serve_client(stream, client, permit));
                    // Lets the new client speak before a burst of others can displace it.
                    yield_now().await;
                }
                Some(_) = tasks.join_next() => {}
                () = &mut stop => break,
            }
        }
        while tasks.join_next().await.is_some() {}
    }

    async fn wait_for_room(&self) {
        loop {
            let ended = self.0.aborted_connection_ended.notified();
            if self.0.table.lock().has_room() {
                return;
            }
            ended.await;
        }
    }

    fn admit(&self, address: IpAddr) -> Permit {
        let connection = self.0.table.lock().admit(address);
        self.0.memory.add(&connection);
        Permit {
            connection,
            limiter: self.clone(),
        }
    }

    pub(super) fn release(&self, connection: &Arc<Connection>) {
        self.0.memory.remove(connection);
        let mut table = self.0.table.lock();
        if table.remove(connection) == ConnectionStage::Aborted {
            self.0.aborted_connection_ended.notify_waiters();
        }
    }

    pub(super) fn memory(&self) -> &Arc<StreamMemory> {
        &self.0.memory
    }
}
