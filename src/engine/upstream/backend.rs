//! One worker's knowledge of a backend: the probes' verdict, and its own experience.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use super::{
    attempt::Form,
    blame::{Blame, BlameRecord},
    latency::LatencyEstimate,
    limit::AdaptiveLimit,
};
use crate::{
    backend::{Health, Verdict},
    engine::{
        keys::ZoneKey,
        stats::{BackendCounters, BackendStats, Histogram},
    },
};

/// Differences well below this, in microseconds, do not attract traffic. Servers on one network are within it.
const LATENCY_SLACK: f32 = 1000.0;

/// How long a backend that rejected EDNS is asked without. Unbound remembers the same for as long.
const NO_EDNS_MEMORY: Duration = Duration::from_mins(15);

/// The order of preference. Better sorts first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    pub health: Health,
    pub avoided: bool,
    pub drained: bool,
    pub not_preferred: bool,
}

pub(super) struct Backend {
    pub counters: BackendCounters,
    zone: ZoneKey,
    verdict: Verdict,
    /// The verdict's health, lowered for a closed port that no verdict knows of yet.
    health: Health,
    /// No longer in the policy, and kept only for its unanswered attempts.
    retired: bool,
    histogram: Histogram,
    latency: LatencyEstimate,
    limit: AdaptiveLimit,
    last_answer: Option<Instant>,
    rejected_edns: Option<Instant>,
    blame: BlameRecord,
}

impl Backend {
    pub fn new(zone: ZoneKey, verdict: Verdict) -> Self {
        let (counters, histogram, latency, limit, blame) = Default::default();
        let health = verdict.health;
        Self {
            counters,
            zone,
            verdict,
            health,
            retired: false,
            histogram,
            latency,
            limit,
            last_answer: None,
            rejected_edns: None,
            blame,
        }
    }

    pub fn set_verdict(&mut self, verdict: Verdict, port_closed: bool) {
        if !self.verdict.health.is_usable() && verdict.health.is_usable() {
            self.blame = BlameRecord::default();
        }
        if verdict.edns && !self.verdict.edns {
            self.rejected_edns = None;
        }
        self.verdict = verdict;
        self.health = if port_closed {
            verdict.health.after_absence()
        } else {
            verdict.health
        };
    }

    pub fn verdict(&self) -> &Verdict {
        &self.verdict
    }

    pub fn zone(&self) -> ZoneKey {
        self.zone
    }

    pub fn retire(&mut self) {
        self.retired = true;
    }

    pub fn is_retired(&self) -> bool {
        self.retired
    }

    pub fn address(&self) -> SocketAddr {
        self.verdict.address
    }

    pub fn health(&self) -> Health {
        self.health
    }

    pub fn rank(&self, now: Instant) -> Rank {
        // A backend that is being retested gets one question at a time.
        let busy_with_retest =
            self.blame.suspected_of(now).is_some() && self.counters.outstanding > 0;
        Rank {
            health: self.health,
            avoided: busy_with_retest || self.blame.avoided_for(now).is_some(),
            drained: self.verdict.drained,
            not_preferred: !self.verdict.preferred,
        }
    }

    pub fn is_below(&self, max_attempts: usize) -> bool {
        (self.counters.outstanding as usize) < max_attempts
    }

    /// Whether the backend may be given a question that it does not have yet.
    pub fn has_room(&self, max_attempts: usize, now: Instant) -> bool {
        self.is_below(max_attempts) && self.limit.allows(self.counters.outstanding as usize, now)
    }

    /// Whether moving a question away from the backend needs no budget.
    pub fn is_suspect(&self, now: Instant) -> bool {
        !self.health.is_usable() || self.retired || self.blame.suspected_of(now).is_some()
    }

    /// Whether the backend was lately caught denying a name that exists.
    pub fn is_doubted(&self, now: Instant) -> bool {
        self.blame.suspected_of(now) == Some(Blame::FalseNxdomain)
    }

    /// An overloaded backend keeps answering earlier questions; a dead one does not.
    pub fn has_answered_since(&self, then: Instant) -> bool {
        self.last_answer.is_some_and(|answered| answered > then)
    }

    /// The backend's share of new flights, relative to others of its rank.
    pub fn weight(&self, now: Instant) -> f32 {
        let mean = self.latency.recent_mean(now).unwrap_or(0.0);
        1.0 / ((mean + LATENCY_SLACK) * (1 + self.counters.outstanding) as f32)
    }

    pub fn form(&self, now: Instant) -> Form {
        let rejects_edns = !self.verdict.edns
            || self
                .rejected_edns
                .is_some_and(|at| now < at + NO_EDNS_MEMORY);
        if rejects_edns {
            Form::WithoutEdns
        } else {
            Form::Edns
        }
    }

    pub fn note_rejected_edns(&mut self, now: Instant) {
        self.rejected_edns = Some(now);
    }

    pub fn hedge_delay(&self) -> Duration {
        self.latency.hedge_delay()
    }

    /// Records a proper answer. Its round trip is unknown if this host was paused meanwhile.
    pub fn answered(&mut self, round_trip: Option<Duration>, has_records: bool, now: Instant) {
        self.counters.answers += 1;
        self.last_answer = Some(now);
        self.blame
            .answered(round_trip.unwrap_or_default(), has_records, now);
        if let Some(round_trip) = round_trip {
            self.limit
                .answered(round_trip, self.counters.outstanding as usize + 1, now);
        }
    }

    /// Records a round trip that was this backend's own doing, and no other datacenter's.
    pub fn note_latency(&mut self, round_trip: Duration, now: Instant) {
        self.histogram.record(round_trip);
        self.latency.record(round_trip, now);
    }

    /// Records a fault. True if that takes the backend out of use.
    pub fn fault(&mut self, blame: Blame, now: Instant) -> bool {
        let avoided = self.blame.fault(blame, now);
        self.counters.blames += u64::from(avoided);
        avoided
    }

    pub fn stats(&self, now: Instant) -> BackendStats {
        BackendStats {
            counters: self.counters,
            latency: self.histogram.clone(),
            recent_latency: self
                .latency
                .recent_mean(now)
                .map(|mean| Duration::from_micros(mean as u64)),
            blamed: self.blame.avoided_for(now).map(Blame::reason),
        }
    }
}
