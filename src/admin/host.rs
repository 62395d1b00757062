//! The host's part of the status document.

use serde::{Deserialize, Serialize};

use crate::{
    control::Gateway,
    host::{
        shortage::{self, Shortage},
        stderr,
    },
};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct HostStatus {
    /// What this host has run out of lately.
    pub shortages: Vec<Shortage>,
    /// Set if the limit on descriptors has lowered the connection caps.
    pub lowered_caps: Option<String>,
    pub log_lines_dropped: u64,
}

impl HostStatus {
    pub fn collect(gateway: &Gateway) -> Self {
        Self {
            shortages: shortage::recent(),
            lowered_caps: gateway.connections.shortfall(),
            log_lines_dropped: stderr::dropped_lines(),
        }
    }

    /// One line for each problem of this host, with its remedy.
    pub fn problems(&self) -> Vec<String> {
        let line = |Shortage {
                        reason,
                        remedy,
                        count,
                        last,
                        ..
                    }: &Shortage| {
            let last = humantime::format_rfc3339_seconds(*last);
            format!("{reason} (failures: {count}, the last at {last}); {remedy}")
        };
        let dropped = (self.log_lines_dropped > 0).then(|| {
            let count = self.log_lines_dropped;
            format!("log lines dropped since the start: {count}; check the journal, or whatever reads standard error")
        });
        self.shortages
            .iter()
            .map(line)
            .chain(self.lowered_caps.clone())
            .chain(dropped)
            .collect()
    }
}
