//! A flight's phases, and the step from one to the next. It touches nothing but the flight.

use std::{
    mem,
    time::{Duration, Instant},
};

use super::{
    event::{Confidence, Event, Evidence, Resolution, Step},
    structure::LabelKey,
};
use crate::{
    engine::{
        keys::{BackendKey, FlightKey},
        outcome::Outcome,
        trust::Trust,
        upstream::{Ask, Better, NotSent, Protocol, Request, Sent, Source},
    },
    policy::{Zone, ZoneKind},
    wire::Answer,
};

/// How long a query waits before it is given the last good answer. RFC 8767 suggests 1.8 s for the internet; this is
/// two of the longest hedge delays.
pub(super) const RESPONSE_TIMEOUT: Duration = Duration::from_millis(400);
/// The least wait for a second opinion. The hedge delay alone would let an ordinary scheduling pause pass a false
/// NXDOMAIN to clients, who cache it.
const OPINION_WAIT: Duration = Duration::from_millis(100);
/// The same for a name that is known to have existed, and still within the client response timer.
const KNOWN_NAME_OPINION_WAIT: Duration = Duration::from_millis(250);
/// With no budget for a retry, how long to wait for a token, or for the blame that makes it free.
const RETRY_GRACE: Duration = Duration::from_millis(50);
/// A flight that could not hedge tries again after its own age, within these bounds, so an old one costs few timers.
const HEDGE_RECHECK: (Duration, Duration) = (Duration::from_millis(5), Duration::from_millis(50));

/// Why a flight was started.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::engine) enum Purpose {
    Query,
    /// A busy answer is about to expire.
    Prefetch,
    /// It tests whether an outage is over, so its clients do not wait for the deadline.
    OutageCheck,
    /// It asks for a datacenter's servers, to tell another flight whether there is such a datacenter.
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

type Held = Box<Resolution<'static>>;

/// In each, `hedge_at` is when to consider asking another backend.
enum Phase {
    /// No backend is known to be good, and some have not been probed. At `until` it asks one all the same.
    AwaitingVerdicts { until: Instant },
    /// Another flight checks its name's datacenter. At `until` it goes on without knowing.
    AwaitingDatacenter { until: Instant },
    /// It awaits any proper answer.
    Asking {
        hedge_at: Option<Instant>,
        last_resort: Option<Held>,
    },
    /// An NXDOMAIN awaits a second opinion from a backend that is trusted as far. A credible one stands without it
    /// at `until`; any other does not, while there is a backend to ask.
    SecondOpinion {
        hedge_at: Option<Instant>,
        denial: Held,
        evidence: Evidence,
        until: Option<Instant>,
    },
    /// An NXDOMAIN would end stored answers. Two agents can be blinded together, so its backend must pass a round.
    AwaitingRound {
        denier: Source,
        confidence: Confidence,
    },
    /// It has passed, but may have been replaying its log until just before, so it is asked again.
    Rechecking {
        hedge_at: Option<Instant>,
        denier: Source,
        confidence: Confidence,
        since: Instant,
    },
}

impl Default for Phase {
    fn default() -> Self {
        Self::Asking {
            hedge_at: None,
            last_resort: None,
        }
    }
}

/// One distinct question on its way upstream.
pub(in crate::engine) struct Flight {
    pub request: Request,
    purpose: Purpose,
    phase: Phase,
    response_timer: ResponseTimer,
    kind: ZoneKind,
    confirms_nxdomain: bool,
}

