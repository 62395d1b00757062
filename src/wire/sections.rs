//! Reads the records of a checked answer one by one, for the rules that look past its shape.

use super::{
    Answer, HEADER_LEN, NameBytes, Question, name, read_u16, read_u32, record::Record, rtype,
};

/// BIND follows 11 CNAMEs, and Unbound as many. A longer chain is taken for a loop.
pub const MAX_CHAIN_LEN: usize = 16;

/// In the order of a message.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Section {
    Answer,
    Authority,
    Additional,
}

/// One record of an answer. The names that it gives are uncompressed and in lower case.
#[derive(Debug, Clone, Copy)]
pub struct RecordView<'a> {
    pub section: Section,
    pub(super) bounds: Record,
    message: &'a [u8],
}

impl RecordView<'_> {
    pub fn rtype(&self) -> u16 {
        self.bounds.rtype
    }

    /// For a signature, the type that it covers. For any other record, its own type.
    pub fn covered_type(&self) -> u16 {
        match self.bounds.rtype {
            rtype::RRSIG => read_u16(self.message, self.bounds.data).unwrap_or(rtype::RRSIG),
            own => own,
        }
    }

    pub fn owner(&self) -> NameBytes {
        name::expand_in_lower_case(self.message, self.bounds.start)
    }

    /// The owner's labels, in the backend's letter case. Cheaper than [`RecordView::owner`].
    pub fn owner_labels(&self) -> impl Iterator<Item = &[u8]> {
        name::labels_at(self.message, self.bounds.start).map(|label| &label[1..])
    }

    /// Whether the owner is the question's name. Cheaper than [`RecordView::owner`].
    pub fn is_about_question(&self) -> bool {
        name::are_equal(self.message, self.bounds.start, HEADER_LEN)
    }

    /// The first name in the data, for the types that have one.
    pub fn target(&self) -> Option<NameBytes> {
        let start = self.bounds.target()?;
        Some(name::expand_in_lower_case(self.message, start))
    }
}

/// The records of one section that are still to be read.
#[derive(Clone)]
struct SectionRecords<'a> {
    message: &'a [u8],
    section: Section,
    at: usize,
    left: u16,
}

impl<'a> Iterator for SectionRecords<'a> {
    type Item = RecordView<'a>;

    #[inline]
    fn next(&mut self) -> Option<RecordView<'a>> {
        self.left = self.left.checked_sub(1)?;
        let bounds = Record::at(self.message, self.at)?;
        self.at = bounds.end;
        Some(RecordView {
            section: self.section,
            bounds,
            message: self.message,
        })
    }
}

impl<'a> Answer<'a> {
    /// The records of all three sections.
    pub fn records(self) -> impl Iterator<Item = RecordView<'a>> + Clone {
        self.answers()
            .chain(self.section(Section::Authority))
            .chain(self.additionals())
    }

    pub fn answers(self) -> impl Iterator<Item = RecordView<'a>> + Clone {
        self.section(Section::Answer)
    }

    pub(super) fn additionals(self) -> impl Iterator<Item = RecordView<'a>> + Clone {
        self.section(Section::Additional)
    }

    fn section(self, section: Section) -> SectionRecords<'a> {
        SectionRecords {
            message: self.bytes,
            section,
            at: self.shape.starts[section as usize].into(),
            left: self.shape.counts[section as usize],
        }
    }

    /// The targets of the CNAME chain that starts at the question's name, and at most [`MAX_CHAIN_LEN`] of them.
    /// The chain's records may come in any order, and among others such as DNAME, RRSIG and TXT.
    pub fn cname_targets(self) -> impl Iterator<Item = NameBytes> + use<'a> {
        let target_of = move |owner: usize| {
            let mut cnames = self
                .answers()
                .filter(|record| record.rtype() == rtype::CNAME);
            let cname =
                cnames.find(|cname| name::are_equal(self.bytes, cname.bounds.start, owner))?;
            Some(cname.bounds.data)
        };
        std::iter::successors(target_of(HEADER_LEN), move |&target| target_of(target))
            .take(MAX_CHAIN_LEN)
            .map(move |target| name::expand_in_lower_case(self.bytes, target))
    }

    /// The name that the rcode and the SOA are about: the end of the CNAME chain, or else the question's (RFC 6604).
    pub(super) fn last_name(self) -> NameBytes {
        let last_target = self.cname_targets().last();
        last_target.unwrap_or_else(|| name::expand_in_lower_case(self.bytes, HEADER_LEN))
    }

    pub fn soa_serial(self) -> Option<u32> {
        /// The serial is the first of five numbers that end the record.
        const NUMBERS_LEN: usize = 20;
        let soa = self.records().find(|record| record.rtype() == rtype::SOA)?;
        read_u32(self.bytes, soa.bounds.end - NUMBERS_LEN)
    }

    /// Whether the answer section has a record of the asked type for `owner`, which is in lower case.
    pub fn has_data_for(self, owner: &[u8]) -> bool {
        let (_, qtype) = Question::split(self.question());
        self.answers()
            .any(|record| record.rtype() == qtype && record.owner()[..] == *owner)
    }
}
