//! How the lookup under way for a query differs from what its client asked.

use std::{sync::Arc, time::Instant};

use super::{keys::ZoneKey, outcome::Outcome, presentation::Presentation};
use crate::{
    policy::Alias,
    wire::{Answer, OwnedAnswer, Part, RewriteError, Rewriter, Ttl},
};

/// An answer that ended in a CNAME, whose target is being looked up.
#[derive(Clone)]
pub(super) struct Cname {
    pub answer: OwnedAnswer,
    pub presentation: Presentation,
    pub alias: Option<Arc<Alias>>,
    pub zone: Option<ZoneKey>,
}

#[derive(Clone)]
pub(super) struct Indirection {
    /// The alias under which the name being looked up was spelled.
    pub alias: Option<Arc<Alias>>,
    pub cnames: Vec<Cname>,
    /// Set once the query has spent time on another lookup, so that a new flight's deadline would be too late.
    pub deadline: Option<Instant>,
}

impl Indirection {
    pub const NONE: Self = Self {
        alias: None,
        cnames: Vec::new(),
        deadline: None,
    };

    pub fn changes_answer(&self) -> bool {
        self.alias.is_some() || !self.cnames.is_empty()
    }

    /// The client's answer, given that of the last lookup.
    pub fn rewrite<'a>(
        &self,
        rewriter: &'a mut Rewriter,
        question: &[u8],
        (answer, mut presentation): (Answer<'_>, Presentation),
    ) -> Result<(Answer<'a>, Presentation), RewriteError> {
        fn part<'p>(answer: Answer<'p>, ttl: Ttl, alias: &'p Option<Arc<Alias>>) -> Part<'p> {
            Part {
                answer,
                ttl,
                renaming: alias.as_deref().map(Alias::renaming),
            }
        }
        let cnames = self
            .cnames
            .iter()
            .map(|cname| part(cname.answer.view(), cname.presentation.ttl, &cname.alias));
        let answer = rewriter.join(
            question,
            cnames,
            part(answer, presentation.ttl, &self.alias),
        )?;
        presentation.ttl = Ttl::Aged(0);
        for Cname {
            presentation: earlier,
            ..
        } in &self.cnames
        {
            presentation.outcome =
                std::cmp::min_by_key(presentation.outcome, earlier.outcome, precedence);
            presentation.scoped |= earlier.scoped;
            presentation.backend = earlier.backend.or(presentation.backend);
        }
        Ok((answer, presentation))
    }
}

/// A reply in several parts has the outcome that an operator most needs to know of.
fn precedence(outcome: &Outcome) -> Option<usize> {
    use Outcome::*;
    [
        Stale, Override, Forwarded, Coalesced, Cached, Watched, Fixed,
    ]
    .iter()
    .position(|other| other == outcome)
}
