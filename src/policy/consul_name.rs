//! The grammar of Consul's DNS names: `SUBJECT.KIND.SCOPE.DOMAIN`, as in `v1.web` `.service` `.dc2` `.consul`.
//!
//! - The kind is the rightmost label such as `service`, `node` or `query`. `_web._tcp` (RFC 2782) needs none.
//! - The subject is all that stands before the kind: a service with its tag, a node, or a prepared query.
//! - The scope is one bare label, which is a datacenter (or a peer, after `virtual`), or pairs of a value and its
//!   selector, as in `team.ns.dc2.dc`.
//!
//! Names are in wire form and lower case, and parsing allocates nothing.

use super::DomainName;
use crate::wire::{self, NameBytes};

const DEFAULT_DOMAIN: &[u8] = b"\x06consul\0";
/// The labels that say what the label before them names: a datacenter, peer, namespace, admin partition, sameness
/// group or port.
const SELECTORS: [&[u8]; 6] = [b"dc", b"peer", b"ns", b"ap", b"sg", b"port"];

/// What a name looks up.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LookupKind {
    Service,
    Node,
    PreparedQuery,
    Address,
    Connect,
    Ingress,
    ApiGateway,
    Virtual,
}

impl LookupKind {
    fn of(label: &[u8]) -> Option<Self> {
        Some(match label {
            b"service" => Self::Service,
            b"node" => Self::Node,
            b"query" => Self::PreparedQuery,
            b"addr" => Self::Address,
            b"connect" => Self::Connect,
            b"ingress" => Self::Ingress,
            b"api-gateway" => Self::ApiGateway,
            b"virtual" => Self::Virtual,
            _ => return None,
        })
    }

    fn label(self) -> &'static [u8] {
        match self {
            Self::Service => b"service",
            Self::Node => b"node",
            Self::PreparedQuery => b"query",
            Self::Address => b"addr",
            Self::Connect => b"connect",
            Self::Ingress => b"ingress",
            Self::ApiGateway => b"api-gateway",
            Self::Virtual => b"virtual",
        }
    }
}

/// A name below Consul's domain, cut into its parts. Each part is a run of labels with no root label.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ConsulName<'a> {
    subject: &'a [u8],
    kind: Option<LookupKind>,
    scope: &'a [u8],
    /// A whole name with its root label, unlike the other parts.
    domain: &'a [u8],
}

impl<'a> ConsulName<'a> {
    /// Reads a name of `zone`. `None` for a reverse name, or one outside the domain.
    pub fn parse(name: &'a [u8], zone: &[u8]) -> Option<Self> {
        // The root zone shows no domain, so the name's own last label stands for it.
        let domain = match domain(zone) {
            Some(domain) => domain,
            None => domain(last_label(name)?)?,
        };
        let (relative, domain) = name.split_at(name.strip_suffix(domain)?.len());

        // Consul too reads from the right, so `node.service` is a service.
        let kinds = wire::suffixes(relative)
            .filter_map(|rest| Some((LookupKind::of(first_label(rest)?)?, rest)));
        if let Some((kind, rest)) = kinds.last() {
            return Some(Self {
                subject: &relative[..relative.len() - rest.len()],
                kind: Some(kind),
                scope: without_first_label(rest),
                domain,
            });
        }
        // `_web._tcp` needs no `service` label.
        let (subject_len, kind) = match first_two_labels(relative) {
            [Some(service @ [b'_', ..]), Some(tag @ [b'_', ..])] => {
                (1 + service.len() + 1 + tag.len(), Some(LookupKind::Service))
            }
            [Some(tag @ [b'_', ..]), _] => (1 + tag.len(), None),
            _ => (0, None),
        };
        let (subject, scope) = relative.split_at(subject_len);
        Some(Self {
            subject,
            kind,
            scope,
            domain,
        })
    }

