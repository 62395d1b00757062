//! One worker's own experience of a backend: its speed, its load, and whether it is to blame.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use super::{BackendCounters, BackendStats, Histogram};
use crate::policy::{Backend, Standing};

slotmap::new_key_type! { pub(super) struct BackendKey; }

const MIN_HEDGE_DELAY: Duration = Duration::from_millis(5);
const MAX_HEDGE_DELAY: Duration = Duration::from_millis(200);
const UNMEASURED_HEDGE_DELAY: Duration = Duration::from_millis(25);
/// An older measurement no longer counts against a backend, so one that was slow gets tried again.
const LATENCY_MEMORY: Duration = Duration::from_secs(2);
/// Differences well below this, in microseconds, do not attract traffic.
const LATENCY_SLACK: f32 = 1000.0;

/// Faults add points and each proper answer takes one away.
const BLAME_POINTS: u8 = 6;
const FIRST_BLAME: Duration = Duration::from_secs(1);
const LONGEST_BLAME: Duration = Duration::from_secs(4);
/// After blame comes probation, which ends after this long, or after this many answers with records.
const PROBATION: Duration = Duration::from_secs(10);
const PROBATION_ANSWERS: u8 = 3;
/// A late answer that comes within this shows a pause rather than a fault.
const HICCUP: Duration = Duration::from_millis(50);

/// What a backend did wrong, while another got the same question right or with its port closed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Blame {
    Silence,
    Error,
    FalseNxdomain,
    Unreachable,
}

impl Blame {
    pub fn reason(self) -> &'static str {
        match self {
            Self::Silence => "it was silent on questions that another backend answered",
            Self::Error => "it gave errors for questions that another backend answered",
            Self::FalseNxdomain => "it said NXDOMAIN for a name that another backend has",
            Self::Unreachable => "its port is closed or unreachable",
        }
    }

    fn points(self) -> u8 {
        match self {
            Self::Silence => 2,
            Self::Error => 3,
            Self::FalseNxdomain | Self::Unreachable => BLAME_POINTS,
        }
    }
}

/// The order of preference: by the probes' verdict, then by blame.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    pub standing: Standing,
    pub avoided: bool,
}

#[derive(Debug, Clone, Copy)]
struct Sentence {
    blame: Blame,
    until: Instant,
    length: Duration,
    answers_owed: u8,
}

/// The smoothed round trip and its deviation, in microseconds, as RFC 6298 keeps them.
#[derive(Debug, Clone, Copy)]
struct Latency {
    mean: f32,
    deviation: f32,
    measured: Instant,
}

pub(super) struct BackendState {
    pub address: SocketAddr,
    pub standing: Standing,
    /// No longer in the policy, and kept only for its unanswered attempts.
    pub retired: bool,
    pub counters: BackendCounters,
    histogram: Histogram,
    latency: Option<Latency>,
    points: u8,
    sentence: Option<Sentence>,
}

impl BackendState {
    pub fn new(backend: &Backend) -> Self {
        Self {
            address: backend.address,
            standing: backend.standing,
            retired: false,
            counters: BackendCounters::default(),
            histogram: Histogram::default(),
            latency: None,
            points: 0,
            sentence: None,
        }
    }

    pub fn set_standing(&mut self, standing: Standing) {
        if self.standing.is_down() && standing.is_usable() {
            (self.points, self.sentence) = (0, None);
        }
        self.standing = standing;
        self.retired = false;
    }

    pub fn rank(&self, now: Instant) -> Rank {
        // On probation it gets one question at a time.
        let avoided =
            self.under_sentence(now).is_some_and(|sentence| now < sentence.until || self.counters.outstanding > 0);
        Rank { standing: self.standing, avoided }
    }

    /// The blame or probation in force.
    fn under_sentence(&self, now: Instant) -> Option<Sentence> {
        self.sentence.filter(|sentence| now < sentence.until + PROBATION)
    }

    /// Whether moving a question away from it needs no budget.
    pub fn is_suspect(&self, now: Instant) -> bool {
        self.standing.is_down() || self.retired || self.under_sentence(now).is_some()
    }

    /// Whether it was lately caught denying a name that exists.
    pub fn is_doubted(&self, now: Instant) -> bool {
        self.under_sentence(now).is_some_and(|sentence| sentence.blame == Blame::FalseNxdomain)
    }

    /// An overloaded backend keeps answering earlier questions; a dead one does not.
    pub fn has_answered_since(&self, then: Instant) -> bool {
        self.latency.is_some_and(|latency| latency.measured > then)
    }

    fn recent_latency(&self, now: Instant) -> Option<Latency> {
        self.latency.filter(|latency| now < latency.measured + LATENCY_MEMORY)
    }

    /// Its share of new flights, relative to others of its rank.
    pub fn weight(&self, now: Instant) -> f32 {
        let mean = self.recent_latency(now).map_or(0.0, |latency| latency.mean);
        1.0 / ((mean + LATENCY_SLACK) * (1 + self.counters.outstanding) as f32)
    }

    /// How long an answer may take before it is late.
    pub fn hedge_delay(&self) -> Duration {
        self.latency.map_or(UNMEASURED_HEDGE_DELAY, |Latency { mean, deviation, .. }| {
            Duration::from_micros((1.25 * mean + 4.0 * deviation) as u64).clamp(MIN_HEDGE_DELAY, MAX_HEDGE_DELAY)
        })
    }

    /// Records a proper answer.
    pub fn answered(&mut self, round_trip: Duration, has_records: bool, now: Instant) {
        self.counters.answers += 1;
        self.histogram.record(round_trip);
        let sample = round_trip.as_micros() as f32;
        let (mean, deviation) = match self.recent_latency(now) {
            Some(Latency { mean, deviation, .. }) => {
                (mean + (sample - mean) / 8.0, deviation + ((sample - mean).abs() - deviation) / 4.0)
            }
            None => (sample, sample / 2.0),
        };
        self.latency = Some(Latency { mean, deviation, measured: now });
        self.points = self.points.saturating_sub(1);
        if let Some(sentence) = &mut self.sentence {
            if has_records && now >= sentence.until {
                sentence.answers_owed = sentence.answers_owed.saturating_sub(1);
            }
            let paused = sentence.blame == Blame::Silence && sentence.length == FIRST_BLAME && round_trip < HICCUP;
            if sentence.answers_owed == 0 || paused {
                self.sentence = None;
            }
        }
    }

    /// Records a fault. True if that takes the backend out of use.
    pub fn fault(&mut self, blame: Blame, now: Instant) -> bool {
        let length = match self.under_sentence(now) {
            Some(sentence) if now < sentence.until => {
                // The graver charge stands, since it decides whether NXDOMAIN is believed.
                if blame == Blame::FalseNxdomain {
                    self.sentence = Some(Sentence { blame, ..sentence });
                }
                return false;
            }
            Some(sentence) => (sentence.length * 2).min(LONGEST_BLAME),
            None => {
                self.points += blame.points();
                if self.points < BLAME_POINTS {
                    return false;
                }
                FIRST_BLAME
            }
        };
        self.points = 0;
        self.sentence = Some(Sentence { blame, until: now + length, length, answers_owed: PROBATION_ANSWERS });
        self.counters.blames += 1;
        true
    }

    pub fn stats(&self, now: Instant) -> BackendStats {
        BackendStats {
            counters: self.counters,
            latency: self.histogram.clone(),
            recent_latency: self.recent_latency(now).map(|latency| Duration::from_micros(latency.mean as u64)),
            blamed: self.sentence.filter(|sentence| now < sentence.until).map(|sentence| sentence.blame.reason()),
        }
    }
}
