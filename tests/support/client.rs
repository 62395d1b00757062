//! DNS clients. None of them retries.

use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream, UdpSocket};
use std::ops::Deref;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use hickory_proto::op::{Edns, Message, Query, ResponseCode};
use hickory_proto::rr::rdata::opt::{EdnsCode, EdnsOption};
use hickory_proto::rr::{Name, RecordType};
use socket2::{Domain, Socket, Type};

use super::process::{command, run};
use super::script::address_of;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    Udp,
    Tcp,
}

pub const TRANSPORTS: [Transport; 2] = [Transport::Udp, Transport::Tcp];

/// Runs a scenario once for each transport, side by side.
pub fn on_each_transport(scenario: impl Fn(Transport) + Sync) {
    std::thread::scope(|scope| {
        for transport in TRANSPORTS {
            let scenario = &scenario;
            let thread = std::thread::Builder::new().name(format!("over {transport:?}"));
            thread
                .spawn_scoped(scope, move || scenario(transport))
                .unwrap();
        }
    });
}

/// A fully qualified name, in the letter case given.
pub fn name(text: &str) -> Name {
    let mut name = Name::from_ascii(text).unwrap();
    name.set_fqdn(true);
    name
}

/// A query as a resolver sends it: a random id, RD set, and EDNS with 1232 bytes.
pub fn query(qname: &str, qtype: RecordType) -> Message {
    let mut message = Message::query();
    message.metadata.recursion_desired = true;
    message.add_query(Query::query(name(qname), qtype));
    message.edns.insert(Edns::new()).set_max_payload(1232);
    message
}

/// A decoded reply, with the bytes it came as.
#[derive(Clone)]
pub struct Reply {
    pub message: Message,
    pub bytes: Vec<u8>,
}

impl Reply {
    pub fn decode(bytes: Vec<u8>) -> io::Result<Self> {
        match Message::from_vec(&bytes) {
            Ok(message) => Ok(Self { message, bytes }),
            Err(error) => Err(io::Error::other(format!("{error} in {bytes:02x?}"))),
        }
    }

    pub fn rcode(&self) -> ResponseCode {
        self.metadata.response_code
    }

    /// The A and AAAA records of the answer section, in order.
    pub fn addresses(&self) -> Vec<IpAddr> {
        let records = self.answers.iter();
        records.filter_map(|record| record.data.ip_addr()).collect()
    }

    /// The code of the extended DNS error (RFC 8914), if there is one.
    pub fn extended_error(&self) -> Option<u16> {
        match self.edns.as_ref()?.option(EdnsCode::from(15))? {
            EdnsOption::Unknown(_, data) => Some(u16::from_be_bytes(*data.first_chunk()?)),
            _ => None,
        }
    }
}

impl Deref for Reply {
    type Target = Message;

    fn deref(&self) -> &Message {
        &self.message
    }
}

impl std::fmt::Debug for Reply {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} bytes\n{}", self.bytes.len(), self.message)
    }
}

/// Where and how to ask. Each exchange uses a new socket.
#[derive(Clone, Copy, Debug)]
pub struct Client {
    pub transport: Transport,
    pub server: SocketAddr,
    source: Option<IpAddr>,
    takes_unused_ports: bool,
    timeout: Duration,
}

impl Client {
    pub fn new(transport: Transport, server: SocketAddr) -> Self {
        Self {
            transport,
            server,
            source: None,
            takes_unused_ports: false,
            timeout: Duration::from_secs(10),
        }
    }

    pub fn source(self, ip: IpAddr) -> Self {
        let source = Some(ip);
        Self { source, ..self }
    }

    /// The kernel picks UDP ports at random, so some come again while connection tracking still knows their last flow.
    /// It needs a [`source`](Self::source).
    pub fn unused_ports(self) -> Self {
        Self {
            takes_unused_ports: self.transport == Transport::Udp,
            ..self
        }
    }

    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    #[track_caller]
    pub fn ask(&self, qname: &str, qtype: RecordType) -> Reply {
        self.send(&query(qname, qtype))
    }

    /// Fails unless the name gets the answer of a healthy scripted backend.
    #[track_caller]
    pub fn assert_resolves(&self, qname: &str) {
        let reply = self.ask(qname, RecordType::A);
        let expected = (ResponseCode::NoError, vec![address_of(qname)]);
        assert_eq!(
            (reply.rcode(), reply.addresses()),
            expected,
            "{self:?}: {reply:?}"
        );
    }

    pub fn try_ask(&self, qname: &str, qtype: RecordType) -> io::Result<Reply> {
        self.try_send(&query(qname, qtype))
    }

