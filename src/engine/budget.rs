//! Token buckets for extra attempts. Agents share the same servers, so unbounded retries would feed an overload.

use std::time::Instant;

#[derive(Debug, Clone, Copy)]
pub(super) enum Spend {
    /// A hedge, a retry or a resend.
    Extra,
    /// A second opinion on an NXDOMAIN.
    Opinion,
}

/// For each kind of [`Spend`]: tokens earned by each flight, tokens earned each second, and the most that can be saved.
/// Opinions save more because a restarted agent says NXDOMAIN to everything in flight before it can be blamed.
const TERMS: [(f32, f32, f32); 2] = [(0.1, 5.0, 40.0), (0.2, 20.0, 200.0)];

#[derive(Debug)]
pub(super) struct Budget {
    tokens: [f32; 2],
    /// Multiplies the income by time and the savings.
    scale: f32,
    refilled: Option<Instant>,
}

impl Budget {
    pub fn new(scale: f32) -> Self {
        Self { tokens: TERMS.map(|(_, _, most)| most * scale), scale, refilled: None }
    }

    pub fn earn(&mut self) {
        self.add(|(per_flight, _, _)| per_flight);
    }

    fn add(&mut self, income: impl Fn((f32, f32, f32)) -> f32) {
        for (tokens, terms) in self.tokens.iter_mut().zip(TERMS) {
            *tokens = (*tokens + income(terms)).min(terms.2 * self.scale);
        }
    }

    pub fn can_afford(&mut self, spend: Spend, now: Instant) -> bool {
        let seconds = self.refilled.replace(now).map_or(0.0, |then| (now - then).as_secs_f32()) * self.scale;
        self.add(|(_, per_second, _)| per_second * seconds);
        self.tokens[spend as usize] >= 1.0
    }

    pub fn pay(&mut self, spend: Spend) {
        self.tokens[spend as usize] -= 1.0;
    }
}
