//! The order of resolution as the manual gives it: one link at a time, on text, with no cache and no short cut.

use hickory_proto::{op::ResponseCode, rr::RecordType};

use super::network::{Entry, Network, is_consuls_label, is_within};

/// The gateway follows as many.
const LONGEST_CHAIN: usize = 8;

#[derive(Debug, Default)]
pub struct Expected {
    pub rcode: ResponseCode,
    pub answers: Vec<Entry>,
    /// For a denial that ends in a zone.
    pub denial: Option<ExpectedDenial>,
    /// The rules that made it, so that the test can tell that each was tried.
    pub rules: Vec<&'static str>,
}

#[derive(Debug)]
pub struct ExpectedDenial {
    pub name: String,
    /// The SOA's owner lies between this and the name.
    pub top: &'static str,
    pub longest_ttl: u32,
}

/// What one link comes to.
enum Found {
    /// With the zone that gave it, if one did.
    Record(Entry, Option<usize>),
    NoData,
    NxDomain,
    Failure,
    Refused,
}

/// Where a name leads.
struct Place {
    zone: Option<usize>,
    /// The alias, and the name of its zone.
    alias: Option<(&'static str, &'static str)>,
    /// The name in its zone's spelling.
    own: String,
}

impl Place {
    fn for_client(&self, entry: &Entry) -> Entry {
        let mut entry = entry.clone();
        if let Some((alias, zone)) = self.alias
            && entry.rtype == RecordType::CNAME
            && is_within(&entry.value, zone)
        {
            entry.value = replace_suffix(&entry.value, zone, alias);
        }
        entry
    }
}

fn replace_suffix(name: &str, old: &str, new: &str) -> String {
    format!("{}{new}", name.strip_suffix(old).unwrap())
}

fn parent(name: &str) -> Option<&str> {
    match name.split_once('.')? {
        ("", _) => None,
        (_, "") => Some("."),
        (_, parent) => Some(parent),
    }
}

fn answers(entry: &Entry, qtype: RecordType) -> bool {
    entry.rtype == qtype || entry.rtype == RecordType::CNAME
}

struct Resolver<'a> {
    network: &'a Network,
    qtype: RecordType,
    is_insider: bool,
    expected: Expected,
}

impl Network {
    /// `None` if the chain is a loop, or nearly as long.
    pub fn resolve(&self, name: &str, qtype: RecordType, is_insider: bool) -> Option<Expected> {
        let mut resolver = Resolver {
            network: self,
            qtype,
            is_insider,
            expected: Expected::default(),
        };
        resolver.chain(name)?;
        Some(resolver.expected)
    }

    /// The newest first.
    pub fn overrides_of(&self, name: &str) -> Vec<&Entry> {
        let is_same =
            |entry: &&Entry| self.plain_spelling(&entry.name) == self.plain_spelling(name);
        self.overrides.iter().rev().filter(is_same).collect()
    }

    fn place(&self, name: &str) -> Place {
        // The zones are listed with the most specific first.
        let zone_of = |name: &str| {
            self.zones
                .iter()
                .position(|zone| is_within(name, zone.name))
        };
        let mut aliases = self
            .zones
            .iter()
            .filter_map(|zone| Some((zone.alias?, zone.name)));
        let alias = aliases.find(|(alias, _)| is_within(name, alias));
        let own = alias.map_or(name.to_owned(), |(alias, zone)| {
            replace_suffix(name, alias, zone)
        });
        Place {
            zone: zone_of(&own),
            alias,
            own,
        }
    }

    fn plain_spelling(&self, name: &str) -> String {
        let Place { zone, own, .. } = self.place(name);
        if !zone.is_some_and(|zone| self.zones[zone].is_consul) {
            return own;
        }
        own.replace("_a._t.", "t.a.")
            .replace(".dc1.dc.", ".")
            .replace(".dc1.", ".")
    }

    fn has_record_within(&self, name: &str) -> bool {
        self.records
            .iter()
            .any(|record| is_within(&record.name, name))
    }

    fn has_fixed_within(&self, name: &str) -> bool {
        let plain = self.plain_spelling(name);
        self.has_record_within(name)
            || self.has_record_within(&self.place(name).own)
            || self
                .overrides
                .iter()
                .any(|entry| is_within(&self.plain_spelling(&entry.name), &plain))
    }

