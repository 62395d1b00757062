//! Metrics of queries: by zone, by service and by datacenter.

use std::collections::BTreeMap;

use hickory_proto::rr::RecordType;

use super::{Page, Row, page::Family};
use crate::{
    control::health::ZoneReport,
    engine::{Outcome, QueryLabels, Stats, Transport, ZoneStats},
    observe::{
        rcode_name,
        services::{ServiceCounts, ServiceSeries},
    },
};

/// The outcomes that are exported at 0 until they happen, for a zone and for no zone.
const ZONE_OUTCOMES: &[Outcome] = {
    use Outcome::*;
    &[
        Forwarded,
        Coalesced,
        Cached,
        Watched,
        Stale,
        BackendError,
        Timeout,
        Outage,
        Shed,
        Loop,
    ]
};
const ZONELESS_OUTCOMES: &[Outcome] = {
    use Outcome::*;
    &[Denied, RateLimited, NoZone, Unsupported, Malformed, Ignored]
};

/// Keeps `dnsgate_queries_total` from being absent before the first query.
const COMMONEST: QueryLabels = QueryLabels {
    transport: Transport::Udp,
    qtype: 1,
    rcode: 0,
    outcome: Outcome::Forwarded,
};

type Counts = BTreeMap<QueryLabels, u64>;

pub fn write_zones(page: &mut Page, reports: &[ZoneReport], stats: &Stats) {
    let unused = ZoneStats::default();
    let mut zones = Vec::new();
    for report in reports {
        let stats = stats.zones.get(&report.name).unwrap_or(&unused);
        zones.push(Row::new(&[("zone", report.name.as_str())], stats));
    }
    let no_zone = [("zone", "")];

    let mut queries = page.counter("dnsgate_queries_total", "Queries, counted as they end.");
    for zone in &zones {
        write_queries(
            &mut queries,
            &zone.labels(),
            &zone.source.queries,
            Some(COMMONEST),
        );
    }
    write_queries(&mut queries, &no_zone, &stats.zoneless, None);

    // `rate` cannot see the first rise of a series that was absent, and the metric above has too many to list at 0.
    let mut outcomes = page.counter(
        "dnsgate_outcomes_total",
        "Queries by outcome alone, each series from 0.",
    );
    for zone in &zones {
        write_outcomes(
            &mut outcomes,
            &zone.labels(),
            &zone.source.queries,
            ZONE_OUTCOMES,
        );
    }
    write_outcomes(&mut outcomes, &no_zone, &stats.zoneless, ZONELESS_OUTCOMES);

    let mut latency = page.histogram(
        "dnsgate_query_duration_seconds",
        "Time from a query's arrival to its reply.",
    );
    for zone in &zones {
        latency.buckets(&zone.labels(), &zone.source.latency);
    }
    write_zone_counters(page, &zones);
}

