use std::fmt;

use hickory_proto::rr::RecordType;

use super::{
    keys::ZoneKey,
    store::{Known, StoreKey},
};
use crate::wire::{self, Question, Trail};

/// An admitted question, with what was worked out about it on the way in.
#[derive(Clone)]
pub(super) struct Lookup {
    pub question: Question,
    pub zone: ZoneKey,
    pub key: StoreKey,
    pub trail: Trail,
    pub known: Known,
}

impl Lookup {
    /// A keyed hash of the zone, the name and the subnet.
    pub fn name_hash(&self) -> u64 {
        self.key.question.name_hash
    }

    /// A hash of the whole question.
    pub fn hash(&self) -> u64 {
        /// 2^64 divided by the golden ratio, which spreads small numbers over all the bits.
        const SPREAD: u64 = 0x9e37_79b9_7f4a_7c15;
        let variant = u64::from(self.question.qtype()) << 16 | u64::from(self.question.bits());
        self.name_hash() ^ variant.wrapping_mul(SPREAD)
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
