//! A flight's phases, and the step from one to the next. A step touches nothing but the flight.

use std::{
    mem,
    time::{Duration, Instant},
};

use super::{
    denial::Check,
    event::{Confidence, Event, Resolution, Step},
    structure::LabelKey,
};
use crate::{
    backend::Health,
    engine::{
        keys::{BackendKey, FlightKey},
        outbox::Outcome,
        upstream::{Ask, Better, FlightRequest, NotSent, Responder, Sent, UpstreamProtocol},
    },
    policy::{Zone, ZoneKind},
    wire::Answer,
};

/// How long a query waits before it is given the last good answer. RFC 8767 suggests 1.8 s for the internet; this is
/// two of the longest hedge delays.
pub(super) const RESPONSE_TIMEOUT: Duration = Duration::from_millis(400);
/// With no budget for a retry, how long to wait for a token, or for the blame that makes it free.
const RETRY_GRACE: Duration = Duration::from_millis(50);
/// A flight that could not hedge tries again after its own age, within these bounds, so an old one costs few timers.
const MIN_HEDGE_RECHECK: Duration = Duration::from_millis(5);
const MAX_HEDGE_RECHECK: Duration = Duration::from_millis(50);

/// Why a flight was started.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::engine) enum Purpose {
    Query,
    /// A busy answer is about to expire.
    Prefetch,
    /// The flight keeps a last good answer up to date.
    Refresh,
    /// The flight tests whether an outage is over, so its clients do not wait for the deadline.
    OutageCheck,
    /// The flight asks for a datacenter's servers, to tell another flight whether there is such a datacenter.
    DatacenterCheck {
        parent: FlightKey,
        label: LabelKey,
    },
}

/// RFC 8767's client response timer: how long clients wait before they are given the last good answer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum ResponseTimer {
    Unset,
    Until(Instant),
    Expired,
}

pub(super) type Held = Box<Resolution<'static>>;

pub(super) enum Phase {
    /// No backend is known to be good, and some have not been probed. At `until` the flight asks one all the same.
    AwaitingVerdicts { until: Instant },
    /// Another flight checks the name's datacenter. At `until` this flight goes on without knowing.
    AwaitingDatacenter { until: Instant },
    /// The flight awaits any proper answer.
    Asking { last_resort: Option<Held> },
    /// A backend has said that the name does not exist.
    Checking(Check),
}

impl Default for Phase {
    fn default() -> Self {
        Self::Asking { last_resort: None }
    }
}

/// One distinct question on its way upstream.
pub(in crate::engine) struct Flight {
    pub request: FlightRequest,
    purpose: Purpose,
    pub(super) phase: Phase,
    /// When to consider asking another backend.
    hedge_at: Option<Instant>,
    response_timer: ResponseTimer,
    pub(super) kind: ZoneKind,
    pub(super) confirms_nxdomain: bool,
}

impl Flight {
    pub fn new(request: FlightRequest, purpose: Purpose, zone: &Zone) -> Self {
        Self {
            request,
            purpose,
            phase: Phase::default(),
            hedge_at: None,
            response_timer: ResponseTimer::Unset,
            kind: zone.kind,
            confirms_nxdomain: zone.confirm_nxdomain,
        }
    }

    pub fn purpose(&self) -> Purpose {
        self.purpose
    }

    pub fn start_response_timer(&mut self, until: Instant) {
        if self.response_timer == ResponseTimer::Unset {
            self.response_timer = ResponseTimer::Until(until);
        }
    }

    /// Whether the flight's clients have stopped waiting, so that new clients need not wait either.
    pub fn is_overdue(&self) -> bool {
        self.response_timer == ResponseTimer::Expired
    }

    pub fn awaits_verdicts(&self) -> bool {
        matches!(self.phase, Phase::AwaitingVerdicts { .. })
    }

    /// When the flight next needs an [`Event::Timer`].
    pub fn due(&self) -> Instant {
        let until = match &self.phase {
            Phase::AwaitingVerdicts { until } | Phase::AwaitingDatacenter { until } => Some(*until),
            Phase::Asking { .. } => None,
            Phase::Checking(check) => check.due(),
        };
        let response_at = match self.response_timer {
            ResponseTimer::Until(at) => Some(at),
            _ => None,
        };
        [self.hedge_at, until, response_at]
            .into_iter()
            .flatten()
            .fold(self.request.deadline, Instant::min)
    }

