//! The DNS question that decides whether a backend is right.

use std::{
    fmt, io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use futures_util::future::try_join_all;
use hickory_proto::{
    op::{Message, MessageType, Query, ResponseCode},
    rr::{Name, RecordType},
    serialize::binary::BinDecodable,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpStream, UdpSocket},
    time::{Instant, timeout},
};

use crate::{
    config::ZoneConfig,
    policy::{DomainName, ZoneKind},
};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Probe {
    /// The name must resolve to an address.
    Address(DomainName),
    /// The zone's SOA must get NOERROR or NXDOMAIN.
    Apex(DomainName),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Fault {
    Silence,
    PortClosed,
    /// Any other error from the socket.
    Unreachable(String),
    /// This host lacked the descriptors or memory to ask, which says nothing about the backend.
    NotSent(String),
    /// Replies came, but none was an answer to the question.
    Garbage,
    Rcode(ResponseCode),
    NoAddress,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Failure {
    pub name: DomainName,
    pub fault: Fault,
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        match error.raw_os_error() {
            Some(libc::ECONNREFUSED) => Self::PortClosed,
            Some(libc::EMFILE | libc::ENFILE | libc::ENOBUFS | libc::ENOMEM) => Self::NotSent(error.to_string()),
            _ => Self::Unreachable(error.to_string()),
        }
    }
}

impl Probe {
    /// The zone's configured probes, or its kind's default.
    pub fn for_zone(zone: &ZoneConfig) -> Vec<Self> {
        match zone.kind {
            _ if !zone.probe.is_empty() => zone.probe.iter().cloned().map(Self::Address).collect(),
            ZoneKind::Consul => vec![Self::Address(servers_name(&zone.name))],
            ZoneKind::Dns => vec![Self::Apex(zone.name.clone())],
        }
    }

    pub fn name(&self) -> &DomainName {
        let (Self::Address(name) | Self::Apex(name)) = self;
        name
    }

    async fn send(&self, backend: SocketAddr, limit: Duration) -> Result<(), Failure> {
        let mut unanswered = Fault::Silence;
        let verdict = timeout(limit, self.judge(backend, &mut unanswered)).await;
        verdict.unwrap_or(Err(unanswered)).map_err(|fault| Failure { name: self.name().clone(), fault })
    }

    async fn judge(&self, backend: SocketAddr, unanswered: &mut Fault) -> Result<(), Fault> {
        let types: &[RecordType] = match self {
            Self::Address(_) => &[RecordType::A, RecordType::AAAA],
            Self::Apex(_) => &[RecordType::SOA],
        };
        for &record_type in types {
            let query = question(self.name(), record_type)?;
            let mut reply = ask_over_udp(backend, &query, unanswered).await?;
            if reply.metadata.truncation && reply.answers.is_empty() {
                reply = ask_over_tcp(backend, &query).await?;
            }
            match (self, reply.metadata.response_code) {
                (Self::Apex(_), ResponseCode::NoError | ResponseCode::NXDomain) => return Ok(()),
                (_, ResponseCode::NoError) if has_address(&reply) => return Ok(()),
                (_, ResponseCode::NoError) => *unanswered = Fault::NoAddress,
                (_, rcode) => return Err(Fault::Rcode(rcode)),
            }
        }
        Err(Fault::NoAddress)
    }
}

impl fmt::Display for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(name) => name.fmt(f),
            Self::Apex(name) => write!(f, "the SOA of {name}"),
        }
    }
}

/// Sends the probes at once, and gives the time that the slowest took.
pub async fn run(probes: &[Probe], backend: SocketAddr, limit: Duration) -> Result<Duration, Failure> {
    let started = Instant::now();
    try_join_all(probes.iter().map(|probe| probe.send(backend, limit))).await?;
    Ok(started.elapsed())
}

/// The name of Consul's servers as seen from a zone. It exists in every working cluster.
fn servers_name(zone: &DomainName) -> DomainName {
    let domain = match zone.as_str().split_once('.') {
        Some(("service" | "node" | "query" | "addr", parent)) => parent,
        _ if zone.as_str() == "." || zone.as_str().rsplit('.').next() == Some("arpa") => "consul",
        _ => zone.as_str(),
    };
    // A zone too long to hold the name can hold no service either.
    format!("consul.service.{domain}").parse().unwrap_or_else(|_| zone.clone())
}

fn has_address(reply: &Message) -> bool {
    reply.answers.iter().filter_map(|record| record.data.ip_addr()).any(|ip| !ip.to_canonical().is_unspecified())
}

fn question(name: &DomainName, record_type: RecordType) -> io::Result<Message> {
    let mut query = Message::query();
    query.metadata.recursion_desired = true;
    query.add_query(Query::query(Name::from_bytes(name.wire()).map_err(io::Error::other)?, record_type));
    Ok(query)
}

fn reply_to(query: &Message, bytes: &[u8]) -> Option<Message> {
    let reply = Message::from_vec(bytes).ok()?;
    // Some servers leave the question out of a refusal.
    let bare_error = reply.queries.is_empty() && reply.metadata.response_code == ResponseCode::Refused;
    let matches = reply.metadata.message_type == MessageType::Response
        && reply.metadata.id == query.metadata.id
        && (reply.queries == query.queries || bare_error);
    matches.then_some(reply)
}

async fn ask_over_udp(backend: SocketAddr, query: &Message, unanswered: &mut Fault) -> io::Result<Message> {
    let any: IpAddr = if backend.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(backend).await?;
    socket.send(&query.to_vec().map_err(io::Error::other)?).await?;
    // Consul may overshoot the 512 bytes that a query without EDNS allows.
    let mut buffer = vec![0; 4096];
    loop {
        let length = socket.recv(&mut buffer).await?;
        match reply_to(query, &buffer[..length]) {
            Some(reply) => return Ok(reply),
            None => *unanswered = Fault::Garbage,
        }
    }
}

async fn ask_over_tcp(backend: SocketAddr, query: &Message) -> Result<Message, Fault> {
    let bytes = query.to_vec().map_err(io::Error::other)?;
    let mut stream = TcpStream::connect(backend).await?;
    stream.write_all(&[&(bytes.len() as u16).to_be_bytes(), &bytes[..]].concat()).await?;
    let mut reply = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut reply).await?;
    reply_to(query, &reply).ok_or(Fault::Garbage)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_probe_suits_the_zone() {
        for (zone, probe) in [
            ("consul", "consul.service.consul"),
            ("dc1.consul", "consul.service.dc1.consul"),
            ("service.dc1.consul", "consul.service.dc1.consul"),
            ("10.in-addr.arpa", "consul.service.consul"),
            (".", "consul.service.consul"),
        ] {
            assert_eq!(servers_name(&zone.parse().unwrap()).as_str(), probe);
        }
    }
}
