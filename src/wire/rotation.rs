//! Gives each client a different first record, by moving bytes. Nothing is decoded or allocated.
//!
//! The records of one set repeat the same owner, type and class, here called the head. What differs (TTL, length and
//! data) is the body. Bodies change places and the first head stays, so that pointers to it remain right:
//!
//! ```text
//! head  body0 head body1 head body2      rotated by one:      head  body1 head body2 head body0
//! ```

use std::ops::Range;

use super::{Answer, Section, name, read_u16, record::Record, rtype};

/// A body's TTL and length.
const BODY_FIELDS_LEN: usize = 6;
/// An SRV record's priority, weight and port.
const SRV_FIELDS_LEN: usize = 6;

/// The first run of A, AAAA or SRV records in the answer section that can change places.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Run {
    /// Where the first record starts.
    start: u16,
    first_body: u16,
    end: u16,
    count: u16,
    /// Of each record but the first, which may spell out the owner that the others point to.
    head_len: u16,
    /// Later records may point at the targets, and must follow them.
    has_targets: bool,
    /// Where the additional section starts, or 0.
    additionals: u16,
    /// A name in the additional section points into that section, so its order is fixed.
    additionals_are_linked: bool,
}

impl Run {
    pub fn of(answer: Answer<'_>) -> Self {
        let mut run = Self::default();
        if answer.shape.answer_count() > 1 {
            for record in answer.records() {
                run.note(answer.bytes, &record.bounds, record.section);
            }
        }
        run
    }

    fn note(&mut self, message: &[u8], record: &Record, section: Section) {
        if section == Section::Answer && self.start == 0 {
            self.begin(message, record);
        } else if section == Section::Answer && self.is_continued_by(message, record) {
            self.head_len = (record.ttl_offset() - record.start) as u16;
            (self.end, self.count) = (record.end as u16, self.count + 1);
        } else if self.has_targets {
            self.note_later(message, record, section);
        }
    }

    fn begin(&mut self, message: &[u8], record: &Record) {
        let run = Self {
            start: record.start as u16,
            first_body: record.ttl_offset() as u16,
            end: record.end as u16,
            count: 1,
            has_targets: record.rtype == rtype::SRV,
            ..Self::default()
        };
        if matches!(record.rtype, rtype::A | rtype::AAAA | rtype::SRV)
            && run.can_move(message, record)
        {
            *self = run;
        }
    }

    fn is_continued_by(&self, message: &[u8], record: &Record) -> bool {
        if record.start != usize::from(self.end) {
            return false;
        }
        let (start, first_body) = (usize::from(self.start), usize::from(self.first_body));
        let head = &message[record.start..record.ttl_offset()];
        let is_same_set = if self.count > 1 {
            head == &message[self.head(message)]
        } else {
            let points_at_first = name::pointer(message, record.start) == Some(start);
            head == &message[start..first_body]
                || points_at_first && message[..first_body].ends_with(&head[2..])
        };
        is_same_set && self.can_move(message, record)
    }

    /// A target may move if it depends on nothing that moves, and stays within a pointer's reach. Only the first
    /// priority takes part, since a client that takes the first record must not be given a backup.
    fn can_move(&self, message: &[u8], record: &Record) -> bool {
        if !self.has_targets {
            return true;
        }
        let first_body = usize::from(self.first_body);
        let pointer = name::final_pointer(message, record.data + SRV_FIELDS_LEN);
        read_u16(message, record.data) == read_u16(message, first_body + BODY_FIELDS_LEN)
            && record.end <= name::POINTER_REACH
            && pointer.is_none_or(|(_, target)| target < first_body)
    }

    fn note_later(&mut self, message: &[u8], record: &Record, section: Section) {
        if !record.has_known_names() {
            self.count = 1;
            // No record can start here, so the run stays at one.
            self.end = 0;
        }
        if section == Section::Additional {
            if self.additionals == 0 {
                self.additionals = record.start as u16;
            }
            let points_into_section = |start| {
                name::final_pointer(message, start)
                    .is_some_and(|(_, target)| target >= self.additionals.into())
            };
            self.additionals_are_linked |= record.names(message).any(points_into_section);
        }
    }

    /// The second record's head.
    fn head(&self, message: &[u8]) -> Range<usize> {
        let start = body_end(message, self.first_body.into());
        start..start + usize::from(self.head_len)
    }

    /// Where each body lies.
    fn bodies(&self, message: &[u8]) -> impl Iterator<Item = Range<usize>> {
        let (head_len, mut start) = (usize::from(self.head_len), usize::from(self.first_body));
        (0..self.count).map(move |_| {
            let body = start..body_end(message, start);
            start = body.end + head_len;
            body
        })
    }

    /// `None` if rotating by so many places changes nothing. Only the first `room` bytes will be sent.
    pub fn rotated(&self, message: &[u8], places: usize, room: usize) -> Option<Rotation> {
        let places = places.checked_rem(self.count.into())?;
        if places == 0 {
            return None;
        }
        let new_first = self.bodies(message).nth(places)?.start;
        let first_body = usize::from(self.first_body);
        let end = usize::from(self.end);
        let len = message.len();
        let head = new_first - usize::from(self.head_len)..new_first;
        let (additionals, new_first_additional) =
            match self.additional_for(message, new_first, room) {
                Some(start) => (self.additionals.into(), start),
                None => (len, len),
            };
        let pieces = [
            0..first_body,
            new_first..end,
            head.clone(),
            first_body..head.start,
            end..additionals,
            new_first_additional..len,
            additionals..new_first_additional,
        ];
        Some(Rotation {
            pieces,
            moves_names: self.has_targets,
        })
    }

    /// The first additional record of a body's target. Consul lists them in the order of the answers, and simple clients
    /// pair the first address with the first port.
    fn additional_for(&self, message: &[u8], body: usize, room: usize) -> Option<usize> {
        if !(1..room).contains(&self.additionals.into()) || self.additionals_are_linked {
            return None;
        }
        let target = body + BODY_FIELDS_LEN + SRV_FIELDS_LEN;
        let mut starts =
            Record::all_from(message, self.additionals.into()).map(|record| record.start);
        starts.find(|&owner| name::are_equal(message, owner, target))
    }
}

fn body_end(message: &[u8], body: usize) -> usize {
    let data = body + BODY_FIELDS_LEN;
    data + usize::from(read_u16(message, data - 2).unwrap_or(0))
}

/// One new order of a message's bytes.
pub(super) struct Rotation {
    pieces: [Range<usize>; 7],
    /// Each record must then go through [`Rotation::repoint`].
    pub moves_names: bool,
}

impl Rotation {
    /// Appends the first `room` bytes of the rotated message.
    pub fn write(&self, out: &mut Vec<u8>, message: &[u8], mut room: usize) {
        for piece in &self.pieces {
            let length = piece.len().min(room);
            out.extend_from_slice(&message[piece.start..][..length]);
            room -= length;
        }
    }

    /// Makes the pointers in a record of the rotated message lead to where their names are now.
    pub fn repoint(&self, reply: &mut [u8], record: &Record) {
        for start in record.names(reply) {
            if let Some((at, target)) = name::final_pointer(reply, start) {
                reply[at..at + 2].copy_from_slice(&name::pointer_to(self.new_position(target)));
            }
        }
    }

    fn new_position(&self, old: usize) -> usize {
        let mut position = 0;
        for piece in &self.pieces {
            if piece.contains(&old) {
                return position + old - piece.start;
            }
            position += piece.len();
        }
        old
    }
}
