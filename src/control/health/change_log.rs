//! A zone's log: one line for each change, and no flood from a backend that flaps.

use std::{
    collections::HashMap,
    net::SocketAddr,
    time::{Duration, Instant},
};

use tracing::{info, warn};

use super::{BackendReport, ZoneReport};
use crate::backend::Health;

const WINDOW: Duration = Duration::from_secs(60);
const LINES_PER_WINDOW: u32 = 12;

#[derive(Clone, Default)]
pub struct ChangeLog {
    backends: HashMap<SocketAddr, Entry>,
    notes: Vec<String>,
    notes_budget: LineBudget,
}

#[derive(Clone, Default)]
struct Entry {
    logged: Option<(Health, &'static str, bool)>,
    budget: LineBudget,
}

#[derive(Clone, Default)]
struct LineBudget {
    window: Option<Instant>,
    used: u32,
}

impl LineBudget {
    fn take(&mut self, now: Instant) -> bool {
        if self
            .window
            .is_none_or(|start| now.duration_since(start) >= WINDOW)
        {
            *self = Self {
                window: Some(now),
                used: 0,
            };
        }
        self.used = self.used.saturating_add(1);
        self.used <= LINES_PER_WINDOW
    }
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
            let verdict = Some((backend.health, backend.cause, backend.maintenance));
            if entry.logged != verdict && entry.budget.take(now) {
                entry.logged = verdict;
                log(zone, backend);
                if entry.budget.used == LINES_PER_WINDOW {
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
        self.notes.retain(|note| report.notes.contains(note));
        for note in &report.notes {
            if !self.notes.contains(note) && self.notes_budget.take(now) {
                warn!(zone, "{note}");
                self.notes.push(note.clone());
            }
        }
    }
}

fn log(zone: &str, backend: &BackendReport) {
    let (
        BackendReport {
            address,
            cause,
            reason,
            ..
        },
        state,
    ) = (backend, backend.state());
    match &backend.remedy {
        Some(remedy) => warn!(
            zone,
            cause, remedy, "backend {address} is {state}: {reason}"
        ),
        None => info!(zone, cause, "backend {address} is {state}: {reason}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_budget_runs_out_and_returns() {
        let (mut budget, now) = (LineBudget::default(), Instant::now());
        assert_eq!(
            (0..100).filter(|_| budget.take(now)).count(),
            LINES_PER_WINDOW as usize
        );
        assert!(budget.take(now + WINDOW));
    }
}
