//! What is known about a subject that has had records: its watch, its changes, and the demand for it.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use crate::policy::{ServiceEvent, ServiceNews, Watch};

/// How long reuse stops after an answer has changed with no wake-up.
const DOUBT_LASTS: Duration = Duration::from_secs(60);
/// A wake-up that comes later than this after a change has broken the watch's promise, and explains nothing.
const LATEST_WAKE_UP: Duration = Duration::from_secs(1);
/// After a watch is lost, its service is forwarded whatever its TTL for this long, in which another server takes over.
const HANDOVER: Duration = Duration::from_secs(10);
/// A subject's answers are fetched again no more often than this, however it flaps.
const REFRESH_SPACING: Duration = Duration::from_millis(500);
/// At each count, which is once a second. Demand halves in about 20 s.
const DEMAND_DECAY: f32 = 0.966;

#[derive(Debug, Clone, Copy)]
pub(super) struct ServiceWatch {
    pub server: SocketAddr,
    /// When the watch began or last woke.
    pub since: Instant,
}

/// Why the watch is not believed for a subject.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DoubtCause {
    /// The server gives a different subset of the addresses each time.
    Sampled,
    /// An answer changed, and no watch woke.
    Unexplained,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct SubjectDoubt {
    pub server: SocketAddr,
    pub cause: DoubtCause,
    since: Instant,
    renewed: Instant,
}

#[derive(Debug, Clone, Default)]
pub(super) struct SubjectState {
    pub watch: Option<ServiceWatch>,
    /// When the subject's own watch last woke.
    pub woke: Option<Instant>,
    /// When an answer last showed a change.
    pub changed: Option<Instant>,
    /// When an NXDOMAIN last ended all the subject's local records.
    pub removed: Option<Instant>,
    /// Queries since demand was last counted.
    pub queries: u32,
    watch_lost: Option<Instant>,
    demand: f32,
    doubt: Option<SubjectDoubt>,
    refresh_at: Option<Instant>,
}

impl SubjectState {
    pub const NONE: Self = Self {
        watch: None,
        woke: None,
        changed: None,
        removed: None,
        queries: 0,
        watch_lost: None,
        demand: 0.0,
        doubt: None,
        refresh_at: None,
    };

    pub fn take_news(&mut self, news: &ServiceNews) {
        let (server, since) = (news.server, news.at);
        match news.event {
            ServiceEvent::Began => self.watch = Some(ServiceWatch { server, since }),
            ServiceEvent::Woke => {
                self.watch = Some(ServiceWatch { server, since });
                self.woke = Some(since);
                self.explain_doubt(since);
            }
            ServiceEvent::Ended if self.watch.is_some_and(|watch| watch.server == server) => {
                self.lose_watch(since);
            }
            ServiceEvent::Ended => {}
        }
    }

    pub fn lose_watch(&mut self, now: Instant) {
        if self.watch.take().is_some() {
            self.watch_lost = Some(now);
        }
    }

    pub fn is_or_was_just_watched(&self, now: Instant) -> bool {
        self.watch.is_some() || self.watch_lost.is_some_and(|at| now < at + HANDOVER)
    }

    /// The subject's own watch, if that can be relied on now.
    pub fn held_watch(&self, zone: &Watch, now: Instant) -> Option<ServiceWatch> {
        let own = self.watch?;
        let server = zone.living_server(own.server, now)?;
        if own.since >= server.alive_since {
            Some(own)
        } else {
            None
        }
    }

    pub fn is_doubted(&self, now: Instant) -> bool {
        self.doubt
            .is_some_and(|doubt| now < doubt.renewed + DOUBT_LASTS)
    }

    /// The doubt, once it is too late for a wake-up to explain it.
    pub fn settled_doubt(&self, now: Instant) -> Option<SubjectDoubt> {
        self.doubt
            .filter(|doubt| self.is_doubted(now) && now > doubt.since + LATEST_WAKE_UP)
    }

    pub fn note_surprise(&mut self, server: SocketAddr, cause: DoubtCause, now: Instant) {
        let since = match self.doubt {
            Some(earlier) if self.is_doubted(now) => earlier.since,
            _ => now,
        };
        self.doubt = Some(SubjectDoubt {
            server,
            cause,
            since,
            renewed: now,
        });
    }

    /// An answer can show a change a moment before the wake-up does.
    pub fn explain_doubt(&mut self, woke: Instant) {
        self.doubt.take_if(|doubt| {
            woke <= doubt.since + LATEST_WAKE_UP && doubt.since <= woke + Watch::FOLLOWER_DELAY
        });
    }

    /// When to look for answers to fetch again, at `earliest` or later. `None` if such a look is already planned.
    pub fn plan_refresh(&mut self, earliest: Instant) -> Option<Instant> {
        let at = match self.refresh_at {
            Some(planned) if planned > earliest => return None,
            Some(previous) => earliest.max(previous + REFRESH_SPACING),
            None => earliest,
        };
        Some(*self.refresh_at.insert(at))
    }

    /// Adds the latest queries to a fading sum, and returns that.
    pub fn count_demand(&mut self) -> f32 {
        self.demand = self.demand * DEMAND_DECAY + std::mem::take(&mut self.queries) as f32;
        self.demand
    }
}
