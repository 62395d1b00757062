//! What the kernel holds under our table's name.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value as Json;

use super::{
    Expected, Table, TableCounter,
    plan::{BYPASS_CHAIN, HANDOVER_CHAIN},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Serving,
    Handover,
    Bypass,
}

/// Kept as plain JSON, since an edit may add anything, including what the nftables crate cannot express.
#[derive(Debug, Clone, Default)]
pub struct Listing {
    /// nft's version, on which the form of a listing depends.
    pub(super) version: Json,
    handle: Option<u32>,
    /// Without handles, counter values and what the rules put in sets, so that equal tables compare equal.
    pub(super) objects: Vec<Json>,
    pub counters: BTreeMap<String, TableCounter>,
}

impl From<Option<&Listing>> for Expected {
    fn from(found: Option<&Listing>) -> Self {
        found.map_or(Self::Nothing, |listing| {
            listing.handle.map_or(Self::Anything, Self::Handle)
        })
    }
}

impl Listing {
    pub(super) fn new(objects: Vec<Json>) -> Self {
        let mut listing = Self::default();
        for mut object in objects {
            if let Some(version) = object.get("metainfo") {
                listing.version = version.clone();
                continue;
            }
            listing.handle = listing
                .handle
                .or(u32::deserialize(&object["table"]["handle"]).ok());
            if let Some(counter) = object.get_mut("counter") {
                let name = counter["name"].as_str().unwrap_or_default().to_owned();
                listing.counters.insert(
                    name.clone(),
                    TableCounter::deserialize(&*counter).unwrap_or_default(),
                );
                *counter = name.into();
            }
            let set = object.get_mut("set").and_then(Json::as_object_mut);
            if let Some(set) = set.filter(|set| set.contains_key("timeout")) {
                set.retain(|key, _| key != "elem" && key != "count");
            }
            for body in object
                .as_object_mut()
                .into_iter()
                .flat_map(|object| object.values_mut())
            {
                body.as_object_mut().map(|body| body.remove("handle"));
            }
            listing.objects.push(object);
        }
        listing
    }

    pub fn mode(&self) -> Mode {
        let has_rules = |chain| {
            self.objects
                .iter()
                .any(|object| object["rule"]["chain"] == chain)
        };
        if has_rules(BYPASS_CHAIN) {
            Mode::Bypass
        } else if has_rules(HANDOVER_CHAIN) {
            Mode::Handover
        } else {
            Mode::Serving
        }
    }

    /// Whether it has `table`'s chains and rules, going by names and comments. nft rewords the rules themselves.
    pub fn has_outline_of(&self, table: &Table) -> bool {
        let mut found: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for object in &self.objects {
            if let Some(name) = object["chain"]["name"].as_str() {
                found.entry(name).or_default();
            } else if let Some(chain) = object["rule"]["chain"].as_str() {
                found
                    .entry(chain)
                    .or_default()
                    .push(object["rule"]["comment"].as_str());
            }
        }
        let wanted = table.chains.iter();
        let wanted = wanted.map(|(chain, rules)| {
            (
                chain.name,
                rules.iter().map(|rule| Some(rule.comment)).collect(),
            )
        });
        !self.objects.is_empty() && found == wanted.collect()
    }
}