    /// The same lookup in `datacenter`, in one fixed spelling: `_web._v1.east.consul` is
    /// `v1.web.service.east.dc.consul`. `None` if the name is no lookup, is in a peer or a namespace, or grows too long.
    pub(super) fn canonical(&self, datacenter: Option<&[u8]>) -> Option<NameBytes> {
        let kind = self.kind?;
        if self.subject.is_empty() || !self.has_plain_scope() {
            return None;
        }
        let mut name = NameBytes::new();
        let mut push = |label: &[u8]| push_label(&mut name, label);
        match (kind, self.rfc_2782()) {
            (LookupKind::Service, Some((subject, b"tcp")))
            | (LookupKind::PreparedQuery, Some((subject, _))) => push(subject)?,
            (LookupKind::Service, Some((subject, tag))) => {
                push(tag)?;
                push(subject)?;
            }
            _ => self.subject().try_for_each(&mut push)?,
        }
        push(kind.label())?;
        if let Some(datacenter) = datacenter {
            push(datacenter)?;
            push(b"dc")?;
        }
        name.try_extend_from_slice(self.domain).ok()?;
        Some(name)
    }

    /// `None` if no label gives the kind, as in `web.consul`.
    pub fn kind(&self) -> Option<LookupKind> {
        self.kind
    }

    /// The labels before the kind. For a node or a prepared query they are its name, which may contain dots.
    pub fn subject(&self) -> impl Iterator<Item = &'a [u8]> + Clone + use<'a> {
        wire::labels(self.subject)
    }

    /// The name and the tag or protocol of the form `_web._tcp` (RFC 2782), without their underscores.
    pub fn rfc_2782(&self) -> Option<(&'a [u8], &'a [u8])> {
        let mut labels = self.subject();
        match (labels.next()?, labels.next()?, labels.next()) {
            ([b'_', name @ ..], [b'_', tag @ ..], None) => Some((name, tag)),
            _ => None,
        }
    }

    /// The service that the name is about, in the catalog or in the mesh.
    pub fn service(&self) -> Option<&'a [u8]> {
        use LookupKind::*;
        match (self.kind?, self.rfc_2782()) {
            (Service, Some((name, _))) => Some(name),
            (Service | Connect | Ingress | ApiGateway | Virtual, _) => self.subject().last(),
            (Node | PreparedQuery | Address, _) => None,
        }
    }

    /// The labels of a service's tag, which may contain dots.
    pub fn tag(&self) -> Vec<&'a [u8]> {
        if self.kind != Some(LookupKind::Service) {
            return Vec::new();
        }
        match self.rfc_2782() {
            Some((_, b"tcp")) => Vec::new(),
            Some((_, tag)) => vec![tag],
            None => {
                let mut labels: Vec<_> = self.subject().collect();
                // The last label is the service.
                labels.pop();
                labels
            }
        }
    }

    /// Whether the answer depends on who asks, and comes in an order that means something.
    pub fn is_prepared_query(&self) -> bool {
        self.kind == Some(LookupKind::PreparedQuery) && !self.subject.is_empty()
    }

    pub fn datacenter(&self) -> Option<&'a [u8]> {
        match self.bare_label() {
            Some(label) if self.kind != Some(LookupKind::Virtual) => Some(label),
            _ => self.selected(b"dc"),
        }
    }

    pub fn peer(&self) -> Option<&'a [u8]> {
        match self.bare_label() {
            Some(label) if self.kind == Some(LookupKind::Virtual) => Some(label),
            _ => self.selected(b"peer"),
        }
    }

    pub fn namespace(&self) -> Option<&'a [u8]> {
        self.selected(b"ns")
    }

    pub fn partition(&self) -> Option<&'a [u8]> {
        self.selected(b"ap")
    }

    pub fn sameness_group(&self) -> Option<&'a [u8]> {
        self.selected(b"sg")
    }

    pub fn port(&self) -> Option<&'a [u8]> {
        self.selected(b"port")
    }

    /// Whether nothing follows the kind but perhaps a datacenter.
    pub fn has_plain_scope(&self) -> bool {
        let labels = wire::labels(self.scope).count();
        labels == 0 || labels <= 2 && self.datacenter().is_some()
    }

    /// Whether other names may lie below this one although Consul denies it: the domain itself, `dc1`,
    /// `service.dc1`, `_tcp.service`, `service.dc1.dc` and the like.
    pub fn is_structural(&self) -> bool {
        let lacks_subject = matches!(
            first_two_labels(self.subject),
            [None, _] | [Some([b'_', ..]), None]
        );
        if !lacks_subject {
            return false;
        }
        let count = wire::labels(self.scope).count();
        // From the right, since a resolver that minimises names asks for `ns.dc1.dc` on its way to `a.ns.dc1.dc`.
        let mut selectors = wire::labels(self.scope).skip((count + 1) % 2).step_by(2);
        count <= 1 || selectors.all(is_selector)
    }

    /// The scope's only label, unless that is a selector.
    fn bare_label(&self) -> Option<&'a [u8]> {
        match first_two_labels(self.scope) {
            [Some(label), None] if !is_selector(label) => Some(label),
            _ => None,
        }
    }

    /// The value that stands before `selector` in the scope.
    fn selected(&self, selector: &[u8]) -> Option<&'a [u8]> {
        let mut labels = wire::labels(self.scope);
        while let Some(value) = labels.next() {
            if labels.next()? == selector {
                return Some(value);
            }
        }
        None
    }
}

