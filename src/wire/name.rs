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

/// The checked name at `start` of a message, without compression.
pub(super) fn expand(message: &[u8], start: usize) -> NameBytes {
    let mut name = NameBytes::new();
    walk(message, start, |label| name.extend(label.iter().copied()));
    name
}

pub(super) fn expand_in_lower_case(message: &[u8], start: usize) -> NameBytes {
    let mut name = expand(message, start);
    name.make_ascii_lowercase();
    name
}

/// Whether these bytes of a name have no pointer and no capital letter.
pub(super) fn is_canonical(name: &[u8]) -> bool {
    // With no early exit, the compiler tests many bytes at once.
    let mut needs_work = false;
    for byte in name {
        needs_work |= !byte.is_ascii() | byte.is_ascii_uppercase();
    }
    !needs_work
}

/// Follows the possibly compressed name at `start`, passing each label with its length byte to `visit`.
/// Returns where the name ends in place, or `None` if it is malformed.
pub(super) fn walk(message: &[u8], start: usize, mut visit: impl FnMut(&[u8])) -> Option<usize> {
    let (mut at, mut segment_start) = (start, start);
    let mut end = None;
    let (mut length, mut jumps) = (0, 0);
    loop {
        let first = *message.get(at)?;
        match first {
            0..=63 => {
                let label = message.get(at..at + 1 + usize::from(first))?;
                length += label.len();
                if length > MAX_NAME_LEN {
                    return None;
                }
                visit(label);
                at += label.len();
                if first == 0 {
                    return Some(end.unwrap_or(at));
                }
            }
            0xc0.. => {
                let target = pointer(message, at)?;
                // Pointing only backwards rules out loops, and keeps every name valid when the tail is cut off.
                jumps += 1;
                if !(HEADER_LEN..segment_start).contains(&target) || jumps > MAX_JUMPS {
                    return None;
                }
                end.get_or_insert(at + 2);
                (at, segment_start) = (target, target);
            }
            _ => return None,
        }
    }
}

/// Where the name at `start` ends, after checking all of it.
pub(super) fn check(message: &[u8], start: usize) -> Option<usize> {
    walk(message, start, |_| {})
}

/// Where the name at `start` ends, without following its pointer.
pub(super) fn skip(message: &[u8], mut at: usize) -> Option<usize> {
    loop {
        match *message.get(at)? {
            0 => return Some(at + 1),
            length @ 1..=63 => at += 1 + usize::from(length),
            0xc0.. => return Some(at + 2),
            _ => return None,
        }
    }
}

/// Where the pointer at `at` leads, if there is one.
pub(super) fn pointer(message: &[u8], at: usize) -> Option<usize> {
    read_u16(message, at)?
        .checked_sub(POINTER_TAG)
        .map(usize::from)
}

/// The position and target of the pointer that ends the name at `start`, if one does.
pub(super) fn final_pointer(message: &[u8], mut at: usize) -> Option<(usize, usize)> {
    while let length @ 1..=63 = *message.get(at)? {
        at += 1 + usize::from(length);
    }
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
