//! What the answers mean, in an operator's words.

use std::time::Duration;

use super::{Answer, BackendTrace, Inquiry, Trace};
use crate::{
    backend::{BackendReport, BackendState},
    config::ZoneConfig,
    control::{discovery::DatacenterReport, health::ZoneReport},
    firewall::TableState,
    observe::{Finding, Severity, Snapshot},
    policy::{AccessList, NeverStale, consul_name::ConsulName},
    text::{counted, name_text},
};

/// The verdict, then what bears on it.
pub(super) fn of_answers(
    trace: &Trace,
    inquiry: &Inquiry,
    reports: &[ZoneReport],
    catalog: Option<Finding>,
) -> Vec<Finding> {
    let mut findings = vec![verdict(trace)];
    let allow = AccessList::new(&inquiry.config.server.allow);
    if let Some(client) = inquiry
        .question
        .client
        .filter(|&client| !allow.contains(client))
    {
        let finding = Finding::problem(format!("The client {client} is outside server.allow."));
        findings.push(finding.remedy("add its network to server.allow, and run dnsgate reload"));
    }
    let route = &inquiry.route;
    findings.extend(route.findings(trace, inquiry.client()));
    if route.is_fixed(trace) {
        return findings;
    }
    let report_of = |zone: Option<&ZoneConfig>| {
        reports
            .iter()
            .find(|it| zone.is_some_and(|zone| zone.name == it.name))
    };
    let Some(report) = report_of(route.zone) else {
        let zones: Vec<_> = inquiry
            .config
            .zones
            .iter()
            .map(|zone| zone.name.as_str())
            .collect();
        let finding = Finding::problem(format!(
            "The name is in no zone. The zones are: {}.",
            zones.join(", ")
        ));
        findings.push(finding.remedy("give the name in full, or add a [[zones]] entry for it"));
        return findings;
    };
    if let Some(zone) = route.zone
        && NeverStale::new(&zone.never_stale).covers(&route.name, zone.name.wire())
    {
        findings.push(Finding::note(
            "The zone's never_stale lists this name, so it gets no last good answer: in an outage it fails.",
        ));
    }
    if report.backends.is_empty() {
        findings.push(Finding::problem(format!(
            "Zone {} has no backend.",
            report.name
        )));
    }
    // The catalog's finding names a datacenter that is down, if that bears on this name.
    let outages: Vec<_> = report
        .datacenters
        .iter()
        .filter_map(DatacenterReport::outage_note)
        .collect();
    findings.extend(
        report
            .notes
            .iter()
            .filter(|note| !outages.contains(note))
            .map(Finding::warning),
    );
    findings.extend(unhealthy(&report.backends));
    findings.extend(of_drains(report));
    findings.extend(slow_datacenter(trace, report, inquiry));
    if let Some(fallback) = route.fallback_in_use(trace) {
        findings.extend(
            report_of(Some(fallback))
                .into_iter()
                .flat_map(|report| unhealthy(&report.backends)),
        );
        return findings;
    }
    let explained = catalog
        .as_ref()
        .is_some_and(|finding| finding.severity == Severity::Problem);
    findings.extend(catalog);
    findings.extend(among_good_backends(trace, explained));
    findings.extend(against_gateway(trace));
    findings.extend(
        trace
            .stored
            .as_ref()
            .filter(|stored| stored.watched)
            .map(|_| Finding::note("The stored answer is a watched one: it is reused until Consul's catalog changes.")),
    );
    findings
}

fn verdict(trace: &Trace) -> Finding {
    let Trace { name, qtype, .. } = trace;
    let Some(answer) = &trace.gateway.answer else {
        let why = trace.gateway.error.as_deref().unwrap_or_default();
        return Finding::problem(format!("The gateway does not answer ({why})."))
            .remedy("start or restart it; systemctl status dnsgate says why it stopped");
    };
    let records = counted(answer.records.len(), "record");
    if answer.rcode != "NOERROR" {
        Finding::problem(format!(
            "{name} does not resolve: the gateway answers {}.",
            answer.rcode
        ))
    } else if answer.records.is_empty() {
        Finding::warning(format!("{name} exists, but has no {qtype} record."))
            .remedy("ask for another type")
    } else if answer.is_stale() {
        let text = format!(
            "{name} resolves only from the last good answer ({records}), because the backends fail."
        );
        Finding::warning(text)
    } else if qtype != "CNAME"
        && qtype != "ANY"
        && answer
            .records
            .iter()
            .all(|record| record.starts_with("CNAME "))
    {
        Finding::warning(format!("{name} is a CNAME whose target was not resolved, and Cloud DNS does not follow it."))
            .remedy("add a zone that covers the target and admits the client, give Consul recursors, or register an address instead")
    } else {
        Finding::note(format!(
            "{name} resolves: the gateway answers with {records}."
        ))
    }
}

/// One finding for each distinct reason.
fn unhealthy(backends: &[BackendReport]) -> Vec<Finding> {
    let any_usable = backends.iter().any(|backend| backend.health.is_usable());
    let mut groups: Vec<(&BackendReport, Vec<String>)> = Vec::new();
    for backend in backends
        .iter()
        .filter(|backend| backend.state() != BackendState::Good)
    {
        match groups
            .iter_mut()
            .find(|(first, _)| (first.state(), &first.reason) == (backend.state(), &backend.reason))
        {
            Some((_, addresses)) => addresses.push(backend.address.to_string()),
            None => groups.push((backend, vec![backend.address.to_string()])),
        }
    }
    let finding = |(first, addresses): (&BackendReport, Vec<String>)| {
        let each = if addresses.len() == 1 { "" } else { "Each of " };
        let mut finding = Finding::of_backend(&format!("{each}{}", addresses.join(", ")), first);
        finding.text.push('.');
        finding.severity = if any_usable {
            Severity::Warning
        } else {
            Severity::Problem
        };
        finding
    };
    groups.into_iter().map(finding).collect()
}

