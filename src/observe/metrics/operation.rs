//! Metrics of what an operator has set up or changed: overrides, drains, the query log and certificates.

use super::{Page, unix_seconds};
use crate::{
    observe::{OperationStatus, certificates::CertificateExpiry},
    query_log::DestinationStatus,
};

pub fn write(page: &mut Page, operation: &OperationStatus) {
    page.gauge("dnsgate_overrides_active", "Overrides in force.")
        .set(operation.overrides.len());
    write_query_log(page, &operation.query_log);
    write_certificates(page, &operation.certificates);
}

fn write_query_log(page: &mut Page, destinations: &[DestinationStatus]) {
    let mut written = page.counter(
        "dnsgate_query_log_written_total",
        "Queries written to the query log.",
    );
    destinations
        .iter()
        .for_each(|it| written.sample(&[("destination", &it.destination)], it.written));
    let mut dropped = page.counter(
        "dnsgate_query_log_dropped_total",
        "Queries left out of a slow or failing log.",
    );
    destinations
        .iter()
        .for_each(|it| dropped.sample(&[("destination", &it.destination)], it.dropped));
    let mut up = page.gauge(
        "dnsgate_query_log_up",
        "0 while the file or the collector cannot be written to.",
    );
    destinations.iter().for_each(|it| {
        up.sample(
            &[("destination", &it.destination)],
            u8::from(it.error.is_none()),
        )
    });
}

fn write_certificates(page: &mut Page, certificates: &[CertificateExpiry]) {
    let mut family = page.gauge(
        "dnsgate_certificate_expiry_timestamp_seconds",
        "When a certificate in use expires.",
    );
    for CertificateExpiry {
        role,
        source,
        serial,
        expires,
    } in certificates
    {
        family.sample(
            &[
                ("role", role.as_str()),
                ("source", source),
                ("serial", serial),
            ],
            unix_seconds(*expires),
        );
    }
}
