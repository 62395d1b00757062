//! DNS over TLS and over HTTPS. The handshakes and HTTPS run on a thread of their own. A TLS client then goes to a
//! worker, which serves it as it does a TCP client.
//!
//! The TLS setup and the reading of HTTPS requests are hickory-server's. The accept loop and the framing are not,
//! since its `Server` can neither cap connections and their memory nor relay an answer's bytes.

mod client;
mod credentials;
mod https;

use std::{sync::Arc, thread, time::Duration};

use anyhow::Context;
use futures_util::future::join_all;
use tokio::{net::TcpListener, sync::watch, time::timeout};
use tokio_util::sync::CancellationToken;

use self::client::Client;
pub use self::credentials::Credentials;
use crate::{
    config::Config,
    engine::Transport,
    listen::connections::{ClientSocket, Limiter, local_address},
    worker,
};

/// Unanswered queries on one HTTPS connection. Further ones wait their turn.
const QUERIES_PER_CONNECTION: usize = 32;
/// How long a closing connection waits for its client, which is a round trip across the world.
const CLOSING_GRACE: Duration = Duration::from_millis(300);
const TLS_RECORD_BYTES: usize = 16 << 10;

/// The running listeners. Dropping this stops them.
pub struct Listeners {
    settings: watch::Sender<EncryptedSettings>,
    stopping: CancellationToken,
}

/// What a new connection gets. Those already open keep theirs.
struct EncryptedSettings {
    credentials: Credentials,
    https_path: Arc<str>,
    idle_timeout: Duration,
    frame_timeout: Duration,
}

impl Listeners {
    pub fn start(
        config: &Config,
        credentials: Credentials,
        (tls, https): (Vec<std::net::TcpListener>, Vec<std::net::TcpListener>),
        limiter: Limiter,
        workers: worker::Handle,
    ) -> anyhow::Result<Self> {
        let (sender, settings) = watch::channel(EncryptedSettings::new(config, credentials));
        let this = Self {
            settings: sender,
            stopping: CancellationToken::new(),
        };
        let server = Server {
            settings,
            limiter,
            workers,
            stopping: this.stopping.clone(),
        };
        let (started, start_result) = std::sync::mpsc::channel();
        let tls = tls.into_iter().map(|listener| (listener, Transport::Tls));
        let listeners = tls.chain(
            https
                .into_iter()
                .map(|listener| (listener, Transport::Https)),
        );
        // On the control thread, a burst of handshakes would delay the probes and make backends look slow.
        let run = move || match register(listeners) {
            Ok((runtime, listeners)) => {
                let _ = started.send(Ok(()));
                runtime.block_on(server.serve(listeners));
            }
            Err(error) => drop(started.send(Err(error))),
        };
        thread::Builder::new()
            .name("encrypted".into())
            .spawn(run)
            .context("cannot start the encrypted listeners")?;
        start_result
            .recv()?
            .context("cannot start the encrypted listeners")?;
        Ok(this)
    }

    pub fn apply(&self, config: &Config, credentials: Credentials) {
        self.settings
            .send_replace(EncryptedSettings::new(config, credentials));
    }

    /// Accepts no more, answers the queries that have been read, and closes each connection in good order. The
    /// workers must still be answering.
    pub async fn finish(self, longest_deadline: Duration) {
        self.stopping.cancel();
        let _ = timeout(longest_deadline + 3 * CLOSING_GRACE, self.settings.closed()).await;
    }
}

impl EncryptedSettings {
    fn new(config: &Config, credentials: Credentials) -> Self {
        Self {
            credentials,
            https_path: config.encrypted.https_path.as_str().into(),
            idle_timeout: config.limits.tcp_idle_timeout,
            frame_timeout: config.limits.tcp_frame_timeout,
        }
    }
}

/// Makes a runtime and hands it the listeners.
fn register(
    listeners: impl Iterator<Item = (std::net::TcpListener, Transport)>,
) -> std::io::Result<(tokio::runtime::Runtime, Vec<(TcpListener, Transport)>)> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let _entered = runtime.enter();
    let mut registered = Vec::new();
    for (listener, transport) in listeners {
        listener.set_nonblocking(true)?;
        let listener = TcpListener::from_std(listener)?;
        ClientSocket::prepare(&listener);
        registered.push((listener, transport));
    }
    Ok((runtime, registered))
}

struct Server {
    settings: watch::Receiver<EncryptedSettings>,
    limiter: Limiter,
    workers: worker::Handle,
    stopping: CancellationToken,
}

impl Server {
    async fn serve(self, listeners: Vec<(TcpListener, Transport)>) {
        let Self {
            settings,
            limiter,
            workers,
            stopping,
        } = &self;
        let serving = listeners.into_iter().map(|(listener, transport)| {
            limiter.serve(
                listener,
                stopping.cancelled(),
                move |stream, address, permit| {
                    let EncryptedSettings {
                        credentials,
                        https_path,
                        idle_timeout,
                        frame_timeout,
                    } = &*settings.borrow();
                    let client = Client {
                        address,
                        local: local_address(&stream),
                        transport,
                        permit,
                        workers: workers.clone(),
                        https_path: https_path.clone(),
                        idle_timeout: *idle_timeout,
                        frame_timeout: *frame_timeout,
                    };
                    client.serve(
                        stream,
                        credentials.server_config(transport),
                        stopping.clone(),
                    )
                },
            )
        });
        let mut owner = settings.clone();
        tokio::select! {
            _ = join_all(serving) => {}
            () = async { while owner.changed().await.is_ok() {} } => {}
        }
    }
}
