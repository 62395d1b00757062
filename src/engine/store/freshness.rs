//! The one place that says what a stored answer is good for, and when it should be fetched again.
//!
//! An answer is *fresh* within its TTL, and after that *watched* while a watch on the server that gave it has slept
//! since its query was sent. A wake-up ends both. What is neither may still be a *last good* answer.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    eviction::Worth, key::SubjectKind, rules::StoreRules, stored::Stored, subject::SubjectState,
};
use crate::{backend::Health, policy::Watch, wire::rcode};

/// A busy answer is fetched again in this last part of its life, which at a TTL of 1 s is still a hedge delay.
const PREFETCH_DIVISOR: u32 = 5;
/// An answer that no watch covers is fetched again in the background, but no sooner than this.
const UNWATCHED_REFRESH_AFTER: Duration = Duration::from_secs(15);

/// What a stored answer is good for. An answer that is none of these is unusable.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Freshness {
    Fresh,
    Watched,
    LastGood,
}

/// What the watches say of an answer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Cover {
    /// A watch on the answer's server has slept since the query was sent.
    Unbroken,
    /// A watch has woken since then, or the service is watched on another server, or that watch has just failed.
    Broken,
    None,
}

/// Judges the answers of one subject at one moment.
#[derive(Clone, Copy)]
pub(super) struct Judge<'a> {
    pub rules: &'a StoreRules,
    pub kind: SubjectKind,
    pub state: &'a SubjectState,
    pub now: Instant,
}

