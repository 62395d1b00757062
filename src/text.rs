//! Names, types, rcodes and files as people read and type them.

use std::{
    fmt::Write,
    fs::File,
    io::{self, Read},
    net::IpAddr,
    path::Path,
};

use hickory_proto::rr::{Name, RecordType};
use ring::digest::{SHA256, digest};

const LARGEST_FILE_MIB: u64 = 4;

const RCODES: [(u16, &str); 9] = [
    (0, "NOERROR"),
    (1, "FORMERR"),
    (2, "SERVFAIL"),
    (3, "NXDOMAIN"),
    (4, "NOTIMP"),
    (5, "REFUSED"),
    (6, "YXDOMAIN"),
    (9, "NOTAUTH"),
    (16, "BADVERS"),
];

/// A name with every unusual byte as `\DDD`, which is harmless anywhere and which `dig` reads back.
///
/// hickory's own form will not do: it escapes in octal, and turns punycode into look-alike letters.
pub fn name_text<'a>(labels: impl Iterator<Item = &'a [u8]>) -> String {
    let mut text = String::new();
    for label in labels {
        if !text.is_empty() {
            text.push('.');
        }
        for &byte in label {
            if byte.is_ascii_alphanumeric() || b"-_/".contains(&byte) {
                text.push(byte.into());
            } else {
                let _ = write!(text, "\\{byte:03}");
            }
        }
    }
    if text.is_empty() { ".".into() } else { text }
}

/// The name that holds the PTR record of an address.
pub fn reverse_name_text(address: IpAddr) -> String {
    name_text(Name::from(address).iter())
}

/// The labels of a name as `dig` would read it. A trailing dot makes no difference.
pub fn parse_name(text: &str) -> Result<Vec<Vec<u8>>, String> {
    if text == "." {
        return Ok(Vec::new());
    }
    let mut labels = Vec::new();
    let mut label = Vec::new();
    let mut rest = text.as_bytes();
    loop {
        rest = match rest {
            [] => break,
            [b'.', rest @ ..] => {
                labels.push(std::mem::take(&mut label));
                rest
            }
            [
                b'\\',
                a @ b'0'..=b'9',
                b @ b'0'..=b'9',
                c @ b'0'..=b'9',
                rest @ ..,
            ] => {
                let value = [a, b, c]
                    .iter()
                    .fold(0, |value, &&digit| value * 10 + u16::from(digit - b'0'));
                label.push(u8::try_from(value).map_err(|_| format!("\\{value} is not a byte"))?);
                rest
            }
            [b'\\'] | [b'\\', b'0'..=b'9', ..] => {
                return Err(
                    "a backslash needs three decimal digits, or one other character, after it"
                        .into(),
                );
            }
            [b'\\', byte, rest @ ..] | [byte, rest @ ..] => {
                label.push(*byte);
                rest
            }
        };
    }
    if !label.is_empty() || labels.is_empty() {
        labels.push(label);
    }
    if labels.iter().any(Vec::is_empty) {
        return Err("it has an empty label; write it like web.service.consul".into());
    }
    if labels.iter().any(|label| label.len() > 63) {
        return Err("a label is longer than 63 bytes".into());
    }
    if labels.iter().map(|label| label.len() + 1).sum::<usize>() > 254 {
        return Err("it is longer than 253 bytes".into());
    }
    Ok(labels)
}

/// The labels that [`parse_name`] gave, in wire form and lower case.
pub fn wire_name(labels: &[Vec<u8>]) -> Vec<u8> {
    let mut name = Vec::new();
    for label in labels {
        name.push(label.len() as u8);
        name.extend(label.to_ascii_lowercase());
    }
    name.push(0);
    name
}

pub fn type_text(qtype: u16) -> String {
    match RecordType::from(qtype) {
        RecordType::Unknown(_) | RecordType::ZERO => format!("TYPE{qtype}"),
        known => known.to_string(),
    }
}

pub fn parse_type(text: &str) -> Result<u16, String> {
    let text = text.to_ascii_uppercase();
    if let Ok(number) = text.strip_prefix("TYPE").unwrap_or(&text).parse() {
        return Ok(number);
    }
    match text.parse::<RecordType>() {
        Ok(known) => Ok(known.into()),
        Err(_) => Err("expected a record type such as A, AAAA, SRV, TXT, PTR or TYPE65".into()),
    }
}

