//! Where a question's answer is stored: under its *subject*, the service, node or prepared query that it is about.
//! A name that is about none of them is its own subject.

use std::{
    hash::{BuildHasher, Hash, Hasher},
    num::NonZeroU64,
};

use foldhash::quality::FixedState;

use super::{eviction::Worth, rules::StoreRules};
use crate::{
    policy::{
        self,
        consul_name::{self, ConsulName, LookupKind},
    },
    wire::{self, Question, rtype},
};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(in crate::engine) enum SubjectKind {
    Service,
    Node,
    PreparedQuery,
    /// A service of the mesh, of a peer or of a namespace. Each of its names is a subject of its own.
    OtherService,
    /// Any other name that Consul answers itself.
    ConsulName,
    /// A name that a resolver answers, whose records may differ each time and prove nothing about each other.
    #[default]
    OtherName,
}

impl SubjectKind {
    fn of(name: &ConsulName<'_>) -> Self {
        match name.kind() {
            None | Some(LookupKind::Address) => Self::ConsulName,
            Some(_) if name.is_structural() => Self::ConsulName,
            Some(_) if !name.has_plain_scope() => Self::OtherService,
            Some(LookupKind::Service) => Self::Service,
            Some(LookupKind::Node) => Self::Node,
            Some(LookupKind::PreparedQuery) => Self::PreparedQuery,
            Some(_) => Self::OtherService,
        }
    }

    /// Whether a datacenter's catalog alone decides its answers.
    pub(super) fn is_in_catalog(self) -> bool {
        matches!(self, Self::Service | Self::Node)
    }

    fn has_spellings(self) -> bool {
        matches!(self, Self::Service | Self::Node | Self::PreparedQuery)
    }
}

/// Tells apart the answers of one subject. The answers of one name sort together.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::engine) struct QuestionKey {
    /// A keyed hash of the zone, the name and the subnet.
    pub name_hash: u64,
    qtype: u16,
    /// The RD, CD and DO bits, where they can change the answer.
    bits: u16,
}

#[derive(Debug, Clone, Copy, Default)]
pub(in crate::engine) struct StoreKey {
    /// A keyed hash of the zone and the subject.
    pub subject: u64,
    pub kind: SubjectKind,
    pub question: QuestionKey,
}

impl StoreKey {
    /// How hard the store tries to keep records for this question.
    pub(super) fn worth(&self, question: &Question) -> Worth {
        match self.kind {
            _ if !is_main_type(question.qtype()) || question.subnet.is_some() => Worth::Other,
            SubjectKind::Service | SubjectKind::Node => Worth::Catalog,
            SubjectKind::PreparedQuery | SubjectKind::OtherService => Worth::Indirect,
            SubjectKind::ConsulName | SubjectKind::OtherName => Worth::Other,
        }
    }
}

/// Whether clients find services by this type.
pub(super) fn is_main_type(qtype: u16) -> bool {
    matches!(qtype, rtype::A | rtype::AAAA | rtype::SRV | rtype::TXT)
}

/// Makes the store's keys. Every worker has the same secret seed, so that a client cannot choose names that collide.
#[derive(Clone)]
pub(in crate::engine) struct NameHasher(FixedState);

impl NameHasher {
    pub fn new(seed: u64) -> Self {
        Self(FixedState::with_seed(seed))
    }

    /// Keeps a zone's stored answers apart from those of a zone that it replaces.
    pub fn identity(&self, zone: &policy::Zone) -> u64 {
        self.0.hash_one((zone.name.wire(), zone.kind))
    }

    pub fn key(&self, rules: &StoreRules, question: &Question) -> StoreKey {
        let name = rules.own_name(question.name());
        let name_hash = self
            .0
            .hash_one((rules.identity, question.name(), question.subnet));
        let kind = match &name {
            Some(name) => SubjectKind::of(name),
            None if rules.is_consul && !rules.zone.is_root() => SubjectKind::ConsulName,
            None => SubjectKind::OtherName,
        };
        let subject = match &name {
            Some(name) if kind.has_spellings() => match single_label(name) {
                Some(label) => self.subject(rules, kind, [label], question.subnet),
                None => self.subject(rules, kind, name.subject(), question.subnet),
            },
            _ => name_hash,
        };
        StoreKey {
            subject,
            kind,
            question: QuestionKey {
                name_hash,
                qtype: question.qtype(),
                bits: if name.is_some() { 0 } else { question.bits() },
            },
        }
    }

