//! How much of a zone's caps is in use, and how the name groups share what is left.

use super::name_group::{NameGroup, PerGroup};
use crate::engine::query::Lookup;

#[derive(Default)]
pub(in crate::engine) struct Load {
    pub flights: Tally,
    pub waiters: Tally,
}

#[derive(Default)]
pub(in crate::engine) struct Tally {
    total: usize,
    by_group: PerGroup<usize>,
}

impl Tally {
    pub fn total(&self) -> usize {
        self.total
    }

    /// A group may take half of what the others leave free. Names known to work may take all of it.
    pub fn has_room(&mut self, lookup: &Lookup, group: NameGroup, cap: usize) -> bool {
        if lookup.known.has_last_good {
            self.total < cap
        } else {
            self.total + *self.by_group.get(group) < cap
        }
    }

    pub fn add(&mut self, group: NameGroup) {
        self.total += 1;
        *self.by_group.get(group) += 1;
    }

    pub fn remove(&mut self, group: NameGroup) {
        self.total -= 1;
        *self.by_group.get(group) -= 1;
    }
}
