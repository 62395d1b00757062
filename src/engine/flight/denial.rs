//! When a backend is believed that says that a name does not exist.
//!
//! An agent that has just restarted, or that ACLs blind, says NXDOMAIN for services that exist, and clients cache that.
//! So a denial passes these steps, and records from a backend that is as healthy overrule it at any of them:
//!
//! 1. **Its backend must be usable.** A stale backend cannot deny an answer that is newer than its last contact with a
//!    leader.
//! 2. **Others are asked.** For a name with no stored answer one more backend will do, and none if two have just agreed
//!    on that name. Before a stored answer is ended, every backend that is as healthy is asked. The wait for them is
//!    bounded, unless the denier is in doubt because it was lately overruled.
//! 3. **Before a stored answer is ended, the denier must pass a health round,** since all agents can be blinded together.
//! 4. **It must then deny the name again,** since it may have been replaying its log until just before the round.
//!
//! Up to 1.17, Consul says SERVFAIL for an address that no node has. That counts as a denial of a stored reverse name,
//! and its clients get the failure.
//!
//! What an overruled denial costs its backend is upstream's matter, with the other kinds of blame.

use std::{
    mem,
    time::{Duration, Instant},
};

use super::{
    classify::ReplyContext,
    event::{Confidence, Resolution, Step},
    step::{Flight, Held, Phase},
};
use crate::{
    backend::Health,
    engine::{
        flight::recent::Recent,
        outbox::Outcome,
        upstream::{Ask, FlightRequest, NotSent, Responder, Sent},
        zone::WorkerZone,
    },
    policy::ZoneKind,
    wire::{self, Answer, rcode},
};

/// The least wait for a second opinion. The hedge delay alone would let an ordinary scheduling pause pass a false
/// NXDOMAIN to clients.
const OPINION_WAIT: Duration = Duration::from_millis(100);
/// The same for a name that has a stored answer, and still within the client response timer.
const KNOWN_NAME_OPINION_WAIT: Duration = Duration::from_millis(250);
/// How long two backends' agreement on a name spares it a second opinion. Two default probe intervals.
const AGREEMENT_MEMORY: Duration = Duration::from_secs(2);

/// Whether an answer says that the flight's name does not exist.
pub(in crate::engine) fn is_denial(
    answer: Answer<'_>,
    request: &FlightRequest,
    zone: &WorkerZone,
) -> bool {
    let lookup = &request.lookup;
    match answer.shape.rcode {
        rcode::NXDOMAIN => true,
        rcode::SERVFAIL => {
            lookup.known.has_last_good
                && zone.rules().is_consul()
                && wire::is_reverse_name(lookup.question.name())
        }
        _ => false,
    }
}

