//! The stored answers that wait to be fetched again with no client asking, and the pace at which they are.
//!
//! The answers of a subject that has changed go first. Answers that are only old get the rest of the pace.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, VecDeque},
    time::{Duration, Instant},
};

use tracing::debug;

use crate::{
    engine::{
        Engine,
        flight::Purpose,
        keys::ZoneKey,
        store::{Overdue, Store},
        zone::{Outlook, Zones},
    },
    policy::ServiceNews,
    wire::{Question, Trail},
};

/// 500 a second for each worker, in batches that each cost one wake-up.
const SPACING: Duration = Duration::from_millis(2);
const BATCH: u32 = 16;
/// Beyond these the pace is over a minute, or several seconds, behind. The old answers' turn comes again.
const MAX_CHANGED_SUBJECTS: usize = 32_768;
const MAX_OLD_QUESTIONS: usize = 1024;

impl Engine {
    /// Takes the news of a service's watch. All the news of one service must go to one engine, in order.
    pub fn handle_service_news(&mut self, news: &ServiceNews) {
        let Some(zone) = self.zones.named(&news.zone) else {
            return;
        };
        let rules = self.zones[zone].store_rules();
        let subject = self.zones.hasher().service(rules, &news.service);
        if let Some(at) = self.store.take_news(subject, news) {
            self.refreshes.add_subject(zone, subject, at);
        }
    }

    /// Takes stored questions to ask again, when the pace allows.
    pub fn handle_overdue(&mut self, overdue: Vec<Overdue>, now: Instant) {
        for Overdue { zone, question } in overdue {
            if let Some(zone) = self.zones.named(&zone) {
                self.refreshes.add_old(zone, question, now);
            }
        }
    }

    pub(super) fn start_due_refreshes(&mut self, now: Instant) {
        for (key, question) in self.refreshes.take_due(&self.store, &self.zones, now) {
            if self.zones.get_current(key).is_none() {
                continue;
            }
            let mut lookup = self.zones.lookup(key, question, Trail::default());
            let zone = &mut self.zones[key];
            let group = zone.group_of(lookup.question.name());
            if zone.responsiveness.outlook(group, now) == Outlook::Outage
                || !self.store.prepare(&mut lookup, zone.store_rules(), now)
                || self.joinable_flight(&lookup, now).is_some()
            {
                continue;
            }
            debug!("{lookup}: fetching it again in the background");
            if self.start_if_room(lookup, Purpose::Refresh, now) {
                self.zones[key].counters.refreshes += 1;
            }
        }
    }
}

/// Sorts by when it is due.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct ChangedSubject {
    due: Instant,
    zone: ZoneKey,
    subject: u64,
}

#[derive(Default)]
pub(in crate::engine) struct Refreshes {
    changed_subjects: BinaryHeap<Reverse<ChangedSubject>>,
    /// The questions of the changed subject that has its turn.
    behind: VecDeque<(ZoneKey, Question)>,
    old: VecDeque<(ZoneKey, Question)>,
    next_batch: Option<Instant>,
}

impl Refreshes {
    pub fn add_subject(&mut self, zone: ZoneKey, subject: u64, due: Instant) {
        if self.changed_subjects.len() < MAX_CHANGED_SUBJECTS {
            self.changed_subjects
                .push(Reverse(ChangedSubject { due, zone, subject }));
        }
    }

    fn add_old(&mut self, zone: ZoneKey, question: Question, now: Instant) {
        if self.old.len() < MAX_OLD_QUESTIONS {
            self.old.push_back((zone, question));
            self.next_batch = self.next_batch.max(Some(now));
        }
    }

    pub fn entries(&self) -> usize {
        self.changed_subjects.len() + self.behind.len() + self.old.len()
    }

    pub fn next_timeout(&self) -> Option<Instant> {
        if !self.behind.is_empty() || !self.old.is_empty() {
            return self.next_batch;
        }
        let Reverse(first) = self.changed_subjects.peek()?;
        self.next_batch.max(Some(first.due))
    }

    /// The questions to ask now.
    fn take_due(&mut self, store: &Store, zones: &Zones, now: Instant) -> Vec<(ZoneKey, Question)> {
        let mut due = Vec::new();
        if self.next_timeout().is_none_or(|at| now < at) {
            return due;
        }
        while due.len() < BATCH as usize
            && let Some(next) = self
                .next_behind(store, zones, now)
                .or_else(|| self.old.pop_front())
        {
            due.push(next);
        }
        self.next_batch = Some(now + SPACING * due.len() as u32);
        due
    }

    fn next_behind(
        &mut self,
        store: &Store,
        zones: &Zones,
        now: Instant,
    ) -> Option<(ZoneKey, Question)> {
        while self.behind.is_empty() {
            let &Reverse(changed) = self.changed_subjects.peek()?;
            if now < changed.due {
                return None;
            }
            self.changed_subjects.pop();
            if let Some(zone) = zones.get_current(changed.zone) {
                let questions = store.behind(changed.subject, zone.store_rules(), now);
                self.behind.extend(
                    questions
                        .into_iter()
                        .map(|question| (changed.zone, question)),
                );
            }
        }
        self.behind.pop_front()
    }
}
