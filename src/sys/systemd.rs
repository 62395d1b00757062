//! Notifications to systemd, and its descriptor store. Without systemd these do nothing.

use std::{
    env,
    os::fd::{AsFd, FromRawFd, OwnedFd},
    sync::atomic::{AtomicBool, Ordering},
};

use sd_notify::NotifyState;
use socket2::Socket;

/// Whether systemd runs this process as the service, of which a host has one.
pub fn is_service() -> bool {
    ["NOTIFY_SOCKET", "RUNTIME_DIRECTORY"]
        .iter()
        .all(|name| env::var_os(name).is_some())
}

pub fn notify(states: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::warn!("cannot notify systemd: {error}");
    }
}

/// The sockets that the previous process left in the store. Only the first call returns any.
pub fn inherited_sockets() -> Vec<Socket> {
    static TAKEN: AtomicBool = AtomicBool::new(false);
    if TAKEN.swap(true, Ordering::Relaxed) {
        return Vec::new();
    }
    let descriptors = sd_notify::listen_fds().into_iter().flatten();
    // SAFETY: systemd passed these descriptors to this very process (sd-notify checks the process id, and that each
    // is open), nothing else in the program knows their numbers, and `TAKEN` lets each be claimed only once.
    descriptors
        .map(|descriptor| unsafe { OwnedFd::from_raw_fd(descriptor) }.into())
        .collect()
}

/// Keeps a socket open, and its queue filling, while no process runs.
pub fn store(socket: &Socket, name: &str) {
    // Without FDPOLL=0, every datagram would also touch systemd's epoll set.
    let states = [
        NotifyState::FdStore,
        NotifyState::FdName(name),
        NotifyState::Custom("FDPOLL=0"),
    ];
    if let Err(error) = sd_notify::notify_with_fds(&states, &[socket.as_fd()]) {
        tracing::warn!(
            "cannot store a socket with systemd, so a restart will lose queries: {error}"
        );
    }
}

pub fn unstore(name: &str) {
    notify(&[NotifyState::FdStoreRemove, NotifyState::FdName(name)]);
}
