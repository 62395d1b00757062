//! A datagram socket that tokio watches for reading only. tokio's own `UdpSocket` would also wake after each send.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
    task::{Context, Poll},
};

use socket2::Socket;
use tokio::io::{Interest, unix::AsyncFd};

use super::udp::BATCH;

pub struct Readable(AsyncFd<Arc<Socket>>);

impl Readable {
    pub fn new(socket: Arc<Socket>) -> io::Result<Self> {
        // SAFETY: a `Socket` owns one descriptor until it is dropped, and the `Arc` held here keeps it from being
        // dropped or replaced.
        Ok(Self(unsafe {
            AsyncFd::register_with_interest(socket, Interest::READABLE)
        }?))
    }

    /// Calls `read`, which returns the number of datagrams taken, if the socket is readable. True if more may be
    /// waiting; otherwise the task is woken when there are.
    pub fn read_when_ready(&self, cx: &mut Context<'_>, read: impl FnOnce() -> usize) -> bool {
        let Poll::Ready(Ok(mut readiness)) = self.0.poll_read_ready(cx) else {
            return false;
        };
        if read() == BATCH {
            return true;
        }
        // A short batch emptied the socket, which saves the call that would say so.
        readiness.clear_ready();
        self.0.poll_read_ready(cx).is_ready()
    }
}

impl AsFd for Readable {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
