//! One encrypted connection, from its handshake to its close.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use rustls::ServerConfig;
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tracing::debug;

use super::{CLOSING_GRACE, https};
use crate::{
    engine::Transport,
    listen::{
        Accepted, ClientStream, TlsStream,
        connections::{ClientSocket, Permit, turn_for_large_write},
    },
    wire::padding,
    worker::{self, ConnectionEnds, Reply},
};

const TLS_RECORD_BYTES: usize = 16 << 10;

pub(super) struct EncryptedClient {
    pub address: SocketAddr,
    /// The address that the client has connected to.
    pub local: SocketAddr,
    pub transport: Transport,
    pub permit: Permit,
    pub workers: worker::Handle,
    pub https_path: Arc<str>,
    pub idle_timeout: Duration,
    pub handshake_timeout: Duration,
}

impl EncryptedClient {
    /// After the handshake, hands a TLS client to a worker, and serves an HTTPS client on this thread.
    pub async fn serve(
        self,
        stream: TcpStream,
        tls: Arc<ServerConfig>,
        stopping: CancellationToken,
    ) {
        let handshake = self.handshake(stream, tls);
        let Some(mut stream) = self.until_closed(handshake, &stopping).await else {
            return;
        };
        if self.transport == Transport::Tls {
            let accepted = Accepted::Tls(stream);
            self.workers
                .serve(accepted, self.address, self.permit)
                .await;
            return;
        }
        let conversation = https::serve_client(&mut stream, &self);
        self.until_closed(conversation, &stopping).await;
        let mut stream = ClientStream::Tls(stream);
        tokio::select! {
            biased;
            () = self.permit.aborted() => {}
            () = stream.close() => {}
        }
    }

    async fn handshake(
        &self,
        stream: TcpStream,
        tls: Arc<ServerConfig>,
    ) -> anyhow::Result<Box<TlsStream>> {
        let handshake = TlsAcceptor::from(tls).accept(ClientSocket::new(stream, &self.permit));
        let mut stream = timeout(self.handshake_timeout, handshake).await??;
        let (_, session) = stream.get_mut();
        session.set_buffer_limit(Some(2 * TLS_RECORD_BYTES));
        Ok(Box::new(stream))
    }

    /// `None` if `work` fails, or if the connection must close first.
    async fn until_closed<T>(
        &self,
        work: impl Future<Output = anyhow::Result<T>>,
        stopping: &CancellationToken,
    ) -> Option<T> {
        let result = tokio::select! {
            biased;
            result = work => result,
            () = self.close_when_due(stopping) => return None,
            () = self.permit.aborted() => return None,
        };
        if let Err(error) = &result {
            debug!(
                "{} connection from {} ended: {error}",
                self.transport.as_str(),
                self.address
            );
        }
        result.ok()
    }

    /// Waits for a reason to close, asks the conversation to end, and returns once its grace has run out.
    async fn close_when_due(&self, stopping: &CancellationToken) {
        tokio::select! {
            () = stopping.cancelled() => {}
            () = self.permit.closing() => {}
            () = self.permit.idle_for(self.idle_timeout) => {}
        }
        self.permit.begin_closing();
        self.permit.touch(Instant::now());
        self.permit.idle_for(CLOSING_GRACE).await;
    }

    /// `None` if the message deserves no reply.
    pub async fn resolve(&self, query: Vec<u8>) -> Option<Reply> {
        let wants_padding = padding::is_requested(&query);
        let mut charge = self.permit.charge();
        charge.set(query.len());
        let ends = ConnectionEnds {
            peer: self.address,
            local: self.local,
            transport: self.transport,
        };
        let reply = self.workers.resolve_charged(query, ends, Some(charge));
        let reply = self.permit.during(reply).await?;
        Some(
            self.permit
                .during(self.write_message(reply, wants_padding))
                .await,
        )
    }

    /// A large reply has no bytes until it has had its turn.
    async fn write_message(&self, mut reply: Reply, wants_padding: bool) -> Reply {
        if reply.is_large() {
            turn_for_large_write(self.address.ip()).await;
        }
        let message = reply.message();
        if wants_padding {
            padding::pad(message);
        }
        reply
    }
}
