//! Consul's rules for clients of blocking queries.

use std::time::Duration;

use tokio::time::Instant;

/// The index for the next call, given the one sent and the one returned. Zero does not block.
pub fn next_index(sent: u64, returned: Option<u64>) -> u64 {
    match returned.unwrap_or(0).max(1) {
        fallen if fallen < sent => 0,
        index => index,
    }
}

/// A token bucket: a lone change is acted on at once, and constant change cannot cause a busy loop.
pub struct Pace {
    burst: u32,
    refill: Duration,
    /// When the bucket will be full again.
    full_at: Instant,
}

impl Pace {
    /// Short enough that a new server is in use within five seconds, even while the catalog churns.
    const REFILL: Duration = Duration::from_secs(2);

    /// With the burst of two that Consul advises.
    pub fn new(now: Instant) -> Self {
        Self::with(2, Self::REFILL, now)
    }

    pub fn with(burst: u32, refill: Duration, now: Instant) -> Self {
        Self {
            burst,
            refill,
            full_at: now,
        }
    }

    /// How long it is until there is a token.
    pub fn delay(&self, now: Instant) -> Duration {
        self.full_at
            .saturating_duration_since(now + self.refill * self.burst.saturating_sub(1))
    }

    /// Takes a token, and gives how long to wait before using it.
    pub fn take(&mut self, now: Instant) -> Duration {
        let wait = self.delay(now);
        self.full_at = self.full_at.max(now) + self.refill;
        wait
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fallen_index_restarts_and_a_missing_one_still_blocks() {
        assert_eq!(next_index(7, Some(9)), 9);
        assert_eq!(next_index(7, Some(7)), 7);
        assert_eq!(next_index(7, Some(6)), 0);
        assert_eq!(next_index(0, Some(0)), 1);
        assert_eq!(next_index(1, None), 1);
    }

    #[test]
    fn two_calls_go_at_once_and_the_rest_are_spaced() {
        let mut now = Instant::now();
        let mut pace = Pace::new(now);
        let mut after = |idle| {
            now += Duration::from_secs(idle);
            let wait = pace.take(now);
            now += wait;
            wait.as_secs()
        };
        assert_eq!(
            [0, 0, 0, 0, 60, 0, 0].map(&mut after),
            [0, 0, 2, 2, 0, 0, 2]
        );
    }
}
