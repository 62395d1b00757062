//! What the answers mean, in an operator's words.

use std::time::Duration;

use super::{AnswerSummary, Inquiry, Trace, report_of};
use crate::{
    backend::{BackendReport, BackendState},
    config::Config,
    control::{discovery::DatacenterReport, health::ZoneReport},
    firewall::TableState,
    observe::{Finding, Severity, Snapshot},
    policy::{AccessList, NeverStale, consul_name::ConsulName},
    text::{counted, name_text},
};

/// The verdict, then the findings that explain it, in the order of a query's path.
pub(super) fn of_answers(
    trace: &Trace,
    inquiry: &Inquiry,
    reports: &[ZoneReport],
    catalog: Option<Finding>,
) -> Vec<Finding> {
    let mut findings = vec![verdict(trace)];
    let allow = AccessList::new(&inquiry.config.server.allow);
    if let Some(client) = inquiry.question.client
        && !allow.contains(client)
    {
        let finding = Finding::problem(format!("The client {client} is outside server.allow."));
        findings.push(finding.remedy("add its network to server.allow, and run dnsgate reload"));
    }
    let route = &inquiry.route;
    findings.extend(route.findings(trace, inquiry.client()));
    if route.is_fixed(trace) {
        return findings;
    }
    let Some(zone) = route.zone else {
        findings.push(in_no_zone(inquiry.config));
        return findings;
    };
    let Some(report) = report_of(zone, reports) else {
        findings.push(in_no_zone(inquiry.config));
        return findings;
    };
    if NeverStale::new(&zone.never_stale).covers(&route.name, zone.name.wire()) {
        findings.push(Finding::note(
            "The zone's never_stale lists this name, so it gets no last good answer: in an outage it fails.",
        ));
    }
    findings.extend(of_zone(report));
    findings.extend(slow_datacenter(trace, report, inquiry));
    if let Some(fallback) = route.fallback_in_use(trace) {
        if let Some(report) = report_of(fallback, reports) {
            findings.extend(unhealthy(&report.backends));
        }
        return findings;
    }
    let is_explained = matches!(&catalog, Some(finding) if finding.severity == Severity::Problem);
    findings.extend(catalog);
    match trace.consensus() {
        Some(consensus) if consensus.is_definite() => {
            findings.extend(disagreement(trace, consensus))
        }
        _ if is_explained => {}
        _ => findings.extend(failure_of_this_name(trace)),
    }
    findings.extend(outdated_stored_answer(trace));
    if let Some(stored) = &trace.stored
        && stored.watched
    {
        findings.push(Finding::note(
            "The stored answer is a watched one: it is reused until Consul's catalog changes.",
        ));
    }
    findings
}

fn in_no_zone(config: &Config) -> Finding {
    let zones: Vec<_> = config.zones.iter().map(|zone| zone.name.as_str()).collect();
    let text = format!(
        "The name is in no zone. The zones are: {}.",
        zones.join(", ")
    );
    Finding::problem(text).remedy("give the name in full, or add a [[zones]] entry for it")
}

/// What the health checks know of the zone, whatever the name.
fn of_zone(report: &ZoneReport) -> Vec<Finding> {
    let mut findings = Vec::new();
    if report.backends.is_empty() {
        findings.push(Finding::problem(format!(
            "Zone {} has no backend.",
            report.name
        )));
    }
    // A datacenter's outage is left to the catalog's finding, which names it only if it bears on this name.
    let outages: Vec<_> = report
        .datacenters
        .iter()
        .filter_map(DatacenterReport::outage_note)
        .collect();
    for note in &report.notes {
        if !outages.contains(note) {
            findings.push(Finding::warning(note));
        }
    }
    findings.extend(unhealthy(&report.backends));
    findings.extend(of_drains(report));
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
    if !answer.is_noerror() {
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
    } else if qtype != "CNAME" && qtype != "ANY" && answer.cname_count() == answer.records.len() {
        Finding::warning(format!("{name} is a CNAME whose target was not resolved, and Cloud DNS does not follow it."))
            .remedy("add a zone that covers the target and admits the client, give Consul recursors, or register an address instead")
    } else {
        Finding::note(format!(
            "{name} resolves: the gateway answers with {records}."
        ))
    }
}

