//! When a backend that was gone may be believed again.

use std::time::Duration;

use tokio::time::Instant;

use super::{freshness::CatchUp, probe::Contact};

/// How long a restarted backend that replies is kept away while its API cannot say whether it has caught up. The
/// longest replay that was measured, of 3,000 entries over 5 Mbit/s, took 4.3 s.
const MAX_UNCONFIRMED: Duration = Duration::from_secs(10);
/// A port that closed this lately is most likely in a restart, and so worth probing quickly.
const RESTART_TIME: Duration = Duration::from_secs(10);

/// The state of a backend whose port was closed, that was silent, or that restarted.
#[derive(Debug, Clone)]
pub struct Away {
    since: Instant,
    /// When it was last seen to be gone. A round that began before that says nothing about its return.
    last_missed: Instant,
    replies: u32,
    unconfirmed_since: Option<Instant>,
}

impl Away {
    pub fn new(now: Instant) -> Self {
        Self {
            since: now,
            last_missed: now,
            replies: 0,
            unconfirmed_since: None,
        }
    }

    pub fn missed(&mut self, now: Instant) {
        *self = Self {
            since: self.since,
            ..Self::new(now.max(self.last_missed))
        };
    }

    /// Takes a round's evidence, and returns whether the backend is back.
    pub fn observe(
        &mut self,
        started: Instant,
        contact: Contact,
        catch_up: CatchUp,
        rise: u32,
    ) -> bool {
        match contact {
            Contact::Replied if started >= self.last_missed => {
                self.replies = self.replies.saturating_add(1)
            }
            Contact::Replied | Contact::Unknown => return false,
            Contact::Silent | Contact::PortClosed => {
                self.missed(started);
                return false;
            }
        }
        self.unconfirmed_since =
            (catch_up == CatchUp::Unknown).then(|| self.unconfirmed_since.unwrap_or(started));
        let waited_enough = self
            .unconfirmed_since
            .is_some_and(|since| started >= since + MAX_UNCONFIRMED);
        self.replies >= rise && (catch_up == CatchUp::Done || waited_enough)
    }

    /// Whether another round soon could bring it back.
    pub fn may_end_soon(&self, contact: Contact, rise: u32, now: Instant) -> bool {
        match contact {
            Contact::Replied => self.replies < rise || now < self.last_missed + RESTART_TIME,
            Contact::PortClosed => now < self.since + RESTART_TIME,
            Contact::Silent | Contact::Unknown => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The round that ends it, with a rise of 3 and one letter a round, a second apart: a reply from a backend that
    /// is current, behind or unconfirmed; silence; or a probe that was not sent.
    fn back_after(rounds: &str) -> Option<usize> {
        let start = Instant::now();
        let mut away = Away::new(start);
        rounds.chars().zip(0..).position(|(letter, second)| {
            let (contact, catch_up) = match letter {
                'c' => (Contact::Replied, CatchUp::Done),
                'b' => (Contact::Replied, CatchUp::Behind),
                'u' => (Contact::Replied, CatchUp::Unknown),
                's' => (Contact::Silent, CatchUp::Done),
                _ => (Contact::Unknown, CatchUp::Done),
            };
            away.observe(start + Duration::from_secs(second), contact, catch_up, 3)
        })
    }

    #[test]
    fn ends_after_replies_in_a_row() {
        assert_eq!(
            [back_after("ccc"), back_after("ccsccc"), back_after("cc-c")],
            [Some(2), Some(5), Some(3)]
        );
    }

    #[test]
    fn a_restarted_backend_must_catch_up_unless_nobody_can_tell() {
        assert_eq!(back_after("bbbbc"), Some(4));
        assert_eq!(back_after(&"b".repeat(100)), None);
        assert_eq!(back_after(&"u".repeat(100)), Some(10));
        assert_eq!(back_after(&format!("uuuub{}", "u".repeat(100))), Some(15));
    }

    #[test]
    fn a_round_that_began_before_the_port_closed_does_not_count() {
        let started = Instant::now();
        let mut away = Away::new(started + Duration::from_millis(1));
        assert!(!away.observe(started, Contact::Replied, CatchUp::Done, 1));
    }
}
