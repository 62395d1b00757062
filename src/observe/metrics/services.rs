//! Metrics by service and by datacenter. They have no series unless `metrics.services` is set.

use super::Page;
use crate::observe::services::{ServiceCounts, ServiceSeries};

pub fn write(
    page: &mut Page,
    ServiceSeries {
        services,
        datacenters,
    }: &ServiceSeries,
) {
    let mut counter =
        |name, help, label, series: &[(String, ServiceCounts)], read: fn(&ServiceCounts) -> u64| {
            let mut family = page.counter(name, help);
            series
                .iter()
                .for_each(|(value, counts)| family.sample(&[(label, value)], read(counts)));
        };
    let (queries, failures) = (
        |counts: &ServiceCounts| counts.queries,
        |counts: &ServiceCounts| counts.failures,
    );
    counter(
        "dnsgate_service_queries_total",
        "Queries for each of the busiest services.",
        "service",
        services,
        queries,
    );
    counter(
        "dnsgate_service_failures_total",
        "Those that did not get NOERROR.",
        "service",
        services,
        failures,
    );
    counter(
        "dnsgate_datacenter_queries_total",
        "Queries for each datacenter.",
        "datacenter",
        datacenters,
        queries,
    );
    counter(
        "dnsgate_datacenter_failures_total",
        "Those that did not get NOERROR.",
        "datacenter",
        datacenters,
        failures,
    );
}
