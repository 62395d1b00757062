//! The subjects that share one lock, and the room that they share.

use std::time::Instant;

use foldhash::{HashMap, HashSet};

use super::{
    entry::Entry,
    eviction::{EvictionQueues, Ticket},
    key::StoreKey,
    rules::StoreRules,
    stored::{NewAnswer, Stored},
};

#[derive(Default)]
pub(super) struct Shard {
    entries: HashMap<u64, Entry>,
    queues: EvictionQueues,
    /// The subjects with an answer that must be saved soon.
    unsaved: HashSet<u64>,
    names: u64,
    capacity: u64,
}

/// An answer was stored.
pub(super) struct Taken {
    /// When to fetch the subject's other answers again.
    pub refresh_at: Option<Instant>,
}

impl Shard {
    pub fn names(&self) -> u64 {
        self.names
    }

    pub fn bytes(&self) -> u64 {
        self.queues.bytes()
    }

    pub fn set_capacity(&mut self, bytes: u64) {
        self.capacity = bytes;
        self.evict();
    }

    pub fn get(&self, subject: u64) -> Option<&Entry> {
        self.entries.get(&subject)
    }

    /// Not for adding, removing or resizing answers.
    pub fn get_mut(&mut self, subject: u64) -> Option<&mut Entry> {
        self.entries.get_mut(&subject)
    }

    pub fn entries(&mut self) -> impl Iterator<Item = (u64, &mut Entry)> {
        self.entries
            .iter_mut()
            .map(|(&subject, entry)| (subject, entry))
    }

    pub fn store(
        &mut self,
        key: &StoreKey,
        new: &NewAnswer<'_>,
        rules: &StoreRules,
        now: Instant,
    ) -> Option<Taken> {
        let entry = self
            .entries
            .entry(key.subject)
            .or_insert_with(|| Entry::new(rules.identity, key.kind));
        let placed = entry.place(key, new, rules, now)?;
        let is_added = entry.answers[placed.index].place.is_none();
        let same_name = entry.same_name(placed.index);
        for stored in &mut entry.answers[same_name.clone()] {
            self.queues.update(key.subject, stored);
        }
        if placed.is_unsaved {
            self.unsaved.insert(key.subject);
        }
        if is_added {
            self.names += u64::from(same_name.len() == 1);
            if let Some(index) = entry.surplus() {
                self.remove(key.subject, index);
                self.drop_void_tickets();
            }
        }
        self.evict();
        Some(Taken {
            refresh_at: placed.refresh_at,
        })
    }

    /// Has a stored answer saved soon, although it replaced nothing.
    pub fn mark_unsaved(&mut self, key: &StoreKey) {
        if let Some(entry) = self.entries.get_mut(&key.subject)
            && let Ok(index) = entry.position(&key.question)
        {
            entry.answers[index].is_unsaved = true;
            self.unsaved.insert(key.subject);
        }
    }

    /// Passes on each answer that has changed since the last call.
    pub fn take_unsaved(&mut self, mut visit: impl FnMut(&Entry, &Stored)) {
        for subject in self.unsaved.drain() {
            let Some(entry) = self.entries.get_mut(&subject) else {
                continue;
            };
            for index in 0..entry.answers.len() {
                if std::mem::take(&mut entry.answers[index].is_unsaved) {
                    visit(entry, &entry.answers[index]);
                }
            }
        }
    }

    pub fn remove_where(&mut self, mut is_unwanted: impl FnMut(&Entry, &Stored) -> bool) {
        let mut unwanted = Vec::new();
        for (&subject, entry) in &self.entries {
            // From the end, so that removing one does not move the next.
            for (index, stored) in entry.answers.iter().enumerate().rev() {
                if is_unwanted(entry, stored) {
                    unwanted.push((subject, index));
                }
            }
        }
        for (subject, index) in unwanted {
            self.remove(subject, index);
        }
        self.drop_void_tickets();
    }

    pub fn into_entries(self) -> impl Iterator<Item = (u64, Entry)> {
        self.entries.into_iter()
    }

    /// Takes in a subject of a shard that is given up.
    pub fn adopt(&mut self, subject: u64, mut entry: Entry) {
        let mut previous_name = None;
        for stored in &mut entry.answers {
            stored.place = None;
            self.queues.update(subject, stored);
            self.names += u64::from(previous_name != Some(stored.key.name_hash));
            previous_name = Some(stored.key.name_hash);
            if stored.is_unsaved {
                self.unsaved.insert(subject);
            }
        }
        self.entries.insert(subject, entry);
    }

    fn evict(&mut self) {
        while let Some(ticket) = self.queues.next_to_go(self.capacity) {
            let Some(index) = holder(&self.entries, &ticket) else {
                continue;
            };
            if let Some(entry) = self.entries.get_mut(&ticket.subject)
                && std::mem::take(&mut entry.answers[index].usage.is_recent)
            {
                self.queues
                    .move_to_back(ticket.subject, &mut entry.answers[index]);
            } else {
                self.remove(ticket.subject, index);
            }
        }
    }

    fn remove(&mut self, subject: u64, index: usize) {
        let Some(entry) = self.entries.get_mut(&subject) else {
            return;
        };
        self.names -= u64::from(entry.same_name(index).len() == 1);
        self.queues.remove(&mut entry.answers.remove(index));
        entry.answers.shrink_to(entry.answers.len() * 2);
        if entry.answers.is_empty() {
            self.entries.remove(&subject);
            self.unsaved.remove(&subject);
        }
    }

    fn drop_void_tickets(&mut self) {
        self.queues
            .drop_void_tickets(|ticket| holder(&self.entries, ticket).is_some());
    }
}

/// The place, in its entry, of the answer that a ticket stands for.
fn holder(entries: &HashMap<u64, Entry>, ticket: &Ticket) -> Option<usize> {
    let entry = entries.get(&ticket.subject)?;
    let index = entry.position(&ticket.question).ok()?;
    if ticket.is_held_by(&entry.answers[index]) {
        Some(index)
    } else {
        None
    }
}
