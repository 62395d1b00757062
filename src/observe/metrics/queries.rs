//! Metrics of queries, by zone.

use std::collections::BTreeMap;

use hickory_proto::rr::RecordType;

use super::{Column, Page};
use crate::{
    control::health::ZoneReport,
    engine::{Outcome, QueryLabels, Stats, Transport, ZoneCounters, ZoneStats},
    observe::rcode_name,
};

const COUNTERS: &[Column<ZoneCounters>] = &[
    (
        "dnsgate_flights_total",
        "Distinct questions sent to backends.",
        |zone| zone.flights,
    ),
    (
        "dnsgate_hedges_total",
        "Extra attempts because a backend was late.",
        |zone| zone.hedges,
    ),
    (
        "dnsgate_retries_total",
        "Extra attempts because a backend gave an error.",
        |zone| zone.retries,
    ),
    (
        "dnsgate_second_opinions_total",
        "Extra attempts to confirm an NXDOMAIN.",
        |zone| zone.second_opinions,
    ),
    (
        "dnsgate_nxdomain_overruled_total",
        "NXDOMAINs that another backend overruled.",
        |zone| zone.nxdomain_overruled,
    ),
    (
        "dnsgate_budget_exhausted_total",
        "Extra attempts not made for lack of budget.",
        |zone| zone.budget_exhausted,
    ),
    (
        "dnsgate_tcp_fetches_total",
        "Answers fetched again over TCP to get them whole.",
        |zone| zone.tcp_fetches,
    ),
    (
        "dnsgate_remembered_failures_total",
        "Queries failed at once because their question had just failed twice.",
        |zone| zone.remembered_failures,
    ),
    (
        "dnsgate_prefetches_total",
        "Stored answers refreshed before they expired.",
        |zone| zone.prefetches,
    ),
    (
        "dnsgate_refreshes_total",
        "Stored answers fetched again with no client asking, to keep the last good answers up to date.",
        |zone| zone.refreshes,
    ),
    (
        "dnsgate_cname_chases_total",
        "CNAME targets looked up in another zone.",
        |zone| zone.cname_chases,
    ),
    (
        "dnsgate_fallbacks_total",
        "Queries passed on to the zone's fallback.",
        |zone| zone.fallbacks,
    ),
    (
        "dnsgate_truncated_replies_total",
        "Replies sent with TC.",
        |zone| zone.truncated,
    ),
];

const GAUGES: &[Column<ZoneCounters>] = &[
    (
        "dnsgate_flights_active",
        "Distinct questions waiting for a backend.",
        |zone| zone.flights_active,
    ),
    (
        "dnsgate_waiters_active",
        "Clients waiting for an answer.",
        |zone| zone.waiters_active,
    ),
];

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

pub fn write(page: &mut Page, reports: &[ZoneReport], stats: &Stats) {
    let unused = ZoneStats::default();
    let zones: Vec<_> = reports
        .iter()
        .map(|report| {
            (
                report.name.as_str(),
                stats.zones.get(&report.name).unwrap_or(&unused),
            )
        })
        .collect();

    let mut queries = page.counter("dnsgate_queries_total", "Queries, counted as they end.");
    let zoned = zones
        .iter()
        .map(|&(name, zone)| (name, &zone.queries, Some(COMMONEST)));
    for (zone, counts, always) in zoned.chain([("", &stats.zoneless, None)]) {
        for ([transport, qtype, rcode, outcome], count) in by_label_text(counts, always) {
            let labels = [
                ("zone", zone),
                ("transport", transport),
                ("type", qtype),
                ("rcode", rcode),
                ("outcome", outcome),
            ];
            queries.sample(&labels, count);
        }
    }

    // `rate` cannot see the first rise of a series that was absent, and the metric above has too many to list at 0.
    let mut outcomes = page.counter(
        "dnsgate_outcomes_total",
        "Queries by outcome alone, each series from 0.",
    );
    let zoned = zones
        .iter()
        .map(|&(name, zone)| (name, &zone.queries, ZONE_OUTCOMES));
    for (zone, counts, always) in zoned.chain([("", &stats.zoneless, ZONELESS_OUTCOMES)]) {
        let mut sums: BTreeMap<_, u64> = always.iter().map(|&outcome| (outcome, 0)).collect();
        for (labels, count) in counts {
            *sums.entry(labels.outcome).or_default() += count;
        }
        for (outcome, sum) in sums {
            outcomes.sample(&[("zone", zone), ("outcome", outcome.as_str())], sum);
        }
    }

    let mut latency = page.histogram(
        "dnsgate_query_duration_seconds",
        "Time from a query's arrival to its reply.",
    );
    for (name, zone) in &zones {
        latency.buckets(&[("zone", name)], &zone.latency);
    }
    for (metric, help, read) in COUNTERS {
        let mut family = page.counter(metric, help);
        zones
            .iter()
            .for_each(|(name, zone)| family.sample(&[("zone", name)], read(&zone.counters)));
    }
    for (metric, help, read) in GAUGES {
        let mut family = page.gauge(metric, help);
        zones
            .iter()
            .for_each(|(name, zone)| family.sample(&[("zone", name)], read(&zone.counters)));
    }
}

/// Sums the counts whose labels read alike, since a series may appear only once.
fn by_label_text(counts: &Counts, always: Option<QueryLabels>) -> BTreeMap<[&'static str; 4], u64> {
    let mut sums = BTreeMap::new();
    for (labels, count) in counts.iter().chain(always.iter().zip([&0])) {
        let qtype = match RecordType::from(labels.qtype) {
            RecordType::ZERO | RecordType::Unknown(_) => "other",
            known => known.into(),
        };
        let rcode = if labels.outcome == Outcome::Ignored {
            "none"
        } else {
            rcode_name(labels.rcode)
        };
        *sums
            .entry([
                labels.transport.as_str(),
                qtype,
                rcode,
                labels.outcome.as_str(),
            ])
            .or_default() += count;
    }
    sums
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
