//! Reads the files, the variables and the flags, and makes a valid configuration of them.

use std::{
    io::ErrorKind,
    net::SocketAddr,
    path::{Path, PathBuf},
};

use anyhow::{Result, bail};
use figment::{util::nest, value::Value};

use super::{
    AdminConfig, BackendSpec, Config, LastGood,
    drop_in::DropIns,
    file::{self, File},
    layer::{CheckedLayer, Layer},
    merged::Merged,
    own_folder,
    report::{ConfigFault, Report, SHOWN},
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
    /// Whether this process is the gateway, rather than a command that looks for one.
    pub is_for_gateway: bool,
}

pub struct Loaded {
    pub config: Config,
    /// What to save once the configuration runs.
    pub files: LastGood,
}

/// What the sources come to, before any line is looked up.
enum LoadVerdict {
    Valid {
        loaded: Box<Loaded>,
        warnings: Vec<ConfigFault>,
    },
    Invalid {
        faults: Vec<ConfigFault>,
        /// The number of faults, including any that are too many to show.
        count: usize,
    },
}

impl Source {
    /// The file that [`Source::load`] reads, if any.
    pub fn path(&self) -> Option<PathBuf> {
        // A default file that cannot be reached is an error to report, not a reason to use the defaults.
        let found = self.main_file().symlink_metadata();
        let is_absent = found.is_err_and(|error| error.kind() == ErrorKind::NotFound);
        if is_absent && self.file.is_none() {
            return None;
        }
        Some(self.main_file().into())
    }

    fn main_file(&self) -> &Path {
        self.file.as_deref().unwrap_or(Path::new(DEFAULT_FILE))
    }

    /// The drop-in files that [`Source::load`] reads after the main file, in order.
    pub fn drop_in_paths(&self) -> Result<Vec<PathBuf>> {
        Ok(DropIns::beside(self.main_file())?.files)
    }

    /// Reads and validates the configuration. The error lists every problem, one a line.
    pub fn load(&self) -> Result<Config> {
        Ok(self.load_after(None)?.config)
    }

    /// Loads for a gateway. `running` holds the files that it runs on, and is `None` at the start.
    pub fn load_after(&self, running: Option<&LastGood>) -> Result<Loaded> {
        let drop_ins = DropIns::beside(self.main_file())?;
        let mut files = Vec::new();
        if let Some(path) = self.path() {
            files.push(File::open(&path)?);
        }
        for path in &drop_ins.files {
            files.push(File::open_drop_in(path)?);
        }
        self.refuse_emptied_files(&files, running)?;
        let mut loaded = self.load_files(&files)?;
        loaded.config.source_warnings.extend(drop_ins.warnings());
        Ok(loaded)
    }

    /// Compares each blank file with the files that run, or else with those that last ran.
    fn refuse_emptied_files(&self, files: &[File], running: Option<&LastGood>) -> Result<()> {
        let blank_files: Vec<_> = files.iter().filter(|file| file.is_blank()).collect();
        if blank_files.is_empty() {
            return Ok(());
        }
        let saved = match running {
            Some(_) => None,
            // Only the service's user can read the saved files, so an error is no reason to refuse.
            None => self.saved().unwrap_or_default(),
        };
        if let Some(earlier) = running.or(saved.as_ref()) {
            for file in blank_files {
                earlier.refuse_if_emptied(file)?;
            }
        }
        Ok(())
    }

    /// The configuration with the files that last ran from this path in place of today's, if they were saved.
    pub fn load_last_good(&self) -> Result<Option<Loaded>> {
        let Some(saved) = self.saved()? else {
            return Ok(None);
        };
        Ok(Some(self.load_files(&saved.files)?))
    }

    /// Reads `[admin]` past any fault, so that a running gateway is found even after a file was broken.
    pub fn load_admin(&self) -> Result<AdminConfig> {
        let main = match self.path() {
            Some(path) => Some(file::salvage(&path)?),
            None => None,
        };
        Ok(self.salvage(main)?.admin)
    }

    fn saved(&self) -> Result<Option<LastGood>> {
        let main = file::salvage(self.main_file()).ok();
        LastGood::read(self.main_file(), &self.salvage(main)?.server.state_dir)
    }

