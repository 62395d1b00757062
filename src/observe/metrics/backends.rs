//! Metrics of backends. The probes' reports say which exist, whatever counts the workers still hold.

use super::{Page, Row, unix_seconds};
use crate::{
    backend::{BackendReport, BackendState, Cause},
    control::health::ZoneReport,
    engine::{BackendStats, Stats},
};

fn backend_row<'a, T>(zone: &ZoneReport, backend: &BackendReport, source: &'a T) -> Row<'a, T> {
    let address = backend.address.to_string();
    Row::new(
        &[("zone", zone.name.as_str()), ("backend", &address)],
        source,
    )
}

pub fn write_zone_health(page: &mut Page, zones: &[ZoneReport]) {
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
}

pub fn write_health(page: &mut Page, zones: &[ZoneReport]) {
    let mut backends = Vec::new();
    for zone in zones {
        for backend in &zone.backends {
            backends.push(backend_row(zone, backend, backend));
        }
    }
    let mut states = page.gauge(
        "dnsgate_backend_state",
        "1 for the state that the backend is in.",
    );
    for backend in &backends {
        for state in BackendState::ALL {
            states.sample(
                &backend.labels_and("state", &state.to_string()),
                u8::from(backend.source.state() == state),
            );
        }
    }
    let mut causes = page.gauge(
        "dnsgate_backend_info",
        "Always 1; the label is the cause of the backend's state.",
    );
    for backend in &backends {
        causes.sample(
            &backend.labels_and("cause", &backend.source.cause.to_string()),
            1,
        );
    }
    page.gauge(
        "dnsgate_backend_last_change_timestamp_seconds",
        "When the backend's state last changed.",
    )
    .set_each(&backends, |report| unix_seconds(report.since));
    page.gauge(
        "dnsgate_backend_api_unavailable",
        "1 while the backend is used without a check of its freshness.",
    )
    .set_each(&backends, |report| {
        u8::from(report.cause == Cause::ApiUnavailable)
    });
    page.gauge("dnsgate_backend_drained", "1 while the backend is drained.")
        .set_each(&backends, |report| u8::from(report.drained));
    page.gauge(
        "dnsgate_backend_staleness_seconds",
        "Time since the backend heard from its leader.",
    )
    .set_each_known(&backends, |report| report.staleness_seconds);
    page.gauge(
        "dnsgate_backend_probe_duration_seconds",
        "The round trip of the last probe.",
    )
    .set_each_known(&backends, |report| {
        Some(report.probe_latency?.as_secs_f64())
    });
}

pub fn write_traffic(page: &mut Page, zones: &[ZoneReport], stats: &Stats) {
    let unused = BackendStats::default();
    let stats_of = |zone: &ZoneReport, backend: &BackendReport| {
        stats.zones.get(&zone.name)?.backends.get(&backend.address)
    };
    let mut backends = Vec::new();
    for zone in zones {
        for backend in &zone.backends {
            let stats = stats_of(zone, backend).unwrap_or(&unused);
            backends.push(backend_row(zone, backend, stats));
        }
    }

    let mut latency = page.histogram(
        "dnsgate_backend_duration_seconds",
        "Round trips of queries to the backend.",
    );
    for backend in &backends {
        latency.buckets(&backend.labels(), &backend.source.latency);
    }
    page.counter(
        "dnsgate_backend_attempts_total",
        "Queries sent to the backend, probes apart.",
    )
    .set_each(&backends, |stats| stats.counters.attempts);
    page.counter(
        "dnsgate_backend_answers_total",
        "Proper answers from the backend.",
    )
    .set_each(&backends, |stats| stats.counters.answers);
    page.counter(
        "dnsgate_backend_answers_used_total",
        "Questions that ended with the backend's answer.",
    )
    .set_each(&backends, |stats| stats.counters.wins);
    page.counter(
        "dnsgate_backend_errors_total",
        "Error rcodes, closed ports and failed TCP fetches.",
    )
    .set_each(&backends, |stats| stats.counters.errors);
    page.counter("dnsgate_backend_timeouts_total", "Attempts never answered.")
        .set_each(&backends, |stats| stats.counters.timeouts);
    page.counter(
        "dnsgate_backend_rejected_replies_total",
        "Replies that matched no attempt or did not parse.",
    )
    .set_each(&backends, |stats| stats.counters.rejected_replies);
    page.counter(
        "dnsgate_backend_blames_total",
        "Times a worker took the backend out of use.",
    )
    .set_each(&backends, |stats| stats.counters.blames);
    page.gauge(
        "dnsgate_backend_attempts_active",
        "Attempts not yet answered.",
    )
    .set_each(&backends, |stats| stats.counters.outstanding);
    page.gauge(
        "dnsgate_backend_blamed",
        "1 while a worker avoids the backend.",
    )
    .set_each(&backends, |stats| u8::from(stats.blamed.is_some()));
}
