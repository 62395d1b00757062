//! The names that the gateway answers by itself: `[[records]]`, and the operator's overrides.

use foldhash::HashMap;

use super::{FixedType, RecordSet};
use crate::wire::rtype;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FixedOrigin {
    Record,
    Override,
}

/// All that one name has, with one set for each type.
#[derive(Debug, Clone, PartialEq)]
pub struct FixedName {
    pub origin: FixedOrigin,
    pub sets: Vec<RecordSet>,
}

impl FixedName {
    /// The set that answers this type. For ANY one set is enough (RFC 8482 section 4.1).
    pub fn set_for(&self, qtype: u16) -> Option<&RecordSet> {
        let answers =
            |set: FixedType| set.code() == qtype || set == FixedType::Cname || qtype == rtype::ANY;
        self.sets.iter().find(|set| answers(set.rtype()))
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct FixedRecords {
    /// By the name's wire form.
    names: HashMap<Box<[u8]>, FixedName>,
}

impl FixedRecords {
    pub fn new(records: impl IntoIterator<Item = RecordSet>) -> Self {
        let mut fixed = Self::default();
        records
            .into_iter()
            .for_each(|set| fixed.insert(set, FixedOrigin::Record));
        fixed
    }

    /// An override hides every configured record of its name, so that no type leads to the old target.
    pub fn add_overrides(&mut self, overrides: impl IntoIterator<Item = RecordSet>) {
        overrides
            .into_iter()
            .for_each(|set| self.insert(set, FixedOrigin::Override));
    }

    fn insert(&mut self, set: RecordSet, origin: FixedOrigin) {
        let name = self
            .names
            .entry(set.name().wire().into())
            .or_insert(FixedName {
                origin,
                sets: Vec::new(),
            });
        if name.origin != origin {
            *name = FixedName {
                origin,
                sets: Vec::new(),
            };
        }
        match name
            .sets
            .iter_mut()
            .find(|earlier| earlier.rtype() == set.rtype())
        {
            // Sets that cannot be joined were refused when they were written.
            Some(earlier) => drop(earlier.extend(&set)),
            None => name.sets.push(set),
        }
    }

    /// Whether a zone's allow list covers the fixed names inside it. The root's would hide them all.
    pub fn are_guarded_by(zone: &super::DomainName) -> bool {
        !zone.is_root()
    }

    pub fn is_empty(&self) -> bool {
        self.names.is_empty()
    }

    /// `name` is in wire form and lower case.
    pub fn get(&self, name: &[u8]) -> Option<&FixedName> {
        self.names.get(name)
    }
}
