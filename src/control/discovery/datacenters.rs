//! Whether the federation's other datacenters can be reached, and how fast.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream};

use super::READ_TIMEOUT;
use crate::{
    consul::AgentClient, control::health::zone::ZoneMonitor, policy::consul_name, text::excerpt,
};

/// Probe intervals between passes. Each read crosses the WAN, and the alert waits for minutes anyway.
const INTERVALS: u32 = 3;
/// A read of a dead datacenter can hang, and must leave the agent's other connections to the rounds.
const PARALLEL_READS: usize = 2;
/// Bounds the series in the metrics, and the time that one pass takes.
const MAX_DATACENTERS: usize = 64;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DatacenterReport {
    pub name: String,
    /// Why the datacenter cannot be reached, in Consul's words.
    pub outage: Option<String>,
    /// How much longer a read took than a local one, when the datacenter became [slow](DatacenterReport::SLOW).
    pub delay: Option<Duration>,
}

impl DatacenterReport {
    pub const REMEDY: &str = "check that its servers run, and ports 8300 and 8302 between the datacenters; `consul members -wan` lists them";
    /// The longest hedge delay, from which on every query for the datacenter counts as late.
    pub const SLOW: Duration = Duration::from_millis(200);

    pub fn outage_note(&self) -> Option<String> {
        let (name, why) = (&self.name, self.outage.as_ref()?);
        Some(format!(
            "datacenter {name} cannot be reached ({why}); {}",
            Self::REMEDY
        ))
    }

    pub fn slowness_note(&self) -> Option<String> {
        let (name, millis) = (&self.name, self.delay?.as_millis());
        Some(format!(
            "datacenter {name} is slow: its answers take about {millis} ms more than local ones"
        ))
    }
}

pub async fn follow(zone: Arc<ZoneMonitor>) {
    let is_reverse =
        consul_name::domain(zone.plan.name.wire()).is_none() && !zone.plan.name.is_root();
    if is_reverse {
        return;
    }
    loop {
        let has_read = read_datacenters(&zone).await;
        zone.pause(if has_read { INTERVALS } else { 1 }).await;
    }
}

/// Reads the other datacenters that the zone's names can ask for. False if no backend is usable to ask through.
pub async fn read_datacenters(zone: &Arc<ZoneMonitor>) -> bool {
    let report = zone.report();
    if report.usable_backends() == 0 {
        return false;
    }
    let only = zone.plan.datacenter_in(&zone.plan.name);
    for agent in report.agents() {
        let started = Instant::now();
        let all = agent.datacenters(READ_TIMEOUT).await.unwrap_or_default();
        let (Some((_own, others)), local_time) = (all.split_first(), started.elapsed()) else {
            continue;
        };
        let mut others = others.to_vec();
        others.retain(|name| {
            only.as_ref()
                .is_none_or(|only| only.eq_ignore_ascii_case(name))
        });
        others.sort_unstable();
        others.truncate(MAX_DATACENTERS);
        let reads: Vec<_> = others
            .iter()
            .map(|name| read_one(&agent, name, local_time, &report.datacenters))
            .collect();
        let found: Vec<_> = stream::iter(reads).buffered(PARALLEL_READS).collect().await;
        zone.update(|facts| facts.datacenters = found.into_iter().flatten().collect());
        break;
    }
    true
}

/// If the read cannot tell the datacenter's state, its `known` report stands.
async fn read_one(
    agent: &AgentClient,
    name: &str,
    local_time: Duration,
    known: &[DatacenterReport],
) -> Option<DatacenterReport> {
    let mut report = DatacenterReport {
        name: excerpt(name),
        outage: None,
        delay: None,
    };
    let earlier = known.iter().find(|known| known.name == report.name);
    // Consul moves on to another server after an error, so one dead or slow server says nothing of the datacenter.
    for _ in 0..2 {
        let started = Instant::now();
        let Ok(outage) = agent.datacenter_outage(name, READ_TIMEOUT).await else {
            return earlier.cloned();
        };
        let delay = started.elapsed().saturating_sub(local_time);
        let is_slow = outage.is_none() && delay >= DatacenterReport::SLOW;
        report.delay = if is_slow { Some(delay) } else { None };
        report.outage = outage;
        if report.outage.is_none() && !is_slow {
            break;
        }
    }
    // The figure and the words of the error vary from read to read, and are no news.
    let condition = |report: &DatacenterReport| (report.outage.is_some(), report.delay.is_some());
    match earlier {
        Some(earlier) if condition(earlier) == condition(&report) => Some(earlier.clone()),
        _ => Some(report),
    }
}
