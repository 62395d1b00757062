//! The `/metrics` page. It is written afresh at each scrape, so a removed zone or backend leaves no series behind.

mod backends;
mod gateway;
mod operation;
mod page;
mod process;
mod queries;
mod watch;

use std::time::SystemTime;

use page::{Page, Row};

use super::Snapshot;

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

pub fn render(snapshot: &Snapshot) -> String {
    let Snapshot { stats, zones, .. } = snapshot;
    let mut page = Page::default();
    page.gauge("dnsgate_live", "1 while every worker is running.")
        .set(u8::from(stats.is_some()));
    page.gauge("dnsgate_workers", "Worker threads.")
        .set(snapshot.workers);
    gateway::write_lifecycle(&mut page, &snapshot.lifecycle);
    gateway::write_table(&mut page, &snapshot.table);
    process::write(&mut page);
    gateway::write_host(&mut page, snapshot);
    backends::write_zone_health(&mut page, zones);
    backends::write_health(&mut page, zones);
    operation::write(&mut page, &snapshot.operation);
    queries::write_services(&mut page, &snapshot.services);
    watch::write(&mut page, &snapshot.watches);
    // While a worker is stuck its counts are unknown, and Prometheus would take zeros for a restart.
    if let Some(stats) = stats {
        queries::write_zones(&mut page, zones, stats);
        backends::write_traffic(&mut page, zones, stats);
        gateway::write_listeners(&mut page, stats);
        gateway::write_cache(&mut page, &stats.cache);
    }
    page.finish()
}

fn unix_seconds(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH)
        .unwrap_or_default()
        .as_secs()
}
