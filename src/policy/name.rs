use std::{fmt, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};

/// A configured domain name, in lower case. A trailing dot makes no difference.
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
        crate::wire::suffixes(other.wire()).any(|suffix| suffix == self.wire())
    }
}

impl FromStr for DomainName {
    type Err = String;

    fn from_str(given: &str) -> Result<Self, String> {
        if given == "." {
            return Ok(Self {
                text: ".".into(),
                wire: [0].into(),
            });
        }
        let text = given
            .strip_suffix('.')
            .unwrap_or(given)
            .to_ascii_lowercase();
        let invalid = |why: &str| Err(format!("{given:?} is not a domain name: {why}"));
        let mut wire = Vec::new();
        for label in text.split('.') {
            if label.is_empty() {
                return invalid(
                    "it has an empty label; write it like \"dc1.consul\", or \".\" for the root",
                );
            }
            if label.len() > 63 {
                return invalid("a label is longer than 63 characters");
            }
            // RFC 2317 puts a slash in the names of small reverse zones.
            if let Some(odd) = label
                .chars()
                .find(|&c| !c.is_ascii_alphanumeric() && !"-_/".contains(c))
            {
                return invalid(&format!(
                    "it contains {odd:?}; use letters, digits, '-' and '_'"
                ));
            }
            wire.push(label.len() as u8);
            wire.extend_from_slice(label.as_bytes());
        }
        wire.push(0);
        if wire.len() > 255 {
            return invalid("it is longer than 253 characters");
        }
        Ok(Self {
            text: text.into(),
            wire: wire.into(),
        })
    }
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