    pub fn step<'a>(&mut self, event: Event<'a>, now: Instant) -> Step<'a> {
        match event {
            Event::Start => self.start(),
            Event::StartWithoutVerdicts => {
                let longest_wait = RESPONSE_TIMEOUT.min((self.request.deadline - now) / 2);
                self.phase = Phase::AwaitingVerdicts {
                    until: now + longest_wait,
                };
                Step::Wait
            }
            Event::AwaitDatacenter => {
                self.phase = Phase::AwaitingDatacenter {
                    until: now + (self.request.deadline - now) / 2,
                };
                Step::Wait
            }
            Event::DatacenterChecked if matches!(self.phase, Phase::AwaitingDatacenter { .. }) => {
                self.start()
            }
            Event::DatacenterChecked => Step::Wait,
            Event::Timer => self.on_timer(now),
            Event::Asked(ask, Ok(sent)) => self.on_sent(ask, sent, now),
            Event::Asked(ask, Err(why)) => self.on_not_sent(ask, why, now),
            Event::Answer(_, source, _)
            | Event::PartialAnswer(_, source)
            | Event::Denial(_, source, _)
                if self
                    .worst_witness()
                    .is_some_and(|worst| source.origin.health > worst) =>
            {
                self.discard(source.backend)
            }
            Event::Answer(answer, source, better) => self.on_answer(answer, source, better),
            Event::PartialAnswer(answer, source) => {
                self.keep(answer, source, Confidence::LastResort);
                Step::Ask(Ask::Again(source.backend, UpstreamProtocol::Tcp))
            }
            Event::ProbablyWholeAnswer(answer, source) => {
                self.keep(answer, source, Confidence::Believed);
                Step::Ask(Ask::Again(source.backend, UpstreamProtocol::Tcp))
            }
            Event::Denial(answer, source, evidence) => self.on_denial(answer, source, evidence),
            Event::AttemptFailed => self.on_failure(),
            Event::RoundFinished { passed } => self.on_round(passed, now),
        }
    }

    fn start(&mut self) -> Step<'static> {
        if matches!(
            self.phase,
            Phase::AwaitingVerdicts { .. } | Phase::AwaitingDatacenter { .. }
        ) {
            self.phase = Phase::default();
        }
        Step::Ask(Ask::First)
    }

    fn on_timer(&mut self, now: Instant) -> Step<'static> {
        if now >= self.request.deadline {
            return self.give_up(Outcome::Timeout);
        }
        if matches!(self.response_timer, ResponseTimer::Until(at) if now >= at) {
            self.response_timer = ResponseTimer::Expired;
            // Whole records were only held back in the hope of a better backend's.
            let is_whole =
                |held: &Held| held.answer().shape.has_data() && !held.answer().shape.is_truncated();
            return if self.last_resort().is_some_and(is_whole) {
                self.give_up(Outcome::Timeout)
            } else {
                Step::StopWaiting
            };
        }
        match &self.phase {
            Phase::AwaitingVerdicts { until } | Phase::AwaitingDatacenter { until }
                if now >= *until =>
            {
                return self.start();
            }
            Phase::Checking(check) if check.due().is_some_and(|until| now >= until) => {
                return self.end_opinions(Confidence::Unconfirmed);
            }
            _ => {}
        }
        match self.hedge_at.take_if(|at| now >= *at) {
            Some(_) if self.request.attempts.is_awaiting() => Step::Ask(Ask::Hedge {
                worst: self.worst_witness(),
            }),
            Some(_) => self.retry_unless_awaiting(),
            None => Step::Wait,
        }
    }

    fn on_sent(&mut self, ask: Ask, sent: Sent, now: Instant) -> Step<'static> {
        if let Ask::SecondOpinion { .. } | Ask::EveryOpinion { .. } = ask
            && let Phase::Checking(check) = &mut self.phase
        {
            check.opinion_asked(sent, now);
        }
        self.wait_until(now + sent.late_after)
    }

    fn on_not_sent(&mut self, ask: Ask, why: NotSent, now: Instant) -> Step<'static> {
        let age = now - self.request.started;
        match (ask, why) {
            (Ask::First, NotSent::EmptyZone) => self.give_up(Outcome::Outage),
            (Ask::First, _) => self.give_up(Outcome::Shed),
            (Ask::Hedge { .. }, NotSent::Hung) => Step::Wait,
            (Ask::Hedge { .. }, _) => {
                self.wait_until(now + age.clamp(MIN_HEDGE_RECHECK, MAX_HEDGE_RECHECK))
            }
            (Ask::Retry { .. }, NotSent::NoBudget) if age < RETRY_GRACE => {
                self.wait_until(now + RETRY_GRACE / 4)
            }
            (Ask::Retry { .. }, _) if self.check().is_some_and(Check::can_stand_alone) => {
                self.end_opinions(Confidence::Unconfirmed)
            }
            (Ask::Retry { .. }, _) => self.give_up(Outcome::BackendError),
            (Ask::SecondOpinion { .. } | Ask::EveryOpinion { .. }, _) => {
                self.on_opinion_not_asked(why)
            }
            (Ask::Again(..), _) => self.on_failure(),
        }
    }

    fn on_failure(&mut self) -> Step<'static> {
        if self
            .last_resort()
            .is_some_and(|held| held.confidence == Confidence::Believed)
        {
            return self.give_up(Outcome::BackendError);
        }
        self.retry_unless_awaiting()
    }

    fn on_answer<'a>(&mut self, answer: Answer<'a>, source: Responder, better: Better) -> Step<'a> {
        let health = source.origin.health;
        // An agent that is blinded or still replaying says exactly this about names that exist.
        if !health.is_usable() && answer.shape.answer_count() == 0 {
            return self.discard_but_keep(answer, source);
        }
        let is_outranked =
            better == Better::Unasked || better == Better::Awaited && !health.is_usable();
        if is_outranked && !self.is_overdue() {
            return self.discard_but_keep(answer, source);
        }
        if is_outranked || health.may_be_outdated() {
            self.keep_unless_outranked(answer, source);
            return self.give_up(Outcome::BackendError);
        }
        Step::Won(Resolution::new(answer, source, Confidence::Believed))
    }

    /// No better answer is coming.
    pub(super) fn give_up(&mut self, outcome: Outcome) -> Step<'static> {
        match mem::take(&mut self.phase) {
            Phase::Checking(check) => check.abandon(outcome),
            Phase::Asking {
                last_resort: Some(held),
            } if held.confidence == Confidence::Believed => Step::Won(*held),
            Phase::Asking { last_resort } => Step::Fail(outcome, last_resort),
            _ => Step::Fail(outcome, None),
        }
    }

    pub(super) fn last_resort(&self) -> Option<&Held> {
        match &self.phase {
            Phase::Asking { last_resort } => last_resort.as_ref(),
            _ => None,
        }
    }

    fn keep(&mut self, answer: Answer<'_>, source: Responder, confidence: Confidence) {
        let last_resort = Some(Resolution::held(answer.to_owned(), source, confidence));
        self.phase = Phase::Asking { last_resort };
    }

    /// Records come before none, then the more trusted backend, then the whole answer.
    fn keep_unless_outranked(&mut self, answer: Answer<'_>, source: Responder) {
        let rank = |answer: Answer<'_>, source: Responder| {
            (
                !answer.shape.has_data(),
                source.origin.health,
                answer.shape.is_truncated(),
            )
        };
        let holds_better = self
            .last_resort()
            .is_some_and(|held| rank(held.answer(), held.source) <= rank(answer, source));
        if self.check().is_none() && !holds_better {
            self.keep(answer, source, Confidence::LastResort);
        }
    }

    /// Keeps a dubious reply for the case that nothing better comes.
    pub(super) fn discard_but_keep(
        &mut self,
        answer: Answer<'_>,
        source: Responder,
    ) -> Step<'static> {
        self.keep_unless_outranked(answer, source);
        self.discard(source.backend)
    }

    pub(super) fn discard(&mut self, backend: BackendKey) -> Step<'static> {
        self.request.attempts.discard_replies(backend);
        self.retry_unless_awaiting()
    }

    /// While other attempts or a round are awaited, they or the timer decide what is next.
    pub(super) fn retry_unless_awaiting(&self) -> Step<'static> {
        if self.request.attempts.is_awaiting() || self.check().is_some_and(Check::awaits_round) {
            Step::Wait
        } else {
            Step::Ask(Ask::Retry {
                worst: self.worst_witness(),
            })
        }
    }

    pub(super) fn check(&self) -> Option<&Check> {
        match &self.phase {
            Phase::Checking(check) => Some(check),
            _ => None,
        }
    }

    fn worst_witness(&self) -> Option<Health> {
        self.check().map(Check::worst_witness)
    }

    /// Begins a phase. The hedge that the last one had planned is dropped.
    pub(super) fn enter(&mut self, phase: Phase) {
        (self.phase, self.hedge_at) = (phase, None);
    }

    fn wait_until(&mut self, at: Instant) -> Step<'static> {
        self.hedge_at = Some(at);
        Step::Wait
    }
}
