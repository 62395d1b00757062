//! Promise 1: while one backend can give the right answer, the client gets it.
//!
//! A reply that is not right has a [`Symptom`]. An [`Exception`] excuses only the symptoms that it names, and only in
//! its own circumstances. Each is a row of `docs/failures.md`, and has a ceiling on how often it may be needed.

use dnsgate::{
    backend::Verdict,
    engine::Outcome,
    policy::{Zone, ZoneKind},
};
use hickory_proto::rr::RecordType;

use super::{
    agent::LAG,
    probes::thresholds,
    promises::{Circumstances, FAULT_NOTICED_WITHIN},
    *,
};

/// A round that was timing out, and then the rounds that the backend must pass.
const BELIEVED_AGAIN_WITHIN: Duration = millis(2200);
const FAILURE_REMEMBERED_FOR: Duration = millis(1000);
const DENIAL_REMEMBERED_FOR: Duration = millis(2000);

/// One lookup on the way to a query's answer. A CNAME leads to a second.
pub struct Link {
    pub name: String,
    pub zone: Zone,
    pub fallback: Option<Zone>,
}

/// What the client got in place of the right answer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Symptom {
    LastGood,
    /// SERVFAIL, or the fallback's answer that stands in for it.
    Failure,
    /// Part of the answer, with TC.
    Part,
    /// Records, or an NXDOMAIN, that were true earlier.
    Outdated,
    /// An NXDOMAIN from an agent that denies everything, or the fallback's answer that follows it.
    FalseNxdomain,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Exception {
    CapReached,
    BudgetSpent,
    FailureRemembered,
    /// Every right backend has recovered or been added, and the probes have not confirmed that yet.
    RightBackendBeingChecked,
    /// The answer is from a backend that is behind, and the probes have not shown that yet.
    LagBeingChecked,
    /// A blinded backend's NXDOMAIN for a name with no stored answer met no backend that could overrule it.
    NoSecondOpinion,
    /// Two backends were wrong or late at once, before the probes knew.
    TwoFaultsBeingChecked,
    /// A removal that would end a stored answer could not be checked in time, since a witness has a fault.
    RemovalBeingChecked,
    /// A reload changed the zone while the question was under way.
    Reloaded,
    /// This host was paused while the question was under way, or could not send.
    HostFault,
}

impl Exception {
    pub const ALL: [Self; 10] = {
        use Exception::*;
        [
            FailureRemembered,
            LagBeingChecked,
            NoSecondOpinion,
            RightBackendBeingChecked,
            RemovalBeingChecked,
            TwoFaultsBeingChecked,
            CapReached,
            BudgetSpent,
            Reloaded,
            HostFault,
        ]
    };

    /// Its first words in `docs/failures.md`.
    pub fn documented_as(self) -> &'static str {
        match self {
            Self::CapReached => "a cap in `[limits]` is reached",
            Self::BudgetSpent => "the budget for extra attempts is spent",
            Self::FailureRemembered => "a name with no last good answer has failed",
            Self::RightBackendBeingChecked => "the right backend has just come back",
            Self::LagBeingChecked => "a backend that is behind answers first",
            Self::NoSecondOpinion => "a blinded agent denies a name",
            Self::TwoFaultsBeingChecked => "two backends fail at once",
            Self::RemovalBeingChecked => "a backend that must confirm a removal fails",
            Self::Reloaded => "a reload changes the zone",
            Self::HostFault => "this host is paused",
        }
    }

    /// How many of 10,000 queries in the random histories may need it.
    pub fn ceiling(self) -> usize {
        match self {
            Self::RightBackendBeingChecked => 250,
            Self::FailureRemembered | Self::LagBeingChecked => 50,
            Self::CapReached
            | Self::NoSecondOpinion
            | Self::TwoFaultsBeingChecked
            | Self::RemovalBeingChecked
            | Self::HostFault => 10,
            Self::BudgetSpent | Self::Reloaded => 5,
        }
    }

    fn allows(self) -> &'static [Symptom] {
        use Symptom::*;
        match self {
            Self::FailureRemembered => &[Failure],
            Self::LagBeingChecked => &[Outdated],
            Self::NoSecondOpinion => &[FalseNxdomain],
            Self::RightBackendBeingChecked => &[LastGood, Failure, Part, Outdated],
            Self::CapReached
            | Self::BudgetSpent
            | Self::TwoFaultsBeingChecked
            | Self::HostFault => &[LastGood, Failure, Part],
            Self::RemovalBeingChecked | Self::Reloaded => &[LastGood, Failure],
        }
    }
}

fn agents_of(zone: &Zone) -> impl Iterator<Item = usize> + Clone {
    zone.backends
        .iter()
        .map(|backend| agent_at(backend.address))
}

