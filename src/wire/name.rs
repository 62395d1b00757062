//! Domain names in wire form: whole ones, and the compressed ones inside a message.

use arrayvec::ArrayVec;

use super::{HEADER_LEN, read_u16};

/// An uncompressed name.
pub type NameBytes = ArrayVec<u8, MAX_NAME_LEN>;

pub const MAX_NAME_LEN: usize = 255;
/// One for each label of the longest name. Without a cap, chains of pointers would cost quadratic time.
const MAX_JUMPS: usize = 128;
/// A pointer has 14 bits, so it leads only to positions below this.
pub(super) const POINTER_REACH: usize = 0x4000;
const POINTER_TAG: u16 = 0xc000;

/// The labels of an uncompressed name, from the left.
pub fn labels(name: &[u8]) -> impl Iterator<Item = &[u8]> + Clone {
    suffixes(name)
        .filter_map(|suffix| suffix.get(1..=usize::from(suffix[0])))
        .filter(|label| !label.is_empty())
}

/// An uncompressed name and each of its ancestors, down to the root.
pub fn suffixes(name: &[u8]) -> impl Iterator<Item = &[u8]> + Clone {
    fn non_empty(rest: &[u8]) -> Option<&[u8]> {
        if rest.is_empty() { None } else { Some(rest) }
    }
    std::iter::successors(non_empty(name), |name| {
        non_empty(name.get(1 + usize::from(name[0])..)?)
    })
}

/// Whether an uncompressed name is `ancestor` or lies below it, whatever the letter case.
pub fn is_within(name: &[u8], ancestor: &[u8]) -> bool {
    suffixes(name).any(|suffix| suffix.eq_ignore_ascii_case(ancestor))
}

/// Whether an uncompressed name in lower case lies under `arpa`, as the names of addresses do.
pub fn is_reverse_name(name: &[u8]) -> bool {
    labels(name).last() == Some(b"arpa")
}

/// The labels of the checked name at `start` of a message, each with its length byte, and without the root.
pub(super) fn labels_at(message: &[u8], mut at: usize) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        while let Some(target) = pointer(message, at) {
            at = target;
        }
        let label = match *message.get(at)? {
            0 => return None,
            length => message.get(at..=at + usize::from(length))?,
        };
        at += label.len();
        Some(label)
    })
}

/// The checked name at `start` of a message, without compression.
pub(super) fn expand(message: &[u8], start: usize) -> NameBytes {
    let mut name = NameBytes::new();
    for label in labels_at(message, start).chain([&[0][..]]) {
        // A checked name always fits.
        let _ = name.try_extend_from_slice(label);
    }
    name
}

pub(super) fn expand_in_lower_case(message: &[u8], start: usize) -> NameBytes {
    let mut name = expand(message, start);
    name.make_ascii_lowercase();
    name
}

/// Whether these bytes of a name have no pointer and no capital letter.
pub(super) fn is_canonical(name: &[u8]) -> bool {
    // With a fixed length and no early exit, the compiler tests all the bytes at once.
    #[inline]
    fn has_none<const N: usize>(bytes: &[u8; N]) -> bool {
        let mut needs_work = false;
        for byte in bytes {
            needs_work |= !byte.is_ascii() | byte.is_ascii_uppercase();
        }
        !needs_work
    }
    match name.last_chunk::<16>() {
        Some(last) => has_none(last) && name.as_chunks::<16>().0.iter().all(has_none),
        None => name.as_chunks::<1>().0.iter().all(has_none),
    }
}

/// Where the labels from `at` stop: at the root label, at a pointer, or at a byte that is neither.
fn end_of_labels(message: &[u8], mut at: usize) -> Option<usize> {
    while let length @ 1..=63 = *message.get(at)? {
        at += 1 + usize::from(length);
    }
    Some(at)
}

/// Where the possibly compressed name at `start` ends in place, after checking all of it.
#[inline]
pub(super) fn check(message: &[u8], start: usize) -> Option<usize> {
    let (mut segment, mut end) = (start, None);
    let mut length = 1;
    for _ in 0..=MAX_JUMPS {
        let stop = end_of_labels(message, segment)?;
        length += stop - segment;
        if length > MAX_NAME_LEN {
            return None;
        }
        if message[stop] == 0 {
            return Some(end.unwrap_or(stop + 1));
        }
        let target = pointer(message, stop)?;
        // Pointing only backwards rules out loops, and keeps every name valid when the tail is cut off.
        if !(HEADER_LEN..segment).contains(&target) {
            return None;
        }
        end.get_or_insert(stop + 2);
        segment = target;
    }
    None
}

/// Where the name at `start` ends, without following its pointer.
pub(super) fn skip(message: &[u8], start: usize) -> Option<usize> {
    let stop = end_of_labels(message, start)?;
    match message[stop] {
        0 => Some(stop + 1),
        0xc0.. => Some(stop + 2),
        _ => None,
    }
}

/// Where the pointer at `at` leads, if there is one.
pub(super) fn pointer(message: &[u8], at: usize) -> Option<usize> {
    read_u16(message, at)?
        .checked_sub(POINTER_TAG)
        .map(usize::from)
}

/// The position and target of the pointer that ends the name at `start`, if one does.
pub(super) fn final_pointer(message: &[u8], start: usize) -> Option<(usize, usize)> {
    let at = end_of_labels(message, start)?;
    Some((at, pointer(message, at)?))
}

pub(super) fn pointer_to(target: usize) -> [u8; 2] {
    (POINTER_TAG | target as u16).to_be_bytes()
}

/// Whether two checked names of one message are the same, whatever their compression and letter case.
pub(super) fn are_equal(message: &[u8], mut first: usize, mut second: usize) -> bool {
    let label = |at: usize| message.get(at..=at + usize::from(*message.get(at)?));
    // Each turn takes a jump or a label, and a checked name has at most `MAX_JUMPS` of either.
    for _ in 0..3 * MAX_JUMPS + 1 {
        match (pointer(message, first), pointer(message, second)) {
            _ if first == second => return true,
            (Some(target), _) => first = target,
            (_, Some(target)) => second = target,
            (None, None) => match label(first).zip(label(second)) {
                Some(([0], [0])) => return true,
                Some((one, other)) if one.eq_ignore_ascii_case(other) => {
                    (first, second) = (first + one.len(), second + one.len());
                }
                _ => return false,
            },
        }
    }
    false
}
