//! What stands between a name and its zone's backends: an alias, a fixed record, an allow list or a fallback.

use std::net::IpAddr;

use super::{Finding, Trace};
use crate::{
    config::{Config, ZoneConfig},
    policy::{AccessList, DomainName, FixedName, FixedOrigin, FixedRecords, Routes},
    text::name_text,
    wire,
};

pub struct NameRoute<'a> {
    /// In wire form and lower case, and in the zone's own spelling.
    pub name: Vec<u8>,
    pub zone: Option<&'a ZoneConfig>,
    alias: Option<DomainName>,
    fixed: Option<FixedName>,
    fallback: Option<&'a ZoneConfig>,
}

impl<'a> NameRoute<'a> {
    pub fn of(name: Vec<u8>, config: &'a Config, fixed: &FixedRecords) -> Result<Self, String> {
        let routes = Routes::new(
            config
                .zones
                .iter()
                .map(|zone| (&zone.name, &zone.aliases[..])),
        );
        let route = routes
            .route(&name, fixed)
            .map_err(|_| "under its zone's own suffix the name is over 255 bytes")?;
        let zone = route.zone.map(|position| &config.zones[position]);
        let fallback = zone.and_then(|zone| routes.zone_named(zone.fallback.as_ref()?));
        let (alias, name) = route.alias.map_or((None, name), |(alias, name)| {
            (Some(alias.name.clone()), name.to_vec())
        });
        Ok(Self {
            name,
            zone,
            alias,
            fixed: route.fixed.cloned(),
            fallback: fallback.map(|at| &config.zones[at]),
        })
    }

    pub fn is_fixed(&self) -> bool {
        self.fixed.is_some()
    }

    /// The zone that answers in this one's place, given what its backends say.
    pub fn fallback_in_use(&self, trace: &Trace) -> Option<&'a ZoneConfig> {
        let is_answered = trace
            .consensus()
            .is_some_and(|answer| answer.rcode == "NOERROR");
        let is_last_good = trace
            .stored
            .as_ref()
            .is_some_and(|stored| stored.answer.rcode == "NOERROR");
        self.fallback
            .filter(|_| !is_answered && !is_last_good && !self.is_fixed())
    }

    /// Whether the gateway's answer is meant to differ from the backends'.
    pub fn changes_answer(&self, trace: &Trace) -> bool {
        self.alias.is_some() || self.is_fixed() || self.fallback_in_use(trace).is_some()
    }

    pub fn findings(&self, trace: &Trace, client: IpAddr) -> Vec<Finding> {
        let mut findings = Vec::new();
        if let Some(alias) = &self.alias {
            let name = name_text(wire::labels(&self.name));
            findings.push(Finding::note(format!(
                "{alias} is an alias, so the name stands for {name}."
            )));
        }
        findings.extend(self.fixed.as_ref().map(fixed_finding));
        let fallback = self.fallback_in_use(trace);
        if let Some((zone, fallback)) = self.zone.zip(fallback) {
            let text = format!(
                "Zone {} has no answer, so the name goes to its fallback, zone {}.",
                zone.name, fallback.name
            );
            findings.push(Finding::note(text));
        }
        let guard = self
            .zone
            .filter(|zone| !self.is_fixed() || FixedRecords::are_guarded_by(&zone.name));
        for zone in guard.into_iter().chain(fallback) {
            if zone
                .allow
                .as_deref()
                .is_some_and(|allow| !AccessList::new(allow).contains(client))
            {
                let finding = Finding::problem(format!(
                    "The client {client} is outside the allow list of zone {}.",
                    zone.name
                ));
                findings.push(
                    finding.remedy("add its network to that zone's allow, or trace with --client"),
                );
            }
        }
        findings
    }
}

fn fixed_finding(fixed: &FixedName) -> Finding {
    let records = fixed.sets.iter().flat_map(|set| {
        set.data()
            .iter()
            .map(move |data| format!("{} {data}", set.rtype()))
    });
    let records = records
        .map(|record| record.escape_debug().to_string())
        .collect::<Vec<_>>();
    let first = records.first().map_or("", String::as_str);
    let more = if records.len() > 1 {
        format!(" and {} more", records.len() - 1)
    } else {
        String::new()
    };
    match fixed.origin {
        FixedOrigin::Record => Finding::note(format!(
            "The name is in [[records]] ({first}{more}), so no backend is asked."
        )),
        FixedOrigin::Override => Finding::warning(format!(
            "An override answers this name ({first}{more}), whatever the backends say."
        ))
        .remedy(
            "dnsgate override list shows when it ends, and dnsgate override remove ends it now",
        ),
    }
}
