//! Whether a set of addresses is all of them.
//!
//! With `a_record_limit`, an agent gives a new random subset each time, and does not say so. Such a sample must not
//! be reused, and proves no removal. An answer is whole if its agent has lately given a larger one. An answer of the
//! largest size is whole if it comes the same too often for chance.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use foldhash::HashMap;

/// A reload of the agent can bring a limit, so a large answer is evidence for this long only.
const LARGEST_REMEMBERED_FOR: Duration = Duration::from_secs(60);
const CHANGE_PENALTY: i8 = 4;
const LOWEST: i8 = -4 * CHANGE_PENALTY;

/// The most addresses that each backend has lately put in one answer.
#[derive(Default)]
pub(super) struct LargestAnswers(HashMap<SocketAddr, (u16, Instant)>);

impl LargestAnswers {
    /// Takes note of an answer, and says whether the backend has given a larger one.
    pub fn exceed(&mut self, backend: SocketAddr, addresses: u16, sent: Instant) -> bool {
        if addresses == 0 {
            return true;
        }
        let (largest, seen) = self.0.entry(backend).or_insert((addresses, sent));
        if addresses >= *largest || sent > *seen + LARGEST_REMEMBERED_FOR {
            (*largest, *seen) = (addresses, sent);
        }
        addresses < *largest
    }

    pub fn forget_old(&mut self, now: Instant) {
        self.0
            .retain(|_, (_, seen)| now < *seen + LARGEST_REMEMBERED_FOR);
    }
}

/// Rises while a question's answer stays the same, and falls when its addresses are exchanged for no known reason.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Steadiness(i8);

impl Steadiness {
    pub fn note_same(&mut self) {
        self.0 = self.0.saturating_add(1);
    }

    pub fn note_exchange(&mut self) {
        self.0 = LOWEST.max(self.0.min(0) - CHANGE_PENALTY);
    }

    /// The service may have outgrown the limit, so half of the proof must be given again.
    pub fn note_wake_up(&mut self, addresses: u16) {
        self.0 = self.0.min(repeats_needed(addresses) / 2);
    }

    pub fn rules_out_chance(self, addresses: u16) -> bool {
        self.0 >= repeats_needed(addresses)
    }

    /// Whether the answer has come the same a few times, which is weaker evidence.
    pub fn has_settled(self) -> bool {
        self.0 >= 2
    }

    /// Whether another exchange would be the second in a short time.
    pub fn has_varied(self) -> bool {
        self.0 < 0
    }

    /// Whether exchanges are so common that one says nothing about the catalog.
    pub fn keeps_varying(self) -> bool {
        self.0 < -2 * CHANGE_PENALTY
    }
}

/// A sample leaves out one address at least, so it comes the same once in `addresses + 1` times at most. With these
/// repeats it passes for whole once in 32 tries at most.
fn repeats_needed(addresses: u16) -> i8 {
    match addresses {
        0..=1 => 5,
        2 => 4,
        3..=4 => 3,
        5..=30 => 2,
        _ => 1,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fewer_addresses_must_come_the_same_more_often() {
        let times_needed = |addresses| {
            let mut steadiness = Steadiness::default();
            (2..).find(|_| {
                steadiness.note_same();
                steadiness.rules_out_chance(addresses)
            })
        };
        assert_eq!([1, 2, 10, 40].map(times_needed), [6, 5, 3, 2].map(Some));
    }

    #[test]
    fn a_larger_answer_is_evidence_for_its_own_backend_and_for_a_while() {
        let (mut largest, start) = (LargestAnswers::default(), Instant::now());
        let [one, other] = [1, 2].map(|host| SocketAddr::from(([127, 0, 0, host], 8600)));
        assert!(!largest.exceed(one, 3, start));
        assert!(largest.exceed(one, 2, start) && !largest.exceed(other, 2, start));
        assert!(!largest.exceed(one, 2, start + LARGEST_REMEMBERED_FOR * 2));
    }
}
