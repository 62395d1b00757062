//! A client's query, and the question that goes upstream for it.

use smallvec::SmallVec;

use super::{
    CLASS_ANY, CLASS_IN, HEADER_LEN, Header, MIN_UDP_SIZE, Subnet, Trail,
    edns::{self, DNSSEC_OK},
    flag, name, read_u16,
    record::Record,
    rtype, signature,
};

/// A question section: name, type and class. All but unusually long names fit without an allocation.
pub type QuestionBytes = SmallVec<[u8; 96]>;

/// What must be remembered of a query, besides its question, to reply to it.
#[derive(Debug, Clone, Copy)]
pub struct Request {
    pub(super) id: u16,
    pub(super) flags: u16,
    /// `None` without EDNS.
    pub(super) udp_size: Option<u16>,
    pub(super) dnssec_ok: bool,
    pub(super) wants_nsid: bool,
    pub subnet: Option<Subnet>,
}

impl Request {
    /// The largest UDP reply that this client may be sent.
    pub fn udp_limit(&self, ours: u16) -> usize {
        usize::from(self.udp_size.unwrap_or(0).min(ours).max(MIN_UDP_SIZE))
    }

    fn question_bits(&self) -> u16 {
        let dnssec_ok = if self.dnssec_ok { DNSSEC_OK as u16 } else { 0 };
        self.flags & (flag::RD | flag::CD) | dnssec_ok
    }
}

/// Why a query cannot be forwarded.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    Malformed,
    Opcode,
    EdnsVersion,
    /// A zone transfer, or a class other than IN and ANY.
    Unserved,
    /// With TSIG or SIG(0).
    Signed,
}

#[derive(Debug, Clone, Copy)]
pub struct Query<'a> {
    pub request: Request,
    /// In the client's spelling. Empty if the question could not be read, and then there is a fault.
    pub question: &'a [u8],
    pub trail: &'a [u8],
    pub fault: Option<Fault>,
}

impl<'a> Query<'a> {
    /// `None` if the packet deserves no reply at all.
    pub fn parse(packet: &'a [u8]) -> Option<Self> {
        let header = Header::read(packet)?;
        if header.flags & flag::QR != 0 {
            return None;
        }
        let request = Request {
            id: header.id,
            flags: header.flags,
            udp_size: None,
            dnssec_ok: false,
            wants_nsid: false,
            subnet: None,
        };
        let mut query = Self {
            request,
            question: &[],
            trail: &[],
            fault: None,
        };
        if query.read_sections(packet, header).is_none() {
            query.fault = Some(Fault::Malformed);
        }
        if header.flags & flag::OPCODE != 0 {
            query.fault = Some(Fault::Opcode);
        }
        Some(query)
    }

    fn read_sections(&mut self, packet: &'a [u8], header: Header) -> Option<()> {
        let mut at = HEADER_LEN;
        for _ in 0..header.questions {
            // No pointer in the first question passes this check, because there is nothing before it to point at.
            at = name::check(packet, at)? + 4;
        }
        let questions = packet.get(HEADER_LEN..at)?;
        if header.questions == 1 {
            self.question = questions;
            let is_transfer = matches!(read_u16(packet, at - 4)?, rtype::AXFR | rtype::IXFR);
            if is_transfer || !matches!(read_u16(packet, at - 2)?, CLASS_IN | CLASS_ANY) {
                self.fault = Some(Fault::Unserved);
            }
        }
        // The records are read all the same, since the error needs an OPT if the query has one (RFC 6891 section 7).
        for (section, count) in header.counts.into_iter().enumerate() {
            for _ in 0..count {
                let record = Record::at(packet, at)?;
                name::check(packet, at)?;
                if record.rtype == rtype::OPT {
                    if section != 2 || packet[at] != 0 || self.request.udp_size.is_some() {
                        return None;
                    }
                    self.read_opt(record, &packet[record.data..record.end])?;
                } else if signature::is_signature(packet, &record) {
                    self.fault = Some(Fault::Signed);
                }
                at = record.end;
            }
        }
        if header.questions == 1 {
            Some(())
        } else {
            None
        }
    }

