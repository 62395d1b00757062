//! What stands between a name and its zone's backends: an alias, a fixed record, an allow list or a fallback.

use std::net::IpAddr;

use super::{AnswerSummary, Finding, Trace};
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
    /// The name in wire form and lower case, and in the zone's own spelling.
    pub name: Vec<u8>,
    pub zone: Option<&'a ZoneConfig>,
    alias: Option<DomainName>,
    /// The answer that the gateway gives without asking the zone.
    fixed: Option<FixedAnswer<'a>>,
    /// The answer that the gateway gives if Consul denies the name.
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
        // Zones are matched by name, since a reload may have come between reading `config` and `policy`.
        let zone_named = |name: &DomainName| config.zones.iter().find(|zone| zone.name == *name);
        let zone = match &route.zone {
            Some(routed) => zone_named(&policy.zones[routed.position].name),
            None => None,
        };
        let fallback = match zone {
            Some(ZoneConfig {
                fallback: Some(name),
                ..
            }) => zone_named(name),
            _ => None,
        };
        Ok(Self {
            name: route.zone_spelling().to_vec(),
            zone,
            alias: route.alias.map(|alias| alias.name.clone()),
            fixed: policy.fixed.answer(&route, qtype),
            wildcard: policy.fixed.answer_after_nxdomain(&route, qtype),
            is_known_to_exist: policy.fixed.is_known_to_exist(&route, &routes),
            fallback,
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

    /// The zone that answers in place of the name's own, given what that zone's backends say.
    pub fn fallback_in_use(&self, trace: &Trace) -> Option<&'a ZoneConfig> {
        let is_answered = trace.consensus().is_some_and(AnswerSummary::is_noerror);
        let has_last_good = matches!(&trace.stored, Some(stored) if stored.answer.is_noerror());
        if is_answered || has_last_good || self.is_fixed(trace) {
            return None;
        }
        self.fallback
    }

    /// Whether the gateway's answer is meant to differ from the backends'.
    pub fn changes_answer(&self, trace: &Trace) -> bool {
        let has_cname = trace
            .consensus()
            .is_some_and(|answer| answer.cname_count() > 0);
        self.alias.is_some()
            || self.is_fixed(trace)
            || self.fallback_in_use(trace).is_some()
            || self.is_known_to_exist && is_denied(trace)
            || has_cname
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
        if let Some(zone) = self.zone
            && let Some(fallback) = fallback
        {
            let text = format!(
                "Zone {} has no answer, so the name goes to its fallback, zone {}.",
                zone.name, fallback.name
            );
            findings.push(Finding::note(text));
        }
        if let Some(zone) = self.zone
            && (self.fixed.is_none() || FixedRecords::are_guarded_by(&zone.name))
        {
            findings.extend(outside_allow_list(zone, client));
        }
        if let Some(fallback) = fallback {
            findings.extend(outside_allow_list(fallback, client));
        }
        findings
    }
}

fn outside_allow_list(zone: &ZoneConfig, client: IpAddr) -> Option<Finding> {
    if AccessList::new(zone.allow.as_deref()?).contains(client) {
        return None;
    }
    let text = format!(
        "The client {client} is outside the allow list of zone {}.",
        zone.name
    );
    Some(
        Finding::problem(text)
            .remedy("add its network to that zone's allow, or trace with --client"),
    )
}

/// Whether the backends say that the name itself does not exist. With records, NXDOMAIN is about a CNAME's target.
fn is_denied(trace: &Trace) -> bool {
    trace
        .consensus()
        .is_some_and(|answer| answer.is_nxdomain() && answer.records.is_empty())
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