/// A denial as the store takes it, whichever rcode it came with.
pub(in crate::engine) fn as_nxdomain(mut denial: Answer<'_>) -> Answer<'_> {
    denial.shape.rcode = rcode::NXDOMAIN;
    denial
}

/// What else is known when a backend denies a name.
#[derive(Debug, Clone, Copy)]
pub(in crate::engine) struct Evidence {
    /// The backend is usable, and was not lately caught denying a name that exists.
    pub is_credible: bool,
    /// Two credible backends have told this flight the same.
    pub is_seconded: bool,
    /// Two backends agreed on this name a moment ago.
    pub lately_agreed: bool,
    /// Believing the denial would end stored answers.
    pub ends_stored: bool,
    /// Some of those answers are newer than anything that the backend can know.
    pub is_outdated: bool,
}

/// When two backends last agreed that a name does not exist.
#[derive(Default)]
pub(super) struct Agreements(Recent<Instant>);

impl Agreements {
    pub fn note_existence(&mut self, request: &FlightRequest) {
        self.0.remove(request.lookup.name_hash());
    }

    /// Gathers the evidence for a denial, and remembers the name if a second backend has now agreed.
    pub fn weigh(
        &mut self,
        denial: Answer<'_>,
        source: Responder,
        context: &ReplyContext<'_>,
    ) -> Evidence {
        let ReplyContext {
            request,
            upstream,
            store,
            now,
            ..
        } = *context;
        let (health, name_hash) = (source.origin.health, request.lookup.name_hash());
        let newest_ended = store.ended_by(
            &request.lookup,
            context.zone.store_rules(),
            as_nxdomain(denial),
            now,
        );
        let is_credible = |backend| upstream.is_credible(backend, now);
        let deniers = request.attempts.deniers();
        let agreed = self.0.get(name_hash);
        let evidence = Evidence {
            is_credible: is_credible(source.backend),
            is_seconded: deniers.filter(|&denier| is_credible(denier)).count() >= 2,
            lately_agreed: agreed.is_some_and(|at| now < at + AGREEMENT_MEMORY),
            ends_stored: newest_ended.is_some(),
            is_outdated: health == Health::Stale
                && newest_ended > upstream.leader_contact(source.backend),
        };
        if evidence.is_seconded && health.is_usable() {
            self.0.insert(name_hash, now);
        }
        evidence
    }
}

/// A denial that is held back while it is checked.
pub(super) struct Check {
    denial: Held,
    evidence: Evidence,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// Step 2. A credible denial goes on at `until` without the opinions that are missing.
    Opinions { until: Option<Instant> },
    /// Step 3.
    Round,
    /// Step 4, for the reply to a query that was sent no earlier than `since`.
    Recheck { since: Instant },
}

impl Check {
    /// The worst health of a backend that can confirm or overrule the denial.
    pub fn worst_witness(&self) -> Health {
        self.denial.source.origin.health
    }

    pub fn awaits_round(&self) -> bool {
        self.stage == Stage::Round
    }

    /// When the wait for opinions ends.
    pub fn due(&self) -> Option<Instant> {
        match self.stage {
            Stage::Opinions { until } => until,
            Stage::Round | Stage::Recheck { .. } => None,
        }
    }

    /// Whether the denial may go on to the next step if no other backend gives an opinion.
    pub fn can_stand_alone(&self) -> bool {
        matches!(self.stage, Stage::Opinions { .. }) && self.evidence.is_credible
    }

    /// Starts the wait for opinions, unless it has begun.
    pub fn opinion_asked(&mut self, sent: Sent, now: Instant) {
        if let Stage::Opinions { until } = &mut self.stage
            && self.evidence.is_credible
        {
            let least = match (sent.to_avoided, self.evidence.ends_stored) {
                (true, false) => Duration::ZERO,
                (false, true) => KNOWN_NAME_OPINION_WAIT,
                _ => OPINION_WAIT,
            };
            until.get_or_insert(now + sent.late_after.max(least));
        }
    }

    /// How the flight ends when the check cannot be finished. Only a denial that ends nothing stands.
    pub fn abandon(self, outcome: Outcome) -> Step<'static> {
        if self.can_stand_alone() && !self.evidence.ends_stored {
            Step::Won(*self.denial)
        } else {
            Step::Fail(outcome, None)
        }
    }
}

