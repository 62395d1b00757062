//! Samples of the exchanges that must get through this host's rules. They are walked through tables, and never sent.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, SocketAddr},
};

use super::Scene;
use crate::{
    config::HEALTH_CHECK_RANGES,
    firewall::{
        asked_addresses,
        foreign::{Packet, address_in, neighbour_of},
        is_redirected,
    },
    host::{DNS_PORT, interface_towards, reachable, sockets::Protocol},
    policy::AccessList,
};

/// Stands for the address of a host whose network is not up yet. Nothing is sent to it.
const FUTURE_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 2);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ClientKind {
    CloudForwarder,
    /// Another VM in this host's subnet.
    Neighbour,
    ThisHost,
    HealthCheck,
}

pub struct SampleExchange {
    pub origin: ClientKind,
    /// The client's first packet, as the listener gets it.
    pub packet: Packet,
}

impl fmt::Display for ClientKind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::CloudForwarder => "DNS from a cloud forwarder",
            Self::Neighbour => "DNS from the VPC",
            Self::ThisHost => "DNS from this host",
            Self::HealthCheck => "the load balancer's health probes",
        })
    }
}

/// Queries to the address at which each listener is most likely asked.
pub fn dns(scene: &Scene) -> Vec<SampleExchange> {
    let mut all = Vec::new();
    for &listener in &scene.config.server.listen {
        let Some(server) = likeliest_address(scene, listener) else {
            continue;
        };
        for mut exchange in queries_to(scene, server) {
            if scene.config.nftables.enabled && is_redirected(&scene.config, listener) {
                exchange.packet.port_before_nat = Some(DNS_PORT);
            }
            all.push(exchange);
        }
    }
    all
}

/// Other hosts' queries to port 53 and to the listeners' ports, at every address, since a NAT rule may name any one.
pub fn remote_dns(scene: &Scene) -> Vec<Packet> {
    let mut ports: Vec<_> = scene
        .config
        .server
        .listen
        .iter()
        .map(SocketAddr::port)
        .collect();
    ports.push(DNS_PORT);
    ports.sort_unstable();
    ports.dedup();
    let mut packets = Vec::new();
    for address in asked_addresses(&scene.config, &scene.local) {
        for &port in &ports {
            let exchanges = queries_to(scene, SocketAddr::new(address, port));
            packets.extend(exchanges.into_iter().map(|exchange| exchange.packet));
        }
    }
    packets
}

/// This host's own queries, as they leave their program.
pub fn local_dns(scene: &Scene) -> Vec<Packet> {
    let mut packets = Vec::new();
    for &listener in &scene.config.server.listen {
        let server = reachable(listener);
        packets.extend(Protocol::ALL.map(|protocol| Packet::local(protocol, server)));
    }
    packets
}

/// The probe of Google's load balancer. Other clouds' probes come from addresses that cannot be told from here.
pub fn health_check(scene: &Scene) -> Option<SampleExchange> {
    let server = likeliest_address(scene, scene.config.admin.listen)?;
    if server.ip().is_loopback() || !scene.is_behind_cloud_dns() {
        return None;
    }
    // The probes come from the first range of each family; the other is an older one.
    let ranges = HEALTH_CHECK_RANGES
        .iter()
        .filter_map(|range| range.parse().ok());
    let mut sources = ranges.map(|range| address_in(&range));
    let source = sources.find(|source| source.is_ipv4() == server.is_ipv4())?;
    Some(SampleExchange::new(
        ClientKind::HealthCheck,
        Protocol::Tcp,
        source,
        server,
    ))
}

/// One query over each protocol from each kind of client that may ask.
fn queries_to(scene: &Scene, server: SocketAddr) -> Vec<SampleExchange> {
    let mut clients = Vec::new();
    if server.ip().is_loopback() {
        clients.push((ClientKind::ThisHost, server.ip()));
    } else {
        for range in &scene.config.server.cloud_ranges {
            clients.push((ClientKind::CloudForwarder, address_in(range)));
        }
        clients.push((ClientKind::Neighbour, neighbour_of(server.ip())));
    }
    let allow = AccessList::new(&scene.config.server.allow);
    let mut exchanges = Vec::new();
    for (origin, source) in clients {
        if source.is_ipv4() == server.is_ipv4() && allow.contains(source) {
            exchanges.extend(
                Protocol::ALL.map(|protocol| SampleExchange::new(origin, protocol, source, server)),
            );
        }
    }
    exchanges
}

impl SampleExchange {
    fn new(origin: ClientKind, protocol: Protocol, source: IpAddr, server: SocketAddr) -> Self {
        let interface = match origin {
            ClientKind::ThisHost => Some("lo".into()),
            _ => interface_towards(source),
        };
        Self {
            origin,
            packet: Packet::opening(protocol, source, server, interface),
        }
    }
}

/// Where clients most likely ask a listener. On a host that serves both families most firewalls are written for IPv4
/// clients alone, so an IPv6 wildcard counts there only with a VIP.
fn likeliest_address(scene: &Scene, listener: SocketAddr) -> Option<SocketAddr> {
    if !listener.ip().is_unspecified() {
        return Some(listener);
    }
    let mut candidates = scene.vips();
    if listener.is_ipv4() || scene.config.server.listen.iter().all(SocketAddr::is_ipv6) {
        let is_link_local = |ip: &IpAddr| matches!(ip, IpAddr::V4(v4) if v4.is_link_local());
        candidates.extend(
            scene
                .local
                .hosts()
                .filter(|ip| !ip.is_loopback() && !is_link_local(ip)),
        );
    }
    candidates.push(FUTURE_ADDRESS.into());
    let address = candidates
        .into_iter()
        .find(|ip| ip.is_ipv4() == listener.is_ipv4())?;
    Some(SocketAddr::new(address, listener.port()))
}
