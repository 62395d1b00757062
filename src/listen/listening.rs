//! The set of listening sockets: inherited from the last process, changed by a reload, and made to follow the
//! host's addresses where systemd-resolved rules out a wildcard.
//!
//! A change takes two steps, so that a failed reload leaves the listeners as they were. [`Listening::prepare`] binds
//! what is new, and may fail. [`Listening::commit`] serves the new sockets and closes those that are no longer wanted.
//!
//! Every socket is also put in systemd's store, which holds the port and its queue across a restart. The next process
//! inherits the sockets from there, and binds only those that it lacks.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::{SocketAddr, TcpListener},
    os::fd::AsFd,
    sync::Arc,
    time::Duration,
};

use socket2::Socket;
use tokio::task::JoinHandle;
use tracing::{info, warn};

use super::{
    Accepted,
    bind::{Endpoint, inode},
    tuning::Tuning,
};
use crate::{
    config::ServerConfig,
    host::{LocalAddresses, is_resolved_stub, shortage, sockets::Protocol},
    listen::connections::{ClientSocket, Limiter},
    sys::{steering, systemd},
    worker::Handle,
};

/// systemd closes its copy of a socket a moment after it is told to, and only then is the port free.
const RELEASE_WAIT: Duration = Duration::from_millis(20);
const RELEASE_TRIES: u32 = 100;

type ListeningSockets = Vec<Arc<Socket>>;

struct Serving {
    sockets: ListeningSockets,
    /// The task that accepts clients, for TCP.
    acceptor: Option<JoinHandle<()>>,
    /// The options last applied, for UDP.
    tuning: Option<Tuning>,
}

impl Serving {
    fn stop_accepting(&self) {
        if let Some(acceptor) = &self.acceptor {
            acceptor.abort();
        }
    }
}

/// Whether a failure to bind an endpoint is an error or only a warning.
enum Need {
    Required,
    Optional,
}

/// Sockets that are bound but not yet served. Dropping a `Change` leaves the listeners as they were.
pub struct Change {
    wanted: BTreeSet<Endpoint>,
    added: BTreeMap<Endpoint, ListeningSockets>,
    tuning: Tuning,
}

pub struct Listening {
    workers: Handle,
    limiter: Limiter,
    serving: BTreeMap<Endpoint, Serving>,
    inherited: BTreeMap<Endpoint, ListeningSockets>,
    /// Wildcards that are served address by address instead.
    split: BTreeSet<Endpoint>,
    /// The address that stands for each configured address with port 0.
    chosen_ports: BTreeMap<SocketAddr, SocketAddr>,
    /// The warnings that have been logged, and need not be again.
    reported: BTreeSet<String>,
    /// systemd has been told to close inherited sockets, and may still hold their ports.
    releasing: bool,
}

impl Listening {
    pub fn new(workers: Handle, limiter: Limiter) -> Self {
        let mut inherited = BTreeMap::<_, ListeningSockets>::new();
        for socket in systemd::inherited_sockets() {
            if let Some(endpoint) = Endpoint::of(&socket)
                && socket.set_nonblocking(true).is_ok()
            {
                inherited
                    .entry(endpoint)
                    .or_default()
                    .push(Arc::new(socket));
            }
        }
        Self {
            workers,
            limiter,
            serving: BTreeMap::new(),
            inherited,
            split: BTreeSet::new(),
            chosen_ports: BTreeMap::new(),
            reported: BTreeSet::new(),
            releasing: false,
        }
    }

    /// The addresses on which UDP is served.
    pub fn dns_addresses(&self) -> Vec<SocketAddr> {
        self.serving
            .keys()
            .filter(|endpoint| endpoint.protocol == Protocol::Udp)
            .map(|endpoint| endpoint.address)
            .collect()
    }

    /// Frees the inherited TCP ports that neither DNS nor `others` will use, since new listeners may overlap them.
    pub fn release_unwanted(
        &mut self,
        server: &ServerConfig,
        local: &LocalAddresses,
        others: &[SocketAddr],
    ) {
        let wanted = self.endpoints(server, local);
        let unwanted = self.inherited.extract_if(.., |endpoint, _| {
            endpoint.protocol == Protocol::Tcp
                && !wanted.contains_key(endpoint)
                && !others.contains(&endpoint.address)
        });
        for socket in unwanted.flat_map(|(_, sockets)| sockets) {
            systemd::unstore(&store_name(&socket));
            self.releasing = true;
        }
    }

