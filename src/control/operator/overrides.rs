//! Answers that an operator gives by hand, for a while.

use std::{collections::HashSet, fmt, time::Duration};

use serde::{Deserialize, Serialize};

use super::{Receipt, Term};
use crate::{
    config::Config,
    policy::{DomainName, FixedRecords, FixedType, RecordSet},
    text::printable,
};

/// Each change copies and saves the whole list. More than this belongs in `[[records]]`.
const MAX_OVERRIDES: usize = 1000;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Written", into = "Written")]
pub struct Override {
    pub records: RecordSet,
    /// As the operator typed them.
    values: Vec<String>,
    pub term: Term,
}

/// An override in the file and in `status`.
#[derive(Serialize, Deserialize)]
struct Written {
    name: DomainName,
    #[serde(rename = "type")]
    rtype: FixedType,
    values: Vec<String>,
    ttl_seconds: u32,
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
            term,
        })
    }

    /// On one line, and harmless in a log or a terminal.
    pub fn values_text(&self) -> String {
        printable(&self.values.join(", "))
    }

    fn is_for(&self, name: &DomainName, rtype: Option<FixedType>) -> bool {
        self.records.name() == name && rtype.is_none_or(|rtype| rtype == self.records.rtype())
    }
}

impl TryFrom<Written> for Override {
    type Error = String;

    fn try_from(
        Written {
            name,
            rtype,
            values,
            ttl_seconds,
            term,
        }: Written,
    ) -> Result<Self, String> {
        Self::new(
            name,
            rtype,
            values,
            Duration::from_secs(ttl_seconds.into()),
            term,
        )
    }
}

impl From<Override> for Written {
    fn from(
        Override {
            records,
            values,
            term,
        }: Override,
    ) -> Self {
        Self {
            name: records.name().clone(),
            rtype: records.rtype(),
            values,
            ttl_seconds: records.ttl(),
            term,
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

/// Replaces an override of the same name and type.
pub(super) fn set(
    overrides: &mut Vec<Override>,
    new: Override,
    config: &Config,
) -> Result<Receipt, String> {
    let (name, rtype) = (new.records.name(), new.records.rtype());
    check_zone(name, config)?;
    overrides.retain(|old| !old.is_for(name, Some(rtype)));
    let mut other_types = overrides
        .iter()
        .filter(|old| old.is_for(name, None))
        .map(|old| old.records.rtype());
    // RFC 1034 section 3.6.2.
    if let Some(other) =
        other_types.find(|&other| other == FixedType::Cname || rtype == FixedType::Cname)
    {
        return Err(format!(
            "{name} has an override of type {other}, and a CNAME can have no other record beside it; \
             run `dnsgate override remove {name}` first"
        ));
    }
    if overrides.len() >= MAX_OVERRIDES {
        return Err(format!(
            "{MAX_OVERRIDES} overrides are in force; remove some, or use [[records]]"
        ));
    }
    let receipt = Receipt::of(format!("set the {new}"));
    let name = name.clone();
    overrides.push(new);
    let mut fixed = FixedRecords::new(config.record_sets());
    fixed.add_overrides(overrides.iter().map(|it| it.records.clone()));
    check_chain(&name, &fixed)?;
    Ok(receipt)
}

fn check_chain(start: &DomainName, fixed: &FixedRecords) -> Result<(), String> {
    let target = |name: &DomainName| {
        fixed
            .get(name.wire())?
            .sets
            .iter()
            .find_map(RecordSet::target)
    };
    let mut seen = HashSet::new();
    match std::iter::successors(Some(start.clone()), target).find(|name| !seen.insert(name.clone()))
    {
        Some(name) => Err(format!(
            "the CNAME of {start} leads back to {name}; point it elsewhere"
        )),
        None => Ok(()),
    }
}

/// A name that the gateway is never asked for is a typing mistake.
fn check_zone(name: &DomainName, config: &Config) -> Result<(), String> {
    let suffixes = config
        .zones
        .iter()
        .flat_map(|zone| zone.aliases.iter().chain([&zone.name]));
    let is_fixed = config
        .records
        .iter()
        .any(|record| record.name.as_ref() == Some(name));
    if is_fixed || suffixes.clone().any(|suffix| suffix.covers(name)) {
        return Ok(());
    }
    let listed: Vec<_> = suffixes.map(DomainName::as_str).collect();
    Err(format!(
        "{name} is in no zone; the zones are {}",
        listed.join(", ")
    ))
}

pub(super) fn remove(
    overrides: &mut Vec<Override>,
    name: &DomainName,
    rtype: Option<FixedType>,
) -> Result<Receipt, String> {
    let removed = overrides.extract_if(.., |old| old.is_for(name, rtype));
    let done: Vec<_> = removed
        .map(|old| format!("removed the override {name} {}", old.records.rtype()))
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