    fn has_zone_below(&self, name: &str) -> bool {
        let mut suffixes = self
            .zones
            .iter()
            .flat_map(|zone| zone.alias.into_iter().chain([zone.name]));
        suffixes.any(|suffix| suffix != name && is_within(suffix, name))
    }
}

impl Resolver<'_> {
    fn chain(&mut self, name: &str) -> Option<()> {
        let mut name = name.to_owned();
        // The backend that gave the last CNAME, and the alias under which it did.
        let mut source = None;
        while self.expected.answers.len() < LONGEST_CHAIN {
            self.expected.denial = None;
            let found = self.link(&name, &mut source);
            self.expected.rcode = match found {
                Found::Record(entry, _) => {
                    let next = (entry.rtype == RecordType::CNAME).then(|| entry.value.clone());
                    self.expected.answers.push(Entry { name, ..entry });
                    self.expected.denial = None;
                    let Some(next) = next else { return Some(()) };
                    name = next;
                    continue;
                }
                Found::NoData => ResponseCode::NoError,
                Found::NxDomain => ResponseCode::NXDomain,
                Found::Refused if self.expected.answers.is_empty() => ResponseCode::Refused,
                Found::Refused => self.by("CNAME alone", ResponseCode::NoError),
                Found::Failure => {
                    if !self.expected.answers.is_empty() {
                        self.expected.rules.push("failure after a CNAME");
                    }
                    (self.expected.answers, self.expected.denial) = (Vec::new(), None);
                    ResponseCode::ServFail
                }
            };
            return Some(());
        }
        None
    }

    fn by<T>(&mut self, rule: &'static str, result: T) -> T {
        self.expected.rules.push(rule);
        result
    }

    fn link(&mut self, name: &str, source: &mut Option<(usize, Place)>) -> Found {
        let place = self.network.place(name);
        let fixed = self.before_zone(name, &place);
        if let Some(zone) = place.zone
            && !self.may_use(zone)
            && (fixed.is_none() || self.network.zones[zone].name != ".")
        {
            return self.by("closed zone", Found::Refused);
        }
        let earlier = source.take();
        let found = match (fixed, place.zone, earlier) {
            (Some(fixed), ..) => fixed,
            (None, Some(zone), _) => self.in_zones(name, &place, zone),
            (None, None, Some((zone, under))) if self.network.zones[zone].is_recursive => {
                let found = self.by("target in no zone", self.ask(zone, name, &under));
                *source = Some((zone, under));
                return found;
            }
            (None, None, _) => Found::Refused,
        };
        match found {
            Found::Record(entry, _)
                if entry.rtype == RecordType::CNAME
                    && self
                        .network
                        .overrides_of(name)
                        .iter()
                        .any(|set| set.rtype != RecordType::CNAME) =>
            {
                self.by("CNAME beside an override", Found::NoData)
            }
            Found::Record(entry, Some(zone)) => {
                *source = Some((zone, self.place_in(zone, name)));
                Found::Record(entry, Some(zone))
            }
            other => other,
        }
    }

    fn may_use(&self, zone: usize) -> bool {
        self.is_insider || !self.network.zones[zone].is_closed
    }

    fn before_zone(&mut self, name: &str, place: &Place) -> Option<Found> {
        let network = self.network;
        let overrides = network.overrides_of(name);
        if let Some(entry) = overrides.iter().find(|entry| answers(entry, self.qtype)) {
            let rule = if entry.name == name {
                "override"
            } else {
                "override in another spelling"
            };
            return Some(self.by(rule, Found::Record(place.for_client(entry), None)));
        }
        if self.qtype == RecordType::AAAA
            && overrides.iter().any(|entry| entry.rtype == RecordType::A)
        {
            return Some(self.by("other address type", Found::NoData));
        }
        if let Some(found) = self.records_at(name, &place.own, place) {
            return Some(self.by("record", found));
        }
        let is_consul = place.zone.is_some_and(|zone| network.zones[zone].is_consul);
        if !is_consul && let Some(found) = self.wildcard(name, place) {
            return Some(self.by("wildcard", found));
        }
        let is_claimed =
            network
                .records
                .iter()
                .any(|record| match record.name.strip_prefix("*.") {
                    Some("") => true,
                    Some(top) => is_within(name, top),
                    None => record.rtype == RecordType::NS && is_within(name, &record.name),
                });
        if place.zone.is_none() && (is_claimed || !overrides.is_empty()) {
            let found = if network.has_fixed_within(name) {
                Found::NoData
            } else {
                Found::NxDomain
            };
            return Some(self.by("denial outside the zones", found));
        }
        None
    }

    fn records_at(&self, name: &str, own: &str, place: &Place) -> Option<Found> {
        for spelling in [name, own] {
            let mut records = self
                .network
                .records
                .iter()
                .filter(|record| record.name == spelling);
            if let Some(record) = records.clone().find(|record| answers(record, self.qtype)) {
                let record = if spelling == name {
                    record.clone()
                } else {
                    place.for_client(record)
                };
                return Some(Found::Record(record, None));
            }
            if records.any(|record| record.rtype != RecordType::NS) {
                return Some(Found::NoData);
            }
        }
        None
    }

    fn wildcard(&self, name: &str, place: &Place) -> Option<Found> {
        let network = self.network;
        let zone = place.zone.map_or(".", |zone| network.zones[zone].name);
        let alias = place.alias.map_or(".", |(alias, _)| alias);
        let (mut above, mut own) = (name, &place.own[..]);
        while !network.has_record_within(above) && !network.has_record_within(own) {
            (above, own) = (parent(above)?, parent(own)?);
        }
        if above == name || !is_within(above, alias) || !is_within(own, zone) {
            return None;
        }
        let star = |parent: &str| format!("*.{}", parent.trim_start_matches('.'));
        self.records_at(&star(above), &star(own), place)
    }

    /// A resolver that stands in for another zone is asked the client's name.
    fn place_in(&self, zone: usize, name: &str) -> Place {
        let place = self.network.place(name);
        if place.zone == Some(zone) || self.network.zones[zone].is_consul {
            return place;
        }
        Place {
            zone: Some(zone),
            alias: None,
            own: name.to_owned(),
        }
    }

    fn in_zones(&mut self, name: &str, place: &Place, first: usize) -> Found {
        let network = self.network;
        let mut exists = network.has_fixed_within(name)
            || network.has_zone_below(name)
            || network.has_zone_below(&place.own);
        let mut longest_ttl = u32::MAX;
        let mut zone = first;
        loop {
            let (model, asked) = (&network.zones[zone], self.place_in(zone, name));
            let found = self.ask(zone, &asked.own, &asked);
            longest_ttl = longest_ttl.min(if model.is_down { 0 } else { model.negative_ttl });
            let top = match place.alias {
                Some((alias, _)) => alias,
                None if zone != first => network.zones[first].name,
                None => ".",
            };
            self.expected.denial = Some(ExpectedDenial {
                name: name.to_owned(),
                top,
                longest_ttl,
            });
            match found {
                Found::NxDomain => {
                    if zone == first
                        && let Some(found) = self.wildcard(name, place)
                    {
                        self.expected.denial = None;
                        return self.by("wildcard after NXDOMAIN", found);
                    }
                    exists |= model.is_consul && is_consuls_label(&asked.own);
                }
                Found::Failure => {}
                answered => return answered,
            }
            match (model.fallback.filter(|&next| self.may_use(next)), found) {
                (Some(next), _) if place.alias.is_some() => {
                    zone = self.by("fallback under an alias", next)
                }
                (Some(next), _) => zone = self.by("fallback", next),
                (None, Found::NxDomain) if exists => return self.by("repair", Found::NoData),
                (None, found) => return found,
            }
        }
    }

    fn ask(&self, zone: usize, name: &str, place: &Place) -> Found {
        let model = &self.network.zones[zone];
        match model.data.get(name) {
            _ if model.is_down => Found::Failure,
            Some(entry) if answers(entry, self.qtype) => {
                Found::Record(place.for_client(entry), Some(zone))
            }
            Some(_) => Found::NoData,
            None => Found::NxDomain,
        }
    }
}
