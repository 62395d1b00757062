//! One encrypted connection, from its handshake to its close.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};

use rustls::ServerConfig;
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tracing::debug;

use super::{CLOSING_GRACE, TLS_RECORD_BYTES, https};
use crate::{
    engine::Transport,
    listen::{
        Accepted, ClientStream, TlsStream,
        connections::{ClientSocket, Permit, turn_for_large_write},
    },
    wire::padding,
    worker::{self, Endpoints, Reply},
};

pub(super) struct Client {
    pub address: SocketAddr,
    /// The address that the client has connected to.
    pub local: SocketAddr,
    pub transport: Transport,
    pub permit: Permit,
    pub workers: worker::Handle,
    pub https_path: Arc<str>,
    pub idle_timeout: Duration,
    /// For the handshake.
    pub frame_timeout: Duration,
}

pub(super) struct Answered {
    reply: Reply,
    client: IpAddr,
    wants_padding: bool,
}

impl Answered {
    pub async fn written(mut self) -> Reply {
        if self.reply.is_large() {
            turn_for_large_write(self.client).await;
        }
        let message = self.reply.message();
        if self.wants_padding {
            padding::pad(message);
        }
        self.reply
    }
}

impl Client {
    pub async fn serve(
        self,
        stream: TcpStream,
        tls: Arc<ServerConfig>,
        stopping: CancellationToken,
    ) {
        let Some(mut stream) = self
            .until_closed(self.handshake(stream, tls), &stopping)
            .await
        else {
            return;
        };
        if self.transport == Transport::Tls {
            return self
                .workers
                .serve(Accepted::Tls(stream), self.address, self.permit)
                .await;
        }
        self.until_closed(https::serve_client(&mut stream, &self), &stopping)
            .await;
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
        let mut stream = timeout(self.frame_timeout, handshake).await??;
        stream
            .get_mut()
            .1
            .set_buffer_limit(Some(2 * TLS_RECORD_BYTES));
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

    /// Asks the conversation to end, and returns when it has had the time to.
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
    pub async fn resolve(&self, query: Vec<u8>) -> Option<Answered> {
        let (wants_padding, mut charge) = (padding::is_requested(&query), self.permit.charge());
        charge.set(query.len());
        let ends = Endpoints {
            peer: self.address,
            local: self.local,
            transport: self.transport,
        };
        let reply = self.workers.resolve_charged(query, ends, Some(charge));
        Some(Answered {
            reply: self.permit.during(reply).await?,
            client: self.address.ip(),
            wants_padding,
        })
    }
}
