//! The one place that says whether a stored answer is fresh, last good or unusable.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use crate::{
    backend::Health,
    engine::origin::Origin,
    policy::{DomainName, Watch, consul_name::ConsulName},
    wire::{Answer, Shape, rcode},
};

/// RFC 8767 section 4 suggests a cap of days; RFC 2308 section 5 one of hours for negative answers.
const MAX_TTL: u32 = 86_400;
const MAX_NEGATIVE_TTL: u32 = 3_600;
/// A busy answer is fetched again in this last part of its life, which at a TTL of 1 s is still a hedge delay.
const PREFETCH_DIVISOR: u32 = 5;

/// What a stored answer is good for. One that is none of these is unusable.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Freshness {
    /// It is within its TTL.
    Fresh,
    /// It is past its TTL, but the watched catalog has not changed since.
    Watched,
    /// It may stand in for a failed lookup.
    LastGood,
}

/// What is kept beside an answer to judge it by.
#[derive(Debug, Clone, Copy)]
pub(super) struct Provenance {
    pub origin: Origin,
    /// False for one that was loaded from disk, and for an NXDOMAIN that got no second opinion.
    pub reusable: bool,
}

/// What a zone judges its stored answers by.
#[derive(Clone)]
pub(super) struct Rules {
    pub zone: DomainName,
    /// The zone whose store may hold this one's names too.
    pub fallback: Option<DomainName>,
    pub min_ttl: Duration,
    /// Zero if the cache is off.
    pub max_stale: Duration,
    /// That of the best backend that is asked.
    pub best_health: Health,
    pub watch: Option<Arc<Watch>>,
}

impl Rules {
    /// `name` is the answer's, in lower case.
    pub(super) fn freshness(
        &self,
        name: &[u8],
        answer: Answer<'_>,
        Provenance { origin, reusable }: &Provenance,
        now: Instant,
    ) -> Option<Freshness> {
        let (age, lifetime) = (now - origin.sent, self.lifetime(&answer.shape));
        // What a lesser backend said was the best there was. Once a better one is back, that is asked instead.
        let reusable = *reusable && origin.health <= self.best_health;
        if reusable && age < lifetime {
            return Some(Freshness::Fresh);
        }
        if reusable && self.is_watched(name, &answer.shape, origin, now) {
            return Some(Freshness::Watched);
        }
        // An old NXDOMAIN is never a last good answer: the name could be back.
        let is_last_good = answer.shape.rcode == rcode::NOERROR && self.keeps_last_good();
        (is_last_good && age < lifetime + self.max_stale).then_some(Freshness::LastGood)
    }

    pub(super) fn keeps_last_good(&self) -> bool {
        !self.max_stale.is_zero()
    }

    /// Whether a fresh answer of this age should be fetched again, if it is busy.
    pub(super) fn expires_soon(&self, shape: &Shape, age: Duration) -> bool {
        let lifetime = self.lifetime(shape);
        age >= lifetime - lifetime / PREFETCH_DIVISOR
    }

    fn lifetime(&self, shape: &Shape) -> Duration {
        let cap = if shape.answer_count() == 0 {
            MAX_NEGATIVE_TTL
        } else {
            MAX_TTL
        };
        Duration::from_secs(shape.ttl.min(cap).into()).max(self.min_ttl)
    }

    fn is_watched(&self, name: &[u8], shape: &Shape, origin: &Origin, now: Instant) -> bool {
        let Some(watch) = &self.watch else {
            return false;
        };
        // What lies behind a CNAME is in no catalog, and an answer at Consul's limit is a random part.
        let is_the_catalogs =
            origin.health == Health::Good && !shape.has_cname() && !shape.is_truncated();
        is_the_catalogs
            && ConsulName::parse(name, self.zone.wire())
                .is_some_and(|name| watch.vouches_for(&name, origin.backend, origin.sent, now))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::{self, Question};

    /// An answer with a TTL of 2 s, at this age in seconds, in a zone that has a good backend and a `max_stale` of 10 s.
    fn at_age(seconds: u64, health: Health, reusable: bool, code: u16) -> Option<Freshness> {
        let (zone, sent, mut buffer) = (
            "consul".parse::<DomainName>().unwrap(),
            Instant::now(),
            Vec::new(),
        );
        let question = Question::new(zone.wire(), 1);
        let mut answer =
            wire::compose(&mut buffer, &question, (1, 2), &[[10, 0, 0, 1].into()]).unwrap();
        answer.shape.rcode = code;
        let (min_ttl, max_stale) = (Duration::ZERO, Duration::from_secs(10));
        let rules = Rules {
            zone,
            fallback: None,
            min_ttl,
            max_stale,
            best_health: Health::Good,
            watch: None,
        };
        let origin = Origin {
            backend: ([127, 0, 0, 1], 8600).into(),
            sent,
            health,
        };
        rules.freshness(
            question.name(),
            answer,
            &Provenance { origin, reusable },
            sent + Duration::from_secs(seconds),
        )
    }

    #[test]
    fn an_answer_is_fresh_for_its_ttl_and_last_good_for_max_stale() {
        let by_age =
            [1, 2, 11, 12].map(|seconds| at_age(seconds, Health::Good, true, rcode::NOERROR));
        assert_eq!(
            by_age,
            [
                Some(Freshness::Fresh),
                Some(Freshness::LastGood),
                Some(Freshness::LastGood),
                None
            ]
        );
    }

    #[test]
    fn a_restored_or_lesser_answer_is_never_fresh_and_an_nxdomain_never_last_good() {
        assert_eq!(
            at_age(0, Health::Good, false, rcode::NOERROR),
            Some(Freshness::LastGood)
        );
        assert_eq!(
            at_age(0, Health::Stale, true, rcode::NOERROR),
            Some(Freshness::LastGood)
        );
        assert_eq!(
            [1, 2].map(|age| at_age(age, Health::Good, true, rcode::NXDOMAIN)),
            [Some(Freshness::Fresh), None]
        );
    }
}
