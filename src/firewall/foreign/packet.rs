//! The packets that are followed through other tables. None is ever sent.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ipnet::IpNet;

use crate::host::sockets::Protocol;

const CLIENT_PORT: u16 = 40_000;
/// Where the kernel runs all NAT chains, whose own priorities only order them among themselves.
const DESTINATION_NAT_PRIORITY: i64 = -100;
const SOURCE_NAT_PRIORITY: i64 = 100;

/// An address that stands for the clients in a network.
pub fn address_in(network: &IpNet) -> IpAddr {
    let first = neighbour_of(network.network());
    if network.contains(&first) {
        first
    } else {
        network.network()
    }
}

/// Another address in the same subnet.
pub fn neighbour_of(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V4(address) => IpAddr::V4((address.to_bits() ^ 1).into()),
        IpAddr::V6(address) => IpAddr::V6((address.to_bits() ^ 1).into()),
    }
}

/// What a rule can ask about a packet.
#[derive(Debug, Clone)]
pub struct Packet {
    pub protocol: Protocol,
    /// An unspecified address stands for any client.
    pub source: SocketAddr,
    pub destination: SocketAddr,
    /// The port that the client used, if a table redirects it.
    pub port_before_nat: Option<u16>,
    /// The interface that the packet arrives or leaves by, if that is known.
    pub(super) interface: Option<String>,
    pub(super) is_outbound: bool,
    /// The connection's state, as `ct state` names it.
    pub(super) state: &'static str,
    pub(super) tcp_flags: &'static [&'static str],
}

impl Packet {
    /// A client's first packet.
    pub fn opening(
        protocol: Protocol,
        client: IpAddr,
        destination: SocketAddr,
        interface: Option<String>,
    ) -> Self {
        Self {
            protocol,
            source: SocketAddr::new(client, CLIENT_PORT),
            destination,
            port_before_nat: None,
            interface,
            is_outbound: false,
            state: "new",
            tcp_flags: &["syn"],
        }
    }

    /// The first packet of some remote client.
    pub fn from_anyone(protocol: Protocol, destination: SocketAddr) -> Self {
        let anyone = match destination {
            SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        Self::opening(protocol, anyone, destination, None)
    }

    /// A query from this host to one of its own addresses, on its way out.
    pub fn local(protocol: Protocol, destination: SocketAddr) -> Self {
        Self {
            is_outbound: true,
            ..Self::opening(protocol, destination.ip(), destination, Some("lo".into()))
        }
    }

    pub fn untracked(&self) -> Self {
        Self {
            state: "untracked",
            ..self.clone()
        }
    }

    /// This packet, the reply, and for TCP the client's next one.
    pub(super) fn exchange(&self) -> Vec<Self> {
        let state = if self.state == "new" {
            "established"
        } else {
            self.state
        };
        let next = Self {
            state,
            tcp_flags: &["ack"],
            ..self.clone()
        };
        let reply = Self {
            source: self.destination,
            destination: self.source,
            is_outbound: true,
            ..next.clone()
        };
        match self.protocol {
            Protocol::Udp => vec![self.clone(), reply],
            Protocol::Tcp => vec![self.clone(), reply, next],
        }
    }

    /// The packet as a chain sees it. Before a redirect, and after NAT has undone it, the port is as the client asked.
    pub(super) fn as_seen_at(&self, hook: &str, priority: i64) -> Self {
        let mut seen = self.clone();
        match (self.port_before_nat, hook) {
            (Some(port), "prerouting") if priority < DESTINATION_NAT_PRIORITY => {
                seen.destination.set_port(port)
            }
            (Some(port), "postrouting") if priority > SOURCE_NAT_PRIORITY => {
                seen.source.set_port(port)
            }
            _ => {}
        }
        seen
    }

    /// The server's port, in a query that comes in or a reply that goes out.
    pub(super) fn port(&self) -> u16 {
        if self.is_outbound {
            self.source.port()
        } else {
            self.destination.port()
        }
    }

    pub(super) fn network_header(&self) -> &'static str {
        if self.source.is_ipv4() { "ip" } else { "ip6" }
    }
}
