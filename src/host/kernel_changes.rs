//! The kernel's announcements that routes or nftables have changed.

use std::{future, io, os::fd::AsFd, time::Duration};

use netlink_sys::{Socket, protocols};
use tokio::net::UdpSocket;

/// Changes come in bursts; one look after the burst serves them all.
const SETTLE: Duration = Duration::from_millis(25);

/// Wakes when the kernel announces a change. The messages are not read: the caller looks at the state itself, and
/// also polls, so a failure to subscribe only delays the caller.
pub struct KernelChanges(Option<UdpSocket>);

impl KernelChanges {
    /// Links and addresses are included because IPv4 routes that go down with them are not announced.
    pub fn routes() -> Self {
        use libc::{
            RTNLGRP_IPV4_IFADDR, RTNLGRP_IPV4_ROUTE, RTNLGRP_IPV6_IFADDR, RTNLGRP_IPV6_ROUTE,
            RTNLGRP_LINK,
        };
        let groups = [
            RTNLGRP_LINK,
            RTNLGRP_IPV4_IFADDR,
            RTNLGRP_IPV4_ROUTE,
            RTNLGRP_IPV6_IFADDR,
            RTNLGRP_IPV6_ROUTE,
        ];
        Self::new(protocols::NETLINK_ROUTE, &groups)
    }

    pub fn nftables() -> Self {
        Self::new(
            protocols::NETLINK_NETFILTER,
            &[libc::NFNLGRP_NFTABLES as u32],
        )
    }

    fn new(protocol: isize, groups: &[u32]) -> Self {
        let subscribe = || {
            let mut socket = Socket::new(protocol)?;
            socket.bind_auto()?;
            socket.set_non_blocking(true)?;
            for &group in groups {
                socket.add_membership(group)?;
            }
            // Only `recv` is used, which is the same for any datagram socket.
            UdpSocket::from_std(socket.as_fd().try_clone_to_owned()?.into())
        };
        match subscribe() {
            Ok(socket) => Self(Some(socket)),
            Err(error) => {
                tracing::debug!(%error, protocol, "no netlink notifications");
                Self(None)
            }
        }
    }

    /// Waits for a change, or for `poll` at most.
    pub async fn wait(&self, poll: Duration) {
        let _ = tokio::time::timeout(poll, self.next_burst()).await;
    }

    async fn next_burst(&self) {
        let Some(socket) = &self.0 else {
            return future::pending().await;
        };
        // An error means that the queue overflowed, which is news of a change too.
        let _ = socket.recv(&mut [0]).await;
        tokio::time::sleep(SETTLE).await;
        // Bounded, so that a flood cannot hold the runtime; what is left wakes the next wait.
        for _ in 0..1024 {
            if socket
                .try_recv(&mut [0])
                .is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
            {
                return;
            }
        }
    }
}
