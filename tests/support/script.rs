//! What a scripted backend is asked, and what it can say.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use hickory_proto::op::{Edns, Message, ResponseCode};
use hickory_proto::rr::rdata::{NULL, SOA};
use hickory_proto::rr::{RData, Record, RecordType};

use super::client::{Transport, name};

/// A type from the private range, which no program interprets.
pub const OPAQUE: RecordType = RecordType::Unknown(65_280);

/// The address that a healthy scripted backend gives for a name, so a client can check it.
pub fn address_of(qname: &str) -> IpAddr {
    let mut hasher = DefaultHasher::new();
    name(qname).to_lowercase().to_ascii().hash(&mut hasher);
    let [a, b, c, ..] = hasher.finish().to_be_bytes();
    Ipv4Addr::new(10, a, b, c).into()
}

pub fn record(owner: &str, ttl: u32, data: RData) -> Record {
    Record::from_rdata(name(owner), ttl, data)
}

/// An A or AAAA record, whichever suits the address.
pub fn a_record(owner: &str, ttl: u32, address: IpAddr) -> Record {
    let data = match address {
        IpAddr::V4(address) => RData::A(address.into()),
        IpAddr::V6(address) => RData::AAAA(address.into()),
    };
    record(owner, ttl, data)
}

/// An SOA whose TTL and minimum are both `ttl`.
pub fn soa_record(zone: &str, ttl: u32) -> Record {
    let (server, contact) = (name("ns.consul"), name("hostmaster.consul"));
    let soa = SOA::new(server, contact, 1, 3600, 600, 86_400, ttl);
    record(zone, ttl, RData::SOA(soa))
}

/// A query as the backend received it.
#[derive(Clone, Debug)]
pub struct Request {
    pub message: Message,
    /// The question's name in lower case, without the final dot.
    pub name: String,
    pub qtype: RecordType,
    pub transport: Transport,
    pub source: SocketAddr,
}

impl Request {
    pub(super) fn decode(bytes: &[u8], transport: Transport, source: SocketAddr) -> Option<Self> {
        let message = Message::from_vec(bytes).ok()?;
        let question = message.queries.first()?;
        let name = question.name.to_lowercase().to_ascii();
        Some(Self {
            name: name.trim_end_matches('.').to_owned(),
            qtype: question.query_type,
            message,
            transport,
            source,
        })
    }

    /// True for `consul.service.*`, `probe.*`, and the SOA and NS questions that test a resolver.
    pub fn is_probe(&self) -> bool {
        self.name.starts_with("consul.service.")
            || self.name.starts_with("probe.")
            || matches!(self.qtype, RecordType::SOA | RecordType::NS)
    }

    /// An authoritative reply with no records.
    pub fn reply(&self, rcode: ResponseCode) -> Message {
        let mut reply = self.message.clone().into_response();
        reply.metadata.authoritative = true;
        reply.metadata.authentic_data = false;
        reply.metadata.response_code = rcode;
        if let Some(edns) = &mut reply.edns {
            *edns = Edns::new();
            edns.set_max_payload(self.message.max_payload());
        }
        reply
    }

    pub fn answer(&self, records: impl IntoIterator<Item = Record>) -> Message {
        let mut reply = self.reply(ResponseCode::NoError);
        reply.add_answers(records);
        reply
    }

    pub fn addresses(&self, ttl: u32, addresses: impl IntoIterator<Item = IpAddr>) -> Message {
        let addresses = addresses.into_iter();
        self.answer(addresses.map(|address| a_record(&self.name, ttl, address)))
    }

    /// No records and TC, which sends the asker to TCP.
    pub fn truncated(&self) -> Message {
        let mut reply = self.reply(ResponseCode::NoError);
        reply.metadata.truncation = true;
        reply
    }

    /// One [`OPAQUE`] record with `size` bytes of data.
    pub fn opaque(&self, ttl: u32, size: usize) -> Message {
        self.answer([record(
            &self.name,
            ttl,
            RData::Unknown {
                code: OPAQUE,
                rdata: NULL::with(vec![7; size]),
            },
        )])
    }

    /// NXDOMAIN or NODATA, with Consul's SOA.
    pub fn negative(&self, rcode: ResponseCode, ttl: u32) -> Message {
        let mut reply = self.reply(rcode);
        reply.add_authority(soa_record("consul", ttl));
        reply
    }

    /// The default, at TTL 0: NXDOMAIN for `missing*`, else [`address_of`] for A, else NODATA.
    pub fn healthy(&self) -> Message {
        match self.qtype {
            _ if self.name.starts_with("missing") => self.negative(ResponseCode::NXDomain, 0),
            RecordType::A => self.addresses(0, [address_of(&self.name)]),
            RecordType::SOA => self.answer([soa_record(&self.name, 0)]),
            _ => self.negative(ResponseCode::NoError, 0),
        }
    }

    /// A reply with the right id, and an answer to a question that was not asked.
    pub fn other_question(&self) -> Message {
        let other = "other.service.consul";
        let mut reply = self.answer([a_record(other, 0, address_of(other))]);
        reply.queries[0].name = name(other);
        reply
    }

    /// The right id and the reply flag, then bytes that are no DNS message.
    pub fn garbage(&self) -> Vec<u8> {
        [&self.message.id.to_be_bytes()[..], &[0x85], &[0xff; 37]].concat()
    }
}

/// The packets that a backend sends for one query, in order.
#[derive(Clone, Debug, Default)]
pub struct Response {
    pub(super) delay: Duration,
    pub(super) packets: Vec<Vec<u8>>,
}

impl Response {
    pub fn silence() -> Self {
        Self::default()
    }

    pub fn packets(packets: impl IntoIterator<Item = Vec<u8>>) -> Self {
        Self {
            delay: Duration::ZERO,
            packets: packets.into_iter().collect(),
        }
    }

    pub fn after(delay: Duration, response: impl Into<Self>) -> Self {
        let response = response.into();
        Self { delay, ..response }
    }
}

impl From<Message> for Response {
    fn from(message: Message) -> Self {
        Self::packets([message.to_vec().unwrap()])
    }
}

/// Ways to go wrong for every query, probes included.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// The port is open and nothing comes back.
    Frozen,
    Rcode(ResponseCode),
    Slow(Duration),
    /// Loses this share of the queries, at random.
    Drops(f64),
    OtherQuestion,
    Garbage,
}

impl Fault {
    pub(super) fn respond(self, request: &Request) -> Response {
        match self {
            Self::Frozen => Response::silence(),
            Self::Rcode(rcode @ (ResponseCode::NXDomain | ResponseCode::NoError)) => {
                request.negative(rcode, 0).into()
            }
            Self::Rcode(rcode) => request.reply(rcode).into(),
            Self::Slow(delay) => Response::after(delay, request.healthy()),
            Self::Drops(share) if rand::random_bool(share) => Response::silence(),
            Self::Drops(_) => request.healthy().into(),
            Self::OtherQuestion => request.other_question().into(),
            Self::Garbage => Response::packets([request.garbage()]),
        }
    }
}
