//! The queries that one socket has sent and not yet seen answered.

use std::collections::VecDeque;
use std::time::Instant;

pub struct Query {
    pub name: u64,
    pub sent: Instant,
}

/// Ids are handed out in order, so the oldest query is always at the front.
#[derive(Default)]
pub struct Pending {
    queries: VecDeque<Option<Query>>,
    first_id: u16,
    count: usize,
}

impl Pending {
    pub fn count(&self) -> usize {
        self.count
    }

    /// Records a query and returns its id.
    pub fn insert(&mut self, query: Query) -> u16 {
        let id = self.first_id.wrapping_add(self.queries.len() as u16);
        self.queries.push_back(Some(query));
        self.count += 1;
        id
    }

    pub fn remove(&mut self, id: u16) -> Option<Query> {
        let place = usize::from(id.wrapping_sub(self.first_id));
        let query = self.queries.get_mut(place)?.take()?;
        self.count -= 1;
        Some(query)
    }

    /// Gives up on queries sent before `limit`, and on any whose id is about to be needed again.
    pub fn expire(&mut self, limit: Instant) {
        while let Some(front) = self.queries.front() {
            if let Some(query) = front {
                if query.sent >= limit && self.queries.len() < 65_000 {
                    break;
                }
                self.count -= 1;
            }
            self.queries.pop_front();
            self.first_id = self.first_id.wrapping_add(1);
        }
    }
}
