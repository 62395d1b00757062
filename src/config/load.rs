//! Merges the file, the variables and the flags.

use std::{
    io::ErrorKind,
    net::SocketAddr,
    path::{Path, PathBuf},
};

use anyhow::{bail, ensure};
use figment::{
    Figment,
    providers::Serialized,
    value::{Dict, Value},
};

use super::{
    AdminConfig, BackendSpec, Config,
    file::File,
    keys::ZONES,
    layer::Layer,
    problem::{KeyPath, Problem, refuse},
    validate,
    variables::{self, Variable},
};
use crate::policy::ZoneKind;

const DEFAULT_FILE: &str = "/etc/dnsgate/dnsgate.toml";

/// Where a configuration comes from, kept so that a reload reads the same places.
#[derive(Debug, Clone, Default)]
pub struct Source {
    /// `--config`, which must exist. Without it the default file is read if there is one.
    pub file: Option<PathBuf>,
    /// `--listen`: replaces `server.listen`.
    pub listen: Vec<SocketAddr>,
    /// `--backend`: replaces the backends of the only zone, or else of the only Consul zone.
    pub backends: Vec<BackendSpec>,
}

impl Source {
    /// The file that [`Source::load`] reads, if any.
    pub fn path(&self) -> Option<PathBuf> {
        // A default file that cannot be reached is an error to report, not a reason to use the defaults.
        let is_absent = |path: &&Path| path.symlink_metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound);
        self.file.as_deref().or_else(|| Some(Path::new(DEFAULT_FILE)).filter(|path| !is_absent(path))).map(Into::into)
    }

    /// Reads and validates the configuration. The error lists every problem, one a line.
    pub fn load(&self) -> anyhow::Result<Config> {
        let mut merged = Merged::read(self.path().as_deref().map(File::open).transpose()?)?;
        if !merged.problems.is_empty() {
            return Err(refuse(merged.problems.into_iter()));
        }
        let mut config = merged.extract()?;
        self.apply_flags(&mut config, &mut merged)?;
        let problems = validate::conflicts(&config);
        if !problems.is_empty() {
            return Err(refuse(problems.iter().map(|problem| problem.describe(&merged.place_of(&problem.path)))));
        }
        Ok(config)
    }

    /// Reads `[admin]` alone, past any fault, so that a running gateway is found even after its file was broken.
    pub fn load_admin(&self) -> anyhow::Result<AdminConfig> {
        let merged = Merged::read(self.path().map(|path| File::open_for("admin", &path)).transpose()?)?;
        Ok(merged.settings.get("admin").map(Value::deserialize).transpose()?.unwrap_or_default())
    }

    fn apply_flags(&self, config: &mut Config, merged: &mut Merged) -> anyhow::Result<()> {
        if !self.listen.is_empty() {
            config.server.listen.clone_from(&self.listen);
            merged.overrides.push((KeyPath::dotted("server.listen"), "--listen".into()));
        }
        if !self.backends.is_empty() {
            let count = config.zones.len();
            let candidates: Vec<_> =
                (0..count).filter(|&at| count == 1 || config.zones[at].kind == ZoneKind::Consul).collect();
            let [index] = candidates[..] else {
                bail!(
                    "--backend does not say which of the {count} zones it is for; \
                     set {} (zones count from 0), or edit the file",
                    variables::name_for("zones.0.backends")
                );
            };
            config.zones[index].backends.clone_from(&self.backends);
            merged.overrides.push((KeyPath::dotted(&format!("zones.{index}.backends")), "--backend".into()));
        }
        Ok(())
    }
}

/// The file and the variables together.
#[derive(Default)]
struct Merged {
    settings: Dict,
    problems: Vec<String>,
    file: Option<File>,
    /// What each variable and flag replaced, in the order applied.
    overrides: Vec<(KeyPath, String)>,
}

impl Merged {
    fn read(file: Option<File>) -> anyhow::Result<Self> {
        let mut merged = Self::default();
        if let Some(file) = &file {
            merged.add(file.layer()?, |problem| file.place_of(&problem.path))?;
        }
        merged.file = file;
        for variable in Variable::all() {
            if variable.sets_all_zones() {
                merged.settings.remove(ZONES);
            }
            let zone_count = merged.settings.get(ZONES).and_then(Value::as_dict).map_or(1, Dict::len);
            merged.add(variable.layer(zone_count), |_| variable.name.clone())?;
            merged.overrides.push((variable.path, variable.name));
        }
        Ok(merged)
    }

    fn add(&mut self, layer: Layer, place: impl Fn(&Problem) -> String) -> anyhow::Result<()> {
        self.problems.extend(layer.problems.iter().map(|problem| problem.describe(&place(problem))));
        let both = Figment::from(Serialized::defaults(&self.settings)).merge(Serialized::defaults(layer.settings));
        self.settings = both.extract()?;
        Ok(())
    }

    fn extract(&self) -> anyhow::Result<Config> {
        let mut settings = self.settings.clone();
        if let Some(mut zones) = settings.remove(ZONES).and_then(Value::into_dict) {
            let in_order: Vec<_> = (0_usize..).map_while(|index| zones.remove(&index.to_string())).collect();
            let stray = zones.into_keys().next().unwrap_or_default();
            let place = self.place_of(&KeyPath::dotted(ZONES).child(&stray));
            ensure!(
                stray.is_empty(),
                "{place}: zone {stray} is set but zone {} is not; zones count from 0",
                in_order.len()
            );
            settings.insert(ZONES.into(), in_order.into());
        }
        Ok(Value::from(settings).deserialize()?)
    }

    fn place_of(&self, path: &KeyPath) -> String {
        let last =
            self.overrides.iter().rev().find(|(replaced, _)| path.starts_with(replaced) || replaced.starts_with(path));
        match (last, &self.file) {
            (Some((_, name)), _) => name.clone(),
            (None, Some(file)) => file.place_of(path),
            (None, None) => "by default".into(),
        }
    }
}
