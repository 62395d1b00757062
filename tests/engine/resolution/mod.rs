//! The engine resolves names as a plain reference does, in random mixes of zones, aliases, records, overrides, access
//! lists, fallbacks and chains.

mod network;
mod reference;

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use dnsgate::{
    engine::{Client, Engine},
    policy::{
        AccessList, DomainName, FixedRecords, Policy, RecordSet, RoundResult, Routes, ZoneKind,
    },
};
use hickory_proto::{
    op::{Message, Query, ResponseCode},
    rr::{
        Name, RData, Record, RecordType,
        rdata::{CNAME, SOA, TXT},
    },
};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use self::{
    network::{Entry, Network, ZoneModel, is_within},
    reference::Expected,
};
use crate::{
    fixture::{self, backend_address},
    names::insider,
};

const SEEDS: u64 = 400;
const QUERIES: usize = 60;
/// Each must have decided this many of the answers, or the test proves little.
const RULES: [&str; 15] = [
    "closed zone",
    "override",
    "override in another spelling",
    "other address type",
    "CNAME beside an override",
    "record",
    "wildcard",
    "wildcard after NXDOMAIN",
    "denial outside the zones",
    "fallback",
    "fallback under an alias",
    "repair",
    "target in no zone",
    "CNAME alone",
    "failure after a CNAME",
];
const LEAST_USES: usize = 20;

#[test]
fn every_link_is_resolved_in_the_one_order() {
    let mut uses = BTreeMap::<&str, usize>::new();
    for seed in 0..SEEDS {
        let rng = &mut StdRng::seed_from_u64(seed);
        let network = Network::random(rng);
        let mut gateway = ModelGateway::new(&network, seed);
        for _ in 0..QUERIES {
            let name = network.names.choose(rng).unwrap();
            let qtype = *[
                RecordType::A,
                RecordType::A,
                RecordType::AAAA,
                RecordType::TXT,
            ]
            .choose(rng)
            .unwrap();
            let is_insider = rng.random();
            let client = if is_insider {
                insider()
            } else {
                fixture::client(0)
            };
            let reply = gateway.ask(name, qtype, &client);
            let Some(expected) = network.resolve(name, qtype, is_insider) else {
                continue;
            };
            assert!(
                agrees(&reply, &expected),
                "seed {seed}, {name} {qtype}, insider {is_insider}:\n{reply}\n{expected:#?}\n{network:?}"
            );
            for rule in expected.rules {
                *uses.entry(rule).or_default() += 1;
            }
        }
    }
    for rule in RULES {
        assert!(uses.get(rule) >= Some(&LEAST_USES), "{rule}: {uses:?}");
    }
}

#[test]
fn questions_that_are_asked_in_turn_are_each_rotated() {
    let entry = |name: &str, rtype, value: &str| Entry {
        name: name.into(),
        rtype,
        value: value.into(),
    };
    let network = Network {
        zones: Vec::new(),
        records: vec![
            entry("*.test", RecordType::A, "192.0.2.1, 192.0.2.2"),
            entry("*.test", RecordType::AAAA, "2001:db8::1, 2001:db8::2"),
        ],
        overrides: Vec::new(),
        names: Vec::new(),
    };
    let mut gateway = ModelGateway::new(&network, 0);
    let questions = [
        ("a.test.", RecordType::A),
        ("a.test.", RecordType::AAAA),
        ("b.test.", RecordType::A),
        ("b.test.", RecordType::AAAA),
    ];
    let mut firsts = || {
        questions.map(|(name, qtype)| {
            gateway.ask(name, qtype, &fixture::client(0)).answers[0]
                .data
                .clone()
        })
    };
    for (first, second) in firsts().into_iter().zip(firsts()) {
        assert_ne!(first, second);
    }
}

fn agrees(reply: &Message, expected: &Expected) -> bool {
    let entry = |record: &Record| Entry {
        name: record.name.to_ascii(),
        rtype: record.record_type(),
        value: record.data.to_string(),
    };
    let is_usable_denial = match (&expected.denial, &reply.authorities[..]) {
        (None, _) => true,
        (Some(denial), [soa]) => {
            let owner = soa.name.to_ascii();
            // A backend may name any owner for a name that it was asked as the client spelled it.
            let fits = denial.top == "."
                || is_within(&denial.name, &owner) && is_within(&owner, denial.top);
            fits && soa.ttl <= denial.longest_ttl
        }
        (Some(_), _) => false,
    };
    reply.metadata.response_code == expected.rcode
        && reply
            .answers
            .iter()
            .map(entry)
            .eq(expected.answers.iter().cloned())
        && is_usable_denial
}

/// The engine, before one backend for each zone of a network.
struct ModelGateway<'a> {
    network: &'a Network,
    engine: Engine,
    now: Instant,
}

impl<'a> ModelGateway<'a> {
    fn new(network: &'a Network, seed: u64) -> Self {
        let now = Instant::now();
        Self {
            network,
            engine: fixture::engine(policy(network), seed, now),
            now,
        }
    }

