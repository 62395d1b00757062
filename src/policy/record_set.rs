//! The records of one name and type, as an operator writes them.

use std::{fmt, net::Ipv4Addr, str::FromStr, time::Duration};

use foldhash::{HashMap, HashSet};
use hickory_proto::{
    rr::{
        Name, RData, RecordType,
        rdata::{CNAME, NS, PTR, SRV, TXT},
    },
    serialize::binary::{BinDecoder, BinEncodable, Restrict},
};
use serde::{Deserialize, Serialize};

use super::DomainName;
use crate::wire;

/// What a message of 65,535 bytes has left after its header, the longest question, and an OPT record with options.
const ROOM_FOR_RECORDS: usize = 64_000;
/// A compressed owner, the type, the class, the TTL and the data's length.
const RECORD_OVERHEAD: usize = 12;
/// RFC 1035 section 3.3.
const LONGEST_STRING: usize = 255;
/// RFC 2181 section 8.
const LONGEST_TTL: u64 = i32::MAX as u64;

/// The types that a fixed record or an override can have.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum FixedType {
    A,
    Aaaa,
    Cname,
    Srv,
    Txt,
    Ptr,
    Ns,
}

impl FixedType {
    const ALL: [Self; 7] = [
        Self::A,
        Self::Aaaa,
        Self::Cname,
        Self::Srv,
        Self::Txt,
        Self::Ptr,
        Self::Ns,
    ];
    pub const NAMES: &[&str] = &["A", "AAAA", "CNAME", "SRV", "TXT", "PTR", "NS"];

    pub fn record_type(self) -> RecordType {
        match self {
            Self::A => RecordType::A,
            Self::Aaaa => RecordType::AAAA,
            Self::Cname => RecordType::CNAME,
            Self::Srv => RecordType::SRV,
            Self::Txt => RecordType::TXT,
            Self::Ptr => RecordType::PTR,
            Self::Ns => RecordType::NS,
        }
    }

    pub fn code(self) -> u16 {
        self.record_type().into()
    }

    /// Whether one name cannot have both types: a CNAME stands alone (RFC 1034 section 3.6.2).
    pub fn excludes(self, other: Self) -> bool {
        self != other && (self == Self::Cname || other == Self::Cname)
    }

    fn advice(self) -> &'static str {
        match self {
            Self::A => {
                "write one IPv4 address, such as 192.0.2.8; an IPv6 address needs the type AAAA"
            }
            Self::Aaaa => {
                "write one IPv6 address, such as 2001:db8::8; an IPv4 address needs the type A"
            }
            Self::Cname | Self::Ptr | Self::Ns => "write one domain name, such as db.example.com",
            Self::Srv => {
                "write priority, weight, port and target as one value, such as \"1 1 5432 db.example.com\""
            }
            Self::Txt => {
                "write plain text, or strings of up to 255 bytes in double quotes as in a zone file"
            }
        }
    }
}

impl FromStr for FixedType {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = Self::ALL
            .into_iter()
            .find(|rtype| rtype.to_string().eq_ignore_ascii_case(text));
        found.ok_or_else(|| {
            format!(
                "{text:?} is not one of the types {}",
                Self::NAMES.join(", ")
            )
        })
    }
}

impl fmt::Display for FixedType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.record_type().into())
    }
}

/// Why values do not make a [`RecordSet`].
#[derive(Debug, thiserror::Error)]
pub enum RecordError {
    #[error("a record needs at least one value; {}", .0.advice())]
    NoValue(FixedType),
    #[error("{value:?} is not a valid {rtype} value; {advice}")]
    BadValue {
        index: usize,
        value: String,
        rtype: FixedType,
        advice: &'static str,
    },
    #[error("a CNAME has one target; keep one of the values")]
    SeveralTargets,
    #[error("a name with a CNAME can have no other record; remove one")]
    BesideCname,
    #[error(
        "the values take over {ROOM_FOR_RECORDS} bytes, which no DNS message holds; remove some"
    )]
    TooLarge,
}

#[derive(Debug, Clone, PartialEq)]
pub struct RecordSet {
    name: DomainName,
    rtype: FixedType,
    /// Each record's data, as it goes into a message.
    wire_data: Vec<Box<[u8]>>,
    ttl: u32,
}

impl RecordSet {
    /// A value that is given twice counts once. Commas separate values too, except in TXT.
    pub fn parse(
        name: DomainName,
        rtype: FixedType,
        values: &[impl AsRef<str>],
        ttl: Duration,
    ) -> Result<Self, RecordError> {
        let mut set = GrowingSet::new(name, rtype, ttl.as_secs().min(LONGEST_TTL) as u32);
        for (index, written) in values.iter().enumerate() {
            let is_separator = |c| c == ',' && rtype != FixedType::Txt;
            for value in written.as_ref().split(is_separator) {
                let Some(data) = parse_value(rtype, value) else {
                    return Err(RecordError::BadValue {
                        index,
                        value: value.into(),
                        rtype,
                        advice: rtype.advice(),
                    });
                };
                let encoded = data.to_bytes().map_err(|_| RecordError::TooLarge)?;
                set.add(encoded.into())?;
            }
        }
        if set.records.wire_data.is_empty() {
            return Err(RecordError::NoValue(rtype));
        }
        Ok(set.finish())
    }

    pub fn name(&self) -> &DomainName {
        &self.name
    }

