//! What is wrong with a configuration, and where it was written.

use std::fmt;

use figment::value::{Num, Value};

use super::secret::{holds_token, may_hold_secret};
use crate::text::printable;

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

#[derive(Debug, Clone)]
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
        let value = match value {
            Value::Dict(..) => None,
            _ => Some(show(value)),
        };
        Self { value, ..self }
    }

    /// One line that starts with `place`, and is safe for a terminal or a log.
    pub fn describe(&self, place: &str) -> String {
        let key = self.path.to_string();
        let line = match &self.value {
            _ if holds_token(&key) => "a key that looks like a token".into(),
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

pub(super) fn clip(text: &str) -> String {
    const LONGEST: usize = 100;
    match text.char_indices().nth(LONGEST) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.into(),
    }
}
