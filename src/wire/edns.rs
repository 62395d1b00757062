//! The OPT record and the options that the gateway understands.

use std::net::IpAddr;

use arrayvec::ArrayVec;

use super::{read_u16, rtype};

pub(super) const OPT_LEN: usize = 11;
pub(super) const DNSSEC_OK: u32 = 0x8000;

pub(super) const NSID: u16 = 3;
pub(super) const SUBNET: u16 = 8;
pub(super) const EXTENDED_ERROR: u16 = 15;
/// From the range for local use (RFC 6891 section 9).
pub(super) const TRAIL: u16 = 65_353;

/// Passes each option's code and data to `visit`. `None` if the list is malformed or `visit` says so.
pub(super) fn read_options<'a>(
    mut list: &'a [u8],
    mut visit: impl FnMut(u16, &'a [u8]) -> Option<()>,
) -> Option<()> {
    while !list.is_empty() {
        let (option, rest) = list.split_at_checked(4 + usize::from(read_u16(list, 2)?))?;
        visit(read_u16(option, 0)?, &option[4..])?;
        list = rest;
    }
    Some(())
}

/// Appends an OPT record whose options are written by `options`.
pub(super) fn write_opt(
    out: &mut Vec<u8>,
    udp_size: u16,
    ttl: u32,
    options: impl FnOnce(&mut Vec<u8>),
) {
    out.push(0);
    out.extend_from_slice([rtype::OPT.to_be_bytes(), udp_size.to_be_bytes()].as_flattened());
    out.extend_from_slice(&ttl.to_be_bytes());
    with_length(out, options);
}

pub(super) fn write_option(out: &mut Vec<u8>, code: u16, data: impl FnOnce(&mut Vec<u8>)) {
    out.extend_from_slice(&code.to_be_bytes());
    with_length(out, data);
}

pub(super) fn with_length(out: &mut Vec<u8>, body: impl FnOnce(&mut Vec<u8>)) {
    out.extend_from_slice(&[0, 0]);
    let start = out.len();
    body(out);
    let length = (out.len() - start) as u16;
    out[start - 2..start].copy_from_slice(&length.to_be_bytes());
}

/// IANA's address family numbers. Some clients, such as older versions of `dig +subnet=0`, give none with an empty prefix.
const NO_FAMILY: u8 = 0;
const IPV4: u8 = 1;
const IPV6: u8 = 2;

/// A client subnet (RFC 7871).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Subnet {
    family: u8,
    prefix: u8,
    address: [u8; 16],
}

impl Subnet {
    /// The client's whole address: Consul finds the nearest node by matching it exactly.
    pub fn host(ip: IpAddr) -> Self {
        match ip.to_canonical() {
            IpAddr::V4(ip) => Self {
                family: IPV4,
                prefix: 32,
                address: (u128::from(ip.to_bits()) << 96).to_be_bytes(),
            },
            IpAddr::V6(ip) => Self {
                family: IPV6,
                prefix: 128,
                address: ip.octets(),
            },
        }
    }

    /// `None` for an unknown family, too few or too many octets, or bits beyond the prefix (RFC 7871 section 6).
    pub(super) fn parse(data: &[u8]) -> Option<Self> {
        let (&[0, family, prefix, _scope], given) = data.split_first_chunk()? else {
            return None;
        };
        let longest = match family {
            NO_FAMILY => 0,
            IPV4 => 32,
            IPV6 => 128,
            _ => return None,
        };
        if prefix > longest || given.len() != usize::from(prefix.div_ceil(8)) {
            return None;
        }
        let mut address = [0; 16];
        address[..given.len()].copy_from_slice(given);
        let beyond_prefix = u128::from_be_bytes(address).unbounded_shl(prefix.into());
        if beyond_prefix != 0 {
            return None;
        }
        Some(Self {
            family,
            prefix,
            address,
        })
    }

    /// Whether the option data in a reply names this subnet. An empty prefix has nothing to compare.
    pub(super) fn is_echoed_by(&self, data: &[u8]) -> bool {
        self.prefix == 0 || Self::parse(data) == Some(*self)
    }

    fn significant(&self) -> &[u8] {
        &self.address[..usize::from(self.prefix.div_ceil(8))]
    }

    pub(super) fn option_len(&self) -> usize {
        8 + self.significant().len()
    }

    /// `scoped` says that the answer holds for this subnet only.
    pub(super) fn write(&self, out: &mut Vec<u8>, scoped: bool) {
        write_option(out, SUBNET, |out| {
            out.extend_from_slice(&[
                0,
                self.family,
                self.prefix,
                if scoped { self.prefix } else { 0 },
            ]);
            out.extend_from_slice(self.significant());
        });
    }
}

/// An extended DNS error (RFC 8914).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ExtendedError {
    pub code: u16,
    pub text: &'static str,
}

impl ExtendedError {
    pub const OTHER: u16 = 0;
    pub const STALE_ANSWER: u16 = 3;
    pub const FORGED_ANSWER: u16 = 4;
    pub const PROHIBITED: u16 = 18;
    pub const NOT_AUTHORITATIVE: u16 = 20;
    pub const NOT_SUPPORTED: u16 = 21;
    pub const NO_REACHABLE_AUTHORITY: u16 = 22;
    pub const NETWORK_ERROR: u16 = 23;

    pub(super) fn option_len(&self) -> usize {
        6 + self.text.len()
    }

    pub(super) fn write(&self, out: &mut Vec<u8>) {
        write_option(out, EXTENDED_ERROR, |out| {
            out.extend_from_slice(&self.code.to_be_bytes());
            out.extend_from_slice(self.text.as_bytes());
        });
    }
}

/// The random marks of the gateways that a query has passed, by which one recognises a forwarding loop.
#[derive(Debug, Clone, Default)]
pub struct Trail(ArrayVec<[u8; 4], 8>);

impl Trail {
    /// The received trail with `mark` added. `None` if the mark was there already, or the trail is full.
    pub fn extended(received: &[u8], mark: [u8; 4]) -> Option<Self> {
        let (marks, _) = received.as_chunks();
        if marks.contains(&mark) {
            return None;
        }
        let mut trail = ArrayVec::try_from(marks).ok()?;
        trail.try_push(mark).ok()?;
        Some(Self(trail))
    }

    pub(super) fn write(&self, out: &mut Vec<u8>) {
        write_option(out, TRAIL, |out| {
            out.extend_from_slice(self.0.as_flattened())
        });
    }
}
