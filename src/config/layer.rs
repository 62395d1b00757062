//! Checks what one source wrote against the known keys. The valid settings become a layer, for figment to merge.

use std::{path::Path, rc::Rc};

use figment::{
    Metadata, Profile, Provider,
    value::{Dict, Map, Value},
};

use super::{
    Config, keys,
    kind::{Key, Kind},
    problem::{KeyPath, Problem},
};

/// A file, or else the name of a variable or flag.
pub(super) type ValueOrigin = figment::Source;

pub(super) struct Layer {
    pub origin: Rc<ValueOrigin>,
    /// For a zone or a record: its position among those that its origin lists.
    pub index: usize,
    pub settings: Dict,
}

/// A source's valid settings, and a problem for each of the others.
pub(super) struct CheckedLayer {
    pub layer: Layer,
    pub problems: Vec<Problem>,
}

impl Layer {
    /// Checks a whole configuration. Relative paths start from `folder`.
    pub fn read(origin: ValueOrigin, written: Dict, folder: &Path) -> CheckedLayer {
        let mut reader = Reader::new(folder);
        let settings = reader.table("", Config::KEYS, &KeyPath::default(), written);
        CheckedLayer {
            layer: Self::new(origin, 0, settings),
            problems: reader.problems,
        }
    }

    /// Checks one zone or record by itself.
    pub fn read_item(
        origin: ValueOrigin,
        table: &str,
        index: usize,
        written: Value,
    ) -> CheckedLayer {
        let mut reader = Reader::new(Path::new(""));
        let at = KeyPath::dotted(table).child(index);
        let settings = reader.inner_table(table, keys::members(table), at, written);
        CheckedLayer {
            layer: Self::new(origin, index, settings.unwrap_or_default()),
            problems: reader.problems,
        }
    }

    /// Settings that need no check, such as a flag's.
    pub fn named(name: &str, index: usize, settings: Value) -> Self {
        Self::new(name.into(), index, settings.into_dict().unwrap_or_default())
    }

    fn new(origin: ValueOrigin, index: usize, settings: Dict) -> Self {
        Self {
            origin: origin.into(),
            index,
            settings,
        }
    }

    /// Moves the zones or the records into a layer each.
    pub fn take_items(&mut self, table: &str) -> Vec<Self> {
        let Some(Value::Array(_, items)) = self.settings.get_mut(table) else {
            return Vec::new();
        };
        let layer = |(index, item): (usize, Value)| Self {
            origin: self.origin.clone(),
            index,
            settings: item.into_dict().unwrap_or_default(),
        };
        let items = std::mem::take(items);
        items.into_iter().enumerate().map(layer).collect()
    }
}

impl Provider for Layer {
    /// The metadata's name carries the index, since a zone has a different index in each file that names it.
    fn metadata(&self) -> Metadata {
        Metadata::from(self.index.to_string(), ValueOrigin::clone(&self.origin))
    }

    fn data(&self) -> figment::Result<Map<Profile, Dict>> {
        Ok(Profile::Default.collect(self.settings.clone()))
    }
}

/// Walks what a source wrote beside the schema. A wrong value is left out and noted, so that one pass finds them all.
struct Reader<'a> {
    folder: &'a Path,
    problems: Vec<Problem>,
}

impl<'a> Reader<'a> {
    fn new(folder: &'a Path) -> Self {
        Self {
            folder,
            problems: Vec::new(),
        }
    }

    fn table(&mut self, table: &str, members: &[Key], at: &KeyPath, written: Dict) -> Dict {
        let mut settings = Dict::new();
        for (name, value) in written {
            let at = at.child(&name);
            let Some(key) = members.iter().find(|key| key.name == name) else {
                let what = match value {
                    Value::Dict(..) => "table",
                    _ => "key",
                };
                let advice = keys::advise_on_unknown(table, members, &name);
                self.refuse(at, &value, format!("unknown {what}; {advice}"));
                continue;
            };
            let read = match key.kind {
                Kind::List(&item) => Some(self.list(item, &at, value)),
                Kind::Pairs => self.pairs(at, &value),
                Kind::Table(inner) => self
                    .inner_table(&keys::join(table, &name), inner, at, value)
                    .map(Value::from),
                Kind::Tables(inner) => self.repeated_table(&name, inner, at, value),
                kind => self.single(kind, at, &value),
            };
            if let Some(value) = read {
                settings.insert(name, value);
            }
        }
        settings
    }

    fn inner_table(
        &mut self,
        table: &str,
        members: &[Key],
        at: KeyPath,
        value: Value,
    ) -> Option<Dict> {
        if let Value::Dict(_, written) = value {
            return Some(self.table(table, members, &at, written));
        }
        let heading = keys::heading(table);
        let advice = format!("this is a table; write {heading} with its keys below it");
        self.refuse(at, &value, advice);
        None
    }

    fn repeated_table(
        &mut self,
        table: &str,
        members: &[Key],
        at: KeyPath,
        value: Value,
    ) -> Option<Value> {
        let Value::Array(tag, items) = value else {
            let item = keys::singular(table);
            let advice = format!("start each {item} with [[{table}]], in double brackets");
            self.refuse(at, &value, advice);
            return None;
        };
        let mut read = Vec::with_capacity(items.len());
        for (index, item) in items.into_iter().enumerate() {
            let settings = self.inner_table(table, members, at.child(index), item);
            read.push(Value::Dict(tag, settings.unwrap_or_default()));
        }
        Some(Value::Array(tag, read))
    }

    fn pairs(&mut self, at: KeyPath, value: &Value) -> Option<Value> {
        let Some(written) = value.as_dict() else {
            return self.single(Kind::Pairs, at, value);
        };
        let mut pairs = Dict::new();
        for (name, value) in written {
            if let Some(text) = self.single(Kind::Text, at.child(name), value) {
                pairs.insert(name.clone(), text);
            }
        }
        Some(pairs.into())
    }

    /// A list is an array, or else text with commas or spaces between its items.
    fn list(&mut self, item: Kind, at: &KeyPath, value: Value) -> Value {
        let tag = value.tag();
        let items = match value {
            Value::Array(_, items) => items,
            Value::String(_, text) if !matches!(item, Kind::Text) => {
                let text = text.replace(',', " ");
                text.split_whitespace().map(Value::from).collect()
            }
            single => vec![single],
        };
        let mut read = Vec::with_capacity(items.len());
        for (index, value) in items.iter().enumerate() {
            read.extend(self.single(item, at.child(index), value));
        }
        Value::Array(tag, read)
    }

    fn single(&mut self, kind: Kind, at: KeyPath, value: &Value) -> Option<Value> {
        match kind.read(value, self.folder) {
            Ok(read) => Some(read),
            Err(advice) => {
                self.refuse(at, value, advice);
                None
            }
        }
    }

    fn refuse(&mut self, at: KeyPath, value: &Value, advice: String) {
        self.problems
            .push(Problem::new(at, advice).with_value(value));
    }
}
