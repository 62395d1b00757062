//! Deletes entries of the kernel's connection tracking, as `conntrack -D` does.
//!
//! An entry has two tuples of addresses and ports: the first packet's, and the one that replies have after NAT.

use std::{
    io,
    net::{IpAddr, SocketAddr},
};

use netlink_sys::{Socket, protocols::NETLINK_NETFILTER};

use super::netlink::{self, attribute};

// From linux/netfilter/nfnetlink_conntrack.h.
const GET: u16 = (libc::NFNL_SUBSYS_CTNETLINK as u16) << 8 | 1;
const DELETE: u16 = (libc::NFNL_SUBSYS_CTNETLINK as u16) << 8 | 2;
const TUPLE_ORIG: u16 = 1;
const TUPLE_REPLY: u16 = 2;
const STATUS: u16 = 3;
const TUPLE_IP: u16 = 1;
const TUPLE_PROTO: u16 = 2;
const PROTO_NUM: u16 = 1;
/// From linux/netfilter/nf_conntrack_common.h.
const SEEN_REPLY: u32 = 1 << 1;
/// The length of `struct nfgenmsg`. All zeros ask for every address family.
const HEADER_BYTES: usize = 4;

/// The attributes that hold one end of a tuple.
struct TupleEnd {
    ipv4: u16,
    ipv6: u16,
    port: u16,
}

const SOURCE: TupleEnd = TupleEnd {
    ipv4: 1,
    ipv6: 3,
    port: 2,
};
const DESTINATION: TupleEnd = TupleEnd {
    ipv4: 2,
    ipv6: 4,
    port: 3,
};

/// A flow, described by the first of its packets that the kernel saw.
pub struct UdpFlow {
    pub source: SocketAddr,
    pub destination: SocketAddr,
    /// The destination after NAT.
    pub delivered_to: SocketAddr,
    /// A packet has gone the other way.
    pub is_replied: bool,
}

/// Forgets the chosen flows, so that the rules of the moment decide on their next packets.
pub fn forget_udp_flows(mut is_chosen: impl FnMut(&UdpFlow) -> bool) -> io::Result<()> {
    let socket = Socket::new(NETLINK_NETFILTER)?;
    let mut chosen = Vec::new();
    netlink::dump(&socket, GET, &[0; HEADER_BYTES], |entry| {
        if parse(entry).is_some_and(|flow| is_chosen(&flow)) {
            chosen.push(entry.to_vec());
        }
    })?;
    for entry in &chosen {
        // The kernel takes its own description of an entry as the request to delete that entry.
        match netlink::request(&socket, DELETE, entry) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => {}
        }
    }
    Ok(())
}

fn parse(entry: &[u8]) -> Option<UdpFlow> {
    let attributes = entry.get(HEADER_BYTES..)?;
    let original = attribute(attributes, TUPLE_ORIG)?;
    if attribute(attribute(original, TUPLE_PROTO)?, PROTO_NUM)? != [libc::IPPROTO_UDP as u8] {
        return None;
    }
    let status = u32::from_be_bytes(*attribute(attributes, STATUS)?.first_chunk()?);
    Some(UdpFlow {
        source: SOURCE.of(original)?,
        destination: DESTINATION.of(original)?,
        delivered_to: SOURCE.of(attribute(attributes, TUPLE_REPLY)?)?,
        is_replied: status & SEEN_REPLY != 0,
    })
}

impl TupleEnd {
    fn of(&self, tuple: &[u8]) -> Option<SocketAddr> {
        let addresses = attribute(tuple, TUPLE_IP)?;
        let ip = match attribute(addresses, self.ipv4) {
            Some(octets) => IpAddr::from(*octets.first_chunk::<4>()?),
            None => IpAddr::from(*attribute(addresses, self.ipv6)?.first_chunk::<16>()?),
        };
        let port = attribute(attribute(tuple, TUPLE_PROTO)?, self.port)?;
        Some(SocketAddr::new(
            ip,
            u16::from_be_bytes(*port.first_chunk()?),
        ))
    }
}
