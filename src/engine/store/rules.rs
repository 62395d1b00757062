//! What a zone judges its stored answers by.

use std::{sync::Arc, time::Duration};

use super::key::HashedLabel;
use crate::{
    backend::Health,
    policy::{
        self, DomainName, NeverStale, Watch,
        consul_name::{self, ConsulName},
    },
    wire::Shape,
};

/// RFC 8767 section 4 suggests a cap of days; RFC 2308 section 5 one of hours for negative answers.
const MAX_TTL: u32 = 86_400;
const MAX_NEGATIVE_TTL: u32 = 3_600;
/// A watch begins from stored answers, so with one they are kept this long even where none may be a last good one.
const KEPT_FOR_A_WATCH: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub(in crate::engine) struct StoreRules {
    pub zone: DomainName,
    pub identity: u64,
    pub is_consul: bool,
    pub fallback: Option<DomainName>,
    /// Zero if the cache is off.
    pub max_stale: Duration,
    pub never_stale: NeverStale,
    /// The health of the zone's best backend.
    pub best_health: Health,
    min_ttl: Duration,
    /// The root zone shows no domain, and holds what Consul's recursors answer too.
    shows_domain: bool,
    backends_datacenter: Option<HashedLabel>,
    watch: Option<(Arc<Watch>, HashedLabel)>,
}

impl StoreRules {
    /// The rules begin with no watch.
    pub fn new(zone: &policy::Zone, identity: u64, max_stale: Duration) -> Self {
        Self {
            zone: zone.name.clone(),
            identity,
            is_consul: zone.is_consul(),
            fallback: zone.fallback.clone(),
            max_stale,
            never_stale: zone.never_stale.clone(),
            best_health: zone.best_health(),
            min_ttl: zone.min_ttl,
            shows_domain: consul_name::domain(zone.name.wire()).is_some(),
            backends_datacenter: zone.datacenter.as_deref().map(HashedLabel::of_datacenter),
            watch: None,
        }
    }

    pub fn set_watch(&mut self, watch: Option<Arc<Watch>>) {
        self.watch = watch.map(|watch| {
            let datacenter = HashedLabel::of_datacenter(&watch.datacenter);
            (watch, datacenter)
        });
    }

    pub fn watch(&self) -> Option<&Arc<Watch>> {
        self.watch.as_ref().map(|(watch, _)| watch)
    }

    /// The datacenter that is watched, or else the one that a name without a datacenter means.
    pub(super) fn datacenter(&self) -> Option<HashedLabel> {
        match self.watch {
            Some((_, datacenter)) => Some(datacenter),
            None => self.backends_datacenter,
        }
    }

    /// Reads a name that lies in Consul's own domain.
    pub(super) fn own_name<'a>(&self, name: &'a [u8]) -> Option<ConsulName<'a>> {
        if !self.is_consul {
            return None;
        }
        let name = ConsulName::parse(name, self.zone.wire())?;
        if self.shows_domain || name.kind().is_some() {
            Some(name)
        } else {
            None
        }
    }

    /// For how long an answer may be reused with no watch.
    pub(super) fn lifetime(&self, shape: &Shape) -> Duration {
        let cap = match shape.answer_count() {
            0 => MAX_NEGATIVE_TTL,
            _ => MAX_TTL,
        };
        Duration::from_secs(shape.ttl.min(cap).into()).max(self.min_ttl)
    }

    /// For how long after its lifetime an answer still matters.
    pub(super) fn retention(&self) -> Duration {
        match self.watch {
            Some(_) => self.max_stale.max(KEPT_FOR_A_WATCH),
            None => self.max_stale,
        }
    }
}