fn write_queries(
    family: &mut Family,
    zone: &[(&'static str, &str)],
    counts: &Counts,
    always: Option<QueryLabels>,
) {
    for ([transport, qtype, rcode, outcome], count) in by_label_text(counts, always) {
        let labels = [
            ("transport", transport),
            ("type", qtype),
            ("rcode", rcode),
            ("outcome", outcome),
        ];
        family.sample(&[zone, &labels].concat(), count);
    }
}

fn write_outcomes(
    family: &mut Family,
    zone: &[(&'static str, &str)],
    counts: &Counts,
    always: &[Outcome],
) {
    let mut sums: BTreeMap<_, u64> = always.iter().map(|&outcome| (outcome, 0)).collect();
    for (labels, count) in counts {
        *sums.entry(labels.outcome).or_default() += count;
    }
    for (outcome, sum) in sums {
        family.sample(&[zone, &[("outcome", outcome.as_str())]].concat(), sum);
    }
}

fn write_zone_counters(page: &mut Page, zones: &[Row<ZoneStats>]) {
    page.counter(
        "dnsgate_flights_total",
        "Distinct questions sent to backends.",
    )
    .set_each(zones, |zone| zone.counters.flights);
    page.counter(
        "dnsgate_hedges_total",
        "Extra attempts because a backend was late.",
    )
    .set_each(zones, |zone| zone.counters.hedges);
    page.counter(
        "dnsgate_retries_total",
        "Extra attempts because a backend gave an error.",
    )
    .set_each(zones, |zone| zone.counters.retries);
    page.counter(
        "dnsgate_second_opinions_total",
        "Extra attempts to confirm an NXDOMAIN.",
    )
    .set_each(zones, |zone| zone.counters.second_opinions);
    page.counter(
        "dnsgate_nxdomain_overruled_total",
        "NXDOMAINs that another backend overruled.",
    )
    .set_each(zones, |zone| zone.counters.nxdomain_overruled);
    page.counter(
        "dnsgate_budget_exhausted_total",
        "Extra attempts not made for lack of budget.",
    )
    .set_each(zones, |zone| zone.counters.budget_exhausted);
    page.counter(
        "dnsgate_tcp_fetches_total",
        "Answers fetched again over TCP to get them whole.",
    )
    .set_each(zones, |zone| zone.counters.tcp_fetches);
    page.counter(
        "dnsgate_remembered_failures_total",
        "Queries failed at once because their question had just failed twice.",
    )
    .set_each(zones, |zone| zone.counters.remembered_failures);
    page.counter(
        "dnsgate_prefetches_total",
        "Stored answers refreshed before they expired.",
    )
    .set_each(zones, |zone| zone.counters.prefetches);
    page.counter(
        "dnsgate_refreshes_total",
        "Stored answers fetched again with no client asking, to keep the last good answers up to date.",
    )
    .set_each(zones, |zone| zone.counters.refreshes);
    page.counter(
        "dnsgate_cname_chases_total",
        "CNAME targets looked up in another zone.",
    )
    .set_each(zones, |zone| zone.counters.cname_chases);
    page.counter(
        "dnsgate_fallbacks_total",
        "Queries passed on to the zone's fallback.",
    )
    .set_each(zones, |zone| zone.counters.fallbacks);
    page.counter("dnsgate_truncated_replies_total", "Replies sent with TC.")
        .set_each(zones, |zone| zone.counters.truncated);
    page.gauge(
        "dnsgate_flights_active",
        "Distinct questions waiting for a backend.",
    )
    .set_each(zones, |zone| zone.counters.flights_active);
    page.gauge("dnsgate_waiters_active", "Clients waiting for an answer.")
        .set_each(zones, |zone| zone.counters.waiters_active);
}

/// These metrics have no series unless `metrics.services` is set.
pub fn write_services(page: &mut Page, series: &ServiceSeries) {
    let services = rows("service", &series.services);
    page.counter(
        "dnsgate_service_queries_total",
        "Queries for each of the busiest services.",
    )
    .set_each(&services, |counts| counts.queries);
    page.counter(
        "dnsgate_service_failures_total",
        "Those that did not get NOERROR.",
    )
    .set_each(&services, |counts| counts.failures);
    let datacenters = rows("datacenter", &series.datacenters);
    page.counter(
        "dnsgate_datacenter_queries_total",
        "Queries for each datacenter.",
    )
    .set_each(&datacenters, |counts| counts.queries);
    page.counter(
        "dnsgate_datacenter_failures_total",
        "Those that did not get NOERROR.",
    )
    .set_each(&datacenters, |counts| counts.failures);
}

fn rows<'a>(
    label: &'static str,
    series: &'a [(String, ServiceCounts)],
) -> Vec<Row<'a, ServiceCounts>> {
    series
        .iter()
        .map(|(name, counts)| Row::new(&[(label, name)], counts))
        .collect()
}

/// Sums the counts whose labels read alike, since a series may appear only once. `always` is listed even at 0.
fn by_label_text(counts: &Counts, always: Option<QueryLabels>) -> BTreeMap<[&'static str; 4], u64> {
    let mut sums = BTreeMap::new();
    if let Some(labels) = &always {
        sums.insert(label_text(labels), 0);
    }
    for (labels, count) in counts {
        *sums.entry(label_text(labels)).or_default() += count;
    }
    sums
}

/// The transport, the type, the rcode and the outcome.
fn label_text(labels: &QueryLabels) -> [&'static str; 4] {
    let qtype = match RecordType::from(labels.qtype) {
        RecordType::ZERO | RecordType::Unknown(_) => "other",
        known => known.into(),
    };
    let rcode = if labels.outcome == Outcome::Ignored {
        "none"
    } else {
        rcode_name(labels.rcode)
    };
    [
        labels.transport.as_str(),
        qtype,
        rcode,
        labels.outcome.as_str(),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn odd_types_and_rcodes_share_one_series() {
        let odd = |qtype, rcode| {
            (
                QueryLabels {
                    qtype,
                    rcode,
                    ..COMMONEST
                },
                2,
            )
        };
        let sums = by_label_text(&[odd(0, 11), odd(65_280, 10)].into(), Some(COMMONEST));
        let expected = [
            (["udp", "A", "NOERROR", "forwarded"], 0),
            (["udp", "other", "other", "forwarded"], 4),
        ];
        assert_eq!(sums, expected.into());
    }
}
