//! What stands between a name and its zone's backends: an alias, a fixed record, an allow list or a fallback.

use std::net::IpAddr;

use super::{Finding, Trace};
use crate::{
    config::{Config, ZoneConfig},
    policy::{
        AccessList, DomainName, FixedAnswer, FixedContent, FixedOrigin, FixedRecords, Policy,
        Routes,
    },
    text::{name_text, printable},
    wire,
};

pub struct NameRoute<'a> {
    /// In wire form and lower case, and in the zone's own spelling.
    pub name: Vec<u8>,
    pub zone: Option<&'a ZoneConfig>,
    alias: Option<DomainName>,
    /// The answer that the gateway gives without asking the zone.
    fixed: Option<FixedAnswer<'a>>,
    /// The answer that it gives if Consul denies the name.
    wildcard: Option<FixedAnswer<'a>>,
    /// The gateway has an override, a record or a zone at or below the name.
    is_known_to_exist: bool,
    fallback: Option<&'a ZoneConfig>,
}

impl<'a> NameRoute<'a> {
    pub fn of(
        name: &[u8],
        qtype: u16,
        config: &'a Config,
        policy: &'a Policy,
    ) -> Result<Self, String> {
        let routes = Routes::new(&policy.zones);
        let route = routes
            .route(name)
            .map_err(|_| "under its zone's own suffix the name is over 255 bytes")?;
        // By name, since a reload may have come between the two.
        let zone_named = |name: &DomainName| config.zones.iter().find(|zone| zone.name == *name);
        let zone = route
            .zone
            .and_then(|zone| zone_named(&policy.zones[zone.position].name));
        Ok(Self {
            name: route.zone_spelling().to_vec(),
            zone,
            alias: route.alias.map(|alias| alias.name.clone()),
            fixed: policy.fixed.answer(&route, qtype),
            wildcard: policy.fixed.answer_after_nxdomain(&route, qtype),
            is_known_to_exist: policy.fixed.is_known_to_exist(&route, &routes),
            fallback: zone.and_then(|zone| zone_named(zone.fallback.as_ref()?)),
        })
    }

    /// The gateway's own answer, given what the zone's backends say.
    fn fixed_in_use(&self, trace: &Trace) -> Option<FixedAnswer<'a>> {
        match self.fixed {
            None if is_denied(trace) => self.wildcard,
            fixed => fixed,
        }
    }

    pub fn is_fixed(&self, trace: &Trace) -> bool {
        self.fixed_in_use(trace).is_some()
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
            .filter(|_| !is_answered && !is_last_good && !self.is_fixed(trace))
    }

    /// Whether the gateway's answer is meant to differ from the backends'.
    pub fn changes_answer(&self, trace: &Trace) -> bool {
        let is_cname = |record: &String| record.starts_with("CNAME ");
        self.alias.is_some()
            || self.is_fixed(trace)
            || self.fallback_in_use(trace).is_some()
            || self.is_known_to_exist && is_denied(trace)
            || trace
                .consensus()
                .is_some_and(|answer| answer.records.iter().any(is_cname))
    }

    pub fn findings(&self, trace: &Trace, client: IpAddr) -> Vec<Finding> {
        let mut findings = Vec::new();
        if let Some(alias) = &self.alias {
            let name = name_text(wire::labels(&self.name));
            findings.push(Finding::note(format!(
                "{alias} is an alias, so the name stands for {name}."
            )));
        }
        if let Some(fixed) = self.fixed_in_use(trace) {
            findings.push(fixed_finding(fixed));
        } else if self.is_known_to_exist && is_denied(trace) {
            findings.push(Finding::note(
                "The gateway has records or zones at or below this name, so it gives no NXDOMAIN for it.",
            ));
        }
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
            .filter(|zone| self.fixed.is_none() || FixedRecords::are_guarded_by(&zone.name));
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

fn is_denied(trace: &Trace) -> bool {
    trace
        .consensus()
        .is_some_and(|answer| answer.rcode == "NXDOMAIN" && answer.records.is_empty())
}

fn fixed_finding(fixed: FixedAnswer<'_>) -> Finding {
    let mut records = String::from("with no record of this type");
    if let FixedContent::Records { set, .. } = fixed.content
        && let [first, rest @ ..] = &set.data()[..]
    {
        records = format!(
            "{} {} {}",
            set.name(),
            set.rtype(),
            printable(&first.to_string())
        );
        if !rest.is_empty() {
            records += &format!(" and {} more", rest.len());
        }
    }
    match fixed.origin {
        FixedOrigin::Record => {
            Finding::note(format!("The gateway answers from [[records]] ({records})."))
        }
        FixedOrigin::Override => Finding::warning(format!(
            "An override answers this name ({records}), whatever the backends say."
        ))
        .remedy(
            "dnsgate override list shows when it ends, and dnsgate override remove ends it now",
        ),
    }
}
