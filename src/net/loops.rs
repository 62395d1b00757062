//! Whether a query sent to an address would come back to this gateway.

use std::net::{IpAddr, SocketAddr};

use crate::host::{DNS_PORT, is_resolved_stub};

/// The listener that would receive what is sent to `target`. `is_local` says whether an address is this host's.
pub fn receiving_listener(
    target: SocketAddr,
    listeners: &[SocketAddr],
    is_local: impl Fn(IpAddr) -> bool,
) -> Option<SocketAddr> {
    let ip = target.ip().to_canonical();
    // A wildcard listener leaves the stub addresses to systemd-resolved.
    let is_stub = target.port() == DNS_PORT && is_resolved_stub(ip);
    let receives = |listener: &SocketAddr| {
        let is_wildcard = listener.ip().is_unspecified() && listener.is_ipv4() == ip.is_ipv4();
        listener.ip().to_canonical() == ip
            || is_wildcard && !is_stub && (ip.is_loopback() || is_local(ip))
    };
    listeners
        .iter()
        .copied()
        .filter(|listener| listener.port() == target.port())
        .find(receives)
}
