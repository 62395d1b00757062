//! The `kind` of a zone that does not give one.
//!
//! Backends on port 53 are ordinary resolvers, unless the zone shows a sign of Consul. Any other zone is Consul's, as
//! custom domains and reverse zones need. Only a zone `"."` with bare addresses is too doubtful to guess.

use std::collections::HashSet;

use super::{
    BackendSpec, ZoneConfig,
    problem::{KeyPath, Problem},
};
use crate::policy::{DomainName, ZoneKind};

pub(super) struct WrittenZone {
    pub config: ZoneConfig,
    pub has_kind: bool,
    pub has_backends: bool,
}

#[derive(Default)]
pub(super) struct ZoneKinds {
    pub configs: Vec<ZoneConfig>,
    pub problems: Vec<Problem>,
    /// For the zones that are Consul's only for lack of a sign to the contrary.
    pub warnings: Vec<Problem>,
}

/// What the signs say about one zone.
enum Inference {
    /// The kind stays as written, or else is the default, Consul.
    Settled,
    /// Nothing shows what the zone is, so it is taken for Consul's, with a warning.
    AssumedConsul,
    Dns,
    TooDoubtful,
}

/// The backends of the zones that are Consul's. A zone that shares one of them is Consul's too.
struct ConsulBackends {
    certain: HashSet<String>,
    assumed: HashSet<String>,
}

pub(super) fn infer(written: Vec<WrittenZone>) -> ZoneKinds {
    let backends_where = |holds: fn(&WrittenZone) -> bool| -> HashSet<String> {
        let zones = written.iter().filter(|zone| holds(zone));
        zones.flat_map(WrittenZone::consul_backends).collect()
    };
    let consul = ConsulBackends {
        certain: backends_where(WrittenZone::is_plainly_consul),
        assumed: backends_where(WrittenZone::is_consul_by_default),
    };
    let mut zones = ZoneKinds::default();
    for (index, mut zone) in written.into_iter().enumerate() {
        let at = KeyPath::dotted("zones").child(index).child("kind");
        match zone.inference(&consul) {
            Inference::Settled => {}
            Inference::AssumedConsul => {
                let advice = format!(
                    "not set, so zone \"{}\" is taken for Consul, whose port is 8600; \
                     write kind = \"dns\" for an ordinary resolver, or kind = \"consul\"",
                    zone.config.name
                );
                zones.warnings.push(Problem::new(at, advice));
            }
            Inference::Dns => zone.config.kind = ZoneKind::Dns,
            Inference::TooDoubtful => {
                let advice = "zone \".\" needs this key, since a bare address could be either; \
                     write kind = \"dns\" for an ordinary resolver on port 53, or kind = \"consul\" for port 8600";
                zones.problems.push(Problem::new(at, advice));
            }
        }
        zones.configs.push(zone.config);
    }
    zones
}

impl WrittenZone {
    fn inference(&self, consul: &ConsulBackends) -> Inference {
        if self.has_kind || self.is_plainly_consul() || self.shares(&consul.certain) {
            Inference::Settled
        } else if self.is_consul_by_default() {
            Inference::AssumedConsul
        } else if self.shares(&consul.assumed) {
            // The zone that it shares a backend with has the warning.
            Inference::Settled
        } else if self.is_on_port(ZoneKind::Dns) {
            Inference::Dns
        } else {
            Inference::TooDoubtful
        }
    }

    fn is_plainly_consul(&self) -> bool {
        let zone = &self.config;
        if self.has_kind {
            return zone.kind == ZoneKind::Consul;
        }
        let has_label = |name: &DomainName| name.as_str().split('.').any(|label| label == "consul");
        let has_consuls_keys =
            zone.consul.is_some() || zone.client_subnet || !zone.never_stale.is_empty();
        // The default backend is the local agent.
        !self.has_backends
            || has_consuls_keys
            || zone.suffixes().chain(&zone.probe).any(has_label)
            || self.is_on_port(ZoneKind::Consul)
    }

    fn is_consul_by_default(&self) -> bool {
        let zone = &self.config;
        let is_bare = |backend: &BackendSpec| backend.port().is_none();
        let is_doubtful_root = zone.name.is_root() && zone.backends.iter().any(is_bare);
        !(self.has_kind || is_doubtful_root || self.is_on_port(ZoneKind::Dns))
    }

    fn is_on_port(&self, kind: ZoneKind) -> bool {
        let mut backends = self.config.backends.iter();
        backends.all(|backend| backend.port() == Some(kind.default_port()))
    }

    fn shares(&self, backends: &HashSet<String>) -> bool {
        self.consul_backends().any(|own| backends.contains(&own))
    }

    /// The backends as a Consul zone would reach them.
    fn consul_backends(&self) -> impl Iterator<Item = String> {
        let backends = self.config.backends.iter();
        backends.map(|backend| backend.with_port_of(ZoneKind::Consul).to_string())
    }
}
