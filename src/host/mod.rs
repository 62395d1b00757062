//! This host: its addresses and sockets, the state folder, standard error, and what it runs out of.

mod addresses;
pub mod conntrack;
pub mod holder;
mod kernel_changes;
mod netlink;
pub mod shortage;
pub mod sockets;
mod state_file;
pub mod stderr;

use std::net::{IpAddr, Ipv4Addr};

pub use addresses::{LocalAddresses, interface_towards, watch_addresses};
pub use kernel_changes::KernelChanges;
use serde::{Deserialize, Serialize};
pub use state_file::StateFile;

/// Where systemd-resolved listens on port 53. Traffic to these addresses is not the gateway's.
pub const RESOLVED_STUBS: [Ipv4Addr; 2] =
    [Ipv4Addr::new(127, 0, 0, 53), Ipv4Addr::new(127, 0, 0, 54)];

/// Whether a load balancer's address has its local route.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct VipStatus {
    pub address: IpAddr,
    pub present: bool,
}
