//! Questions that keep failing at every backend. They are failed here for a moment, as RFC 9520 asks.

use std::time::{Duration, Instant};

use crate::engine::{flight::recent::Recent, outbox::Outcome, query::Lookup};

/// The least that RFC 9520 section 3.2 allows, since Consul's names can be back at any moment.
const REMEMBERED_FOR: Duration = Duration::from_secs(1);
/// Two failures further apart than this are not in a row. It covers the default deadline and a client's retry.
const IN_A_ROW: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
struct RememberedFailure {
    started: Instant,
    ended: Instant,
    outcome: Outcome,
    is_repeated: bool,
}

#[derive(Default)]
pub(in crate::engine) struct Failures {
    by_question: Recent<RememberedFailure>,
    /// Until when any entry matters. After that no query needs to look.
    matters_until: Option<Instant>,
}

impl Failures {
    /// How the question's last two flights ended, if they failed just now. A verdict that `improved` since the
    /// last one started is a reason to try again.
    pub fn remembered(
        &self,
        lookup: &Lookup,
        improved: Option<Instant>,
        now: Instant,
    ) -> Option<Outcome> {
        let failure = self.latest(lookup, now)?;
        let holds = failure.is_repeated
            && !lookup.known.has_last_good
            && now < failure.ended + REMEMBERED_FOR
            && improved.is_none_or(|at| at < failure.started);
        if holds { Some(failure.outcome) } else { None }
    }

    pub fn failed(&mut self, lookup: &Lookup, outcome: Outcome, started: Instant, now: Instant) {
        // A cap or an outage says nothing about the name.
        if matches!(outcome, Outcome::BackendError | Outcome::Timeout) {
            let is_repeated = self.latest(lookup, now).is_some();
            self.by_question.insert(
                lookup.hash(),
                RememberedFailure {
                    started,
                    ended: now,
                    outcome,
                    is_repeated,
                },
            );
            self.matters_until = Some(now + IN_A_ROW);
        }
    }

    pub fn answered(&mut self, lookup: &Lookup, now: Instant) {
        if self.latest(lookup, now).is_some() {
            self.by_question.remove(lookup.hash());
        }
    }

    fn latest(&self, lookup: &Lookup, now: Instant) -> Option<RememberedFailure> {
        if now >= self.matters_until? {
            return None;
        }
        self.by_question
            .get(lookup.hash())
            .filter(|failure| now < failure.ended + IN_A_ROW)
    }
}
