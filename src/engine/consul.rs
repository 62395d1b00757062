//! What the engine knows of Consul's names and habits.

use smallvec::SmallVec;

use crate::wire::{self, Answer, rtype};

/// The buffer size offered to Consul: room for about 250 addresses.
pub(super) const UDP_SIZE: u16 = 4096;

/// The labels that say what kind of lookup a name is.
const LOOKUPS: [&[u8]; 7] = [b"service", b"node", b"query", b"addr", b"connect", b"ingress", b"virtual"];
/// The labels that say what the label before them names.
const SELECTORS: [&[u8]; 5] = [b"dc", b"peer", b"ns", b"ap", b"sg"];

/// Consul drops whole instances to fit the buffer and does not say so. If what is left fills less than half,
/// another instance of the same size would have fitted, so none was dropped.
pub(super) fn may_be_trimmed(answer_size: usize) -> bool {
    answer_size >= usize::from(UDP_SIZE / 2)
}

/// Whether an answer that came over TCP is at one of Consul's limits there.
pub(super) fn at_tcp_limit(answer: Answer<'_>, qtype: u16) -> bool {
    let most = if qtype == rtype::SRV { 1024 } else { 4096 };
    answer.shape.answer_count() >= most || answer.size() > 65_000
}

/// Whether a name is a prepared query, whose answer depends on who asks and whose order means something.
pub(super) fn is_prepared_query(name: &[u8]) -> bool {
    wire::labels(name).skip(1).any(|label| label == b"query")
}

/// Consul's own domain, as far as a zone's name shows it: `consul` for `dc1.consul`, and `example` for
/// `service.example`. The root and reverse zones have none.
pub(super) fn domain(zone: &[u8]) -> Option<&[u8]> {
    let mut candidates =
        wire::suffixes(zone).filter(|suffix| !wire::labels(suffix).any(|label| LOOKUPS.contains(&label)));
    match wire::labels(zone).last()? {
        b"arpa" => None,
        b"consul" => Some(b"\x06consul\0"),
        _ => candidates.next(),
    }
}

/// Whether other names may lie below this one although Consul says that it does not exist. `relative` is the part
/// before the domain: nothing, `dc1`, `service.dc1`, `_tcp.service`, `service.dc1.dc` and the like.
pub(super) fn is_structural(relative: &[u8]) -> bool {
    let labels: SmallVec<[&[u8]; 8]> = wire::labels(relative).collect();
    let mut rest = labels.as_slice();
    if let [tag, after @ ..] = rest
        && tag.starts_with(b"_")
    {
        rest = after;
        if rest.first().is_some_and(|label| label.starts_with(b"_")) {
            return false;
        }
    }
    if let [lookup, after @ ..] = rest
        && LOOKUPS.contains(lookup)
    {
        rest = after;
    }
    if rest.iter().any(|label| LOOKUPS.contains(label)) {
        return false;
    }
    rest.len() <= 1 || rest.iter().rev().step_by(2).all(|label| SELECTORS.contains(label))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::DomainName;

    fn wire(name: &str) -> Vec<u8> {
        name.parse::<DomainName>().unwrap().wire().to_vec()
    }

    #[test]
    fn tells_structure_from_lookups() {
        for name in [
            ".",
            "dc1",
            "service",
            "service.dc1",
            "node.dc1",
            "_tcp",
            "_tcp.service.dc1",
            "dc1.dc",
            "service.a.ns.dc1.dc",
            "ns.dc1.dc",
        ] {
            assert!(is_structural(&wire(name)), "{name}");
        }
        for name in [
            "web.service",
            "web.service.dc1",
            "node.service",
            "service.service",
            "_web._tcp",
            "_web._tcp.service",
            "a.b",
            "web.service.dc1.dc",
        ] {
            assert!(!is_structural(&wire(name)), "{name}");
        }
    }

    #[test]
    fn finds_the_domain_in_a_zones_name() {
        for (zone, expected) in
            [("service.dc1.consul", "consul"), ("sd.example", "sd.example"), ("node.sd.example", "sd.example")]
        {
            assert_eq!(domain(&wire(zone)), Some(&wire(expected)[..]));
        }
        assert_eq!((domain(&wire(".")), domain(&wire("10.in-addr.arpa"))), (None, None));
    }

    #[test]
    fn a_service_named_query_is_no_prepared_query() {
        assert!(is_prepared_query(&wire("near.query.dc1.consul")));
        assert!(!is_prepared_query(&wire("query.service.consul")));
    }
}
