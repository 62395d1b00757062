//! Follows a packet through chains and jumps.
//!
//! A rule or a chain yields the set of all verdicts that it may give. A condition that cannot be judged adds
//! `Continue` to its rule's set, and a chain goes on to its next rule for as long as `Continue` is in the set.

use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
};

use serde::Deserialize;
use serde_json::Value as Json;

use super::{
    ForeignTable, Packet,
    condition::{Conditions, tagged},
};

/// The rule that gave a verdict.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct RuleId<'a> {
    pub chain: &'a str,
    /// `None` for the chain's policy.
    pub handle: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum RuleVerdict<'a> {
    Accept,
    Drop(RuleId<'a>),
    /// A new destination. `None` stands for a part that cannot be told.
    Divert {
        origin: RuleId<'a>,
        address: Option<IpAddr>,
        port: Option<u16>,
    },
    /// Back to the chain that jumped here, or to the policy.
    Return,
    /// On to the next rule.
    Continue,
}

/// Every way that a rule or a chain can end.
type RuleVerdicts<'a> = BTreeSet<RuleVerdict<'a>>;

pub struct Walk<'a, 'p> {
    table: &'a ForeignTable,
    conditions: Conditions<'a, 'p>,
    /// Each chain is walked once, however many rules lead to it.
    walked: HashMap<&'a str, RuleVerdicts<'a>>,
}

impl<'a, 'p> Walk<'a, 'p> {
    pub fn new(table: &'a ForeignTable, packet: &'p Packet) -> Self {
        Self {
            table,
            conditions: Conditions {
                sets: &table.sets,
                packet,
            },
            walked: HashMap::new(),
        }
    }

    pub fn base_chain(mut self, chain: &'a Json) -> RuleVerdicts<'a> {
        let name = chain["name"].as_str().unwrap_or_default();
        let policy = if chain["policy"] == "drop" {
            RuleVerdict::Drop(RuleId {
                chain: name,
                handle: None,
            })
        } else {
            RuleVerdict::Accept
        };
        replace(self.chain(name), RuleVerdict::Return, policy)
    }

    fn chain(&mut self, name: &'a str) -> RuleVerdicts<'a> {
        if let Some(known) = self.walked.get(name) {
            return known.clone();
        }
        // The kernel refuses loops and deep nesting. This entry would end a loop all the same.
        self.walked.insert(name, [RuleVerdict::Return].into());
        let mut verdicts = RuleVerdicts::from([RuleVerdict::Continue]);
        for rule in self.table.rules.get(name).into_iter().flatten() {
            if !verdicts.remove(&RuleVerdict::Continue) {
                break;
            }
            let origin = RuleId {
                chain: name,
                handle: rule["handle"].as_u64(),
            };
            verdicts.extend(self.rule(rule, origin));
        }
        let verdicts = replace(verdicts, RuleVerdict::Continue, RuleVerdict::Return);
        self.walked.insert(name, verdicts.clone());
        verdicts
    }

    fn rule(&mut self, rule: &'a Json, origin: RuleId<'a>) -> RuleVerdicts<'a> {
        let mut verdicts = RuleVerdicts::new();
        let statements = rule["expr"].as_array().into_iter().flatten();
        for (kind, body) in statements.filter_map(tagged) {
            if let Some(ends) = self.verdict(kind, body, origin) {
                verdicts.extend(ends);
                return verdicts;
            }
            match self.conditions.passes(kind, body) {
                Some(true) => {}
                Some(false) => break,
                None => {
                    verdicts.insert(RuleVerdict::Continue);
                }
            }
        }
        verdicts.insert(RuleVerdict::Continue);
        verdicts
    }

    /// `None` for a statement that does not end its rule.
    fn verdict(
        &mut self,
        kind: &str,
        body: &'a Json,
        origin: RuleId<'a>,
    ) -> Option<RuleVerdicts<'a>> {
        // iptables keeps its own targets opaque, but for the name.
        let kind = if kind == "xt" && body["type"] == "target" {
            body["name"].as_str()?
        } else {
            kind
        };
        let asked = self.conditions.packet.destination;
        let verdict = match kind {
            "accept" | "snat" | "masquerade" | "SNAT" | "MASQUERADE" => RuleVerdict::Accept,
            "drop" | "reject" | "REJECT" => RuleVerdict::Drop(origin),
            "redirect" | "dnat" => RuleVerdict::Divert {
                origin,
                address: match &body["addr"] {
                    Json::Null => Some(asked.ip()),
                    address => IpAddr::deserialize(address).ok(),
                },
                port: match &body["port"] {
                    Json::Null => Some(asked.port()),
                    port => u16::deserialize(port).ok(),
                },
            },
            "REDIRECT" => RuleVerdict::Divert {
                origin,
                address: Some(asked.ip()),
                port: None,
            },
            "DNAT" => RuleVerdict::Divert {
                origin,
                address: None,
                port: None,
            },
            "return" => RuleVerdict::Return,
            "continue" => RuleVerdict::Continue,
            "queue" | "NFQUEUE" => {
                return Some([RuleVerdict::Accept, RuleVerdict::Drop(origin)].into());
            }
            "goto" => return Some(self.chain(body["target"].as_str()?)),
            "jump" => {
                return Some(replace(
                    self.chain(body["target"].as_str()?),
                    RuleVerdict::Return,
                    RuleVerdict::Continue,
                ));
            }
            "vmap" => return Some(self.verdict_map(body, origin)),
            _ => return None,
        };
        Some([verdict].into())
    }

    fn verdict_map(&mut self, map: &'a Json, origin: RuleId<'a>) -> RuleVerdicts<'a> {
        let mut verdicts = RuleVerdicts::new();
        for entry in self.conditions.elements(&map["data"]).unwrap_or_default() {
            let is_chosen = self.conditions.equals(&map["key"], &entry[0]);
            if is_chosen != Some(false) {
                if let Some((kind, body)) = tagged(&entry[1])
                    && let Some(ends) = self.verdict(kind, body, origin)
                {
                    verdicts.extend(ends);
                } else {
                    verdicts.insert(RuleVerdict::Continue);
                }
            }
            if is_chosen == Some(true) {
                return verdicts;
            }
        }
        verdicts.insert(RuleVerdict::Continue);
        verdicts
    }
}

fn replace<'a>(
    mut verdicts: RuleVerdicts<'a>,
    old: RuleVerdict<'a>,
    new: RuleVerdict<'a>,
) -> RuleVerdicts<'a> {
    if verdicts.remove(&old) {
        verdicts.insert(new);
    }
    verdicts
}
