//! A DNS client's socket, which charges the budget for what the kernel and TLS hold on its behalf.

use std::{
    io::{self, IoSlice},
    net::{Ipv4Addr, SocketAddr},
    os::fd::AsFd,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use socket2::SockRef;
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf},
    net::{TcpListener, TcpStream},
    time::timeout,
};

use super::{Charge, Permit};

/// Left to itself, the kernel takes megabytes for each client that does not read.
const UNSENT_LOW_WATER: u32 = 16 << 10;
/// The kernel looks at the low-water mark only between segments, which hold up to 64 KiB.
const KERNEL_UNSENT: usize = UNSENT_LOW_WATER as usize + (64 << 10);
/// How long to wait for a client to stop sending, because closing on unread input would reset the last replies away.
const LINGER: Duration = Duration::from_millis(50);

/// The address that a client has connected to. The port is 0 if the kernel cannot say.
pub fn local_address(stream: &TcpStream) -> SocketAddr {
    match stream.local_addr() {
        Ok(address) => SocketAddr::new(address.ip().to_canonical(), address.port()),
        Err(_) => (Ipv4Addr::UNSPECIFIED, 0).into(),
    }
}

pub struct ClientSocket {
    stream: TcpStream,
    /// What the kernel may hold, charged while the last write has not been taken whole.
    unsent: Charge,
    /// What was read through [`AsyncRead`] since the last whole request, and so may sit in a library's buffer.
    unparsed: Charge,
    /// The connection's `last_active` at the last read. A newer value means that a request has been parsed since.
    unparsed_since: u64,
}

impl ClientSocket {
    /// Sets what the connections of this listener inherit.
    pub fn prepare(listener: &TcpListener) {
        // After a failure, only the kernel's own limits bound the unsent bytes.
        let _ = SockRef::from(listener).set_tcp_notsent_lowat(UNSENT_LOW_WATER);
    }

    pub fn new(stream: TcpStream, permit: &Permit) -> Self {
        Self {
            stream,
            unsent: permit.charge(),
            unparsed: permit.charge(),
            unparsed_since: 0,
        }
    }

    pub(in crate::listen) fn local_address(&self) -> SocketAddr {
        local_address(&self.stream)
    }

    /// For reading into a buffer that the caller charges.
    pub(in crate::listen) fn uncharged(&mut self) -> &mut TcpStream {
        &mut self.stream
    }

    /// Has this thread's runtime poll the socket, in place of the one that accepted it.
    pub(in crate::listen) fn move_to_this_thread(&mut self) -> io::Result<()> {
        // TLS lends the socket but never gives it up, so a second descriptor replaces the first.
        let copy = self.stream.as_fd().try_clone_to_owned()?;
        self.stream = TcpStream::from_std(copy.into())?;
        Ok(())
    }

    /// Ends the output, and waits a moment for the client to end its own.
    pub(in crate::listen) async fn close(&mut self) {
        // This fails if TLS has already shut the socket down.
        let _ = self.stream.shutdown().await;
        let _ = timeout(
            LINGER,
            tokio::io::copy(&mut self.stream, &mut tokio::io::sink()),
        )
        .await;
    }
}

impl Drop for ClientSocket {
    fn drop(&mut self) {
        // A reset, since after a plain close the kernel would keep the unsent bytes for minutes.
        if self.unsent.bytes() > 0 {
            let _ = SockRef::from(&self.stream).set_linger(Some(Duration::ZERO));
        }
    }
}

impl AsyncRead for ClientSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let result = Pin::new(&mut self.stream).poll_read(cx, buffer);
        let last_active = self.unparsed.last_active();
        if self.unparsed_since != last_active {
            self.unparsed_since = last_active;
            self.unparsed.set(0);
        }
        self.unparsed.add(buffer.filled().len() - before);
        result
    }
}

impl AsyncWrite for ClientSocket {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let result = Pin::new(&mut self.stream).poll_write_vectored(cx, slices);
        let length: usize = slices.iter().map(|slice| slice.len()).sum();
        let is_whole = matches!(result, Poll::Ready(Ok(written)) if written == length);
        self.unsent.set(if is_whole { 0 } else { KERNEL_UNSENT });
        result
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