pub fn rcode_text(rcode: u16) -> String {
    match known_rcode(rcode) {
        Some(name) => name.into(),
        None => format!("RCODE{rcode}"),
    }
}

pub fn known_rcode(rcode: u16) -> Option<&'static str> {
    RCODES
        .iter()
        .find(|(code, _)| *code == rcode)
        .map(|&(_, name)| name)
}

pub fn parse_rcode(text: &str) -> Result<u16, String> {
    let text = text.to_ascii_uppercase();
    if let Ok(number) = text.strip_prefix("RCODE").unwrap_or(&text).parse() {
        return Ok(number);
    }
    match RCODES.iter().find(|(_, name)| *name == text) {
        Some(&(code, _)) => Ok(code),
        None => {
            let names = RCODES.map(|(_, name)| name).join(", ");
            Err(format!("expected a number or one of {names}"))
        }
    }
}

/// Text from outside the program on one line, with control and invisible characters spelled out.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            ' '..='~' => safe.push(character),
            _ => safe.extend(character.escape_debug()),
        }
    }
    safe
}

/// The start of a peer's text, which may be of any length, made [`printable`].
pub fn excerpt(text: &str) -> String {
    printable(&text.chars().take(200).collect::<String>())
}

/// Reads a file that a person wrote. A file that is not UTF-8 gives [`io::ErrorKind::InvalidData`].
pub fn read_file(path: &Path) -> io::Result<String> {
    let text = String::from_utf8(read_bytes(path)?)
        .map_err(|_| io::Error::new(io::ErrorKind::InvalidData, "it is not UTF-8 text"))?;
    // Files that were joined have a byte order mark each. A mark that is left in silently hides a section of PEM.
    let lines = text.split_inclusive('\n');
    Ok(lines
        .map(|line| line.trim_start_matches('\u{feff}'))
        .collect())
}

/// What [`read_file`] reads, before it is taken as text.
pub fn read_bytes(path: &Path) -> io::Result<Vec<u8>> {
    let largest = LARGEST_FILE_MIB << 20;
    let mut bytes = Vec::new();
    File::open(path)?
        .take(largest + 1)
        .read_to_end(&mut bytes)?;
    if bytes.len() as u64 > largest {
        let complaint = format!("it is over {LARGEST_FILE_MIB} MiB");
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, complaint));
    }
    Ok(bytes)
}

/// "1 record", "2 records".
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Twelve hexadecimal digits by which people tell contents apart, like the short name of a Git commit.
pub fn short_digest(content: &[u8]) -> String {
    let hash = digest(&SHA256, content);
    let shown = hash.as_ref().iter().take(6);
    shown.map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    proptest! {
        #[test]
        fn any_name_prints_harmlessly_and_reads_back(labels in vec(vec(any::<u8>(), 1..40), 0..6)) {
            let text = name_text(labels.iter().map(Vec::as_slice));
            prop_assert!(text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_/.\\".contains(&byte)));
            prop_assert_eq!(parse_name(&text), Ok(labels));
        }

        #[test]
        fn any_type_or_rcode_reads_back(code: u16) {
            prop_assert_eq!(parse_type(&type_text(code)), Ok(code));
            prop_assert_eq!(parse_rcode(&rcode_text(code)), Ok(code));
        }
    }

    #[test]
    fn reads_names_as_people_type_them() {
        assert_eq!(parse_name("web.consul."), parse_name("web.consul"));
        assert_eq!(
            parse_name(r"a\.b.\027"),
            Ok(vec![b"a.b".to_vec(), vec![0x1b]])
        );
        for bad in [
            "",
            "a..b",
            ".a",
            "a..",
            r"a\",
            r"a\25",
            r"a\256",
            &"x".repeat(64),
            &"abc.".repeat(64),
        ] {
            assert!(parse_name(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn spells_out_what_a_terminal_would_obey() {
        assert_eq!(
            printable("\x1b[2J\n\u{9b}\u{202e}\"é\""),
            r#"\u{1b}[2J\n\u{9b}\u{202e}"é""#
        );
    }
}
