//! A model of the health rounds, at their default settings and with Consul's API in reach.

use std::time::{Duration, Instant};

use dnsgate::{
    backend::{Health, Verdict},
    config::HealthConfig,
};

use super::agent::{Agent, Conduct};

/// What one round found.
#[derive(Debug, Clone, Copy)]
pub struct Finding {
    pub started: Instant,
    pub passed: bool,
    health: Health,
    /// It lowers the verdict at once.
    is_certain: bool,
    is_gone: bool,
    leader_contact: Option<Instant>,
}

/// The probes' knowledge of one agent.
pub struct Probes {
    pub health: Health,
    pub rounds: usize,
    pub is_running: bool,
    /// A worker has asked for a round that has not begun yet.
    pub is_requested: bool,
    away_since: Option<Instant>,
    leader_contact: Option<Instant>,
    /// Findings in a row that differ from the verdict, and replies in a row.
    dissent: u32,
    replies: u32,
}

impl Probes {
    pub fn new(health: Health) -> Self {
        let (away_since, leader_contact) = (None, None);
        Self {
            health,
            rounds: 0,
            is_running: false,
            is_requested: false,
            away_since,
            leader_contact,
            dissent: 0,
            replies: 0,
        }
    }

    /// `backend` with the verdict filled in.
    pub fn verdict(&self, backend: Verdict) -> Verdict {
        Verdict {
            health: match self.away_since {
                Some(_) => self.health.after_absence(),
                None => self.health,
            },
            leader_contact: self.leader_contact,
            ..backend
        }
    }

    pub fn mark_away(&mut self, now: Instant) {
        (self.away_since, self.replies) = (Some(now), 0);
    }

    /// Returns how long the round takes, and what it will find. `is_behind` says that the agent lacks a change.
    pub fn begin(
        &mut self,
        agent: &mut Agent,
        is_behind: bool,
        now: Instant,
    ) -> (Duration, Finding) {
        use Conduct::*;
        let timeout = HealthConfig::default().timeout;
        let is_requested = std::mem::take(&mut self.is_requested);
        (self.is_running, self.rounds) = (true, self.rounds + 1);
        let conduct = if agent.passes_probes {
            Honest
        } else {
            agent.conduct
        };
        let delay = agent.delay(conduct, now) + Duration::from_millis(2);
        let (health, takes) = match conduct {
            Frozen | Garbage | WrongQuestion => (Health::Silent, timeout),
            _ if delay > timeout => (Health::Silent, timeout),
            Closed => (Health::Silent, delay),
            Error(_) | BareError | Blind | Replaying => (Health::Wrong, delay),
            Partitioned => (Health::Stale, delay),
            _ => (Health::Good, delay),
        };
        let finding = Finding {
            started: now,
            passed: health.is_usable() && !(conduct == Lagging && is_behind),
            health,
            is_certain: is_requested || matches!(conduct, Closed | Replaying | Partitioned),
            is_gone: health == Health::Silent || conduct == Replaying,
            leader_contact: (conduct == Partitioned).then_some(agent.since),
        };
        (takes, finding)
    }

    pub fn finish(&mut self, finding: Finding) {
        let HealthConfig { rise, fall, .. } = HealthConfig::default();
        self.is_running = false;
        if finding.is_gone {
            self.mark_away(finding.started);
        } else if self
            .away_since
            .is_some_and(|since| finding.started >= since)
        {
            self.replies += 1;
            self.away_since.take_if(|_| self.replies >= rise);
        }
        self.dissent = if finding.health == self.health {
            0
        } else {
            self.dissent + 1
        };
        let needed = match self.health {
            Health::Unprobed => 1,
            health if finding.health < health => rise,
            _ if finding.is_certain => 1,
            _ => fall,
        };
        if self.dissent >= needed {
            (self.health, self.dissent) = (finding.health, 0);
        }
        if finding.health == self.health {
            self.leader_contact = finding.leader_contact;
        }
    }
}
