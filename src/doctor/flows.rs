//! The exchanges that must get through this host's rules.

use std::{
    cmp::Reverse,
    fmt, fs,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use ipnet::{IpNet, Ipv4Net};

use super::{Scene, ruleset::Packet};
use crate::{
    config::HEALTH_CHECK_RANGES,
    firewall::{DNS_PORT, is_redirected},
    host::sockets::Protocol,
    policy::AccessList,
};

const CLIENT_PORT: u16 = 40_000;
/// Stands for the address of a host whose network is not up yet. Nothing is sent to it.
const FUTURE_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 2);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Client {
    CloudForwarder,
    /// Another VM in this host's subnet.
    Neighbour,
    ThisHost,
    HealthCheck,
}

pub struct Flow {
    pub client: Client,
    /// The client's first packet, as the listener gets it.
    pub packet: Packet,
}

impl fmt::Display for Client {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::CloudForwarder => "DNS from a cloud forwarder",
            Self::Neighbour => "DNS from the VPC",
            Self::ThisHost => "DNS from this host",
            Self::HealthCheck => "the load balancer's health probes",
        })
    }
}

/// To the address at which each listener is most likely asked.
pub fn dns(scene: &Scene) -> Vec<Flow> {
    dns_to_first(scene, 1)
}

/// To every address, since a NAT rule may name any one.
pub fn all_dns(scene: &Scene) -> Vec<Flow> {
    /// Each costs a walk through every table, and a node of a large cluster may have thousands.
    const MOST_ADDRESSES: usize = 32;
    dns_to_first(scene, MOST_ADDRESSES)
}

/// This host's own queries, as they leave their program.
pub fn local_dns(scene: &Scene) -> Vec<Packet> {
    let loopback = |listener: SocketAddr| match listener {
        _ if !listener.ip().is_unspecified() => listener,
        SocketAddr::V4(_) => (Ipv4Addr::LOCALHOST, listener.port()).into(),
        SocketAddr::V6(_) => (Ipv6Addr::LOCALHOST, listener.port()).into(),
    };
    let targets = scene.config.server.listen.iter().copied().map(loopback);
    targets
        .flat_map(|target| {
            Protocol::ALL.map(|protocol| Packet::local(protocol, CLIENT_PORT, target))
        })
        .collect()
}

fn dns_to_first(scene: &Scene, addresses: usize) -> Vec<Flow> {
    let server = &scene.config.server;
    let allow = AccessList::new(&server.allow);
    let mut flows = Vec::new();
    for target in server
        .listen
        .iter()
        .flat_map(|&listener| targets(scene, listener).into_iter().take(addresses))
    {
        let mut sources = vec![(Client::ThisHost, target.ip())];
        if !target.ip().is_loopback() {
            sources = server
                .cloud_ranges
                .iter()
                .map(|range| (Client::CloudForwarder, member(range)))
                .collect();
            sources.push((Client::Neighbour, neighbour(target.ip())));
        }
        let is_translated = scene.config.nftables.enabled && is_redirected(&scene.config, target);
        for (client, source) in sources {
            if source.is_ipv4() == target.is_ipv4() && allow.contains(source) {
                flows.extend(Protocol::ALL.map(|protocol| {
                    let mut flow = flow(client, protocol, source, target);
                    flow.packet.port_before_nat = is_translated.then_some(DNS_PORT);
                    flow
                }));
            }
        }
    }
    flows
}

pub fn health_checks(scene: &Scene) -> Vec<Flow> {
    let Some(target) = targets(scene, scene.config.admin.listen)
        .first()
        .copied()
        .filter(|it| !it.ip().is_loopback())
    else {
        return Vec::new();
    };
    let sources = HEALTH_CHECK_RANGES
        .iter()
        .filter_map(|range| range.parse().ok())
        .map(|range| member(&range));
    // The load balancer's probes come from the first range of each family; the other is an older one.
    let sources = sources
        .filter(|source| source.is_ipv4() == target.is_ipv4())
        .take(1);
    sources
        .map(|source| flow(Client::HealthCheck, Protocol::Tcp, source, target))
        .collect()
}

fn flow(client: Client, protocol: Protocol, source: IpAddr, destination: SocketAddr) -> Flow {
    let interface = if client == Client::ThisHost {
        Some("lo".into())
    } else {
        interface_towards(source)
    };
    Flow {
        client,
        packet: Packet::opening(
            protocol,
            SocketAddr::new(source, CLIENT_PORT),
            destination,
            interface,
        ),
    }
}

/// The addresses that a listener is asked at, the likeliest first. Most firewalls on a host that serves both families
/// are written for IPv4 clients alone, so IPv6 counts there only with a VIP.
fn targets(scene: &Scene, listener: SocketAddr) -> Vec<SocketAddr> {
    if !listener.ip().is_unspecified() {
        return vec![listener];
    }
    let is_main_family =
        listener.is_ipv4() || scene.config.server.listen.iter().all(SocketAddr::is_ipv6);
    let own = scene
        .local
        .hosts()
        .filter(|ip| is_main_family && !ip.is_loopback());
    let own = own.filter(|ip| !matches!(ip, IpAddr::V4(v4) if v4.is_link_local()));
    let mut found: Vec<_> = scene
        .vips()
        .into_iter()
        .chain(own)
        .filter(|ip| ip.is_ipv4() == listener.is_ipv4())
        .collect();
    found.extend((found.is_empty() && listener.is_ipv4()).then_some(IpAddr::from(FUTURE_ADDRESS)));
    found
        .into_iter()
        .map(|ip| SocketAddr::new(ip, listener.port()))
        .collect()
}

pub fn member(range: &IpNet) -> IpAddr {
    Some(neighbour(range.network()))
        .filter(|ip| range.contains(ip))
        .unwrap_or(range.network())
}

fn neighbour(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V4(address) => IpAddr::V4((address.to_bits() ^ 1).into()),
        IpAddr::V6(address) => IpAddr::V6((address.to_bits() ^ 1).into()),
    }
}

/// By the main IPv4 table. IPv6 is taken to share the default route's interface.
pub fn interface_towards(address: IpAddr) -> Option<String> {
    let table = fs::read_to_string("/proc/self/net/route").ok()?;
    let word = |hex: &str| {
        u32::from_str_radix(hex, 16)
            .ok()
            .map(|word| Ipv4Addr::from(word.to_ne_bytes()))
    };
    let routes = table.lines().filter_map(|line| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let network =
            IpNet::from(Ipv4Net::with_netmask(word(fields.get(1)?)?, word(fields.get(7)?)?).ok()?);
        (network.prefix_len() == 0 || network.contains(&address))
            .then(|| (network.prefix_len(), fields[0]))
    });
    routes
        .min_by_key(|&(length, _)| Reverse(length))
        .map(|(_, interface)| interface.to_owned())
}
