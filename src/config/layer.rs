//! Checks what one source wrote against the known keys, keeping what is right and noting all that is not.

use std::path::Path;

use figment::value::{Dict, Value};

use super::{
    Config, keys,
    kind::{Key, Kind},
    problem::{KeyPath, Problem},
};

/// The settings of one source. Repeated tables are keyed by their index, so that sources merge one by one.
pub(super) struct Layer {
    pub settings: Dict,
    pub problems: Vec<Problem>,
}

impl Layer {
    /// Relative paths start from `folder`.
    pub fn read(written: &Dict, folder: &Path) -> Self {
        let mut reader = Reader {
            folder,
            problems: Vec::new(),
        };
        let settings = reader.table("", Config::KEYS, &KeyPath::default(), written);
        Self {
            settings,
            problems: reader.problems,
        }
    }
}

struct Reader<'a> {
    folder: &'a Path,
    problems: Vec<Problem>,
}

impl Reader<'_> {
    fn table(&mut self, table: &str, members: &[Key], at: &KeyPath, written: &Dict) -> Dict {
        let mut settings = Dict::new();
        for (name, value) in written {
            let at = at.child(name);
            let Some(key) = members.iter().find(|key| key.name == name) else {
                let what = if value.as_dict().is_some() {
                    "table"
                } else {
                    "key"
                };
                self.refuse(
                    at,
                    value,
                    format!(
                        "unknown {what}; {}",
                        keys::advise_on_unknown(table, members, name)
                    ),
                );
                continue;
            };
            let read = match key.kind {
                Kind::List(&item) => Some(self.list(item, &at, value)),
                Kind::Pairs => self.pairs(at, value),
                Kind::Table(inner) => self.inner_table(&keys::join(table, name), inner, at, value),
                Kind::Tables(inner) => self.repeated_table(name, inner, at, value),
                kind => self.single(kind, at, value),
            };
            settings.extend(read.map(|value| (name.clone(), value)));
        }
        settings
    }

    fn inner_table(
        &mut self,
        table: &str,
        members: &[Key],
        at: KeyPath,
        value: &Value,
    ) -> Option<Value> {
        let Some(written) = value.as_dict() else {
            self.refuse(
                at,
                value,
                format!(
                    "this is a table; write {} with its keys below it",
                    keys::heading(table)
                ),
            );
            return None;
        };
        Some(self.table(table, members, &at, written).into())
    }

    fn repeated_table(
        &mut self,
        table: &str,
        members: &[Key],
        at: KeyPath,
        value: &Value,
    ) -> Option<Value> {
        let items: Vec<(String, &Value)> = match value {
            Value::Array(_, items) => items
                .iter()
                .enumerate()
                .map(|(index, item)| (index.to_string(), item))
                .collect(),
            Value::Dict(_, items)
                if !items.is_empty() && items.keys().all(|key| key.parse::<usize>().is_ok()) =>
            {
                items
                    .iter()
                    .map(|(index, item)| (index.clone(), item))
                    .collect()
            }
            _ => {
                let advice = format!(
                    "start each {} with [[{table}]], in double brackets",
                    keys::singular(table)
                );
                self.refuse(at, value, advice);
                return None;
            }
        };
        let read = |(index, item): (String, _)| {
            let item = self.inner_table(table, members, at.child(&index), item)?;
            Some((index, item))
        };
        Some(items.into_iter().filter_map(read).collect::<Dict>().into())
    }

    fn pairs(&mut self, at: KeyPath, value: &Value) -> Option<Value> {
        let Some(written) = value.as_dict() else {
            return self.single(Kind::Pairs, at, value);
        };
        let read = |(name, value): (&String, _)| {
            Some((
                name.clone(),
                self.single(Kind::Text, at.child(name), value)?,
            ))
        };
        Some(written.iter().filter_map(read).collect::<Dict>().into())
    }

    /// A list is an array, or else text with commas or spaces between its items.
    fn list(&mut self, item: Kind, at: &KeyPath, value: &Value) -> Value {
        let split = |text: &str| {
            text.replace(',', " ")
                .split_whitespace()
                .map(Value::from)
                .collect()
        };
        let items: Vec<Value> = match value {
            Value::Array(_, items) => items.clone(),
            Value::String(_, text) if !matches!(item, Kind::Text) => split(text),
            _ => vec![value.clone()],
        };
        let read = items
            .iter()
            .enumerate()
            .filter_map(|(index, value)| self.single(item, at.child(index), value));
        read.collect::<Vec<_>>().into()
    }

    fn single(&mut self, kind: Kind, at: KeyPath, value: &Value) -> Option<Value> {
        kind.read(value, self.folder)
            .map_err(|advice| self.refuse(at, value, advice))
            .ok()
    }

    fn refuse(&mut self, at: KeyPath, value: &Value, advice: String) {
        self.problems
            .push(Problem::new(at, advice).with_value(value));
    }
}
