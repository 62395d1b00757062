//! Whether the load balancer should send queries here.

use super::{Readiness, health::ZoneReport};
use crate::{backend::Health, config::Config};

/// `in_grace` covers the moment after a reload, when new backends have not been probed or resolved yet.
pub fn assess(
    config: &Config,
    reports: &[ZoneReport],
    draining: bool,
    in_grace: bool,
) -> Readiness {
    let usable = |zone: &ZoneReport| {
        zone.backends
            .iter()
            .filter(|backend| backend.health.is_usable())
            .count()
    };
    let serves = |zone: &ZoneReport| usable(zone) > 0 || in_grace && is_undecided(zone);
    let mut zones = config.zones.iter().zip(reports);
    let (ready, reason) = if draining {
        (false, "draining before a stop".to_owned())
    } else if let Some((zone, _)) =
        zones.find(|(config, report)| config.required && !serves(report))
    {
        (
            false,
            format!("required zone {} has no usable backend", zone.name),
        )
    } else {
        let total: usize = reports.iter().map(|zone| zone.backends.len()).sum();
        (
            reports.iter().any(serves),
            format!(
                "{} of {total} backends usable",
                reports.iter().map(usable).sum::<usize>()
            ),
        )
    };
    Readiness {
        ready,
        draining,
        reason,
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
