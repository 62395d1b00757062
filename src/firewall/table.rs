//! A table as typed values, and the batches that install and remove it.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use ipnet::IpNet;
use nftables::{
    batch::Batch,
    schema::{self, NfCmd, NfListObject, SetFlag, SetType, SetTypeValue},
    stmt::{Counter, Statement},
    types::{NfChainPolicy, NfChainType, NfFamily, NfHook},
};
use serde_json::{Value as Json, json};

use super::terms::{self, IpFamily, RuleTerm, Value};

pub const NAME: &str = "dnsgate";
/// nft's own default.
pub(super) const DYNAMIC_SET_SIZE: u32 = 65_535;

/// What a transaction expects under our name. It fails on finding anything else, such as a bypass just installed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Expected {
    Anything,
    Nothing,
    /// The kernel gives each new table a new handle.
    Handle(u32),
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct NftTable {
    pub(super) sets: BTreeMap<String, Set>,
    pub(super) chains: Vec<(Chain, Vec<Rule>)>,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) struct Set {
    pub kind: SetType,
    pub elements: Vec<Value>,
    /// In seconds, for a set that the rules fill.
    pub timeout: Option<u32>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Chain {
    pub name: &'static str,
    pub kind: NfChainType,
    pub hook: NfHook,
    pub priority: i32,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) struct Rule {
    pub terms: Vec<RuleTerm>,
    pub comment: &'static str,
}

impl NftTable {
    pub(super) fn add(&mut self, chain: Chain, terms: Vec<RuleTerm>, comment: &'static str) {
        let rule = Rule { terms, comment };
        match self.chains.iter_mut().find(|(known, _)| *known == chain) {
            Some((_, rules)) if rules.contains(&rule) => {}
            Some((_, rules)) => rules.push(rule),
            None => self.chains.push((chain, vec![rule])),
        }
    }

    /// Declares a set of the `networks` that are in `family`, and returns a reference to it.
    pub(super) fn set(&mut self, stem: &str, family: IpFamily, networks: &[IpNet]) -> Value {
        let name = format!("{stem}_{}", family.name);
        // nft refuses intervals that overlap.
        let disjoint = IpNet::aggregate(&networks.to_vec()).into_iter();
        let elements = disjoint
            .filter(|net| IpFamily::of(net.addr()) == family)
            .map(terms::network)
            .collect();
        self.sets.insert(
            name.clone(),
            Set {
                kind: address_type(family),
                elements,
                timeout: None,
            },
        );
        terms::word(format_args!("@{name}"))
    }

    /// Declares a set of addresses that the rules fill, and returns its name.
    pub(super) fn dynamic_set(
        &mut self,
        stem: &str,
        family: IpFamily,
        timeout: Duration,
    ) -> String {
        let name = format!("{stem}_{}", family.name);
        let timeout = Some(timeout.as_secs() as u32);
        self.sets.insert(
            name.clone(),
            Set {
                kind: address_type(family),
                elements: Vec::new(),
                timeout,
            },
        );
        name
    }

    /// The names of the counters that the rules use.
    pub(super) fn counters(&self) -> BTreeSet<&str> {
        let terms = self
            .chains
            .iter()
            .flat_map(|(_, rules)| rules)
            .flat_map(|rule| &rule.terms);
        let names = terms.filter_map(|term| match term {
            Statement::Counter(Counter::Named(name)) => Some(name.as_ref()),
            _ => None,
        });
        names.collect()
    }

    /// One transaction that puts this table in the place of the expected one, as input for `nft --json`.
    pub fn replacement(&self, old: Expected) -> Json {
        let family = NfFamily::INet;
        let mut batch = removal_batch(old);
        batch.add_cmd(match old {
            Expected::Nothing => NfCmd::Create(table_object(None)),
            _ => NfCmd::Add(table_object(None)),
        });
        for name in self.counters() {
            let counter = schema::Counter {
                family,
                table: NAME.into(),
                name: name.into(),
                handle: None,
                packets: Some(0),
                bytes: Some(0),
            };
            batch.add(NfListObject::Counter(counter));
        }
        for (name, set) in &self.sets {
            let (flag, size) = match set.timeout {
                Some(_) => (SetFlag::Timeout, Some(DYNAMIC_SET_SIZE)),
                None => (SetFlag::Interval, None),
            };
            let elements = if set.elements.is_empty() {
                None
            } else {
                Some(set.elements.clone().into())
            };
            batch.add(NfListObject::Set(Box::new(schema::Set {
                family,
                table: NAME.into(),
                name: name.into(),
                set_type: SetTypeValue::Single(set.kind),
                flags: Some([flag].into()),
                timeout: set.timeout,
                size,
                elem: elements,
                ..Default::default()
            })));
        }
        for (chain, rules) in &self.chains {
            batch.add(NfListObject::Chain(schema::Chain {
                family,
                table: NAME.into(),
                name: chain.name.into(),
                _type: Some(chain.kind),
                hook: Some(chain.hook),
                prio: Some(chain.priority),
                policy: Some(NfChainPolicy::Accept),
                ..Default::default()
            }));
            for rule in rules {
                batch.add(NfListObject::Rule(schema::Rule {
                    family,
                    table: NAME.into(),
                    chain: chain.name.into(),
                    expr: rule.terms.clone().into(),
                    comment: Some(rule.comment.into()),
                    ..Default::default()
                }));
            }
        }
        encode(batch)
    }

    pub fn removal(old: Expected) -> Json {
        encode(removal_batch(old))
    }
}

fn address_type(family: IpFamily) -> SetType {
    if family == IpFamily::IPV4 {
        SetType::Ipv4Addr
    } else {
        SetType::Ipv6Addr
    }
}

fn table_object<'a>(handle: Option<u32>) -> NfListObject<'a> {
    NfListObject::Table(schema::Table {
        family: NfFamily::INet,
        name: NAME.into(),
        handle,
    })
}

fn removal_batch<'a>(old: Expected) -> Batch<'a> {
    let mut batch = Batch::new();
    if let Expected::Handle(handle) = old {
        batch.delete(table_object(Some(handle)));
    }
    // Adding and then deleting removes a table that may not exist; nft 1.0.6 lacks `destroy`. The pair must follow a
    // deletion by handle too, or nft would keep the old table in its cache and give the new table's sets other flags.
    if old != Expected::Nothing {
        batch.add(table_object(None));
        batch.delete(table_object(None));
    }
    batch
}

fn encode(batch: Batch) -> Json {
    let mut document = json!(batch.to_nftables());
    // The crate always writes a table's name, and nft then ignores the handle.
    if let Some(Json::Object(deleted)) = document.pointer_mut("/nftables/0/delete/table")
        && deleted.contains_key("handle")
    {
        deleted.remove("name");
    }
    for command in document["nftables"].as_array_mut().into_iter().flatten() {
        let Some(Json::Array(statements)) = command.pointer_mut("/add/rule/expr") else {
            continue;
        };
        for statement in statements {
            // The crate writes this statement as a bare string, which nft refuses.
            if *statement == "notrack" {
                *statement = json!({"notrack": null});
            }
        }
    }
    document
}
