//! The files, the variables and the flags together.
//!
//! figment merges the layers of a table, and knows which of them set each key. It cannot tell that two items of a list
//! are the same zone, so each zone and each record has a [`Stack`] of layers to itself.

use std::collections::HashMap;

use figment::{Figment, value::Value};
use serde::de::DeserializeOwned;

use super::{
    Config, RecordConfig, ZoneConfig, keys,
    layer::{CheckedLayer, Layer},
    problem::{KeyPath, Problem},
    report::{ConfigFault, Place},
    variables::{self, Item, Variable},
    zone_kind::{self, WrittenZone},
};
use crate::policy::ZoneKind;

/// The layers of one table. A later layer overrides an earlier one.
#[derive(Default)]
struct Stack(Vec<Layer>);

impl Stack {
    fn figment(&self) -> Figment {
        self.0.iter().fold(Figment::new(), Figment::merge)
    }

    fn extract<T: DeserializeOwned>(&self) -> anyhow::Result<T> {
        Ok(self.figment().extract()?)
    }

    /// The layer that set the key at `steps`, or else the nearest table around that key.
    fn source_of(&self, steps: &[String]) -> Option<figment::Metadata> {
        let figment = self.figment();
        let mut paths = (1..=steps.len()).rev().map(|end| steps[..end].join("."));
        paths.find_map(|path| figment.find_metadata(&path).cloned())
    }
}

#[derive(Default)]
pub(super) struct Merged {
    /// Every setting outside the zones and records.
    tables: Stack,
    zones: Vec<Stack>,
    records: Vec<Stack>,
    /// For each zone's name, its position in `zones`.
    positions: HashMap<String, usize>,
    /// How many zones at the end of `zones` are there only because of drop-ins.
    added_zones: usize,
    /// Whether the main file has zones, even an empty list of them.
    replaces_default_zone: bool,
}

impl Merged {
    pub fn add_file(&mut self, mut layer: Layer, is_drop_in: bool) {
        self.replaces_default_zone |= !is_drop_in && layer.settings.contains_key("zones");
        for zone in layer.take_items("zones") {
            self.add_zone(zone, is_drop_in);
        }
        let records = layer.take_items("records").into_iter();
        self.records
            .extend(records.map(|record| Stack(vec![record])));
        self.tables.0.push(layer);
    }

    /// A zone joins the zone of the same name from an earlier file. Namesakes in one file stay apart, to be refused
    /// later.
    fn add_zone(&mut self, zone: Layer, is_drop_in: bool) {
        let name = match zone.settings.get("name").and_then(Value::as_str) {
            Some(name) => name.to_owned(),
            None => ZoneConfig::default().name.into(),
        };
        if let Some(&position) = self.positions.get(&name)
            && let Stack(layers) = &mut self.zones[position]
            && layers.last().is_some_and(|last| last.origin != zone.origin)
        {
            return layers.push(zone);
        }
        self.positions.insert(name, self.zones.len());
        self.zones.push(Stack(vec![zone]));
        self.added_zones += usize::from(is_drop_in);
    }

    /// After the last file: puts the default zone first, unless a file has taken its place.
    pub fn keep_default_zone(&mut self) -> anyhow::Result<()> {
        if self.replaces_default_zone {
            return Ok(());
        }
        let takes_its_place = |zone: &ZoneConfig| {
            zone.name == ZoneConfig::default().name
                || zone.kind == ZoneKind::Consul && !zone.is_reverse()
        };
        if self.zones()?.configs.iter().any(takes_its_place) {
            self.added_zones = 0;
        } else {
            self.zones.insert(0, Stack::default());
        }
        Ok(())
    }

    /// Returns what is wrong with the variable.
    pub fn add_variable(&mut self, variable: &Variable) -> Vec<Problem> {
        let refuse = |advice| vec![Problem::new(variable.path.clone(), advice)];
        if let Some(advice) = variable.misspelling() {
            return refuse(advice);
        }
        let Some(item) = variable.item() else {
            let CheckedLayer { layer, problems } = variable.layer();
            self.add_replacing_items(layer);
            return problems;
        };
        let index = match self.index_of(&item) {
            Ok(index) => index,
            Err(advice) => return refuse(advice),
        };
        let CheckedLayer { layer, problems } = variable.item_layer(&item, index);
        let items = self.items_mut(item.table);
        match items.get_mut(index) {
            Some(stack) => stack.0.push(layer),
            None => items.push(Stack(vec![layer])),
        }
        problems
    }

