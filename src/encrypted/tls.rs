//! DNS over TLS (RFC 7858).

use futures_util::{StreamExt, stream::FuturesUnordered};
use hickory_proto::op::SerialMessage;
use hickory_server::net::{DnsStreamHandle, runtime::iocompat::AsyncIoTokioAsStd, tls::tls_from_stream};
use tokio::net::TcpStream;
use tokio_rustls::server::TlsStream;

use super::{Client, QUERIES_PER_CONNECTION};

/// Answers each query as soon as it can, whatever came before it.
pub(super) async fn converse(stream: TlsStream<TcpStream>, client: &Client) -> anyhow::Result<()> {
    // Polling `queries` first writes what is in `replies`, so a client that reads nothing is not read from.
    let (mut queries, mut replies) = tls_from_stream(AsyncIoTokioAsStd(stream), client.address);
    let mut unanswered = FuturesUnordered::new();
    let mut send = |reply: Option<Vec<u8>>| match reply {
        Some(reply) => replies.send(SerialMessage::new(reply, client.address)),
        None => Ok(()),
    };
    loop {
        tokio::select! {
            query = queries.next(), if unanswered.len() < QUERIES_PER_CONNECTION => match query {
                Some(Ok(query)) => unanswered.push(client.resolve(query.into_parts().0)),
                // A client that has closed its own side still gets its answers.
                _ => match unanswered.next().await {
                    Some(reply) => send(reply)?,
                    None => return Ok(()),
                },
            },
            Some(reply) = unanswered.next() => send(reply)?,
        }
    }
}
