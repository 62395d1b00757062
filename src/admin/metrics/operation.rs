//! Metrics of what an operator has set up or changed: overrides, drains, the query log and certificates.

use super::{Page, services, unix_seconds};
use crate::{
    control::{
        Gateway, certificates::CertificateExpiry, health::ZoneReport, operator::Interventions,
    },
    query_log::DestinationStatus,
};

pub fn write(page: &mut Page, gateway: &Gateway, zones: &[ZoneReport]) {
    let operations = &gateway.operations;
    write_interventions(page, &operations.operator.in_force(), zones);
    write_query_log(page, &operations.query_log_status());
    write_certificates(page, &operations.certificates.borrow());
    let datacenters = zones
        .iter()
        .flat_map(|zone| &zone.datacenters)
        .map(|datacenter| datacenter.name.as_str());
    services::write(page, &operations.services.series(datacenters));
}

fn write_interventions(page: &mut Page, interventions: &Interventions, zones: &[ZoneReport]) {
    page.gauge("dnsgate_overrides_active", "Overrides in force.")
        .set(interventions.overrides.len());
    let mut drained = page.gauge("dnsgate_backend_drained", "1 while the backend is drained.");
    for zone in zones {
        for backend in &zone.backends {
            let labels = [
                ("zone", zone.name.as_str()),
                ("backend", &backend.address.to_string()),
            ];
            drained.sample(&labels, u8::from(interventions.takes_out(backend)));
        }
    }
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
