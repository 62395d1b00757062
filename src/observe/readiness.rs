//! Whether the load balancer should send queries here.
//!
//! A zone *serves* while it has a usable backend. The gateway is ready if it is not draining, every required zone
//! serves, and some zone serves. If there are Consul zones other than reverse ones, one of those must serve.

use crate::{backend::Health, config::Config, control::health::ZoneReport, policy::ZoneKind};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Readiness {
    pub ready: bool,
    pub draining: bool,
    /// One line for an operator, such as "2 of 3 backends usable".
    pub reason: String,
}

/// `in_grace` covers the moment after a reload, when new backends have not been probed or resolved yet.
pub fn assess(
    config: &Config,
    reports: &[ZoneReport],
    draining: bool,
    in_grace: bool,
) -> Readiness {
    let verdict = |ready: bool, reason: String| Readiness {
        ready,
        draining,
        reason,
    };
    if draining {
        return verdict(false, "draining before a stop".into());
    }
    let serves = |zone: &ZoneReport| zone.usable_backends() > 0 || in_grace && is_undecided(zone);
    let mut consul_zones = Vec::new();
    for (settings, zone) in config.zones.iter().zip(reports) {
        if settings.required && !serves(zone) {
            let reason = format!(
                "required zone {} has no usable backend{}",
                zone.name,
                why_not(zone)
            );
            return verdict(false, reason);
        }
        if settings.kind == ZoneKind::Consul && !settings.is_reverse() {
            consul_zones.push(zone);
        }
    }
    let any_serves = reports.iter().any(serves);
    if any_serves
        && let Some(zone) = consul_zones.first()
        && !consul_zones.iter().copied().any(serves)
    {
        let reason = format!(
            "Consul zone {} has no usable backend{}",
            zone.name,
            why_not(zone)
        );
        return verdict(false, reason);
    }
    let total: usize = reports.iter().map(|zone| zone.backends.len()).sum();
    let usable: usize = reports.iter().map(ZoneReport::usable_backends).sum();
    let mut reason = format!("{usable} of {total} backends usable");
    if usable == 0
        && let Some(zone) = reports.first()
    {
        reason += &why_not(zone);
    }
    verdict(any_serves, reason)
}

/// The cause of the backend that is nearest to being usable.
fn why_not(zone: &ZoneReport) -> String {
    match zone.backends.iter().min_by_key(|backend| backend.health) {
        Some(best) => format!(" ({}: {})", best.address, best.cause),
        None => String::new(),
    }
}

/// Whether the zone may yet turn out to have a usable backend.
pub fn is_undecided(zone: &ZoneReport) -> bool {
    zone.backends.is_empty()
        || zone
            .backends
            .iter()
            .any(|backend| backend.health == Health::Unprobed)
}
