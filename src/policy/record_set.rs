//! The records of one name and type, as an operator writes them.

use std::{collections::HashSet, fmt, str::FromStr, time::Duration};

use hickory_proto::{
    rr::{RData, RecordType, rdata::TXT},
    serialize::binary::BinEncodable,
};
use serde::{Deserialize, Serialize};

use super::DomainName;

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
}

impl FixedType {
    const ALL: [Self; 6] = [
        Self::A,
        Self::Aaaa,
        Self::Cname,
        Self::Srv,
        Self::Txt,
        Self::Ptr,
    ];
    pub const NAMES: &[&str] = &["A", "AAAA", "CNAME", "SRV", "TXT", "PTR"];

    pub fn record_type(self) -> RecordType {
        match self {
            Self::A => RecordType::A,
            Self::Aaaa => RecordType::AAAA,
            Self::Cname => RecordType::CNAME,
            Self::Srv => RecordType::SRV,
            Self::Txt => RecordType::TXT,
            Self::Ptr => RecordType::PTR,
        }
    }

    pub fn code(self) -> u16 {
        self.record_type().into()
    }

    fn advice(self) -> &'static str {
        match self {
            Self::A => {
                "write one IPv4 address, such as 192.0.2.8; an IPv6 address needs the type AAAA"
            }
            Self::Aaaa => {
                "write one IPv6 address, such as 2001:db8::8; an IPv4 address needs the type A"
            }
            Self::Cname | Self::Ptr => "write one domain name, such as db.example.com",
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
    #[error(
        "the values take over {ROOM_FOR_RECORDS} bytes, which no DNS message holds; remove some"
    )]
    TooLarge,
}

#[derive(Debug, Clone, PartialEq)]
pub struct RecordSet {
    name: DomainName,
    rtype: FixedType,
    data: Vec<RData>,
    /// The same, as it goes into a message.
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
        let mut data = Vec::new();
        for (index, written) in values.iter().enumerate() {
            let is_separator = |c| c == ',' && rtype != FixedType::Txt;
            for value in written.as_ref().split(is_separator) {
                let bad_value = |advice| RecordError::BadValue {
                    index,
                    value: value.into(),
                    rtype,
                    advice,
                };
                data.push(parse_value(rtype, value).map_err(bad_value)?);
            }
        }
        let (data, wire_data) = distinct(rtype, data)?;
        Ok(Self {
            name,
            rtype,
            data,
            wire_data,
            ttl: ttl.as_secs().min(LONGEST_TTL) as u32,
        })
    }

    /// Adds another set of this name and type. The shorter TTL holds for all (RFC 2181 section 5.2).
    pub fn extend(&mut self, other: &Self) -> Result<(), RecordError> {
        (self.data, self.wire_data) = distinct(self.rtype, [self.data(), other.data()].concat())?;
        self.ttl = self.ttl.min(other.ttl);
        Ok(())
    }

    pub fn name(&self) -> &DomainName {
        &self.name
    }

    pub fn rtype(&self) -> FixedType {
        self.rtype
    }

    pub fn data(&self) -> &[RData] {
        &self.data
    }

    pub fn wire_data(&self) -> &[Box<[u8]>] {
        &self.wire_data
    }

    /// In seconds.
    pub fn ttl(&self) -> u32 {
        self.ttl
    }

    /// Where it points, if it is a CNAME.
    pub fn target(&self) -> Option<DomainName> {
        let [RData::CNAME(target)] = self.data.as_slice() else {
            return None;
        };
        target.to_ascii().parse().ok()
    }
}

type WireData = Vec<Box<[u8]>>;

/// The data without repeats, and its wire form, if one answer can hold it.
fn distinct(rtype: FixedType, mut data: Vec<RData>) -> Result<(Vec<RData>, WireData), RecordError> {
    let mut seen = HashSet::new();
    data.retain(|item| seen.insert(item.clone()));
    let encoded = data
        .iter()
        .map(|item| item.to_bytes().map(Vec::into_boxed_slice));
    let wire_data: WireData = encoded
        .collect::<Result<_, _>>()
        .map_err(|_| RecordError::TooLarge)?;
    let size: usize = wire_data
        .iter()
        .map(|item| RECORD_OVERHEAD + item.len())
        .sum();
    match data.len() {
        0 => Err(RecordError::NoValue(rtype)),
        2.. if rtype == FixedType::Cname => Err(RecordError::SeveralTargets),
        _ if size > ROOM_FOR_RECORDS => Err(RecordError::TooLarge),
        _ => Ok((data, wire_data)),
    }
}

fn parse_value(rtype: FixedType, value: &str) -> Result<RData, &'static str> {
    let advice = rtype.advice();
    if rtype == FixedType::Txt && !value.trim_start().starts_with('"') {
        // The zone file's rules would split plain text at its spaces, and end it at a semicolon.
        let strings = if value.is_empty() {
            vec![&[][..]]
        } else {
            value.as_bytes().chunks(LONGEST_STRING).collect()
        };
        return TXT::try_new(strings.into_iter())
            .map(RData::TXT)
            .map_err(|_| advice);
    }
    // The parser ignores what follows the fields that it needs, and wants a name's trailing dot.
    let fields: Vec<_> = value.split_whitespace().collect();
    let text = match (rtype, fields.as_slice()) {
        (FixedType::Txt, _) => value.to_owned(),
        (FixedType::A | FixedType::Aaaa, [address]) if !address.contains(';') => {
            (*address).to_owned()
        }
        (FixedType::Cname | FixedType::Ptr, [target]) => absolute(target).ok_or(advice)?,
        (FixedType::Srv, [priority, weight, port, target]) => {
            format!(
                "{priority} {weight} {port} {}",
                absolute(target).ok_or(advice)?
            )
        }
        _ => return Err(advice),
    };
    RData::try_from_str(rtype.record_type(), &text).map_err(|_| advice)
}

/// An address is well-formed as a name, but is never meant as one.
fn absolute(target: &str) -> Option<String> {
    let name = target
        .parse::<DomainName>()
        .ok()
        .filter(|name| name.as_str().parse::<std::net::Ipv4Addr>().is_err())?;
    Some(format!("{}.", name.as_str().trim_end_matches('.')))
}
