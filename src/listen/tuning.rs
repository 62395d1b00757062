//! The options of UDP listening sockets that a reload may change.

use std::{os::fd::AsFd, sync::Arc};

use socket2::Socket;

use super::bind::Endpoint;
use crate::{
    config::ServerConfig,
    sys::{steering, udp},
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Tuning {
    receive_buffer: usize,
    steer_by_name: bool,
}

impl Tuning {
    pub fn of(server: &ServerConfig) -> Self {
        Self {
            receive_buffer: server
                .receive_buffer
                .as_u64()
                .try_into()
                .unwrap_or(usize::MAX),
            steer_by_name: server.steer_by_name,
        }
    }

    /// Tunes the sockets of one address, and returns what the operator should know.
    pub fn apply(self, endpoint: Endpoint, sockets: &[Arc<Socket>]) -> Vec<String> {
        let mut problems = Vec::new();
        let bytes = self.receive_buffer;
        let granted = sockets
            .iter()
            .map(|socket| size_receive_buffer(socket, bytes))
            .min();
        if let Some(granted) = granted
            && granted < bytes
        {
            problems.push(format!(
                "receive buffers are {granted} bytes instead of {bytes}, so a burst may be dropped; \
                 run `sysctl -w net.core.rmem_max={bytes}`"
            ));
        }
        if endpoint.address.is_ipv4() {
            for socket in sockets {
                // A failure only makes replies a little slower. A worker allows fragments for each large reply.
                let _ = udp::forbid_fragments(socket.as_fd(), true);
            }
        }
        // Steering picks a socket by its position, and could pick one of a removed listener that is still closing.
        let can_steer_by_name =
            self.steer_by_name && sockets.len() > 1 && sockets_bound_to(endpoint) <= sockets.len();
        if !can_steer_by_name {
            steering::steer_by_client(sockets[0].as_fd());
        } else if let Err(error) = steering::steer_by_name(sockets[0].as_fd(), sockets.len() as u32)
        {
            problems.push(format!(
                "cannot steer queries to workers by name, so each worker asks upstream for itself: {error}"
            ));
        }
        problems
    }
}

/// How many sockets, of any process, are bound to exactly this address.
fn sockets_bound_to(endpoint: Endpoint) -> usize {
    let rivals = endpoint.rivals();
    rivals
        .iter()
        .filter(|rival| rival.address == endpoint.address)
        .count()
}

/// Sets a UDP socket's receive buffer, and returns what the kernel granted.
fn size_receive_buffer(socket: &Socket, bytes: usize) -> usize {
    if udp::force_receive_buffer(socket.as_fd(), bytes).is_err() {
        let _ = socket.set_recv_buffer_size(bytes.min(i32::MAX as usize));
    }
    // The kernel reports twice what was set, the other half being for its own bookkeeping.
    socket.recv_buffer_size().unwrap_or(0) / 2
}