impl Flight {
    pub fn new(request: Request, purpose: Purpose, zone: &Zone) -> Self {
        Self {
            request,
            purpose,
            phase: Phase::default(),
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

    /// Whether its clients have stopped waiting, so that new ones need not begin to.
    pub fn is_overdue(&self) -> bool {
        self.response_timer == ResponseTimer::Expired
    }

    pub fn awaits_verdicts(&self) -> bool {
        matches!(self.phase, Phase::AwaitingVerdicts { .. })
    }

    /// When it next needs an [`Event::Timer`].
    pub fn due(&self) -> Instant {
        let (hedge_at, until) = match self.phase {
            Phase::AwaitingVerdicts { until } | Phase::AwaitingDatacenter { until } => {
                (None, Some(until))
            }
            Phase::Asking { hedge_at, .. } | Phase::Rechecking { hedge_at, .. } => (hedge_at, None),
            Phase::SecondOpinion {
                hedge_at, until, ..
            } => (hedge_at, until),
            Phase::AwaitingRound { .. } => (None, None),
        };
        let response_at = match self.response_timer {
            ResponseTimer::Until(at) => Some(at),
            _ => None,
        };
        [hedge_at, until, response_at]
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
            | Event::Nxdomain(_, source, _)
                if self
                    .worst_witness()
                    .is_some_and(|worst| source.origin.trust > worst) =>
            {
                self.discard(source.backend)
            }
            Event::Answer(answer, source, better) => self.on_answer(answer, source, better),
            Event::PartialAnswer(answer, source) => {
                self.keep(answer, source, Confidence::LastResort);
                Step::Ask(Ask::Again(source.backend, Protocol::Tcp))
            }
            Event::ProbablyWholeAnswer(answer, source) => {
                self.keep(answer, source, Confidence::Believed);
                Step::Ask(Ask::Again(source.backend, Protocol::Tcp))
            }
            Event::Nxdomain(answer, source, evidence) => self.on_nxdomain(answer, source, evidence),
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
        match self.phase {
            Phase::AwaitingVerdicts { until } | Phase::AwaitingDatacenter { until }
                if now >= until =>
            {
                return self.start();
            }
            Phase::SecondOpinion {
                until: Some(until), ..
            } if now >= until => {
                return self.without_second_opinion(Confidence::Unconfirmed);
            }
            _ => {}
        }
        match self
            .hedge_at()
            .and_then(|hedge_at| hedge_at.take_if(|at| now >= *at))
        {
            Some(_) if self.request.attempts.is_awaiting() => Step::Ask(Ask::Hedge {
                worst: self.worst_witness(),
            }),
            Some(_) => self.retry_unless_awaiting(),
            None => Step::Wait,
        }
    }

    fn on_sent(&mut self, ask: Ask, sent: Sent, now: Instant) -> Step<'static> {
        if let (
            Ask::SecondOpinion { .. },
            Phase::SecondOpinion {
                evidence, until, ..
            },
        ) = (ask, &mut self.phase)
            && evidence.is_credible
        {
            let least = match (sent.to_avoided, evidence.ends_stored) {
                (true, false) => Duration::ZERO,
                (false, true) => KNOWN_NAME_OPINION_WAIT,
                _ => OPINION_WAIT,
            };
            until.get_or_insert(now + sent.late_after.max(least));
        }
        self.wait_until(now + sent.late_after)
    }

    fn on_not_sent(&mut self, ask: Ask, why: NotSent, now: Instant) -> Step<'static> {
        let age = now - self.request.started;
        let holds_credible =
            matches!(self.phase, Phase::SecondOpinion { evidence, .. } if evidence.is_credible);
        match (ask, why) {
            (Ask::First, NotSent::EmptyZone) => self.give_up(Outcome::Outage),
            (Ask::First, _) => self.give_up(Outcome::Shed),
            (Ask::Hedge { .. }, NotSent::Hung) => Step::Wait,
            (Ask::Hedge { .. }, _) => {
                self.wait_until(now + age.clamp(HEDGE_RECHECK.0, HEDGE_RECHECK.1))
            }
            (Ask::Retry { .. }, NotSent::NoBudget) if age < RETRY_GRACE => {
                self.wait_until(now + RETRY_GRACE / 4)
            }
            (Ask::Retry { .. }, _) if holds_credible => {
                self.without_second_opinion(Confidence::Unconfirmed)
            }
            (Ask::Retry { .. }, _) => self.give_up(Outcome::BackendError),
            // A backend that was caught lying is not believed just because the honest ones fail.
            (Ask::SecondOpinion { .. }, NotSent::NoBackend)
                if !holds_credible && self.request.attempts.last_failed().is_some() =>
            {
                self.discard_denial()
            }
            (Ask::SecondOpinion { .. }, NotSent::NoBackend) => {
                self.without_second_opinion(Confidence::Believed)
            }
            (Ask::SecondOpinion { .. }, _) => self.without_second_opinion(Confidence::Unconfirmed),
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

    fn on_answer<'a>(&mut self, answer: Answer<'a>, source: Source, better: Better) -> Step<'a> {
        let trust = source.origin.trust;
        // An agent that is blinded or still replaying says exactly this about names that exist.
        if !trust.is_usable() && answer.shape.answer_count() == 0 {
            return self.discard_but_keep(answer, source);
        }
        let is_outranked =
            better == Better::Unasked || better == Better::Awaited && !trust.is_usable();
        if is_outranked && !self.is_overdue() {
            return self.discard_but_keep(answer, source);
        }
        if is_outranked || trust.may_be_replaying() {
            self.keep_unless_outranked(answer, source);
            return self.give_up(Outcome::BackendError);
        }
        Step::Won(Resolution::new(answer, source, Confidence::Believed))
    }