    /// A variable that lists zones or records replaces those of the files.
    fn add_replacing_items(&mut self, mut layer: Layer) {
        for table in keys::repeated() {
            if layer.settings.contains_key(table) {
                let items = layer.take_items(table).into_iter();
                *self.items_mut(table) = items.map(|item| Stack(vec![item])).collect();
            }
        }
        if layer.settings.contains_key("zones") {
            self.added_zones = 0;
        }
        self.tables.0.push(layer);
    }

    /// The position of the zone or record that a variable is about. The position after the last adds one.
    fn index_of(&self, item: &Item) -> Result<usize, String> {
        let table = item.table;
        let count = self.items(table).len();
        // A drop-in that adds a zone must not change what a variable means.
        let added = if table == "zones" {
            self.added_zones
        } else {
            0
        };
        match item.index {
            Some(index) if index <= count => Ok(index),
            Some(index) => {
                let item = keys::singular(table);
                Err(format!(
                    "{item} {index} is set but {item} {count} is not; {table} count from 0"
                ))
            }
            None if count - added <= 1 => Ok(0),
            None => {
                let indexed = variables::name_for(&format!("{table}.0.{}", item.keys.join(".")));
                Err(format!(
                    "there are {count} {table}; say which by its index, as in {indexed}"
                ))
            }
        }
    }

    fn items(&self, table: &str) -> &[Stack] {
        match table {
            "zones" => &self.zones,
            _ => &self.records,
        }
    }

    fn items_mut(&mut self, table: &str) -> &mut Vec<Stack> {
        match table {
            "zones" => &mut self.zones,
            _ => &mut self.records,
        }
    }

    pub fn add_to_tables(&mut self, layer: Layer) {
        self.tables.0.push(layer);
    }

    pub fn add_to_zone(&mut self, index: usize, layer: Layer) {
        self.zones[index].0.push(layer);
    }

    /// The configuration without its zones and records.
    pub fn tables(&self) -> anyhow::Result<Config> {
        self.tables.extract()
    }

    /// Whether a dotted key outside the zones and records was written, rather than left to its default.
    pub fn has(&self, key: &str) -> bool {
        self.tables.figment().contains(key)
    }

    pub fn zones(&self) -> anyhow::Result<zone_kind::ZoneKinds> {
        let mut written = Vec::new();
        for stack in &self.zones {
            let figment = stack.figment();
            written.push(WrittenZone {
                config: figment.extract()?,
                has_kind: figment.contains("kind"),
                has_backends: figment.contains("backends"),
            });
        }
        Ok(zone_kind::infer(written))
    }

    pub fn records(&self) -> anyhow::Result<Vec<RecordConfig>> {
        self.records.iter().map(Stack::extract).collect()
    }

    /// A problem of the merged configuration, in the terms of the source that it comes from.
    pub fn locate(&self, problem: Problem) -> ConfigFault {
        ConfigFault {
            place: self.place_of(&problem.path),
            other: problem.other.as_ref().map(|path| self.place_of(path)),
            problem,
        }
    }

    fn place_of(&self, path: &KeyPath) -> Place {
        let mut path = path.clone();
        let source = match self.item_at(&path) {
            Some(stack) => {
                let first_layer = || stack.figment().metadata().next().cloned();
                let source = stack.source_of(&path.0[2..]).or_else(first_layer);
                // The source knows the item by the index that it has there.
                if let Some(source) = &source {
                    path.0[1] = source.name.to_string();
                }
                source
            }
            None => self.tables.source_of(&path.0),
        };
        Place {
            origin: source.and_then(|source| source.source),
            path,
        }
    }

    /// The zone or record that `path` leads into, if any.
    fn item_at(&self, path: &KeyPath) -> Option<&Stack> {
        match path.0.as_slice() {
            [table, index, ..] if keys::repeats(table) => {
                self.items(table).get(index.parse::<usize>().ok()?)
            }
            _ => None,
        }
    }
}
