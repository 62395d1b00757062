//! Reads a configuration's tokens and certificates, and again when one has been replaced on disk.

use std::{
    collections::BTreeMap,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use tokio::{task::spawn_blocking, time::sleep};

use super::health;
use crate::{
    config::{Config, ZoneConfig},
    consul,
    encrypted::Credentials,
};

/// Polling sees every way of replacing a file, Kubernetes's swap of a link to a folder among them.
const INTERVAL: Duration = Duration::from_secs(1);

/// All that depends on the tokens and certificates, read at one time.
pub struct CredentialReading {
    pub files: CredentialFiles,
    pub health: health::Plan,
    pub encrypted: anyhow::Result<Option<Credentials>>,
}

impl CredentialReading {
    /// Waits for the disk.
    pub fn new(config: &Config) -> anyhow::Result<Self> {
        Ok(Self {
            // First, so that no change falls between the look and the read.
            files: CredentialFiles::of(config),
            health: health::Plan::new(config)?,
            encrypted: Credentials::load(&config.encrypted),
        })
    }

    /// Why some file cannot be used.
    pub fn fault(&self) -> Option<String> {
        match (&self.health.fault, &self.encrypted) {
            (Some(error), _) | (None, Err(error)) => Some(format!("{error:#}")),
            (None, Ok(_)) => None,
        }
    }
}

/// Changes with a file's content, owner or mode.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Stamp {
    inode: u64,
    size: u64,
    changed: (i64, i64),
}

/// Each file that a configuration takes credentials from, as it was at one moment. `None` is a missing file.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct CredentialFiles(BTreeMap<PathBuf, Option<Stamp>>);

impl CredentialFiles {
    fn of(config: &Config) -> Self {
        let mut apis: Vec<_> = config.zones.iter().filter_map(ZoneConfig::api).collect();
        apis.dedup();
        let encrypted = [&config.encrypted.cert_file, &config.encrypted.key_file];
        let paths = apis
            .into_iter()
            .flat_map(consul::credential_paths)
            .chain(encrypted.into_iter().flatten().cloned());
        Self::stamped(paths)
    }

    fn stamped(paths: impl Iterator<Item = PathBuf>) -> Self {
        Self(paths.map(|path| (path.clone(), stamp(&path))).collect())
    }

    pub async fn read_when_replaced(
        self,
        config: Arc<Config>,
    ) -> anyhow::Result<CredentialReading> {
        self.replaced().await;
        spawn_blocking(move || CredentialReading::new(&config)).await?
    }

    /// Ends once the files have changed and then come to rest, since a certificate and its key are written in turn.
    async fn replaced(self) {
        if self.0.is_empty() {
            return std::future::pending().await;
        }
        let mut last_seen = self.clone();
        loop {
            sleep(INTERVAL).await;
            let paths = self.0.clone().into_keys();
            let Ok(seen) = spawn_blocking(|| Self::stamped(paths)).await else {
                continue;
            };
            if seen != self && seen == last_seen {
                return;
            }
            last_seen = seen;
        }
    }
}

fn stamp(path: &Path) -> Option<Stamp> {
    let file = path.metadata().ok()?;
    Some(Stamp {
        inode: file.ino(),
        size: file.size(),
        changed: (file.ctime(), file.ctime_nsec()),
    })
}