    /// A TCP listener for something other than plain DNS. `key` is the setting that names it.
    pub async fn other_listener(
        &mut self,
        address: SocketAddr,
        key: &str,
    ) -> anyhow::Result<TcpListener> {
        let endpoint = Endpoint {
            protocol: Protocol::Tcp,
            address,
        };
        if let Some(mut inherited) = self.inherited.remove(&endpoint)
            && let Some(socket) = inherited.pop()
        {
            return Ok(socket.try_clone()?.into());
        }
        let socket = self
            .bind(endpoint)
            .await
            .map_err(|error| endpoint.explain(&error, key))?;
        systemd::store(&socket, &store_name(&socket));
        Ok(socket.into())
    }

    /// Binds what `server` needs and is not yet bound.
    pub async fn prepare(
        &mut self,
        server: &ServerConfig,
        local: &LocalAddresses,
    ) -> anyhow::Result<Change> {
        let mut change = Change {
            wanted: BTreeSet::new(),
            added: BTreeMap::new(),
            tuning: Tuning::of(server),
        };
        // TCP first: it has no SO_REUSEPORT, so a second gateway fails there before it can take any UDP query.
        for (endpoint, need) in self.endpoints(server, local).into_iter().rev() {
            if self.serving.contains_key(&endpoint) {
                change.wanted.insert(endpoint);
                continue;
            }
            match self.open(endpoint).await {
                Ok(sockets) => {
                    change.added.insert(endpoint, sockets);
                    change.wanted.insert(endpoint);
                }
                Err(error)
                    if error.raw_os_error() == Some(libc::EAFNOSUPPORT)
                        && endpoint.address.ip().is_unspecified() =>
                {
                    self.report(format!(
                        "not listening on {}: this host has no IPv6",
                        endpoint.address
                    ));
                }
                Err(error) => {
                    let error = endpoint.explain(&error, "server.listen");
                    match need {
                        Need::Required => return Err(error),
                        Need::Optional => self.report(error.to_string()),
                    }
                }
            }
        }
        anyhow::ensure!(
            !change.wanted.is_empty(),
            "no address in server.listen can be used on this host"
        );
        Ok(change)
    }

    pub async fn commit(&mut self, change: Change) {
        for (endpoint, sockets) in change.added {
            self.inherited.remove(&endpoint);
            self.serve(endpoint, sockets).await;
            if endpoint.protocol == Protocol::Udp {
                info!("listening on {}", endpoint.address);
            }
        }
        // Unwanted inherited sockets are served for a moment, so that what queued during the restart is answered.
        for (endpoint, sockets) in std::mem::take(&mut self.inherited) {
            self.serve(endpoint, sockets).await;
        }
        let removed: Vec<_> = self
            .serving
            .extract_if(.., |endpoint, _| !change.wanted.contains(endpoint))
            .collect();
        for (endpoint, serving) in removed {
            self.close(endpoint, serving).await;
        }
        self.tune(change.tuning);
        self.releasing = false;
    }

    /// New TCP clients stay in the backlog from now on, for the next process if there is one.
    pub fn stop_accepting(&self) {
        for serving in self.serving.values() {
            serving.stop_accepting();
        }
    }

    /// The endpoints that `server.listen` stands for on this host.
    fn endpoints(
        &mut self,
        server: &ServerConfig,
        local: &LocalAddresses,
    ) -> BTreeMap<Endpoint, Need> {
        let mut endpoints = BTreeMap::new();
        for &configured in &server.listen {
            let address = self.with_port(configured);
            if !address.ip().is_unspecified() && !local.contains(address.ip()) {
                self.report(format!(
                    "{} is not an address of this host yet; it will answer once it is",
                    address.ip()
                ));
            }
            for protocol in Protocol::ALL {
                let endpoint = Endpoint { protocol, address };
                if self.must_split(endpoint) {
                    endpoints.extend(split_wildcard(endpoint, local));
                } else {
                    endpoints.insert(endpoint, Need::Required);
                }
            }
        }
        endpoints
    }

    /// Replaces port 0 with a free port, the same for UDP and TCP and after each reload.
    fn with_port(&mut self, address: SocketAddr) -> SocketAddr {
        if address.port() != 0 {
            return address;
        }
        let free = || {
            TcpListener::bind(address)
                .and_then(|listener| listener.local_addr())
                .unwrap_or(address)
        };
        *self.chosen_ports.entry(address).or_insert_with(free)
    }

    /// Whether systemd-resolved keeps this wildcard from being bound. TCP cannot share a port with it; UDP usually can.
    fn must_split(&mut self, endpoint: Endpoint) -> bool {
        if self.split.contains(&endpoint) {
            return true;
        }
        let is_bound =
            self.serving.contains_key(&endpoint) || self.inherited.contains_key(&endpoint);
        if is_bound || !is_beside_resolved(endpoint) {
            return false;
        }
        if endpoint.protocol == Protocol::Udp && endpoint.bind(true).is_ok() {
            return false;
        }
        let (port, protocol) = (endpoint.address.port(), endpoint.protocol.name());
        info!(
            "systemd-resolved holds part of port {port}, so {protocol} is served on every other local address"
        );
        self.split.insert(endpoint);
        true
    }

