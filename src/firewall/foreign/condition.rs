//! Judges a rule's conditions for one packet. `None` means that it cannot be told.

use std::{cmp::Ordering, collections::HashMap, net::IpAddr};

use ipnet::IpNet;
use serde_json::Value as Json;

use super::Packet;
use crate::host::sockets::Protocol;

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
            ("meta", "nfproto") => Datum::Word(if packet.source.is_ipv4() {
                "ipv4"
            } else {
                "ipv6"
            }),
            ("meta", "protocol") => Datum::Word(packet.network_header()),
            ("meta", "pkttype") => Datum::Word("host"),
            ("meta", "iif" | "iifname") => interface(!packet.is_outbound),
            ("meta", "oif" | "oifname") => interface(packet.is_outbound),
            ("ct", "state") => Datum::Flags(vec![packet.state]),
            ("ct", "status") if packet.port_before_nat.is_some() => Datum::Flags(vec!["dnat"]),
            ("ct", "status") => Datum::Flags(Vec::new()),
            ("fib", _) if text("result") == "oif" => Datum::Found,
            ("fib", _) if text("result") == "type" => {
                let is_own_end = body["flags"].to_string().contains("daddr") != packet.is_outbound;
                Datum::Word(
                    if is_own_end || packet.source.ip() == packet.destination.ip() {
                        "local"
                    } else {
                        "unicast"
                    },
                )
            }
            ("concat", _) => {
                let parts: Vec<_> = body
                    .as_array()
                    .into_iter()
                    .flatten()
                    .map(|part| self.load(part))
                    .collect();
                if parts.contains(&Datum::Absent) {
                    Datum::Absent
                } else {
                    Datum::Tuple(parts)
                }
            }
            ("&", _) => match (self.load(&body[0]), words(&body[1])) {
                (Datum::Flags(flags), Some(mask)) => Datum::Flags(
                    flags
                        .into_iter()
                        .filter(|flag| mask.contains(flag))
                        .collect(),
                ),
                (Datum::Absent, _) => Datum::Absent,
                _ => Datum::Unknown,
            },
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
                Some(
                    IpNet::new(prefix["addr"].as_str()?.parse().ok()?, length)
                        .ok()?
                        .contains(address),
                )
            }
            (Datum::Tuple(parts), Some(("concat", patterns))) => {
                let misfits = parts
                    .iter()
                    .zip(patterns.as_array()?)
                    .map(|(part, pattern)| Some(!self.fits(part, pattern)?));
                any(misfits).map(|misfits| !misfits)
            }
            (Datum::Address(_) | Datum::Number(_), None) => {
                order(datum, pattern).map(Ordering::is_eq)
            }
            (Datum::Protocol(protocol), None) => {
                let number = if *protocol == Protocol::Tcp {
                    libc::IPPROTO_TCP
                } else {
                    libc::IPPROTO_UDP
                };
                Some(pattern == protocol.name() || pattern == number)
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
        Json::Array(parts) => Some(
            parts
                .iter()
                .map(words)
                .collect::<Option<Vec<_>>>()?
                .concat(),
        ),
        _ => words(flags.get("|")?),
    }
}

/// True if one is, else unknown if one is.
fn any(results: impl Iterator<Item = Option<bool>>) -> Option<bool> {
    let mut result = Some(false);
    for one in results {
        match one {
            Some(true) => return one,
            Some(false) => {}
            None => result = None,
        }
    }
    result
}
