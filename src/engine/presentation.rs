use std::net::SocketAddr;

use super::outcome::Outcome;
use crate::wire::Ttl;

/// How an answer is to be presented.
#[derive(Clone, Copy)]
pub(super) struct Presentation {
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
    /// Whole, and in the order that it has.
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
