//! Metrics of what an operator has set up or changed: overrides, drains, the query log and certificates.

use std::collections::BTreeSet;

use super::{Page, Row, unix_seconds};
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
    let logs: Vec<_> = destinations
        .iter()
        .map(|log| Row::new(&[("destination", &log.destination)], log))
        .collect();
    page.counter(
        "dnsgate_query_log_written_total",
        "Queries written to the query log.",
    )
    .set_each(&logs, |log| log.written);
    page.counter(
        "dnsgate_query_log_dropped_total",
        "Queries left out of a slow or failing log.",
    )
    .set_each(&logs, |log| log.dropped);
    page.gauge(
        "dnsgate_query_log_up",
        "0 while the file or the collector cannot be written to.",
    )
    .set_each(&logs, |log| u8::from(log.error.is_none()));
}

fn write_certificates(page: &mut Page, certificates: &[CertificateExpiry]) {
    let mut family = page.gauge(
        "dnsgate_certificate_expiry_timestamp_seconds",
        "When a certificate in use expires.",
    );
    for certificate in certificates {
        let labels = [
            ("role", certificate.role.as_str()),
            ("source", &certificate.source),
            ("serial", &certificate.serial),
        ];
        family.sample(&labels, unix_seconds(certificate.expires));
    }
}
