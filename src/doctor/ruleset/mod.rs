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

impl Fate {
    pub fn is_certain(&self) -> bool {
        matches!(self, Self::Certain(_))
    }
}

/// A rule, or a chain's policy.
#[derive(Debug, Clone, PartialEq)]
pub struct Place {
    family: String,
    table: String,
    chain: String,
    handle: Option<u64>,
    is_outbound: bool,
    /// The server's, as packets have it there.
    port: u16,
    /// iptables-nft gives up on a table of its own once nft has added a rule to it.
    is_iptables: bool,
}

impl Place {
    fn path(&self) -> String {
        format!(
            "{} {} {}",
            self.family,
            shell_word(&self.table),
            shell_word(&self.chain)
        )
    }

    /// The command that lets the packets through here, whatever their state.
    pub fn opening(&self) -> String {
        let (field, port) = (if self.is_outbound { "sport" } else { "dport" }, self.port);
        if !self.is_iptables || shell_word(&self.chain) != self.chain {
            let rule = format!("meta l4proto {{ tcp, udp }} th {field} {port} accept");
            return format!("sudo nft insert rule {} '{rule}'", self.path());
        }
        let Self {
            family,
            table,
            chain,
            ..
        } = self;
        let insertion =
            format!("{family}tables-nft -t {table} -I {chain} -p $p --{field} {port} -j ACCEPT");
        format!("sudo sh -c 'for p in udp tcp; do {insertion}; done'")
    }

    /// Whether it is where Docker publishes a container's ports, with iptables or with nftables.
    pub fn is_dockers(&self) -> bool {
        self.chain == "DOCKER" || self.table.starts_with("docker")
    }

    pub fn removal(&self) -> String {
        format!(
            "sudo nft delete rule {} handle {}",
            self.path(),
            self.handle.unwrap_or_default()
        )
    }
}

impl fmt::Display for Place {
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
        let (mut base_chains, mut rules, mut sets) =
            (Vec::new(), HashMap::<_, Vec<_>>::new(), HashMap::new());
        let text = |value: &Json| value.as_str().unwrap_or_default().to_owned();
        for object in objects {
            let Json::Object(object) = object else {
                continue;
            };
            for (kind, body) in object {
                match kind.as_str() {
                    "chain" if body["hook"].is_string() && !is_dormant => base_chains.push(body),
                    "rule" => rules.entry(text(&body["chain"])).or_default().push(body),
                    "set" | "map" => drop(sets.insert(text(&body["name"]), body["elem"].clone())),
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

    /// Whether it is known to act on no packet, as after `nft flush table`.
    pub fn is_inert(&self) -> bool {
        self.is_readable && (self.base_chains.is_empty() || self.rules.is_empty())
    }

    pub fn listing_command(&self) -> String {
        format!(
            "sudo nft -a list table {} {}",
            self.family,
            shell_word(&self.name)
        )
    }

    /// For each packet of the exchange that `opening` begins, and each base chain on its way, whether it is dropped.
    pub fn obstacles(&self, opening: &Packet) -> Vec<Fate> {
        let is_drop = |verdict: &Verdict| matches!(verdict, Verdict::Drop(_));
        opening
            .exchange()
            .iter()
            .flat_map(|packet| self.fates("filter", packet, is_drop))
            .collect()
    }

    /// The rules that redirect one of the packets. A doubtful one is listed only if none is certain.
    pub fn diversions<'p>(&self, packets: impl Iterator<Item = &'p Packet>) -> Vec<Fate> {
        let is_diversion = |verdict: &Verdict| matches!(verdict, Verdict::Divert(_));
        let mut fates: Vec<_> = packets
            .flat_map(|packet| self.fates("nat", packet, is_diversion))
            .collect();
        let has_certain = fates.iter().any(Fate::is_certain);
        fates.retain(|fate| {
            if has_certain {
                fate.is_certain()
            } else {
                *fate != Fate::Never
            }
        });
        fates
    }

    /// For each base chain that the packet meets, whether it ends in a verdict that is `sought`.
    fn fates(&self, kind: &str, packet: &Packet, sought: fn(&Verdict) -> bool) -> Vec<Fate> {
        if self.family != "inet" && self.family != packet.network_header() {
            return Vec::new();
        }
        let hooks = if packet.is_outbound {
            ["output", "postrouting"]
        } else {
            ["prerouting", "input"]
        };
        let chains = self
            .base_chains
            .iter()
            .filter(|it| it["type"] == kind && hooks.iter().any(|&h| it["hook"] == h));
        let fate = |chain: &Json| {
            let hook = chain["hook"].as_str().unwrap_or_default();
            let seen = packet.as_seen_at(hook, chain["prio"].as_i64().unwrap_or_default());
            let is_iptables = self.family != "inet"
                && ["filter", "mangle", "raw", "security"].contains(&self.name.as_str())
                && chain["name"] == hook.to_uppercase();
            let verdicts = Walk::new(self, &seen).base_chain(chain);
            let Some(Verdict::Drop((chain, handle)) | Verdict::Divert((chain, handle))) =
                verdicts.iter().find(|verdict| sought(verdict))
            else {
                return Fate::Never;
            };
            let (family, table, chain) =
                (self.family.clone(), self.name.clone(), (*chain).to_owned());
            let (handle, is_outbound, port) = (*handle, packet.is_outbound, seen.port());
            let place = Place {
                family,
                table,
                chain,
                handle,
                is_outbound,
                port,
                is_iptables,
            };
            if verdicts.iter().all(sought) {
                Fate::Certain(place)
            } else {
                Fate::Possible(place)
            }
        };
        chains.map(fate).collect()
    }
}

impl fmt::Display for ForeignTable {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "table {} {}", self.family, self.name)
    }
}
