//! A DNS client's byte stream, with or without TLS.

use std::{
    io,
    net::SocketAddr,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf},
    net::TcpStream,
    time::timeout,
};

use super::connections::{ClientSocket, Permit};
use crate::engine::Transport;

/// How long TLS's last alert may wait for room.
const CLOSE_NOTIFY_TIMEOUT: Duration = Duration::from_millis(300);

pub type TlsStream = tokio_rustls::server::TlsStream<ClientSocket>;

/// A connection on its way from the thread that accepted it to a worker.
pub enum Accepted {
    Tcp(std::net::TcpStream),
    /// The TLS handshake is done.
    Tls(Box<TlsStream>),
}

pub enum ClientStream {
    Tcp(ClientSocket),
    Tls(Box<TlsStream>),
}

impl ClientStream {
    /// Registers the connection with the calling thread, which must be the one that is to serve the client.
    pub fn adopt(accepted: Accepted, permit: &Permit) -> io::Result<Self> {
        match accepted {
            Accepted::Tcp(stream) => Ok(Self::Tcp(ClientSocket::new(
                TcpStream::from_std(stream)?,
                permit,
            ))),
            Accepted::Tls(mut stream) => {
                stream.get_mut().0.move_to_this_thread()?;
                Ok(Self::Tls(stream))
            }
        }
    }

    pub fn transport(&self) -> Transport {
        match self {
            Self::Tcp(_) => Transport::Tcp,
            Self::Tls(_) => Transport::Tls,
        }
    }

    pub fn local_address(&self) -> SocketAddr {
        match self {
            Self::Tcp(socket) => socket.local_address(),
            Self::Tls(stream) => stream.get_ref().0.local_address(),
        }
    }

    /// Reads into a buffer that the caller charges to the budget. Reading nothing means that the client has shut its side.
    pub fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        match self {
            Self::Tcp(socket) => Pin::new(socket.uncharged()).poll_read(cx, buffer),
            Self::Tls(stream) => {
                match ready!(Pin::new(stream).poll_read(cx, buffer)) {
                    // A client that shuts its side without close_notify still gets its answers.
                    Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                        Poll::Ready(Ok(()))
                    }
                    result => Poll::Ready(result),
                }
            }
        }
    }

    /// TLS buffers what is written, so the caller must flush.
    pub fn writer(&mut self) -> Pin<&mut (dyn AsyncWrite + Unpin)> {
        Pin::new(match self {
            Self::Tcp(socket) => socket,
            Self::Tls(stream) => stream,
        })
    }

    /// Ends the output in good order. Over TLS, close_notify tells the client that nothing was cut off.
    pub async fn close(&mut self) {
        match self {
            Self::Tcp(socket) => socket.close().await,
            Self::Tls(stream) => {
                let close_notify = timeout(CLOSE_NOTIFY_TIMEOUT, stream.shutdown()).await;
                if close_notify.is_ok() {
                    stream.get_mut().0.close().await;
                }
            }
        }
    }
}