    fn ask(&mut self, qname: &str, qtype: RecordType, client: &Client) -> Message {
        let mut query = Message::query();
        query.add_query(Query::query(name(qname), qtype));
        query.edns.insert(Default::default()).set_max_payload(4096);
        self.engine
            .handle_query(&query.to_vec().unwrap(), client, self.now);
        loop {
            self.now += Duration::from_micros(100);
            let outbox = &mut self.engine.outbox;
            let reply = outbox
                .replies
                .iter()
                .next()
                .map(|(_, reply)| Message::from_vec(reply).unwrap());
            let sent: Vec<_> = outbox
                .datagrams
                .iter()
                .map(|(to, query)| (*to, query.to_vec()))
                .collect();
            let fetches = std::mem::take(&mut outbox.fetches);
            let rounds = std::mem::take(&mut outbox.rounds);
            outbox.clear();
            let backend_reply = |address, query: &[u8]| {
                let position = (0..)
                    .find(|&position| backend_address(position) == address)
                    .unwrap();
                respond(&self.network.zones[position], query)
            };
            for (to, query) in &sent {
                self.engine
                    .handle_reply(to.socket, &backend_reply(to.address, query), self.now);
            }
            for fetch in &fetches {
                self.engine.handle_fetched(
                    fetch.attempt,
                    Ok(&backend_reply(fetch.address, &fetch.query)),
                    self.now,
                );
            }
            for round in &rounds {
                let result = RoundResult {
                    zone: round.zone.clone(),
                    backend: round.backend,
                    started: self.now,
                    passed: true,
                };
                self.engine.handle_round(&result, self.now);
            }
            if let Some(reply) = reply {
                return reply;
            }
            if sent.is_empty() && fetches.is_empty() && rounds.is_empty() {
                self.now = self.now.max(
                    self.engine
                        .next_timeout()
                        .expect("a query waits for nothing"),
                );
                self.engine.handle_timeout(self.now);
            }
        }
    }
}

fn name(text: &str) -> Name {
    Name::from_ascii(text).unwrap()
}

fn policy(network: &Network) -> Policy {
    let mut policy = fixture::policy();
    let template = policy.zones.remove(0);
    for (position, model) in network.zones.iter().enumerate() {
        let mut zone = template.clone();
        zone.name = model.name.parse().unwrap();
        zone.kind = if model.is_consul {
            ZoneKind::Consul
        } else {
            ZoneKind::Dns
        };
        zone.datacenter = Some(
            if model.name == "dc2.consul." {
                "dc2"
            } else {
                "dc1"
            }
            .into(),
        );
        zone.aliases = model
            .alias
            .iter()
            .map(|alias| alias.parse().unwrap())
            .collect();
        zone.allow = model
            .is_closed
            .then(|| AccessList::new(&[insider().peer.ip().into()]));
        zone.fallback = model
            .fallback
            .map(|other| network.zones[other].name.parse().unwrap());
        zone.backends.truncate(1);
        zone.backends[0].address = backend_address(position);
        policy.zones.push(zone);
    }
    let set = |Entry { name, rtype, value }: &Entry| {
        let (name, rtype) = (
            DomainName::parse_any(name).unwrap(),
            rtype.to_string().parse().unwrap(),
        );
        RecordSet::parse(name, rtype, &[value], Duration::from_secs(5)).unwrap()
    };
    policy.fixed = FixedRecords::new(network.records.iter().map(set));
    let routes = Routes::new(&policy.zones);
    for entry in &network.overrides {
        policy.fixed.add_override(&set(entry), None, &routes);
    }
    policy
}

/// A backend follows CNAMEs through its own data, whatever the gateway would make of their targets.
fn respond(zone: &ZoneModel, query: &[u8]) -> Vec<u8> {
    let mut reply = Message::from_vec(query).unwrap().into_response();
    let (mut link, qtype) = (
        reply.queries[0].name.to_ascii(),
        reply.queries[0].query_type,
    );
    // The gateway asks for a datacenter's servers, to learn whether that datacenter exists.
    let asks_for_servers = link.starts_with("consul.service.");
    reply.metadata.response_code = loop {
        let entry = match zone.data.get(&link) {
            _ if zone.is_down => break ResponseCode::ServFail,
            Some(entry) if [qtype, RecordType::CNAME].contains(&entry.rtype) => entry,
            other => {
                let owner = name(if zone.is_consul { "consul." } else { zone.name });
                let soa = SOA::new(owner.clone(), owner.clone(), 1, 1, 1, 1, zone.negative_ttl);
                reply.add_authority(Record::from_rdata(
                    owner,
                    zone.negative_ttl,
                    RData::SOA(soa),
                ));
                break if other.is_some() || asks_for_servers {
                    ResponseCode::NoError
                } else {
                    ResponseCode::NXDomain
                };
            }
        };
        let data = match entry.rtype {
            RecordType::A => RData::A(entry.value.parse().unwrap()),
            RecordType::TXT => {
                RData::TXT(TXT::try_new([entry.value.as_bytes()].into_iter()).unwrap())
            }
            _ => RData::CNAME(CNAME(name(&entry.value))),
        };
        reply.add_answer(Record::from_rdata(name(&link), 30, data));
        let goes_on = entry.rtype == RecordType::CNAME
            && (zone.is_recursive || is_within(&entry.value, zone.name));
        let is_loop = reply
            .answers
            .iter()
            .any(|record| record.name.to_ascii() == entry.value);
        if !goes_on || is_loop {
            break ResponseCode::NoError;
        }
        link.clone_from(&entry.value);
    };
    reply.to_vec().unwrap()
}
