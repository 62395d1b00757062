//! Metrics of backends. The probes' reports say which exist, whatever counts the workers still hold.

use super::{Column, Page, unix_seconds};
use crate::{
    backend::{BackendReport, BackendState, Cause},
    control::health::ZoneReport,
    engine::{BackendStats, Stats},
};

const COUNTERS: &[Column<BackendStats>] = &[
    (
        "dnsgate_backend_attempts_total",
        "Queries sent to the backend, probes apart.",
        |it| it.counters.attempts,
    ),
    (
        "dnsgate_backend_answers_total",
        "Proper answers from the backend.",
        |it| it.counters.answers,
    ),
    (
        "dnsgate_backend_answers_used_total",
        "Questions that ended with the backend's answer.",
        |it| it.counters.wins,
    ),
    (
        "dnsgate_backend_errors_total",
        "Error rcodes, closed ports and failed TCP fetches.",
        |it| it.counters.errors,
    ),
    (
        "dnsgate_backend_timeouts_total",
        "Attempts never answered.",
        |it| it.counters.timeouts,
    ),
    (
        "dnsgate_backend_rejected_replies_total",
        "Replies that matched no attempt or did not parse.",
        |it| it.counters.rejected_replies,
    ),
    (
        "dnsgate_backend_blames_total",
        "Times a worker took the backend out of use.",
        |it| it.counters.blames,
    ),
];

const GAUGES: &[Column<BackendStats>] = &[
    (
        "dnsgate_backend_attempts_active",
        "Attempts not yet answered.",
        |it| it.counters.outstanding,
    ),
    (
        "dnsgate_backend_blamed",
        "1 while a worker avoids the backend.",
        |it| it.blamed.is_some().into(),
    ),
];

struct BackendSeries<'a> {
    zone: &'a ZoneReport,
    report: &'a BackendReport,
    address: String,
}

impl BackendSeries<'_> {
    fn labels(&self) -> [(&'static str, &str); 2] {
        [
            ("zone", self.zone.name.as_str()),
            ("backend", &self.address),
        ]
    }

    fn labels_and<'a>(&'a self, key: &'static str, value: &'a str) -> [(&'static str, &'a str); 3] {
        let [zone, backend] = self.labels();
        [zone, backend, (key, value)]
    }
}

fn backends(zones: &[ZoneReport]) -> Vec<BackendSeries<'_>> {
    let reports = zones
        .iter()
        .flat_map(|zone| zone.backends.iter().map(move |report| (zone, report)));
    reports
        .map(|(zone, report)| BackendSeries {
            zone,
            report,
            address: report.address.to_string(),
        })
        .collect()
}

pub fn write_health(page: &mut Page, zones: &[ZoneReport]) {
    let mut counts = page.gauge(
        "dnsgate_zone_backends",
        "How many of the zone's backends are in each state.",
    );
    for zone in zones {
        for state in BackendState::ALL {
            let count = zone
                .backends
                .iter()
                .filter(|backend| backend.state() == state)
                .count();
            counts.sample(
                &[("zone", zone.name.as_str()), ("state", &state.to_string())],
                count,
            );
        }
    }
    let mut notes = page.gauge(
        "dnsgate_zone_notes",
        "Troubles of the zone that are no one backend's.",
    );
    for zone in zones {
        notes.sample(&[("zone", zone.name.as_str())], zone.notes.len());
    }
    let mut reachable = page.gauge(
        "dnsgate_datacenter_reachable",
        "1 while another datacenter can be reached.",
    );
    for zone in zones {
        for datacenter in &zone.datacenters {
            let labels = [
                ("zone", zone.name.as_str()),
                ("datacenter", &datacenter.name),
            ];
            reachable.sample(&labels, u8::from(datacenter.outage.is_none()));
        }
    }

    let backends = backends(zones);
    let mut states = page.gauge(
        "dnsgate_backend_state",
        "1 for the state that the backend is in.",
    );
    for backend in &backends {
        for state in BackendState::ALL {
            states.sample(
                &backend.labels_and("state", &state.to_string()),
                u8::from(backend.report.state() == state),
            );
        }
    }
    let mut causes = page.gauge(
        "dnsgate_backend_info",
        "Always 1; the label is the cause of the backend's state.",
    );
    for backend in &backends {
        causes.sample(
            &backend.labels_and("cause", &backend.report.cause.to_string()),
            1,
        );
    }
    let mut gauge = |name, help, read: fn(&BackendReport) -> Option<f64>| {
        let mut family = page.gauge(name, help);
        for backend in &backends {
            if let Some(value) = read(backend.report) {
                family.sample(&backend.labels(), value);
            }
        }
    };
    gauge(
        "dnsgate_backend_last_change_timestamp_seconds",
        "When the backend's state last changed.",
        |report| Some(unix_seconds(report.since) as f64),
    );
    gauge(
        "dnsgate_backend_api_unavailable",
        "1 while the backend is used without a check of its freshness.",
        |report| Some(u8::from(report.cause == Cause::ApiUnavailable).into()),
    );
    gauge(
        "dnsgate_backend_drained",
        "1 while the backend is drained.",
        |report| Some(u8::from(report.drained).into()),
    );
    gauge(
        "dnsgate_backend_staleness_seconds",
        "Time since the backend heard from its leader.",
        |report| report.staleness_seconds,
    );
    gauge(
        "dnsgate_backend_probe_duration_seconds",
        "The round trip of the last probe.",
        |report| Some(report.probe_latency?.as_secs_f64()),
    );
}

pub fn write_traffic(page: &mut Page, zones: &[ZoneReport], stats: &Stats) {
    let unused = BackendStats::default();
    let find = |backend: &BackendSeries| {
        stats
            .zones
            .get(&backend.zone.name)?
            .backends
            .get(&backend.report.address)
    };
    let backends = backends(zones);
    let rows: Vec<_> = backends
        .iter()
        .map(|backend| (backend.labels(), find(backend).unwrap_or(&unused)))
        .collect();

    let mut latency = page.histogram(
        "dnsgate_backend_duration_seconds",
        "Round trips of queries to the backend.",
    );
    for (labels, stats) in &rows {
        latency.buckets(labels, &stats.latency);
    }
    for (metric, help, read) in COUNTERS {
        let mut family = page.counter(metric, help);
        rows.iter()
            .for_each(|(labels, stats)| family.sample(labels, read(stats)));
    }
    for (metric, help, read) in GAUGES {
        let mut family = page.gauge(metric, help);
        rows.iter()
            .for_each(|(labels, stats)| family.sample(labels, read(stats)));
    }
}
