//! The pace of the health rounds that workers ask for, with one backend.

use std::time::Duration;

use tokio::time::Instant;

/// This many rounds may start at once, so that a lone removal is confirmed without a wait.
const BURST: u32 = 3;
/// Half of what a query waits before it gets its last good answer.
const SPACING: Duration = Duration::from_millis(200);

/// A token bucket, so that constant requests cannot cause a busy loop.
pub struct RequestPace {
    /// When the bucket will be full again.
    full_at: Instant,
}

impl RequestPace {
    pub fn new(now: Instant) -> Self {
        Self { full_at: now }
    }

    /// How long it is until there is a token.
    pub fn delay(&self, now: Instant) -> Duration {
        self.full_at
            .saturating_duration_since(now + SPACING * (BURST - 1))
    }

    pub fn take_token(&mut self, now: Instant) {
        self.full_at = self.full_at.max(now) + SPACING;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn three_rounds_start_at_once_and_the_rest_are_spaced() {
        let mut now = Instant::now();
        let mut pace = RequestPace::new(now);
        let wait_after = |idle_seconds| {
            now += Duration::from_secs(idle_seconds);
            let wait = pace.delay(now);
            now += wait;
            pace.take_token(now);
            wait.as_millis()
        };
        assert_eq!(
            [0, 0, 0, 0, 0, 60, 0, 0, 0].map(wait_after),
            [0, 0, 0, 200, 200, 0, 0, 0, 200]
        );
    }
}
