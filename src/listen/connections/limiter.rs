//! Accepts connections within a cap.

use std::{net::SocketAddr, pin::pin, sync::Arc, time::Duration};

use tokio::{
    net::{TcpListener, TcpStream},
    task::{JoinSet, yield_now},
    time::sleep,
};

use super::{
    Caps, Permit, StreamMemory,
    table::{self, SharedTable},
};
use crate::host::shortage;

/// Accepting fails at once for as long as descriptors are short.
const ERROR_PAUSE: Duration = Duration::from_millis(50);

/// One set of caps, over all the listeners that it serves.
#[derive(Clone)]
pub struct Limiter(Arc<SharedTable>);

impl Limiter {
    /// `name` is for the log.
    pub fn new(name: &'static str, memory: Arc<StreamMemory>) -> Self {
        Self(Arc::new(SharedTable::new(name, memory)))
    }

    /// The most descriptors that its connections hold under this cap.
    pub const fn descriptors_for(cap: usize) -> usize {
        cap + table::beyond_cap(cap)
    }

    pub fn set_caps(&self, caps: Caps) {
        self.0.set_caps(caps);
    }

    /// Loses no connection if it is dropped.
    pub async fn accept(&self, listener: &TcpListener) -> (TcpStream, SocketAddr, Permit) {
        loop {
            self.0.wait_for_room().await;
            match listener.accept().await {
                Ok((stream, client)) => {
                    // Without it the connection is only slower.
                    let _ = stream.set_nodelay(true);
                    let client = SocketAddr::new(client.ip().to_canonical(), client.port());
                    let connection = self.0.admit(client.ip());
                    return (
                        stream,
                        client,
                        Permit {
                            connection,
                            table: self.0.clone(),
                        },
                    );
                }
                Err(error) => {
                    if shortage::report_opening("accept a connection", &error).is_none() {
                        self.0
                            .warn(format_args!("cannot accept a connection: {error}"));
                    }
                    sleep(ERROR_PAUSE).await;
                }
            }
        }
    }

    /// Runs a task for each connection until `stop`, and then waits for those tasks. Dropping it ends them.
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
                    // Lets this one speak before a burst brings the next.
                    yield_now().await;
                }
                Some(_) = tasks.join_next() => {}
                () = &mut stop => break,
            }
        }
        while tasks.join_next().await.is_some() {}
    }
}
