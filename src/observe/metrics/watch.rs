//! Metrics of the zones that have a watch.

use super::{Page, Row};
use crate::control::watch::WatchReport;

pub fn write(page: &mut Page, reports: &[WatchReport]) {
    let watches: Vec<_> = reports
        .iter()
        .map(|report| Row::new(&[("zone", report.zone.as_str())], report))
        .collect();
    page.gauge(
        "dnsgate_watch_active",
        "1 while the zone's watch lets answers be reused.",
    )
    .set_each(&watches, |report| u8::from(!report.servers.is_empty()));
    let mut info = page.gauge(
        "dnsgate_watch_info",
        "Always 1; the labels give the first watched server, empty if there is none, and the watch's cause.",
    );
    for report in reports {
        let server = match report.servers.first() {
            Some(server) => server.address.to_string(),
            None => String::new(),
        };
        let labels = [
            ("zone", report.zone.as_str()),
            ("backend", &server),
            ("cause", report.cause),
        ];
        info.sample(&labels, 1);
    }
    let mut services = page.gauge(
        "dnsgate_watch_services",
        "Services that are watched on the server.",
    );
    for watch in &watches {
        for server in &watch.source.servers {
            let address = server.address.to_string();
            services.sample(&watch.labels_and("backend", &address), server.services);
        }
    }
    page.counter(
        "dnsgate_watch_generations_total",
        "Times that watched answers started afresh, because a watch began or woke.",
    )
    .set_each(&watches, |report| report.wake_ups);
}
