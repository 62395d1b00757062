//! Turns the configuration and the probes' verdicts into the workers' policy.

use super::health::ZoneReport;
use crate::{
    backend::BackendReport,
    config::{Config, ZoneConfig},
    policy::{AccessList, CachePolicy, FixedRecords, Limits, NeverStale, Policy, RateLimit, Zone},
};

/// `reports` are those of `config`'s zones, in the same order. A zone without one has no backends.
pub fn build(config: &Config, reports: &[ZoneReport]) -> Policy {
    let Config { server, limits, .. } = config;
    let mut policy = Policy {
        allow: AccessList::new(&server.allow),
        cloud: AccessList::new(&server.cloud_ranges),
        identity: server.identity.clone(),
        zones: config.zones.iter().map(zone).collect(),
        fixed: FixedRecords::new(config.record_sets()),
        limits: Limits {
            max_udp_size: server.max_udp_size,
            flights: limits.flights,
            waiters: limits.waiters,
            backend_attempts: limits.backend_attempts,
            tcp_idle_timeout: limits.tcp_idle_timeout,
            tcp_frame_timeout: limits.tcp_frame_timeout,
        },
        cache: cache_policy(config),
        rate_limit: rate_limit(config),
    };
    take_verdicts(&mut policy, reports);
    policy
}

/// Replaces the backends of each zone. Unlike [`policy`], this takes no longer with more fixed records.
pub fn take_verdicts(policy: &mut Policy, reports: &[ZoneReport]) {
    for (zone, report) in policy.zones.iter_mut().zip(reports) {
        zone.backends = report.backends.iter().map(BackendReport::verdict).collect();
        zone.datacenter.clone_from(&report.datacenter);
    }
}

fn cache_policy(Config { cache, .. }: &Config) -> Option<CachePolicy> {
    if !cache.enabled {
        return None;
    }
    Some(CachePolicy {
        bytes: cache.size.as_u64(),
        max_stale: cache.max_stale,
        stale_ttl: cache.stale_ttl.as_secs().try_into().unwrap_or(u32::MAX),
    })
}

fn rate_limit(Config { rate_limit, .. }: &Config) -> Option<RateLimit> {
    if rate_limit.queries_per_second == 0 {
        return None;
    }
    Some(RateLimit {
        queries_per_second: rate_limit.queries_per_second,
        burst: rate_limit.burst.unwrap_or(rate_limit.queries_per_second),
        exempt: AccessList::new(&rate_limit.exempt),
    })
}

fn zone(config: &ZoneConfig) -> Zone {
    Zone {
        name: config.name.clone(),
        kind: config.kind,
        aliases: config.aliases.clone(),
        allow: config.allow.as_deref().map(AccessList::new),
        fallback: config.fallback.clone(),
        backends: Vec::new(),
        datacenter: None,
        deadline: config.deadline,
        min_ttl: config.min_ttl,
        never_stale: NeverStale::new(&config.never_stale),
        strategy: config.strategy,
        fanout: config.fanout,
        confirm_nxdomain: config.confirm_nxdomain,
        oversize: config.oversize,
        client_subnet: config.client_subnet,
    }
}