/// Whether a label says what the one before it names, as `dc` and `peer` do.
pub fn is_selector(label: &[u8]) -> bool {
    SELECTORS.contains(&label)
}

/// Consul's own domain, as far as a zone's name shows it: `consul` for `dc1.consul`, and `example` for
/// `service.example`. The root and reverse zones have none.
pub fn domain(zone: &[u8]) -> Option<&[u8]> {
    match wire::labels(zone).last()? {
        b"arpa" => None,
        b"consul" => Some(DEFAULT_DOMAIN),
        _ => wire::suffixes(zone)
            .find(|suffix| wire::labels(suffix).all(|label| LookupKind::of(label).is_none())),
    }
}

/// The name of Consul's servers as seen from a zone. Every working cluster has that name.
pub fn servers_name(zone: &DomainName) -> DomainName {
    let mut labels: Vec<&[u8]> = vec![b"consul", b"service"];
    // Servers are in no peer, namespace or mesh, so only the datacenter carries over.
    if let Some(name) = ConsulName::parse(zone.wire(), zone.wire()) {
        labels.extend(name.datacenter());
    }
    labels.extend(wire::labels(domain(zone.wire()).unwrap_or(DEFAULT_DOMAIN)));
    // A zone too long to hold the name can hold no service either.
    String::from_utf8_lossy(&labels.join(&b'.'))
        .parse()
        .unwrap_or_else(|_| zone.clone())
}

/// `None` if the label is empty or too long, or the name has no room.
fn push_label(name: &mut NameBytes, label: &[u8]) -> Option<()> {
    if !(1..64).contains(&label.len()) {
        return None;
    }
    name.try_push(label.len() as u8).ok()?;
    name.try_extend_from_slice(label).ok()
}

fn first_label(name: &[u8]) -> Option<&[u8]> {
    wire::labels(name).next()
}

fn first_two_labels(name: &[u8]) -> [Option<&[u8]>; 2] {
    let mut labels = wire::labels(name);
    [labels.next(), labels.next()]
}

fn without_first_label(name: &[u8]) -> &[u8] {
    wire::suffixes(name).nth(1).unwrap_or_default()
}

