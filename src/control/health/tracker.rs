//! Rise and fall: turns a backend's findings into a verdict that does not flap.

use std::cmp::Ordering;

use super::finding::Finding;
use crate::{backend::Health, config::HealthConfig};

#[derive(Debug, Clone)]
pub struct Tracker {
    verdict: Finding,
    /// The latest findings in a row that would move the verdict the same way.
    streak: Option<(Move, u32)>,
    /// The last reply that was wrong, since the backend was last silent.
    wrong_reply: Option<Finding>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Move {
    Up,
    Down,
    /// The same state, for another cause.
    Sideways,
}

fn level(health: Health) -> u8 {
    match health {
        Health::Good => 2,
        Health::Stale => 1,
        _ => 0,
    }
}

impl Tracker {
    pub fn new() -> Self {
        Self {
            verdict: Finding::unprobed(),
            streak: None,
            wrong_reply: None,
        }
    }

    pub fn verdict(&self) -> &Finding {
        &self.verdict
    }

    /// Whether it has begun to recover, and waits only for the rise count.
    pub fn is_rising(&self) -> bool {
        matches!(self.streak, Some((Move::Up, _)))
    }

    /// A backend that is back is not silent, even if its replies have been too mixed to move the verdict.
    pub fn end_silence(&mut self) {
        if let Some(finding) = self
            .wrong_reply
            .take()
            .filter(|_| self.verdict.health == Health::Silent)
        {
            self.verdict = finding;
        }
    }

    pub fn observe(&mut self, finding: Finding, health: &HealthConfig) {
        match finding.health {
            Health::Wrong => self.wrong_reply = Some(finding.clone()),
            Health::Silent => self.wrong_reply = None,
            _ => {}
        }
        if self.verdict.health == Health::Unprobed {
            self.verdict = finding;
            return;
        }
        if finding.health == Health::Unprobed {
            return;
        }
        let (direction, needed) = match level(finding.health).cmp(&level(self.verdict.health)) {
            Ordering::Greater => (Move::Up, health.rise),
            Ordering::Less => (Move::Down, if finding.certain { 1 } else { health.fall }),
            Ordering::Equal if finding.certain || finding.cause == self.verdict.cause => {
                (Move::Sideways, 1)
            }
            Ordering::Equal => (Move::Sideways, 2),
        };
        let count = 1 + self
            .streak
            .filter(|&(way, _)| way == direction)
            .map_or(0, |(_, count)| count);
        self.streak = (count < needed).then_some((direction, count));
        if self.streak.is_none() {
            self.verdict = finding;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One letter a finding, and one for the verdict after it: good, stale, down, or not sent.
    fn verdicts(findings: &str) -> String {
        let health = HealthConfig {
            rise: 3,
            fall: 2,
            ..HealthConfig::default()
        };
        let mut tracker = Tracker::new();
        let mut observe = |letter| {
            let finding = match letter {
                'g' => Finding::new(Health::Good, "g", ""),
                's' => Finding {
                    certain: true,
                    ..Finding::new(Health::Stale, "s", "")
                },
                'd' => Finding::new(Health::Silent, "d", ""),
                'w' => Finding::new(Health::Wrong, "w", ""),
                _ => Finding::unprobed(),
            };
            tracker.observe(finding, &health);
            tracker.verdict().cause
        };
        findings.chars().map(&mut observe).collect()
    }

    #[test]
    fn the_first_finding_decides_and_later_ones_are_counted() {
        assert_eq!(verdicts("gdgdd"), "ggggd");
        assert_eq!(verdicts("dggdggg"), "ddddddg");
        assert_eq!(verdicts("gdw"), "ggw");
    }

    #[test]
    fn a_certain_finding_lowers_at_once_but_rises_by_the_count() {
        assert_eq!(verdicts("gsggg"), "gsssg");
        assert_eq!(verdicts("dsss"), "ddds");
    }

    #[test]
    fn a_passing_cause_or_a_probe_that_was_not_sent_changes_nothing() {
        assert_eq!(verdicts("dwdww"), "ddddw");
        assert_eq!(verdicts("g---"), "gggg");
    }
}
