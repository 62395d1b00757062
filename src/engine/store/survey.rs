//! The walks over the store that are made once a second: which services to watch, and which answers to fetch again.

use std::{cmp::Reverse, net::SocketAddr, sync::Arc, time::Instant};

use super::{
    entry::Entry,
    eviction::Worth,
    key::{QuestionKey, SubjectKind},
    rules::StoreRules,
    stored::Stored,
    subject::DoubtCause,
    view::StoreView,
};
use crate::{policy::DomainName, wire::Question};

/// The budget of [`StoreView::take_overdue`]. With the wait of 15 s, it reaches 2,500 answers within 30 s.
const OVERDUE_PER_SECOND: usize = 200;

/// A local service that has had records, and that clients still ask for.
#[derive(Debug, Clone)]
pub struct Demand {
    pub zone: DomainName,
    /// In lower case.
    pub service: Arc<str>,
    /// The service's recent queries, each counted the less the older it is.
    pub queries: f32,
    /// The server on which the store takes the service to be watched.
    pub watched_on: Option<SocketAddr>,
}

/// A service or node whose answers are not reused, since one changed with no wake-up.
#[derive(Debug, Clone)]
pub struct WatchDoubt {
    pub zone: DomainName,
    pub server: SocketAddr,
    pub cause: DoubtCause,
}

#[derive(Debug, Default)]
pub struct WatchSurvey {
    pub demand: Vec<Demand>,
    pub doubts: Vec<WatchDoubt>,
}

/// A stored question to ask again.
#[derive(Debug, Clone)]
pub struct Overdue {
    pub zone: DomainName,
    pub question: Question,
}

/// Sorts the most urgent first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct OverdueAnswer {
    lacks_records: bool,
    /// So that a flood of new names does not crowd out those in use.
    was_asked_once: bool,
    worth: Reverse<Worth>,
    last_asked: Instant,
    subject: u64,
    question: QuestionKey,
}

impl StoreView {
    /// Covers the zones that have a watch. Call it once a second.
    pub fn survey_for_watch(&self, now: Instant) -> WatchSurvey {
        let mut survey = WatchSurvey::default();
        for mut shard in self.shards.each() {
            for (_, entry) in shard.entries().filter(|(_, entry)| entry.state.is_some()) {
                if let Some(rules) = self.rules_of(entry) {
                    survey.add(entry, rules, now);
                }
            }
        }
        survey
    }

    /// The answers that no watch covers, and whose turn it is. Call it once a second.
    pub fn take_overdue(&self, now: Instant) -> Vec<Overdue> {
        let mut candidates = Vec::new();
        for mut shard in self.shards.each() {
            for (subject, entry) in shard.entries().filter(|(_, entry)| entry.state.is_some()) {
                let Some(judge) = self.judge(entry, now) else {
                    continue;
                };
                let overdue = entry.answers.iter().filter(|it| judge.is_overdue(it));
                candidates.extend(overdue.map(|stored| OverdueAnswer::of(subject, stored)));
            }
            drop(shard);
            if candidates.len() > OVERDUE_PER_SECOND {
                candidates.select_nth_unstable(OVERDUE_PER_SECOND);
                candidates.truncate(OVERDUE_PER_SECOND);
            }
        }
        candidates.sort_unstable();
        let claim = |candidate: &OverdueAnswer| {
            let mut shard = self.shards.lock(candidate.subject);
            let entry = shard.get_mut(candidate.subject)?;
            let zone = self.rules_of(entry)?.zone.clone();
            let index = entry.position(&candidate.question).ok()?;
            entry.answers[index].asked_again = Some(now);
            let question = entry.answers[index].question();
            Some(Overdue { zone, question })
        };
        candidates.iter().filter_map(claim).collect()
    }

    /// Gives back the room of answers that are too old to matter.
    pub fn drop_expired(&self, now: Instant) {
        // A zone that a reload has removed may come back with the next.
        let longest = self.longest_retention();
        self.shards
            .remove_where(|entry, stored| match self.judge(entry, now) {
                Some(judge) => !judge.is_kept(stored),
                None => now > stored.sent() + longest,
            });
    }

    /// The local services whose records an NXDOMAIN has ended since then, each with its zone.
    pub fn removed_services(&self, since: Instant) -> Vec<(DomainName, Arc<str>)> {
        let mut removed = Vec::new();
        for mut shard in self.shards.each() {
            for (_, entry) in shard.entries() {
                if entry
                    .state
                    .as_ref()
                    .is_some_and(|it| it.removed >= Some(since))
                    && let Some(rules) = self.rules_of(entry)
                    && let Some(service) = service_of(entry, rules)
                {
                    removed.push((rules.zone.clone(), service));
                }
            }
        }
        removed
    }
}

impl WatchSurvey {
    fn add(&mut self, entry: &mut Entry, rules: &StoreRules, now: Instant) {
        let (Some(watch), Some(state)) = (rules.watch(), &mut entry.state) else {
            return;
        };
        if let Some(woke) = watch.catalog_woke {
            state.explain_doubt(woke);
        }
        if let Some(doubt) = state.settled_doubt(now) {
            self.doubts.push(WatchDoubt {
                zone: rules.zone.clone(),
                server: doubt.server,
                cause: doubt.cause,
            });
        }
        let queries = state.count_demand();
        let watched_on = state.held_watch(watch, now).map(|own| own.server);
        if watched_on.is_none() {
            state.lose_watch(now);
        }
        let is_in_use = entry.answers.iter().any(|stored| {
            stored.worth == Worth::Catalog
                && stored.selection.is_local(rules)
                && now < stored.usage.last + rules.retention()
        });
        if is_in_use && let Some(service) = service_of(entry, rules) {
            self.demand.push(Demand {
                zone: rules.zone.clone(),
                service,
                queries,
                watched_on,
            });
        }
    }
}

impl OverdueAnswer {
    fn of(subject: u64, stored: &Stored) -> Self {
        Self {
            lacks_records: !stored.answer().shape.has_data(),
            was_asked_once: !stored.usage.is_repeated,
            worth: Reverse(stored.worth),
            last_asked: stored.asked_again.unwrap_or(stored.sent()),
            subject,
            question: stored.key,
        }
    }
}

fn service_of(entry: &Entry, rules: &StoreRules) -> Option<Arc<str>> {
    if entry.kind != SubjectKind::Service {
        return None;
    }
    let question = entry.answers.first()?.question();
    let service = rules.own_name(question.name())?.service()?;
    str::from_utf8(service).ok().map(Arc::from)
}
