//! The names that the gateway answers by itself: the operator's overrides, and then `[[records]]`.
//!
//! An override pins every spelling of its name, and hides only its own type, the other address type, and a CNAME.
//! A record is for the name as it is written, which the zone's aliases reach too, and hides every other type unless
//! it is an NS record. A wildcard (RFC 4592) does not reach into a more specific zone or alias.

use std::sync::Arc;

use foldhash::HashMap;

use super::{
    DomainName, FixedType, RecordSet, Route, Routes, record_set::JoinedSets, routes::Spellings,
};
use crate::wire::{self, Denial, rtype};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FixedOrigin {
    Record,
    Override,
}

/// The gateway's own answer to one question.
#[derive(Debug, Clone, Copy)]
pub struct FixedAnswer<'a> {
    pub origin: FixedOrigin,
    pub content: FixedContent<'a>,
}

#[derive(Debug, Clone, Copy)]
pub enum FixedContent<'a> {
    Records {
        set: &'a RecordSet,
        /// The names in the data are the zone's, and so are translated for a client that used an alias.
        in_zone_spelling: bool,
    },
    Denial(Denial),
}

/// A name that has records, or has names below it that do.
#[derive(Debug, Default)]
struct RecordedName {
    own: Vec<RecordSet>,
    /// The sets of the name `*` just below.
    wildcard: Vec<RecordSet>,
}

/// Keys are in wire form. A clone shares both tables.
#[derive(Debug, Clone, Default)]
pub struct FixedRecords {
    records: Arc<HashMap<Box<[u8]>, RecordedName>>,
    /// By canonical name. The names above an override are here too, with no set.
    overrides: Arc<HashMap<Box<[u8]>, Vec<RecordSet>>>,
}

impl FixedRecords {
    pub fn new(records: impl IntoIterator<Item = RecordSet>) -> Self {
        let mut joined = JoinedSets::default();
        for set in records {
            // The configuration's check has refused the sets that cannot be joined.
            let _ = joined.add(set);
        }
        let mut names = HashMap::<_, RecordedName>::default();
        for set in joined.into_sets() {
            let sets = match set.name().wildcard_parent() {
                Some(parent) => &mut with_ancestors(&mut names, parent).wildcard,
                None => &mut with_ancestors(&mut names, set.name().wire()).own,
            };
            sets.reserve_exact(1);
            sets.push(set);
        }
        Self {
            records: Arc::new(names),
            overrides: Arc::default(),
        }
    }

    /// Replaces an earlier override of this type. `datacenter` is as [`Routes::canonical_names`] takes it.
    pub fn add_override(&mut self, set: &RecordSet, datacenter: Option<&str>, routes: &Routes) {
        for name in routes.canonical_names(set.name(), datacenter) {
            let sets = with_ancestors(Arc::make_mut(&mut self.overrides), &name);
            sets.retain(|earlier| earlier.rtype() != set.rtype());
            sets.push(set.clone());
        }
    }

    pub fn clear_overrides(&mut self) {
        self.overrides = Arc::default();
    }

    /// Whether a zone's allow list covers the fixed names inside it. The root zone's list would hide them all.
    pub fn are_guarded_by(zone: &DomainName) -> bool {
        !zone.is_root()
    }

    pub fn is_empty(&self) -> bool {
        self.records.is_empty() && self.overrides.is_empty()
    }

