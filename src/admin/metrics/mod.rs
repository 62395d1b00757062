//! The `/metrics` page. It is written afresh at each scrape, so a removed zone or backend leaves no series behind.

mod backends;
mod gateway;
mod host;
mod operation;
mod page;
mod process;
mod queries;
mod services;
mod watch;

use std::time::SystemTime;

use page::Page;

use crate::control::Gateway;

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

pub async fn render(gateway: &Gateway) -> String {
    let stats = gateway.workers.stats().await;
    let zones = gateway.zones.borrow().clone();
    let mut page = Page::default();
    page.gauge("dnsgate_live", "1 while every worker is running.")
        .set(u8::from(stats.is_some()));
    page.gauge("dnsgate_workers", "Worker threads.")
        .set(gateway.workers.count());
    gateway::write_lifecycle(&mut page, &gateway.lifecycle.borrow());
    gateway::write_table(&mut page, &gateway.table.borrow());
    process::write(&mut page);
    host::write(&mut page, gateway);
    backends::write_health(&mut page, &zones);
    operation::write(&mut page, gateway, &zones);
    watch::write(&mut page, &gateway.watches.borrow());
    // While a worker is stuck its counts are unknown, and Prometheus would take zeros for a restart.
    if let Some(stats) = stats {
        queries::write(&mut page, &zones, &stats);
        backends::write_traffic(&mut page, &zones, &stats);
        gateway::write_listeners(&mut page, &stats);
        gateway::write_cache(&mut page, &stats.cache);
    }
    page.finish()
}

/// A metric's name, its help, and how to read it from a `T`.
type Column<T> = (&'static str, &'static str, fn(&T) -> u64);

fn unix_seconds(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH)
        .unwrap_or_default()
        .as_secs()
}