impl World {
    /// Panics if the reply is not right, a backend could have made it so, and no exception allows that.
    pub(super) fn check_right_answer(
        &self,
        ended: &Ended,
        then: &Circumstances,
    ) -> Option<Exception> {
        let last = then.links.last()?;
        let symptom = self.symptom(ended, last, then)?;
        // Each zone on the way, with the name that it is asked for.
        let mut asked: Vec<_> = then
            .links
            .iter()
            .map(|link| (&link.zone, &link.name))
            .collect();
        if self.catalog.was_absent_since(&last.name, ended.asked) {
            asked.extend(last.fallback.iter().map(|zone| (zone, &last.name)));
        }
        let can_answer = |&(zone, _): &(&Zone, _)| {
            let mut in_use = zone.backends.iter().filter(|backend| !backend.drained);
            in_use.any(|backend| self.is_honest_since(agent_at(backend.address), ended.asked))
        };
        if !asked.iter().all(can_answer) {
            return None;
        }
        let applies = |exception: &Exception| {
            exception.allows().contains(&symptom)
                && asked
                    .iter()
                    .any(|(zone, name)| self.is_in_force(*exception, ended, (zone, name), then))
        };
        let exception = Exception::ALL.into_iter().find(applies);
        let zones = || {
            asked
                .iter()
                .map(|(zone, _)| self.describe(zone))
                .collect::<String>()
        };
        assert!(
            exception.is_some(),
            "{symptom:?}, while a backend had the right answer: {ended:?}\n{}the last answers: {:#?}",
            zones(),
            &self.given[self.given.len().saturating_sub(5)..]
        );
        exception
    }

    /// `None` if the reply is right. `last` is the end of its chain.
    fn symptom(&self, ended: &Ended, last: &Link, then: &Circumstances) -> Option<Symptom> {
        let is_blind_denial = |given: &Given| given.conduct == Conduct::Blind && !given.is_true;
        let is_whole =
            !ended.reply.metadata.truncation || then.is_udp && !ended.reply.answers.is_empty();
        let is_reverse = last.name.ends_with(".arpa");
        let Some(given) = &ended.given else {
            let is_lone_cname = matches!(&ended.reply.answers[..], [only] if only.record_type() == RecordType::CNAME);
            return match ended.outcome {
                Outcome::Stale => Some(Symptom::LastGood),
                Outcome::BackendError
                    if is_reverse && self.catalog.was_absent_since(&last.name, ended.asked) =>
                {
                    None
                }
                // No zone that the client may use covers the target.
                _ if is_lone_cname && Catalog::cname_target(&last.name).is_some() => None,
                _ if !is_whole => Some(Symptom::Part),
                _ => Some(Symptom::Failure),
            };
        };
        let is_fallbacks =
            last.fallback.is_some() && agents_of(&last.zone).all(|agent| agent != given.backend);
        let stands_in = is_fallbacks && !self.catalog.was_absent_since(&last.name, ended.asked);
        let mut meanwhile = self
            .given
            .iter()
            .rev()
            .take_while(|other| other.sent >= then.began);
        if stands_in && meanwhile.any(|other| other.name == last.name && is_blind_denial(other)) {
            Some(Symptom::FalseNxdomain)
        } else if ended.is_last_good() {
            Some(Symptom::LastGood)
        } else if stands_in {
            Some(Symptom::Failure)
        } else if is_blind_denial(given) {
            Some(Symptom::FalseNxdomain)
        } else if !is_whole {
            Some(Symptom::Part)
        } else if given.is_true {
            None
        } else {
            Some(Symptom::Outdated)
        }
    }

    fn is_honest_since(&self, agent: usize, then: Instant) -> bool {
        self.agents[agent].conduct == Conduct::Honest
            && self.record.healed[agent].is_none_or(|at| at < then)
    }

    fn was_lately_denied_by_two(&self, name: &str, before: Instant) -> bool {
        let lately = before - DENIAL_REMEMBERED_FOR..before;
        let deniers: HashSet<_> = self
            .given
            .iter()
            .filter(|given| given.name == name && given.service.instances == 0)
            .filter(|given| lately.contains(&given.sent))
            .map(|given| given.backend)
            .collect();
        deniers.len() >= 2
    }

