//! The files in `NAME.d`, which are read after `NAME.toml`.

use std::{
    fs,
    io::{self, ErrorKind},
    os::unix::fs::FileTypeExt,
    path::{Path, PathBuf},
};

use anyhow::{anyhow, ensure};

use crate::text::printable;

/// Hidden files, which include Emacs's locks and macOS's metadata, and the owner files of Microsoft's editors.
const LEFTOVER_PREFIXES: [&str; 3] = [".", "#", "~$"];
/// Endings that were probably meant as `.toml`: that of systemd's drop-ins, a typo, and the one that Notepad adds.
const MISTAKEN_ENDINGS: [&str; 3] = [".conf", ".tml", ".toml.txt"];

#[derive(Default)]
pub(super) struct DropIns {
    /// In the byte order of their names.
    pub files: Vec<PathBuf>,
    /// Files that are not read, though they look as if they were meant to be.
    misnamed: Vec<PathBuf>,
}

impl DropIns {
    pub fn beside(main_file: &Path) -> anyhow::Result<Self> {
        let folder = main_file.with_extension("d");
        let mut paths = list(&folder).map_err(|error| {
            anyhow!(
                "cannot read the folder {}: {error}; let this user read it, or use sudo",
                folder.display()
            )
        })?;
        paths.sort();
        let mut found = Self::default();
        for path in paths {
            let name = path
                .file_name()
                .unwrap_or_default()
                .to_string_lossy()
                .to_ascii_lowercase();
            let is_leftover = LEFTOVER_PREFIXES
                .iter()
                .any(|prefix| name.starts_with(prefix));
            if is_leftover || path.is_dir() {
                continue;
            }
            if name.ends_with(".toml") {
                // Opening a pipe would wait for a writer, and hold up a reload for ever.
                let is_pipe = path.metadata().is_ok_and(|file| file.file_type().is_fifo());
                ensure!(
                    !is_pipe,
                    "{:?} is a pipe; a drop-in must be a file",
                    path.display()
                );
                found.files.push(path);
            } else if MISTAKEN_ENDINGS.iter().any(|ending| name.ends_with(ending)) {
                found.misnamed.push(path);
            }
        }
        Ok(found)
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.misnamed.iter().map(|path| {
            let path = path.display();
            printable(&format!(
                "{path} is not read; a drop-in's name ends in .toml"
            ))
        })
    }
}

fn list(folder: &Path) -> io::Result<Vec<PathBuf>> {
    match fs::read_dir(folder) {
        Ok(entries) => entries.map(|entry| Ok(entry?.path())).collect(),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(Vec::new())
        }
        Err(error) => Err(error),
    }
}
