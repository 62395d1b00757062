//! What a name asks Consul for.

use crate::wire;

#[derive(Debug, PartialEq, Eq)]
pub enum Subject {
    Service {
        name: String,
        tag: Option<String>,
    },
    Node(String),
    PreparedQuery(String),
    /// No form that Consul knows, such as `web.consul`.
    Shapeless,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Lookup {
    pub subject: Subject,
    pub datacenter: Option<String>,
    /// The label came from the zone's own name, so it may as well be part of Consul's domain.
    pub datacenter_is_a_guess: bool,
}

/// Forms that only Consul's DNS can answer for.
const OTHER_KINDS: [&str; 4] = ["addr", "connect", "ingress", "virtual"];

/// Whether a word can go into a URL as it is. The request carries the gateway's token, so no other word may.
pub fn is_plain(word: &[u8]) -> bool {
    !word.is_empty() && word.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(byte))
}

impl Lookup {
    /// Both names are in wire form and lower case. `None` if the catalog can say nothing about this one.
    pub fn parse(name: &[u8], zone: &[u8]) -> Option<Self> {
        let labels = wire::labels(name).map(|label| is_plain(label).then(|| str::from_utf8(label).ok())?);
        let labels: Vec<&str> = labels.collect::<Option<_>>()?;
        // The last label is always the domain, or part of it.
        let (_, labels) = labels.split_last().filter(|(last, _)| **last != "arpa")?;
        let below_zone = (labels.len() + 1).checked_sub(wire::labels(zone).count().max(1))?;
        let is_kind = |label: &&str| ["service", "node", "query"].contains(label) || OTHER_KINDS.contains(label);
        let (kind, left, right) = match (labels.iter().rposition(is_kind), labels) {
            (Some(at), _) => (labels[at], &labels[..at], at + 1),
            (None, [name, tag, ..]) if name.starts_with('_') && tag.starts_with('_') => ("service", &labels[..2], 2),
            (None, _) if below_zone == 0 => return None,
            (None, _) => ("", labels, labels.len()),
        };
        // Peers, namespaces and partitions are beyond the lookups made here.
        if !matches!(labels.get(right..below_zone), None | Some([] | [_] | [_, "dc"])) {
            return None;
        }
        let rfc_2782 = match left {
            [name, tag] => name.strip_prefix('_').zip(tag.strip_prefix('_')),
            _ => None,
        };
        let subject = match (kind, rfc_2782, left.split_last()) {
            _ if OTHER_KINDS.contains(&kind) => return None,
            ("service", Some((name, tag)), _) => {
                Subject::Service { name: name.into(), tag: (tag != "tcp").then(|| tag.into()) }
            }
            ("service", None, Some((name, tag))) => {
                Subject::Service { name: (*name).into(), tag: (!tag.is_empty()).then(|| tag.join(".")) }
            }
            ("query", Some((name, _)), _) => Subject::PreparedQuery(name.into()),
            ("query", None, Some(_)) => Subject::PreparedQuery(left.join(".")),
            ("node", _, Some(_)) => Subject::Node(left.join(".")),
            _ => Subject::Shapeless,
        };
        let datacenter = labels.get(right).map(|&label| label.into());
        Some(Self { subject, datacenter_is_a_guess: datacenter.is_some() && right >= below_zone, datacenter })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::DomainName;

    fn parse(name: &str, zone: &str) -> Option<(Subject, Option<String>, bool)> {
        let [name, zone] = [name, zone].map(|text| text.parse::<DomainName>().unwrap());
        let lookup = Lookup::parse(name.wire(), zone.wire())?;
        Some((lookup.subject, lookup.datacenter, lookup.datacenter_is_a_guess))
    }

    fn web(tag: Option<&str>) -> Subject {
        Subject::Service { name: "web".into(), tag: tag.map(Into::into) }
    }

    #[test]
    fn reads_consuls_forms() {
        let dc2 = || Some("dc2".to_owned());
        for (name, zone, expected) in [
            ("web.service.consul", "consul", (web(None), None, false)),
            ("v1.2.web.service.dc2.consul", "consul", (web(Some("v1.2")), dc2(), false)),
            ("web.service.dc2.dc.consul", "consul", (web(None), dc2(), false)),
            ("web.service.dc2.consul", "dc2.consul", (web(None), dc2(), true)),
            ("web.service.consul", "service.consul", (web(None), None, false)),
            ("web.service.dc2.consul", ".", (web(None), dc2(), false)),
            ("_web._tcp.consul", "consul", (web(None), None, false)),
            ("_web._v1.service.dc2.consul", "consul", (web(Some("v1")), dc2(), false)),
            ("a.b.node.consul", "consul", (Subject::Node("a.b".into()), None, false)),
            ("near.query.consul", "consul", (Subject::PreparedQuery("near".into()), None, false)),
            ("web.consul", "consul", (Subject::Shapeless, None, false)),
            ("service.consul", "consul", (Subject::Shapeless, None, false)),
        ] {
            assert_eq!(parse(name, zone), Some(expected), "{name} in {zone}");
        }
    }

    #[test]
    fn leaves_alone_what_the_catalog_cannot_explain() {
        for name in ["consul", "0a000001.addr.dc1.consul", "web.service.east.peer.consul", "kv/key.service.consul"] {
            assert_eq!(parse(name, "consul"), None, "{name}");
        }
        assert_eq!(parse("1.0.0.10.in-addr.arpa", "10.in-addr.arpa"), None);
    }
}