    fn is_in_force(
        &self,
        exception: Exception,
        ended: &Ended,
        (zone, name): (&Zone, &str),
        then: &Circumstances,
    ) -> bool {
        let record = &self.record;
        // A stored answer is judged by the time at which it was given.
        let stored = ended
            .given
            .as_ref()
            .filter(|_| matches!(ended.outcome, Outcome::Cached | Outcome::Watched));
        let began = stored.map_or(then.began, |given| given.sent.min(then.began));
        let listed = |agent: usize| record.listed.get(&(zone.name.clone(), agent)).copied();
        let is_believed = |agent: usize| {
            let good_since = listed(agent).and_then(|(_, good)| good);
            self.is_honest_since(agent, began) && good_since.is_some_and(|at| at < began)
        };
        let is_unnoticed = |&agent: &usize| {
            let changed = self.agents[agent].since;
            let is_new = changed + FAULT_NOTICED_WITHIN + record.paused_since(changed) > began;
            !self.is_honest_since(agent, began)
                && (is_new || self.probes[agent].machine.health() == Health::Good)
        };
        let unnoticed_faults = agents_of(zone).filter(is_unnoticed).count();
        let has_believed = agents_of(zone).any(is_believed);
        let was_lately_absent = self
            .catalog
            .was_absent_since(name, began - DENIAL_REMEMBERED_FOR);
        let is_overloaded =
            agents_of(zone).any(|agent| matches!(self.agents[agent].conduct, Conduct::Serving(_)));
        let is_capped = then.is_near_cap || is_overloaded || self.is_near_cap();
        let lacks_budget = self.count(|zone| zone.budget_exhausted) > then.budget_refusals;
        match exception {
            Exception::CapReached => is_capped,
            Exception::BudgetSpent => lacks_budget,
            Exception::FailureRemembered => {
                let failed = record.last_failure.get(name);
                ended.took < millis(10)
                    && failed.is_some_and(|&at| at + FAILURE_REMEMBERED_FOR >= ended.asked)
            }
            Exception::RightBackendBeingChecked => {
                let since = began
                    - BELIEVED_AGAIN_WITHIN
                    - record.paused_since(began - BELIEVED_AGAIN_WITHIN);
                let is_new = |agent| {
                    !self.is_honest_since(agent, since)
                        || listed(agent).is_none_or(|(at, _)| at > since)
                };
                !has_believed && agents_of(zone).any(is_new)
            }
            Exception::LagBeingChecked => ended.given.as_ref().is_some_and(|given| {
                let replaced = self.catalog.replaced(&given.name, given.service.version);
                let bound = match given.conduct {
                    Conduct::Lagging => LAG,
                    conduct if conduct.is_partitioned() => {
                        thresholds().max_lag
                            + 2 * HealthConfig::default().interval
                            + record.paused_since(replaced.unwrap_or(began))
                    }
                    _ => return false,
                };
                replaced.is_some_and(|at| given.sent <= at + bound)
            }),
            Exception::NoSecondOpinion => {
                let has_no_witness =
                    !has_believed || unnoticed_faults >= 2 || is_capped || lacks_budget;
                let is_not_asked = !zone.confirm_nxdomain
                    || was_lately_absent
                    || self.was_lately_denied_by_two(name, began)
                    || record.reloaded >= Some(began);
                let is_last_resort = zone.kind == ZoneKind::Dns && !has_believed;
                let is_unopposed = has_no_witness && !self.is_owed_last_good(ended, then);
                unnoticed_faults >= 1 && (is_not_asked || is_unopposed)
                    || is_last_resort && is_unopposed
            }
            Exception::TwoFaultsBeingChecked => unnoticed_faults >= 2,
            Exception::RemovalBeingChecked => {
                // A round that was under way has shown a fault that had just ended.
                let has_fallen = |backend: &Verdict| {
                    let agent = agent_at(backend.address);
                    backend.health == Health::Good && !is_believed(agent)
                };
                // Such a round is still timing out, and the round that the removal needs comes after it.
                let is_held_up = |agent: usize| {
                    let running = self.probes[agent].running;
                    running.is_some_and(|since| !self.is_honest_since(agent, since))
                };
                was_lately_absent
                    && (unnoticed_faults >= 1
                        || zone.backends.iter().any(has_fallen)
                        || agents_of(zone).any(is_held_up))
            }
            Exception::Reloaded => {
                record.reloaded > Some(began)
                    || record.reloaded == Some(began) && began < ended.asked
            }
            Exception::HostFault => self.lacks_descriptors || !record.paused_since(began).is_zero(),
        }
    }

    fn describe(&self, zone: &Zone) -> String {
        let mut text = format!("{}: {:?}, {:?}\n", zone.name, zone.strategy, zone.deadline);
        for backend in &zone.backends {
            let agent = agent_at(backend.address);
            let Agent { conduct, since, .. } = &self.agents[agent];
            text += &format!(
                "{conduct:?} for {:?}, known then as {backend:?}, and now as {:?}\n",
                self.now - *since,
                self.probes[agent].machine.diagnosis()
            );
        }
        text
    }
}
