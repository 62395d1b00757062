//! Each backend's state, from the running gateway or else from one round of probes.

use std::collections::BTreeMap;

use super::{DoctorStep, Scene, finding::a_few};
use crate::{
    backend::{BackendReport, Cause},
    control::health,
    engine::ZoneStats,
    observe::{
        Finding, Severity,
        status::{BackendStatus, ZoneStatus},
    },
};

pub async fn survey(scene: &Scene, plan: Option<health::Plan>) -> Vec<ZoneStatus> {
    if let Ok(status) = &scene.status {
        return status.zones.clone();
    }
    let Some(plan) = plan else {
        return Vec::new();
    };
    let reports = health::survey(plan).await;
    reports
        .iter()
        .map(|report| ZoneStatus::new(report, None, &ZoneStats::default()))
        .collect()
}

pub fn examine(zones: &[ZoneStatus]) -> DoctorStep {
    let mut step = DoctorStep::new("backends");
    if zones.is_empty() {
        step.warn("they cannot be probed", "see the configuration step");
    }
    for zone in zones {
        judge_zone(&mut step, zone);
    }
    step
}

fn judge_zone(step: &mut DoctorStep, zone: &ZoneStatus) {
    let name = &zone.name;
    if zone.backends.is_empty() {
        step.fail(
            format!("zone {name} has no backend"),
            "check its `backends` in the configuration",
        );
    }
    // One fault often closes the API of every agent, so backends with the same remedy share a finding.
    let mut lacking_api: BTreeMap<&str, Vec<&BackendReport>> = BTreeMap::new();
    for backend in &zone.backends {
        if backend.report.cause == Cause::ApiUnavailable
            && backend.blamed.is_none()
            && let Some(remedy) = &backend.report.remedy
        {
            lacking_api.entry(remedy).or_default().push(&backend.report);
        } else {
            judge_backend(step, zone, backend);
        }
    }
    for (remedy, alike) in lacking_api {
        let subject = format!("{} of zone {name}", alike[0].address);
        let mut text = Finding::of_backend(&subject, alike[0]).text;
        if alike.len() > 1 {
            let others = alike[1..].iter().map(|report| report.address);
            text += &format!("; likewise {}", a_few(others));
        }
        step.warn(text, remedy);
    }
    for note in &zone.notes {
        if zone.quiet_notes.contains(note) {
            step.ok(format!("zone {name}: {note}"));
        } else if !zone.repeats_a_remedy(note) {
            step.warn(
                format!("zone {name}: {note}"),
                "fix that, then look at `dnsgate status`",
            );
        }
    }
}

fn judge_backend(step: &mut DoctorStep, zone: &ZoneStatus, backend: &BackendStatus) {
    let (name, address) = (&zone.name, backend.report.address);
    let subject = format!("{address} of zone {name}");
    let finding = Finding::of_backend(&subject, &backend.report);
    let remedy = match finding.remedy {
        Some(remedy) => remedy,
        None => format!("dig @{} -p {} {name}", address.ip(), address.port()),
    };
    match (finding.severity, &backend.blamed) {
        (Severity::Note, None) => step.ok(finding.text),
        (Severity::Note, Some(why)) => step.warn(
            format!("{subject} passes its probe but is avoided: {why}"),
            remedy,
        ),
        (severity, _) => step.report(severity, finding.text, remedy),
    }
}
