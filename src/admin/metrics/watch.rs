//! Metrics of the zones that have `watch = true`.

use super::Page;
use crate::control::watch::WatchReport;

pub fn write(page: &mut Page, reports: &[WatchReport]) {
    let mut active = page.gauge(
        "dnsgate_watch_active",
        "1 while the zone's watch lets answers be reused.",
    );
    for report in reports {
        active.sample(
            &[("zone", report.zone.as_str())],
            u8::from(report.server.is_some()),
        );
    }
    let mut info = page.gauge(
        "dnsgate_watch_info",
        "Always 1; the labels say which server is watched, or why none is.",
    );
    for report in reports {
        let server = report
            .server
            .map(|server| server.to_string())
            .unwrap_or_default();
        info.sample(
            &[
                ("zone", report.zone.as_str()),
                ("backend", &server),
                ("cause", report.cause),
            ],
            1,
        );
    }
    let mut generations = page.counter(
        "dnsgate_watch_generations_total",
        "Times that watched answers started afresh.",
    );
    for report in reports {
        generations.sample(&[("zone", report.zone.as_str())], report.generations);
    }
}