/// The last label as a name of its own.
fn last_label(name: &[u8]) -> Option<&[u8]> {
    wire::suffixes(name)
        .filter(|suffix| suffix.len() > 1)
        .last()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wire(name: &str) -> &'static [u8] {
        name.parse::<DomainName>().unwrap().wire().to_vec().leak()
    }

    fn parse(relative: &str) -> ConsulName<'static> {
        ConsulName::parse(
            wire(format!("{relative}.consul").trim_start_matches('.')),
            wire("consul"),
        )
        .unwrap()
    }

    #[test]
    fn tells_structure_from_lookups() {
        let structural = "dc1 service service.dc1 node.dc1 _tcp _tcp.service.dc1 dc1.dc service.a.ns.dc1.dc ns.dc1.dc \
            api-gateway.dc1 service.http.port";
        for name in structural.split(' ').chain([""]) {
            assert!(parse(name).is_structural(), "{name}");
        }
        let lookups = "web.service web.service.dc1 node.service service.service _web._tcp _web._tcp.service a.b \
            web.service.dc1.dc edge.api-gateway";
        for name in lookups.split(' ') {
            assert!(!parse(name).is_structural(), "{name}");
        }
    }

    #[test]
    fn finds_the_service_and_its_tag() {
        for (name, tag) in [
            ("web.service", ""),
            ("v1.2.web.service.dc2", "v1.2"),
            ("_web._tcp", ""),
            ("_web._v1.service.dc2", "v1"),
            ("web.connect", ""),
            ("web.api-gateway", ""),
        ] {
            assert_eq!(parse(name).service(), Some(&b"web"[..]), "{name}");
            assert_eq!(parse(name).tag().join(&b'.'), tag.as_bytes(), "{name}");
        }
        assert_eq!(
            [
                parse("web.node").service(),
                parse("web").service(),
                parse("service").service()
            ],
            [None; 3]
        );
    }

    #[test]
    fn the_spellings_of_one_lookup_share_a_canonical_form() {
        let canonical = |name| {
            let name = parse(name);
            name.canonical(name.datacenter()).map(|name| name.to_vec())
        };
        for (expected, spellings) in [
            (
                "web.service",
                &["web.service", "_web._tcp", "_web._tcp.service"][..],
            ),
            (
                "v1.web.service.east.dc",
                &[
                    "v1.web.service.east",
                    "_web._v1.east",
                    "_web._v1.service.east.dc",
                ],
            ),
            ("near.query", &["near.query", "_near._udp.query"]),
            ("a.b.node.east.dc", &["a.b.node.east"]),
        ] {
            for spelling in spellings {
                assert_eq!(
                    canonical(spelling).unwrap(),
                    wire(&format!("{expected}.consul")),
                    "{spelling}"
                );
            }
        }
        for no_local_lookup in [
            "web",
            "service",
            "web.service.east.peer",
            "web.virtual.east",
            "_._tcp",
        ] {
            assert_eq!(canonical(no_local_lookup), None, "{no_local_lookup}");
        }
    }

    #[test]
    fn reads_the_scope() {
        let east = Some(&b"east"[..]);
        for name in [
            "web.service.east",
            "web.service.east.dc",
            "_web._tcp.east",
            "east",
        ] {
            assert_eq!(
                (parse(name).datacenter(), parse(name).has_plain_scope()),
                (east, true),
                "{name}"
            );
        }
        assert_eq!(
            [
                parse("web.service.east.peer").peer(),
                parse("web.virtual.east").peer()
            ],
            [east; 2]
        );
        let name = parse("web.service.http.port.team.ns.east.dc");
        assert_eq!(
            [name.port(), name.namespace(), name.datacenter()],
            [Some(&b"http"[..]), Some(b"team"), east]
        );
        assert!(!name.has_plain_scope() && !parse("web.service.east.peer").has_plain_scope());
    }

    #[test]
    fn finds_the_domain_in_a_zones_name() {
        for (zone, expected) in [
            ("service.dc1.consul", "consul"),
            ("sd.example", "sd.example"),
            ("node.sd.example", "sd.example"),
        ] {
            assert_eq!(domain(wire(zone)), Some(wire(expected)));
        }
        assert_eq!(
            (domain(wire(".")), domain(wire("10.in-addr.arpa"))),
            (None, None)
        );
        assert_eq!(
            ConsulName::parse(wire("web.service.lon"), wire("."))
                .unwrap()
                .service(),
            Some(&b"web"[..])
        );
        assert_eq!(
            ConsulName::parse(wire("1.0.0.10.in-addr.arpa"), wire("10.in-addr.arpa")),
            None
        );
    }

    #[test]
    fn a_service_named_query_is_no_prepared_query() {
        assert!(parse("near.query.dc1").is_prepared_query());
        assert!(
            !parse("query.service").is_prepared_query()
                && !parse("v1.query.service").is_prepared_query()
        );
    }

    #[test]
    fn names_the_servers_from_any_zone() {
        for (zone, expected) in [
            ("consul", "consul.service.consul"),
            ("service.dc1.consul", "consul.service.dc1.consul"),
            ("connect.consul", "consul.service.consul"),
            ("east.peer.consul", "consul.service.consul"),
            ("team.ns.dc1.dc.consul", "consul.service.dc1.consul"),
            ("virtual.lon", "consul.service.lon"),
            ("10.in-addr.arpa", "consul.service.consul"),
        ] {
            assert_eq!(
                servers_name(&zone.parse().unwrap()).as_str(),
                expected,
                "{zone}"
            );
        }
    }
}
