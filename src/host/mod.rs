//! What the kernel says about this host's addresses.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

/// Whether a load balancer's address has its local route.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct VipStatus {
    pub address: IpAddr,
    pub present: bool,
}
