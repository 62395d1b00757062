//! Whether the load balancer should send queries here.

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
    let serves = |zone: &ZoneReport| zone.usable_backends() > 0 || in_grace && is_undecided(zone);
    let mut zones = config.zones.iter().zip(reports);
    let mut consul_zones = zones
        .clone()
        .filter(|(config, _)| config.kind == ZoneKind::Consul && !config.is_reverse())
        .map(|(_, report)| report);
    let (ready, reason) = if draining {
        (false, "draining before a stop".to_owned())
    } else if let Some((_, zone)) =
        zones.find(|(config, report)| config.required && !serves(report))
    {
        (
            false,
            format!(
                "required zone {} has no usable backend{}",
                zone.name,
                why_not(zone)
            ),
        )
    } else if let Some(zone) = consul_zones.clone().next()
        && !consul_zones.any(serves)
        && reports.iter().any(serves)
    {
        let reason = format!(
            "Consul zone {} has no usable backend{}",
            zone.name,
            why_not(zone)
        );
        (false, reason)
    } else {
        let total: usize = reports.iter().map(|zone| zone.backends.len()).sum();
        let usable: usize = reports.iter().map(ZoneReport::usable_backends).sum();
        let mut reason = format!("{usable} of {total} backends usable");
        if let (0, Some(zone)) = (usable, reports.first()) {
            reason += &why_not(zone);
        }
        (reports.iter().any(serves), reason)
    };
    Readiness {
        ready,
        draining,
        reason,
    }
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
