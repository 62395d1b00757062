//! An engine with no sockets, and hand-made packets for it. The benchmarks use this too.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use dnsgate::{
    backend::{Health, Verdict},
    config::Config,
    control::worker_policy,
    engine::{Client, Engine, Shared, SocketKey, Transport},
    policy::{DomainName, Policy, Watch, WatchedServer},
    wire::{HEADER_LEN, Query, rtype},
};
use rand::{SeedableRng, rngs::StdRng};

pub fn backend_address(index: usize) -> SocketAddr {
    ([127, 0, 0, 1 + index as u8], 8600).into()
}

/// The default settings, with three good backends.
pub fn policy() -> Policy {
    let mut policy = worker_policy::build(&Config::default(), &[]);
    policy.zones[0].backends = (0..3)
        .map(|index| Verdict::new(backend_address(index), Health::Good))
        .collect();
    policy
}

pub fn engine(policy: Policy, seed: u64, now: Instant) -> Engine {
    let mut rng = StdRng::seed_from_u64(seed);
    let shared = Shared::new(now, &mut rng);
    Engine::new(Arc::new(policy), &shared, &mut rng, now)
}

pub fn client(channel: u64) -> Client {
    Client {
        peer: ([127, 0, 0, 1], 40_000).into(),
        local: [127, 0, 0, 1].into(),
        local_port: 53,
        transport: Transport::Udp,
        channel,
    }
}

pub fn wire_name(name: &str) -> Vec<u8> {
    name.parse::<DomainName>().unwrap().wire().to_vec()
}

/// An A query without EDNS.
pub fn query(id: u16, name: &str) -> Vec<u8> {
    [
        &id.to_be_bytes()[..],
        &[1, 0, 0, 1, 0, 0, 0, 0, 0, 0],
        &wire_name(name),
        &[0, 1, 0, 1],
    ]
    .concat()
}

/// Appends a reply to `query` with these records, each a type and its data, owned by the name asked. An SOA comes alone.
pub fn write_reply(out: &mut Vec<u8>, query: &[u8], rcode: u8, ttl: u32, records: &[(u16, &[u8])]) {
    out.extend_from_slice(&query[..2]);
    let authorities = u16::from(matches!(records, [(rtype::SOA, _)]));
    out.extend_from_slice(&[0x85, rcode]);
    out.extend(
        [1, records.len() as u16 - authorities, authorities, 0]
            .into_iter()
            .flat_map(u16::to_be_bytes),
    );
    out.extend_from_slice(Query::parse(query).unwrap().question);
    for (rtype, data) in records {
        write_record(out, *rtype, ttl, data);
    }
}

/// Appends a record that is owned by the name asked.
pub fn write_record(out: &mut Vec<u8>, rtype: u16, ttl: u32, data: &[u8]) {
    out.extend_from_slice(&[0xc0, HEADER_LEN as u8, 0, rtype as u8, 0, 1]);
    out.extend_from_slice(&ttl.to_be_bytes());
    out.extend_from_slice(&(data.len() as u16).to_be_bytes());
    out.extend_from_slice(data);
}

/// An engine whose backends answer at once, and which reuses all its own buffers.
pub struct Loopback {
    engine: Engine,
    now: Instant,
    ttl: u32,
    replies: Vec<u8>,
    sockets: Vec<(SocketKey, usize)>,
}

impl Loopback {
    pub fn new(policy: Policy, ttl: u32) -> Self {
        let now = Instant::now();
        Self {
            engine: engine(policy, 1, now),
            now,
            ttl,
            replies: Vec::new(),
            sockets: Vec::new(),
        }
    }

    /// Has the whole catalog watched on the first backend, for good.
    pub fn watched(mut self) -> Self {
        let server = WatchedServer {
            address: backend_address(0),
            alive_since: self.now,
            alive_until: self.now + Duration::from_secs(3600),
            still_since: Some(self.now),
        };
        let watch = Watch {
            datacenter: "dc1".into(),
            max_age: Duration::from_secs(3600),
            servers: vec![server],
            catalog_woke: None,
        };
        let zone = self.engine.policy().zones[0].name.clone();
        self.engine.set_watch(&zone, Some(Arc::new(watch)));
        self
    }

    /// How many queries have gone upstream.
    pub fn flights(&self) -> u64 {
        let zones = self.engine.stats(self.now).zones;
        zones.values().map(|zone| zone.counters.flights).sum()
    }

    /// Takes one batch of queries through a worker's two turns, and returns how many were answered.
    pub fn exchange(&mut self, queries: &[Vec<u8>]) -> usize {
        self.now += Duration::from_micros(100);
        for query in queries {
            self.engine.handle_query(query, &client(0), self.now);
        }
        self.engine.next_timeout();
        self.replies.clear();
        for (upstream, query) in self.engine.outbox.datagrams.iter() {
            write_reply(
                &mut self.replies,
                query,
                0,
                self.ttl,
                &[(1, &[10, 0, 0, 1]), (1, &[10, 0, 0, 2])],
            );
            self.sockets.push((upstream.socket, self.replies.len()));
        }
        self.now += Duration::from_micros(100);
        let mut start = 0;
        for (socket, end) in self.sockets.drain(..) {
            self.engine
                .handle_reply(socket, &self.replies[start..end], self.now);
            start = end;
        }
        self.engine.next_timeout();
        let answered = self
            .engine
            .outbox
            .replies
            .iter()
            .filter(|(_, reply)| reply[7] == 2)
            .count();
        self.engine.outbox.clear();
        answered
    }
}
