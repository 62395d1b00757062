//! Judges a rule's conditions for one packet. `None` means that the outcome cannot be told.

use std::{cmp::Ordering, collections::HashMap, net::IpAddr};

use ipnet::IpNet;
use serde_json::Value as Json;

use super::Packet;
use crate::{firewall::terms::IpFamily, host::sockets::Protocol};

/// nft writes statements and expressions as objects with one key.
pub fn tagged(value: &Json) -> Option<(&str, &Json)> {
    value
        .as_object()?
        .iter()
        .next()
        .map(|(kind, body)| (kind.as_str(), body))
}

/// What an expression gives for the packet.
#[derive(Debug, PartialEq)]
enum Datum<'a> {
    Address(IpAddr),
    Number(u64),
    Word(&'a str),
    Protocol(Protocol),
    Flags(Vec<&'a str>),
    Tuple(Vec<Datum<'a>>),
    /// The result of a lookup that found something.
    Found,
    /// A field of a header that the packet lacks, which fails any comparison.
    Absent,
    /// An interface that is known only not to be loopback.
    SomeInterface,
    Unknown,
}

pub struct Conditions<'a, 'p> {
    pub sets: &'a HashMap<String, Json>,
    pub packet: &'p Packet,
}

impl<'a, 'p> Conditions<'a, 'p> {
    /// Whether evaluation goes on past a statement that is no verdict.
    pub fn passes(&self, kind: &str, body: &Json) -> Option<bool> {
        match kind {
            "match" => self.matches(body),
            // One query is within any limit.
            "limit" | "quota" | "ct count" => Some(body["inv"] != true),
            "counter" | "log" | "mangle" | "notrack" | "ct helper" | "ct timeout" => Some(true),
            "xt" if body["type"] == "target" || body["name"] == "comment" => Some(true),
            "xt" if ["icmp", "icmp6"].iter().any(|&name| body["name"] == name) => Some(false),
            _ => None,
        }
    }

    pub fn equals(&self, expression: &Json, pattern: &Json) -> Option<bool> {
        self.fits(&self.load(expression), pattern)
    }

    /// The elements of a literal or named set or map.
    pub fn elements<'j>(&self, set: &'j Json) -> Option<&'j [Json]>
    where
        'a: 'j,
    {
        let elements = match set.as_str() {
            Some(name) => self.sets.get(name.strip_prefix('@')?)?,
            None => set.get("set")?,
        };
        Some(match elements {
            Json::Array(elements) => elements,
            Json::Null => &[],
            single => std::slice::from_ref(single),
        })
    }

    fn matches(&self, test: &Json) -> Option<bool> {
        let (datum, pattern) = (self.load(&test["left"]), &test["right"]);
        match (test["op"].as_str()?, &datum) {
            (_, Datum::Absent) => Some(false),
            ("in", Datum::Flags(flags)) if self.elements(pattern).is_none() => {
                Some(words(pattern)?.iter().any(|word| flags.contains(word)))
            }
            ("==" | "in", _) => self.fits(&datum, pattern),
            ("!=", _) => self.fits(&datum, pattern).map(|fits| !fits),
            ("<", _) => order(&datum, pattern).map(Ordering::is_lt),
            (">", _) => order(&datum, pattern).map(Ordering::is_gt),
            ("<=", _) => order(&datum, pattern).map(Ordering::is_le),
            (">=", _) => order(&datum, pattern).map(Ordering::is_ge),
            _ => None,
        }
    }

    fn load(&self, expression: &Json) -> Datum<'p> {
        let packet = self.packet;
        let Some((kind, body)) = tagged(expression) else {
            return Datum::Unknown;
        };
        let text = |key| body[key].as_str().unwrap_or_default();
        let interface = |is_set: bool| match &packet.interface {
            _ if !is_set => Datum::Word(""),
            Some(name) => Datum::Word(name),
            None => Datum::SomeInterface,
        };
        match (kind, text("key")) {
            ("payload", _) => self.field(text("protocol"), text("field")),
            ("meta", "l4proto") => Datum::Protocol(packet.protocol),
            ("meta", "nfproto") => Datum::Word(IpFamily::of(packet.source.ip()).name),
            ("meta", "protocol") => Datum::Word(packet.network_header()),
            ("meta", "pkttype") => Datum::Word("host"),
            ("meta", "iif" | "iifname") => interface(!packet.is_outbound),
            ("meta", "oif" | "oifname") => interface(packet.is_outbound),
            ("ct", "state") => Datum::Flags(vec![packet.state]),
            ("ct", "status") if packet.port_before_nat.is_some() => Datum::Flags(vec!["dnat"]),
            ("ct", "status") => Datum::Flags(Vec::new()),
            ("fib", _) if text("result") == "oif" => Datum::Found,
            ("fib", _) if text("result") == "type" => self.address_type(&body["flags"]),
            ("concat", _) => self.concatenation(body),
            ("&", _) => self.masked(&body[0], &body[1]),
            _ => Datum::Unknown,
        }
    }

    /// What `fib daddr type` or `fib saddr type` gives.
    fn address_type(&self, flags: &Json) -> Datum<'p> {
        let packet = self.packet;
        let is_own_end = flags.to_string().contains("daddr") != packet.is_outbound;
        if is_own_end || packet.source.ip() == packet.destination.ip() {
            Datum::Word("local")
        } else {
            Datum::Word("unicast")
        }
    }

    fn concatenation(&self, expressions: &Json) -> Datum<'p> {
        let expressions = expressions.as_array().into_iter().flatten();
        let parts: Vec<_> = expressions.map(|part| self.load(part)).collect();
        if parts.contains(&Datum::Absent) {
            Datum::Absent
        } else {
            Datum::Tuple(parts)
        }
    }

    fn masked(&self, expression: &Json, mask: &Json) -> Datum<'p> {
        match (self.load(expression), words(mask)) {
            (Datum::Flags(mut flags), Some(mask)) => {
                flags.retain(|flag| mask.contains(flag));
                Datum::Flags(flags)
            }
            (Datum::Absent, _) => Datum::Absent,
            _ => Datum::Unknown,
        }
    }

    fn field(&self, header: &str, field: &str) -> Datum<'p> {
        let packet = self.packet;
        if ["", "ether", "vlan"].contains(&header) {
            return Datum::Unknown;
        }
        if !["th", packet.protocol.name(), packet.network_header()].contains(&header) {
            return Datum::Absent;
        }
        match field {
            "saddr" | "sport" if packet.source.ip().is_unspecified() => Datum::Unknown,
            "saddr" => Datum::Address(packet.source.ip()),
            "daddr" => Datum::Address(packet.destination.ip()),
            "sport" => Datum::Number(packet.source.port().into()),
            "dport" => Datum::Number(packet.destination.port().into()),
            "protocol" | "nexthdr" => Datum::Protocol(packet.protocol),
            "flags" if header == "tcp" => Datum::Flags(packet.tcp_flags.to_vec()),
            _ => Datum::Unknown,
        }
    }

    fn fits(&self, datum: &Datum, pattern: &Json) -> Option<bool> {
        if let Some(elements) = self.elements(pattern) {
            return any(elements.iter().map(|element| self.fits(datum, element)));
        }
        match (datum, tagged(pattern)) {
            (Datum::Absent, _) => Some(false),
            (_, Some(("elem", element))) => self.fits(datum, &element["val"]),
            (_, Some(("range", ends))) => {
                Some(order(datum, &ends[0])?.is_ge() && order(datum, &ends[1])?.is_le())
            }
            (Datum::Address(address), Some(("prefix", prefix))) => {
                let length = prefix["len"].as_u64()?.try_into().ok()?;
                let start = prefix["addr"].as_str()?.parse().ok()?;
                Some(IpNet::new(start, length).ok()?.contains(address))
            }
            (Datum::Tuple(parts), Some(("concat", patterns))) => {
                let pairs = parts.iter().zip(patterns.as_array()?);
                all(pairs.map(|(part, pattern)| self.fits(part, pattern)))
            }
            (Datum::Address(_) | Datum::Number(_), None) => {
                order(datum, pattern).map(Ordering::is_eq)
            }
            (Datum::Protocol(protocol), None) => {
                Some(pattern == protocol.name() || pattern == protocol.number())
            }
            (Datum::Word(word), None) => {
                let pattern = pattern.as_str()?;
                match pattern.strip_suffix('*') {
                    Some(start) => Some(word.starts_with(start)),
                    None => Some(*word == pattern),
                }
            }
            (Datum::Flags(flags), _) => {
                let wanted = words(pattern)?;
                Some(wanted.len() == flags.len() && wanted.iter().all(|word| flags.contains(word)))
            }
            (Datum::Found, None) if pattern == 0 => Some(false),
            (Datum::Found, None) => pattern.as_bool(),
            (Datum::SomeInterface, None) if pattern == "lo" => Some(false),
            _ => None,
        }
    }
}

