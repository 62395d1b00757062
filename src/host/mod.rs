//! This host: its addresses and sockets, the state folder, standard error, and what it runs out of.

mod addresses;
pub mod conntrack;
mod file_id;
pub mod holder;
mod kernel_changes;
mod netlink;
pub mod shortage;
pub mod sockets;
mod state_file;
pub mod stderr;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

pub use addresses::{LocalAddresses, interface_towards, watch_addresses};
pub use file_id::FileId;
pub use kernel_changes::KernelChanges;
use serde::{Deserialize, Serialize};
pub use state_file::StateFile;

pub const DNS_PORT: u16 = 53;
/// Where systemd-resolved listens on port 53. Traffic to these addresses is not the gateway's.
pub const RESOLVED_STUBS: [Ipv4Addr; 2] =
    [Ipv4Addr::new(127, 0, 0, 53), Ipv4Addr::new(127, 0, 0, 54)];

pub fn is_resolved_stub(ip: IpAddr) -> bool {
    RESOLVED_STUBS.iter().any(|&stub| ip == stub)
}

/// Where a listener can be reached from this host.
pub fn reachable(listener: SocketAddr) -> SocketAddr {
    match listener.ip() {
        ip if !ip.is_unspecified() => listener,
        IpAddr::V4(_) => (Ipv4Addr::LOCALHOST, listener.port()).into(),
        IpAddr::V6(_) => (Ipv6Addr::LOCALHOST, listener.port()).into(),
    }
}

/// Whether a load balancer's address has its local route.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct VipStatus {
    pub address: IpAddr,
    pub present: bool,
}