    /// The answer that makes it needless to ask the zone, if there is one.
    #[inline]
    pub fn answer(&self, route: &Route<'_>, qtype: u16) -> Option<FixedAnswer<'_>> {
        if self.is_empty() {
            return None;
        }
        let overrides = self.overrides_of(route);
        let has_address = overrides
            .iter()
            .any(|set| rtype::is_address(set.rtype().code()));
        if set_for(overrides, qtype).is_some() || has_address && rtype::is_address(qtype) {
            let in_zone_spelling = true;
            return answer_from(overrides, FixedOrigin::Override, qtype, in_zone_spelling);
        }
        let mut answer = self.record_answer(route.spellings(), |entry| &entry.own, qtype);
        // In a Consul zone, a wildcard answers only after Consul has denied the name.
        if answer.is_none() && !route.is_consul() {
            answer = self.wildcard_answer(route, qtype);
        }
        if answer.is_none() && route.zone.is_none() {
            answer = self.denial_outside_zones(route);
        }
        Some(self.without_hidden_cname(route, answer?))
    }

    /// A wildcard's answer for a name that Consul has denied.
    pub fn answer_after_nxdomain(&self, route: &Route<'_>, qtype: u16) -> Option<FixedAnswer<'_>> {
        let answer = self.wildcard_answer(route, qtype)?;
        Some(self.without_hidden_cname(route, answer))
    }

    /// Whether the name has an override of any type.
    pub fn is_overridden(&self, route: &Route<'_>) -> bool {
        !self.overrides_of(route).is_empty()
    }

    /// Whether an override, a record, a zone or an alias lies at or below the name. NXDOMAIN would make a resolver
    /// give up on those too (RFC 8020).
    pub fn is_known_to_exist(&self, route: &Route<'_>, routes: &Routes) -> bool {
        self.exists(route)
            || routes.has_zone_below(route.name)
            || routes.has_zone_below(route.zone_spelling())
    }

    fn exists(&self, route: &Route<'_>) -> bool {
        self.recorded(route.spellings()).next().is_some()
            || !self.overrides.is_empty() && self.overrides.contains_key(&route.canonical()[..])
    }

    /// The closest name at or above this one that has NS records, in the client's spelling.
    pub fn delegation<'r>(&self, route: &'r Route<'_>, routes: &Routes) -> Option<&'r [u8]> {
        let has_ns = |sets: &[RecordSet]| sets.iter().any(|set| set.rtype() == FixedType::Ns);
        wire::suffixes(route.name).find(|name| {
            routes.route(name).is_ok_and(|route| {
                has_ns(self.overrides_of(&route))
                    || self
                        .recorded(route.spellings())
                        .any(|entry| has_ns(&entry.own))
            })
        })
    }

    /// The owner of the SOA record in a denial that the gateway writes, in the client's spelling. A resolver discards
    /// a denial whose SOA lies above the domain that it sends here, so the closest candidate is the safest.
    pub fn apex<'r>(&self, route: &'r Route<'_>, name_exists: bool) -> &'r [u8] {
        let mut apex = route.name;
        for name in route.lineage() {
            apex = name.client;
            if self.recorded(name).any(|entry| entry.claim().is_some()) {
                break;
            }
        }
        let is_root = apex.len() == 1;
        if is_root && name_exists {
            route.name
        } else {
            apex
        }
    }

    fn overrides_of(&self, route: &Route<'_>) -> &[RecordSet] {
        if self.overrides.is_empty() {
            return &[];
        }
        match self.overrides.get(&route.canonical()[..]) {
            Some(sets) => sets,
            None => &[],
        }
    }

    /// What `[[records]]` has for a name, in either spelling.
    fn recorded(&self, name: Spellings<'_>) -> impl Iterator<Item = &RecordedName> {
        [self.records.get(name.client), self.records.get(name.zone)]
            .into_iter()
            .flatten()
    }

    /// The answer from the name's own sets or its wildcard's, as `sets_of` picks. The client's spelling comes first.
    fn record_answer(
        &self,
        name: Spellings<'_>,
        sets_of: impl Fn(&RecordedName) -> &Vec<RecordSet>,
        qtype: u16,
    ) -> Option<FixedAnswer<'_>> {
        let answer_in = |spelling: &[u8], in_zone_spelling| {
            let sets = sets_of(self.records.get(spelling)?);
            let only_delegates = matches!(&sets[..], [set] if set.rtype() == FixedType::Ns);
            if only_delegates && qtype != rtype::NS {
                return None;
            }
            answer_from(sets, FixedOrigin::Record, qtype, in_zone_spelling)
        };
        match answer_in(name.client, false) {
            None if name.zone != name.client => answer_in(name.zone, true),
            answer => answer,
        }
    }

    /// Only the closest ancestor that exists can give its wildcard (RFC 4592 section 3.3.1).
    fn wildcard_answer(&self, route: &Route<'_>, qtype: u16) -> Option<FixedAnswer<'_>> {
        let closest = route
            .lineage()
            .find(|&name| self.recorded(name).next().is_some())?;
        if closest.client == route.name {
            return None;
        }
        self.record_answer(closest, |entry| &entry.wildcard, qtype)
    }

    /// Outside the zones a name is refused, unless a wildcard or NS records make the gateway its authority.
    fn denial_outside_zones(&self, route: &Route<'_>) -> Option<FixedAnswer<'_>> {
        if let Some(set) = self.overrides_of(route).first() {
            return Some(no_data(FixedOrigin::Override, set));
        }
        let claim = route
            .lineage()
            .flat_map(|name| self.recorded(name))
            .find_map(RecordedName::claim)?;
        let denial = Denial {
            name_exists: self.exists(route),
            ..Denial::no_data(claim.ttl())
        };
        Some(FixedAnswer {
            origin: FixedOrigin::Record,
            content: FixedContent::Denial(denial),
        })
    }

    /// Turns a CNAME into NODATA if the name has an override. A resolver would keep a CNAME that it got for one type,
    /// and follow the CNAME past the override of another type.
    fn without_hidden_cname<'a>(
        &'a self,
        route: &Route<'_>,
        answer: FixedAnswer<'a>,
    ) -> FixedAnswer<'a> {
        if let FixedContent::Records { set, .. } = answer.content
            && set.rtype() == FixedType::Cname
            && let Some(pinned) = self.overrides_of(route).first()
        {
            return no_data(FixedOrigin::Override, pinned);
        }
        answer
    }
}

impl RecordedName {
    /// A set that makes the gateway the authority for the names below this one.
    fn claim(&self) -> Option<&RecordSet> {
        let delegation = self.own.iter().find(|set| set.rtype() == FixedType::Ns);
        delegation.or(self.wildcard.first())
    }
}

/// The entry of a name, after making sure that it and each of its ancestors has one.
fn with_ancestors<'a, T: Default>(names: &'a mut HashMap<Box<[u8]>, T>, name: &[u8]) -> &'a mut T {
    for ancestor in wire::suffixes(name).skip(1) {
        if names.contains_key(ancestor) {
            break;
        }
        names.insert(ancestor.into(), T::default());
    }
    names.entry(name.into()).or_default()
}

/// For ANY one set is enough (RFC 8482 section 4.1).
fn set_for(sets: &[RecordSet], qtype: u16) -> Option<&RecordSet> {
    sets.iter().find(|set| {
        set.rtype().code() == qtype || set.rtype() == FixedType::Cname || qtype == rtype::ANY
    })
}

/// The set of this type, or else NODATA. `None` if there are no sets.
fn answer_from(
    sets: &[RecordSet],
    origin: FixedOrigin,
    qtype: u16,
    in_zone_spelling: bool,
) -> Option<FixedAnswer<'_>> {
    match set_for(sets, qtype) {
        Some(set) => Some(FixedAnswer {
            origin,
            content: FixedContent::Records {
                set,
                in_zone_spelling,
            },
        }),
        None => {
            let shortest = sets.iter().min_by_key(|set| set.ttl())?;
            Some(no_data(origin, shortest))
        }
    }
}

/// NODATA that lasts no longer than the set that is its cause.
fn no_data<'a>(origin: FixedOrigin, cause: &RecordSet) -> FixedAnswer<'a> {
    FixedAnswer {
        origin,
        content: FixedContent::Denial(Denial::no_data(cause.ttl())),
    }
}
