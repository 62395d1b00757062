//! The truth: what each name was at each moment.

use std::{collections::HashMap, time::Instant};

/// One state of a name.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Service {
    /// Counts the name's changes.
    pub version: u32,
    /// With none, the name does not exist.
    pub instances: u16,
}

#[derive(Default)]
pub struct Catalog {
    changes: HashMap<String, Vec<(Instant, Service)>>,
}

/// More addresses than a relay's 4,096 bytes hold.
pub const MANY: u16 = 300;

impl Catalog {
    /// The plain spelling of a name. Every instance has every tag but those that begin with `missing`, and the agents
    /// do not know the label `dc`.
    pub fn service_of(name: &str) -> String {
        let labels: Vec<_> = name.split('.').collect();
        let service = match labels[..] {
            [.., "dc1", "dc", "consul"] => "missing",
            [tag, _, "service", ..] if tag.starts_with("missing") => "missing",
            [first, second, ..] if second.starts_with('_') => first.trim_start_matches('_'),
            [.., service, "service", "consul"] | [.., service, "service", "dc1", "consul"] => {
                service
            }
            _ => return name.into(),
        };
        format!("{service}.service.consul")
    }

    /// A name's first label says how it begins: `missing`, `large`, or with one instance.
    fn original(name: &str) -> Service {
        let instances = [("missing", 0), ("large", MANY)]
            .iter()
            .find(|(label, _)| name.starts_with(label));
        Service {
            version: 0,
            instances: instances.map_or(1, |&(_, instances)| instances),
        }
    }

    /// Names that begin with `kept` have a TTL of 2 s, and all others Consul's default.
    pub fn ttl(name: &str) -> u32 {
        if name.starts_with("kept") { 2 } else { 0 }
    }

    /// A name that begins with `cname` leads to `web0` in the other zone, and one with `cycle` to its twin there.
    pub fn cname_target(name: &str) -> Option<String> {
        let other_zone = if name.ends_with(".consul") {
            "example"
        } else {
            "service.consul"
        };
        let target = [("cname", "web0"), ("cycle", "cycle")]
            .iter()
            .find(|(label, _)| name.starts_with(label))?
            .1;
        Some(format!("{target}.{other_zone}"))
    }

    pub fn change(&mut self, name: &str, instances: u16, now: Instant) {
        let version = self.at(name, now).version + 1;
        self.changes
            .entry(name.into())
            .or_default()
            .push((now, Service { version, instances }));
    }

    fn changes(&self, name: &str) -> &[(Instant, Service)] {
        self.changes
            .get(&Self::service_of(name))
            .map_or(&[], Vec::as_slice)
    }

    pub fn at(&self, name: &str, time: Instant) -> Service {
        let latest = self.changes(name).iter().rfind(|(at, _)| *at <= time);
        latest.map_or(Self::original(&Self::service_of(name)), |&(_, service)| {
            service
        })
    }

    /// When that version stopped being the truth.
    pub fn replaced(&self, name: &str, version: u32) -> Option<Instant> {
        self.changes(name).get(version as usize).map(|&(at, _)| at)
    }

    pub fn was_absent_since(&self, name: &str, then: Instant) -> bool {
        let later = self
            .changes(name)
            .iter()
            .filter(|(at, _)| *at >= then)
            .map(|&(_, service)| service);
        later
            .chain([self.at(name, then)])
            .any(|service| service.instances == 0)
    }

    /// How many changes there had been by then.
    pub fn changes_until(&self, time: Instant) -> u64 {
        self.changes
            .values()
            .flatten()
            .filter(|&&(at, _)| at <= time)
            .count() as u64
    }
}
