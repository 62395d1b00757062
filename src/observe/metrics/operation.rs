//! Metrics of what an operator has set up or changed: overrides, drains, the query log and certificates.

use std::collections::BTreeSet;

use super::{Page, unix_seconds};
use crate::{
    control::operator::Override,
    observe::{OperationStatus, certificates::CertificateExpiry},
    policy::FixedType,
    query_log::DestinationStatus,
    text::short_digest,
};

pub fn write(page: &mut Page, operation: &OperationStatus) {
    page.gauge("dnsgate_overrides_active", "Overrides in force.")
        .set(operation.overrides.len());
    page.gauge(
        "dnsgate_overrides_info",
        "Always 1; the digest is the same on gateways whose overrides give the same answers.",
    )
    .sample(&[("digest", &overrides_digest(&operation.overrides))], 1);
    write_query_log(page, &operation.query_log);
    write_certificates(page, &operation.certificates);
}

/// Leaves out what differs when an operator sets the same overrides on each gateway: order, letter case and times.
fn overrides_digest(overrides: &[Override]) -> String {
    let mut lines = BTreeSet::new();
    for Override { records, .. } in overrides {
        let (name, rtype, ttl) = (records.name(), records.rtype(), records.ttl());
        for data in records.data() {
            let mut value = data.to_string();
            if rtype != FixedType::Txt {
                value.make_ascii_lowercase();
            }
            lines.insert(format!("{name} {ttl} {rtype} {value:?}\n"));
        }
    }
    short_digest(String::from_iter(lines).as_bytes())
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
