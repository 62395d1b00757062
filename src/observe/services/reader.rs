//! Which service a query is about, for `tail`, the query log and the metrics by service.

use arrayvec::ArrayVec;

use foldhash::HashMap;

use crate::{
    config::Config,
    policy::{DomainName, ZoneKind, consul_name::ConsulName},
    wire::{self, NameBytes, Renaming},
};

/// Fixed CNAMEs may form a loop.
const MAX_CNAMES: usize = 8;

/// In lower case.
pub type Label = ArrayVec<u8, 63>;

/// What a name below Consul's domain says, whatever its spelling.
#[derive(Debug, Default)]
pub struct NamedService {
    /// `None` for a node or a prepared query.
    pub service: Option<Label>,
    pub datacenter: Option<Label>,
}

/// Reads names as the gateway routes them, through aliases and the CNAMEs of `[[records]]`, and allocates nothing.
#[derive(Default)]
pub struct ServiceReader {
    /// By each zone's name and aliases, in wire form.
    zones: HashMap<Box<[u8]>, (DomainName, ZoneKind)>,
    cnames: HashMap<Box<[u8]>, DomainName>,
}

impl ServiceReader {
    pub fn new(config: &Config) -> Self {
        let mut reader = Self::default();
        for zone in &config.zones {
            for suffix in zone.aliases.iter().chain([&zone.name]) {
                reader
                    .zones
                    .insert(suffix.wire().into(), (zone.name.clone(), zone.kind));
            }
        }
        for set in config.record_sets() {
            if let Some(target) = set.target() {
                reader.cnames.insert(set.name().wire().into(), target);
            }
        }
        reader
    }

    /// `name` is in wire form, in any letter case.
    pub fn service(&self, name: &[u8]) -> Option<Label> {
        self.read(name)?.service
    }

    /// `None` if the name leads to no Consul zone.
    pub fn read(&self, name: &[u8]) -> Option<NamedService> {
        let mut name = name;
        for _ in 0..=MAX_CNAMES {
            let mut lower_case = NameBytes::try_from(name).ok()?;
            // A label's length is below 'A', so this leaves the lengths alone.
            lower_case.make_ascii_lowercase();
            if let Some(target) = self.cnames.get(&lower_case[..]) {
                name = target.wire();
                continue;
            }
            let (suffix, (zone, kind)) =
                wire::suffixes(&lower_case).find_map(|suffix| self.zones.get_key_value(suffix))?;
            if *kind != ZoneKind::Consul {
                return None;
            }
            let own_spelling = Renaming {
                from: suffix,
                to: zone.wire(),
            }
            .apply(&lower_case)?;
            return Some(
                ConsulName::parse(&own_spelling, zone.wire())
                    .map(NamedService::of)
                    .unwrap_or_default(),
            );
        }
        None
    }
}

impl NamedService {
    fn of(name: ConsulName<'_>) -> Self {
        let label = |bytes: &[u8]| Label::try_from(bytes).ok();
        Self {
            service: name.service().and_then(label),
            datacenter: name.datacenter().and_then(label),
        }
    }
}
