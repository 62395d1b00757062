//! Asks every server one question in each way that clients do, at a pace that a server in production can bear.

use std::{cell::Cell, net::SocketAddr, num::NonZeroU32, time::Duration};

use anyhow::bail;
use futures_util::future::try_join_all;
use hickory_proto::{
    op::{Edns, Message, Query},
    rr::{DNSClass, Name, RecordType},
};
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep_until},
};

use super::NameAndType;
use crate::{
    net::exchange::{NoReply, over_tcp, over_udp},
    text::parse_name,
    trace::AnswerSummary,
};

/// As long as Cloud DNS waits, and longer than a gateway's deadline.
const TIMEOUT: Duration = Duration::from_secs(4);
/// What resolvers offer, to avoid fragments.
const EDNS_SIZE: u16 = 1232;
/// dnsmasq serves 20 TCP connections at a time, and its clients need some.
const MAX_QUESTIONS_AT_ONCE: usize = 12;
/// Well within the usual limit of 1,024 descriptors.
const MAX_SOCKETS: usize = 512;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Way {
    /// UDP with no EDNS, as glibc asks by default.
    Plain,
    Edns,
    Tcp,
}

#[derive(Debug, Clone)]
pub struct Heard {
    pub answer: AnswerSummary,
    pub truncated: bool,
}

/// What one server said to one question.
#[derive(Debug, Clone)]
pub struct Replies {
    pub plain: Result<Heard, NoReply>,
    pub edns: Result<Heard, NoReply>,
    pub tcp: Result<Heard, NoReply>,
}

pub struct Asker {
    servers: Vec<ComparedServer>,
    /// Bounds the questions that are being asked at once.
    places: Semaphore,
    /// The time from the start of one question to that of the next.
    period: Duration,
    next_turn: Cell<Instant>,
}

impl Asker {
    pub fn new(servers: &[SocketAddr], questions_a_second: NonZeroU32) -> Self {
        let server = |&address| ComparedServer {
            address,
            last_reply: Cell::new(None),
        };
        Self {
            servers: servers.iter().map(server).collect(),
            places: Semaphore::new((MAX_SOCKETS / servers.len()).clamp(1, MAX_QUESTIONS_AT_ONCE)),
            period: Duration::from_secs(1) / questions_a_second.get(),
            next_turn: Cell::new(Instant::now()),
        }
    }

    /// The replies, in the order of the servers. Fails if a server replies to nothing at all.
    pub async fn ask(&self, question: &NameAndType) -> anyhow::Result<Vec<Replies>> {
        let _place = self.places.acquire().await?;
        let turn = self.next_turn.get().max(Instant::now());
        self.next_turn.set(turn + self.period);
        sleep_until(turn).await;

        let labels = parse_name(&question.name).map_err(anyhow::Error::msg)?;
        let name = Name::from_labels(labels.iter().map(Vec::as_slice))?;
        let query = Query::query(name, question.qtype.into());
        try_join_all(
            self.servers
                .iter()
                .map(|server| server.ask_each_way(&query)),
        )
        .await
    }
}

struct ComparedServer {
    address: SocketAddr,
    last_reply: Cell<Option<Instant>>,
}

impl ComparedServer {
    /// Asks in one way after another, since a forwarder would give overlapping queries the same answer. TCP comes
    /// first because its answer is the fullest, so that a cache is not left holding a trimmed answer.
    async fn ask_each_way(&self, query: &Query) -> anyhow::Result<Replies> {
        Ok(Replies {
            tcp: self.ask(query, Way::Tcp).await?,
            edns: self.ask(query, Way::Edns).await?,
            plain: self.ask(query, Way::Plain).await?,
        })
    }

    async fn ask(&self, query: &Query, way: Way) -> anyhow::Result<Result<Heard, NoReply>> {
        let sent = Instant::now();
        let reply = self.exchange(query, way).await;
        match &reply {
            Err(why @ NoReply::NotSent(_)) => bail!("{why}; try a lower --rate"),
            // The server has not replied to any question since this one was sent.
            Err(_) if self.last_reply.get() < Some(sent) => self.check_for_life().await?,
            _ => {}
        }
        Ok(reply)
    }

    /// Silence about one name is a difference, but a server that is not there would differ on every name.
    async fn check_for_life(&self) -> anyhow::Result<()> {
        // Servers answer or refuse this question themselves, whatever the state of their upstreams.
        let mut query = Query::query(Name::from_ascii("version.bind.")?, RecordType::TXT);
        query.query_class = DNSClass::CH;
        let Err(udp_error) = self.exchange(&query, Way::Plain).await else {
            return Ok(());
        };
        if self.exchange(&query, Way::Tcp).await.is_err() {
            bail!(
                "{} replies to nothing: {udp_error}. Check the address, the port, and any firewall on the way",
                self.address
            );
        }
        Ok(())
    }

    async fn exchange(&self, query: &Query, way: Way) -> Result<Heard, NoReply> {
        let mut message = Message::query();
        message.metadata.recursion_desired = true;
        message.add_query(query.clone());
        if way != Way::Plain {
            message.edns.insert(Edns::new()).set_max_payload(EDNS_SIZE);
        }
        let deadline = Instant::now() + TIMEOUT;
        let reply = match way {
            Way::Tcp => over_tcp(self.address, &message, deadline).await?,
            Way::Plain | Way::Edns => over_udp(self.address, &message, deadline).await?.0,
        };
        self.last_reply.set(Some(Instant::now()));
        Ok(Heard {
            answer: AnswerSummary::of(&reply),
            truncated: reply.metadata.truncation,
        })
    }
}
