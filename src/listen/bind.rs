//! Binds one listening socket, and explains a failure to the operator.

use std::{
    fs::File,
    io,
    net::SocketAddr,
    os::{fd::AsFd, unix::fs::MetadataExt},
};

use anyhow::anyhow;
use socket2::{Domain, Socket, Type};

use crate::{
    host::{
        holder,
        sockets::{self, Listener, Protocol},
    },
    sys::udp,
};

const BACKLOG: i32 = 4096;
/// Replies wait here while the network device is busy.
const SEND_BUFFER: usize = 4 << 20;

/// Where one socket listens. UDP sorts before TCP.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Endpoint {
    pub protocol: Protocol,
    pub address: SocketAddr,
}

impl Endpoint {
    pub fn of(socket: &Socket) -> Option<Self> {
        let protocol = if socket.r#type().ok()? == Type::DGRAM {
            Protocol::Udp
        } else {
            Protocol::Tcp
        };
        Some(Self {
            protocol,
            address: socket.local_addr().ok()?.as_socket()?,
        })
    }

    /// `share_port` lets a UDP wildcard stand beside systemd-resolved, which keeps the queries to its own addresses.
    pub fn bind(self, share_port: bool) -> io::Result<Socket> {
        let udp = self.protocol == Protocol::Udp;
        let kind = if udp { Type::DGRAM } else { Type::STREAM };
        let socket = Socket::new(Domain::for_address(self.address), kind.nonblocking(), None)?;
        // A load balancer's address may get its route later. On IPv6, replying from that address needs freebind too.
        if self.address.is_ipv6() {
            socket.set_only_v6(true)?;
            socket.set_freebind_v6(true)?;
        } else {
            socket.set_freebind_v4(true)?;
        }
        socket.set_reuse_address(!udp || share_port)?;
        if udp {
            socket.set_reuse_port(true)?;
            socket.set_send_buffer_size(SEND_BUFFER)?;
            // A socket bound to one address replies from it anyway.
            if self.address.ip().is_unspecified() {
                udp::report_local_address(socket.as_fd(), self.address.is_ipv6())?;
            }
        }
        socket.bind(&self.address.into())?;
        if !udp {
            socket.listen(BACKLOG)?;
        }
        Ok(socket)
    }

    /// The sockets, of any process, that are bound to this port in a way that overlaps this address.
    pub fn rivals(self) -> Vec<Listener> {
        let mut listeners = sockets::listeners().unwrap_or_default();
        listeners.retain(|other| other.protocol == self.protocol && self.overlaps(other.address));
        listeners
    }

    fn overlaps(self, other: SocketAddr) -> bool {
        let own = self.address;
        // Another program's IPv6 wildcard may take IPv4 too. The gateway's never does.
        let other_covers_own = other.ip().is_unspecified() && (other.is_ipv6() || own.is_ipv4());
        let own_covers_other = own.ip().is_unspecified() && other.is_ipv4() == own.is_ipv4();
        other.port() == own.port()
            && (other.ip() == own.ip() || other_covers_own || own_covers_other)
    }

    /// `key` is the setting that names this address.
    pub fn explain(self, error: &io::Error, key: &str) -> anyhow::Error {
        let Self { protocol, address } = self;
        let port = address.port();
        let cause = match error.kind() {
            io::ErrorKind::AddrInUse => self.explain_in_use(key),
            io::ErrorKind::PermissionDenied => format!(
                "permission denied, as port {port} is privileged. Run as root or with CAP_NET_BIND_SERVICE \
                 (the packaged service has it), or give {key} a port above 1023"
            ),
            _ => format!("{error}. Check {key}"),
        };
        anyhow!("cannot listen on {address} ({}): {cause}", protocol.name())
    }

    /// Names the process that holds the address, as far as the gateway may see.
    fn explain_in_use(self, key: &str) -> String {
        let owners = sockets::owners();
        // The sockets whose process the gateway has no right to see.
        let mut hidden = Vec::new();
        for rival in self.rivals() {
            let Some(owner) = owners.get(&rival.inode) else {
                hidden.push(rival);
                continue;
            };
            if owner.pid != std::process::id() {
                return format!(
                    "the address is in use by {:?} (pid {}). Stop it, or change {key}",
                    owner.name, owner.pid
                );
            }
            // The gateway's own IPv6 sockets never take IPv4.
            if rival.address.is_ipv4() == self.address.is_ipv4() {
                return format!(
                    "the address is in use: it overlaps another of this gateway's. \
                     Change {key}, or restart if one replaces the other"
                );
            }
        }
        // systemd-resolved's stub is in the way only if nothing else is.
        let rival = hidden.iter().min_by_key(|rival| rival.is_resolved_stub());
        let by = match rival.and_then(holder::describe) {
            Some(name) => format!(" by {name}"),
            None => String::new(),
        };
        let port = self.address.port();
        format!(
            "the address is in use{by}. `sudo ss -lntup 'sport = :{port}'` shows the process; \
             stop that, or change {key}"
        )
    }
}

/// A socket's inode is the same in every process that holds the socket. 0 if the kernel cannot say.
pub(super) fn inode(socket: &Socket) -> u64 {
    let metadata = socket
        .as_fd()
        .try_clone_to_owned()
        .and_then(|descriptor| File::from(descriptor).metadata());
    metadata.map_or(0, |metadata| metadata.ino())
}
