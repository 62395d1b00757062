//! Checks what one source wrote against the known keys, keeping what is right and noting all that is not.

use std::path::Path;

use figment::value::{Dict, Value};

use super::{
    keys::{self, ZONES},
    kind::Kind,
    problem::{KeyPath, Problem},
};

/// The settings of one source. Zones are keyed by their index, so that sources merge zone by zone.
pub(super) struct Layer {
    pub settings: Dict,
    pub problems: Vec<Problem>,
}

impl Layer {
    /// Relative paths start from `folder`.
    pub fn read(written: &Dict, folder: &Path) -> Self {
        let mut reader = Reader { folder, problems: Vec::new() };
        let settings = reader.table("", &KeyPath::default(), written);
        Self { settings, problems: reader.problems }
    }
}

struct Reader<'a> {
    folder: &'a Path,
    problems: Vec<Problem>,
}

impl Reader<'_> {
    fn table(&mut self, table: &str, at: &KeyPath, written: &Dict) -> Dict {
        let members = keys::members(table);
        let mut settings = Dict::new();
        for (name, value) in written {
            let at = at.child(name);
            if !members.contains(&name.as_str()) {
                let what = if value.as_dict().is_some() { "table" } else { "key" };
                self.refuse(at, value, format!("unknown {what}; {}", keys::advise_on_unknown(table, name)));
                continue;
            }
            let key = if table.is_empty() { name.clone() } else { format!("{table}.{name}") };
            let read = match keys::kind_of(&key) {
                Some(Kind::List(&item)) => Some(self.list(item, &at, value)),
                Some(kind) => self.single(kind, at, value),
                None if key == ZONES => self.zones(at, value),
                None => self.inner_table(&key, at, value),
            };
            settings.extend(read.map(|value| (name.clone(), value)));
        }
        settings
    }

    fn inner_table(&mut self, table: &str, at: KeyPath, value: &Value) -> Option<Value> {
        let Some(written) = value.as_dict() else {
            self.refuse(at, value, format!("this is a table; write {} with its keys below it", keys::heading(table)));
            return None;
        };
        Some(self.table(table, &at, written).into())
    }

    fn zones(&mut self, at: KeyPath, value: &Value) -> Option<Value> {
        let zones: Vec<(String, &Value)> = match value {
            Value::Array(_, zones) => zones.iter().enumerate().map(|(index, zone)| (index.to_string(), zone)).collect(),
            Value::Dict(_, zones) if !zones.is_empty() && zones.keys().all(|key| key.parse::<usize>().is_ok()) => {
                zones.iter().map(|(index, zone)| (index.clone(), zone)).collect()
            }
            _ => {
                self.refuse(at, value, "start each zone with [[zones]], in double brackets".into());
                return None;
            }
        };
        let read = |(index, zone): (String, _)| Some((index.clone(), self.inner_table(ZONES, at.child(index), zone)?));
        Some(zones.into_iter().filter_map(read).collect::<Dict>().into())
    }

    /// A list is an array, or else text with commas or spaces between its items.
    fn list(&mut self, item: Kind, at: &KeyPath, value: &Value) -> Value {
        let split = |text: &str| text.replace(',', " ").split_whitespace().map(Value::from).collect();
        let items: Vec<Value> = match value {
            Value::Array(_, items) => items.clone(),
            Value::String(_, text) => split(text),
            _ => vec![value.clone()],
        };
        let read = items.iter().enumerate().filter_map(|(index, value)| self.single(item, at.child(index), value));
        read.collect::<Vec<_>>().into()
    }

    fn single(&mut self, kind: Kind, at: KeyPath, value: &Value) -> Option<Value> {
        kind.read(value, self.folder).map_err(|advice| self.refuse(at, value, advice)).ok()
    }

    fn refuse(&mut self, at: KeyPath, value: &Value, advice: String) {
        self.problems.push(Problem::new(at, advice).with_value(value));
    }
}
