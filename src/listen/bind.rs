//! Binds one listening socket, and explains why that failed.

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
        sockets::{self, Listener, Owner, Protocol},
    },
    sys::udp,
};

const BACKLOG: i32 = 4096;
/// Replies wait here while the network device is busy.
const SEND_BUFFER: usize = 4 << 20;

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

    /// `share_port` lets a UDP wildcard stand beside systemd-resolved, whose own addresses still go to it.
    pub fn bind(self, share_port: bool) -> io::Result<Socket> {
        let udp = self.protocol == Protocol::Udp;
        let kind = if udp { Type::DGRAM } else { Type::STREAM };
        let socket = Socket::new(Domain::for_address(self.address), kind.nonblocking(), None)?;
        // A load balancer's address may get its route later. On IPv6, replying from it needs this too.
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
        let overlaps = |other: SocketAddr| {
            other.port() == self.address.port()
                && (other.ip() == self.address.ip()
                    || other.ip().is_unspecified() && (other.is_ipv6() || self.address.is_ipv4())
                    || self.address.ip().is_unspecified()
                        && other.is_ipv4() == self.address.is_ipv4())
        };
        let all = sockets::listeners().unwrap_or_default().into_iter();
        all.filter(|listener| listener.protocol == self.protocol && overlaps(listener.address))
            .collect()
    }

    /// `key` is the setting that names this address.
    pub fn explain(self, error: &io::Error, key: &str) -> anyhow::Error {
        let Self { protocol, address } = self;
        let port = address.port();
        let cause = match error.kind() {
            io::ErrorKind::AddrInUse => {
                let mut owners = sockets::owners();
                // Our own IPv6 sockets never take IPv4, though another program's may.
                let (visible, hidden): (Vec<_>, Vec<_>) = self
                    .rivals()
                    .into_iter()
                    .partition(|rival| owners.contains_key(&rival.inode));
                let mut rivals = visible
                    .iter()
                    .filter_map(|rival| Some((rival.address, owners.remove(&rival.inode)?)));
                let blocks = |(held, owner): &(SocketAddr, Owner)| {
                    owner.pid != std::process::id() || held.is_ipv4() == address.is_ipv4()
                };
                match rivals.find(blocks).map(|(_, owner)| owner) {
                    Some(owner) if owner.pid == std::process::id() => {
                        format!(
                            "the address is in use: it overlaps another of this gateway's. Change {key}, or restart if one replaces the other"
                        )
                    }
                    Some(owner) => format!(
                        "the address is in use by {:?} (pid {}). Stop it, or change {key}",
                        owner.name, owner.pid
                    ),
                    None => {
                        // systemd-resolved's stub is in the way only if nothing else is.
                        let rival = hidden.iter().min_by_key(|rival| rival.is_resolved_stub());
                        let by = rival
                            .and_then(holder::describe)
                            .map_or(String::new(), |name| format!(" by {name}"));
                        format!(
                            "the address is in use{by}. `sudo ss -lntup 'sport = :{port}'` shows the process; stop that, or change {key}"
                        )
                    }
                }
            }
            io::ErrorKind::PermissionDenied => format!(
                "permission denied, as port {port} is privileged. Run as root or with CAP_NET_BIND_SERVICE \
                 (the packaged service has it), or give {key} a port above 1023"
            ),
            _ => format!("{error}. Check {key}"),
        };
        anyhow!("cannot listen on {address} ({}): {cause}", protocol.name())
    }
}

/// The same in every process that holds the socket.
pub(super) fn inode(socket: &Socket) -> u64 {
    let metadata = socket
        .as_fd()
        .try_clone_to_owned()
        .and_then(|descriptor| File::from(descriptor).metadata());
    metadata.map_or(0, |metadata| metadata.ino())
}
