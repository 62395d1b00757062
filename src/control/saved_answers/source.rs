//! Where a zone's answers come from, so that those of a zone that now points elsewhere are not loaded.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use crate::{
    config::{Config, ZoneConfig},
    policy::{DomainName, ZoneKind},
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ZoneSource {
    pub name: DomainName,
    kind: ZoneKind,
    /// As configured, without the kind's default port.
    backends: Vec<String>,
    /// The agent that discovers more backends, if the configuration names one.
    api_host: Option<String>,
    datacenter: Option<String>,
}

impl ZoneSource {
    pub fn of(zone: &ZoneConfig) -> Self {
        let default_port = format!(":{}", zone.kind.default_port());
        let backend = |text: String| match text.strip_suffix(&default_port) {
            Some(host) if host.ends_with(']') || !host.contains(':') => {
                host.trim_matches(['[', ']']).to_owned()
            }
            _ => text,
        };
        let consul = zone.api();
        Self {
            name: zone.name.clone(),
            kind: zone.kind,
            backends: zone
                .backends
                .iter()
                .map(ToString::to_string)
                .map(backend)
                .collect(),
            api_host: consul.and_then(|consul| Some(consul.http.as_ref()?.host_str()?.to_owned())),
            datacenter: consul
                .and_then(|consul| consul.datacenter.as_ref())
                .map(|name| name.to_lowercase()),
        }
    }

    /// Adding or replacing some of the backends, or writing down what was inferred, leaves a zone where it was.
    pub fn has_same_data_as(&self, other: &Self) -> bool {
        let agree = |one: &Option<String>, other: &Option<String>| {
            one.is_none() || other.is_none() || one == other
        };
        let share_a_backend = self
            .backends
            .iter()
            .any(|backend| other.backends.contains(backend));
        self.name == other.name
            && self.kind == other.kind
            && (share_a_backend || self.backends == other.backends)
            && agree(&self.api_host, &other.api_host)
            && agree(&self.datacenter, &other.datacenter)
    }
}

/// Where each zone pointed when it was last in the configuration.
#[derive(Default)]
pub(super) struct LastSources(HashMap<DomainName, ZoneSource>);

impl LastSources {
    /// Returns the zones that now point elsewhere.
    pub fn update(&mut self, config: &Config) -> Vec<DomainName> {
        let mut moved = Vec::new();
        for source in config.zones.iter().map(ZoneSource::of) {
            let earlier = self.0.insert(source.name.clone(), source.clone());
            if earlier.is_some_and(|earlier| !source.has_same_data_as(&earlier)) {
                moved.push(source.name);
            }
        }
        moved
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_zone_points_elsewhere_when_it_keeps_no_backend_or_names_another_cluster() {
        let source = |text: &str| ZoneSource::of(&toml_edit::de::from_str(text).unwrap());
        let saved = source(
            "backends = ['10.0.0.1', 'fd00::2']\nconsul = { http = 'http://a:8500', datacenter = 'dc1' }",
        );
        for (now, is_same) in [
            ("backends = ['10.0.0.1:8600', '10.0.0.3']", true),
            (
                "backends = ['[fd00::2]:8600']\nconsul = { http = 'https://a:8501', datacenter = 'DC1' }",
                true,
            ),
            ("backends = ['10.0.0.1:8601', '10.0.0.3']", false),
            ("backends = ['10.0.0.1']\nkind = 'dns'", false),
            ("backends = ['10.0.0.1']\nname = 'other'", false),
            (
                "backends = ['10.0.0.1']\nconsul = { http = 'http://b:8500' }",
                false,
            ),
            (
                "backends = ['10.0.0.1']\nconsul = { datacenter = 'dc2' }",
                false,
            ),
        ] {
            assert_eq!(source(now).has_same_data_as(&saved), is_same, "{now}");
        }
    }
}