    #[track_caller]
    pub fn send(&self, query: &Message) -> Reply {
        match self.try_send(query) {
            Ok(reply) => reply,
            Err(error) => panic!("{self:?}: {error}, for\n{query}"),
        }
    }

    /// Fails unless the reply echoes the id and the question, letter case included.
    fn try_send(&self, query: &Message) -> io::Result<Reply> {
        let reply = self.send_bytes(&query.to_vec().unwrap())?;
        let mut pairs = reply.queries.iter().zip(&query.queries);
        let same_case = pairs.all(|(ours, theirs)| ours.name.eq_case(&theirs.name));
        if reply.id != query.id || reply.queries != query.queries || !same_case {
            let problem = format!("a reply to another query: {reply:?}");
            return Err(io::Error::other(problem));
        }
        Ok(reply)
    }

    pub fn send_bytes(&self, bytes: &[u8]) -> io::Result<Reply> {
        let mut connection = self.connect()?;
        connection.send_bytes(bytes)?;
        connection.receive()
    }

    /// A connected socket, which takes no datagram from any address but the server's.
    pub fn connect(&self) -> io::Result<Connection> {
        let kind = match self.transport {
            Transport::Udp => Type::DGRAM,
            Transport::Tcp => Type::STREAM,
        };
        let socket = Socket::new(Domain::for_address(self.server), kind, None)?;
        match self.source {
            Some(ip) if self.takes_unused_ports => bind_unused_port(&socket, ip)?,
            Some(ip) => socket.bind(&SocketAddr::new(ip, 0).into())?,
            None => {}
        }
        socket.connect_timeout(&self.server.into(), self.timeout)?;
        socket.set_read_timeout(Some(self.timeout))?;
        Ok(match self.transport {
            Transport::Udp => Connection::Udp(socket.into()),
            Transport::Tcp => {
                socket.set_tcp_nodelay(true)?;
                Connection::Tcp(socket.into())
            }
        })
    }
}

/// Goes through the ports below the kernel's own range in turn, and skips those that a server has.
fn bind_unused_port(socket: &Socket, ip: IpAddr) -> io::Result<()> {
    const PORTS: Range<u32> = 1024..32_768;
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    for _ in PORTS {
        let port = PORTS.start + TAKEN.fetch_add(1, Relaxed) % (PORTS.end - PORTS.start);
        match socket.bind(&SocketAddr::new(ip, port as u16).into()) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
            result => return result,
        }
    }
    Err(io::ErrorKind::AddrInUse.into())
}

/// One socket, for several queries in flight or for bytes that are no query.
pub enum Connection {
    Udp(UdpSocket),
    Tcp(TcpStream),
}

impl Connection {
    pub fn send(&mut self, query: &Message) -> io::Result<()> {
        self.send_bytes(&query.to_vec().unwrap())
    }

    /// Sends one datagram, or one frame behind its length.
    pub fn send_bytes(&mut self, bytes: &[u8]) -> io::Result<()> {
        match self {
            Self::Udp(socket) => socket.send(bytes).map(drop),
            Self::Tcp(stream) => stream.write_all(&frame(bytes)),
        }
    }

    pub fn receive(&mut self) -> io::Result<Reply> {
        Reply::decode(self.receive_bytes()?)
    }

    pub fn receive_bytes(&mut self) -> io::Result<Vec<u8>> {
        match self {
            Self::Udp(socket) => {
                let mut buffer = vec![0; 65_535];
                let length = uninterrupted(|| socket.recv(&mut buffer))?;
                Ok(buffer[..length].to_vec())
            }
            Self::Tcp(stream) => read_frame(stream),
        }
    }
}

/// A socket with a timeout reports signals that would otherwise restart the call.
fn uninterrupted<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match call() {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}

/// A message as it travels over TCP.
pub fn frame(message: &[u8]) -> Vec<u8> {
    let length = u16::try_from(message.len()).unwrap();
    [&length.to_be_bytes(), message].concat()
}

pub fn read_frame(stream: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut length = [0; 2];
    stream.read_exact(&mut length)?;
    let mut message = vec![0; u16::from_be_bytes(length).into()];
    stream.read_exact(&mut message)?;
    Ok(message)
}

/// What `dig` prints for one try, whether or not a reply came. `prefix` may be empty.
pub fn dig(prefix: &[String], server: SocketAddr, arguments: &[&str]) -> String {
    let dig = run(command(prefix, "dig")
        .args(["-r", "+tries=1", "+timeout=5"])
        .arg(format!("@{}", server.ip()))
        .args(["-p", &server.port().to_string()])
        .args(arguments));
    dig.stdout + &dig.stderr
}
