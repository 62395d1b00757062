//! Rates, worked out from one frame's counters and the next's.

use std::{collections::VecDeque, rc::Rc};

use serde::Serialize;

use crate::{
    admin::socket::TopFrame,
    engine::Outcome,
    observe::status::{BackendStatus, Status, ZoneStatus},
};

/// Two minutes of history, at one frame a second.
pub const POINTS: usize = 120;

/// The traffic between two frames. Rates are in queries a second, and latencies in seconds.
#[derive(Debug, Clone, Copy, Default, Serialize)]
pub struct Point {
    #[serde(rename = "queries_per_second")]
    pub rate: f64,
    #[serde(rename = "nxdomain_per_second")]
    pub nxdomain: f64,
    /// Every rcode but NOERROR and NXDOMAIN.
    #[serde(rename = "errors_per_second")]
    pub errors: f64,
    #[serde(rename = "cached_per_second")]
    pub cached: f64,
    #[serde(rename = "stale_per_second")]
    pub stale: f64,
    #[serde(rename = "median_seconds")]
    pub median: Option<f64>,
    #[serde(rename = "p99_seconds")]
    pub p99: Option<f64>,
}

#[derive(Clone, Default)]
pub struct History {
    pub latest: Option<Rc<TopFrame>>,
    /// The frame before, if the counters of the two can be compared.
    previous: Option<Rc<TopFrame>>,
    /// Oldest first.
    pub points: VecDeque<Point>,
    /// Why the latest frame is out of date.
    pub trouble: Option<String>,
}

impl History {
    pub fn add(&mut self, frame: TopFrame) {
        self.previous = None;
        if let Some(before) = self.latest.take()
            && are_comparable(&before.status, &frame.status)
        {
            if self.points.len() == POINTS {
                self.points.pop_front();
            }
            self.points
                .push_back(Point::between(&before.status, &frame.status));
            self.previous = Some(before);
        }
        self.latest = Some(Rc::new(frame));
        self.trouble = None;
    }

    /// How many answers a second a backend of the latest frame supplied.
    pub fn backend_rate(&self, zone: &ZoneStatus, backend: &BackendStatus) -> Option<f64> {
        let before = &self.previous.as_ref()?.status;
        let now = &self.latest.as_ref()?.status;
        let zone_before = before.zones.iter().find(|other| other.name == zone.name)?;
        let backend_before = zone_before
            .backends
            .iter()
            .find(|other| other.report.address == backend.report.address)?;
        let answers = backend
            .answers_used
            .saturating_sub(backend_before.answers_used);
        Some(answers as f64 / (now.uptime_seconds - before.uptime_seconds))
    }
}

/// A restart resets the counters, and they read zero while a worker is stuck.
fn are_comparable(before: &Status, now: &Status) -> bool {
    before.started == now.started
        && before.live
        && now.live
        && before.uptime_seconds < now.uptime_seconds
}

impl Point {
    fn between(before: &Status, now: &Status) -> Self {
        let traffic = now.traffic.since(&before.traffic);
        let rate = |count: u64| count as f64 / (now.uptime_seconds - before.uptime_seconds);
        let errors = traffic
            .rcodes
            .iter()
            .filter(|(rcode, _)| !["NOERROR", "NXDOMAIN"].contains(&rcode.as_str()));
        Self {
            rate: rate(traffic.queries),
            nxdomain: rate(traffic.rcode("NXDOMAIN")),
            errors: rate(errors.map(|(_, count)| count).sum()),
            cached: rate(traffic.outcome(Outcome::Cached) + traffic.outcome(Outcome::Watched)),
            stale: rate(traffic.outcome(Outcome::Stale)),
            median: traffic.latency.quantile(0.5),
            p99: traffic.latency.quantile(0.99),
        }
    }
}
