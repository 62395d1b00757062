//! Settings that are valid but seldom meant.

use std::time::Duration;

use super::{BackendSpec, Config, HealthConfig};
use crate::policy::{AccessList, ZoneKind, is_cloud_resolver};

const CONSUL_HTTP_PORTS: [u16; 2] = [8500, 8501];

impl Config {
    /// Each doubtful setting, with its effect and the likely fix.
    pub fn warnings(&self) -> Vec<String> {
        let Self {
            server, nftables, ..
        } = self;
        let mut warnings = self.source_warnings.clone();
        if let Some(everyone) = server
            .allow
            .iter()
            .find(|network| network.prefix_len() == 0)
        {
            warnings.push(format!(
                "server.allow has {everyone}, which admits every client; list your own networks"
            ));
        }
        let rules = [
            ("rewrite_source", nftables.rewrite_source.is_some()),
            ("notrack", nftables.notrack),
            ("drop_unlisted", nftables.drop_unlisted),
            ("redirect", nftables.redirect),
        ];
        for (key, _) in rules
            .into_iter()
            .filter(|&(_, is_set)| is_set && !nftables.enabled)
        {
            warnings.push(format!(
                "nftables.{key} makes no rule while nftables.enabled is false; set it to true"
            ));
        }
        let allow = AccessList::new(&server.allow);
        let rewritten = nftables
            .rewrite_clients
            .iter()
            .filter(|_| nftables.rewrite_source.is_some());
        for clients in rewritten.filter(|network| !allow.contains(network.addr())) {
            warnings.push(format!(
                "server.allow refuses {clients}, which is in nftables.rewrite_clients; add it"
            ));
        }
        for zone in &self.zones {
            for backend in zone
                .backends
                .iter()
                .filter(|_| zone.kind == ZoneKind::Consul)
            {
                if backend
                    .port()
                    .is_some_and(|port| CONSUL_HTTP_PORTS.contains(&port))
                {
                    warnings.push(format!(
                        "backend {backend} is on Consul's usual HTTP port; its DNS port is 8600"
                    ));
                }
            }
            if !zone.min_ttl.is_zero() && !self.cache.enabled {
                warnings.push(format!(
                    "min_ttl of zone \"{}\" has no effect while cache.enabled is false",
                    zone.name
                ));
            }
            let fallback = self
                .zones
                .iter()
                .find(|other| Some(&other.name) == zone.fallback.as_ref());
            let is_clouds = |it: &&BackendSpec| matches!(it, BackendSpec::Address { ip, .. } if is_cloud_resolver(*ip));
            if let Some(resolver) =
                fallback.and_then(|fallback| fallback.backends.iter().find(is_clouds))
            {
                warnings.push(format!(
                    "zone \"{}\" falls back to the cloud's resolver {resolver}; if Cloud DNS forwards the zone here, \
                     its names loop and get SERVFAIL, so fall back to another resolver",
                    zone.name
                ));
            }
            for clients in zone.allow.iter().flatten() {
                if !server
                    .allow
                    .iter()
                    .any(|admitted| admitted.contains(clients) || clients.contains(admitted))
                {
                    let name = &zone.name;
                    warnings.push(format!(
                        "server.allow refuses {clients}, which zone \"{name}\" allows; add it there"
                    ));
                }
            }
        }
        let backends = self.zones.iter().map(|zone| zone.backends.len()).sum();
        let interval = self.health.stretched_interval(backends);
        if interval > self.health.interval {
            warnings.push(format!(
                "the zones have {backends} backends in all, so each is probed only every {} and a failure is seen \
                 later; merge zones that have the same backends, or raise health.interval",
                humantime::format_duration(interval)
            ));
        }
        warnings
    }
}

impl HealthConfig {
    /// At most 500 rounds a second, so that probes stay a small part of what one Consul agent can answer.
    pub const ROUND_SPACING: Duration = Duration::from_millis(2);

    /// The time between a backend's rounds, where `backends` is the sum over all zones.
    pub fn stretched_interval(&self, backends: usize) -> Duration {
        self.interval
            .max(Self::ROUND_SPACING.saturating_mul(backends.try_into().unwrap_or(u32::MAX)))
    }
}
