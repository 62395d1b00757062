//! Recent round trips to a backend or through it to another datacenter, and when an answer counts as late.

use std::time::{Duration, Instant};

/// Below this, ordinary scheduling delays would cause hedges.
const MIN_HEDGE_DELAY: Duration = Duration::from_millis(5);
/// Half the client response timer, so that the second backend can answer before a last good answer is given.
pub(super) const MAX_HEDGE_DELAY: Duration = Duration::from_millis(200);
/// Several round trips through a client agent, which takes 1 to 4 ms.
const UNMEASURED_HEDGE_DELAY: Duration = Duration::from_millis(25);
/// An older measurement no longer counts against a backend, so one that was slow gets tried again.
const MEMORY: Duration = Duration::from_secs(2);

/// The smoothed round trip and its deviation, in microseconds, as RFC 6298 keeps them.
#[derive(Debug, Clone, Copy)]
struct Estimate {
    mean: f32,
    deviation: f32,
    measured: Instant,
}

#[derive(Debug, Default)]
pub(super) struct LatencyEstimate(Option<Estimate>);

impl LatencyEstimate {
    pub fn record(&mut self, round_trip: Duration, now: Instant) {
        let sample = round_trip.as_micros() as f32;
        let (mean, deviation) = match self.recent(now) {
            Some(Estimate {
                mean, deviation, ..
            }) => {
                let error = sample - mean;
                (
                    mean + error / 8.0,
                    deviation + (error.abs() - deviation) / 4.0,
                )
            }
            None => (sample, sample / 2.0),
        };
        self.0 = Some(Estimate {
            mean,
            deviation,
            measured: now,
        });
    }

    /// In microseconds, if there was an answer lately.
    pub fn recent_mean(&self, now: Instant) -> Option<f32> {
        self.recent(now).map(|estimate| estimate.mean)
    }

    /// How long an answer may take before it is late.
    pub fn hedge_delay(&self) -> Duration {
        let Some(estimate) = self.0 else {
            return UNMEASURED_HEDGE_DELAY;
        };
        let micros = 1.25 * estimate.mean + 4.0 * estimate.deviation;
        Duration::from_micros(micros as u64).clamp(MIN_HEDGE_DELAY, MAX_HEDGE_DELAY)
    }

    fn recent(&self, now: Instant) -> Option<Estimate> {
        self.0.filter(|estimate| now < estimate.measured + MEMORY)
    }
}

/// How far away a datacenter is. When even its quickest answer is late, the time is the datacenter's, and says nothing
/// about the backend that relayed the question.
#[derive(Debug, Default)]
pub(super) struct Distance {
    latency: LatencyEstimate,
    /// The quickest recent round trip through any backend, and when it was measured.
    quickest: Option<(Duration, Instant)>,
    /// When one of the datacenter's questions was last tried over TCP, after silence over UDP.
    pub last_speculation: Option<Instant>,
}

impl Distance {
    pub fn record(&mut self, round_trip: Duration, now: Instant) {
        self.latency.record(round_trip, now);
        if self
            .quickest
            .is_none_or(|(quickest, at)| round_trip <= quickest || now >= at + MEMORY)
        {
            self.quickest = Some((round_trip, now));
        }
    }

    pub fn is_far(&self) -> bool {
        self.quickest
            .is_some_and(|(quickest, _)| quickest > MIN_HEDGE_DELAY)
    }

    pub fn hedge_delay(&self) -> Duration {
        self.latency.hedge_delay()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hedge_delay_follows_the_round_trip_within_its_bounds() {
        let now = Instant::now();
        for (round_trip, expected) in [(1, 5..=5), (40, 50..=52), (900, 200..=200)] {
            let mut latency = LatencyEstimate::default();
            (0..50).for_each(|_| latency.record(Duration::from_millis(round_trip), now));
            assert!(
                expected.contains(&latency.hedge_delay().as_millis()),
                "{latency:?}"
            );
        }
    }

    #[test]
    fn an_old_measurement_is_forgotten() {
        let (mut latency, now) = (LatencyEstimate::default(), Instant::now());
        latency.record(Duration::from_millis(500), now);
        assert_eq!(latency.recent_mean(now + MEMORY), None);
        latency.record(Duration::from_millis(1), now + MEMORY);
        assert_eq!(latency.recent_mean(now + MEMORY), Some(1000.0));
    }
}