impl Judge<'_> {
    pub fn freshness(&self, stored: &Stored) -> Option<Freshness> {
        if stored.is_outdated {
            return None;
        }
        let (shape, provenance) = (stored.answer().shape, &stored.provenance);
        let (age, lifetime) = (self.now - stored.sent(), self.rules.lifetime(&shape));
        // What a lesser backend said was the best there was. Once a better one is back, that is asked instead.
        if provenance.reusable && provenance.origin.health <= self.rules.best_health {
            match self.cover(stored) {
                Cover::Broken => {}
                _ if age < lifetime => return Some(Freshness::Fresh),
                Cover::Unbroken if self.may_outlive_its_ttl(stored, age) => {
                    return Some(Freshness::Watched);
                }
                _ => {}
            }
        }
        // An old NXDOMAIN is never a last good answer: the name could be back.
        let is_last_good = shape.rcode == rcode::NOERROR
            && age < lifetime + self.rules.max_stale
            && self.may_be_served_stale(stored);
        if is_last_good {
            Some(Freshness::LastGood)
        } else {
            None
        }
    }

    /// Whether the answer is recent enough to be held against others.
    pub fn is_kept(&self, stored: &Stored) -> bool {
        let lifetime = self.rules.lifetime(&stored.answer().shape);
        self.now < stored.sent() + lifetime + self.rules.retention()
    }

    pub fn may_be_served_stale(&self, stored: &Stored) -> bool {
        let StoreRules {
            zone, never_stale, ..
        } = self.rules;
        if self.rules.max_stale.is_zero() {
            return false;
        }
        if never_stale.is_empty() {
            return true;
        }
        // Consul completes a CNAME with the addresses of the service that it leads to.
        let is_listed = |name: &[u8]| never_stale.covers(name, zone.wire());
        !is_listed(stored.question().name())
            && !stored.answer().cname_targets().any(|name| is_listed(&name))
    }

    fn may_outlive_its_ttl(&self, stored: &Stored, age: Duration) -> bool {
        let is_whole = stored.provenance.is_below_limit
            || stored
                .steadiness
                .rules_out_chance(stored.contents.addresses);
        is_whole
            && is_the_catalogs(stored)
            && !self.state.is_doubted(self.now)
            && self.rules.watch().is_some_and(|watch| age < watch.max_age)
    }

    /// The zone's watch, if the answer is about the watched datacenter's catalog.
    fn watch_for(&self, stored: &Stored) -> Option<&Watch> {
        if self.kind.is_in_catalog() && stored.selection.is_local(self.rules) {
            self.rules.watch().map(Arc::as_ref)
        } else {
            None
        }
    }

    pub fn cover(&self, stored: &Stored) -> Cover {
        let Some(watch) = self.watch_for(stored) else {
            return Cover::None;
        };
        let (backend, sent) = (stored.provenance.origin.backend, stored.sent());
        if self.state.woke >= Some(sent) {
            return Cover::Broken;
        }
        let own = self.state.held_watch(watch, self.now);
        let still_since = watch
            .living_server(backend, self.now)
            .and_then(|server| server.still_since);
        if own.is_some_and(|own| own.server == backend && own.since < sent)
            || still_since.is_some_and(|since| since < sent)
        {
            return Cover::Unbroken;
        }
        // A doubted subject's queries are not steered, so its answers come from any server.
        let is_steered =
            self.state.is_or_was_just_watched(self.now) && !self.state.is_doubted(self.now);
        if is_steered || watch.catalog_woke >= Some(sent) {
            Cover::Broken
        } else {
            Cover::None
        }
    }

    /// When a watch that covers the answer's name last woke.
    pub fn last_wake_up(&self, stored: &Stored) -> Option<Instant> {
        self.state.woke.max(self.watch_for(stored)?.catalog_woke)
    }

    /// The server whose next answer to the same question is likely to be reused.
    pub fn watched_server(&self, stored: &Stored) -> Option<SocketAddr> {
        let watch = self.watch_for(stored)?;
        let shape = stored.answer().shape;
        let is_reusable = stored.is_decided_by_subject() || !self.rules.lifetime(&shape).is_zero();
        if !is_reusable || self.state.is_doubted(self.now) {
            return None;
        }
        if let Some(own) = self.state.held_watch(watch, self.now) {
            return Some(own.server);
        }
        // A name stays with the server that it first happened to reach, which keeps the names spread.
        let still = watch
            .servers
            .iter()
            .filter(|server| server.still_since.is_some() && self.now < server.alive_until)
            .map(|server| server.address);
        let previous = stored.provenance.origin.backend;
        match still.clone().count() {
            0 => None,
            _ if still.clone().any(|address| address == previous) => Some(previous),
            count => still.clone().nth(stored.key.name_hash as usize % count),
        }
    }

    /// Whether a fresh answer should be fetched again, if it is busy.
    pub fn expires_soon(&self, stored: &Stored) -> bool {
        let lifetime = self.rules.lifetime(&stored.answer().shape);
        self.now - stored.sent() >= lifetime - lifetime / PREFETCH_DIVISOR
    }

    /// Whether the answer should be fetched again now that its subject has changed.
    pub fn is_behind_its_subject(&self, stored: &Stored) -> bool {
        let is_behind = stored.is_outdated
            || match self.cover(stored) {
                Cover::Broken => true,
                Cover::Unbroken => false,
                Cover::None => stored.is_suspect,
            };
        is_behind && self.is_worth_refreshing(stored)
    }

    /// Whether nothing vouches for the answer, and its turn in the background has come.
    pub fn is_overdue(&self, stored: &Stored) -> bool {
        let last_asked = stored.asked_again.unwrap_or(stored.sent());
        if self.now < last_asked + UNWATCHED_REFRESH_AFTER || !self.is_worth_refreshing(stored) {
            return false;
        }
        let is_vouched_for = self.cover(stored) == Cover::Unbroken
            && is_the_catalogs(stored)
            && !stored.is_outdated
            && !self.state.is_doubted(self.now);
        !is_vouched_for && self.freshness(stored) != Some(Freshness::Fresh)
    }

    fn is_worth_refreshing(&self, stored: &Stored) -> bool {
        stored.worth > Worth::Other
            && self.now < stored.usage.last + self.rules.max_stale
            && self.may_be_served_stale(stored)
    }
}

/// Whether a watch can vouch for the answer.
pub(super) fn is_the_catalogs(stored: &Stored) -> bool {
    stored.provenance.origin.health == Health::Good && stored.is_decided_by_subject()
}
