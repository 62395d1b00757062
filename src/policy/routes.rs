//! Which zone a name belongs to, and how that zone spells it.
//!
//! The longest suffix wins, whether it is a zone's name or an alias. A name under an alias is translated to the zone's
//! own suffix, once, and then belongs to the zone with the longest suffix of the translated name.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::{DomainName, Zone, ZoneKind, consul_name::ConsulName};
use crate::wire::{self, NameBytes, Renaming};

/// Another suffix for a zone's names.
#[derive(Debug, PartialEq, Eq)]
pub struct Alias {
    pub name: DomainName,
    pub zone: DomainName,
}

impl Alias {
    /// From the zone's spelling to the client's.
    pub fn renaming(&self) -> Renaming<'_> {
        Renaming {
            from: self.zone.wire(),
            to: self.name.wire(),
        }
    }
}

/// What routing needs to know of a zone.
#[derive(Debug, Clone)]
pub struct RoutedZone {
    /// The zone's index in the policy's list of zones.
    pub position: usize,
    name: DomainName,
    kind: ZoneKind,
    datacenter: Option<String>,
}

/// Where one name leads.
#[derive(Debug)]
pub struct Route<'a> {
    /// As the client spells it, in wire form and lower case.
    pub name: &'a [u8],
    pub alias: Option<&'a Arc<Alias>>,
    /// The zone with the longest suffix.
    pub zone: Option<&'a RoutedZone>,
    /// What the name stands for, if it is under an alias.
    translated: NameBytes,
}

/// A name in the client's spelling and in its zone's. The two differ only under an alias.
#[derive(Debug, Clone, Copy)]
pub(super) struct Spellings<'a> {
    pub client: &'a [u8],
    pub zone: &'a [u8],
}

impl Route<'_> {
    /// The name that the zone's backends are asked.
    pub fn zone_spelling(&self) -> &[u8] {
        match self.alias {
            Some(_) => &self.translated,
            None => self.name,
        }
    }

    pub fn is_consul(&self) -> bool {
        self.zone.is_some_and(|zone| zone.kind == ZoneKind::Consul)
    }

    /// The one form that all spellings of a name share: its zone's, and for a Consul lookup
    /// [`ConsulName::canonical`]. The datacenter stays as it was written, or left out.
    pub(super) fn canonical(&self) -> NameBytes {
        if let Some(lookup) = self.consul_name()
            && let Some(canonical) = lookup.canonical(lookup.datacenter())
        {
            return canonical;
        }
        self.zone_spelling().iter().copied().collect()
    }

    pub fn consul_name(&self) -> Option<ConsulName<'_>> {
        let zone = self.zone?;
        match zone.kind {
            ZoneKind::Consul => ConsulName::parse(self.zone_spelling(), zone.name.wire()),
            ZoneKind::Dns => None,
        }
    }

    pub(super) fn spellings(&self) -> Spellings<'_> {
        Spellings {
            client: self.name,
            zone: self.zone_spelling(),
        }
    }

    /// The name and then each of its ancestors, up to the top of its zone or alias, or else to the root.
    pub(super) fn lineage(&self) -> impl Iterator<Item = Spellings<'_>> {
        let alias_len = self.alias.map_or(0, |alias| alias.name.wire().len());
        let zone_len = self.zone.map_or(0, |zone| zone.name.wire().len());
        wire::suffixes(self.name)
            .zip(wire::suffixes(self.zone_spelling()))
            .map(|(client, zone)| Spellings { client, zone })
            .take_while(move |name| name.client.len() >= alias_len && name.zone.len() >= zone_len)
    }
}

/// Under the zone's own suffix, the name would have more than 255 bytes.
#[derive(Debug)]
pub struct NameTooLong;

/// A zone's own name, or one of its aliases.
struct Suffix {
    zone: RoutedZone,
    alias: Option<Arc<Alias>>,
}

#[derive(Default)]
pub struct Routes {
    suffixes: HashMap<Box<[u8]>, Suffix>,
    /// Bit `n` is set if some suffix is `n` bytes long, modulo 64. The bits spare most lookups.
    lengths: u64,
    /// The names above the suffixes, without the root.
    ancestors: HashSet<Box<[u8]>>,
}