/// Every backend took long over a name of another datacenter, although it answers its probe at once.
fn slow_datacenter(trace: &Trace, report: &ZoneReport, inquiry: &Inquiry) -> Option<Finding> {
    let name = ConsulName::parse(&inquiry.route.name, report.name.wire())?;
    let datacenter = name_text([name.datacenter()?].into_iter());
    let delay = |(traced, backend): (&BackendTrace, &BackendReport)| {
        traced.exchange.answer.as_ref()?;
        Some(
            Duration::from_secs_f64(traced.exchange.seconds).saturating_sub(backend.probe_latency?),
        )
    };
    let least = trace
        .backends
        .iter()
        .zip(&report.backends)
        .filter_map(delay)
        .min()?;
    let is_local = report.datacenter.as_ref() == Some(&datacenter);
    if is_local || least < DatacenterReport::SLOW {
        return None;
    }
    let text = format!(
        "Datacenter {datacenter} is slow: its answer took {} ms more than a local one.",
        least.as_millis()
    );
    Some(Finding::warning(text).remedy("check the network to it, and the load on its servers"))
}

/// What the probes cannot see: trouble with this name alone.
fn among_good_backends(trace: &Trace, explained: bool) -> Option<Finding> {
    let good = || {
        trace
            .backends
            .iter()
            .filter(|backend| backend.state == BackendState::Good)
    };
    let Some(consensus) = trace.consensus().filter(|answer| answer.is_definite()) else {
        let finding = Finding::problem(
            "Backends that pass their probe fail for this name, so the fault is with the name.",
        );
        let remedy = "check its datacenter or prepared query; Consul also fails an unknown PTR; read an agent's log";
        return good()
            .next()
            .filter(|_| !explained)
            .map(|_| finding.remedy(remedy));
    };
    let agrees = |backend: &BackendTrace| {
        backend
            .exchange
            .answer
            .as_ref()
            .is_some_and(|a| a.agrees_with(consensus))
    };
    let odd: Vec<_> = good()
        .filter(|backend| !agrees(backend))
        .map(|backend| backend.address.to_string())
        .collect();
    (!odd.is_empty()).then(|| {
        Finding::warning(format!(
            "The backends disagree, though their probes pass. The odd ones out: {}.",
            odd.join(", ")
        ))
        .remedy("if it lasts, compare their ACL tokens, their dns_config, and the cluster that each has joined")
    })
}

fn against_gateway(trace: &Trace) -> Option<Finding> {
    let (answer, consensus) = (trace.gateway.answer.as_ref()?, trace.consensus()?);
    let from_store = |stored: &Answer| stored.agrees_with(answer) && !answer.agrees_with(consensus);
    let stored = trace
        .stored
        .as_ref()
        .filter(|stored| stored.fresh && from_store(&stored.answer))?;
    let text = format!(
        "The gateway's answer was stored {:.0} s ago, and the backends' has changed since.",
        stored.age_seconds
    );
    Some(Finding::warning(text).remedy(if stored.watched {
        "trace it again: a change shows within a second, or one to ACLs within watch_max_age"
    } else {
        "wait for its TTL, or the zone's min_ttl, to run out"
    }))
}

/// A drained backend is traced like any other, but clients do not get its answer.
fn of_drains(report: &ZoneReport) -> Option<Finding> {
    let drained = report.backends.iter().filter(|backend| backend.drained);
    let addresses: Vec<_> = drained.map(|backend| backend.address.to_string()).collect();
    let text = format!(
        "Drained, and so asked only when no other backend is usable: {}.",
        addresses.join(", ")
    );
    (!addresses.is_empty()).then(|| Finding::note(text))
}

/// What keeps clients from a gateway that itself resolves the name.
pub(super) fn of_host(
    Snapshot {
        lifecycle, table, ..
    }: &Snapshot,
) -> Vec<Finding> {
    let mut findings = Vec::new();
    if !lifecycle.readiness.ready {
        let text = format!(
            "The gateway tells the load balancer that it is not ready: {}.",
            lifecycle.readiness.reason
        );
        findings.push(Finding::warning(text));
    }
    for vip in lifecycle.vips.iter().filter(|vip| !vip.present) {
        let text = format!(
            "The load balancer's address {} has no local route, so queries to it do not arrive.",
            vip.address
        );
        findings.push(Finding::problem(text).remedy("run dnsgate doctor"));
    }
    if table.state == TableState::Bypassed {
        let finding = Finding::warning(
            "The bypass is on: clients' queries go straight to Consul, not to the gateway.",
        );
        findings.push(finding.remedy("dnsgate nft apply ends it"));
    }
    if lifecycle
        .last_reload
        .as_ref()
        .is_some_and(|reload| reload.error.is_some())
    {
        let finding = Finding::warning(
            "The last reload failed, so the configuration in force is not the file's.",
        );
        findings.push(finding.remedy("dnsgate status shows why"));
    }
    findings
}
