//! The files and the variables together, and which of them set each key.

use std::collections::HashMap;

use anyhow::bail;
use figment::value::{Dict, Value};

use super::{
    Config,
    file::File,
    keys,
    layer::Layer,
    problem::{KeyPath, Problem, refuse},
    variables::Variable,
};

#[derive(Default)]
pub(super) struct Merged {
    settings: Dict,
    problems: Vec<String>,
    files: Vec<File>,
    /// For each zone and record, the index of its file and its path in that file.
    homes: HashMap<KeyPath, (usize, KeyPath)>,
    /// What each variable and flag replaced, in the order applied.
    overrides: Vec<(KeyPath, String)>,
}

impl Merged {
    pub fn read(files: Vec<File>) -> anyhow::Result<Self> {
        let mut merged = Self::default();
        for file in files {
            let mut layer = file.layer()?;
            keys::repeated().for_each(|table| merged.number_after_earlier_files(table, &mut layer));
            merged.add(layer, |problem| file.place_of(&problem.path));
            merged.files.push(file);
        }
        for variable in Variable::all() {
            if let Some(table) = variable.whole_list() {
                merged.settings.remove(table);
            }
            let count = merged.count(&variable.path.0[0]).unwrap_or(1);
            merged.add(variable.layer(count), |_| variable.name.clone());
            merged.note_override(variable.path, variable.name);
        }
        Ok(merged)
    }

    fn count(&self, table: &str) -> Option<usize> {
        self.settings
            .get(table)
            .and_then(Value::as_dict)
            .map(Dict::len)
    }

    /// So that the next file's zones and records are added, where a variable's would change those that are there.
    fn number_after_earlier_files(&mut self, table: &str, layer: &mut Layer) {
        let Some(Value::Dict(_, items)) = layer.settings.get_mut(table) else {
            return;
        };
        let (first, table) = (self.count(table).unwrap_or(0), KeyPath::dotted(table));
        for (own_index, item) in std::mem::take(items) {
            let index = own_index.parse().map_or(own_index.clone(), |own| {
                first.saturating_add(own).to_string()
            });
            self.homes.insert(
                table.child(&index),
                (self.files.len(), table.child(own_index)),
            );
            items.insert(index, item);
        }
    }

    fn add(&mut self, layer: Layer, place: impl Fn(&Problem) -> String) {
        self.problems.extend(
            layer
                .problems
                .iter()
                .map(|problem| problem.describe(&place(problem))),
        );
        merge(&mut self.settings, layer.settings);
    }

    pub fn note_override(&mut self, path: KeyPath, name: String) {
        self.overrides.push((path, name));
    }

    pub fn table(&self, name: &str) -> Option<&Value> {
        self.settings.get(name)
    }

    /// Whether a zone's key was written, rather than left to its default.
    pub fn zone_has(&self, index: usize, key: &str) -> bool {
        self.table("zones")
            .and_then(|zones| zones.find_ref(&format!("{index}.{key}")))
            .is_some()
    }

    /// Whether it is drop-ins that replace the default zone.
    pub fn has_zones_only_in_drop_ins(&self) -> bool {
        self.homes
            .get(&KeyPath::dotted("zones.0"))
            .is_some_and(|&(file, _)| self.files[file].is_drop_in)
    }

    pub fn extract(&self) -> anyhow::Result<Config> {
        if !self.problems.is_empty() {
            return Err(refuse(self.problems.iter().cloned()));
        }
        let mut settings = self.settings.clone();
        for table in keys::repeated() {
            let Some(mut items) = settings.remove(table).and_then(Value::into_dict) else {
                continue;
            };
            let in_order: Vec<_> = (0_usize..)
                .map_while(|index| items.remove(&index.to_string()))
                .collect();
            if let Some(stray) = items.into_keys().next() {
                let ((place, _), item) = (
                    self.locate(&KeyPath::dotted(table).child(&stray)),
                    keys::singular(table),
                );
                bail!(
                    "{place}: {item} {stray} is set but {item} {} is not; {table} count from 0",
                    in_order.len()
                );
            }
            settings.insert(table.into(), in_order.into());
        }
        Ok(Value::from(settings).deserialize()?)
    }

    /// A problem of the merged configuration, in the terms of the source that it comes from.
    pub fn describe(&self, problem: &Problem) -> String {
        let (place, path) = self.locate(&problem.path);
        let other = problem
            .other
            .as_ref()
            .map(|other| format!(" (the other: {})", self.locate(other).0));
        let advice = format!("{}{}", problem.advice, other.unwrap_or_default());
        Problem {
            path,
            value: problem.value.clone(),
            advice,
            other: None,
        }
        .describe(&place)
    }

    /// The place that set `path`, and the path that it has there.
    fn locate(&self, path: &KeyPath) -> (String, KeyPath) {
        let overlaps = |(replaced, _): &&(KeyPath, _)| {
            path.starts_with(replaced) || replaced.starts_with(path)
        };
        if let Some((_, name)) = self.overrides.iter().rev().find(overlaps) {
            return (name.clone(), path.clone());
        }
        // The first two steps are a table and its key, or a repeated table and an index.
        let (head, rest) = path.0.split_at(path.0.len().min(2));
        let head = KeyPath(head.to_vec());
        if let Some((file, own_head)) = self.homes.get(&head) {
            let own_path = KeyPath([own_head.0.as_slice(), rest].concat());
            return (self.files[*file].place_of(&own_path), own_path);
        }
        let last_with = |path: &KeyPath| self.files.iter().rfind(|file| file.has(path));
        let file = last_with(&head)
            .or_else(|| last_with(&KeyPath::dotted(&head.0[0])))
            .or(self.files.first());
        (
            file.map_or("by default".into(), |file| file.place_of(path)),
            path.clone(),
        )
    }
}

/// Tables merge key by key, and any other value replaces. figment would copy all of `settings` for each file.
fn merge(settings: &mut Dict, later: Dict) {
    for (name, value) in later {
        match (settings.get_mut(&name), value) {
            (Some(Value::Dict(_, table)), Value::Dict(_, more)) => merge(table, more),
            (_, value) => drop(settings.insert(name, value)),
        }
    }
}