impl Flight {
    pub(super) fn on_denial<'a>(
        &mut self,
        answer: Answer<'a>,
        source: Responder,
        evidence: Evidence,
    ) -> Step<'a> {
        let health = source.origin.health;
        if !health.is_usable() && self.kind != ZoneKind::Consul {
            return self.discard_but_keep(answer, source);
        }
        // A backend's own earlier records refute nothing: the name may have been removed between its two replies.
        let refutes = |held: &Held| {
            held.answer().shape.has_data()
                && held.source.origin.health <= health
                && held.source.backend != source.backend
        };
        if !health.is_usable() || evidence.is_outdated || self.last_resort().is_some_and(refutes) {
            return self.discard(source.backend);
        }
        if let Phase::Checking(Check { denial, stage, .. }) = &self.phase {
            match *stage {
                Stage::Recheck { since }
                    if source.backend == denial.source.backend && source.origin.sent >= since =>
                {
                    return Step::Won(Resolution::new(answer, source, denial.confidence));
                }
                Stage::Recheck { .. } if self.request.attempts.is_awaiting() => return Step::Wait,
                Stage::Round => return Step::Wait,
                Stage::Recheck { .. } => self.enter(Phase::default()),
                Stage::Opinions { .. } => {}
            }
        }
        let is_exempt = !self.confirms_nxdomain && answer.shape.rcode == rcode::NXDOMAIN;
        if is_exempt || evidence.is_credible && evidence.lately_agreed && !evidence.ends_stored {
            return Step::Won(Resolution::new(answer, source, Confidence::Believed));
        }
        self.seek_opinions(answer, source, evidence)
    }

    fn seek_opinions<'a>(
        &mut self,
        answer: Answer<'a>,
        source: Responder,
        evidence: Evidence,
    ) -> Step<'a> {
        let worst = source.origin.health;
        let is_settled = evidence.is_seconded && !evidence.ends_stored;
        match &mut self.phase {
            // The first denial is kept over an equal one, since it may be the watched server's.
            Phase::Checking(check) if check.can_stand_alone() && check.worst_witness() <= worst => {
                check.evidence.is_seconded |= evidence.is_seconded;
                check.evidence.ends_stored |= evidence.ends_stored;
                if is_settled {
                    return self.end_opinions(Confidence::Believed);
                }
            }
            _ if is_settled && evidence.is_credible => {
                return Step::Won(Resolution::new(answer, source, Confidence::Believed));
            }
            Phase::Checking(_) if !evidence.is_credible => {}
            _ => self.enter(Phase::Checking(Check {
                denial: Resolution::held(answer.to_owned(), source, Confidence::Unconfirmed),
                evidence,
                stage: Stage::Opinions { until: None },
            })),
        }
        if evidence.ends_stored {
            return Step::Ask(Ask::EveryOpinion { worst });
        }
        let free = !evidence.is_credible;
        Step::Ask(Ask::SecondOpinion { worst, free })
    }

    pub(super) fn on_opinion_not_asked(&mut self, why: NotSent) -> Step<'static> {
        let can_stand_alone = self.check().is_some_and(Check::can_stand_alone);
        match why {
            // A backend that was caught lying is not believed just because the honest ones fail.
            NotSent::NoBackend
                if !can_stand_alone && self.request.attempts.last_failed().is_some() =>
            {
                self.discard_denial()
            }
            NotSent::NoBackend => self.end_opinions(Confidence::Believed),
            NotSent::NoRoom => self.give_up(Outcome::Shed),
            _ => self.end_opinions(Confidence::Unconfirmed),
        }
    }

    /// The denial that is held needs no further opinion, or can get none.
    pub(super) fn end_opinions(&mut self, confidence: Confidence) -> Step<'static> {
        let Phase::Checking(mut check) = mem::take(&mut self.phase) else {
            return self.retry_unless_awaiting();
        };
        check.denial.confidence = if check.evidence.is_seconded {
            Confidence::Believed
        } else {
            confidence
        };
        if !check.evidence.ends_stored {
            return Step::Won(*check.denial);
        }
        let denier = check.denial.source.backend;
        check.stage = Stage::Round;
        self.enter(Phase::Checking(check));
        Step::AwaitRound(denier)
    }

    pub(super) fn on_round(&mut self, passed: bool, now: Instant) -> Step<'static> {
        match &mut self.phase {
            Phase::Checking(check) if check.awaits_round() && passed => {
                check.stage = Stage::Recheck { since: now };
                let Responder {
                    backend, protocol, ..
                } = check.denial.source;
                Step::Ask(Ask::Again(backend, protocol))
            }
            Phase::Checking(check) if check.awaits_round() => self.discard_denial(),
            _ => Step::Wait,
        }
    }

    fn discard_denial(&mut self) -> Step<'static> {
        let denier = self.check().map(|check| check.denial.source.backend);
        self.enter(Phase::default());
        match denier {
            Some(denier) => self.discard(denier),
            None => self.retry_unless_awaiting(),
        }
    }
}
