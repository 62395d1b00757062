//! A simulated backend. Each of its answers carries a serial number in an SOA, by which the checks find where it came from.

use std::time::{Duration, Instant};

use dnsgate::wire::{self, Query, Question, rtype};
use rand::{RngExt, rngs::StdRng};

use super::catalog::{Catalog, Service};
use crate::fixture;

/// How far [`Conduct::Lagging`] is behind: too little for its probes to tell.
pub const LAG: Duration = Duration::from_millis(300);
const RELAY_BUFFER: usize = 4096;
const ADDRESS_RECORD_LEN: usize = 16;
/// An address is its service's version, and in these low bits the instance's number.
const INSTANCE_BITS: u32 = 10;

/// How a backend treats each query.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Conduct {
    Honest,
    Frozen,
    Closed,
    /// By this many milliseconds.
    Slow(u64),
    Lossy,
    Duplicating,
    Error(u8),
    /// REFUSED, with a header only.
    BareError,
    /// NXDOMAIN to everything, as after an ACL mistake.
    Blind,
    WrongQuestion,
    Garbage,
    /// Sets TC on every datagram.
    Truncating,
    /// Drops records to fit a relay's buffer, and does not say so.
    Trimming,
    SilentOverTcp,
    /// Behind a firewall that drops every datagram that needs fragments.
    DroppingFragments,
    Lagging,
    /// Cut off from its leader, it answers from the catalog as it then was.
    Partitioned,
    /// It denies the probe's name, as with a narrow token, and answers all others.
    FailingProbe,
    PartitionedAndFailingProbe,
    /// Restarted, it answers from the start of its log.
    Replaying,
    /// It answers for this many milliseconds, but its replies leave only at the end.
    Paused(u64),
    /// It works through its queue in order, at this many queries a second.
    Serving(u32),
}

impl Conduct {
    pub const FAULTS: [Self; 20] = {
        use Conduct::*;
        [
            Frozen,
            Closed,
            Slow(500),
            Lossy,
            Duplicating,
            Error(2),
            Error(5),
            BareError,
            Blind,
            WrongQuestion,
            Garbage,
            Truncating,
            Trimming,
            SilentOverTcp,
            DroppingFragments,
            Lagging,
            Partitioned,
            Paused(700),
            FailingProbe,
            PartitionedAndFailingProbe,
        ]
    };

    pub fn is_partitioned(self) -> bool {
        matches!(self, Self::Partitioned | Self::PartitionedAndFailingProbe)
    }
}

/// An answer as a backend gave it.
#[derive(Debug, Clone)]
pub struct Given {
    pub backend: usize,
    pub conduct: Conduct,
    /// The gateway had been told that the backend is good.
    pub was_good: bool,
    pub name: String,
    pub qtype: u16,
    pub sent: Instant,
    /// As the backend saw it.
    pub service: Service,
    pub is_true: bool,
}

pub struct Agent {
    pub conduct: Conduct,
    pub since: Instant,
    /// Its fault spares the probe names.
    pub passes_probes: bool,
    /// Its fault is only for the names that contain this.
    pub only_for: &'static str,
    pub queries: usize,
    free_at: Instant,
}

/// What an agent needs to answer one query.
pub struct Exchange<'a> {
    pub backend: usize,
    pub query: &'a [u8],
    pub is_udp: bool,
    pub is_known_good: bool,
    pub catalog: &'a Catalog,
    pub given: &'a mut Vec<Given>,
    pub rng: &'a mut StdRng,
    pub began: Instant,
    pub now: Instant,
}

impl Agent {
    pub fn new(now: Instant) -> Self {
        Self {
            conduct: Conduct::Honest,
            since: now,
            passes_probes: false,
            only_for: "",
            queries: 0,
            free_at: now,
        }
    }

    /// Takes a place in its queue, and says how long the reply is held up.
    pub fn delay(&mut self, conduct: Conduct, now: Instant) -> Duration {
        match conduct {
            Conduct::Slow(millis) => Duration::from_millis(millis),
            Conduct::Paused(millis) => {
                (self.since + Duration::from_millis(millis)).saturating_duration_since(now)
            }
            Conduct::Serving(per_second) => {
                self.free_at = self.free_at.max(now) + Duration::from_secs(1) / per_second;
                self.free_at - now
            }
            _ => Duration::ZERO,
        }
    }

