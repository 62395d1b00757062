//! Metrics of the zones that have a watch.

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
            u8::from(!report.servers.is_empty()),
        );
    }
    let mut info = page.gauge(
        "dnsgate_watch_info",
        "Always 1; the labels give the first watched server, empty if there is none, and the watch's cause.",
    );
    for report in reports {
        let server = report
            .servers
            .first()
            .map(|it| it.address.to_string())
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
    let mut services = page.gauge(
        "dnsgate_watch_services",
        "Services that are watched on the server.",
    );
    for report in reports {
        for server in &report.servers {
            let address = server.address.to_string();
            services.sample(
                &[("zone", report.zone.as_str()), ("backend", &address)],
                server.services as u64,
            );
        }
    }
    let mut wake_ups = page.counter(
        "dnsgate_watch_generations_total",
        "Times that watched answers started afresh, because a watch began or woke.",
    );
    for report in reports {
        wake_ups.sample(&[("zone", report.zone.as_str())], report.wake_ups);
    }
}
