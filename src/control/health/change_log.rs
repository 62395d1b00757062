//! A zone's log: one line for each change, and no flood from a backend that flaps.

use std::{collections::HashMap, net::SocketAddr, time::Instant};

use tracing::{info, warn};

use super::ZoneReport;
use crate::{
    backend::{BackendReport, BackendState, Cause, Health},
    throttle::LogThrottle,
};

type Throttle = LogThrottle<12>;

#[derive(Clone, Default)]
pub struct ChangeLog {
    backends: HashMap<SocketAddr, Logged>,
    notes: Vec<String>,
    notes_throttle: Throttle,
}

#[derive(Clone, Default)]
struct Logged {
    state: Option<LoggedState>,
    throttle: Throttle,
}

/// A change in any of these is worth a line.
#[derive(Clone, Copy, PartialEq, Eq)]
struct LoggedState {
    state: BackendState,
    cause: Cause,
    maintenance: bool,
}

impl ChangeLog {
    /// Logs where `report` differs from what was last logged. So a line that is held back comes later, if still true.
    pub fn write(&mut self, report: &ZoneReport, now: Instant) {
        let zone = report.name.as_str();
        for backend in report
            .backends
            .iter()
            .filter(|backend| backend.health != Health::Unprobed)
        {
            let entry = self.backends.entry(backend.address).or_default();
            let verdict = Some(LoggedState {
                state: backend.state(),
                cause: backend.cause,
                maintenance: backend.maintenance,
            });
            if entry.state != verdict && entry.throttle.allows(now) {
                entry.state = verdict;
                log(zone, backend);
                if entry.throttle.is_spent() {
                    warn!(
                        zone,
                        "backend {} is flapping; its changes are not logged for up to a minute",
                        backend.address
                    );
                }
            }
        }
        self.backends.retain(|address, _| {
            let listed = report
                .backends
                .iter()
                .any(|backend| backend.address == *address);
            if !listed {
                info!(zone, "backend {address} is no longer listed");
            }
            listed
        });
        let notes = report.notes.iter().chain(&report.quiet_notes);
        self.notes
            .retain(|logged| notes.clone().any(|note| note == logged));
        for note in notes {
            if self.notes.contains(note) || !self.notes_throttle.allows(now) {
                continue;
            }
            if report.notes.contains(note) {
                warn!(zone, "{note}");
            } else {
                info!(zone, "{note}");
            }
            self.notes.push(note.clone());
        }
    }
}

fn log(zone: &str, backend: &BackendReport) {
    let line = format!(
        "backend {} is {}: {}",
        backend.address,
        backend.state(),
        backend.reason
    );
    let cause = backend.cause.to_string();
    match &backend.remedy {
        Some(remedy) if backend.cause != Cause::NeverAnswered => {
            warn!(zone, cause, remedy, "{line}")
        }
        _ => info!(zone, cause, "{line}"),
    }
}
