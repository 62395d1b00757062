use std::{fmt, hash::BuildHasher};

use foldhash::quality::FixedState;
use hickory_proto::rr::RecordType;

use super::keys::ZoneKey;
use crate::{
    policy,
    wire::{self, Question, Trail},
};

/// Makes the store's keys. Every worker has the same secret seed, so that a client cannot choose names that collide.
#[derive(Clone)]
pub(super) struct NameHasher(FixedState);

impl NameHasher {
    pub fn new(seed: u64) -> Self {
        Self(FixedState::with_seed(seed))
    }

    /// Keeps a zone's stored answers apart from those of a zone that it replaces.
    pub fn identity(&self, zone: &policy::Zone) -> u64 {
        self.0.hash_one((zone.name.wire(), zone.kind))
    }

    pub fn name_hash(&self, zone_identity: u64, question: &Question) -> u64 {
        self.0
            .hash_one((zone_identity, question.name(), question.subnet))
    }
}

/// An admitted question, with what was worked out about it on the way in.
#[derive(Clone)]
pub(super) struct Lookup {
    pub question: Question,
    pub zone: ZoneKey,
    /// A keyed hash of the zone, the name and the subnet.
    pub name_hash: u64,
    pub trail: Trail,
    /// A last good answer is stored for it.
    pub has_last_good: bool,
    /// The stored answer is too large to trust to UDP.
    pub is_large: bool,
}

impl Lookup {
    /// A hash of the whole question.
    pub fn hash(&self) -> u64 {
        /// 2^64 divided by the golden ratio, which spreads small numbers over all the bits.
        const SPREAD: u64 = 0x9e37_79b9_7f4a_7c15;
        let variant = u64::from(self.question.qtype()) << 16 | u64::from(self.question.bits());
        self.name_hash ^ variant.wrapping_mul(SPREAD)
    }
}

/// For the log. A name may hold any bytes, so all but printable ASCII is escaped.
impl fmt::Display for Lookup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for label in wire::labels(self.question.name()) {
            write!(f, "{}.", label.escape_ascii())?;
        }
        write!(f, " {}", RecordType::from(self.question.qtype()))
    }
}
