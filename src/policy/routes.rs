//! Where a name is answered: by which zone or fixed record, and under which spelling.

use std::sync::Arc;

use foldhash::HashMap;

use super::{DomainName, FixedName, FixedRecords};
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

/// How one name is answered.
#[derive(Debug)]
pub struct Route<'a> {
    /// The alias that it is under, and the name that it stands for.
    pub alias: Option<(&'a Arc<Alias>, NameBytes)>,
    /// The position of the zone with its longest suffix.
    pub zone: Option<usize>,
    pub fixed: Option<&'a FixedName>,
}

/// Under the zone's own suffix, the name would have more than 255 bytes.
#[derive(Debug)]
pub struct NameTooLong;

/// A zone's position, and the alias if the suffix is one.
type Suffix = (usize, Option<Arc<Alias>>);

#[derive(Default)]
pub struct Routes {
    suffixes: HashMap<Box<[u8]>, Suffix>,
    /// Bit `n` is set if some suffix is `n` bytes long, modulo 64. It spares most lookups.
    lengths: u64,
}

impl Routes {
    /// From each zone's name and aliases.
    pub fn new<'a>(zones: impl IntoIterator<Item = (&'a DomainName, &'a [DomainName])>) -> Self {
        let mut routes = Self::default();
        for (position, (zone, aliases)) in zones.into_iter().enumerate() {
            let alias = |name: &'a DomainName| {
                (
                    name,
                    Some(Arc::new(Alias {
                        name: name.clone(),
                        zone: zone.clone(),
                    })),
                )
            };
            for (suffix, alias) in aliases.iter().map(alias).chain([(zone, None)]) {
                routes.lengths |= 1 << (suffix.wire().len() % 64);
                routes
                    .suffixes
                    .insert(suffix.wire().into(), (position, alias));
            }
        }
        routes
    }

    /// The position of the zone with exactly this name.
    pub fn zone_named(&self, name: &DomainName) -> Option<usize> {
        self.suffixes
            .get(name.wire())
            .filter(|(_, alias)| alias.is_none())
            .map(|&(position, _)| position)
    }

    /// `name` is in wire form and lower case. A fixed record in the client's own spelling comes first.
    #[inline]
    pub fn route<'a>(
        &'a self,
        name: &[u8],
        fixed: &'a FixedRecords,
    ) -> Result<Route<'a>, NameTooLong> {
        let longest = self.matches(name).next();
        let as_spelled = Route {
            alias: None,
            zone: longest.map(|&(position, _)| position),
            fixed: fixed.get(name),
        };
        let Some((_, Some(alias))) = longest.filter(|_| as_spelled.fixed.is_none()) else {
            return Ok(as_spelled);
        };
        let name = Renaming {
            from: alias.name.wire(),
            to: alias.zone.wire(),
        }
        .apply(name)
        .ok_or(NameTooLong)?;
        let zone = self
            .matches(&name)
            .find(|(_, alias)| alias.is_none())
            .map(|&(position, _)| position);
        Ok(Route {
            zone,
            fixed: fixed.get(&name),
            alias: Some((alias, name)),
        })
    }

    /// The longest first.
    fn matches<'a>(&'a self, name: &[u8]) -> impl Iterator<Item = &'a Suffix> {
        let candidates =
            wire::suffixes(name).filter(|suffix| self.lengths >> (suffix.len() % 64) & 1 == 1);
        candidates.filter_map(|suffix| self.suffixes.get(suffix))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The zone's position, and the name that is asked there.
    fn route(name: &str) -> Option<(Option<usize>, Vec<u8>)> {
        let names = ["consul", "dc2.consul", "example", "sd.example", "s"]
            .map(|name| name.parse::<DomainName>().unwrap());
        let routes = Routes::new([
            (&names[0], &names[3..]),
            (&names[1], &[][..]),
            (&names[2], &[][..]),
        ]);
        let (name, fixed) = (name.parse::<DomainName>().unwrap(), FixedRecords::default());
        let route = routes.route(name.wire(), &fixed).ok()?;
        Some((
            route.zone,
            route
                .alias
                .map_or(name.wire().to_vec(), |(_, name)| name.to_vec()),
        ))
    }

    #[test]
    fn an_alias_leads_to_the_zone_that_its_own_spelling_would() {
        let to =
            |zone, name: &str| Some((zone, name.parse::<DomainName>().unwrap().wire().to_vec()));
        assert_eq!(
            route("web.service.sd.example"),
            to(Some(0), "web.service.consul")
        );
        assert_eq!(
            route("web.service.dc2.sd.example"),
            to(Some(1), "web.service.dc2.consul")
        );
        assert_eq!(route("sd.example"), to(Some(0), "consul"));
        assert_eq!(route("xsd.example"), to(Some(2), "xsd.example"));
        assert_eq!(route("other"), to(None, "other"));
        assert_eq!(route(&format!("{}s", "abcd.".repeat(50))), None);
    }
}
