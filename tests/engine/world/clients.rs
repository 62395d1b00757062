//! The clients: what they ask, and what they got.

use std::{
    fmt,
    time::{Duration, Instant},
};

use dnsgate::{
    engine::{Client, Outcome, Transport},
    wire::rtype,
};
use hickory_proto::{
    op::{Message, ResponseCode},
    rr::RData,
};

use super::{Exception, World, agent::Given, promises::Circumstances};
use crate::fixture;

/// An OPT record that offers 1,232 bytes.
const OPT: [u8; 11] = [0, 0, 41, 4, 208, 0, 0, 0, 0, 0, 0];

pub struct Waiting {
    name: String,
    query: Vec<u8>,
    circumstances: Circumstances,
}

/// How one query ended.
#[derive(Clone)]
pub struct Ended {
    pub serial: u64,
    pub name: String,
    pub qtype: u16,
    pub asked: Instant,
    pub took: Duration,
    pub outcome: Outcome,
    pub reply: Message,
    /// The backend's answer that its SOA is from.
    pub given: Option<Given>,
    /// Why it is not right, although a backend could have made it so.
    pub exception: Option<Exception>,
}

impl Ended {
    pub fn rcode(&self) -> ResponseCode {
        self.reply.metadata.response_code
    }

    pub fn addresses(&self) -> usize {
        self.reply
            .answers
            .iter()
            .filter(|record| matches!(record.data, RData::A(_)))
            .count()
    }

    /// Of the name, in the answer that it got.
    pub fn version(&self) -> Option<u32> {
        self.given.as_ref().map(|given| given.service.version)
    }

    pub fn backend(&self) -> Option<usize> {
        self.given.as_ref().map(|given| given.backend)
    }

    pub fn is_last_good(&self) -> bool {
        self.outcome == Outcome::Stale
    }

    /// It was true when a backend gave it, and did not stand in for a failure.
    pub fn is_right(&self) -> bool {
        self.given.as_ref().is_some_and(|given| given.is_true) && !self.is_last_good()
    }
}

impl fmt::Debug for Ended {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            name,
            outcome,
            took,
            ..
        } = self;
        let truncated = if self.reply.metadata.truncation {
            ", truncated"
        } else {
            ""
        };
        write!(
            f,
            "{name}: {outcome:?}, {:?} with {} addresses{truncated} after {took:?}",
            self.rcode(),
            self.addresses()
        )?;
        let Some(Given {
            backend,
            conduct,
            sent,
            service,
            is_true,
            ..
        }) = &self.given
        else {
            return Ok(());
        };
        let age = self.asked + *took - *sent;
        write!(
            f,
            "; {age:?} old, from agent {backend} ({conduct:?}), {service:?}, then {is_true}"
        )
    }
}

impl World {
    pub fn ask(&mut self, name: &str) -> u64 {
        // No datagram holds a large answer.
        let transport = if name.starts_with("large") {
            Transport::Tcp
        } else {
            Transport::Udp
        };
        self.ask_as(
            Client {
                transport,
                ..fixture::client(0)
            },
            name,
            rtype::A,
        )
    }

    pub fn ask_as(&mut self, client: Client, name: &str, qtype: u16) -> u64 {
        self.serial += 1;
        let serial = self.serial;
        let mut query = fixture::query(serial as u16, name);
        let end = query.len();
        query[end - 4..end - 2].copy_from_slice(&qtype.to_be_bytes());
        query[11] = 1;
        query.extend(OPT);
        let circumstances = self.circumstances(name, &client);
        let peer = (client.peer.ip(), serial as u16).into();
        self.engine.handle_query(
            &query,
            &Client {
                channel: serial,
                peer,
                ..client
            },
            self.now,
        );
        query.truncate(end);
        self.waiting.insert(
            serial,
            Waiting {
                name: name.into(),
                query,
                circumstances,
            },
        );
        self.carry_out();
        serial
    }

    pub fn wait_for(&mut self, serial: u64) -> Ended {
        while self.waiting.contains_key(&serial) {
            self.pass(Duration::from_millis(1));
        }
        self.ended
            .iter()
            .rfind(|ended| ended.serial == serial)
            .unwrap()
            .clone()
    }

    /// Stops at the moment of the reply.
    pub fn wait_exactly_for(&mut self, serial: u64) {
        while self.waiting.contains_key(&serial) {
            self.pass(Duration::from_micros(10));
        }
    }

    pub fn resolve(&mut self, name: &str) -> Ended {
        let serial = self.ask(name);
        self.wait_for(serial)
    }

    /// Asks `count` queries at a steady rate, and waits for them to end. They come back in the order of asking.
    pub fn load(
        &mut self,
        count: usize,
        per_second: u32,
        name: impl Fn(usize) -> String,
    ) -> Vec<Ended> {
        let first = self.serial;
        for index in 0..count {
            self.ask(&name(index));
            self.pass(Duration::from_secs(1) / per_second);
        }
        while !self.waiting.is_empty() {
            self.pass(Duration::from_millis(10));
        }
        let mut ended: Vec<_> = self
            .ended
            .iter()
            .filter(|ended| ended.serial > first)
            .cloned()
            .collect();
        ended.sort_by_key(|ended| ended.serial);
        ended
    }

    /// Names that were never asked before.
    pub fn load_new_names(&mut self, count: usize, per_second: u32) -> Vec<Ended> {
        let batch = self.serial;
        self.load(count, per_second, |index| {
            format!("web{batch}-{index}.service.consul")
        })
    }

    pub(super) fn end_queries(&mut self) {
        let outbox = &self.engine.outbox;
        let mut replies: Vec<_> = outbox
            .replies
            .iter()
            .map(|(to, reply)| (*to, reply.to_vec()))
            .collect();
        for (to, deferred) in &outbox.deferred {
            let mut reply = Vec::new();
            deferred.write(&mut reply);
            replies.push((*to, reply));
        }
        let events: Vec<_> = outbox.events.iter().map(|event| *event.query).collect();
        for (
            Client {
                channel: serial,
                peer,
                ..
            },
            reply,
        ) in replies
        {
            let event = events
                .iter()
                .find(|event| event.client == peer)
                .expect("a query ended with no event");
            let Waiting {
                name,
                query,
                circumstances,
            } = self.waiting.remove(&serial).expect("a query ended twice");
            assert!(
                reply[..2] == query[..2] && reply[12..].starts_with(&query[12..]),
                "another query's id or question"
            );
            let reply = Message::from_vec(&reply).unwrap();
            let origin = reply
                .authorities
                .iter()
                .find_map(|record| match &record.data {
                    RData::SOA(soa) => Some(soa.serial as usize),
                    _ => None,
                });
            let given = origin.and_then(|origin| self.given.get(origin)).cloned();
            let (asked, qtype, outcome) = (circumstances.asked, event.qtype, event.outcome);
            let mut ended = Ended {
                serial,
                name,
                qtype,
                asked,
                took: self.now - asked,
                outcome,
                reply,
                given,
                exception: None,
            };
            ended.exception = self.hold_to_promises(&ended, &circumstances);
            self.ended.push(ended);
        }
    }
}
