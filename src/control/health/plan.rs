use std::sync::Arc;

use super::Probe;
use crate::config::{Config, HealthConfig, ZoneConfig};

/// What to watch, with every file that it needs already read.
pub struct Plan {
    pub(super) zones: Vec<Arc<ZonePlan>>,
}

pub(super) struct ZonePlan {
    pub config: ZoneConfig,
    pub health: HealthConfig,
    pub probes: Vec<Probe>,
}

/// Reads tokens and certificates, and sends nothing.
pub fn prepare(config: &Config) -> anyhow::Result<Plan> {
    let plan = |zone: &ZoneConfig| {
        zone.consul.as_ref().map(crate::consul::Client::new).transpose()?;
        Ok(Arc::new(ZonePlan { config: zone.clone(), health: config.health.clone(), probes: Probe::for_zone(zone) }))
    };
    Ok(Plan { zones: config.zones.iter().map(plan).collect::<anyhow::Result<_>>()? })
}
