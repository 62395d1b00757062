//! What differs between the clients that share one answer.

use std::net::SocketAddr;

use crate::{
    engine::outbox::Outcome,
    policy::{self, Oversize},
    wire::{Question, Ttl},
};

/// How an answer is to be presented.
#[derive(Clone, Copy)]
pub(in crate::engine) struct Presentation {
    pub outcome: Outcome,
    pub ttl: Ttl,
    /// By how many places the records are rotated.
    pub rotation: usize,
    pub subset: bool,
    /// The order of the records means something, so a subset is the first of them.
    pub is_ordered: bool,
    pub scoped: bool,
    pub backend: Option<SocketAddr>,
}

impl Presentation {
    /// For an answer of `zone` that has been used `uses` times before.
    pub fn of(
        zone: &policy::Zone,
        question: &Question,
        outcome: Outcome,
        ttl: Ttl,
        uses: usize,
    ) -> Self {
        let subset = zone.oversize == Oversize::Subset;
        let is_ordered = (uses > 0 || subset) && zone.is_prepared_query(question.name());
        Self {
            outcome,
            ttl,
            rotation: if is_ordered { 0 } else { uses },
            subset,
            is_ordered,
            scoped: question.subnet.is_some(),
            backend: None,
        }
    }

    /// For an answer that is given whole, and in its own order.
    pub fn plain(outcome: Outcome, ttl: Ttl) -> Self {
        Self {
            outcome,
            ttl,
            rotation: 0,
            subset: false,
            is_ordered: false,
            scoped: false,
            backend: None,
        }
    }
}