impl Routes {
    pub fn new(zones: &[Zone]) -> Self {
        let mut routes = Self::default();
        for (position, zone) in zones.iter().enumerate() {
            let routed = RoutedZone {
                position,
                name: zone.name.clone(),
                kind: zone.kind,
                datacenter: zone.datacenter.clone(),
            };
            for name in &zone.aliases {
                let alias = Alias {
                    name: name.clone(),
                    zone: zone.name.clone(),
                };
                routes.add(name, &routed, Some(Arc::new(alias)));
            }
            routes.add(&zone.name, &routed, None);
        }
        routes
    }

    fn add(&mut self, name: &DomainName, zone: &RoutedZone, alias: Option<Arc<Alias>>) {
        let zone = zone.clone();
        self.suffixes
            .insert(name.wire().into(), Suffix { zone, alias });
        self.lengths |= 1 << (name.wire().len() % 64);
        let above = wire::suffixes(name.wire()).skip(1);
        self.ancestors
            .extend(above.filter(|name| name.len() > 1).map(Box::from));
    }

    /// The position of the zone with exactly this name.
    pub fn zone_named(&self, name: &DomainName) -> Option<usize> {
        match self.suffixes.get(name.wire())? {
            Suffix { zone, alias: None } => Some(zone.position),
            Suffix { alias: Some(_), .. } => None,
        }
    }

    /// Whether a zone or an alias lies below this name, which therefore exists.
    pub fn has_zone_below(&self, name: &[u8]) -> bool {
        self.ancestors.contains(name)
    }

    /// `name` is in wire form and lower case.
    #[inline]
    pub fn route<'a>(&'a self, name: &'a [u8]) -> Result<Route<'a>, NameTooLong> {
        let longest = self.suffixes_of(name).next();
        let mut route = Route {
            name,
            alias: longest.and_then(|suffix| suffix.alias.as_ref()),
            zone: longest.map(|suffix| &suffix.zone),
            translated: NameBytes::new(),
        };
        if let Some(alias) = route.alias {
            let to_zone = Renaming {
                from: alias.name.wire(),
                to: alias.zone.wire(),
            };
            route.translated = to_zone.apply(name).ok_or(NameTooLong)?;
            // The translated name may lie in a more specific zone, but is not translated again.
            let own = self
                .suffixes_of(&route.translated)
                .find(|suffix| suffix.alias.is_none());
            route.zone = own.map(|suffix| &suffix.zone);
        }
        Ok(route)
    }

    /// The Consul zone that is asked for this lookup when the name has no datacenter in it.
    pub fn local_zone(&self, route: &Route<'_>) -> Option<&RoutedZone> {
        let without_datacenter = route.consul_name()?.canonical(None)?;
        let suffix = self.suffixes_of(&without_datacenter).next()?;
        match suffix.zone.kind {
            ZoneKind::Consul => Some(&suffix.zone),
            ZoneKind::Dns => None,
        }
    }

    /// The canonical forms of all spellings of a name: two for a lookup in the local datacenter, which a name may
    /// leave out, and otherwise one. `assumed` is the local datacenter for as long as the zone's is not known.
    pub fn canonical_names(&self, name: &DomainName, assumed: Option<&str>) -> Vec<NameBytes> {
        let Ok(route) = self.route(name.wire()) else {
            return Vec::new();
        };
        if let Some(zone) = self.local_zone(&route)
            && let Some(local) = zone.datacenter.as_deref().or(assumed)
            && let Some(lookup) = route.consul_name()
        {
            let local = local.to_ascii_lowercase();
            let local = local.as_bytes();
            if lookup.datacenter().is_none_or(|written| written == local) {
                let forms = [lookup.canonical(None), lookup.canonical(Some(local))];
                return forms.into_iter().flatten().collect();
            }
        }
        vec![route.canonical()]
    }

    /// The zones and aliases that `name` lies in, longest first.
    fn suffixes_of<'a>(&'a self, name: &[u8]) -> impl Iterator<Item = &'a Suffix> {
        wire::suffixes(name)
            .filter(|suffix| self.lengths >> (suffix.len() % 64) & 1 == 1)
            .filter_map(|suffix| self.suffixes.get(suffix))
    }
}
