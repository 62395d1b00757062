//! Who listens on a port, and with what buffer.

use std::{collections::HashMap, io, net::SocketAddr};

use netlink_sys::{Socket, protocols::NETLINK_SOCK_DIAG};
use procfs::{
    ProcError, ProcResult,
    net::{self, TcpState, UdpState},
    process::{self, FDTarget},
};

use super::{DNS_PORT, is_resolved_stub, netlink};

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

    /// The protocol's number in an IP header.
    pub fn number(self) -> i32 {
        match self {
            Self::Udp => libc::IPPROTO_UDP,
            Self::Tcp => libc::IPPROTO_TCP,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Listener {
    pub protocol: Protocol,
    pub address: SocketAddr,
    pub inode: u64,
}

impl Listener {
    /// Whether this socket takes traffic that a listener at `address` wants. No wildcard wants systemd-resolved's.
    pub fn overlaps(&self, address: SocketAddr) -> bool {
        let (own, other) = (self.address.ip(), address.ip().to_canonical());
        let is_shared = own.is_ipv4() == other.is_ipv4()
            && (own.is_unspecified() || other.is_unspecified() && !self.is_resolved_stub());
        self.address.port() == address.port() && (own == other || is_shared)
    }

    /// Whether the socket holds port 53, other than as systemd-resolved's stub.
    pub fn is_dns_server(&self) -> bool {
        self.address.port() == DNS_PORT && !self.is_resolved_stub()
    }

    pub fn is_resolved_stub(&self) -> bool {
        self.address.port() == DNS_PORT && is_resolved_stub(self.address.ip())
    }
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Owner {
    /// The first 15 bytes of the name, which are all that the kernel keeps.
    pub name: String,
    pub pid: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ReceiveBuffer {
    /// In the terms of `SO_RCVBUF`.
    pub bytes: u64,
    /// Datagrams lost while the buffer was full.
    pub drops: u64,
}

/// Every listening socket in this network namespace.
pub fn listeners() -> io::Result<Vec<Listener>> {
    let listener = |protocol, address: SocketAddr, inode| Listener {
        protocol,
        address: SocketAddr::new(address.ip().to_canonical(), address.port()),
        inode,
    };
    let mut all = Vec::new();
    for socket in both_families(net::udp(), net::udp6())? {
        // The kernel's word for a socket that is not connected.
        if socket.state == UdpState::Close {
            all.push(listener(Protocol::Udp, socket.local_address, socket.inode));
        }
    }
    for socket in both_families(net::tcp(), net::tcp6())? {
        if socket.state == TcpState::Listen {
            all.push(listener(Protocol::Tcp, socket.local_address, socket.inode));
        }
    }
    Ok(all)
}

fn both_families<T>(ipv4: ProcResult<Vec<T>>, ipv6: ProcResult<Vec<T>>) -> io::Result<Vec<T>> {
    let mut sockets = ipv4.map_err(io::Error::other)?;
    match ipv6 {
        Ok(more) => sockets.extend(more),
        // This kernel has no IPv6.
        Err(ProcError::NotFound(_)) => {}
        Err(error) => return Err(io::Error::other(error)),
    }
    Ok(sockets)
}

/// The process behind each socket inode. Without root, only the caller's own processes are seen.
pub fn owners() -> HashMap<u64, Owner> {
    let mut owners = HashMap::new();
    for process in process::all_processes().into_iter().flatten().flatten() {
        let (Ok(stat), Ok(descriptors)) = (process.stat(), process.fd()) else {
            continue;
        };
        let owner = Owner {
            name: stat.comm,
            pid: stat.pid.cast_unsigned(),
        };
        for descriptor in descriptors.flatten() {
            // systemd keeps copies of a service's sockets; the service is the better answer.
            if let FDTarget::Socket(inode) = descriptor.target
                && (owner.pid != 1 || !owners.contains_key(&inode))
            {
                owners.insert(inode, owner.clone());
            }
        }
    }
    owners
}

/// The receive buffer of each UDP socket, by inode.
pub fn receive_buffers() -> io::Result<HashMap<u64, ReceiveBuffer>> {
    let mut buffers = HashMap::new();
    visit_details(Protocol::Udp, |details| {
        if let Some(buffer) = details.receive_buffer() {
            buffers.insert(details.inode, buffer);
        }
    })?;
    Ok(buffers)
}

/// What the kernel tells even a process without root about who holds a socket.
pub(super) struct HolderIds {
    pub uid: u32,
    /// Since Linux 5.8.
    pub cgroup_id: Option<u64>,
}

pub(super) fn holder_of(listener: &Listener) -> Option<HolderIds> {
    let mut found = None;
    // A host without IPv6 fails only after its IPv4 sockets.
    let _ = visit_details(listener.protocol, |details| {
        if details.inode == listener.inode {
            found = Some(HolderIds {
                uid: details.uid,
                cgroup_id: details.cgroup_id(),
            });
        }
    });
    found
}

// From linux/sock_diag.h and linux/inet_diag.h.
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const INET_DIAG_SKMEMINFO: u16 = 7;
const INET_DIAG_CGROUP_ID: u16 = 21;
const REQUEST_BYTES: usize = 56;
const UID_OFFSET: usize = 64;

/// What the kernel tells anyone about a socket, and /proc does not.
struct SocketDetails<'a> {
    uid: u32,
    inode: u64,
    attributes: &'a [u8],
}

impl<'a> SocketDetails<'a> {
    fn parse(reply: &'a [u8]) -> Option<Self> {
        let (uid, rest) = reply.get(UID_OFFSET..)?.split_first_chunk()?;
        let (inode, attributes) = rest.split_first_chunk()?;
        Some(Self {
            uid: u32::from_ne_bytes(*uid),
            inode: u32::from_ne_bytes(*inode).into(),
            attributes,
        })
    }

    fn receive_buffer(&self) -> Option<ReceiveBuffer> {
        let (words, _) = netlink::attribute(self.attributes, INET_DIAG_SKMEMINFO)?.as_chunks();
        let size = u32::from_ne_bytes(*words.get(libc::SK_MEMINFO_RCVBUF as usize)?);
        let drops = u32::from_ne_bytes(*words.get(libc::SK_MEMINFO_DROPS as usize)?);
        Some(ReceiveBuffer {
            // The kernel doubles what was asked, for its own bookkeeping.
            bytes: u64::from(size / 2),
            drops: drops.into(),
        })
    }

    fn cgroup_id(&self) -> Option<u64> {
        let id = netlink::attribute(self.attributes, INET_DIAG_CGROUP_ID)?;
        Some(u64::from_ne_bytes(*id.first_chunk()?))
    }
}

fn visit_details(protocol: Protocol, mut visit: impl FnMut(SocketDetails<'_>)) -> io::Result<()> {
    let socket = Socket::new(NETLINK_SOCK_DIAG)?;
    for family in [libc::AF_INET, libc::AF_INET6] {
        // A `struct inet_diag_req_v2`: the family, the protocol, the attributes wanted, and a mask of states.
        let mut request = [0; REQUEST_BYTES];
        request[0] = family as u8;
        request[1] = protocol.number() as u8;
        request[2] = 1 << (INET_DIAG_SKMEMINFO - 1);
        // Sockets in any state.
        request[4..8].fill(0xff);
        netlink::dump(&socket, SOCK_DIAG_BY_FAMILY, &request, |reply| {
            if let Some(details) = SocketDetails::parse(reply) {
                visit(details);
            }
        })?;
    }
    Ok(())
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
        assert_eq!(receive_buffers().unwrap()[&inode].bytes, 12_288);
        assert!(find(Protocol::Tcp, tcp.local_addr().unwrap()).is_some());
        assert!(find(Protocol::Udp, client.local_addr().unwrap()).is_none());
    }
}
