use std::{net::SocketAddr, path::PathBuf};

use figment::{
    Figment,
    providers::{Env, Format, Toml},
};

use super::{BackendSpec, Config};

const DEFAULT_FILE: &str = "/etc/dnsgate/dnsgate.toml";

/// Where a configuration comes from, kept so that a reload reads the same places.
#[derive(Debug, Clone, Default)]
pub struct Source {
    /// `--config`, which must exist. Without it the default file is read if there is one.
    pub file: Option<PathBuf>,
    /// `--listen`: replaces `server.listen`.
    pub listen: Vec<SocketAddr>,
    /// `--backend`: replaces the first zone's backends.
    pub backends: Vec<BackendSpec>,
}

impl Source {
    /// The file that [`Source::load`] reads, if any.
    pub fn path(&self) -> Option<PathBuf> {
        self.file.clone().or_else(|| Some(PathBuf::from(DEFAULT_FILE)).filter(|path| path.exists()))
    }

    /// Reads and validates the configuration.
    pub fn load(&self) -> anyhow::Result<Config> {
        let mut figment = Figment::new();
        if let Some(path) = self.path() {
            figment = figment.merge(Toml::file_exact(path));
        }
        let variables = Env::prefixed("DNSGATE_").filter(|key| key.as_str().contains("__"));
        let mut config: Config = figment.merge(variables.split("__")).extract()?;
        if !self.listen.is_empty() {
            config.server.listen.clone_from(&self.listen);
        }
        if let Some(zone) = config.zones.first_mut().filter(|_| !self.backends.is_empty()) {
            zone.backends.clone_from(&self.backends);
        }
        Ok(config)
    }
}
