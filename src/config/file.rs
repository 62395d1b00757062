//! A TOML file: its settings and, once there is a problem to show, the line on which each stands.

use std::{
    io::{self, ErrorKind},
    path::{self, Path, PathBuf},
};

use anyhow::{anyhow, ensure};
use figment::value::{Dict, Value};
use serde::{Deserialize, Serialize};
use toml::{
    Spanned,
    de::{DeTable, DeValue, ValueDeserializer},
};

use super::{
    layer::{CheckedLayer, Layer},
    problem::{KeyPath, clip},
    secret::may_hold_secret,
};
use crate::text::{printable, read_bytes, read_file};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct File {
    pub path: PathBuf,
    pub is_drop_in: bool,
    pub text: String,
}

impl File {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let text = read_file(path).map_err(|error| unreadable(path, &error))?;
        Ok(Self {
            path: path.into(),
            is_drop_in: false,
            text,
        })
    }

    pub fn open_drop_in(path: &Path) -> anyhow::Result<Self> {
        ensure!(
            path.try_exists().unwrap_or(true),
            "{} is a link to nothing; remove it",
            path.display()
        );
        Ok(Self {
            is_drop_in: true,
            ..Self::open(path)?
        })
    }

    pub fn is_blank(&self) -> bool {
        self.text.trim().is_empty()
    }

    pub fn layer(&self) -> anyhow::Result<CheckedLayer> {
        let written = toml::from_str(&self.text).map_err(|error| self.syntax_error(&error))?;
        layer_of(&self.path, written)
    }

    pub fn lines(&self) -> Lines<'_> {
        Lines {
            document: DeValue::Table(parse_past_errors(&self.text)),
            line_ends: self.text.match_indices('\n').map(|(end, _)| end).collect(),
        }
    }

    fn syntax_error(&self, error: &toml::de::Error) -> anyhow::Error {
        let offset = error.span().map_or(0, |span| span.start);
        let before = self.text.bytes().take(offset);
        let index = before.filter(|&byte| byte == b'\n').count();
        let line = self.text.split('\n').nth(index).unwrap_or_default();
        let shown = if may_hold_secret(line) {
            String::new()
        } else {
            format!(" {}:", clip(line.trim_ascii()))
        };
        // No key takes a fraction, so what the parser took for a fraction is an address.
        let cause = match error.message() {
            message if message.starts_with("invalid float") => "an address needs quotes",
            message => message,
        };
        anyhow!(printable(&format!(
            "{}, line {}:{shown} not valid TOML: {cause}",
            self.path.display(),
            index + 1,
        )))
    }
}

/// What a file that may be broken still says in `[server]` and `[admin]`.
pub(super) fn salvage(path: &Path) -> anyhow::Result<Layer> {
    let bytes = read_bytes(path).map_err(|error| unreadable(path, &error))?;
    let text = String::from_utf8_lossy(&bytes);
    let mut document = parse_past_errors(&text);
    let mut written = Dict::new();
    for name in ["server", "admin"] {
        let Some(DeValue::Table(table)) = document.remove(name).map(Spanned::into_inner) else {
            continue;
        };
        let mut keys = Dict::new();
        for (key, value) in table {
            if let Ok(value) = <Value as Deserialize>::deserialize(ValueDeserializer::from(value)) {
                keys.insert(key.into_inner().into(), value);
            }
        }
        written.insert(name.into(), keys.into());
    }
    Ok(layer_of(path, written)?.layer)
}

fn parse_past_errors(text: &str) -> DeTable<'_> {
    let (document, _errors) = DeTable::parse_recoverable(text);
    document.into_inner()
}

fn layer_of(path: &Path, written: Dict) -> anyhow::Result<CheckedLayer> {
    let absolute = path::absolute(path)?;
    let folder = absolute.parent().unwrap_or(&absolute);
    Ok(Layer::read(path.into(), written, folder))
}

fn unreadable(path: &Path, error: &io::Error) -> anyhow::Error {
    let advice = match error.kind() {
        ErrorKind::NotFound => "check the path, or leave out --config to use the defaults",
        ErrorKind::PermissionDenied => {
            "let this user read it and the folders above it, or use sudo"
        }
        ErrorKind::IsADirectory => "name the TOML file in it",
        ErrorKind::InvalidData => "save it as UTF-8",
        ErrorKind::FileTooLarge => "is it the right file?",
        _ => "check the path",
    };
    anyhow!(
        "cannot read the configuration file {}: {error}; {advice}",
        path.display()
    )
}

/// A second parse of a file, which keeps the position of each value.
pub(super) struct Lines<'a> {
    document: DeValue<'a>,
    line_ends: Vec<usize>,
}

impl Lines<'_> {
    /// The line of `path`, or of the nearest table around it.
    pub fn of(&self, path: &KeyPath) -> Option<usize> {
        let mut value = &self.document;
        let mut offset = None;
        for step in &path.0 {
            let by_index = || value.get(step.parse::<usize>().ok()?);
            let Some(inner) = value.get(step).or_else(by_index) else {
                break;
            };
            offset = Some(inner.span().start);
            value = inner.get_ref();
        }
        let offset = offset?;
        Some(1 + self.line_ends.partition_point(|&end| end < offset))
    }
}
