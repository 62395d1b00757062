//! Answers that an operator gives by hand, for a while.

use std::{collections::HashSet, fmt, time::Duration};

use serde::{Deserialize, Serialize};

use super::{Receipt, Term, spellings};
use crate::{
    policy::{DomainName, FixedContent, FixedRecords, FixedType, Policy, RecordSet, Routes},
    text::printable,
    wire::rtype,
};

/// Each change copies and saves the whole list. More than this belongs in `[[records]]`.
const MAX_OVERRIDES: usize = 1000;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "WrittenOverride", into = "WrittenOverride")]
pub struct Override {
    pub records: RecordSet,
    /// As the operator typed them.
    values: Vec<String>,
    /// The local datacenter when the override was set. After a restart in an outage, Consul cannot say.
    datacenter: Option<String>,
    pub term: Term,
}

/// An override in the file and in `status`.
#[derive(Serialize, Deserialize)]
struct WrittenOverride {
    #[serde(deserialize_with = "DomainName::deserialize_any")]
    name: DomainName,
    #[serde(rename = "type")]
    rtype: FixedType,
    values: Vec<String>,
    ttl_seconds: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    datacenter: Option<String>,
    #[serde(flatten)]
    term: Term,
}

impl Override {
    pub(super) fn new(
        name: DomainName,
        rtype: FixedType,
        values: Vec<String>,
        ttl: Duration,
        term: Term,
    ) -> Result<Self, String> {
        if term.until.is_none() {
            return Err(format!("the override of {name} has no end"));
        }
        let records =
            RecordSet::parse(name, rtype, &values, ttl).map_err(|error| error.to_string())?;
        Ok(Self {
            records,
            values,
            datacenter: None,
            term,
        })
    }

    /// On one line, and harmless in a log or a terminal.
    pub fn values_text(&self) -> String {
        printable(&self.values.join(", "))
    }

    pub(super) fn add_to(&self, fixed: &mut FixedRecords, routes: &Routes) {
        fixed.add_override(&self.records, self.datacenter.as_deref(), routes);
    }

    /// Whether `name` is one of the spellings that this override pins.
    fn pins(&self, name: &DomainName, routes: &Routes) -> bool {
        let own = routes.canonical_names(self.records.name(), self.datacenter.as_deref());
        let given = routes.canonical_names(name, self.datacenter.as_deref());
        self.records.name() == name || given.iter().any(|name| own.contains(name))
    }
}

impl TryFrom<WrittenOverride> for Override {
    type Error = String;

    fn try_from(written: WrittenOverride) -> Result<Self, String> {
        let ttl = Duration::from_secs(written.ttl_seconds.into());
        let mut entry = Self::new(
            written.name,
            written.rtype,
            written.values,
            ttl,
            written.term,
        )?;
        entry.datacenter = written.datacenter;
        Ok(entry)
    }
}

impl From<Override> for WrittenOverride {
    fn from(entry: Override) -> Self {
        Self {
            name: entry.records.name().clone(),
            rtype: entry.records.rtype(),
            values: entry.values,
            ttl_seconds: entry.records.ttl(),
            datacenter: entry.datacenter,
            term: entry.term,
        }
    }
}

impl fmt::Display for Override {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "override {} {} {} {}",
            self.records.name(),
            self.records.rtype(),
            self.values_text(),
            self.term
        )
    }
}