    fn read_opt(&mut self, opt: Record, options: &'a [u8]) -> Option<()> {
        self.request.udp_size = Some(opt.class);
        self.request.dnssec_ok = opt.ttl & DNSSEC_OK != 0;
        let [_, version, ..] = opt.ttl.to_be_bytes();
        if version != 0 {
            self.fault = Some(Fault::EdnsVersion);
            return Some(());
        }
        edns::read_options(options, |code, data| {
            match code {
                edns::SUBNET => self.request.subnet = Some(Subnet::parse(data)?),
                edns::NSID => self.request.wants_nsid = true,
                edns::TRAIL => self.trail = data,
                _ => {}
            }
            Some(())
        })
    }
}

/// Everything in a query that could change its answer. Queries with equal questions can share one.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Question {
    bytes: QuestionBytes,
    /// The RD and CD header bits, and the DO bit, none of which overlap.
    bits: u16,
    pub subnet: Option<Subnet>,
}

impl Question {
    /// The question of a query that has no fault, in lower case, in class IN and without a subnet.
    pub fn of(query: &Query<'_>) -> Self {
        let mut bytes = QuestionBytes::from_slice(query.question);
        if let Some(class) = bytes.last_chunk_mut() {
            *class = CLASS_IN.to_be_bytes();
        }
        Self::lowered(bytes, query.request.question_bits())
    }

    /// The question that `request` would have for this name and type, without a subnet.
    pub fn on_behalf_of(request: &Request, name: &[u8], qtype: u16) -> Self {
        Self::new(name, qtype).with_flags(request.question_bits(), None)
    }

    /// An ordinary recursive question for a name in wire form.
    pub fn new(name: &[u8], qtype: u16) -> Self {
        let mut bytes = SmallVec::from_slice(name);
        bytes.extend_from_slice([qtype.to_be_bytes(), CLASS_IN.to_be_bytes()].as_flattened());
        Self::lowered(bytes, flag::RD)
    }

    /// The same question about another name, without a subnet.
    pub fn about(&self, name: &[u8]) -> Self {
        Self {
            bits: self.bits,
            ..Self::new(name, self.qtype())
        }
    }

    /// With the [`Question::bits`] and the subnet of another.
    pub fn with_flags(self, bits: u16, subnet: Option<Subnet>) -> Self {
        Self {
            bits,
            subnet,
            ..self
        }
    }

    fn lowered(mut bytes: QuestionBytes, bits: u16) -> Self {
        let name_len = bytes.len().saturating_sub(4);
        // Length bytes are below 64, so they are never letters.
        bytes[..name_len].make_ascii_lowercase();
        Self {
            bytes,
            bits,
            subnet: None,
        }
    }

    /// Splits a question section into its name and type.
    pub fn split(question: &[u8]) -> (&[u8], u16) {
        let (name, fields) = question.split_at(question.len().saturating_sub(4));
        (name, read_u16(fields, 0).unwrap_or(0))
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn name(&self) -> &[u8] {
        Self::split(&self.bytes).0
    }

    pub fn qtype(&self) -> u16 {
        Self::split(&self.bytes).1
    }

    /// Tells apart questions that differ only in their flags.
    pub fn bits(&self) -> u16 {
        self.bits
    }

    /// Appends the upstream query. AD is always asked for, and cleared again for clients that did not ask.
    pub fn write(&self, out: &mut Vec<u8>, id: u16, udp_size: u16, trail: &Trail) {
        let flags = self.bits & (flag::RD | flag::CD) | flag::AD;
        out.extend_from_slice(
            &Header {
                id,
                flags,
                questions: 1,
                counts: [0, 0, 1],
            }
            .to_bytes(),
        );
        out.extend_from_slice(&self.bytes);
        edns::write_opt(out, udp_size, u32::from(self.bits) & DNSSEC_OK, |out| {
            if let Some(subnet) = &self.subnet {
                subnet.write(out, false);
            }
            trail.write(out);
        });
    }

    /// Appends the upstream query for a server that does not know EDNS. Such a server may not know AD either.
    pub fn write_without_edns(&self, out: &mut Vec<u8>, id: u16) {
        let flags = self.bits & (flag::RD | flag::CD);
        out.extend_from_slice(
            &Header {
                id,
                flags,
                questions: 1,
                counts: [0; 3],
            }
            .to_bytes(),
        );
        out.extend_from_slice(&self.bytes);
    }
}
