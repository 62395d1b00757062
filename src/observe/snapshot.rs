//! All that can be shown of the running gateway, read at one moment.

use std::{sync::Arc, time::SystemTime};

use serde::{Deserialize, Serialize};

use super::{certificates::CertificateExpiry, services::ServiceSeries};
use crate::{
    config::Config,
    control::{
        Gateway, Lifecycle,
        health::ZoneReports,
        operator::{Drain, LevelChange, Override},
        watch::WatchReports,
    },
    engine::Stats,
    firewall::TableStatus,
    host::{
        shortage::{self, Shortage},
        stderr,
    },
    query_log::DestinationStatus,
};

pub struct Snapshot {
    pub taken: SystemTime,
    pub config: Arc<Config>,
    pub lifecycle: Lifecycle,
    pub zones: ZoneReports,
    pub watches: WatchReports,
    pub workers: usize,
    /// `None` while a worker is stuck.
    pub stats: Option<Stats>,
    pub services: ServiceSeries,
    pub table: TableStatus,
    pub host: HostStatus,
    /// Bytes held for TCP, DoT and DoH clients.
    pub stream_memory: usize,
    pub operation: OperationStatus,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct HostStatus {
    /// What this host has run out of lately.
    pub shortages: Vec<Shortage>,
    /// Set if the limit on descriptors has lowered the connection caps.
    pub lowered_caps: Option<String>,
    pub log_lines_dropped: u64,
}

/// What an operator has set up or changed.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct OperationStatus {
    pub drains: Vec<Drain>,
    pub overrides: Vec<Override>,
    pub log_level: Option<LevelChange>,
    pub query_log: Vec<DestinationStatus>,
    /// The soonest to expire comes first.
    pub certificates: Vec<CertificateExpiry>,
}

impl Snapshot {
    pub async fn take(gateway: &Gateway) -> Self {
        let stats = gateway.workers.stats().await;
        let zones = zones_with_all_notes(gateway);
        let interventions = gateway.operator.in_force();
        let datacenters = zones.iter().flat_map(|zone| &zone.datacenters);
        Self {
            taken: SystemTime::now(),
            config: gateway.config.borrow().clone(),
            lifecycle: gateway.lifecycle.borrow().clone(),
            watches: gateway.watches.borrow().clone(),
            workers: gateway.workers.count(),
            stats,
            services: gateway
                .services
                .series(datacenters.map(|datacenter| datacenter.name.as_str())),
            zones,
            table: gateway.table.borrow().clone(),
            host: HostStatus {
                shortages: shortage::recent(),
                lowered_caps: gateway.connections.shortfall(),
                log_lines_dropped: stderr::dropped_lines(),
            },
            stream_memory: gateway.connections.memory.used(),
            operation: OperationStatus {
                drains: interventions.drains.clone(),
                overrides: interventions.overrides.clone(),
                log_level: interventions.log_level,
                query_log: gateway
                    .query_log
                    .borrow()
                    .iter()
                    .map(|log| log.status())
                    .collect(),
                certificates: gateway.certificates.borrow().clone(),
            },
        }
    }
}

/// The health checks never see a hidden service, so the note about one is added to their reports here.
fn zones_with_all_notes(gateway: &Gateway) -> ZoneReports {
    let mut zones = gateway.zones.borrow().clone();
    for (name, note) in gateway.hidden_services.borrow().iter() {
        if let Some(zone) = Arc::make_mut(&mut zones)
            .iter_mut()
            .find(|zone| zone.name == *name)
        {
            zone.notes.push(note.clone());
        }
    }
    zones
}

impl HostStatus {
    /// One line for each problem of this host, with its remedy.
    pub fn problems(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for shortage in &self.shortages {
            let count = shortage.count;
            let last = humantime::format_rfc3339_seconds(shortage.last);
            lines.push(format!(
                "{} (failures: {count}, the last at {last}); {}",
                shortage.reason, shortage.remedy
            ));
        }
        lines.extend(self.lowered_caps.clone());
        let count = self.log_lines_dropped;
        if count > 0 {
            lines.push(format!("log lines dropped since the start: {count}; check the journal, or whatever reads standard error"));
        }
        lines
    }
}
