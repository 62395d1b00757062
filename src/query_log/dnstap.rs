//! Queries as dnstap messages, to a collector. Each query is one `CLIENT_RESPONSE`, whose reply holds the question too.

use std::{
    io::{self, ErrorKind},
    net::IpAddr,
    time::SystemTime,
};

use prost::Message as _;
use socket2::SockAddr;
use tokio_util::bytes::BytesMut;
use url::Url;

use super::{
    frame_stream::{FrameStream, encode_frame},
    writer::{LogDestination, Opened},
};
use crate::{
    config::Config,
    engine::{EventDetail, QueryEvent, Transport},
};

const CONTENT_TYPE: &str = "protobuf:dnstap.Dnstap";

// The numbers of these values and of the fields below are those of dnstap.proto.
const TYPE_MESSAGE: i32 = 1;
const CLIENT_RESPONSE: i32 = 6;
const FAMILY_INET: i32 = 1;
const FAMILY_INET6: i32 = 2;

fn socket_protocol(transport: Transport) -> i32 {
    match transport {
        Transport::Udp => 1,
        Transport::Tcp => 2,
        Transport::Tls => 3,
        Transport::Https => 4,
    }
}

/// The envelope of each message. An empty field is left out of the encoding.
#[derive(prost::Message)]
struct Dnstap {
    #[prost(string, tag = "1")]
    identity: String,
    #[prost(string, tag = "2")]
    version: String,
    /// Holds the outcome.
    #[prost(bytes, tag = "3")]
    extra: Vec<u8>,
    #[prost(message, required, tag = "14")]
    message: DnstapMessage,
    #[prost(int32, tag = "15")]
    kind: i32,
}

#[derive(prost::Message)]
struct DnstapMessage {
    #[prost(int32, tag = "1")]
    kind: i32,
    #[prost(int32, tag = "2")]
    socket_family: i32,
    #[prost(int32, tag = "3")]
    socket_protocol: i32,
    #[prost(bytes, tag = "4")]
    query_address: Vec<u8>,
    #[prost(bytes, tag = "5")]
    response_address: Vec<u8>,
    #[prost(uint32, tag = "6")]
    query_port: u32,
    #[prost(uint32, tag = "7")]
    response_port: u32,
    #[prost(uint64, tag = "8")]
    query_time_sec: u64,
    #[prost(fixed32, required, tag = "9")]
    query_time_nsec: u32,
    #[prost(uint64, tag = "12")]
    response_time_sec: u64,
    #[prost(fixed32, required, tag = "13")]
    response_time_nsec: u32,
    #[prost(bytes, tag = "14")]
    response_message: Vec<u8>,
}

pub struct Collector {
    url: Url,
    stream: Option<FrameStream>,
    // `entry`, `payload` and `frame` are reused, so that an entry allocates nothing.
    entry: Dnstap,
    payload: Vec<u8>,
    frame: BytesMut,
}

impl Collector {
    pub fn new(url: Url, config: &Config) -> Self {
        let entry = Dnstap {
            version: concat!("dnsgate ", env!("CARGO_PKG_VERSION")).into(),
            kind: TYPE_MESSAGE,
            message: DnstapMessage {
                kind: CLIENT_RESPONSE,
                ..DnstapMessage::default()
            },
            ..Dnstap::default()
        };
        let mut collector = Self {
            url,
            stream: None,
            entry,
            payload: Vec::new(),
            frame: BytesMut::new(),
        };
        collector.reload(config);
        collector
    }

    /// A host name is resolved at each attempt, since a collector that comes back may have moved.
    fn addresses(&self) -> io::Result<Vec<SockAddr>> {
        if self.url.scheme() == "unix" {
            let Ok(path) = self.url.to_file_path() else {
                return Err(ErrorKind::InvalidFilename.into());
            };
            return Ok(vec![SockAddr::unix(path)?]);
        }
        let resolved = self.url.socket_addrs(|| None)?;
        Ok(resolved.into_iter().map(SockAddr::from).collect())
    }

    fn connect(&self) -> io::Result<FrameStream> {
        let mut failure = io::Error::other("the host has no address");
        for address in self.addresses()? {
            match FrameStream::connect(&address, CONTENT_TYPE) {
                Ok(stream) => return Ok(stream),
                Err(error) => failure = error,
            }
        }
        let remedy = match failure.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => "start the collector",
            ErrorKind::PermissionDenied => "let the gateway's user write to the socket",
            _ => return Err(failure),
        };
        Err(io::Error::other(format!("{failure}; {remedy}")))
    }
}

fn set(field: &mut Vec<u8>, bytes: &[u8]) {
    field.clear();
    field.extend_from_slice(bytes);
}

fn set_address(field: &mut Vec<u8>, address: IpAddr) {
    match address {
        IpAddr::V4(address) => set(field, &address.octets()),
        IpAddr::V6(address) => set(field, &address.octets()),
    }
}

impl LogDestination for Collector {
    fn key(&self) -> &'static str {
        "dnstap"
    }

    fn target(&self) -> String {
        self.url.to_string()
    }

    fn detail(&self) -> EventDetail {
        EventDetail::WithReply
    }

    fn encode(
        &mut self,
        QueryEvent { query, reply, .. }: QueryEvent<'_>,
        time: SystemTime,
        out: &mut Vec<u8>,
    ) {
        let replied = time
            .duration_since(SystemTime::UNIX_EPOCH)
            .unwrap_or_default();
        let asked = replied.saturating_sub(query.latency);
        let message = &mut self.entry.message;
        message.socket_family = if query.client.is_ipv4() {
            FAMILY_INET
        } else {
            FAMILY_INET6
        };
        message.socket_protocol = socket_protocol(query.transport);
        set_address(&mut message.query_address, query.client.ip());
        message.query_port = query.client.port().into();
        message.response_port = query.local.port().into();
        if query.local.port() == 0 {
            message.response_address.clear();
        } else {
            set_address(&mut message.response_address, query.local.ip());
        }
        message.query_time_sec = asked.as_secs();
        message.query_time_nsec = asked.subsec_nanos();
        message.response_time_sec = replied.as_secs();
        message.response_time_nsec = replied.subsec_nanos();
        set(&mut message.response_message, reply);
        set(&mut self.entry.extra, query.outcome.as_str().as_bytes());

        self.payload.clear();
        self.frame.clear();
        // A `Vec` always has room.
        let _ = self.entry.encode(&mut self.payload);
        encode_frame(&self.payload, &mut self.frame);
        out.extend_from_slice(&self.frame);
    }

    fn prepare(&mut self) -> io::Result<Opened> {
        if self.stream.as_ref().is_some_and(FrameStream::is_open) {
            return Ok(Opened::Before);
        }
        // The dead connection is closed even if no new one can be made.
        self.stream = None;
        self.stream = Some(self.connect()?);
        Ok(Opened::Anew)
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let stream = self.stream.as_mut().ok_or(ErrorKind::NotConnected)?;
        stream.write(bytes)
    }

    fn reload(&mut self, config: &Config) {
        self.entry.identity = config.server.identity.clone().unwrap_or_default();
    }

    fn finish(&mut self) {
        // Everything is in the kernel's hands by now, so a collector that does not confirm has lost nothing yet.
        if let Some(stream) = self.stream.take() {
            let _ = stream.finish();
        }
    }
}