    /// The subject of all the names of a service.
    pub fn service(&self, rules: &StoreRules, service: &str) -> u64 {
        self.subject(rules, SubjectKind::Service, [service.as_bytes()], None)
    }

    fn subject<'a>(
        &self,
        rules: &StoreRules,
        kind: SubjectKind,
        labels: impl IntoIterator<Item = &'a [u8]>,
        subnet: Option<wire::Subnet>,
    ) -> u64 {
        let mut hasher = self.0.build_hasher();
        (rules.identity, kind, subnet).hash(&mut hasher);
        for label in labels {
            label.hash(&mut hasher);
        }
        hasher.finish()
    }
}

/// The subject's name, unless that is all the labels before the kind.
fn single_label<'a>(name: &ConsulName<'a>) -> Option<&'a [u8]> {
    match name.kind() {
        Some(LookupKind::PreparedQuery) => name.rfc_2782().map(|(query, _)| query),
        _ => name.service(),
    }
}

/// A datacenter's label or a tag, as a hash.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::engine) struct HashedLabel(NonZeroU64);

impl HashedLabel {
    fn of(lower_case: impl Hash) -> Self {
        Self(NonZeroU64::MIN | FixedState::default().hash_one(lower_case))
    }

    pub fn of_datacenter(name: &str) -> Self {
        Self::of(name.to_ascii_lowercase().as_bytes())
    }
}

/// Which of its subject's instances a name asks for.
#[derive(Debug, Clone, Copy)]
pub(super) struct Selection {
    tag: Option<HashedLabel>,
    datacenter: Option<HashedLabel>,
    /// Every Consul knows this spelling. To another spelling, a server may say NXDOMAIN although the subject exists.
    pub is_universal: bool,
}

/// Whether one selection holds all the instances of another.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Inclusion {
    Certain,
    /// If the datacenter that one of them names is the local one, which is not known.
    Possible,
    None,
}

impl Selection {
    pub fn of(question: &Question, kind: SubjectKind, rules: &StoreRules) -> Self {
        let name = match rules.own_name(question.name()) {
            Some(name) if kind.has_spellings() => name,
            _ => {
                return Self {
                    tag: None,
                    datacenter: None,
                    is_universal: true,
                };
            }
        };
        let tag = name.tag();
        let has_selector = wire::labels(question.name()).any(consul_name::is_selector);
        let suits_type = name.rfc_2782().is_none() || question.qtype() == rtype::SRV;
        Self {
            tag: if tag.is_empty() {
                None
            } else {
                Some(HashedLabel::of(&tag))
            },
            datacenter: name.datacenter().map(HashedLabel::of),
            is_universal: suits_type && !(has_selector && name.datacenter().is_some()),
        }
    }

    pub fn has_tag(&self) -> bool {
        self.tag.is_some()
    }

    pub fn is_local(&self, rules: &StoreRules) -> bool {
        self.datacenter.is_none() || self.datacenter == rules.datacenter()
    }

    /// Whether both are about the same datacenter, whatever their tags.
    pub fn shares_datacenter(&self, other: &Self, rules: &StoreRules) -> Inclusion {
        let local = rules.datacenter();
        match (self.datacenter.or(local), other.datacenter.or(local)) {
            (own, theirs) if own == theirs => Inclusion::Certain,
            (Some(_), Some(_)) => Inclusion::None,
            _ => Inclusion::Possible,
        }
    }

    /// A tag's answer says nothing of other tags, nor of the instances that have lost the tag.
    pub fn includes(&self, other: &Self, rules: &StoreRules) -> Inclusion {
        if self.tag.is_some() && self.tag != other.tag {
            return Inclusion::None;
        }
        self.shares_datacenter(other, rules)
    }
}