    pub fn rtype(&self) -> FixedType {
        self.rtype
    }

    /// Decodes the records on each call, so this is for display and not for the fast path.
    pub fn data(&self) -> Vec<RData> {
        let decoded = self.wire_data.iter().flat_map(|data| {
            let length = Restrict::new(data.len() as u16);
            RData::read(&mut BinDecoder::new(data), self.rtype.record_type(), length)
        });
        decoded.collect()
    }

    pub fn wire_data(&self) -> &[Box<[u8]>] {
        &self.wire_data
    }

    /// In seconds.
    pub fn ttl(&self) -> u32 {
        self.ttl
    }

    /// Where a CNAME points.
    pub fn target(&self) -> Option<DomainName> {
        match (self.rtype, self.wire_data()) {
            (FixedType::Cname, [target]) => Some(DomainName::from_wire(target)),
            _ => None,
        }
    }
}

/// A set that takes one value at a time, at a cost that does not grow with the number of values.
struct GrowingSet {
    records: RecordSet,
    seen: HashSet<Box<[u8]>>,
    /// What the records take in a message.
    size: usize,
}

impl GrowingSet {
    fn new(name: DomainName, rtype: FixedType, ttl: u32) -> Self {
        let records = RecordSet {
            name,
            rtype,
            wire_data: Vec::new(),
            ttl,
        };
        Self {
            records,
            seen: HashSet::default(),
            size: 0,
        }
    }

    fn add(&mut self, encoded: Box<[u8]>) -> Result<(), RecordError> {
        if self.seen.contains(&encoded) {
            return Ok(());
        }
        if self.records.rtype == FixedType::Cname && !self.seen.is_empty() {
            return Err(RecordError::SeveralTargets);
        }
        let size = self.size + RECORD_OVERHEAD + encoded.len();
        if size > ROOM_FOR_RECORDS {
            return Err(RecordError::TooLarge);
        }
        self.size = size;
        self.seen.insert(encoded.clone());
        self.records.wire_data.push(encoded);
        Ok(())
    }

    fn finish(mut self) -> RecordSet {
        self.records.wire_data.shrink_to_fit();
        self.records
    }
}

/// Joins the sets that share a name and a type.
#[derive(Default)]
pub struct JoinedSets(HashMap<DomainName, Vec<GrowingSet>>);

impl JoinedSets {
    /// The shorter TTL holds for all (RFC 2181 section 5.2).
    pub fn add(&mut self, new: RecordSet) -> Result<(), RecordError> {
        let sets = self.0.entry(new.name.clone()).or_default();
        let position = match sets.iter().position(|set| set.records.rtype == new.rtype) {
            Some(position) => position,
            None => {
                let mut types = sets.iter().map(|set| set.records.rtype);
                if types.any(|earlier| earlier.excludes(new.rtype)) {
                    return Err(RecordError::BesideCname);
                }
                // Nearly every name has one type, and there may be tens of thousands of names.
                sets.reserve_exact(1);
                sets.push(GrowingSet::new(new.name, new.rtype, new.ttl));
                sets.len() - 1
            }
        };
        let set = &mut sets[position];
        set.records.ttl = set.records.ttl.min(new.ttl);
        new.wire_data.into_iter().try_for_each(|data| set.add(data))
    }

    /// The sets of one name are in the order in which they were first added.
    pub(super) fn into_sets(self) -> impl Iterator<Item = RecordSet> {
        self.0.into_values().flatten().map(GrowingSet::finish)
    }
}

fn parse_value(rtype: FixedType, value: &str) -> Option<RData> {
    let fields: Vec<_> = value.split_whitespace().collect();
    Some(match (rtype, fields.as_slice()) {
        (FixedType::A, [address]) => RData::A(address.parse().ok()?),
        (FixedType::Aaaa, [address]) => RData::AAAA(address.parse().ok()?),
        (FixedType::Cname, [target]) => RData::CNAME(CNAME(parse_target(target)?)),
        (FixedType::Ptr, [target]) => RData::PTR(PTR(parse_target(target)?)),
        (FixedType::Ns, [target]) => RData::NS(NS(parse_target(target)?)),
        (FixedType::Srv, [priority, weight, port, target]) => RData::SRV(SRV::new(
            priority.parse().ok()?,
            weight.parse().ok()?,
            port.parse().ok()?,
            parse_target(target)?,
        )),
        (FixedType::Txt, _) => parse_text(value)?,
        _ => return None,
    })
}

fn parse_text(value: &str) -> Option<RData> {
    if value.trim_start().starts_with('"') {
        return RData::try_from_str(RecordType::TXT, value).ok();
    }
    // A zone file's rules would split plain text at its spaces, and end it at a semicolon.
    let mut strings: Vec<_> = value.as_bytes().chunks(LONGEST_STRING).collect();
    if strings.is_empty() {
        strings.push(&[]);
    }
    TXT::try_new(strings.into_iter()).ok().map(RData::TXT)
}

fn parse_target(text: &str) -> Option<Name> {
    let name = DomainName::parse_record_name(text).ok()?;
    // An address and a wildcard are well-formed as names, but neither is ever meant as a target.
    if name.as_str().parse::<Ipv4Addr>().is_ok() || name.wildcard_parent().is_some() {
        return None;
    }
    Name::from_labels(wire::labels(name.wire())).ok()
}
