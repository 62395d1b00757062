//! How many services may be watched on one server, and how fast their watches may begin.
//!
//! Over HTTP/2 a watch is a stream. Otherwise each takes one of the 200 connections that Consul allows an address,
//! and a query that an earlier process dropped keeps its connection until its wait ends. So those waits are short,
//! and a new process holds only a few until they are over.

use std::time::{Duration, Instant};

use crate::consul::LONGEST_WAIT;

/// A thousand watches cost a server under a tenth of a core.
pub const MOST_STREAMS: usize = 1000;
/// With the other reads of this process and of the one before it, a server sees 112 connections at most.
const MOST_CONNECTIONS: usize = 84;
/// The limit where the host's other programs draw on the same 200.
const MOST_SHARED_CONNECTIONS: usize = 32;
const FIRST_CONNECTIONS: usize = 8;

const CONNECTION_WAIT: Duration = Duration::from_secs(5);
/// Consul adds up to a sixteenth to a wait.
const LEFTOVERS_END_WITHIN: Duration = Duration::from_millis(5500);

const STREAM_SPACING: Duration = Duration::from_millis(10);
const CONNECTION_SPACING: Duration = Duration::from_millis(50);
/// Watches begin in steps, so this much of the pace can be saved up.
const LONGEST_SAVING: Duration = Duration::from_millis(500);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);
const HALVED_FOR: Duration = Duration::from_mins(5);

pub struct Allowance {
    started: Instant,
    is_shared: bool,
    is_multiplexed: bool,
    halved: Option<HalvedLimit>,
    next_beginning: Instant,
}

/// A lower limit, after Consul has turned a read away.
#[derive(Clone, Copy)]
struct HalvedLimit {
    most: usize,
    until: Instant,
}

impl Allowance {
    pub fn new(is_shared: bool, now: Instant) -> Self {
        Self {
            started: now,
            is_shared,
            is_multiplexed: false,
            halved: None,
            next_beginning: now,
        }
    }

    pub fn set_multiplexed(&mut self, is_multiplexed: bool) {
        self.is_multiplexed = is_multiplexed;
    }

    pub fn is_multiplexed(&self) -> bool {
        self.is_multiplexed
    }

    pub fn most(&self, now: Instant) -> usize {
        let usual = if self.is_multiplexed {
            MOST_STREAMS
        } else if now < self.started + LEFTOVERS_END_WITHIN {
            FIRST_CONNECTIONS
        } else if self.is_shared {
            MOST_SHARED_CONNECTIONS
        } else {
            MOST_CONNECTIONS
        };
        match self.halved {
            Some(halved) if now < halved.until => halved.most.min(usual),
            _ => usual,
        }
    }

    pub fn is_halved(&self, now: Instant) -> bool {
        self.halved.is_some_and(|halved| now < halved.until)
    }

    pub fn wait(&self) -> Duration {
        if self.is_multiplexed {
            LONGEST_WAIT
        } else {
            CONNECTION_WAIT
        }
    }

    /// Whether the pace lets one more watch begin now.
    pub fn take_turn(&mut self, now: Instant) -> bool {
        if now < self.next_beginning {
            return false;
        }
        let spacing = if self.is_multiplexed {
            STREAM_SPACING
        } else {
            CONNECTION_SPACING
        };
        let saved_from = now.checked_sub(LONGEST_SAVING).unwrap_or(now);
        self.next_beginning = self.next_beginning.max(saved_from) + spacing;
        true
    }

    pub fn note_failure(&mut self, now: Instant) {
        self.next_beginning = now + PAUSE_AFTER_FAILURE;
    }

    /// Consul has turned a read away while `held` reads were open. Reads that were sent together count once.
    pub fn note_refusal(&mut self, held: usize, now: Instant) {
        let until = now + HALVED_FOR;
        if let Some(halved) = self.halved
            && until < halved.until + PAUSE_AFTER_FAILURE
        {
            return;
        }
        let most = (held.min(self.most(now)) / 2).max(1);
        self.halved = Some(HalvedLimit { most, until });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn connections_are_few_at_first_and_halved_for_minutes_when_refused() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut allowance = Allowance::new(false, start);
        assert_eq!([0, 5, 6].map(|it| allowance.most(at(it))), [8, 8, 84]);
        assert_eq!(Allowance::new(true, start).most(at(6)), 32);

        allowance.note_refusal(80, at(10));
        allowance.note_refusal(79, at(10));
        assert_eq!(
            [11, 309, 310].map(|it| allowance.most(at(it))),
            [40, 40, 84]
        );
        allowance.note_refusal(60, at(20));
        assert_eq!(allowance.most(at(21)), 20);

        allowance.set_multiplexed(true);
        assert_eq!(allowance.most(at(400)), MOST_STREAMS);
    }
}
