//! What an answer says, in a form that can be compared: order, letter case, TTLs and the SOA make no difference.

use std::hash::{BuildHasher, Hasher};

use arrayvec::ArrayVec;
use foldhash::quality::FixedState;

use super::{Answer, MAX_NAME_LEN, RecordView, name, record::Record, rtype};

/// The priority and the weight, which lead an SRV record's data.
const SRV_RANKING_LEN: usize = 4;
/// The most bytes that stand before a name in a record's data, which is in an SRV record.
const MAX_FIELDS_LEN: usize = 6;

/// One thing that an answer holds: an address, an instance's host and port, or the data of another record.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AnswerMember {
    pub rtype: u16,
    hash: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Contents {
    digest: u64,
    /// The A and AAAA records of the answer section.
    pub addresses: u16,
}

impl Contents {
    /// A sum, so that the order of the records makes no difference.
    #[inline]
    fn add(&mut self, message: &[u8], record: &Record) {
        self.digest = self.digest.wrapping_add(hash_data(message, record, 0));
    }
}

impl Answer<'_> {
    pub fn contents(&self) -> Contents {
        let mut contents = Contents {
            digest: self.shape.rcode.into(),
            addresses: 0,
        };
        for record in self.telling_answers() {
            contents.add(self.bytes, &record.bounds);
            contents.addresses += u16::from(rtype::is_address(record.rtype()));
        }
        for record in self.additional_addresses() {
            contents.add(self.bytes, &record.bounds);
        }
        contents
    }

    /// An instance stays the same member when only its weight changes.
    pub fn members(&self) -> impl Iterator<Item = AnswerMember> {
        let records = self.telling_answers().chain(self.additional_addresses());
        records.map(|record| {
            let skipped = match record.rtype() {
                rtype::SRV => SRV_RANKING_LEN,
                _ => 0,
            };
            AnswerMember {
                rtype: record.rtype(),
                hash: hash_data(self.bytes, &record.bounds, skipped) as u32,
            }
        })
    }

    /// The answer section, less an SOA, whose serial Consul changes every second.
    fn telling_answers(&self) -> impl Iterator<Item = RecordView<'_>> {
        self.answers().filter(|record| record.rtype() != rtype::SOA)
    }

    /// The addresses that come with SRV records.
    pub fn additional_addresses(&self) -> impl Iterator<Item = RecordView<'_>> {
        self.additionals()
            .filter(|record| rtype::is_address(record.rtype()))
    }
}

/// Hashes a record's type and data, less its first `skipped` bytes.
#[inline]
fn hash_data(message: &[u8], record: &Record, skipped: usize) -> u64 {
    let start = record.data + skipped;
    match record.target() {
        Some(target) if !name::is_canonical(&message[target..record.end]) => {
            hash_with_canonical_name(record.rtype, &message[start..target], message, target)
        }
        _ => hash(record.rtype, &message[start..record.end]),
    }
}

/// Consul's SRV targets never need this copy.
#[cold]
fn hash_with_canonical_name(rtype: u16, fields: &[u8], message: &[u8], name: usize) -> u64 {
    let mut data = ArrayVec::<u8, { MAX_FIELDS_LEN + MAX_NAME_LEN }>::new();
    data.extend(fields.iter().copied());
    data.extend(name::expand_in_lower_case(message, name));
    hash(rtype, &data)
}

#[inline]
fn hash(rtype: u16, data: &[u8]) -> u64 {
    let mut hasher = FixedState::with_seed(rtype.into()).build_hasher();
    hasher.write(data);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use hickory_proto::{
        op::{Message, OpCode, Query},
        rr::{self, Name, RData, RecordType, rdata::SRV},
    };

    use super::*;
    use crate::wire;

    /// Of an SRV answer whose instances are each a node, a weight and the last byte of an address.
    fn read(ttl: u32, instances: &[(&str, u16, u8)]) -> (Contents, Vec<AnswerMember>) {
        let name = |text: &str| Name::from_ascii(text).unwrap();
        let service = name("web.service.consul.");
        let mut message = Message::response(0, OpCode::Query);
        message.add_query(Query::query(service.clone(), RecordType::SRV));
        for &(node, weight, host) in instances {
            let node = name(&format!("{node}.node.consul."));
            let instance = RData::SRV(SRV::new(1, weight, 80, node.clone()));
            message.add_answer(rr::Record::from_rdata(service.clone(), ttl, instance));
            let address = RData::A(rr::rdata::A::new(10, 0, 0, host));
            message.add_additional(rr::Record::from_rdata(node, ttl, address));
        }
        let (bytes, mut scratch) = (message.to_vec().unwrap(), None);
        let answer = wire::scan(&bytes, &mut scratch).unwrap();
        let mut members: Vec<_> = answer.members().collect();
        members.sort_unstable();
        (answer.contents(), members)
    }

    #[test]
    fn order_case_and_ttl_are_no_difference_and_a_weight_makes_no_other_member() {
        let original = read(0, &[("a", 1, 1), ("b", 1, 2)]);
        assert_eq!(read(30, &[("B", 1, 2), ("a", 1, 1)]), original);

        let reweighted = read(0, &[("a", 5, 1), ("b", 1, 2)]);
        assert!(reweighted.0 != original.0 && reweighted.1 == original.1);

        // A long target is tested 16 bytes at a time.
        let long = "a-node-with-a-name-of-some-forty-letters";
        for capital in 0..long.len() {
            let mut spelled = long.to_owned();
            spelled[capital..=capital].make_ascii_uppercase();
            assert_eq!(read(0, &[(&spelled, 1, 1)]), read(0, &[(long, 1, 1)]));
        }

        let moved = read(0, &[("a", 1, 3), ("b", 1, 2)]);
        assert!(moved.0 != original.0 && moved.1 != original.1);
    }
}
