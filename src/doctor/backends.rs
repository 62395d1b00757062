//! Each backend's state, from the running gateway or else from one round of probes.

use std::collections::BTreeMap;

use super::{DoctorStep, Scene, finding::a_few};
use crate::{
    backend::Cause,
    control::health,
    engine::ZoneStats,
    observe::{
        Finding, Severity,
        status::{BackendStatus, ZoneStatus},
    },
};

pub async fn survey(scene: &Scene, plan: Option<health::Plan>) -> Vec<ZoneStatus> {
    match (&scene.status, plan) {
        (Ok(status), _) => status.zones.clone(),
        (Err(_), Some(plan)) => {
            let reports = health::survey(plan).await;
            reports
                .iter()
                .map(|report| ZoneStatus::new(report, None, &ZoneStats::default()))
                .collect()
        }
        (Err(_), None) => Vec::new(),
    }
}

pub fn examine(zones: &[ZoneStatus]) -> DoctorStep {
    let mut step = DoctorStep::new("backends");
    if zones.is_empty() {
        step.warn("they cannot be probed", "see the configuration step");
    }
    for zone in zones {
        let name = &zone.name;
        if zone.backends.is_empty() {
            step.fail(
                format!("zone {name} has no backend"),
                "check its `backends` in the configuration",
            );
        }
        let mut lacking_api: BTreeMap<&str, Vec<_>> = BTreeMap::new();
        for BackendStatus { report, blamed, .. } in &zone.backends {
            if report.cause == Cause::ApiUnavailable
                && blamed.is_none()
                && let Some(remedy) = &report.remedy
            {
                lacking_api.entry(remedy).or_default().push(report);
                continue;
            }
            let address = report.address;
            let subject = format!("{address} of zone {name}");
            let Finding {
                severity,
                text,
                remedy,
                ..
            } = Finding::of_backend(&subject, report);
            let remedy = remedy
                .unwrap_or_else(|| format!("dig @{} -p {} {name}", address.ip(), address.port()));
            match (severity, blamed) {
                (Severity::Note, None) => step.ok(text),
                (Severity::Note, Some(why)) => step.warn(
                    format!("{subject} passes its probe but is avoided: {why}"),
                    remedy,
                ),
                (Severity::Warning, _) => step.warn(text, remedy),
                (Severity::Problem, _) => step.fail(text, remedy),
            }
        }
        for (remedy, alike) in lacking_api {
            let subject = format!("{} of zone {name}", alike[0].address);
            let mut text = Finding::of_backend(&subject, alike[0]).text;
            if alike.len() > 1 {
                text += &format!(
                    "; likewise {}",
                    a_few(alike[1..].iter().map(|report| report.address))
                );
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
    step
}
