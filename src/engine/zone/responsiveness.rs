//! Whether anything answers: the one place where the probes' verdicts and this worker's own experience are joined.
//!
//! Trouble comes in degrees, which [`Outlook`] puts in order. First the questions of one name group go unanswered, as
//! those about a dead datacenter do. Then a name that used to work hangs while the whole zone is quiet. Last, the
//! probes find every backend silent. Each degree gives up sooner than the one before it, and an answer ends them all.

use std::time::{Duration, Instant};

use super::name_group::{NameGroup, PerGroup};
use crate::{
    backend::{Health, Verdict},
    policy,
};

/// An answer this recent outweighs the probes' word that every backend is silent. Two default probe intervals.
const ANSWER_MEMORY: Duration = Duration::from_secs(2);
/// During an outage, one query in this time goes upstream, so that its end is seen before the probes see it.
const OUTAGE_CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// A name group that has had no answer for this long is failing. It is the client response timer.
const FAILING_AFTER: Duration = Duration::from_millis(400);

/// What a question of some name group can expect. Better sorts first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::engine) enum Outlook {
    Answered,
    /// The group has had no answer yet, so its extra attempts are not paid from the budget of those that have.
    Untried,
    /// The group's questions go unanswered. They leave half of each backend's attempts to the other groups.
    Failing,
    /// A name of the group that used to work has hung, and the zone has answered nothing since. Clients get their last
    /// good answer after a few round trips.
    Hanging,
    /// Every backend is silent. Queries fail at once, but for the [outage checks](Responsiveness::claim_outage_check).
    Outage,
}

#[derive(Default)]
struct GroupRecord {
    has_answered: bool,
    /// The start of the group's first flight since its last answer.
    unanswered_since: Option<Instant>,
    /// The start of the group's latest flight that hung although its name used to work.
    hung_since: Option<Instant>,
}

#[derive(Default)]
pub(in crate::engine) struct Responsiveness {
    groups: PerGroup<GroupRecord>,
    last_answer: Option<Instant>,
    all_silent: bool,
    awaits_verdicts: bool,
    improved: Option<Instant>,
    next_outage_check: Option<Instant>,
}

impl Responsiveness {
    pub fn outlook(&mut self, group: NameGroup, now: Instant) -> Outlook {
        let last_answer = self.last_answer;
        if self.all_silent && last_answer.is_none_or(|then| now >= then + ANSWER_MEMORY) {
            return Outlook::Outage;
        }
        let group = self.groups.get(group);
        if group.hung_since.is_some() && group.hung_since >= last_answer {
            return Outlook::Hanging;
        }
        match group.unanswered_since {
            Some(since) if now - since > FAILING_AFTER => Outlook::Failing,
            _ if group.has_answered => Outlook::Answered,
            _ => Outlook::Untried,
        }
    }

    /// Whether a query may go upstream in spite of the outage.
    pub fn claim_outage_check(&mut self, now: Instant) -> bool {
        let is_due = self.next_outage_check.is_none_or(|next| now >= next);
        if is_due {
            self.next_outage_check = Some(now + OUTAGE_CHECK_INTERVAL);
        }
        is_due
    }

    /// Whether no backend is good, and some have yet to be probed.
    pub fn awaits_verdicts(&self) -> bool {
        self.awaits_verdicts
    }

    /// When a backend last came, got a better verdict or left a drain.
    pub fn improved(&self) -> Option<Instant> {
        self.improved
    }

    pub(super) fn take_verdicts(&mut self, old: &policy::Zone, new: &policy::Zone, now: Instant) {
        let has_improved = |new: &Verdict| {
            let old = old.backends.iter().find(|old| old.address == new.address);
            old.is_none_or(|old| new.health < old.health || old.drained && !new.drained)
        };
        if new.backends != old.backends && new.backends.iter().any(has_improved) {
            self.improved = Some(now);
        }
        let best = new.best_health();
        let is_unprobed = |backend: &Verdict| backend.health == Health::Unprobed;
        self.awaits_verdicts = best != Health::Good && new.backends.iter().any(is_unprobed);
        self.all_silent = best == Health::Silent;
    }

    pub fn note_question(&mut self, group: NameGroup, now: Instant) {
        self.groups.get(group).unanswered_since.get_or_insert(now);
    }

    pub fn note_answer(&mut self, group: NameGroup, now: Instant) {
        self.last_answer = Some(now);
        *self.groups.get(group) = GroupRecord {
            has_answered: true,
            ..GroupRecord::default()
        };
    }

    /// Notes that a name that used to work has had no answer since `started`.
    pub fn note_hang(&mut self, group: NameGroup, started: Instant) {
        let group = self.groups.get(group);
        group.hung_since = group.hung_since.max(Some(started));
    }
}
