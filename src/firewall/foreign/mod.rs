//! Works out what someone else's nftables table would do to a packet, without sending one.
//!
//! A condition that cannot be judged is followed both ways, so the answer is never, possibly or certainly.

mod condition;
mod packet;
mod walk;

use std::{collections::HashMap, fmt};

pub use packet::{Packet, address_in, neighbour_of};
use serde_json::Value as Json;
use walk::{RuleId, RuleVerdict, Walk};

use crate::host::LocalAddresses;

/// Whether a chain drops a packet, and where.
#[derive(Debug, Clone, PartialEq)]
pub enum Fate {
    Never,
    Possible(RulePlace),
    Certain(RulePlace),
}

/// A rule that gives a packet another destination.
#[derive(Debug, Clone, PartialEq)]
pub struct Diversion {
    pub place: RulePlace,
    pub target: NatTarget,
    pub is_certain: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum NatTarget {
    /// Another port of this host. nft does not show which in a rule that iptables made.
    OwnPort(Option<u16>),
    /// A container or another host, or a place that cannot be told.
    Elsewhere,
}

/// A rule, or a chain's policy.
#[derive(Debug, Clone, PartialEq)]
pub struct RulePlace {
    pub family: String,
    pub table: String,
    pub chain: String,
    /// `None` for the policy.
    pub handle: Option<u64>,
    pub is_outbound: bool,
    /// The server's port, as packets have it there.
    pub port: u16,
    /// Whether the table is iptables-nft's, which gives up on a table once nft has added a rule to it.
    pub is_iptables: bool,
}

impl RulePlace {
    /// Whether this is where Docker publishes a container's ports, with iptables or with nftables.
    pub fn is_dockers(&self) -> bool {
        self.chain == "DOCKER" || self.table.starts_with("docker")
    }
}

impl fmt::Display for RulePlace {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.handle {
            Some(handle) => write!(f, "the rule with handle {handle}")?,
            None => f.write_str("the drop policy")?,
        }
        write!(
            f,
            " in chain {} of table {} {}",
            self.chain, self.family, self.table
        )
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
        let is_dormant = objects
            .iter()
            .any(|object| object["table"]["flags"].to_string().contains("\"dormant\""));
        let is_readable = !objects.is_empty();
        let mut base_chains = Vec::new();
        let mut rules: HashMap<String, Vec<Json>> = HashMap::new();
        let mut sets = HashMap::new();
        let text = |value: &Json| value.as_str().unwrap_or_default().to_owned();
        for object in objects {
            let Json::Object(object) = object else {
                continue;
            };
            for (kind, body) in object {
                match kind.as_str() {
                    "chain" if body["hook"].is_string() && !is_dormant => base_chains.push(body),
                    "rule" => rules.entry(text(&body["chain"])).or_default().push(body),
                    "set" | "map" => {
                        sets.insert(text(&body["name"]), body["elem"].clone());
                    }
                    _ => {}
                }
            }
        }
        Self {
            family,
            name,
            is_readable,
            base_chains,
            rules,
            sets,
        }
    }

    pub fn is_readable(&self) -> bool {
        self.is_readable
    }

    /// Whether the table is known to act on no packet, as after `nft flush table`.
    pub fn is_inert(&self) -> bool {
        self.is_readable && (self.base_chains.is_empty() || self.rules.is_empty())
    }

    /// For each packet of the exchange that `opening` begins, and each base chain on its way, whether it is dropped.
    pub fn fates(&self, opening: &Packet) -> Vec<Fate> {
        let mut fates = Vec::new();
        for packet in opening.exchange() {
            for chain in self.chains_met("filter", &packet) {
                let hook = chain["hook"].as_str().unwrap_or_default();
                let seen = packet.as_seen_at(hook, chain["prio"].as_i64().unwrap_or_default());
                fates.push(self.fate_in(chain, &seen));
            }
        }
        fates
    }

    fn fate_in(&self, base_chain: &Json, packet: &Packet) -> Fate {
        let verdicts = Walk::new(self, packet).base_chain(base_chain);
        let mut drops = Vec::new();
        for verdict in &verdicts {
            if let RuleVerdict::Drop(origin) = verdict {
                drops.push(*origin);
            }
        }
        let Some(&first) = drops.first() else {
            return Fate::Never;
        };
        let place = self.place(base_chain, first, packet);
        if drops.len() == verdicts.len() {
            Fate::Certain(place)
        } else {
            Fate::Possible(place)
        }
    }

    /// Whether the table is certain to drop some packet of the exchange.
    pub fn drops(&self, opening: &Packet) -> bool {
        let fates = self.fates(opening);
        fates.iter().any(|fate| matches!(fate, Fate::Certain(_)))
    }

    /// A rule that may drop this query while it is tracked, and never when it is not.
    pub fn drop_evaded_by_notrack(&self, query: &Packet) -> Option<RulePlace> {
        let untracked = query.untracked();
        for chain in self.chains_met("filter", query) {
            let if_untracked = Walk::new(self, &untracked).base_chain(chain);
            for verdict in Walk::new(self, query).base_chain(chain) {
                if let RuleVerdict::Drop(origin) = verdict
                    && !if_untracked.contains(&verdict)
                {
                    return Some(self.place(chain, origin, query));
                }
            }
        }
        None
    }

    /// The rules that may take a query away from its port on this host.
    pub fn diversions(&self, query: &Packet, local: &LocalAddresses) -> Vec<Diversion> {
        let mut diversions = Vec::new();
        for chain in self.chains_met("nat", query) {
            let verdicts = Walk::new(self, query).base_chain(chain);
            for &verdict in &verdicts {
                let RuleVerdict::Divert {
                    origin,
                    address,
                    port,
                } = verdict
                else {
                    continue;
                };
                let asked = query.destination;
                let stays_here = address.is_some_and(|ip| ip == asked.ip() || local.contains(ip));
                let target = if !stays_here {
                    NatTarget::Elsewhere
                } else if port != Some(asked.port()) {
                    NatTarget::OwnPort(port)
                } else {
                    continue;
                };
                diversions.push(Diversion {
                    place: self.place(chain, origin, query),
                    target,
                    is_certain: verdicts.len() == 1,
                });
            }
        }
        diversions
    }

    /// The base chains of this kind on the packet's way.
    fn chains_met(&self, kind: &str, packet: &Packet) -> Vec<&Json> {
        if self.family != "inet" && self.family != packet.network_header() {
            return Vec::new();
        }
        let hooks = if packet.is_outbound {
            ["output", "postrouting"]
        } else {
            ["prerouting", "input"]
        };
        let is_met = |chain: &&Json| {
            chain["type"] == kind && hooks.iter().any(|&hook| chain["hook"] == hook)
        };
        self.base_chains.iter().filter(is_met).collect()
    }

    fn place(&self, base_chain: &Json, origin: RuleId, packet: &Packet) -> RulePlace {
        let hook = base_chain["hook"].as_str().unwrap_or_default();
        RulePlace {
            family: self.family.clone(),
            table: self.name.clone(),
            chain: origin.chain.to_owned(),
            handle: origin.handle,
            is_outbound: packet.is_outbound,
            port: packet.port(),
            is_iptables: self.family != "inet"
                && ["filter", "mangle", "raw", "security"].contains(&self.name.as_str())
                && base_chain["name"] == hook.to_uppercase(),
        }
    }
}

impl fmt::Display for ForeignTable {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "table {} {}", self.family, self.name)
    }
}