/// Replaces an override of the same type and name, in any spelling. `policy` has no overrides in it.
pub(super) fn set(
    overrides: &mut Vec<Override>,
    mut new: Override,
    policy: &Policy,
) -> Result<Receipt, String> {
    let routes = Routes::new(&policy.zones);
    let (name, rtype) = (new.records.name().clone(), new.records.rtype());
    check_name(&name, policy, &routes)?;
    let mut receipt = Receipt::of(format!("set the {new}"));
    if let Some(zone) = spellings::local_zone(&name, &routes) {
        new.datacenter.clone_from(&policy.zones[zone].datacenter);
        if new.datacenter.is_none() {
            receipt.warnings.push(
                "Consul has not said which datacenter is the local one, so the name with it and the name without it \
                 need an override each"
                    .into(),
            );
        }
    }

    overrides.retain(|old| !(old.records.rtype() == rtype && old.pins(&name, &routes)));
    let is_in_the_way =
        |old: &&Override| old.records.rtype().excludes(rtype) && old.pins(&name, &routes);
    if let Some(other) = overrides.iter().find(is_in_the_way) {
        return Err(format!(
            "{name} has an override of type {}, and a CNAME can have no other record beside it; \
             run `dnsgate override remove {name}` first",
            other.records.rtype()
        ));
    }
    if overrides.len() >= MAX_OVERRIDES {
        return Err(format!(
            "{MAX_OVERRIDES} overrides are in force; remove some, or use [[records]]"
        ));
    }
    overrides.push(new);

    let mut fixed = policy.fixed.clone();
    for entry in overrides {
        entry.add_to(&mut fixed, &routes);
    }
    check_chain(&name, &fixed, &routes)?;
    Ok(receipt)
}

/// Refuses a chain of fixed CNAMEs that loops.
fn check_chain(start: &DomainName, fixed: &FixedRecords, routes: &Routes) -> Result<(), String> {
    let target_of = |name: &DomainName| {
        let route = routes.route(name.wire()).ok()?;
        let FixedContent::Records {
            set,
            in_zone_spelling,
        } = fixed.answer(&route, rtype::CNAME)?.content
        else {
            return None;
        };
        let target = set.target()?;
        match route.alias {
            Some(alias) if in_zone_spelling => Some(DomainName::from_wire(
                &alias.renaming().apply(target.wire())?,
            )),
            _ => Some(target),
        }
    };
    let mut seen = HashSet::new();
    for name in std::iter::successors(Some(start.clone()), target_of) {
        if !seen.insert(name.clone()) {
            return Err(format!(
                "the CNAME of {start} leads back to {name}; point it elsewhere"
            ));
        }
    }
    Ok(())
}

/// A name that the gateway is never asked for is a typing mistake.
fn check_name(name: &DomainName, policy: &Policy, routes: &Routes) -> Result<(), String> {
    if name.wildcard_parent().is_some() {
        return Err(format!(
            "an override is for one name, and {name} is a wildcard; put that in [[records]]"
        ));
    }
    let Ok(route) = routes.route(name.wire()) else {
        return Err(format!(
            "under its zone's own suffix, {name} is over 255 bytes"
        ));
    };
    if route.zone.is_some() || policy.fixed.answer(&route, rtype::A).is_some() {
        return Ok(());
    }
    let suffixes = policy
        .zones
        .iter()
        .flat_map(|zone| zone.aliases.iter().chain([&zone.name]));
    let listed: Vec<_> = suffixes.map(DomainName::as_str).collect();
    Err(format!(
        "{name} is in no zone; the zones are {}",
        listed.join(", ")
    ))
}

/// Takes any spelling of the name.
pub(super) fn remove(
    overrides: &mut Vec<Override>,
    name: &DomainName,
    rtype: Option<FixedType>,
    policy: &Policy,
) -> Result<Receipt, String> {
    let routes = Routes::new(&policy.zones);
    let is_meant = |old: &mut Override| {
        rtype.is_none_or(|rtype| rtype == old.records.rtype()) && old.pins(name, &routes)
    };
    let done: Vec<_> = overrides
        .extract_if(.., is_meant)
        .map(|old| {
            format!(
                "removed the override {} {}",
                old.records.name(),
                old.records.rtype()
            )
        })
        .collect();
    if done.is_empty() {
        let of_type = rtype
            .map(|rtype| format!(" of type {rtype}"))
            .unwrap_or_default();
        return Err(format!(
            "{name} has no override{of_type}; `dnsgate override list` shows those in force"
        ));
    }
    Ok(Receipt {
        done,
        warnings: Vec::new(),
    })
}