/// One finding for each group of backends that are not good for the same reason.
fn unhealthy(backends: &[BackendReport]) -> Vec<Finding> {
    let mut groups: Vec<Vec<&BackendReport>> = Vec::new();
    for backend in backends {
        if backend.state() == BackendState::Good {
            continue;
        }
        let is_alike = |other: &BackendReport| {
            other.state() == backend.state() && other.reason == backend.reason
        };
        match groups.iter_mut().find(|group| is_alike(group[0])) {
            Some(group) => group.push(backend),
            None => groups.push(vec![backend]),
        }
    }
    let severity = if backends.iter().any(|backend| backend.health.is_usable()) {
        Severity::Warning
    } else {
        Severity::Problem
    };
    let mut findings = Vec::new();
    for group in groups {
        let addresses: Vec<_> = group
            .iter()
            .map(|backend| backend.address.to_string())
            .collect();
        let each = if group.len() == 1 { "" } else { "Each of " };
        let mut finding = Finding::of_backend(&format!("{each}{}", addresses.join(", ")), group[0]);
        finding.text.push('.');
        finding.severity = severity;
        findings.push(finding);
    }
    findings
}

/// Every backend took long over a name of another datacenter, although it answers its probe at once.
fn slow_datacenter(trace: &Trace, report: &ZoneReport, inquiry: &Inquiry) -> Option<Finding> {
    let name = ConsulName::parse(&inquiry.route.name, report.name.wire())?;
    let datacenter = name_text([name.datacenter()?].into_iter());
    let mut delays = Vec::new();
    for (traced, backend) in trace.backends.iter().zip(&report.backends) {
        if traced.exchange.answer.is_some()
            && let Some(probe_latency) = backend.probe_latency
        {
            let round_trip = Duration::from_secs_f64(traced.exchange.seconds);
            delays.push(round_trip.saturating_sub(probe_latency));
        }
    }
    let least = delays.into_iter().min()?;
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

/// For when no backend gave a definite answer. If some pass their probe, the trouble is with this name alone.
fn failure_of_this_name(trace: &Trace) -> Option<Finding> {
    if trace
        .backends
        .iter()
        .all(|backend| backend.state != BackendState::Good)
    {
        return None;
    }
    let text = "Backends that pass their probe fail for this name, so the fault is with the name.";
    let remedy = "check its datacenter or prepared query; Consul also fails an unknown PTR; read an agent's log";
    Some(Finding::problem(text).remedy(remedy))
}

/// The good backends whose answer is not the consensus, which the probes cannot see.
fn disagreement(trace: &Trace, consensus: &AnswerSummary) -> Option<Finding> {
    let mut odd = Vec::new();
    for backend in &trace.backends {
        let agrees =
            matches!(&backend.exchange.answer, Some(answer) if answer.agrees_with(consensus));
        if backend.state == BackendState::Good && !agrees {
            odd.push(backend.address.to_string());
        }
    }
    if odd.is_empty() {
        return None;
    }
    let text = format!(
        "The backends disagree, though their probes pass. The odd ones out: {}.",
        odd.join(", ")
    );
    let remedy = "if it lasts, compare their ACL tokens, their dns_config, and the cluster that each has joined";
    Some(Finding::warning(text).remedy(remedy))
}

/// The gateway gave a stored answer that is still fresh, and the backends now give another.
fn outdated_stored_answer(trace: &Trace) -> Option<Finding> {
    let answer = trace.gateway.answer.as_ref()?;
    let stored = trace.stored.as_ref()?;
    let is_from_store = stored.fresh && stored.answer.agrees_with(answer);
    if !is_from_store || answer.agrees_with(trace.consensus()?) {
        return None;
    }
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
    if addresses.is_empty() {
        return None;
    }
    let text = format!(
        "Drained, and so asked only when no other backend is usable: {}.",
        addresses.join(", ")
    );
    Some(Finding::note(text))
}

/// What keeps clients from a gateway that itself resolves the name.
pub(super) fn of_host(snapshot: &Snapshot) -> Vec<Finding> {
    let lifecycle = &snapshot.lifecycle;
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
    if snapshot.table.state == TableState::Bypassed {
        let finding = Finding::warning(
            "The bypass is on: clients' queries go straight to Consul, not to the gateway.",
        );
        findings.push(finding.remedy("dnsgate nft apply ends it"));
    }
    if let Some(reload) = &lifecycle.last_reload
        && reload.error.is_some()
    {
        let finding = Finding::warning(
            "The last reload failed, so the configuration in force is not the file's.",
        );
        findings.push(finding.remedy("dnsgate status shows why"));
    }
    findings
}
