//! Settings that are valid but seldom meant.

use ipnet::IpNet;

use super::{BackendSpec, Config, ZoneConfig};
use crate::policy::{AccessList, ZoneKind, is_cloud_resolver};

const CONSUL_HTTP_PORTS: [u16; 2] = [8500, 8501];

impl Config {
    /// Each doubtful setting, with its effect and the likely fix.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = self.source_warnings.clone();
        check_open_access(self, &mut warnings);
        check_idle_nftables_keys(self, &mut warnings);
        check_rewritten_clients(self, &mut warnings);
        for zone in &self.zones {
            check_backend_ports(zone, &mut warnings);
            check_min_ttl(self, zone, &mut warnings);
            check_fallback(self, zone, &mut warnings);
            check_zone_clients(self, zone, &mut warnings);
            check_other_spellings(self, zone, &mut warnings);
        }
        check_probe_interval(self, &mut warnings);
        warnings
    }
}

fn check_open_access(config: &Config, warnings: &mut Vec<String>) {
    let allow = &config.server.allow;
    if let Some(everyone) = allow.iter().find(|network| network.prefix_len() == 0) {
        warnings.push(format!(
            "server.allow has {everyone}, which admits every client; list your own networks"
        ));
    }
}

fn check_idle_nftables_keys(config: &Config, warnings: &mut Vec<String>) {
    let nftables = &config.nftables;
    if nftables.enabled {
        return;
    }
    let rules = [
        ("rewrite_source", nftables.rewrite_source.is_some()),
        ("notrack", nftables.notrack),
        ("drop_unlisted", nftables.drop_unlisted),
        ("redirect", nftables.redirect),
    ];
    for (key, is_set) in rules {
        if is_set {
            warnings.push(format!(
                "nftables.{key} makes no rule while nftables.enabled is false; set it to true"
            ));
        }
    }
}

fn check_rewritten_clients(config: &Config, warnings: &mut Vec<String>) {
    if config.nftables.rewrite_source.is_none() {
        return;
    }
    let allow = AccessList::new(&config.server.allow);
    for clients in &config.nftables.rewrite_clients {
        if !allow.contains(clients.addr()) {
            warnings.push(format!(
                "server.allow refuses {clients}, which is in nftables.rewrite_clients; add it"
            ));
        }
    }
}

fn check_backend_ports(zone: &ZoneConfig, warnings: &mut Vec<String>) {
    if zone.kind != ZoneKind::Consul {
        return;
    }
    for backend in &zone.backends {
        if let Some(port) = backend.port()
            && CONSUL_HTTP_PORTS.contains(&port)
        {
            warnings.push(format!(
                "backend {backend} is on Consul's usual HTTP port; its DNS port is 8600"
            ));
        }
    }
}

fn check_min_ttl(config: &Config, zone: &ZoneConfig, warnings: &mut Vec<String>) {
    if !zone.min_ttl.is_zero() && !config.cache.enabled {
        warnings.push(format!(
            "min_ttl of zone \"{}\" has no effect while cache.enabled is false",
            zone.name
        ));
    }
}

fn check_fallback(config: &Config, zone: &ZoneConfig, warnings: &mut Vec<String>) {
    let is_in_cloud = |backend: &&BackendSpec| match backend {
        BackendSpec::Address { ip, .. } => is_cloud_resolver(*ip),
        BackendSpec::Host { .. } => false,
    };
    if let Some(name) = &zone.fallback
        && let Some(fallback) = config.zones.iter().find(|other| other.name == *name)
        && let Some(resolver) = fallback.backends.iter().find(is_in_cloud)
    {
        warnings.push(format!(
            "zone \"{}\" falls back to the cloud's resolver {resolver}; if Cloud DNS forwards the zone here, \
             its names loop and get SERVFAIL, so fall back to another resolver",
            zone.name
        ));
    }
}

fn check_zone_clients(config: &Config, zone: &ZoneConfig, warnings: &mut Vec<String>) {
    let Some(allow) = &zone.allow else {
        return;
    };
    for clients in allow {
        let overlaps = |admitted: &IpNet| admitted.contains(clients) || clients.contains(admitted);
        if !config.server.allow.iter().any(overlaps) {
            warnings.push(format!(
                "server.allow refuses {clients}, which zone \"{}\" allows; add it there",
                zone.name
            ));
        }
    }
}

/// Consul has several names for each service, and a zone inside its domain covers only some of them.
fn check_other_spellings(config: &Config, zone: &ZoneConfig, warnings: &mut Vec<String>) {
    let Some(allow) = &zone.allow else {
        return;
    };
    let is_allowed = |clients: &IpNet| allow.iter().any(|network| network.contains(clients));
    for outer in &config.zones {
        let outer_clients = outer.allow.as_ref().unwrap_or(&config.server.allow);
        if outer.kind == ZoneKind::Consul
            && zone.kind == ZoneKind::Consul
            && !outer.name.is_root()
            && outer.name.covers(&zone.name)
            && !outer_clients.iter().all(is_allowed)
        {
            warnings.push(format!(
                "zone \"{}\" admits clients that zone \"{}\" refuses, and they can ask for the same services by \
                 other names; hide services with the ACL token of Consul's DNS",
                outer.name, zone.name
            ));
        }
    }
}

fn check_probe_interval(config: &Config, warnings: &mut Vec<String>) {
    let backends = config.zones.iter().map(|zone| zone.backends.len()).sum();
    let interval = config.health.stretched_interval(backends);
    if interval > config.health.interval {
        warnings.push(format!(
            "the zones have {backends} backends in all, so each is probed only every {} and a failure is seen \
             later; merge zones that have the same backends, or raise health.interval",
            humantime::format_duration(interval)
        ));
    }
}
