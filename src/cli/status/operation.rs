//! The rows of `status` for what commands have changed, the query log and the certificates.

use std::{
    collections::BTreeSet,
    time::{Duration, SystemTime},
};

use anstyle::Style;

use crate::{
    cli::terminal::{BAD, PLAIN, WARNING, time_left},
    control::operator::Term,
    observe::{OperationStatus, certificates::CertificateExpiry, status::Status},
    query_log::DestinationStatus,
};

/// As in the alert DnsgateCertificateExpiring.
const EXPIRY_NOTICE: Duration = Duration::from_secs(30 * 86_400);

pub fn operation_rows(status: &Status) -> Vec<(&'static str, (Style, String))> {
    let OperationStatus {
        drains,
        overrides,
        log_level,
        query_log,
        certificates,
    } = &status.operation;
    let mut rows = Vec::new();
    rows.extend(
        drains
            .iter()
            .map(|drain| ("drained", change(drain.address.to_string(), drain.term))),
    );
    let backends = status.zones.iter().flat_map(|zone| &zone.backends);
    for address in BTreeSet::from_iter(
        backends
            .filter(|backend| backend.report.maintenance)
            .map(|backend| backend.report.address),
    ) {
        rows.push((
            "drained",
            (
                WARNING,
                format!("{address}, while it is in Consul's maintenance mode"),
            ),
        ));
    }
    for it in overrides {
        let records = format!(
            "{} {} {}",
            it.records.name(),
            it.records.rtype(),
            it.values_text()
        );
        rows.push(("override", change(records, it.term)));
    }
    rows.extend(log_level.map(|it| ("log level", change(it.level.to_string(), it.term))));
    rows.extend(query_log.iter().map(|it| ("query log", destination(it))));
    // The soonest always, so that one sees that certificates are looked at.
    let worth_a_row = |(index, it): &(usize, &CertificateExpiry)| *index == 0 || expires_soon(it);
    rows.extend(
        certificates
            .iter()
            .enumerate()
            .filter(worth_a_row)
            .map(|(_, it)| ("certificate", expiry(it))),
    );
    rows
}

fn change(what: String, Term { uid, until, .. }: Term) -> (Style, String) {
    let end = until.map_or("until further notice".into(), |end| {
        format!("for another {}", time_left(end))
    });
    (WARNING, format!("{what}, {end}, by user {uid}"))
}

fn destination(
    DestinationStatus {
        target,
        written,
        dropped,
        error,
        ..
    }: &DestinationStatus,
) -> (Style, String) {
    let counts = format!("{written} written, {dropped} dropped");
    match error {
        Some(error) => (BAD, format!("{target} FAILS: {error} ({counts})")),
        None => (
            if *dropped > 0 { WARNING } else { PLAIN },
            format!("{target}: {counts}"),
        ),
    }
}

fn expires_soon(certificate: &CertificateExpiry) -> bool {
    certificate.expires < SystemTime::now() + EXPIRY_NOTICE
}

fn expiry(
    certificate @ CertificateExpiry {
        expires,
        role,
        source,
        ..
    }: &CertificateExpiry,
) -> (Style, String) {
    let which = format!("{source} ({})", role.as_str());
    if *expires <= SystemTime::now() {
        return (
            BAD,
            format!(
                "{which} EXPIRED at {}",
                humantime::format_rfc3339_seconds(*expires)
            ),
        );
    }
    (
        if expires_soon(certificate) {
            WARNING
        } else {
            PLAIN
        },
        format!("{which} expires in {}", time_left(*expires)),
    )
}
