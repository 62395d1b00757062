use std::{
    collections::BTreeSet,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    time::Duration,
};

use ipnet::IpNet;
use netlink_packet_core::{Emitable, Parseable};
use netlink_packet_route::{
    AddressFamily,
    route::{RouteAddress, RouteAttribute, RouteHeader, RouteMessage, RouteType},
};
use netlink_sys::{Socket, protocols::NETLINK_ROUTE};
use tokio::sync::watch;

use super::{Doorbell, netlink};

/// Covers a change that the kernel did not announce.
const POLL: Duration = Duration::from_secs(5);

/// The destinations that the kernel delivers locally. A load balancer's address is among them, though on no interface.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct LocalAddresses(BTreeSet<IpNet>);

impl LocalAddresses {
    pub fn read() -> io::Result<Self> {
        let socket = Socket::new(NETLINK_ROUTE)?;
        // Lets the kernel filter by route type. An older one sends every route, which is only slower.
        let _ = socket.set_netlink_get_strict_chk(true);
        let mut filter = RouteMessage::default();
        filter.header.kind = RouteType::Local;
        let mut networks = BTreeSet::new();
        for family in [AddressFamily::Inet, AddressFamily::Inet6] {
            filter.header.address_family = family;
            let mut request = vec![0; filter.buffer_len()];
            filter.emit(&mut request);
            netlink::dump(&socket, libc::RTM_GETROUTE, &request, |route| networks.extend(local_network(route)))?;
        }
        Ok(Self(networks))
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        let address = address.to_canonical();
        self.0.iter().any(|network| network.contains(&address))
    }

    /// Each single address that a socket can bind without naming an interface.
    pub fn hosts(&self) -> impl Iterator<Item = IpAddr> {
        let singles = self.0.iter().filter(|network| network.prefix_len() == network.max_prefix_len());
        singles.map(IpNet::addr).filter(|address| match address {
            IpAddr::V4(address) => !address.is_link_local(),
            IpAddr::V6(address) => !address.is_unicast_link_local(),
        })
    }
}

impl FromIterator<IpNet> for LocalAddresses {
    fn from_iter<I: IntoIterator<Item = IpNet>>(networks: I) -> Self {
        Self(networks.into_iter().collect())
    }
}

/// Follows the local routes for as long as a receiver lives. It holds the present ones on return.
pub fn watch_addresses() -> watch::Receiver<LocalAddresses> {
    let doorbell = Doorbell::routes();
    let (sender, mut receiver) = watch::channel(LocalAddresses::default());
    let mut failing = refresh(&sender, false);
    receiver.mark_unchanged();
    tokio::spawn(async move {
        loop {
            tokio::select! {
                () = doorbell.wait(POLL) => failing = refresh(&sender, failing),
                () = sender.closed() => return,
            }
        }
    });
    receiver
}

/// Returns whether it failed, so that a lasting failure is logged once.
fn refresh(sender: &watch::Sender<LocalAddresses>, was_failing: bool) -> bool {
    match LocalAddresses::read() {
        Ok(now) => {
            sender.send_if_modified(|known| std::mem::replace(known, now) != *known);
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

fn local_network(payload: &[u8]) -> Option<IpNet> {
    // Other tables apply only to packets that a policy rule selects, as for a transparent proxy.
    let header = RouteHeader::parse(payload).ok().filter(|header| {
        header.kind == RouteType::Local && [libc::RT_TABLE_LOCAL, libc::RT_TABLE_MAIN].contains(&header.table)
    })?;
    let destination = RouteMessage::parse(payload).ok()?.attributes.into_iter().find_map(|attribute| match attribute {
        RouteAttribute::Destination(RouteAddress::Inet(address)) => Some(address.into()),
        RouteAttribute::Destination(RouteAddress::Inet6(address)) => Some(address.into()),
        _ => None,
    });
    let everything: IpAddr = match header.address_family {
        AddressFamily::Inet => Ipv4Addr::UNSPECIFIED.into(),
        AddressFamily::Inet6 => Ipv6Addr::UNSPECIFIED.into(),
        _ => return None,
    };
    IpNet::new(destination.unwrap_or(everything), header.destination_prefix_length).ok()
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
    fn hosts_are_single_and_not_link_local() {
        let networks = ["127.0.0.0/8", "10.0.0.100/32", "169.254.1.1/32", "fe80::1/128", "fd00::1/128"];
        let local: LocalAddresses = networks.iter().map(|text| text.parse().unwrap()).collect();
        assert_eq!(local.hosts().map(|address| address.to_string()).collect::<Vec<_>>(), ["10.0.0.100", "fd00::1"]);
    }
}
