//! The scenarios. Each measures its subjects, and judges dnsgate against its targets.

mod busy;
mod faults;
mod memory;
mod scale;
mod soak;
mod speed;
mod streams;

use anyhow::{Context, Result};

use crate::lab::Lab;
use crate::report::Table;

pub struct Scenario {
    pub name: &'static str,
    pub summary: &'static str,
    pub run: fn(&Lab) -> Result<Vec<Table>>,
}

static ALL: [Scenario; 13] = [
    Scenario {
        name: "busy",
        summary: "three real servers, 1,000 services and 100 moves a second",
        run: busy::busy,
    },
    Scenario {
        name: "quiet",
        summary: "the same catalog, standing still",
        run: busy::quiet,
    },
    Scenario {
        name: "ports",
        summary: "full load, with each query from another port than the last",
        run: speed::ports,
    },
    Scenario {
        name: "steady",
        summary: "CPU at 1,000 and 10,000 queries a second",
        run: speed::steady,
    },
    Scenario {
        name: "roundtrip",
        summary: "one query at a time",
        run: speed::round_trip,
    },
    Scenario {
        name: "large",
        summary: "Consul's answer with 100 SRV records",
        run: speed::large,
    },
    Scenario {
        name: "scale",
        summary: "ten times the zones, backends, networks or cached names",
        run: scale::scale,
    },
    Scenario {
        name: "overload",
        summary: "right answers at twice the subject's capacity",
        run: faults::overload,
    },
    Scenario {
        name: "failover",
        summary: "one of three backends killed or frozen at 20,000 a second",
        run: faults::failover,
    },
    Scenario {
        name: "idle",
        summary: "CPU and memory with no queries",
        run: memory::idle,
    },
    Scenario {
        name: "flood",
        summary: "memory under ten million new names",
        run: memory::flood,
    },
    Scenario {
        name: "streams",
        summary: "memory under TCP clients that never read or never finish a query",
        run: streams::streams,
    },
    Scenario {
        name: "soak",
        summary: "UDP, TCP, DoT and DoH with reloads and backend faults, under a memory cap",
        run: soak::soak,
    },
];

/// The scenarios with these names. With no names, all but the soak.
pub fn select(names: &[String]) -> Result<Vec<&'static Scenario>> {
    if names.is_empty() {
        return Ok(ALL
            .iter()
            .filter(|scenario| scenario.name != "soak")
            .collect());
    }
    let find = |name: &String| {
        let found = ALL.iter().find(|scenario| scenario.name == name);
        found.with_context(|| format!("no scenario {name:?}; benches/compare --help lists them"))
    };
    names.iter().map(find).collect()
}

/// One line for each, for `--help`.
pub fn list() -> String {
    let line = |scenario: &Scenario| format!("  {:<11}{}\n", scenario.name, scenario.summary);
    ALL.iter().map(line).collect()
}
