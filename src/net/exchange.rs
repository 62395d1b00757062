//! Asks one server one question, on a socket of its own. Probes and commands ask this way; forwarding does not.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use hickory_proto::{
    op::{Message, MessageType, Query, ResponseCode},
    rr::{Name, RecordType},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpStream, UdpSocket},
    time::{Instant, timeout_at},
};

use crate::{host::shortage, wire};

/// Consul may overshoot the size that a query offers.
const MAX_DATAGRAM: usize = u16::MAX as usize;

/// Why a question got no reply.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum NoReply {
    #[error("no reply in time")]
    Silence,
    #[error("the port is closed")]
    PortClosed,
    /// Any other error from the socket.
    #[error("{0}")]
    Unreachable(String),
    /// This host lacked what it takes to ask, which says nothing about the server.
    #[error("{0}")]
    NotSent(shortage::Resource),
    /// Something came, but it was no reply to the question.
    #[error("{0}")]
    Garbage(String),
}

impl From<io::Error> for NoReply {
    fn from(error: io::Error) -> Self {
        match shortage::report_opening("ask a backend", &error) {
            Some(resource) => Self::NotSent(resource),
            None if error.kind() == io::ErrorKind::ConnectionRefused => Self::PortClosed,
            None => Self::Unreachable(error.to_string()),
        }
    }
}

/// A query with no flags and no EDNS, for a name in wire form.
pub fn plain_query(name: &[u8], qtype: RecordType) -> Option<Message> {
    let name = Name::from_labels(wire::labels(name)).ok()?;
    let mut query = Message::query();
    query.add_query(Query::query(name, qtype));
    Some(query)
}

/// Returns the reply and its bytes. As on the forwarding path, a datagram that is no reply does not end the wait.
pub async fn over_udp(
    server: SocketAddr,
    query: &Message,
    deadline: Instant,
) -> Result<(Message, Vec<u8>), NoReply> {
    let any: IpAddr = if server.is_ipv4() {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(server).await?;
    socket.send(&encode(query)?).await?;
    let (mut buffer, mut failure) = (vec![0; MAX_DATAGRAM], NoReply::Silence);
    while let Ok(received) = timeout_at(deadline, socket.recv(&mut buffer)).await {
        let size = received?;
        match reply_to(query, &buffer[..size]) {
            Ok(reply) => return Ok((reply, buffer[..size].to_vec())),
            Err(garbage) => failure = garbage,
        }
    }
    Err(failure)
}

pub async fn over_tcp(
    server: SocketAddr,
    query: &Message,
    deadline: Instant,
) -> Result<Message, NoReply> {
    let exchange = async {
        let bytes = encode(query)?;
        let mut stream = TcpStream::connect(server).await?;
        let length = (bytes.len() as u16).to_be_bytes();
        stream.write_all(&[&length, &bytes[..]].concat()).await?;
        let mut reply = vec![0; stream.read_u16().await?.into()];
        stream.read_exact(&mut reply).await?;
        reply_to(query, &reply)
    };
    timeout_at(deadline, exchange)
        .await
        .unwrap_or(Err(NoReply::Silence))
}

pub fn rejects_the_form(reply: &Message) -> bool {
    wire::rcode::rejects_the_form(reply.metadata.response_code.into())
}

fn encode(query: &Message) -> io::Result<Vec<u8>> {
    query.to_vec().map_err(io::Error::other)
}

fn reply_to(query: &Message, bytes: &[u8]) -> Result<Message, NoReply> {
    let reply = Message::from_vec(bytes)
        .map_err(|error| NoReply::Garbage(format!("malformed reply: {error}")))?;
    // Some servers leave the question out of an error.
    let is_error = !matches!(
        reply.metadata.response_code,
        ResponseCode::NoError | ResponseCode::NXDomain
    );
    let same_question = reply.queries == query.queries || reply.queries.is_empty() && is_error;
    if reply.id != query.id || reply.message_type != MessageType::Response || !same_question {
        return Err(NoReply::Garbage("it replied to another question".into()));
    }
    Ok(reply)
}
