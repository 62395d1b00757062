//! Token buckets for extra attempts. Agents share the same servers, so unbounded retries would feed an overload.

use std::time::Instant;

use crate::engine::zone::{NameGroup, Outlook, PerGroup};

#[derive(Debug, Clone, Copy)]
pub(super) enum Expense {
    /// A hedge, a retry or a resend.
    Extra,
    SecondOpinion,
}

struct Terms {
    earned_per_flight: f32,
    earned_per_second: f32,
    most_saved: f32,
}

/// One name group's terms, for each [`Expense`].
const TERMS: [Terms; 2] = [
    // A tenth more load at most. The savings cover what is in flight to a backend when it fails.
    Terms {
        earned_per_flight: 0.1,
        earned_per_second: 5.0,
        most_saved: 40.0,
    },
    // More, because a restarted agent says NXDOMAIN to everything in flight before it can be blamed.
    Terms {
        earned_per_flight: 0.2,
        earned_per_second: 20.0,
        most_saved: 200.0,
    },
];
/// The zone's own bucket is this many groups' worth, so no single group can empty it.
const ZONE_SCALE: f32 = 3.0;

struct Bucket {
    tokens: [f32; 2],
    /// Multiplies the income by time and the savings.
    scale: f32,
    refilled: Option<Instant>,
}

impl Default for Bucket {
    fn default() -> Self {
        Self::new(1.0)
    }
}

impl Bucket {
    fn new(scale: f32) -> Self {
        Self {
            tokens: TERMS.map(|terms| terms.most_saved * scale),
            scale,
            refilled: None,
        }
    }

    fn add(&mut self, income: impl Fn(&Terms) -> f32) {
        for (tokens, terms) in self.tokens.iter_mut().zip(&TERMS) {
            *tokens = (*tokens + income(terms)).min(terms.most_saved * self.scale);
        }
    }

    fn can_afford(&mut self, expense: Expense, now: Instant) -> bool {
        let seconds = self
            .refilled
            .replace(now)
            .map_or(0.0, |then| (now - then).as_secs_f32());
        let scale = self.scale;
        self.add(|terms| terms.earned_per_second * seconds * scale);
        self.tokens[expense as usize] >= 1.0
    }
}

/// A zone's budgets. An extra attempt is paid for twice: by its name group, and by all the groups that fare alike. So
/// no number of dead datacenters can spend what the live ones need.
pub(super) struct Budgets {
    answered: Bucket,
    unanswered: Bucket,
    groups: PerGroup<Bucket>,
}

impl Default for Budgets {
    fn default() -> Self {
        Self {
            answered: Bucket::new(ZONE_SCALE),
            unanswered: Bucket::new(ZONE_SCALE),
            groups: PerGroup::default(),
        }
    }
}

impl Budgets {
    fn buckets(&mut self, group: NameGroup, outlook: Outlook) -> [&mut Bucket; 2] {
        let shared = if outlook == Outlook::Answered {
            &mut self.answered
        } else {
            &mut self.unanswered
        };
        [shared, self.groups.get(group)]
    }

    pub fn flight_started(&mut self, group: NameGroup, outlook: Outlook) {
        for bucket in self.buckets(group, outlook) {
            bucket.add(|terms| terms.earned_per_flight);
        }
    }

    pub fn try_spend(
        &mut self,
        group: NameGroup,
        outlook: Outlook,
        expense: Expense,
        now: Instant,
    ) -> bool {
        let mut buckets = self.buckets(group, outlook);
        let affordable = buckets
            .iter_mut()
            .all(|bucket| bucket.can_afford(expense, now));
        if affordable {
            for bucket in buckets {
                bucket.tokens[expense as usize] -= 1.0;
            }
        }
        affordable
    }
}
