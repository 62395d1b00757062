//! `DNSGATE_SECTION__KEY` variables.

use std::path::Path;

use figment::{providers::Env, util::nest, value::Value};

use super::{
    keys::{self, KEYS},
    layer::Layer,
    problem::{KeyPath, Problem},
};

const PREFIX: &str = "DNSGATE_";

pub(super) struct Variable {
    pub name: String,
    pub path: KeyPath,
    text: String,
}

impl Variable {
    /// The variables meant for us, in the order in which they apply: a table before its keys.
    pub fn all() -> Vec<Self> {
        let found = Env::prefixed(PREFIX)
            .iter()
            .map(|(key, text)| Self::new(key.as_str(), text))
            .collect::<Vec<_>>();
        // Others share the prefix: Kubernetes sets DNSGATE_SERVICE_HOST for a service of that name.
        let is_ours = |variable: &Self| {
            variable.path.0.len() > 1
                || variable.whole_list().is_some()
                || variable.intended().is_some()
        };
        let mut variables: Vec<_> = found.into_iter().filter(is_ours).collect();
        variables.sort_by(|a, b| a.path.0.cmp(&b.path.0));
        variables
    }

    fn new(key: &str, text: String) -> Self {
        let mut path = KeyPath::dotted(&key.replace("__", "."));
        if let [table, second, ..] = path.0.as_mut_slice()
            && keys::repeats(table)
        {
            match second.parse::<usize>() {
                Ok(index) => *second = index.to_string(),
                Err(_) => path.0.insert(1, "0".into()),
            }
        }
        Self {
            name: format!("{PREFIX}{}", key.to_ascii_uppercase()),
            path,
            text,
        }
    }

    /// The repeated table that it replaces altogether, if it does.
    pub fn whole_list(&self) -> Option<&'static str> {
        keys::repeated().find(|&table| self.path.0 == [table])
    }

    /// Checks the variable, given how many times its table is there before it applies.
    pub fn layer(&self, count: usize) -> Layer {
        let refuse = |advice| Layer {
            settings: Default::default(),
            problems: vec![Problem::new(self.path.clone(), advice)],
        };
        if let Some(key) = self.intended() {
            return refuse(format!(
                "write {}, with two underscores between table and key",
                name_for(key)
            ));
        }
        let table = &self.path.0[0];
        let has_no_index =
            keys::repeats(table) && !self.name.contains(|c: char| c.is_ascii_digit());
        if has_no_index && self.whole_list().is_none() && count > 1 {
            let indexed = name_for(&self.path.0.join("."));
            return refuse(format!(
                "there are {count} {table}; say which by its index, as in {indexed}"
            ));
        }
        // figment would read plain text such as "1.10" as a number, and change it.
        let is_structured = self.text.trim_start().starts_with(['[', '{', '"']);
        let value = self
            .text
            .parse()
            .ok()
            .filter(|_| is_structured)
            .unwrap_or_else(|| Value::from(self.text.clone()));
        let written = nest(&self.path.0.join("."), value)
            .into_dict()
            .unwrap_or_default();
        Layer::read(&written, Path::new(""))
    }

    /// The key that was meant, if the name only lacks a double underscore.
    fn intended(&self) -> Option<&'static str> {
        let [flat] = self.path.0.as_slice() else {
            return None;
        };
        let unindexed = flat
            .split('_')
            .filter(|word| word.parse::<usize>().is_err())
            .collect::<Vec<_>>()
            .join("_");
        KEYS.iter()
            .map(|(key, _)| key.as_str())
            .find(|key| key.replace('.', "_") == unindexed)
    }
}

/// The variable that sets a dotted key.
pub(super) fn name_for(key: &str) -> String {
    format!("{PREFIX}{}", key.replace('.', "__").to_ascii_uppercase())
}
