//! Works out what someone else's nftables table would do to a packet, without sending one.
//!
//! A condition that cannot be judged is followed both ways, so the answer is never, possibly or certainly.

mod condition;
mod packet;
mod walk;

use std::{collections::HashMap, fmt};

pub use packet::Packet;
use serde_json::Value as Json;
use walk::{Verdict, Walk};

use super::finding::shell_word;

#[derive(Debug, Clone, PartialEq)]
pub enum Fate {
    Never,
    Possible(Place),
    Certain(Place),
}

/// A rule, or a chain's policy.
#[derive(Debug, Clone, PartialEq)]
pub struct Place {
    family: String,
    table: String,
    chain: String,
    handle: Option<u64>,
    pub is_outbound: bool,
}

impl Place {
    fn path(&self) -> String {
        format!("{} {} {}", self.family, shell_word(&self.table), shell_word(&self.chain))
    }

    pub fn insertion(&self, rule: &str) -> String {
        format!("sudo nft insert rule {} '{rule}'", self.path())
    }

    pub fn removal(&self) -> String {
        format!("sudo nft delete rule {} handle {}", self.path(), self.handle.unwrap_or_default())
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.handle {
            Some(handle) => write!(f, "the rule with handle {handle}")?,
            None => f.write_str("the drop policy")?,
        }
        write!(f, " in chain {} of table {} {}", self.chain, self.family, self.table)
    }
}

pub struct ForeignTable {
    pub family: String,
    pub name: String,
    is_readable: bool,
    /// The chains that are attached to a hook; none in a dormant table.
    base_chains: Vec<Json>,
    rules: HashMap<String, Vec<Json>>,
    /// The elements of each named set and map.
    sets: HashMap<String, Json>,
}

impl ForeignTable {
    pub fn new(family: String, name: String, objects: Vec<Json>) -> Self {
        let is_dormant = objects.iter().any(|object| object["table"]["flags"].to_string().contains("\"dormant\""));
        let is_readable = !objects.is_empty();
        let (mut base_chains, mut rules, mut sets) = (Vec::new(), HashMap::<_, Vec<_>>::new(), HashMap::new());
        let text = |value: &Json| value.as_str().unwrap_or_default().to_owned();
        for object in objects {
            let Json::Object(object) = object else { continue };
            for (kind, body) in object {
                match kind.as_str() {
                    "chain" if body["hook"].is_string() && !is_dormant => base_chains.push(body),
                    "rule" => rules.entry(text(&body["chain"])).or_default().push(body),
                    "set" | "map" => drop(sets.insert(text(&body["name"]), body["elem"].clone())),
                    _ => {}
                }
            }
        }
        Self { family, name, is_readable, base_chains, rules, sets }
    }

    pub fn is_readable(&self) -> bool {
        self.is_readable
    }

    /// Whether it is known to act on no packet, as after `nft flush table`.
    pub fn is_inert(&self) -> bool {
        self.is_readable && (self.base_chains.is_empty() || self.rules.is_empty())
    }

    pub fn listing_command(&self) -> String {
        format!("sudo nft -a list table {} {}", self.family, shell_word(&self.name))
    }

    /// Whether some packet of the exchange that `opening` begins is dropped, on its way in or out.
    pub fn obstacle(&self, opening: &Packet) -> Fate {
        let is_drop = |verdict: &Verdict| matches!(verdict, Verdict::Drop(_));
        worst(opening.exchange().iter().flat_map(|packet| self.fates("filter", packet, is_drop)))
    }

    /// Whether one of the packets is redirected.
    pub fn diversion<'p>(&self, packets: impl Iterator<Item = &'p Packet>) -> Fate {
        worst(packets.flat_map(|packet| self.fates("nat", packet, |verdict| matches!(verdict, Verdict::Divert(_)))))
    }

    /// For each base chain that the packet meets, whether it ends in a verdict that is `sought`.
    fn fates(&self, kind: &str, packet: &Packet, sought: fn(&Verdict) -> bool) -> Vec<Fate> {
        if self.family != "inet" && self.family != packet.network_header() {
            return Vec::new();
        }
        let hooks = if packet.is_outbound { ["output", "postrouting"] } else { ["prerouting", "input"] };
        let chains = self.base_chains.iter().filter(|it| it["type"] == kind && hooks.iter().any(|&h| it["hook"] == h));
        let fate = |chain: &Json| {
            let seen = packet.as_seen_at(chain["hook"] == "prerouting", chain["prio"].as_i64().unwrap_or_default());
            let verdicts = Walk::new(self, &seen).base_chain(chain);
            let Some(Verdict::Drop((chain, handle)) | Verdict::Divert((chain, handle))) =
                verdicts.iter().find(|verdict| sought(verdict))
            else {
                return Fate::Never;
            };
            let (family, table, chain) = (self.family.clone(), self.name.clone(), (*chain).to_owned());
            let place = Place { family, table, chain, handle: *handle, is_outbound: packet.is_outbound };
            if verdicts.iter().all(sought) { Fate::Certain(place) } else { Fate::Possible(place) }
        };
        chains.map(fate).collect()
    }
}

impl fmt::Display for ForeignTable {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "table {} {}", self.family, self.name)
    }
}

fn worst(fates: impl Iterator<Item = Fate>) -> Fate {
    let rank = |fate: &Fate| match fate {
        Fate::Certain(_) => 0,
        Fate::Possible(_) => 1,
        Fate::Never => 2,
    };
    fates.min_by_key(rank).unwrap_or(Fate::Never)
}
