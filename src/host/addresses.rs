//! This host's addresses and routes.

use std::{
    cmp::Reverse,
    collections::BTreeSet,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    time::Duration,
};

use ipnet::IpNet;
use netlink_sys::{Socket, protocols::NETLINK_ROUTE};
use tokio::sync::watch;

use super::{KernelChanges, netlink};

/// Covers a change that the kernel did not announce.
const POLL: Duration = Duration::from_secs(5);

/// The length of `struct rtmsg` in linux/rtnetlink.h, and the offsets of its one-byte fields.
mod rtmsg {
    pub const BYTES: usize = 12;
    pub const FAMILY: usize = 0;
    pub const PREFIX_LENGTH: usize = 1;
    pub const TABLE: usize = 4;
    pub const TYPE: usize = 7;
}

/// The destinations that the kernel delivers locally. A load balancer's address is among them, though on no interface.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct LocalAddresses(BTreeSet<IpNet>);

impl LocalAddresses {
    pub fn read() -> io::Result<Self> {
        let socket = Socket::new(NETLINK_ROUTE)?;
        // Lets the kernel filter by route type. An older one sends every route, which is only slower.
        let _ = socket.set_netlink_get_strict_chk(true);
        let mut networks = BTreeSet::new();
        for family in [libc::AF_INET, libc::AF_INET6] {
            let mut request = [0; rtmsg::BYTES];
            request[rtmsg::FAMILY] = family as u8;
            request[rtmsg::TYPE] = libc::RTN_LOCAL;
            netlink::dump(&socket, libc::RTM_GETROUTE, &request, |route| {
                networks.extend(local_network(route))
            })?;
        }
        Ok(Self(networks))
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        let address = address.to_canonical();
        self.0.iter().any(|network| network.contains(&address))
    }

    /// Each single address that a socket can bind without naming an interface.
    pub fn hosts(&self) -> impl Iterator<Item = IpAddr> {
        let singles = self
            .0
            .iter()
            .filter(|network| network.prefix_len() == network.max_prefix_len());
        singles
            .map(IpNet::addr)
            .filter(|address| !matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local()))
    }
}

impl FromIterator<IpNet> for LocalAddresses {
    fn from_iter<I: IntoIterator<Item = IpNet>>(networks: I) -> Self {
        Self(networks.into_iter().collect())
    }
}

/// Follows the local routes for as long as a receiver lives, beginning with the present ones.
pub fn watch_addresses() -> watch::Receiver<LocalAddresses> {
    let kernel_changes = KernelChanges::routes();
    let (sender, mut receiver) = watch::channel(LocalAddresses::default());
    let mut failing = refresh(&sender, false);
    receiver.mark_unchanged();
    tokio::spawn(async move {
        loop {
            tokio::select! {
                () = kernel_changes.wait(POLL) => failing = refresh(&sender, failing),
                () = sender.closed() => return,
            }
        }
    });
    receiver
}

/// Returns whether the reading failed, so that a lasting failure is logged once.
fn refresh(sender: &watch::Sender<LocalAddresses>, was_failing: bool) -> bool {
    match LocalAddresses::read() {
        Ok(now) => {
            sender.send_if_modified(|known| {
                let has_changed = *known != now;
                *known = now;
                has_changed
            });
            false
        }
        Err(error) => {
            if !was_failing {
                tracing::warn!(%error, "cannot read the local routes; allow AF_NETLINK sockets in the service's sandbox");
            }
            true
        }
    }
}

/// The interface that leads to `address`, by the main IPv4 table. IPv6 is taken to follow the default route.
pub fn interface_towards(address: IpAddr) -> Option<String> {
    let mut routes = procfs::net::route().ok()?;
    routes.retain(|route| match address {
        IpAddr::V4(address) => address & route.mask == route.destination,
        IpAddr::V6(_) => route.mask.is_unspecified(),
    });
    // The longest prefix wins, and then the lowest metric.
    let best = routes
        .into_iter()
        .min_by_key(|route| (Reverse(route.mask), route.metrics))?;
    Some(best.iface)
}

fn local_network(route: &[u8]) -> Option<IpNet> {
    let (header, attributes) = route.split_first_chunk::<{ rtmsg::BYTES }>()?;
    // Other tables apply only to packets that a policy rule selects, as for a transparent proxy.
    let applies_to_all =
        [libc::RT_TABLE_LOCAL, libc::RT_TABLE_MAIN].contains(&header[rtmsg::TABLE]);
    if header[rtmsg::TYPE] != libc::RTN_LOCAL || !applies_to_all {
        return None;
    }
    // A default route has no destination.
    let destination = netlink::attribute(attributes, libc::RTA_DST);
    let address: IpAddr = match (i32::from(header[rtmsg::FAMILY]), destination) {
        (libc::AF_INET, Some(octets)) => (*octets.first_chunk::<4>()?).into(),
        (libc::AF_INET6, Some(octets)) => (*octets.first_chunk::<16>()?).into(),
        (libc::AF_INET, None) => Ipv4Addr::UNSPECIFIED.into(),
        (libc::AF_INET6, None) => Ipv6Addr::UNSPECIFIED.into(),
        _ => return None,
    };
    IpNet::new(address, header[rtmsg::PREFIX_LENGTH]).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernel_calls_all_of_loopback_local() {
        let local = LocalAddresses::read().unwrap();
        assert!(local.contains("127.9.9.9".parse().unwrap()));
        assert!(local.contains("::ffff:127.0.0.1".parse().unwrap()));
        assert!(!local.contains("192.0.2.77".parse().unwrap()));
        assert!(local.hosts().any(|address| address == Ipv4Addr::LOCALHOST));
    }

    #[test]
    fn only_local_routes_of_the_two_usual_tables_count() {
        let route = |table: u8, kind: u8, prefix_length: u8, attributes: &[u8]| {
            let header = [
                libc::AF_INET as u8,
                prefix_length,
                0,
                0,
                table,
                0,
                0,
                kind,
                0,
                0,
                0,
                0,
            ];
            local_network(&[&header, attributes].concat()).map(|network| network.to_string())
        };
        let destination = [
            &8u16.to_ne_bytes()[..],
            &libc::RTA_DST.to_ne_bytes(),
            &[10, 0, 0, 100],
        ]
        .concat();
        assert_eq!(
            route(libc::RT_TABLE_LOCAL, libc::RTN_LOCAL, 32, &destination).unwrap(),
            "10.0.0.100/32"
        );
        assert_eq!(
            route(libc::RT_TABLE_MAIN, libc::RTN_LOCAL, 0, &[]).unwrap(),
            "0.0.0.0/0"
        );
        assert_eq!(route(100, libc::RTN_LOCAL, 0, &[]), None);
        assert_eq!(
            route(libc::RT_TABLE_MAIN, libc::RTN_UNICAST, 32, &destination),
            None
        );
    }

    #[test]
    fn hosts_are_single_and_need_no_interface() {
        let networks = [
            "127.0.0.0/8",
            "10.0.0.100/32",
            "169.254.1.1/32",
            "fe80::1/128",
            "fd00::1/128",
        ];
        let local: LocalAddresses = networks.iter().map(|text| text.parse().unwrap()).collect();
        assert_eq!(
            local
                .hosts()
                .map(|address| address.to_string())
                .collect::<Vec<_>>(),
            ["10.0.0.100", "169.254.1.1", "fd00::1"]
        );
    }
}
