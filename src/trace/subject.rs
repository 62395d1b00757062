//! What a name asks Consul for, in the terms of its HTTP API.

use std::net::IpAddr;

use hickory_proto::{rr::Name, serialize::binary::BinDecodable};

use crate::{
    policy::consul_name::{self, ConsulName, LookupKind},
    wire,
};

#[derive(Debug, PartialEq, Eq)]
pub enum Subject {
    Service {
        name: String,
        tag: Option<String>,
        port: Option<String>,
    },
    /// The proxies, the gateways or the virtual address of a service.
    Mesh {
        name: String,
        kind: LookupKind,
    },
    Node(String),
    PreparedQuery(String),
    /// A reverse name.
    Address(IpAddr),
    /// No form that Consul knows, such as `web.consul`.
    Shapeless,
}

#[derive(Debug, PartialEq, Eq)]
pub struct CatalogLookup {
    pub subject: Subject,
    pub datacenter: Option<String>,
    /// The datacenter's label came from the zone's own name, and may as well be part of Consul's domain.
    pub datacenter_is_a_guess: bool,
    /// The namespace, partition, peer and sameness group, each under its name in a URL's query.
    pub scope: Vec<(&'static str, String)>,
}

/// Whether a word can go into a URL unchanged. The request carries the gateway's token, so no other word may.
pub fn is_plain(word: &[u8]) -> bool {
    !word.is_empty()
        && word
            .iter()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(byte))
}

fn text(label: &[u8]) -> String {
    String::from_utf8_lossy(label).into()
}

fn dotted(labels: Vec<&[u8]>) -> Option<String> {
    if labels.is_empty() {
        return None;
    }
    Some(text(&labels.join(&b'.')))
}

impl CatalogLookup {
    /// Both names are in wire form and lower case. `None` if the catalog can say nothing about `name`.
    pub fn parse(name: &[u8], zone: &[u8]) -> Option<Self> {
        if !wire::labels(name).all(is_plain) || name == zone {
            return None;
        }
        let Some(parsed) = ConsulName::parse(name, zone) else {
            return Self::of_reverse_name(name);
        };
        let subject = Subject::of(&parsed)?;
        let given = match subject {
            Subject::Shapeless => None,
            _ => parsed.datacenter(),
        };
        // The zone `dc2.lon` is either a domain, or a datacenter under the domain `lon`.
        let guess = match (given, consul_name::domain(zone)) {
            (None, Some(domain)) if wire::labels(domain).count() > 1 => wire::labels(domain).next(),
            _ => None,
        };
        let mut scope = Vec::new();
        for (key, label) in [
            ("ns", parsed.namespace()),
            ("partition", parsed.partition()),
            ("peer", parsed.peer()),
            ("sameness-group", parsed.sameness_group()),
        ] {
            if let Some(label) = label {
                scope.push((key, text(label)));
            }
        }
        Some(Self {
            subject,
            datacenter: given.or(guess).map(text),
            datacenter_is_a_guess: guess.is_some(),
            scope,
        })
    }

    /// `None` unless the name stands for one whole address.
    fn of_reverse_name(name: &[u8]) -> Option<Self> {
        let network = Name::from_bytes(name).ok()?.parse_arpa_name().ok()?;
        if network.prefix_len() < network.max_prefix_len() {
            return None;
        }
        Some(Self {
            subject: Subject::Address(network.addr()),
            datacenter: None,
            datacenter_is_a_guess: false,
            scope: Vec::new(),
        })
    }
}

impl Subject {
    /// `None` for an `addr` name, which Consul answers from the name alone.
    fn of(name: &ConsulName) -> Option<Self> {
        let Some(kind) = name.kind() else {
            return Some(Self::Shapeless);
        };
        let service = name.service().map(text);
        let whole = dotted(name.subject().collect());
        let subject = match kind {
            LookupKind::Address => return None,
            LookupKind::Service => {
                let (tag, port) = (dotted(name.tag()), name.port().map(text));
                service.map(|name| Self::Service { name, tag, port })
            }
            LookupKind::Node => whole.map(Self::Node),
            LookupKind::PreparedQuery => match name.rfc_2782() {
                Some((query, _)) => Some(Self::PreparedQuery(text(query))),
                None => whole.map(Self::PreparedQuery),
            },
            _ => service.map(|name| Self::Mesh { name, kind }),
        };
        // A name such as `service.consul` has a kind, but no service or node before it.
        Some(subject.unwrap_or(Self::Shapeless))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::DomainName;

    fn parse(name: &str, zone: &str) -> Option<(Subject, Option<String>, bool)> {
        let [name, zone] = [name, zone].map(|text| text.parse::<DomainName>().unwrap());
        let lookup = CatalogLookup::parse(name.wire(), zone.wire())?;
        Some((
            lookup.subject,
            lookup.datacenter,
            lookup.datacenter_is_a_guess,
        ))
    }

    fn web(tag: Option<&str>) -> Subject {
        Subject::Service {
            name: "web".into(),
            tag: tag.map(Into::into),
            port: None,
        }
    }

    #[test]
    fn reads_consuls_forms() {
        let gateway = || Subject::Mesh {
            name: "web".into(),
            kind: LookupKind::ApiGateway,
        };
        let dc2 = || Some("dc2".to_owned());
        for (name, zone, expected) in [
            ("web.service.consul", "consul", (web(None), None, false)),
            (
                "v1.2.web.service.dc2.consul",
                "consul",
                (web(Some("v1.2")), dc2(), false),
            ),
            (
                "web.service.dc2.dc.consul",
                "consul",
                (web(None), dc2(), false),
            ),
            (
                "web.service.dc2.consul",
                "dc2.consul",
                (web(None), dc2(), false),
            ),
            ("web.service.dc2.lon", "dc2.lon", (web(None), dc2(), true)),
            ("web.api-gateway.consul", "consul", (gateway(), None, false)),
            (
                "1.0.0.10.in-addr.arpa",
                "10.in-addr.arpa",
                (Subject::Address([10, 0, 0, 1].into()), None, false),
            ),
            (
                "web.service.consul",
                "service.consul",
                (web(None), None, false),
            ),
            ("web.service.dc2.consul", ".", (web(None), dc2(), false)),
            ("_web._tcp.consul", "consul", (web(None), None, false)),
            (
                "_web._v1.service.dc2.consul",
                "consul",
                (web(Some("v1")), dc2(), false),
            ),
            (
                "a.b.node.consul",
                "consul",
                (Subject::Node("a.b".into()), None, false),
            ),
            (
                "near.query.consul",
                "consul",
                (Subject::PreparedQuery("near".into()), None, false),
            ),
            ("web.consul", "consul", (Subject::Shapeless, None, false)),
            (
                "service.consul",
                "consul",
                (Subject::Shapeless, None, false),
            ),
        ] {
            assert_eq!(parse(name, zone), Some(expected), "{name} in {zone}");
        }
    }

    #[test]
    fn leaves_alone_what_the_catalog_cannot_explain() {
        for name in [
            "consul",
            "0a000001.addr.dc1.consul",
            "kv/key.service.consul",
        ] {
            assert_eq!(parse(name, "consul"), None, "{name}");
        }
        assert_eq!(parse("0.10.in-addr.arpa", "10.in-addr.arpa"), None);
    }
}
