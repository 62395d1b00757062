//! The bounds and the checks of one resource record.

use super::{CLASS_IN, HEADER_LEN, name, read_u16, read_u32, rtype};

/// Where one resource record lies in a message.
#[derive(Debug, Clone, Copy)]
pub(super) struct Record {
    pub start: usize,
    pub rtype: u16,
    pub class: u16,
    pub ttl: u32,
    /// Where the record's data begins.
    pub data: usize,
    pub end: usize,
}

impl Record {
    /// Finds the bounds of the record at `start`.
    #[inline]
    pub fn at(message: &[u8], start: usize) -> Option<Self> {
        let owner_end = name::skip(message, start)?;
        let data = owner_end + 10;
        let fields: &[u8; 10] = message.get(owner_end..)?.first_chunk()?;
        let end = data + usize::from(read_u16(fields, 8)?);
        if end > message.len() {
            return None;
        }
        Some(Self {
            start,
            rtype: read_u16(fields, 0)?,
            class: read_u16(fields, 2)?,
            ttl: read_u32(fields, 4)?,
            data,
            end,
        })
    }

    /// Like [`Record::at`], but also checks the owner, and the data of the types that clients depend on. The
    /// question's name must have been checked.
    pub fn checked(message: &[u8], start: usize) -> Option<Self> {
        let record = Self::at(message, start)?;
        let message = &message[..record.end];
        if name::pointer(message, start) != Some(HEADER_LEN) {
            name::check(message, start)?;
        }
        let data_end = match record.rtype {
            rtype::A if record.class == CLASS_IN => record.data + 4,
            rtype::AAAA if record.class == CLASS_IN => record.data + 16,
            rtype::NS | rtype::CNAME | rtype::PTR => name::check(message, record.data)?,
            rtype::MX => name::check(message, record.data + 2)?,
            rtype::SRV => name::check(message, record.data + 6)?,
            rtype::SOA => name::check(message, name::check(message, record.data)?)? + 20,
            _ => record.end,
        };
        if data_end == record.end {
            Some(record)
        } else {
            None
        }
    }

    /// The record at `start` and those after it, up to the first that is not whole.
    pub fn all_from(message: &[u8], start: usize) -> impl Iterator<Item = Self> + Clone {
        std::iter::successors(Self::at(message, start), |record| {
            Self::at(message, record.end)
        })
    }

    /// Where the first name in the data starts, for the types in which [`Record::checked`] checks one.
    pub fn target(&self) -> Option<usize> {
        match self.rtype {
            rtype::NS | rtype::CNAME | rtype::PTR | rtype::SOA => Some(self.data),
            rtype::MX => Some(self.data + 2),
            rtype::SRV => Some(self.data + 6),
            _ => None,
        }
    }

    /// Where the record's names start: the owner, and those in the data that [`Record::checked`] checks.
    pub fn names(&self, message: &[u8]) -> impl Iterator<Item = usize> + use<> {
        let mailbox = match self.rtype {
            rtype::SOA => name::skip(message, self.data),
            _ => None,
        };
        std::iter::once(self.start)
            .chain(self.target())
            .chain(mailbox)
    }

    /// Whether [`Record::names`] finds every name that may be compressed. RFC 3597 section 4 lists the old types in
    /// which that happens, and forbids it in all later ones.
    pub fn has_known_names(&self) -> bool {
        // MD, MF, MB, MG, MR, MINFO, RP, AFSDB, RT, SIG, PX, NXT and NAPTR.
        !matches!(
            self.rtype,
            3 | 4 | 7..=9 | 14 | 17 | 18 | 21 | 24 | 26 | 30 | 35
        )
    }

    pub fn owner_end(&self) -> usize {
        self.data - 10
    }

    pub fn ttl_offset(&self) -> usize {
        self.data - 6
    }

    /// RFC 2181 section 8 reads a TTL with its top bit set as zero.
    pub fn lifetime(&self) -> u32 {
        if self.ttl >> 31 == 0 { self.ttl } else { 0 }
    }
}
