//! The TOML file: its settings, and the line on which each stands.

use std::{
    fs,
    io::{self, ErrorKind, Read},
    path::{Path, PathBuf},
};

use anyhow::{anyhow, ensure};
use figment::providers::{Format, Toml};
use toml_edit::{ImDocument, TomlError};

use super::{
    layer::Layer,
    problem::{KeyPath, clip, may_hold_secret, printable},
};

const LARGEST_MIB: u64 = 4;

pub(super) struct File {
    pub is_drop_in: bool,
    path: PathBuf,
    document: ImDocument<String>,
    line_ends: Vec<usize>,
}

impl File {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        Self::parse(path, read(path)?)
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

    /// Like [`open`](Self::open), but of a file that is not TOML it keeps the lines of one table.
    pub fn open_for(table: &str, path: &Path) -> anyhow::Result<Self> {
        let text = read(path)?;
        let heading = format!("[{table}]");
        let lines = text
            .lines()
            .map(str::trim)
            .skip_while(|line| !line.contains(&heading) || line.starts_with('#'));
        let keys = lines.skip(1).take_while(|line| !line.starts_with('['));
        let whole_lines = keys
            .filter(|&line| ImDocument::parse(line).is_ok())
            .collect::<Vec<_>>()
            .join("\n");
        Self::parse(path, text)
            .or_else(|error| Self::parse(path, format!("{heading}\n{whole_lines}")).or(Err(error)))
    }

    fn parse(path: &Path, text: String) -> anyhow::Result<Self> {
        let document =
            ImDocument::parse(text.clone()).map_err(|error| syntax_error(path, &text, &error))?;
        let line_ends = text.match_indices('\n').map(|(offset, _)| offset).collect();
        Ok(Self {
            is_drop_in: false,
            path: path.into(),
            document,
            line_ends,
        })
    }

    pub fn layer(&self) -> anyhow::Result<Layer> {
        let path = std::path::absolute(&self.path)?;
        let mut layer = Layer::read(
            &Toml::from_str(self.document.raw())?,
            path.parent().unwrap_or(&path),
        );
        layer
            .problems
            .sort_by_cached_key(|problem| self.line_of(&problem.path));
        Ok(layer)
    }

    /// The file's name, with the line of `path` or of the nearest table around it.
    pub fn place_of(&self, path: &KeyPath) -> String {
        match self.line_of(path) {
            Some(line) => format!("{}, line {line}", self.path.display()),
            None => self.path.display().to_string(),
        }
    }

    pub fn has(&self, path: &KeyPath) -> bool {
        path.0
            .iter()
            .try_fold(self.document.as_item(), |item, step| item.get(step))
            .is_some()
    }

    fn line_of(&self, path: &KeyPath) -> Option<usize> {
        let mut item = self.document.as_item();
        let mut span = None;
        for step in &path.0 {
            let key_span = item
                .as_table_like()
                .and_then(|table| table.key(step)?.span());
            let Some(inner) = item
                .get(step)
                .or_else(|| item.get(step.parse::<usize>().ok()?))
            else {
                break;
            };
            span = inner.span().or(key_span).or(span);
            item = inner;
        }
        span.map(|span| 1 + self.line_ends.partition_point(|&end| end < span.start))
    }
}

fn read(path: &Path) -> anyhow::Result<String> {
    let largest = LARGEST_MIB << 20;
    let text = fs::File::open(path)
        .and_then(|file| io::read_to_string(file.take(largest + 1)))
        .map_err(|error| {
            let advice = match error.kind() {
                ErrorKind::NotFound => "check the path, or leave out --config to use the defaults",
                ErrorKind::PermissionDenied => {
                    "let this user read it and the folders above it, or use sudo"
                }
                ErrorKind::IsADirectory => "name the TOML file in it",
                ErrorKind::InvalidData => "save it as UTF-8",
                _ => "check the path",
            };
            anyhow!(
                "cannot read the configuration file {}: {error}; {advice}",
                path.display()
            )
        })?;
    ensure!(
        text.len() as u64 <= largest,
        "{} is over {LARGEST_MIB} MiB; is it the right file?",
        path.display()
    );
    Ok(text)
}

fn syntax_error(path: &Path, text: &str, error: &TomlError) -> anyhow::Error {
    let offset = error.span().map_or(0, |span| span.start).min(text.len());
    let index = text.as_bytes()[..offset]
        .iter()
        .filter(|&&byte| byte == b'\n')
        .count();
    let line = text.split('\n').nth(index).unwrap_or_default().trim_ascii();
    let cause = error.message().trim().replace('\n', ", ");
    let advice = syntax_advice(line, &cause);
    let shown = if may_hold_secret(line) {
        line.split(['=', ':']).next().unwrap_or_default()
    } else {
        line
    };
    let cause = if cause.is_empty() {
        cause
    } else {
        format!(" ({cause})")
    };
    anyhow!(printable(&format!(
        "{}, line {}: {}: not valid TOML{cause}; {advice}",
        path.display(),
        index + 1,
        clip(shown)
    )))
}

fn syntax_advice(line: &str, cause: &str) -> &'static str {
    let value = line.split_once('=').map(|(_, value)| value.trim());
    if line.contains(['“', '”', '‘', '’']) {
        "replace the curly quotes with straight ones"
    } else if line.contains('\0') {
        "save the file as UTF-8"
    } else if line.contains('\r') {
        "save the file with LF or CRLF line ends"
    } else if line.chars().any(|c| !c.is_ascii() && !c.is_alphanumeric()) {
        "type the line again without its special or invisible characters"
    } else if cause.contains("duplicate") {
        "write each key and table once; only [[zones]] and [[records]] repeat"
    } else if line.starts_with("```") {
        "remove the Markdown fences"
    } else if line.starts_with([';', '/']) {
        "start a comment with #"
    } else if line.matches('"').count() % 2 == 1 {
        "close the quotes"
    } else if cause.contains("array") {
        "put a comma between a list's items, quotes around each, and ] at its end"
    } else if value.is_some_and(|value| !value.contains('"')) {
        "put text, addresses, durations and sizes in double quotes, and true and false in lower case"
    } else {
        "write one key = \"value\", [table] or # comment on each line"
    }
}
