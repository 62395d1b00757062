//! How the lookup under way for a query differs from what its client asked.

use std::{sync::Arc, time::Instant};

use crate::{
    engine::{
        keys::ZoneKey,
        outbox::{Outcome, Presentation},
        query::ClientQuery,
    },
    policy::Alias,
    wire::{Answer, Denial, NameBytes, OwnedAnswer, Part, Question, RewriteError, Rewriter, Ttl},
};

/// A reply in several parts has the first of these that any part has: what an operator most needs to know of.
const OUTCOME_PRECEDENCE: [Outcome; 7] = {
    use Outcome::*;
    [
        Stale, Override, Forwarded, Coalesced, Cached, Watched, Fixed,
    ]
};

/// An answer that ends in a CNAME, whose target is being resolved.
#[derive(Clone)]
pub(in crate::engine) struct Cname {
    pub answer: OwnedAnswer,
    /// In the client's spelling.
    pub target: Box<[u8]>,
    pub presentation: Presentation,
    pub alias: Option<Arc<Alias>>,
    pub zone: Option<ZoneKey>,
}

#[derive(Clone)]
pub(in crate::engine) struct Indirection {
    /// The alias under which the name being looked up was spelled.
    pub alias: Option<Arc<Alias>>,
    pub cnames: Vec<Cname>,
    /// Set while a fallback is asked: what the zones before it have said of the name.
    pub denial: Option<Denial>,
    /// Set once the query has spent time on another lookup, so that a new flight's deadline would be too late.
    pub deadline: Option<Instant>,
}

impl Indirection {
    pub const NONE: Self = Self {
        alias: None,
        cnames: Vec::new(),
        denial: None,
        deadline: None,
    };

    /// The same, for an answer that must be translated by `alias`.
    pub(super) fn under(&self, alias: Option<Arc<Alias>>) -> Self {
        Self {
            alias,
            ..self.clone()
        }
    }

    /// A name from the lookup's answer, as the client will see it. `None` if that is too long.
    pub(super) fn in_client_spelling(&self, name: &[u8]) -> Option<NameBytes> {
        match &self.alias {
            Some(alias) => alias.renaming().apply(name),
            None => NameBytes::try_from(name).ok(),
        }
    }

    pub fn changes_answer(&self) -> bool {
        self.alias.is_some() || !self.cnames.is_empty()
    }

    /// The client's answer, given that of the last lookup.
    pub fn rewrite<'a>(
        &self,
        rewriter: &'a mut Rewriter,
        question: &[u8],
        answer: Answer<'_>,
        mut presentation: Presentation,
    ) -> Result<(Answer<'a>, Presentation), RewriteError> {
        let cnames = self.cnames.iter().map(|cname| Part {
            answer: cname.answer.view(),
            ttl: cname.presentation.ttl,
            renaming: cname.alias.as_deref().map(Alias::renaming),
        });
        let last = Part {
            answer,
            ttl: presentation.ttl,
            renaming: self.alias.as_deref().map(Alias::renaming),
        };
        let answer = rewriter.join(question, cnames, last)?;

        presentation.ttl = Ttl::Aged(0);
        let rank = |outcome: &Outcome| OUTCOME_PRECEDENCE.iter().position(|other| other == outcome);
        for cname in &self.cnames {
            let earlier = cname.presentation;
            presentation.outcome =
                std::cmp::min_by_key(presentation.outcome, earlier.outcome, rank);
            presentation.scoped |= earlier.scoped;
            presentation.backend = earlier.backend.or(presentation.backend);
        }
        Ok((answer, presentation))
    }
}

impl<'a> ClientQuery<'a> {
    pub(super) fn with(self, indirection: &'a Indirection) -> Self {
        Self {
            indirection,
            ..self
        }
    }

    /// The question of the link that is being resolved, in the client's spelling.
    pub(super) fn link_question(&self) -> Question {
        let (asked, qtype) = Question::split(self.question);
        let name = self
            .indirection
            .cnames
            .last()
            .map_or(asked, |cname| &cname.target);
        Question::on_behalf_of(self.request, name, qtype)
    }
}
