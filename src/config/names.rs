//! Rules for aliases, fallbacks and fixed records, which tie names to one another.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Deserializer, de};

use super::{
    Config, RecordConfig,
    problem::{KeyPath, Problem},
};
use crate::{
    policy::{DomainName, FixedType, JoinedSets, RecordError, RecordSet},
    wire,
};

impl Config {
    /// A set for each `[[records]]` table. Loading has refused any table that is invalid.
    pub fn record_sets(&self) -> impl Iterator<Item = RecordSet> {
        self.records
            .iter()
            .filter_map(|record| record.parse()?.ok())
    }
}

impl RecordConfig {
    /// `None` if the table has no name.
    fn parse(&self) -> Option<Result<RecordSet, RecordError>> {
        Some(RecordSet::parse(
            self.name.clone()?,
            self.r#type,
            &self.values,
            self.ttl,
        ))
    }
}

/// Unlike the name of a zone, that of a record may hold any character.
pub(super) fn record_name<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<DomainName>, D::Error> {
    let Some(text) = Option::<String>::deserialize(deserializer)? else {
        return Ok(None);
    };
    let name = DomainName::parse_any(&text).map_err(de::Error::custom)?;
    Ok(Some(name))
}

pub(super) fn conflicts(config: &Config) -> Vec<Problem> {
    let mut problems = Vec::new();
    check_suffixes(config, &mut problems);
    check_fallbacks(config, &mut problems);
    check_records(config, &mut problems);
    problems
}

fn key(table: &str, index: usize, name: &str) -> KeyPath {
    KeyPath::dotted(table).child(index).child(name)
}

/// A suffix leads to one zone, whether as its name or as an alias.
fn check_suffixes(config: &Config, problems: &mut Vec<Problem>) {
    let mut taken = HashMap::<&DomainName, KeyPath>::new();
    for (index, zone) in config.zones.iter().enumerate() {
        let at = key("zones", index, "name");
        if let Some(other) = taken.insert(&zone.name, at.clone()) {
            let advice = "an earlier zone has this name; rename this one, or list all the backends in one zone";
            problems.push(
                Problem::new(at, advice)
                    .with_text(&zone.name)
                    .against(other),
            );
        }
    }
    for (index, zone) in config.zones.iter().enumerate() {
        for (position, alias) in zone.aliases.iter().enumerate() {
            let at = key("zones", index, "aliases").child(position);
            let refuse = |advice| Problem::new(at.clone(), advice).with_text(alias);
            if alias.is_root() || zone.name.is_root() {
                problems.push(refuse(
                    "an alias stands for a suffix, and \".\" is none; remove it",
                ));
            } else if let Some(other) = taken.insert(alias, at.clone()) {
                problems.push(
                    refuse("a zone or an alias has this name already; remove one").against(other),
                );
            }
        }
    }
}

fn check_fallbacks(config: &Config, problems: &mut Vec<Problem>) {
    let indexes: HashMap<_, _> = config
        .zones
        .iter()
        .enumerate()
        .map(|(index, zone)| (&zone.name, index))
        .collect();
    let mut links = Vec::new();
    for (index, zone) in config.zones.iter().enumerate() {
        let Some(fallback) = &zone.fallback else {
            continue;
        };
        links.push((zone.name.clone(), fallback.clone()));
        if !indexes.contains_key(fallback) {
            let advice =
                "no zone has this name; write the name of another [[zones]] table, or add one";
            problems
                .push(Problem::new(key("zones", index, "fallback"), advice).with_text(fallback));
        }
    }
    for cycle in cycles(&links) {
        let advice = format!(
            "the fallbacks form a cycle, {}; remove one",
            show_cycle(&cycle)
        );
        problems.push(Problem::new(
            key("zones", indexes[cycle[0]], "fallback"),
            advice,
        ));
    }
}

fn check_records(config: &Config, problems: &mut Vec<Problem>) {
    let mut joined = JoinedSets::default();
    let mut first_tables = HashMap::<DomainName, usize>::new();
    let mut links = Vec::new();
    for (index, record) in config.records.iter().enumerate() {
        let at = |name| key("records", index, name);
        let set = match read_record(record, index) {
            Ok(set) => set,
            Err(problem) => {
                problems.push(problem);
                continue;
            }
        };
        let name = set.name().clone();
        if let Some(target) = set.target() {
            links.push((name.clone(), target));
        }
        let first = *first_tables.entry(name.clone()).or_insert(index);
        if let Some(advice) = wildcard_fault(&set) {
            problems.push(Problem::new(at("name"), advice).with_text(name));
        } else if let Err(error) = joined.add(set) {
            let problem = Problem::new(at("name"), error.to_string()).with_text(name);
            problems.push(problem.against(key("records", first, "name")));
        }
    }
    for cycle in cycles(&links) {
        let advice = format!(
            "the CNAMEs form a cycle, {}; point one elsewhere",
            show_cycle(&cycle)
        );
        problems.push(Problem::new(
            key("records", first_tables[cycle[0]], "values"),
            advice,
        ));
    }
}

/// The records of the table at `index`, or what is wrong with that table by itself.
fn read_record(record: &RecordConfig, index: usize) -> Result<RecordSet, Problem> {
    let at = |name| key("records", index, name);
    match record.parse() {
        Some(Ok(set)) => Ok(set),
        Some(Err(RecordError::BadValue {
            index,
            value,
            rtype,
            advice,
        })) => {
            let advice = format!("not valid for the type {rtype}; {advice}");
            Err(Problem::new(at("values").child(index), advice).with_text(value))
        }
        Some(Err(error)) => Err(Problem::new(at("values"), error.to_string())),
        None => Err(Problem::new(
            at("name"),
            "a record needs a name, such as \"db.service.consul\"",
        )),
    }
}

fn wildcard_fault(set: &RecordSet) -> Option<&'static str> {
    let parent = set.name().wildcard_parent();
    let literal_part = parent.unwrap_or(set.name().wire());
    if wire::labels(literal_part).any(|label| label.contains(&b'*')) {
        return Some("a wildcard is a whole first label, as in \"*.apps.example.com\"");
    }
    // RFC 4592 section 4.2.
    if parent.is_some() && set.rtype() == FixedType::Ns {
        return Some("a wildcard cannot have NS records; give them to the name that is delegated");
    }
    None
}

/// Each cycle among `links`, which lead from a name to its fallback or its CNAME's target.
///
/// The walk from each name stops at the first name that any walk has visited. If that name is on the walk's own path,
/// the rest of the path is a cycle. So each cycle is found once.
fn cycles(links: &[(DomainName, DomainName)]) -> Vec<Vec<&DomainName>> {
    let next: HashMap<_, _> = links.iter().map(|(from, to)| (from, to)).collect();
    let (mut visited, mut found) = (HashSet::new(), Vec::new());
    for (start, _) in links {
        let chain = std::iter::successors(Some(start), |name| next.get(name).copied());
        let mut path: Vec<_> = chain.take_while(|&name| visited.insert(name)).collect();
        let after_last = path.last().and_then(|last| next.get(last));
        if let Some(entry) = path.iter().position(|name| Some(name) == after_last) {
            found.push(path.split_off(entry));
        }
    }
    found
}

fn show_cycle(cycle: &[&DomainName]) -> String {
    /// Enough names to recognise a cycle by, on one line.
    const SHOWN: usize = 8;
    let names = cycle.iter().cycle().take(SHOWN.min(cycle.len() + 1));
    names
        .map(|name| format!("\"{name}\""))
        .collect::<Vec<_>>()
        .join(" -> ")
}
