//! Follows a packet through chains and jumps.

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
pub struct Origin<'a> {
    pub chain: &'a str,
    /// `None` for the chain's policy.
    pub handle: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict<'a> {
    Accept,
    Drop(Origin<'a>),
    /// A new destination. `None` stands for a part that cannot be told.
    Divert {
        origin: Origin<'a>,
        address: Option<IpAddr>,
        port: Option<u16>,
    },
    /// Back to the chain that jumped here, or to the policy.
    Return,
    /// On to the next rule.
    Continue,
}

/// Every way that something can end.
type Verdicts<'a> = BTreeSet<Verdict<'a>>;

pub struct Walk<'a, 'p> {
    table: &'a ForeignTable,
    conditions: Conditions<'a, 'p>,
    /// Each chain is walked once, however many rules lead to it.
    walked: HashMap<&'a str, Verdicts<'a>>,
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

    pub fn base_chain(mut self, chain: &'a Json) -> Verdicts<'a> {
        let name = chain["name"].as_str().unwrap_or_default();
        let policy = if chain["policy"] == "drop" {
            Verdict::Drop(Origin {
                chain: name,
                handle: None,
            })
        } else {
            Verdict::Accept
        };
        replace(self.chain(name), Verdict::Return, policy)
    }

    fn chain(&mut self, name: &'a str) -> Verdicts<'a> {
        if let Some(known) = self.walked.get(name) {
            return known.clone();
        }
        // The kernel refuses loops and deep nesting. This entry ends one all the same.
        self.walked.insert(name, [Verdict::Return].into());
        let mut verdicts = Verdicts::from([Verdict::Continue]);
        for rule in self.table.rules.get(name).into_iter().flatten() {
            if !verdicts.remove(&Verdict::Continue) {
                break;
            }
            let origin = Origin {
                chain: name,
                handle: rule["handle"].as_u64(),
            };
            verdicts.extend(self.rule(rule, origin));
        }
        let verdicts = replace(verdicts, Verdict::Continue, Verdict::Return);
        self.walked.insert(name, verdicts.clone());
        verdicts
    }

    fn rule(&mut self, rule: &'a Json, origin: Origin<'a>) -> Verdicts<'a> {
        let mut verdicts = Verdicts::new();
        for (kind, body) in rule["expr"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(tagged)
        {
            if let Some(ends) = self.verdict(kind, body, origin) {
                return &verdicts | &ends;
            }
            match self.conditions.passes(kind, body) {
                Some(true) => {}
                Some(false) => break,
                None => {
                    verdicts.insert(Verdict::Continue);
                }
            }
        }
        verdicts.insert(Verdict::Continue);
        verdicts
    }

    /// `None` for a statement that does not end its rule.
    fn verdict(&mut self, kind: &str, body: &'a Json, origin: Origin<'a>) -> Option<Verdicts<'a>> {
        // iptables keeps its own targets opaque, but for the name.
        let kind = if kind == "xt" && body["type"] == "target" {
            body["name"].as_str()?
        } else {
            kind
        };
        let asked = self.conditions.packet.destination;
        let verdict = match kind {
            "accept" | "snat" | "masquerade" | "SNAT" | "MASQUERADE" => Verdict::Accept,
            "drop" | "reject" | "REJECT" => Verdict::Drop(origin),
            "redirect" | "dnat" => Verdict::Divert {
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
            "REDIRECT" => Verdict::Divert {
                origin,
                address: Some(asked.ip()),
                port: None,
            },
            "DNAT" => Verdict::Divert {
                origin,
                address: None,
                port: None,
            },
            "return" => Verdict::Return,
            "continue" => Verdict::Continue,
            "queue" | "NFQUEUE" => return Some([Verdict::Accept, Verdict::Drop(origin)].into()),
            "goto" => return Some(self.chain(body["target"].as_str()?)),
            "jump" => {
                return Some(replace(
                    self.chain(body["target"].as_str()?),
                    Verdict::Return,
                    Verdict::Continue,
                ));
            }
            "vmap" => return Some(self.verdict_map(body, origin)),
            _ => return None,
        };
        Some([verdict].into())
    }

    fn verdict_map(&mut self, map: &'a Json, origin: Origin<'a>) -> Verdicts<'a> {
        let mut verdicts = Verdicts::new();
        for entry in self.conditions.elements(&map["data"]).unwrap_or_default() {
            let is_chosen = self.conditions.equals(&map["key"], &entry[0]);
            if is_chosen != Some(false) {
                let ends =
                    tagged(&entry[1]).and_then(|(kind, body)| self.verdict(kind, body, origin));
                verdicts.extend(ends.unwrap_or_else(|| [Verdict::Continue].into()));
            }
            if is_chosen == Some(true) {
                return verdicts;
            }
        }
        verdicts.insert(Verdict::Continue);
        verdicts
    }
}

fn replace<'a>(mut verdicts: Verdicts<'a>, old: Verdict<'a>, new: Verdict<'a>) -> Verdicts<'a> {
    if verdicts.remove(&old) {
        verdicts.insert(new);
    }
    verdicts
}
