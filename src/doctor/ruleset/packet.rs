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
    pub fn opening(protocol: Protocol, source: SocketAddr, destination: SocketAddr, interface: Option<String>) -> Self {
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

    pub fn untracked(&self) -> Self {
        Self { state: "untracked", ..self.clone() }
    }

    /// This packet, the reply, and for TCP the client's next one.
    pub(super) fn exchange(&self) -> Vec<Self> {
        let state = if self.state == "new" { "established" } else { self.state };
        let next = Self { state, tcp_flags: &["ack"], ..self.clone() };
        let reply = Self { source: self.destination, destination: self.source, is_outbound: true, ..next.clone() };
        [self.clone(), reply].into_iter().chain((self.protocol == Protocol::Tcp).then_some(next)).collect()
    }

    pub(super) fn as_seen_at(&self, is_prerouting: bool, priority: i64) -> Self {
        let mut seen = self.clone();
        if let Some(port) = self.port_before_nat.filter(|_| is_prerouting && priority < NAT_PRIORITY.into()) {
            seen.destination.set_port(port);
        }
        seen
    }

    pub(super) fn network_header(&self) -> &'static str {
        if self.source.is_ipv4() { "ip" } else { "ip6" }
    }
}