    /// `[server]` and `[admin]`, from all that is right in the sources.
    fn salvage(&self, main: Option<Layer>) -> Result<Config> {
        let drop_ins = self.drop_in_paths().unwrap_or_default();
        let drop_ins = drop_ins.iter().filter_map(|path| file::salvage(path).ok());
        let mut merged = self.defaults();
        for layer in main.into_iter().chain(drop_ins) {
            merged.add_to_tables(layer);
        }
        for variable in Variable::all() {
            merged.add_variable(&variable);
        }
        merged.tables()
    }

    /// The layers are dropped before any line is looked up, since the layers and the second parse each take many times
    /// the file's size in memory.
    fn load_files(&self, files: &[File]) -> Result<Loaded> {
        let verdict = self.judge(files)?;
        let report = Report::new(files);
        match verdict {
            LoadVerdict::Valid {
                mut loaded,
                warnings,
            } => {
                let described = warnings.iter().map(|fault| report.describe(fault));
                loaded.config.source_warnings = described.collect();
                Ok(*loaded)
            }
            LoadVerdict::Invalid { faults, count } => Err(report.refusal(faults, count)),
        }
    }

    fn judge(&self, files: &[File]) -> Result<LoadVerdict> {
        let mut merged = self.defaults();
        let mut last_good = LastGood::new(self.main_file())?;
        let mut faults = Vec::new();
        for file in files {
            let CheckedLayer { layer, problems } = file.layer()?;
            for problem in problems {
                faults.push(ConfigFault::of(file.path.as_path().into(), problem));
            }
            last_good.add(file, &layer)?;
            merged.add_file(layer, file.is_drop_in);
        }
        merged.keep_default_zone()?;
        for variable in Variable::all() {
            for problem in merged.add_variable(&variable) {
                faults.push(ConfigFault::of(variable.origin(), problem));
            }
        }
        if !faults.is_empty() {
            let count = faults.len();
            return Ok(LoadVerdict::Invalid { faults, count });
        }
        self.add_flags(&mut merged)?;

        // Each value is valid by itself, so the rules that span keys can now be applied.
        let zones = merged.zones()?;
        let config = Config {
            zones: zones.configs,
            records: merged.records()?,
            has_cloud_ranges: merged.has("server.cloud_ranges"),
            ..merged.tables()?
        };
        let mut problems = zones.problems;
        problems.extend(validate::conflicts(&config));
        let locate = |problem| merged.locate(problem);
        if !problems.is_empty() {
            return Ok(LoadVerdict::Invalid {
                count: problems.len(),
                faults: problems.into_iter().take(SHOWN).map(locate).collect(),
            });
        }
        Ok(LoadVerdict::Valid {
            warnings: zones.warnings.into_iter().map(locate).collect(),
            loaded: Box::new(Loaded {
                config,
                files: last_good,
            }),
        })
    }

    fn defaults(&self) -> Merged {
        let layers = if self.is_for_gateway {
            own_folder::defaults_for_gateway()
        } else {
            own_folder::defaults_for_command()
        };
        let mut merged = Merged::default();
        for layer in layers {
            merged.add_to_tables(layer);
        }
        merged
    }

    fn add_flags(&self, merged: &mut Merged) -> Result<()> {
        if !self.listen.is_empty() {
            let settings = nest("server.listen", Value::serialize(&self.listen)?);
            merged.add_to_tables(Layer::named("--listen", 0, settings));
        }
        if self.backends.is_empty() {
            return Ok(());
        }
        let zones = merged.zones()?.configs;
        let count = zones.len();
        let candidates: Vec<_> = (0..count)
            .filter(|&index| count == 1 || zones[index].kind == ZoneKind::Consul)
            .collect();
        let [index] = candidates[..] else {
            bail!(
                "--backend does not say which of the {count} zones it is for; \
                 set {} (zones count from 0), or edit the file",
                variables::name_for("zones.0.backends")
            );
        };
        let settings = nest("backends", Value::serialize(&self.backends)?);
        merged.add_to_zone(index, Layer::named("--backend", index, settings));
        Ok(())
    }
}