    /// The inherited sockets of an endpoint, and as many new ones as give each worker a UDP socket.
    async fn open(&self, endpoint: Endpoint) -> io::Result<ListeningSockets> {
        let mut sockets = self.inherited.get(&endpoint).cloned().unwrap_or_default();
        let count = if endpoint.protocol == Protocol::Udp {
            self.workers.count()
        } else {
            1
        };
        while sockets.len() < count {
            sockets.push(Arc::new(self.bind(endpoint).await?));
        }
        Ok(sockets)
    }

    async fn bind(&self, endpoint: Endpoint) -> io::Result<Socket> {
        let mut tries = if self.releasing { RELEASE_TRIES } else { 0 };
        loop {
            let mut result = endpoint.bind(false);
            if result.is_err() && is_beside_resolved(endpoint) {
                result = endpoint.bind(true);
            }
            match result {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse && tries > 0 => tries -= 1,
                result => return result,
            }
            tokio::time::sleep(RELEASE_WAIT).await;
        }
    }

    async fn serve(&mut self, endpoint: Endpoint, sockets: ListeningSockets) {
        // systemd ignores a socket that it already has.
        for socket in &sockets {
            systemd::store(socket, &store_name(socket));
        }
        let acceptor = match endpoint.protocol {
            Protocol::Udp => {
                self.workers.listen(&sockets).await;
                None
            }
            Protocol::Tcp => match self.start_accepting(&sockets[0]) {
                Ok(acceptor) => Some(acceptor),
                Err(error) => {
                    warn!("cannot accept TCP clients on {}: {error}", endpoint.address);
                    None
                }
            },
        };
        self.serving.insert(
            endpoint,
            Serving {
                sockets,
                acceptor,
                tuning: None,
            },
        );
    }

    fn start_accepting(&self, socket: &Socket) -> io::Result<JoinHandle<()>> {
        let listener = tokio::net::TcpListener::from_std(socket.try_clone()?.into())?;
        let (limiter, workers) = (self.limiter.clone(), self.workers.clone());
        Ok(tokio::spawn(accept(listener, limiter, workers)))
    }

    async fn close(&self, endpoint: Endpoint, serving: Serving) {
        info!(
            "no longer listening on {} ({})",
            endpoint.address,
            endpoint.protocol.name()
        );
        serving.stop_accepting();
        for socket in &serving.sockets {
            systemd::unstore(&store_name(socket));
            steering::steer_by_client(socket.as_fd());
            self.workers.unlisten(socket).await;
        }
    }

    fn tune(&mut self, tuning: Tuning) {
        let udp = self
            .serving
            .iter_mut()
            .filter(|(endpoint, _)| endpoint.protocol == Protocol::Udp);
        let mut problems = Vec::new();
        for (endpoint, serving) in udp {
            if serving.tuning != Some(tuning) {
                serving.tuning = Some(tuning);
                problems.extend(tuning.apply(*endpoint, &serving.sockets));
            }
        }
        for problem in problems {
            self.report(problem);
        }
    }

    fn report(&mut self, message: String) {
        if !self.reported.contains(&message) {
            warn!("{message}");
            self.reported.insert(message);
        }
    }
}

async fn accept(listener: tokio::net::TcpListener, limiter: Limiter, workers: Handle) {
    ClientSocket::prepare(&listener);
    loop {
        let (stream, client, permit) = limiter.accept(&listener).await;
        match stream.into_std() {
            Ok(stream) => workers.serve(Accepted::Tcp(stream), client, permit).await,
            Err(error) => _ = shortage::report("serve a TCP client", &error),
        }
    }
}

fn store_name(socket: &Socket) -> String {
    format!("socket-{}", inode(socket))
}

/// The endpoints that stand in for a wildcard: each IPv4 address of the host but systemd-resolved's.
fn split_wildcard(wildcard: Endpoint, local: &LocalAddresses) -> BTreeMap<Endpoint, Need> {
    let mut endpoints = BTreeMap::new();
    for ip in local.hosts() {
        if ip.is_ipv6() || is_resolved_stub(ip) {
            continue;
        }
        let endpoint = Endpoint {
            protocol: wildcard.protocol,
            address: SocketAddr::new(ip, wildcard.address.port()),
        };
        let need = if ip.is_loopback() {
            Need::Required
        } else {
            Need::Optional
        };
        endpoints.insert(endpoint, need);
    }
    endpoints
}

fn is_beside_resolved(endpoint: Endpoint) -> bool {
    endpoint.address.ip().is_unspecified()
        && endpoint
            .rivals()
            .iter()
            .any(|rival| is_resolved_stub(rival.address.ip()))
}
