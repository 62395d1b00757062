//! Merges the files, the variables and the flags.

use std::{
    io::ErrorKind,
    net::SocketAddr,
    path::{Path, PathBuf},
};

use anyhow::bail;
use figment::value::Value;

use super::{
    AdminConfig, BackendSpec, Config,
    drop_in::DropIns,
    file::File,
    merged::Merged,
    problem::{KeyPath, refuse},
    validate, variables, warnings,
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
        let is_absent = |path: &&Path| {
            path.symlink_metadata()
                .is_err_and(|error| error.kind() == ErrorKind::NotFound)
        };
        self.file
            .as_deref()
            .or_else(|| Some(Path::new(DEFAULT_FILE)).filter(|path| !is_absent(path)))
            .map(Into::into)
    }

    /// The drop-in files that [`Source::load`] reads after that, in order.
    pub fn drop_in_paths(&self) -> anyhow::Result<Vec<PathBuf>> {
        Ok(self.drop_ins()?.files)
    }

    fn drop_ins(&self) -> anyhow::Result<DropIns> {
        DropIns::beside(self.file.as_deref().unwrap_or(Path::new(DEFAULT_FILE)))
    }

    /// Reads and validates the configuration. The error lists every problem, one a line.
    pub fn load(&self) -> anyhow::Result<Config> {
        let mut files = Vec::from_iter(self.path().as_deref().map(File::open).transpose()?);
        let drop_ins = self.drop_ins()?;
        for path in &drop_ins.files {
            files.push(File::open_drop_in(path)?);
        }
        let mut merged = Merged::read(files)?;
        let mut config = merged.extract()?;
        self.apply_flags(&mut config, &mut merged)?;
        let problems = validate::conflicts(&config);
        if !problems.is_empty() {
            return Err(refuse(
                problems.iter().map(|problem| merged.describe(problem)),
            ));
        }
        config.source_warnings = warnings::of_sources(&config, &merged, &drop_ins);
        Ok(config)
    }

    /// Reads `[admin]` alone, past any fault, so that a running gateway is found even after a file was broken.
    pub fn load_admin(&self) -> anyhow::Result<AdminConfig> {
        let mut files = Vec::from_iter(
            self.path()
                .map(|path| File::open_for("admin", &path))
                .transpose()?,
        );
        let drop_ins = self.drop_in_paths().unwrap_or_default();
        files.extend(
            drop_ins
                .iter()
                .filter_map(|path| File::open_for("admin", path).ok()),
        );
        Ok(Merged::read(files)?
            .table("admin")
            .map(Value::deserialize)
            .transpose()?
            .unwrap_or_default())
    }

    fn apply_flags(&self, config: &mut Config, merged: &mut Merged) -> anyhow::Result<()> {
        if !self.listen.is_empty() {
            config.server.listen.clone_from(&self.listen);
            merged.note_override(KeyPath::dotted("server.listen"), "--listen".into());
        }
        if !self.backends.is_empty() {
            let count = config.zones.len();
            let candidates: Vec<_> = (0..count)
                .filter(|&at| count == 1 || config.zones[at].kind == ZoneKind::Consul)
                .collect();
            let [index] = candidates[..] else {
                bail!(
                    "--backend does not say which of the {count} zones it is for; \
                     set {} (zones count from 0), or edit the file",
                    variables::name_for("zones.0.backends")
                );
            };
            config.zones[index].backends.clone_from(&self.backends);
            merged.note_override(
                KeyPath::dotted(&format!("zones.{index}.backends")),
                "--backend".into(),
            );
        }
        Ok(())
    }
}
