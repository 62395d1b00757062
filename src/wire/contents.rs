//! What an answer says, in a form that can be compared: order, letter case, TTLs and the SOA make no difference.

use std::hash::{BuildHasher, Hasher};

use foldhash::quality::FixedState;

use super::{Answer, RecordView, Section, name, record::Record, rtype};

/// The priority and the weight, which lead an SRV record's data.
const SRV_RANKING_LEN: usize = 4;

/// One thing that an answer holds: an address, an instance's host and port, or the data of another record.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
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

impl Answer<'_> {
    pub fn contents(&self) -> Contents {
        let mut contents = Contents {
            digest: self.shape.rcode.into(),
            addresses: 0,
        };
        for record in self.telling_records() {
            let hash = hash_data(self.bytes, &record.bounds, 0);
            contents.digest = contents.digest.wrapping_add(hash);
            contents.addresses +=
                u16::from(record.section == Section::Answer && rtype::is_address(record.rtype()));
        }
        contents
    }

    /// An instance stays the same member when only its weight changes.
    pub fn members(&self) -> impl Iterator<Item = AnswerMember> {
        self.telling_records().map(|record| {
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

    /// The answer section, and the addresses that come with SRV records.
    fn telling_records(&self) -> impl Iterator<Item = RecordView<'_>> {
        self.records().filter(|record| match record.section {
            Section::Answer => record.rtype() != rtype::SOA,
            Section::Authority => false,
            Section::Additional => rtype::is_address(record.rtype()),
        })
    }
}

/// Hashes a record's type and data, less its first `skipped` bytes.
fn hash_data(message: &[u8], record: &Record, skipped: usize) -> u64 {
    let mut hasher = FixedState::with_seed(record.rtype.into()).build_hasher();
    let name_start = record.names(message).nth(1);
    hasher.write(&message[record.data + skipped..name_start.unwrap_or(record.end)]);
    if let Some(start) = name_start {
        let name = &message[start..record.end];
        // Consul's SRV targets need no copy.
        if name::is_canonical(name) {
            hasher.write(name);
        } else {
            hasher.write(&name::expand_in_lower_case(message, start));
        }
    }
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

        let moved = read(0, &[("a", 1, 3), ("b", 1, 2)]);
        assert!(moved.0 != original.0 && moved.1 != original.1);
    }
}
