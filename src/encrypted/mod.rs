//! DNS over TLS and over HTTPS. The handshakes and HTTPS run on a thread of their own. A TLS client then goes to a
//! worker, which serves it as it does a TCP client.
//!
//! The TLS setup and the reading of HTTPS requests are hickory-server's. The accept loop and the framing are not,
//! since its `Server` can neither cap connections and their memory nor relay an answer's bytes.

mod client;
mod credentials;
mod https;

use std::{io, net::SocketAddr, sync::Arc, thread, time::Duration};

use anyhow::Context;
use futures_util::future::join_all;
use tokio::{
    net::{TcpListener, TcpStream},
    runtime::Runtime,
    sync::watch,
    time::timeout,
};
use tokio_util::sync::CancellationToken;

use self::client::EncryptedClient;
pub use self::credentials::Credentials;
use crate::{
    config::Config,
    engine::Transport,
    listen::connections::{ClientSocket, Limiter, Permit, local_address},
    worker,
};

/// How long a closing connection waits for its client, which is a round trip across the world.
const CLOSING_GRACE: Duration = Duration::from_millis(300);

/// The running listeners. Dropping `Listeners` stops them.
pub struct Listeners {
    settings: watch::Sender<EncryptedSettings>,
    stopping: CancellationToken,
}

/// What a new connection gets. Open connections keep the settings that they began with.
struct EncryptedSettings {
    credentials: Credentials,
    https_path: Arc<str>,
    idle_timeout: Duration,
    handshake_timeout: Duration,
}

impl Listeners {
    pub fn start(
        config: &Config,
        credentials: Credentials,
        tls: Vec<std::net::TcpListener>,
        https: Vec<std::net::TcpListener>,
        limiter: Limiter,
        workers: worker::Handle,
    ) -> anyhow::Result<Self> {
        let (sender, settings) = watch::channel(EncryptedSettings::new(config, credentials));
        let this = Self {
            settings: sender,
            stopping: CancellationToken::new(),
        };
        let acceptor = Acceptor {
            settings,
            limiter,
            workers,
            stopping: this.stopping.clone(),
        };
        let tls = tls.into_iter().map(|listener| (listener, Transport::Tls));
        let https = https
            .into_iter()
            .map(|listener| (listener, Transport::Https));
        let (started, start_result) = std::sync::mpsc::channel();
        // On the control thread, a burst of handshakes would delay the probes and make backends look slow.
        let run = move || match register(tls.chain(https)) {
            Ok((runtime, listeners)) => {
                let _ = started.send(Ok(()));
                runtime.block_on(acceptor.serve(listeners));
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
        // The thread drops its end of `settings` when its last connection has ended.
        let _ = timeout(longest_deadline + 3 * CLOSING_GRACE, self.settings.closed()).await;
    }
}

impl EncryptedSettings {
    fn new(config: &Config, credentials: Credentials) -> Self {
        Self {
            credentials,
            https_path: config.encrypted.https_path.as_str().into(),
            idle_timeout: config.limits.tcp_idle_timeout,
            handshake_timeout: config.limits.tcp_frame_timeout,
        }
    }
}

/// Makes a runtime and hands it the listeners.
fn register(
    listeners: impl Iterator<Item = (std::net::TcpListener, Transport)>,
) -> io::Result<(Runtime, Vec<(TcpListener, Transport)>)> {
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

/// The state of the thread that accepts encrypted clients.
struct Acceptor {
    settings: watch::Receiver<EncryptedSettings>,
    limiter: Limiter,
    workers: worker::Handle,
    stopping: CancellationToken,
}

impl Acceptor {
    /// Returns when every connection has ended after a stop, or at once when [`Listeners`] is dropped.
    async fn serve(self, listeners: Vec<(TcpListener, Transport)>) {
        let this = &self;
        let serving = listeners.into_iter().map(|(listener, transport)| {
            let serve_client = move |stream, address, permit| {
                this.serve_client(stream, address, permit, transport)
            };
            self.limiter
                .serve(listener, self.stopping.cancelled(), serve_client)
        });
        let mut settings = self.settings.clone();
        let owner_dropped = async { while settings.changed().await.is_ok() {} };
        tokio::select! {
            _ = join_all(serving) => {}
            () = owner_dropped => {}
        }
    }

    fn serve_client(
        &self,
        stream: TcpStream,
        address: SocketAddr,
        permit: Permit,
        transport: Transport,
    ) -> impl Future<Output = ()> + use<> {
        let settings = self.settings.borrow();
        let client = EncryptedClient {
            address,
            local: local_address(&stream),
            transport,
            permit,
            workers: self.workers.clone(),
            https_path: settings.https_path.clone(),
            idle_timeout: settings.idle_timeout,
            handshake_timeout: settings.handshake_timeout,
        };
        let tls = settings.credentials.server_config(transport);
        client.serve(stream, tls, self.stopping.clone())
    }
}
