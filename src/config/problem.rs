//! What is wrong with a configuration, and where it was written.

use std::fmt::{self, Write};

use figment::value::{Num, Value};

/// Where a value stands, such as `zones`, `0`, `backends`, `1`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct KeyPath(pub Vec<String>);

impl KeyPath {
    pub fn dotted(path: &str) -> Self {
        Self(path.split('.').map(String::from).collect())
    }

    pub fn child(&self, step: impl ToString) -> Self {
        let mut path = self.clone();
        path.0.push(step.to_string());
        path
    }

    pub fn starts_with(&self, other: &Self) -> bool {
        self.0.starts_with(&other.0)
    }
}

impl fmt::Display for KeyPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, step) in self.0.iter().enumerate() {
            match step.parse::<usize>() {
                Ok(index) => write!(f, "[{index}]")?,
                Err(_) if position == 0 => f.write_str(step)?,
                Err(_) => write!(f, ".{step}")?,
            }
        }
        Ok(())
    }
}

#[derive(Debug)]
pub(super) struct Problem {
    pub path: KeyPath,
    pub value: Option<String>,
    /// The cause and the likely fix.
    pub advice: String,
    /// The setting that this one clashes with.
    pub other: Option<KeyPath>,
}

impl Problem {
    pub fn new(path: KeyPath, advice: impl Into<String>) -> Self {
        Self {
            path,
            value: None,
            advice: advice.into(),
            other: None,
        }
    }

    pub fn against(self, other: KeyPath) -> Self {
        Self {
            other: Some(other),
            ..self
        }
    }

    pub fn with_text(self, value: impl ToString) -> Self {
        self.with_value(&value.to_string().into())
    }

    pub fn with_value(self, value: &Value) -> Self {
        let value = (!matches!(value, Value::Dict(..))).then(|| show(value));
        Self { value, ..self }
    }

    /// One line that starts with `place`, and is safe for a terminal or a log.
    pub fn describe(&self, place: &str) -> String {
        let key = self.path.to_string();
        let line = match &self.value {
            Some(value) if !may_hold_secret(&key) && !may_hold_secret(value) => {
                format!("{} = {}", clip(&key), clip(value))
            }
            _ => clip(&key),
        };
        printable(&format!("{place}: {line}: {}", self.advice))
    }
}

/// A value much as TOML writes it.
pub(super) fn show(value: &Value) -> String {
    match value {
        Value::String(_, text) => format!("{text:?}"),
        Value::Char(_, letter) => format!("{letter:?}"),
        Value::Bool(_, on) => on.to_string(),
        Value::Num(_, Num::F64(number)) => number.to_string(),
        Value::Num(..) => serde_json::to_string(value).unwrap_or_default(),
        Value::Array(_, items) => format!(
            "[{}]",
            items.iter().map(show).collect::<Vec<_>>().join(", ")
        ),
        Value::Dict(..) | Value::Empty(..) => "{...}".into(),
    }
}

/// Whether text looks like a credential or its key, and so must not be repeated.
pub(super) fn may_hold_secret(text: &str) -> bool {
    let text = text.to_ascii_lowercase();
    let has_userinfo = text
        .split_once('@')
        .is_some_and(|(before, _)| before.contains(':'));
    has_userinfo
        || ["token", "secret", "password"]
            .iter()
            .any(|word| text.contains(word))
}

pub(super) fn clip(text: &str) -> String {
    const LONGEST: usize = 100;
    text.char_indices()
        .nth(LONGEST)
        .map_or(text.into(), |(end, _)| format!("{}...", &text[..end]))
}

/// Spells out control characters, and invisible ones such as a pasted no-break space.
pub(super) fn printable(text: &str) -> String {
    let mut line = String::new();
    for c in text.chars() {
        match c {
            '"' | '\'' | '\\' => line.push(c),
            _ => line.extend(c.escape_debug()),
        }
    }
    line
}

/// All the lines as one error.
pub(super) fn refuse(mut lines: impl ExactSizeIterator<Item = String>) -> anyhow::Error {
    const SHOWN: usize = 20;
    let count = lines.len();
    if count == 1 {
        return anyhow::Error::msg(lines.next().unwrap_or_default());
    }
    let mut text = format!("the configuration has {count} problems:");
    for line in lines.take(SHOWN) {
        let _ = write!(text, "\n  {line}");
    }
    if count > SHOWN {
        let _ = write!(text, "\n  and {} more", count - SHOWN);
    }
    anyhow::Error::msg(text)
}
