//! `DNSGATE_SECTION__KEY` variables.
//!
//! Two underscores stand for each dot of a key. A zone or a record is named by its index, as in
//! `DNSGATE_ZONES__1__BACKENDS`, and the index may be left out while there is only one.

use std::path::Path;

use figment::{providers::Env, util::nest, value::Value};

use super::{
    keys::{self, KEYS},
    layer::{CheckedLayer, Layer, ValueOrigin},
    problem::KeyPath,
};

const PREFIX: &str = "DNSGATE_";

pub(super) struct Variable {
    name: String,
    pub path: KeyPath,
    text: String,
}

/// The zone or record that a variable is about.
pub(super) struct Item<'a> {
    pub table: &'a str,
    pub index: Option<usize>,
    /// The rest of the variable's path.
    pub keys: &'a [String],
}

impl Variable {
    /// The variables meant for us, in the order in which they apply: a table before its keys, and zones by index.
    pub fn all() -> Vec<Self> {
        let mut variables = Vec::new();
        for (key, text) in Env::prefixed(PREFIX).iter() {
            let variable = Self {
                name: format!("{PREFIX}{}", key.as_str().to_ascii_uppercase()),
                path: KeyPath::dotted(&key.as_str().replace("__", ".")),
                text,
            };
            // Others share the prefix: Kubernetes sets DNSGATE_SERVICE_HOST for a service of that name.
            if variable.path.0.len() > 1
                || keys::repeats(&variable.path.0[0])
                || variable.misspelling().is_some()
            {
                variables.push(variable);
            }
        }
        variables.sort_by_cached_key(|variable| {
            let index = variable.item().map(|item| item.index);
            (index, variable.path.0.clone())
        });
        variables
    }

    pub fn origin(&self) -> ValueOrigin {
        self.name.as_str().into()
    }

    pub fn item(&self) -> Option<Item<'_>> {
        let (table, rest) = self.path.0.split_first()?;
        if !keys::repeats(table) {
            return None;
        }
        let (index, keys) = match rest.first()?.parse() {
            Ok(index) => (Some(index), &rest[1..]),
            Err(_) => (None, rest),
        };
        Some(Item { table, index, keys })
    }

    pub fn layer(&self) -> CheckedLayer {
        let written = self.nested(&self.path.0).into_dict().unwrap_or_default();
        Layer::read(self.origin(), written, Path::new(""))
    }

    pub fn item_layer(&self, item: &Item, index: usize) -> CheckedLayer {
        Layer::read_item(self.origin(), item.table, index, self.nested(item.keys))
    }

    fn nested(&self, keys: &[String]) -> Value {
        // figment would read plain text such as "1.10" as a number, and change it.
        let is_structured = self.text.trim_start().starts_with(['[', '{', '"']);
        let value = match self.text.parse() {
            Ok(value) if is_structured => value,
            _ => Value::from(self.text.clone()),
        };
        nest(&keys.join("."), value)
    }

    /// The advice for a name that only lacks a double underscore.
    pub fn misspelling(&self) -> Option<String> {
        let [flat] = self.path.0.as_slice() else {
            return None;
        };
        let words = flat.split('_').filter(|word| word.parse::<u64>().is_err());
        let unindexed = words.collect::<Vec<_>>().join("_");
        let (key, _) = KEYS
            .iter()
            .find(|(key, _)| key.replace('.', "_") == unindexed)?;
        Some(format!(
            "write {}, with two underscores between table and key",
            name_for(key)
        ))
    }
}

/// The variable that sets a dotted key.
pub(super) fn name_for(key: &str) -> String {
    format!("{PREFIX}{}", key.replace('.', "__").to_ascii_uppercase())
}
