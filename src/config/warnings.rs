//! Settings that are valid but seldom meant.

use super::{BackendSpec, Config};
use crate::policy::{AccessList, ZoneKind};

const CONSUL_HTTP_PORTS: [u16; 2] = [8500, 8501];

impl Config {
    /// Each doubtful setting, with its effect and the likely fix.
    pub fn warnings(&self) -> Vec<String> {
        let Self { server, nftables, .. } = self;
        let mut warnings = Vec::new();
        if let Some(everyone) = server.allow.iter().find(|network| network.prefix_len() == 0) {
            warnings.push(format!("server.allow has {everyone}, which admits every client; list your own networks"));
        }
        let rules = [
            ("rewrite_source", nftables.rewrite_source.is_some()),
            ("drop_unlisted", nftables.drop_unlisted),
            ("redirect", nftables.redirect),
        ];
        for (key, _) in rules.into_iter().filter(|&(_, is_set)| is_set && !nftables.enabled) {
            warnings.push(format!("nftables.{key} makes no rule while nftables.enabled is false; set it to true"));
        }
        let allow = AccessList::new(&server.allow);
        let rewritten = nftables.rewrite_clients.iter().filter(|_| nftables.rewrite_source.is_some());
        for clients in rewritten.filter(|network| !allow.contains(network.addr())) {
            warnings.push(format!("server.allow refuses {clients}, which is in nftables.rewrite_clients; add it"));
        }
        for zone in &self.zones {
            for backend in zone.backends.iter().filter(|_| zone.kind == ZoneKind::Consul) {
                let (BackendSpec::Address { port, .. } | BackendSpec::Host { port, .. }) = backend;
                if port.is_some_and(|port| CONSUL_HTTP_PORTS.contains(&port)) {
                    warnings.push(format!("backend {backend} is on Consul's usual HTTP port; its DNS port is 8600"));
                }
            }
            if !zone.min_ttl.is_zero() && !self.cache.enabled {
                warnings.push(format!("min_ttl of zone \"{}\" has no effect while cache.enabled is false", zone.name));
            }
        }
        warnings
    }
}
