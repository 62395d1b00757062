//! Who listens on a port, and with what buffer.

use std::{
    collections::HashMap,
    fs, io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use netlink_packet_core::NlasIterator;
use netlink_sys::{Socket, protocols::NETLINK_SOCK_DIAG};

use super::{RESOLVED_STUBS, netlink};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Protocol {
    Udp,
    Tcp,
}

impl Protocol {
    pub const ALL: [Self; 2] = [Self::Udp, Self::Tcp];

    pub fn name(self) -> &'static str {
        match self {
            Self::Udp => "udp",
            Self::Tcp => "tcp",
        }
    }

    /// The kernel's state for a socket that takes anyone's packets.
    fn listening_state(self) -> &'static str {
        match self {
            Self::Udp => "07",
            Self::Tcp => "0A",
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Listener {
    pub protocol: Protocol,
    pub address: SocketAddr,
    pub inode: u64,
    /// Datagrams lost to a full receive buffer.
    pub drops: u64,
}

impl Listener {
    /// Whether it takes traffic that a listener at `address` wants. A wildcard leaves systemd-resolved's to it.
    pub fn overlaps(&self, address: SocketAddr) -> bool {
        let (own, other) = (self.address.ip(), address.ip().to_canonical());
        let is_shared = own.is_ipv4() == other.is_ipv4()
            && (own.is_unspecified() || other.is_unspecified() && !self.is_resolved_stub());
        self.address.port() == address.port() && (own == other || is_shared)
    }

    pub fn is_resolved_stub(&self) -> bool {
        self.address.port() == 53 && RESOLVED_STUBS.iter().any(|&stub| self.address.ip() == stub)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Owner {
    /// The kernel keeps 15 bytes of it.
    pub name: String,
    pub pid: u32,
}

/// Every listening socket in this network namespace.
pub fn listeners() -> io::Result<Vec<Listener>> {
    let mut all = Vec::new();
    for protocol in Protocol::ALL {
        for family in ["", "6"] {
            match fs::read_to_string(format!("/proc/self/net/{}{family}", protocol.name())) {
                Ok(table) => all.extend(table.lines().filter_map(|line| parse(protocol, line))),
                Err(error) if error.kind() == io::ErrorKind::NotFound && family == "6" => {}
                Err(error) => return Err(error),
            }
        }
    }
    Ok(all)
}

/// The process behind each socket inode. Without root, only the caller's own processes are seen.
pub fn owners() -> HashMap<u64, Owner> {
    let mut owners = HashMap::new();
    for process in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let Ok(pid) = process.file_name().to_string_lossy().parse() else {
            continue;
        };
        let Ok(name) = fs::read(process.path().join("comm")) else {
            continue;
        };
        let owner = Owner {
            name: String::from_utf8_lossy(&name).trim_end().to_owned(),
            pid,
        };
        for descriptor in fs::read_dir(process.path().join("fd"))
            .into_iter()
            .flatten()
            .flatten()
        {
            let target = fs::read_link(descriptor.path()).unwrap_or_default();
            let inode = target.to_str().and_then(|link| {
                link.strip_prefix("socket:[")?
                    .strip_suffix(']')?
                    .parse()
                    .ok()
            });
            // systemd keeps copies of a service's sockets; the service is the better answer.
            if let Some(inode) = inode.filter(|inode| pid != 1 || !owners.contains_key(inode)) {
                owners.insert(inode, owner.clone());
            }
        }
    }
    owners
}

// From linux/sock_diag.h and linux/inet_diag.h.
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const INET_DIAG_SKMEMINFO: u16 = 7;
const INET_DIAG_CGROUP_ID: u16 = 21;
const REQUEST_BYTES: usize = 56;
const UID_OFFSET: usize = 64;

/// What the kernel tells anyone about a socket.
struct Details<'a> {
    uid: u32,
    inode: u64,
    attributes: &'a [u8],
}

impl<'a> Details<'a> {
    fn parse(reply: &'a [u8]) -> Option<Self> {
        let (uid, rest) = reply.get(UID_OFFSET..)?.split_first_chunk()?;
        let (inode, attributes) = rest.split_first_chunk()?;
        Some(Self {
            uid: u32::from_ne_bytes(*uid),
            inode: u32::from_ne_bytes(*inode).into(),
            attributes,
        })
    }

    fn attribute<const N: usize>(&self, kind: u16, offset: usize) -> Option<[u8; N]> {
        let attribute = NlasIterator::new(self.attributes)
            .flatten()
            .find(|one| one.kind() == kind)?;
        attribute.value().get(offset..)?.first_chunk().copied()
    }
}

fn visit_details(protocol: Protocol, mut visit: impl FnMut(Details<'_>)) -> io::Result<()> {
    let socket = Socket::new(NETLINK_SOCK_DIAG)?;
    let protocol = if protocol == Protocol::Udp {
        libc::IPPROTO_UDP
    } else {
        libc::IPPROTO_TCP
    };
    for family in [libc::AF_INET, libc::AF_INET6] {
        let mut request = [0; REQUEST_BYTES];
        request[..3].copy_from_slice(&[
            family as u8,
            protocol as u8,
            1 << (INET_DIAG_SKMEMINFO - 1),
        ]);
        // Sockets in any state.
        request[4..8].fill(0xff);
        netlink::dump(&socket, SOCK_DIAG_BY_FAMILY, &request, |reply| {
            _ = Details::parse(reply).map(&mut visit)
        })?;
    }
    Ok(())
}

/// The receive buffer that each UDP socket was granted, by inode, in the terms of `SO_RCVBUF`.
pub fn receive_buffers() -> io::Result<HashMap<u64, u64>> {
    let mut buffers = HashMap::new();
    visit_details(Protocol::Udp, |details| {
        let buffer = details.attribute(INET_DIAG_SKMEMINFO, 4 * libc::SK_MEMINFO_RCVBUF as usize);
        // The kernel doubles what was asked, for its own bookkeeping.
        buffers.extend(
            buffer.map(|buffer| (details.inode, u64::from(u32::from_ne_bytes(buffer) / 2))),
        );
    })?;
    Ok(buffers)
}

/// The id of the socket's user and, since Linux 5.8, that of its control group.
pub(super) fn user_and_cgroup(listener: &Listener) -> Option<(u32, Option<u64>)> {
    let mut found = None;
    // A host without IPv6 fails only after its IPv4 sockets.
    let _ = visit_details(listener.protocol, |details| {
        if details.inode == listener.inode {
            found = Some((
                details.uid,
                details
                    .attribute(INET_DIAG_CGROUP_ID, 0)
                    .map(u64::from_ne_bytes),
            ));
        }
    });
    found
}

fn parse(protocol: Protocol, line: &str) -> Option<Listener> {
    let fields: Vec<_> = line.split_whitespace().collect();
    if *fields.get(3)? != protocol.listening_state() {
        return None;
    }
    let (ip, port) = fields[1].split_once(':')?;
    Some(Listener {
        protocol,
        address: SocketAddr::new(parse_ip(ip)?, u16::from_str_radix(port, 16).ok()?),
        inode: fields.get(9)?.parse().ok()?,
        drops: if protocol == Protocol::Udp {
            fields.last()?.parse().ok()?
        } else {
            0
        },
    })
}

/// The kernel prints each 32-bit word of an address as a number in host order.
fn parse_ip(hex: &str) -> Option<IpAddr> {
    let word = |at: usize| {
        u32::from_str_radix(hex.get(at * 8..at * 8 + 8)?, 16)
            .ok()
            .map(u32::to_ne_bytes)
    };
    if hex.len() == 8 {
        return Some(Ipv4Addr::from(word(0)?).into());
    }
    let octets: [u8; 16] = [word(0)?, word(1)?, word(2)?, word(3)?]
        .concat()
        .try_into()
        .ok()?;
    Some(Ipv6Addr::from(octets).to_canonical())
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, UdpSocket};

    use super::*;

    #[test]
    fn finds_listeners_and_their_process_but_not_clients() {
        let udp = UdpSocket::bind("127.3.2.1:0").unwrap();
        let tcp = TcpListener::bind("127.3.2.1:0").unwrap();
        let client = UdpSocket::bind("127.3.2.1:0").unwrap();
        client.connect(udp.local_addr().unwrap()).unwrap();
        let all = listeners().unwrap();
        let find = |protocol, address| {
            all.iter()
                .find(|one| (one.protocol, one.address) == (protocol, address))
        };
        let inode = find(Protocol::Udp, udp.local_addr().unwrap())
            .unwrap()
            .inode;
        assert!(owners().contains_key(&inode));
        socket2::SockRef::from(&udp)
            .set_recv_buffer_size(12_288)
            .unwrap();
        assert_eq!(receive_buffers().unwrap()[&inode], 12_288);
        assert!(find(Protocol::Tcp, tcp.local_addr().unwrap()).is_some());
        assert!(find(Protocol::Udp, client.local_addr().unwrap()).is_none());
    }
}
