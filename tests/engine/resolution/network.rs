//! A random network's names, as plain text: its zones and what their backends hold, its records and its overrides.

use std::collections::BTreeMap;

use hickory_proto::rr::RecordType;
use rand::{RngExt, rngs::StdRng, seq::IndexedRandom};

/// Names have a trailing dot.
#[derive(Debug)]
pub struct Network {
    pub zones: Vec<ZoneModel>,
    pub records: Vec<Entry>,
    /// In the order in which they were set.
    pub overrides: Vec<Entry>,
    /// Every name that is in use, and some that are not.
    pub names: Vec<String>,
}

#[derive(Debug)]
pub struct ZoneModel {
    pub name: &'static str,
    pub is_consul: bool,
    pub alias: Option<&'static str>,
    /// To all but insiders.
    pub is_closed: bool,
    pub fallback: Option<usize>,
    pub is_down: bool,
    /// The backend follows CNAMEs out of its zone too, as Consul does with recursors.
    pub is_recursive: bool,
    pub negative_ttl: u32,
    /// Every backend has its own idea of every name, so an answer shows where it came from.
    pub data: BTreeMap<String, Entry>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Entry {
    pub name: String,
    pub rtype: RecordType,
    pub value: String,
}

/// Each with the alias that it may have. The backends of `consul` are in `dc1`.
const ZONES: [(&str, Option<&str>); 4] = [
    ("dc2.consul.", Some("east.test.")),
    ("consul.", Some("sd.corp.test.")),
    ("corp.test.", Some("intra.test.")),
    (".", None),
];

pub fn is_within(name: &str, ancestor: &str) -> bool {
    ancestor == "." || name == ancestor || name.ends_with(&format!(".{ancestor}"))
}

/// Whether it is one of the labels of Consul's grammar, for which Consul says NXDOMAIN.
pub fn is_consuls_label(name: &str) -> bool {
    [
        "consul.",
        "service.consul.",
        "dc2.consul.",
        "service.dc2.consul.",
    ]
    .contains(&name)
}

impl Network {
    pub fn random(rng: &mut StdRng) -> Self {
        let mut network = Self {
            zones: Vec::new(),
            records: Vec::new(),
            overrides: Vec::new(),
            names: all_names(),
        };
        for (name, alias) in ZONES {
            if rng.random_bool(0.75) {
                network.zones.push(network.random_zone(name, alias, rng));
            }
        }
        let zones = network.zones.len();
        for (position, zone) in network.zones.iter_mut().enumerate() {
            if position + 1 < zones && rng.random_bool(0.4) {
                zone.fallback = Some(rng.random_range(position + 1..zones));
            }
        }
        let types = [
            RecordType::A,
            RecordType::A,
            RecordType::TXT,
            RecordType::CNAME,
            RecordType::CNAME,
            RecordType::NS,
        ];
        for _ in 0..rng.random_range(0..8) {
            let mut name = network.names.choose(rng).unwrap().clone();
            let rtype = *types.choose(rng).unwrap();
            if rtype != RecordType::NS && rng.random_bool(0.3) {
                name = format!("*.{}", name.split_once('.').unwrap().1);
            }
            let record = network.random_entry(name, rtype, rng);
            if !network
                .records
                .iter()
                .any(|other| other.name == record.name && clash(other, &record))
            {
                network.records.push(record);
            }
        }
        for _ in 0..rng.random_range(0..4) {
            let name = network.names.choose(rng).unwrap().clone();
            let new = network.random_entry(name, *types[..4].choose(rng).unwrap(), rng);
            let others = network.overrides_of(&new.name);
            if others
                .iter()
                .all(|other| other.rtype == new.rtype || !clash(other, &new))
            {
                network.overrides.push(new);
            }
        }
        network
    }

    fn random_zone(
        &self,
        name: &'static str,
        alias: Option<&'static str>,
        rng: &mut StdRng,
    ) -> ZoneModel {
        let is_consul = name.ends_with("consul.");
        let mut data = BTreeMap::new();
        for name in &self.names {
            if rng.random_bool(0.6) && !(is_consul && is_consuls_label(name)) {
                let rtype = [RecordType::A, RecordType::TXT, RecordType::CNAME]
                    .choose(rng)
                    .unwrap();
                data.insert(name.clone(), self.random_entry(name.clone(), *rtype, rng));
            }
        }
        ZoneModel {
            name,
            is_consul,
            alias: alias.filter(|_| rng.random_bool(0.7)),
            is_closed: rng.random_bool(0.25),
            fallback: None,
            is_down: rng.random_bool(0.12),
            is_recursive: rng.random(),
            negative_ttl: *[0, 60, 3600].choose(rng).unwrap(),
            data,
        }
    }

    fn random_entry(&self, name: String, rtype: RecordType, rng: &mut StdRng) -> Entry {
        let [a, b, c]: [u8; 3] = rng.random();
        let value = match rtype {
            RecordType::A => format!("10.{a}.{b}.{c}"),
            RecordType::TXT => format!("text-{a}-{b}-{c}"),
            _ => self.names.choose(rng).unwrap().clone(),
        };
        Entry { name, rtype, value }
    }
}

fn clash(one: &Entry, other: &Entry) -> bool {
    one.rtype == other.rtype || [one.rtype, other.rtype].contains(&RecordType::CNAME)
}

fn all_names() -> Vec<String> {
    let lookups = ["", "service.", "a.service.", "b.service.", "t.a.service."];
    let other_spellings = ["a.service.dc1.", "t.a.service.dc1.dc.", "_a._t.service."];
    let hosts = ["", "a.", "b.", "t.a."];
    let mut names = vec!["test.".to_owned()];
    for (prefixes, suffixes) in [
        (
            &lookups[..],
            &["consul.", "sd.corp.test.", "dc2.consul.", "east.test."][..],
        ),
        (&other_spellings, &["consul.", "sd.corp.test."]),
        (&["a.service.dc2."], &["sd.corp.test."]),
        (&hosts, &["corp.test.", "intra.test.", "other.test."]),
    ] {
        for suffix in suffixes {
            names.extend(prefixes.iter().map(|prefix| format!("{prefix}{suffix}")));
        }
    }
    names
}
