//! Keeps a fault that repeats from flooding the log.

use std::time::{Duration, Instant};

const WINDOW: Duration = Duration::from_secs(60);

/// Allows `LINES` lines a minute.
#[derive(Debug, Clone, Copy, Default)]
pub struct LogThrottle<const LINES: u32 = 1> {
    window_start: Option<Instant>,
    used: u32,
}

impl<const LINES: u32> LogThrottle<LINES> {
    pub const fn new() -> Self {
        Self {
            window_start: None,
            used: 0,
        }
    }

    /// Whether a line may be written now. If so, the line is counted.
    pub fn allows(&mut self, now: Instant) -> bool {
        if self.is_over(now) {
            self.window_start = Some(now);
            self.used = 0;
        }
        if self.is_spent() {
            return false;
        }
        self.used += 1;
        true
    }

    /// Whether the minute has ended, so that this throttle is as good as new.
    pub fn is_over(&self, now: Instant) -> bool {
        self.window_start.is_none_or(|start| now >= start + WINDOW)
    }

    /// Whether the minute's lines are used up.
    pub fn is_spent(&self) -> bool {
        self.used >= LINES
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_allowance_runs_out_and_returns() {
        let (mut throttle, now) = (LogThrottle::<12>::new(), Instant::now());
        assert_eq!((0..100).filter(|_| throttle.allows(now)).count(), 12);
        assert!(!throttle.allows(now + WINDOW / 2) && throttle.allows(now + WINDOW));
    }
}
