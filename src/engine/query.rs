//! A query as the engine passes it around: who asked, and what is looked up for that client.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    time::Instant,
};

use hickory_proto::rr::RecordType;

use super::{
    keys::ZoneKey,
    router::Indirection,
    store::{Known, StoreKey},
};
use crate::wire::{self, Question, Request, Trail};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Transport {
    Udp,
    Tcp,
    Tls,
    Https,
}

impl Transport {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Udp => "udp",
            Self::Tcp => "tcp",
            Self::Tls => "tls",
            Self::Https => "https",
        }
    }
}

/// Who asked, and how the reply gets back.
#[derive(Debug, Clone, Copy)]
pub struct Client {
    pub peer: SocketAddr,
    /// The address that was asked.
    pub local: IpAddr,
    /// 0 for a query of the gateway's own, which came through no listener.
    pub local_port: u16,
    pub transport: Transport,
    /// The caller's name for the socket or connection.
    pub channel: u64,
}

/// A client's query, and the moment at which it is being handled.
#[derive(Clone, Copy)]
pub(super) struct ClientQuery<'a> {
    pub client: &'a Client,
    pub request: &'a Request,
    pub question: &'a [u8],
    pub indirection: &'a Indirection,
    pub arrived: Instant,
    pub now: Instant,
}

impl ClientQuery<'_> {
    /// The zone of the name that was asked, given that of the last lookup.
    pub fn counted_in(&self, last: Option<ZoneKey>) -> Option<ZoneKey> {
        match self.indirection.cnames.first() {
            Some(first) => first.zone,
            None => last,
        }
    }
}

/// An admitted question, with what was worked out about it on the way in.
#[derive(Clone)]
pub(super) struct Lookup {
    pub question: Question,
    pub zone: ZoneKey,
    pub key: StoreKey,
    pub trail: Trail,
    pub known: Known,
}

impl Lookup {
    /// A keyed hash of the zone, the name and the subnet.
    pub fn name_hash(&self) -> u64 {
        self.key.question.name_hash
    }

    /// A hash of the whole question.
    pub fn hash(&self) -> u64 {
        /// 2^64 divided by the golden ratio, which spreads small numbers over all the bits.
        const SPREAD: u64 = 0x9e37_79b9_7f4a_7c15;
        let variant = u64::from(self.question.qtype()) << 16 | u64::from(self.question.bits());
        self.name_hash() ^ variant.wrapping_mul(SPREAD)
    }
}

/// For the log. A name may hold any bytes, so all but printable ASCII is escaped.
impl fmt::Display for Lookup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for label in wire::labels(self.question.name()) {
            write!(f, "{}.", label.escape_ascii())?;
        }
        write!(f, " {}", RecordType::from(self.question.qtype()))
    }
}