    /// Its replies, each with the time that it takes.
    pub fn replies(&mut self, mut exchange: Exchange<'_>) -> Vec<(Duration, Vec<u8>)> {
        self.queries += 1;
        let (query, is_udp) = (exchange.query, exchange.is_udp);
        let name = name_of(query);
        let conduct = if name.contains(self.only_for) {
            self.conduct
        } else {
            Conduct::Honest
        };
        let delay = self.delay(conduct, exchange.now)
            + Duration::from_micros(exchange.rng.random_range(100..2000));
        let mut reply = Vec::new();
        match conduct {
            Conduct::Frozen | Conduct::Closed => return Vec::new(),
            Conduct::SilentOverTcp if !is_udp => return Vec::new(),
            Conduct::Lossy if is_udp && exchange.rng.random_bool(0.2) => return Vec::new(),
            Conduct::Error(rcode) => fixture::write_reply(&mut reply, query, rcode, 0, &[]),
            Conduct::BareError => reply = [&query[..2], &[0x81, 5], &[0; 8]].concat(),
            Conduct::WrongQuestion => {
                let other =
                    fixture::query(wire::message_id(query).unwrap(), "other.service.consul");
                fixture::write_reply(&mut reply, &other, 0, 0, &[(rtype::A, &[255; 4])]);
            }
            Conduct::Garbage => {
                reply = query[..2]
                    .iter()
                    .copied()
                    .chain((0..60).map(|_| exchange.rng.random()))
                    .collect()
            }
            Conduct::Truncating if is_udp => {
                fixture::write_reply(&mut reply, query, 0, 0, &[]);
                wire::mark_truncated(&mut reply);
            }
            _ => reply = self.answer(conduct, name, &mut exchange),
        }
        if conduct == Conduct::DroppingFragments
            && is_udp
            && reply.len() > wire::UNFRAGMENTED_UDP_SIZE.into()
        {
            return Vec::new();
        }
        let second =
            (conduct == Conduct::Duplicating && is_udp).then(|| (delay * 20, reply.clone()));
        [(delay, reply)].into_iter().chain(second).collect()
    }

    /// The moment whose catalog it answers from.
    pub fn knows_until(&self, conduct: Conduct, began: Instant, now: Instant) -> Instant {
        match conduct {
            Conduct::Lagging => (now - LAG).max(self.since),
            _ if conduct.is_partitioned() => self.since,
            Conduct::Replaying => began,
            _ => now,
        }
    }

    fn answer(&self, conduct: Conduct, name: String, exchange: &mut Exchange<'_>) -> Vec<u8> {
        let Exchange {
            backend,
            query,
            catalog,
            began,
            now,
            ..
        } = *exchange;
        let mut service = catalog.at(&name, self.knows_until(conduct, began, now));
        if conduct == Conduct::Blind {
            service.instances = 0;
        }
        let (serial, ttl, target) = (
            exchange.given.len() as u32,
            Catalog::ttl(&name),
            Catalog::cname_target(&name),
        );
        let is_true = service == catalog.at(&name, now);
        let (_, qtype) = Question::split(Query::parse(query).unwrap().question);
        exchange.given.push(Given {
            backend,
            conduct,
            was_good: exchange.is_known_good,
            name,
            qtype,
            sent: now,
            service,
            is_true,
        });

        let mut reply = Vec::new();
        let is_reverse = exchange.given[serial as usize].name.ends_with(".arpa");
        let soa = [
            &[0, 0][..],
            &serial.to_be_bytes(),
            &[0; 12],
            &ttl.to_be_bytes(),
        ]
        .concat();
        if let Some(target) = target.filter(|_| service.instances > 0) {
            fixture::write_reply(
                &mut reply,
                query,
                0,
                ttl,
                &[(rtype::CNAME, &fixture::wire_name(&target))],
            );
        } else if service.instances == 0 && is_reverse {
            // As Consul does up to 1.17.
            fixture::write_reply(&mut reply, query, 2, 0, &[]);
        } else if service.instances == 0 || !matches!(qtype, rtype::A | rtype::SRV) {
            fixture::write_reply(
                &mut reply,
                query,
                if service.instances == 0 { 3 } else { 0 },
                ttl,
                &[(rtype::SOA, &soa)],
            );
        } else {
            let fitting = (RELAY_BUFFER - query.len()) / ADDRESS_RECORD_LEN;
            let most = if conduct == Conduct::Trimming && exchange.is_udp {
                fitting
            } else {
                usize::MAX
            };
            let instances = (0..u32::from(service.instances)).take(most);
            let addresses: Vec<_> = instances
                .map(|instance| (service.version << INSTANCE_BITS | instance).to_be_bytes())
                .collect();
            // An instance's address serves as its weight and port too.
            let data = addresses.iter().map(|address| match qtype {
                rtype::A => address.to_vec(),
                _ => [&[0, 1][..], &address[..2], &address[2..], &[0]].concat(),
            });
            let data: Vec<_> = data.collect();
            let records: Vec<_> = data.iter().map(|data| (qtype, &data[..])).collect();
            fixture::write_reply(&mut reply, query, 0, ttl, &records);
            fixture::write_record(&mut reply, rtype::SOA, ttl, &soa);
            reply[9] = 1;
            if qtype == rtype::SRV {
                for address in &addresses {
                    fixture::write_record(&mut reply, rtype::A, ttl, address);
                }
                reply[10..12].copy_from_slice(&(addresses.len() as u16).to_be_bytes());
            }
        }
        reply
    }
}

fn name_of(query: &[u8]) -> String {
    let (name, _) = Question::split(Query::parse(query).unwrap().question);
    wire::labels(name)
        .map(|label| str::from_utf8(label).unwrap())
        .collect::<Vec<_>>()
        .join(".")
}
