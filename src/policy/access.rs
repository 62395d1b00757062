//! The clients that an allow list admits.

use std::net::IpAddr;

use ipnet::IpNet;

/// A set of networks, searched in logarithmic time.
#[derive(Debug, Clone, Default)]
pub struct AccessList {
    // Sorted, disjoint, inclusive ranges.
    v4: Vec<(u32, u32)>,
    v6: Vec<(u128, u128)>,
}

impl AccessList {
    pub fn new(networks: &[IpNet]) -> Self {
        let mut list = Self::default();
        for network in IpNet::aggregate(&networks.to_vec()) {
            match network {
                IpNet::V4(net) => list.v4.push((net.network().into(), net.broadcast().into())),
                IpNet::V6(net) => list.v6.push((net.network().into(), net.broadcast().into())),
            }
        }
        list.v4.sort_unstable();
        list.v6.sort_unstable();
        list
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        match address.to_canonical() {
            IpAddr::V4(address) => covers(&self.v4, address.into()),
            IpAddr::V6(address) => covers(&self.v6, address.into()),
        }
    }
}

fn covers<T: Ord + Copy>(ranges: &[(T, T)], value: T) -> bool {
    let candidate = ranges.partition_point(|&(_, last)| last < value);
    ranges
        .get(candidate)
        .is_some_and(|&(first, _)| first <= value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matches_edges_overlaps_and_mapped_addresses() {
        let networks = ["10.0.0.0/8", "10.1.0.0/16", "192.168.1.7/24", "fc00::/7"];
        let list = AccessList::new(&networks.map(|net| net.parse().unwrap()));
        for inside in [
            "10.0.0.0",
            "10.255.255.255",
            "192.168.1.0",
            "::ffff:10.2.3.4",
            "fdff::1",
        ] {
            assert!(list.contains(inside.parse().unwrap()), "{inside}");
        }
        for outside in ["9.255.255.255", "11.0.0.0", "192.168.2.0", "fe00::", "::1"] {
            assert!(!list.contains(outside.parse().unwrap()), "{outside}");
        }
    }
}
