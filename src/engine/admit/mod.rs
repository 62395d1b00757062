//! Access, rate limit and rejections: a query in, a question or a refusal out.

mod rate_limit;

use std::{sync::Arc, time::Instant};

use rand::{RngExt, rngs::StdRng};

use self::rate_limit::RateLimiter;
use super::{keys::ZoneKey, outbox::Outcome, query::Client, zone::Zones};
use crate::{
    policy::Policy,
    wire::{Fault, Query, Question, Trail},
};

/// Why a query goes no further.
pub(super) enum Refusal {
    /// The query itself is at fault.
    Fault(Fault),
    /// The policy forbids the query, which is counted in this zone if it reached one.
    Policy(Outcome, Option<ZoneKey>),
}

/// What the workers of a process admit by together.
pub(super) struct SharedAdmission {
    rate_limiter: RateLimiter,
    /// This gateway's mark in a query's trail.
    mark: [u8; 4],
}

impl SharedAdmission {
    pub fn new(now: Instant, rng: &mut StdRng) -> Arc<Self> {
        Arc::new(Self {
            rate_limiter: RateLimiter::new(now, rng.random()),
            mark: rng.random(),
        })
    }
}

pub(super) struct Admission {
    shared: Arc<SharedAdmission>,
    last_cloud_query: Option<Instant>,
}

impl Admission {
    pub fn new(shared: Arc<SharedAdmission>) -> Self {
        Self {
            shared,
            last_cloud_query: None,
        }
    }

    pub fn last_cloud_query(&self) -> Option<Instant> {
        self.last_cloud_query
    }

    pub fn admit(
        &mut self,
        query: &Query<'_>,
        client: &Client,
        policy: &Policy,
        zones: &Zones,
        now: Instant,
    ) -> Result<(Question, Trail), Refusal> {
        let address = client.peer.ip();
        if policy.cloud.contains(address) {
            self.last_cloud_query = Some(now);
        }
        if !policy.allow.contains(address) {
            return Err(Refusal::Policy(Outcome::Denied, None));
        }
        if let Some(limit) = &policy.rate_limit
            && !self.shared.rate_limiter.admits(limit, address, now)
        {
            return Err(Refusal::Policy(Outcome::RateLimited, None));
        }
        if let Some(fault) = query.fault {
            return Err(Refusal::Fault(fault));
        }
        let question = Question::of(query);
        match Trail::extended(query.trail, self.shared.mark) {
            Some(trail) => Ok((question, trail)),
            None => {
                let route = zones.routes().route(question.name());
                let zone = route.ok().and_then(|route| route.zone);
                Err(Refusal::Policy(
                    Outcome::Loop,
                    zone.map(|zone| zones.key_at(zone.position)),
                ))
            }
        }
    }
}
