//! What the rest of the host does with port 53, as far as our table depends on it.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
};

use tokio::task::spawn_blocking;

use super::{
    Nft, NftError,
    foreign::{ForeignTable, NatTarget, Packet, address_in},
    is_redirected, legacy_tables, listener_for,
};
use crate::{
    config::Config,
    host::{
        DNS_PORT, LocalAddresses,
        sockets::{self, Listener, Protocol},
    },
};

/// Each address or client costs a walk through every table, and a node of a large cluster may have thousands.
const MOST_ADDRESSES: usize = 32;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Surroundings {
    /// Another table, of nftables or of iptables-legacy, may translate what this host's own programs send.
    pub has_local_nat: bool,
    /// Without our table, something other than the gateway may get the queries to port 53.
    pub has_other_server: bool,
    /// Where a redirect takes port 53 from a listener to another port of this host, and overriding it does no harm.
    pub redirected: BTreeSet<(Protocol, IpAddr)>,
}

impl Surroundings {
    pub async fn read(nft: &Nft, config: &Config) -> Result<Self, NftError> {
        let outlines = nft.other_tables().await?;
        // Only root can see a legacy NAT table. If in doubt, one is assumed with notrack, which alone could harm it.
        let has_legacy_nat = has_legacy_nat().unwrap_or(config.nftables.notrack);
        let mut found = Self {
            has_local_nat: has_legacy_nat || outlines.iter().any(|table| table.has_nat("output")),
            has_other_server: has_legacy_nat || is_port_held_beside_redirect(config),
            redirected: BTreeSet::new(),
        };

        let (translating, filtering): (Vec<_>, Vec<_>) = outlines
            .into_iter()
            .partition(|table| table.has_nat("prerouting"));
        if translating.is_empty() {
            return Ok(found);
        }
        let tables = nft.read_tables(translating).await?;
        let local = LocalAddresses::read().unwrap_or_default();
        let addresses = asked_addresses(config, &local);
        // Large tables take long to walk, and this thread also runs the health checks.
        let walk = move || (diversions(&tables, &addresses, &local), tables);
        let (mut redirects, mut tables) = spawn_blocking(walk).await?;
        found.has_other_server |= !redirects.is_empty();

        // A redirect is overridden only if it stays on this host, and the gateway listens on port 53 there.
        let mut listeners = config.server.listen.clone();
        listeners.retain(|listener| listener.port() == DNS_PORT);
        redirects.retain(|diverted| {
            !diverted.targets.contains(&NatTarget::Elsewhere)
                && listener_for(&listeners, diverted.address).is_some()
        });
        if redirects.is_empty() {
            return Ok(found);
        }
        // Nor is a redirect overridden if a firewall would then drop its queries.
        tables.extend(nft.read_tables(filtering).await?);
        let clients = sample_clients(config);
        let walk = move || {
            redirects.retain(|redirect| !redirect.is_needed_by_firewall(&tables, &clients));
            redirects
                .iter()
                .map(|at| (at.protocol, at.address))
                .collect()
        };
        found.redirected = spawn_blocking(walk).await?;
        Ok(found)
    }
}

/// The addresses at which other hosts may ask this one, the load balancer's first.
pub fn asked_addresses(config: &Config, local: &LocalAddresses) -> Vec<IpAddr> {
    let mut addresses = config.server.vips.clone();
    addresses.extend(config.nftables.rewrite_source);
    addresses.retain(|&vip| local.contains(vip));
    for address in local.hosts() {
        if addresses.len() < MOST_ADDRESSES
            && !address.is_loopback()
            && !addresses.contains(&address)
        {
            addresses.push(address);
        }
    }
    addresses
}

/// Whether iptables-legacy, whose rules nft does not show, has a NAT table. `None` if only root could tell.
fn has_legacy_nat() -> Option<bool> {
    let names = [legacy_tables("ip").ok()?, legacy_tables("ip6").ok()?].concat();
    Some(names.iter().any(|name| name == "nat"))
}

/// Whether `nftables.redirect` would take port 53 from a program such as dnsmasq.
fn is_port_held_beside_redirect(config: &Config) -> bool {
    let mut listeners = config.server.listen.iter().copied();
    if !listeners.all(|listener| is_redirected(config, listener)) {
        return false;
    }
    let sockets = sockets::listeners().unwrap_or_default();
    sockets.iter().any(Listener::is_dns_server)
}

/// One client from each network that may ask.
fn sample_clients(config: &Config) -> Vec<IpAddr> {
    let networks = config
        .server
        .cloud_ranges
        .iter()
        .chain(&config.server.allow);
    let remote = networks.map(address_in).filter(|ip| !ip.is_loopback());
    remote.take(MOST_ADDRESSES).collect()
}

/// Port 53 of an address, and every place that other tables may send its queries to.
struct DivertedPort {
    protocol: Protocol,
    address: IpAddr,
    targets: BTreeSet<NatTarget>,
}

fn diversions(
    tables: &[ForeignTable],
    addresses: &[IpAddr],
    local: &LocalAddresses,
) -> Vec<DivertedPort> {
    let mut diverted = Vec::new();
    for &address in addresses {
        for protocol in Protocol::ALL {
            let query = Packet::from_anyone(protocol, SocketAddr::new(address, DNS_PORT));
            let mut targets = BTreeSet::new();
            for table in tables {
                if !table.is_readable() {
                    targets.insert(NatTarget::Elsewhere);
                }
                targets.extend(
                    table
                        .diversions(&query, local)
                        .iter()
                        .map(|diversion| diversion.target),
                );
            }
            if !targets.is_empty() {
                diverted.push(DivertedPort {
                    protocol,
                    address,
                    targets,
                });
            }
        }
    }
    diverted
}

impl DivertedPort {
    /// Whether a firewall that admits the redirected queries would drop them at port 53.
    fn is_needed_by_firewall(&self, tables: &[ForeignTable], clients: &[IpAddr]) -> bool {
        let is_dropped = |client: IpAddr, port: u16| {
            let server = SocketAddr::new(self.address, port);
            let mut query = Packet::opening(self.protocol, client, server, None);
            if port != DNS_PORT {
                query.port_before_nat = Some(DNS_PORT);
            }
            tables.iter().any(|table| table.drops(&query))
        };
        let gets_through_redirect = |client: IpAddr| {
            self.targets.iter().any(|target| match *target {
                NatTarget::OwnPort(Some(port)) => !is_dropped(client, port),
                _ => false,
            })
        };
        let (dropped, admitted): (Vec<IpAddr>, Vec<IpAddr>) = clients
            .iter()
            .filter(|client| client.is_ipv4() == self.address.is_ipv4())
            .partition(|&&client| is_dropped(client, DNS_PORT));
        admitted.is_empty() || dropped.into_iter().any(gets_through_redirect)
    }
}
