//! What the kernel holds under our table's name.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use super::{
    Expected, NftTable,
    plan::{BYPASS, HANDOVER_PIN, INBOUND, OVERRIDE, REDIRECT},
    table::Chain,
};
use crate::host::DNS_PORT;

/// Which kind of table is installed. A standby or leaving table counts as `Serving`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TableMode {
    Serving,
    Handover,
    Bypass,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableCounter {
    pub packets: u64,
    pub bytes: u64,
}

/// Our table as nft lists it. It stays plain JSON, since an edit may add what the nftables crate cannot express.
#[derive(Debug, Clone, Default)]
pub struct TableListing {
    /// nft's version, on which the form of a listing depends.
    pub(super) version: Json,
    handle: Option<u32>,
    /// Handles, counter values and what the rules put in sets are left out, so that equal tables compare equal.
    pub(super) objects: Vec<Json>,
    pub(super) counters: BTreeMap<String, TableCounter>,
}

impl From<Option<&TableListing>> for Expected {
    fn from(found: Option<&TableListing>) -> Self {
        let Some(listing) = found else {
            return Self::Nothing;
        };
        match listing.handle {
            Some(handle) => Self::Handle(handle),
            None => Self::Anything,
        }
    }
}

impl TableListing {
    pub(super) fn new(objects: Vec<Json>) -> Self {
        let mut listing = Self::default();
        for mut object in objects {
            let Some((kind, body)) = object.as_object_mut().and_then(|o| o.iter_mut().next())
            else {
                continue;
            };
            match kind.as_str() {
                "metainfo" => {
                    listing.version = body.take();
                    continue;
                }
                "table" => listing.handle = u32::deserialize(&body["handle"]).ok(),
                "counter" => {
                    let name = body["name"].as_str().unwrap_or_default().to_owned();
                    let counter = TableCounter::deserialize(&*body).unwrap_or_default();
                    listing.counters.insert(name.clone(), counter);
                    *body = name.into();
                }
                _ => {}
            }
            if let Some(fields) = body.as_object_mut() {
                fields.remove("handle");
                if kind == "set" && fields.contains_key("timeout") {
                    fields.remove("elem");
                    fields.remove("count");
                }
            }
            listing.objects.push(object);
        }
        listing
    }

    pub fn mode(&self) -> TableMode {
        if self.has_rules_in(BYPASS[0]) {
            TableMode::Bypass
        } else if self.has_rules_in(HANDOVER_PIN) {
            TableMode::Handover
        } else {
            TableMode::Serving
        }
    }

    /// Whether queries to port 53 skip connection tracking, and with it every table's NAT.
    pub fn untracks_dns_port(&self) -> bool {
        self.rules_in(INBOUND).any(|rule| {
            let Some(terms) = rule["expr"].as_array() else {
                return false;
            };
            terms.iter().any(|term| term.get("notrack").is_some())
                && terms.iter().any(|term| term["match"]["right"] == DNS_PORT)
        })
    }

    /// Whether port 53 goes to a listener on another port.
    pub fn redirects(&self) -> bool {
        self.has_rules_in(REDIRECT[0])
    }

    /// Whether the table has the chain that overrides a redirect to another port of this host.
    pub fn overrides(&self) -> bool {
        self.has_rules_in(OVERRIDE)
    }

    /// Whether the gateway gets port 53 even where another table redirects it.
    pub fn takes_traffic(&self) -> bool {
        self.untracks_dns_port()
            || self.redirects()
            || self.overrides()
            || self.mode() == TableMode::Handover
    }

    pub(super) fn has_nat(&self) -> bool {
        let mut objects = self.objects.iter();
        objects.any(|object| object["chain"]["type"] == "nat")
    }

    fn has_rules_in(&self, chain: Chain) -> bool {
        self.rules_in(chain).next().is_some()
    }

    fn rules_in(&self, chain: Chain) -> impl Iterator<Item = &Json> {
        let rules = self.objects.iter().map(|object| &object["rule"]);
        rules.filter(move |rule| rule["chain"] == chain.name)
    }

    /// Whether the listing has `table`'s chains and rules. nft rewords rules, so only names and comments are compared.
    pub fn has_outline_of(&self, table: &NftTable) -> bool {
        let mut found: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for object in &self.objects {
            if let Some(name) = object["chain"]["name"].as_str() {
                found.entry(name).or_default();
            } else if let Some(chain) = object["rule"]["chain"].as_str() {
                let comment = object["rule"]["comment"].as_str();
                found.entry(chain).or_default().push(comment);
            }
        }
        let mut wanted = BTreeMap::new();
        for (chain, rules) in &table.chains {
            let comments = rules.iter().map(|rule| Some(rule.comment));
            wanted.insert(chain.name, comments.collect());
        }
        !self.objects.is_empty() && found == wanted
    }
}
