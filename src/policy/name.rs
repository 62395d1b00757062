//! Domain names as the configuration and the commands take them.

use std::{fmt, str::FromStr, sync::Arc};

use serde::{Deserialize, Deserializer, Serialize, de};

use crate::{text, wire};

const WILDCARD_LABEL: &[u8] = b"\x01*";

/// A domain name in lower case. A trailing dot makes no difference.
///
/// `parse` and `Deserialize` take only the names of zones and hosts, which go into file names and URLs.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct DomainName {
    text: Arc<str>,
    wire: Arc<[u8]>,
}

impl DomainName {
    /// The name without a trailing dot; the root is ".".
    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// The name as length-prefixed labels, ending in the root's zero.
    pub fn wire(&self) -> &[u8] {
        &self.wire
    }

    pub fn is_root(&self) -> bool {
        self.as_str() == "."
    }

    /// Whether `other` is this name or lies below it.
    pub fn covers(&self, other: &DomainName) -> bool {
        wire::is_within(other.wire(), self.wire())
    }

    /// For a name whose first label is `*`, the rest in wire form.
    pub fn wildcard_parent(&self) -> Option<&[u8]> {
        self.wire.strip_prefix(WILDCARD_LABEL)
    }

    /// Reads any name that a client could ask for, as `dig` and every command do.
    pub fn parse_any(given: &str) -> Result<Self, String> {
        match text::parse_name(given) {
            Ok(labels) => Ok(Self::from_wire(&text::wire_name(&labels))),
            Err(why) => Err(not_a_name(given, &why)),
        }
    }

    /// For `#[serde(deserialize_with)]`.
    pub fn deserialize_any<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::parse_any(&String::deserialize(deserializer)?).map_err(de::Error::custom)
    }

    /// Reads the name or the target of a record. A service's name may hold any character, but a space, a letter
    /// outside ASCII, a URL or a port is a mistake. Such characters can still be written as `\DDD`.
    pub fn parse_record_name(given: &str) -> Result<Self, String> {
        let last_label = given
            .trim_end_matches('.')
            .rsplit('.')
            .next()
            .unwrap_or_default();
        if given != "*" {
            check_characters(given, last_label, is_host_character)?;
        }
        check_characters(given, given, |c| {
            c.is_ascii_graphic() && !",;@\"'".contains(c)
        })?;
        if given.contains("://") {
            return Err(not_a_name(given, "it is a URL; write only its host"));
        }
        Self::parse_any(given)
    }

    /// `name` is a whole, uncompressed name.
    pub fn from_wire(name: &[u8]) -> Self {
        let name = name.to_ascii_lowercase();
        let mut text = text::name_text(wire::labels(&name));
        if name.starts_with(WILDCARD_LABEL) {
            text = text.replacen(r"\042", "*", 1);
        }
        Self {
            text: text.into(),
            wire: name.into(),
        }
    }
}

impl FromStr for DomainName {
    type Err = String;

    fn from_str(given: &str) -> Result<Self, String> {
        check_characters(given, given, is_host_character)?;
        Self::parse_any(given)
    }
}

/// RFC 2317 puts a slash in the names of small reverse zones.
fn is_host_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || "-_/.".contains(character)
}

/// Checks `part`, which is all or some of `given`. The error quotes `given`.
fn check_characters(given: &str, part: &str, is_allowed: fn(char) -> bool) -> Result<(), String> {
    match part.chars().find(|&character| !is_allowed(character)) {
        Some(odd) => {
            let why = format!("it contains {odd:?}; use letters, digits, '-' and '_'");
            Err(not_a_name(given, &why))
        }
        None => Ok(()),
    }
}

fn not_a_name(given: &str, why: &str) -> String {
    format!("{given:?} is not a domain name: {why}")
}

impl TryFrom<String> for DomainName {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<DomainName> for String {
    fn from(name: DomainName) -> String {
        name.as_str().to_owned()
    }
}

impl fmt::Display for DomainName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl fmt::Debug for DomainName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(text: &str) -> DomainName {
        text.parse().unwrap()
    }

    #[test]
    fn case_and_trailing_dot_make_no_difference() {
        assert_eq!(name("DC1.Consul."), name("dc1.consul"));
        assert_eq!(name("dc1.consul").wire(), b"\x03dc1\x06consul\0");
    }

    #[test]
    fn an_unusual_name_prints_harmlessly_and_reads_back() {
        for (given, printed) in [
            (
                "Orders:Admin.service.consul.",
                r"orders\058admin.service.consul",
            ),
            ("*.apps.example", "*.apps.example"),
            (r"a\032\027.b", r"a\032\027.b"),
            ("*", "*"),
        ] {
            let read = DomainName::parse_record_name(given).unwrap();
            assert_eq!(read.as_str(), printed);
            assert_eq!(DomainName::parse_record_name(printed), Ok(read));
            assert!(
                given.parse::<DomainName>().is_err(),
                "{given} is no zone or host"
            );
        }
    }

    #[test]
    fn a_mistake_is_no_name_for_a_record() {
        for mistake in [
            "db.example:5432",
            "http://db.example",
            "a b.example",
            "a,b.example",
            "bücher.example",
            "::1",
            "a.*",
        ] {
            assert!(DomainName::parse_record_name(mistake).is_err(), "{mistake}");
        }
    }

    #[test]
    fn covers_whole_labels_only() {
        assert!(name("consul").covers(&name("dc1.consul")));
        assert!(name(".").covers(&name("consul")));
        assert!(!name("consul").covers(&name("myconsul")));
    }

    #[test]
    fn refuses_malformed_names() {
        for bad in [
            "",
            "a..b",
            ".consul",
            "*.consul",
            "a b",
            &"x".repeat(64),
            &"abc.".repeat(64),
        ] {
            assert!(bad.parse::<DomainName>().is_err(), "{bad}");
        }
    }
}