fn order(datum: &Datum, pattern: &Json) -> Option<Ordering> {
    match datum {
        Datum::Address(address) => Some(address.cmp(&pattern.as_str()?.parse().ok()?)),
        Datum::Number(number) => Some(number.cmp(&pattern.as_u64()?)),
        _ => None,
    }
}

/// The names in `syn`, `[syn, ack]` or `syn | ack`.
fn words(flags: &Json) -> Option<Vec<&str>> {
    match flags {
        Json::String(word) => Some(vec![word]),
        Json::Number(_) if flags == 0 => Some(Vec::new()),
        Json::Array(parts) => {
            let mut names = Vec::new();
            for part in parts {
                names.extend(words(part)?);
            }
            Some(names)
        }
        _ => words(flags.get("|")?),
    }
}

/// True if any result is true. Otherwise unknown if any is unknown.
fn any(results: impl Iterator<Item = Option<bool>>) -> Option<bool> {
    let mut outcome = Some(false);
    for result in results {
        match result {
            Some(true) => return Some(true),
            Some(false) => {}
            None => outcome = None,
        }
    }
    outcome
}

/// False if any result is false. Otherwise unknown if any is unknown.
fn all(results: impl Iterator<Item = Option<bool>>) -> Option<bool> {
    let mut outcome = Some(true);
    for result in results {
        match result {
            Some(true) => {}
            Some(false) => return Some(false),
            None => outcome = None,
        }
    }
    outcome
}
