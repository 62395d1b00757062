//! DNS over TLS and over HTTPS, feeding the workers.
//!
//! The TLS setup, the framing and the reading of HTTPS requests are hickory-server's. The accept loop is not, since
//! its `Server` can neither cap connections nor relay an answer's bytes.

mod credentials;
mod https;
mod tls;

use std::{net::SocketAddr, sync::Arc, thread, time::Duration};

use anyhow::Context;
use futures_util::future::join_all;
use rustls::ServerConfig;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    time::timeout,
};
use tokio_rustls::TlsAcceptor;
use tracing::debug;

pub use credentials::Credentials;

use crate::{
    acceptor::{Acceptor, Activity, Terms},
    config::Config,
    engine::Transport,
    policy::AccessList,
    worker,
};

/// Unanswered queries on one connection. Further ones wait their turn.
const QUERIES_PER_CONNECTION: usize = 32;

/// The running listeners. Dropping this stops them.
pub struct Listeners {
    settings: watch::Sender<Settings>,
}

/// What a new connection gets. Those already open keep theirs.
struct Settings {
    credentials: Credentials,
    /// Only to keep strangers from displacing clients. The engine is what refuses their queries.
    allow: AccessList,
    https_path: Arc<str>,
    max_connections: usize,
    idle_timeout: Duration,
    handshake_timeout: Duration,
}

impl Listeners {
    pub fn start(
        config: &Config,
        credentials: Credentials,
        tls: Vec<std::net::TcpListener>,
        https: Vec<std::net::TcpListener>,
        workers: worker::Handle,
    ) -> anyhow::Result<Self> {
        let (sender, settings) = watch::channel(Settings::new(config, credentials));
        let (started, start_result) = std::sync::mpsc::channel();
        let tls = tls.into_iter().map(|listener| (listener, Transport::Tls));
        let listeners = tls.chain(https.into_iter().map(|listener| (listener, Transport::Https)));
        // On the control thread, a burst of handshakes would delay the probes and make backends look slow.
        let run = move || match register(listeners) {
            Ok((runtime, listeners)) => {
                let _ = started.send(Ok(()));
                runtime.block_on(serve(listeners, settings, workers));
            }
            Err(error) => drop(started.send(Err(error))),
        };
        thread::Builder::new().name("encrypted".into()).spawn(run).context("cannot start the encrypted listeners")?;
        start_result.recv()?.context("cannot start the encrypted listeners")?;
        Ok(Self { settings: sender })
    }

    pub fn apply(&self, config: &Config, credentials: Credentials) {
        self.settings.send_replace(Settings::new(config, credentials));
    }
}

impl Settings {
    fn new(config: &Config, credentials: Credentials) -> Self {
        Self {
            credentials,
            allow: AccessList::new(&config.server.allow),
            https_path: config.encrypted.https_path.as_str().into(),
            max_connections: config.encrypted.max_connections,
            idle_timeout: config.limits.tcp_idle_timeout,
            handshake_timeout: config.limits.tcp_frame_timeout,
        }
    }
}

/// Makes a runtime and hands it the listeners.
fn register(
    listeners: impl Iterator<Item = (std::net::TcpListener, Transport)>,
) -> std::io::Result<(tokio::runtime::Runtime, Vec<(TcpListener, Transport)>)> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let _entered = runtime.enter();
    let mut registered = Vec::new();
    for (listener, transport) in listeners {
        listener.set_nonblocking(true)?;
        registered.push((TcpListener::from_std(listener)?, transport));
    }
    Ok((runtime, registered))
}

async fn serve(listeners: Vec<(TcpListener, Transport)>, settings: watch::Receiver<Settings>, workers: worker::Handle) {
    let acceptor = Acceptor::new("encrypted");
    let mut owner = settings.clone();
    let (settings, workers) = (&settings, &workers);
    let terms = |client| {
        let settings = settings.borrow();
        Terms {
            allowed: settings.allow.contains(client),
            max_connections: settings.max_connections,
            idle_timeout: settings.idle_timeout,
        }
    };
    let serving = listeners.into_iter().map(|(listener, transport)| {
        acceptor.serve(listener, terms, move |stream, address, activity| {
            let settings = settings.borrow();
            let client = Client { address, transport, activity, workers: workers.clone() };
            let tls = settings.credentials.server_config(transport);
            client.converse(stream, tls, settings.handshake_timeout, settings.https_path.clone())
        })
    });
    tokio::select! {
        _ = join_all(serving) => {}
        () = async { while owner.changed().await.is_ok() {} } => {}
    }
}

/// One connection's way to the workers.
struct Client {
    address: SocketAddr,
    transport: Transport,
    activity: Arc<Activity>,
    workers: worker::Handle,
}

impl Client {
    async fn converse(self, stream: TcpStream, tls: Arc<ServerConfig>, handshake_timeout: Duration, path: Arc<str>) {
        let conversation = async {
            let stream = timeout(handshake_timeout, TlsAcceptor::from(tls).accept(stream)).await??;
            match self.transport {
                Transport::Https => https::converse(stream, &self, path).await,
                _ => tls::converse(stream, &self).await,
            }
        };
        if let Err(error) = conversation.await {
            debug!("{} connection from {} ended: {error}", self.transport.as_str(), self.address);
        }
    }

    /// `None` if the message deserves no reply.
    async fn resolve(&self, query: Vec<u8>) -> Option<Vec<u8>> {
        self.activity.during(self.workers.resolve(query, self.address, self.transport)).await
    }
}
