use std::net::SocketAddr;

use crate::{firewall::NAT_PRIORITY, host::sockets::Protocol};

/// What a rule can ask about a packet.
#[derive(Debug, Clone)]
pub struct Packet {
    pub protocol: Protocol,
    pub source: SocketAddr,
    pub destination: SocketAddr,
    /// The port that the client used, if our table redirects it.
    pub port_before_nat: Option<u16>,
    /// The one it arrives or leaves by, if that is known.
    pub(super) interface: Option<String>,
    pub(super) is_outbound: bool,
    /// As `ct state` names it.
    pub(super) state: &'static str,
    pub(super) tcp_flags: &'static [&'static str],
}

impl Packet {
    /// A client's first packet.
    pub fn opening(
        protocol: Protocol,
        source: SocketAddr,
        destination: SocketAddr,
        interface: Option<String>,
    ) -> Self {
        Self {
            protocol,
            source,
            destination,
            port_before_nat: None,
            interface,
            is_outbound: false,
            state: "new",
            tcp_flags: &["syn"],
        }
    }

    /// A query from this host to one of its own addresses, on its way out.
    pub fn local(protocol: Protocol, source_port: u16, destination: SocketAddr) -> Self {
        let source = SocketAddr::new(destination.ip(), source_port);
        Self {
            is_outbound: true,
            ..Self::opening(protocol, source, destination, Some("lo".into()))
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
        [self.clone(), reply]
            .into_iter()
            .chain((self.protocol == Protocol::Tcp).then_some(next))
            .collect()
    }

    pub(super) fn as_seen_at(&self, hook: &str, priority: i64) -> Self {
        /// Where the kernel gives a redirected reply its port back.
        const SOURCE_NAT_PRIORITY: i64 = 100;
        let mut seen = self.clone();
        match (self.port_before_nat, hook) {
            (Some(port), "prerouting") if priority < NAT_PRIORITY.into() => {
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
