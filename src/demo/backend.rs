//! A built-in backend, which can be taken down or frozen without giving up its port.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use anyhow::Context;
use hickory_server::{Server, zone_handler::Catalog};
use tokio::net::{TcpListener, UdpSocket};

use super::catalog::catalog;

const TCP_IDLE_TIMEOUT: Duration = Duration::from_secs(8);
const TCP_QUEUED_REPLIES: usize = 32;
/// A port that is free for UDP may be taken for TCP.
const PORT_TRIES: usize = 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Condition {
    Up,
    /// The port is closed, as when an agent has crashed.
    Down,
    /// The port is open and nothing comes back, as when an agent hangs.
    Frozen,
}

impl Condition {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Up => "up",
            Self::Down => "down",
            Self::Frozen => "frozen",
        }
    }
}

struct BoundPort {
    udp: UdpSocket,
    tcp: TcpListener,
}

enum AgentPort {
    Up(Server<Catalog>),
    Down { _held: Option<UdpSocket> },
    Frozen { _held: BoundPort },
}

/// A stand-in for a Consul agent, on loopback.
pub struct DemoAgent {
    address: SocketAddr,
    state: AgentPort,
}

impl DemoAgent {
    /// Starts at `usual_port`, or at any free port if that one is busy.
    pub async fn start(usual_port: u16) -> anyhow::Result<Self> {
        let mut sockets = bind(usual_port).await;
        for _ in 0..PORT_TRIES {
            if sockets.is_ok() {
                break;
            }
            sockets = bind(0).await;
        }
        let sockets = sockets.context("cannot open a port on 127.0.0.1 for a built-in backend")?;
        Ok(Self {
            address: sockets.udp.local_addr()?,
            state: serve(sockets)?,
        })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn condition(&self) -> Condition {
        match self.state {
            AgentPort::Up(_) => Condition::Up,
            AgentPort::Down { .. } => Condition::Down,
            AgentPort::Frozen { .. } => Condition::Frozen,
        }
    }

    pub async fn set(&mut self, condition: Condition) -> anyhow::Result<()> {
        if condition == self.condition() {
            return Ok(());
        }
        self.close().await?;
        let reopen = async || {
            bind(self.address.port())
                .await
                .with_context(|| format!("cannot open {}", self.address))
        };
        self.state = match condition {
            Condition::Up => serve(reopen().await?)?,
            Condition::Down => refuse(reopen().await?).await?,
            Condition::Frozen => AgentPort::Frozen {
                _held: reopen().await?,
            },
        };
        Ok(())
    }

    /// Lets go of the port, so that it can be bound again.
    async fn close(&mut self) -> anyhow::Result<()> {
        let closed = AgentPort::Down { _held: None };
        if let AgentPort::Up(mut server) = std::mem::replace(&mut self.state, closed) {
            server.shutdown_gracefully().await?;
        }
        Ok(())
    }
}

/// Whether nothing holds this loopback port, for UDP or for TCP.
pub async fn is_free(port: u16) -> bool {
    bind(port).await.is_ok()
}

async fn bind(port: u16) -> io::Result<BoundPort> {
    let udp = UdpSocket::bind((Ipv4Addr::LOCALHOST, port)).await?;
    let tcp = TcpListener::bind(udp.local_addr()?).await?;
    Ok(BoundPort { udp, tcp })
}

fn serve(BoundPort { udp, tcp }: BoundPort) -> anyhow::Result<AgentPort> {
    let mut server = Server::new(catalog()?);
    server.register_socket(udp);
    server.register_listener(tcp, TCP_IDLE_TIMEOUT, TCP_QUEUED_REPLIES);
    Ok(AgentPort::Up(server))
}

/// Keeps the port from other programs. The UDP socket hears only itself, so to anyone else the port is closed.
async fn refuse(BoundPort { udp, .. }: BoundPort) -> io::Result<AgentPort> {
    udp.connect(udp.local_addr()?).await?;
    Ok(AgentPort::Down { _held: Some(udp) })
}
