//! The files of the last configuration that ran, saved so that a typo cannot keep a gateway from starting.
//!
//! Only their settings are kept, since a comment may hold a secret. Variables and flags are read anew at each start.

use std::{
    os::unix::ffi::OsStrExt,
    path::{self, Path, PathBuf},
};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::{file::File, layer::Layer};
use crate::host::StateFile;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LastGood {
    /// The main file's absolute path, even if there are only drop-ins.
    path: PathBuf,
    pub(super) files: Vec<File>,
}

impl LastGood {
    pub(super) fn new(main_file: &Path) -> Result<Self> {
        Ok(Self {
            path: path::absolute(main_file)?,
            files: Vec::new(),
        })
    }

    pub(super) fn add(&mut self, file: &File, layer: &Layer) -> Result<()> {
        self.files.push(File {
            path: path::absolute(&file.path)?,
            is_drop_in: file.is_drop_in,
            text: toml::to_string(&layer.settings)?,
        });
        Ok(())
    }

    pub(super) fn read(main_file: &Path, state_dir: &Path) -> Result<Option<Self>> {
        let path = path::absolute(main_file)?;
        match state_file(&path, state_dir).read_json::<Self>()? {
            // Two paths may have the same hash, and so the same state file.
            Some(saved) if saved.path == path => Ok(Some(saved)),
            _ => Ok(None),
        }
    }

    /// Blocks until the disk has the file.
    pub fn save(&self, state_dir: &Path) -> Result<()> {
        let file = state_file(&self.path, state_dir);
        if self.files.is_empty() {
            return file.remove();
        }
        file.write_json(self)
    }

    /// An empty file is valid, but one that has lost its settings is what a full disk or a failed template leaves.
    pub(super) fn refuse_if_emptied(&self, file: &File) -> Result<()> {
        let path = path::absolute(&file.path)?;
        let had_settings = |earlier: &File| earlier.path == path && !earlier.is_blank();
        ensure!(
            !(file.is_blank() && self.files.iter().any(had_settings)),
            "{} is empty, though it had settings; restore them, or write a comment in it to do without",
            file.path.display()
        );
        Ok(())
    }
}

/// Each main file has its own state file, so that a trial with another file does not replace the service's.
fn state_file(main_file: &Path, state_dir: &Path) -> StateFile {
    let name = format!(
        "configuration-{:08x}.json",
        crc32fast::hash(main_file.as_os_str().as_bytes())
    );
    StateFile::new(state_dir, &name, "configuration", 1)
}