    /// One agent's NXDOMAIN is weak: a restarted or blinded one says it for services that exist.
    fn on_nxdomain<'a>(
        &mut self,
        answer: Answer<'a>,
        source: Source,
        evidence: Evidence,
    ) -> Step<'a> {
        let trust = source.origin.trust;
        if !trust.is_usable() && self.kind != ZoneKind::Consul {
            return self.discard_but_keep(answer, source);
        }
        let refutes =
            |held: &Held| held.answer().shape.has_data() && held.source.origin.trust <= trust;
        if !trust.is_usable() || evidence.is_outdated || self.last_resort().is_some_and(refutes) {
            return self.discard(source.backend);
        }
        match self.phase {
            Phase::Rechecking {
                denier,
                confidence,
                since,
                ..
            } if source.backend == denier.backend && source.origin.sent >= since => {
                return Step::Won(Resolution::new(answer, source, confidence));
            }
            Phase::Rechecking { .. } if self.request.attempts.is_awaiting() => return Step::Wait,
            Phase::AwaitingRound { .. } => return Step::Wait,
            _ => {}
        }

        let needs_no_opinion =
            evidence.is_credible && evidence.lately_confirmed && !evidence.ends_stored;
        if !self.confirms_nxdomain || needs_no_opinion {
            return Step::Won(Resolution::new(answer, source, Confidence::Believed));
        }
        // The first denial is kept over an equal one, since it may be the watched server's.
        let holds_equal = matches!(&self.phase, Phase::SecondOpinion { denial, evidence: held, .. }
            if held.is_credible && denial.source.origin.trust <= trust);
        if evidence.credible_denials >= 2 && holds_equal {
            return self.without_second_opinion(Confidence::Believed);
        }
        if evidence.credible_denials >= 2 && evidence.is_credible {
            return self.accept_denial(
                Resolution::new(answer, source, Confidence::Believed),
                evidence,
            );
        }
        if evidence.is_credible || !matches!(self.phase, Phase::SecondOpinion { .. }) {
            let denial = Resolution::held(answer.to_owned(), source, Confidence::Unconfirmed);
            self.phase = Phase::SecondOpinion {
                hedge_at: None,
                denial,
                evidence,
                until: None,
            };
        }
        Step::Ask(Ask::SecondOpinion {
            worst: trust,
            free: !evidence.is_credible || evidence.ends_stored,
        })
    }

    /// The denial that is held needs no further opinion, or can get none.
    fn without_second_opinion(&mut self, confidence: Confidence) -> Step<'static> {
        let Phase::SecondOpinion {
            mut denial,
            evidence,
            ..
        } = mem::take(&mut self.phase)
        else {
            return self.retry_unless_awaiting();
        };
        denial.confidence = confidence;
        self.accept_denial(*denial, evidence)
    }

    fn accept_denial<'a>(&mut self, denial: Resolution<'a>, evidence: Evidence) -> Step<'a> {
        if !evidence.ends_stored {
            return Step::Won(denial);
        }
        self.phase = Phase::AwaitingRound {
            denier: denial.source,
            confidence: denial.confidence,
        };
        Step::AwaitRound(denial.source.backend)
    }

    fn on_round(&mut self, passed: bool, now: Instant) -> Step<'static> {
        let Phase::AwaitingRound { denier, confidence } = self.phase else {
            return Step::Wait;
        };
        if !passed {
            return self.discard_denial();
        }
        self.phase = Phase::Rechecking {
            hedge_at: None,
            denier,
            confidence,
            since: now,
        };
        Step::Ask(Ask::Again(denier.backend, Protocol::Udp))
    }

    fn discard_denial(&mut self) -> Step<'static> {
        let denier = self.denier();
        self.phase = Phase::default();
        match denier {
            Some(denier) => self.discard(denier.backend),
            None => self.retry_unless_awaiting(),
        }
    }

    /// No better answer is coming. A credible NXDOMAIN that ends nothing stands without its second opinion.
    fn give_up(&mut self, outcome: Outcome) -> Step<'static> {
        match mem::take(&mut self.phase) {
            Phase::SecondOpinion {
                denial, evidence, ..
            } if evidence.is_credible && !evidence.ends_stored => Step::Won(*denial),
            Phase::Asking {
                last_resort: Some(held),
                ..
            } if held.confidence == Confidence::Believed => Step::Won(*held),
            Phase::Asking { last_resort, .. } => Step::Fail(outcome, last_resort),
            _ => Step::Fail(outcome, None),
        }
    }

    fn last_resort(&self) -> Option<&Held> {
        if let Phase::Asking { last_resort, .. } = &self.phase {
            last_resort.as_ref()
        } else {
            None
        }
    }

    fn keep(&mut self, answer: Answer<'_>, source: Source, confidence: Confidence) {
        let last_resort = Some(Resolution::held(answer.to_owned(), source, confidence));
        let hedge_at = self.hedge_at().and_then(|hedge_at| *hedge_at);
        self.phase = Phase::Asking {
            hedge_at,
            last_resort,
        };
    }

    /// Records come before none, then the more trusted backend, then the whole answer.
    fn keep_unless_outranked(&mut self, answer: Answer<'_>, source: Source) {
        let rank = |answer: Answer<'_>, source: Source| {
            (
                !answer.shape.has_data(),
                source.origin.trust,
                answer.shape.is_truncated(),
            )
        };
        let holds_better = self
            .last_resort()
            .is_some_and(|held| rank(held.answer(), held.source) <= rank(answer, source));
        if self.denier().is_none() && !holds_better {
            self.keep(answer, source, Confidence::LastResort);
        }
    }

    /// Keeps a dubious reply for the case that nothing better comes.
    fn discard_but_keep(&mut self, answer: Answer<'_>, source: Source) -> Step<'static> {
        self.keep_unless_outranked(answer, source);
        self.discard(source.backend)
    }

    fn discard(&mut self, backend: BackendKey) -> Step<'static> {
        self.request.attempts.discard_replies(backend);
        self.retry_unless_awaiting()
    }

    /// While other attempts or a round are awaited, they or the timer decide what is next.
    fn retry_unless_awaiting(&self) -> Step<'static> {
        if self.request.attempts.is_awaiting() || matches!(self.phase, Phase::AwaitingRound { .. })
        {
            Step::Wait
        } else {
            Step::Ask(Ask::Retry {
                worst: self.worst_witness(),
            })
        }
    }

    /// The backend whose NXDOMAIN is being checked.
    fn denier(&self) -> Option<Source> {
        match &self.phase {
            Phase::SecondOpinion { denial, .. } => Some(denial.source),
            Phase::AwaitingRound { denier, .. } | Phase::Rechecking { denier, .. } => Some(*denier),
            _ => None,
        }
    }

    /// While an NXDOMAIN is being checked: the least trust that can confirm or overrule it.
    fn worst_witness(&self) -> Option<Trust> {
        self.denier().map(|denier| denier.origin.trust)
    }

    fn wait_until(&mut self, at: Instant) -> Step<'static> {
        if let Some(hedge_at) = self.hedge_at() {
            *hedge_at = Some(at);
        }
        Step::Wait
    }

    fn hedge_at(&mut self) -> Option<&mut Option<Instant>> {
        match &mut self.phase {
            Phase::Asking { hedge_at, .. }
            | Phase::SecondOpinion { hedge_at, .. }
            | Phase::Rechecking { hedge_at, .. } => Some(hedge_at),
            Phase::AwaitingVerdicts { .. }
            | Phase::AwaitingDatacenter { .. }
            | Phase::AwaitingRound { .. } => None,
        }
    }
}
