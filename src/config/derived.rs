//! Facts that follow from the settings, and that several parts of the program must work out alike.

use std::{iter, net::Ipv4Addr, sync::LazyLock, time::Duration};

use super::{Config, ConsulConfig, EncryptedConfig, HealthConfig, ZoneConfig};
use crate::{
    policy::{DomainName, ZoneKind},
    text::short_digest,
    wire,
};

impl Config {
    /// A short name for the configuration, which is the same on every gateway of a fleet that has it.
    ///
    /// The digest covers the settings in effect, however they were written, less those that differ from host to host.
    pub fn digest(&self) -> String {
        let mut shared = self.clone();
        shared.server.listen.clear();
        shared.server.identity = None;
        shared.admin.listen = (Ipv4Addr::UNSPECIFIED, 0).into();
        shared.encrypted.tls_listen.clear();
        shared.encrypted.https_listen.clear();
        for zone in &mut shared.zones {
            for backend in &mut zone.backends {
                *backend = backend.with_port_of(zone.kind);
            }
            if let Some(consul) = &mut zone.consul {
                consul.prefer_node_meta.clear();
            }
        }
        let text = serde_json::to_vec(&shared).expect("every path was read from text");
        short_digest(&text)
    }
}

impl ZoneConfig {
    /// The zone's name and its aliases.
    pub fn suffixes(&self) -> impl Iterator<Item = &DomainName> + Clone {
        iter::once(&self.name).chain(&self.aliases)
    }

    pub fn is_reverse(&self) -> bool {
        wire::is_reverse_name(self.name.wire())
    }

    /// How to use Consul's API, if the zone does.
    pub fn api(&self) -> Option<&ConsulConfig> {
        static IMPLIED: LazyLock<ConsulConfig> = LazyLock::new(|| ConsulConfig {
            is_implied: true,
            ..ConsulConfig::default()
        });
        match &self.consul {
            Some(written) if written.enabled => Some(written),
            None if self.kind == ZoneKind::Consul => Some(&IMPLIED),
            _ => None,
        }
    }

    /// Whether the zone can count on Consul to list more backends. An implied API may turn out not to answer.
    pub fn expects_discovery(&self) -> bool {
        self.api()
            .is_some_and(|api| api.discover && !api.is_implied)
    }
}

impl EncryptedConfig {
    pub fn has_listeners(&self) -> bool {
        !self.tls_listen.is_empty() || !self.https_listen.is_empty()
    }
}

impl HealthConfig {
    /// At most 500 rounds a second, so that probes stay a small part of what one Consul agent can answer.
    pub const ROUND_SPACING: Duration = Duration::from_millis(2);

    /// The time between a backend's rounds, where `backends` is the sum over all zones.
    pub fn stretched_interval(&self, backends: usize) -> Duration {
        let backends = u32::try_from(backends).unwrap_or(u32::MAX);
        let one_round_each = Self::ROUND_SPACING.saturating_mul(backends);
        self.interval.max(one_round_each)
    }
}
