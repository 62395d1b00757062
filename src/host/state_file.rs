//! A file in `server.state_dir`: versioned, replaced in one step, and readable by the service alone.
//!
//! Every call here waits for the disk, so keep calls off the workers' threads and the control thread.

use std::{
    fs::{self, File},
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tracing::warn;

use super::shortage::Resource;

/// A temporary file that nobody has written to for this long was left by a crash.
const ABANDONED_AFTER: Duration = Duration::from_secs(30);

#[derive(Debug, Clone)]
pub struct StateFile {
    folder: PathBuf,
    name: String,
    /// For messages, such as "list of servers".
    contents: &'static str,
    version: u32,
}

#[derive(Deserialize)]
struct VersionField {
    version: u32,
}

#[derive(Serialize)]
struct Versioned<'a, T> {
    version: u32,
    #[serde(flatten)]
    fields: &'a T,
}

impl StateFile {
    pub fn new(state_dir: &Path, name: &str, contents: &'static str, version: u32) -> Self {
        Self {
            folder: state_dir.into(),
            name: name.into(),
            contents,
            version,
        }
    }

    pub fn path(&self) -> PathBuf {
        self.folder.join(&self.name)
    }

    /// Reads a JSON object, and changes nothing on disk. `None` if there is no file.
    pub fn read_json<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        self.read(|file| self.parse_json(&io::read_to_string(file)?))
    }

    /// Reads a JSON object at a start: a file that cannot be used is reported and set aside.
    pub fn load_json<T: DeserializeOwned>(&self) -> Option<T> {
        self.read_json().unwrap_or_else(|error| {
            self.set_aside(&error);
            None
        })
    }

    /// Writes a struct's fields, after a `version` field.
    pub fn write_json(&self, fields: &impl Serialize) -> Result<()> {
        self.write(|out| self.write_json_line(out, fields))
    }

    /// Hands the open file to `parse`. `None` if there is no file.
    pub fn read<T>(&self, parse: impl FnOnce(File) -> Result<T>) -> Result<Option<T>> {
        let parsed = match File::open(self.path()) {
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::NotFound | io::ErrorKind::NotADirectory
                ) =>
            {
                Ok(None)
            }
            Err(error) => Err(error.into()),
            Ok(file) => parse(file).map(Some),
        };
        parsed.with_context(|| {
            format!(
                "the saved {}, {}, is ignored",
                self.contents,
                self.path().display()
            )
        })
    }

    /// Parses an object that [`StateFile::write_json_line`] wrote, if it has this file's version.
    pub fn parse_json<T: DeserializeOwned>(&self, text: &str) -> Result<T> {
        let text = text.trim_start_matches('\u{feff}');
        let VersionField { version } = serde_json::from_str(text).context("it is damaged")?;
        ensure!(
            version == self.version,
            "it has version {version}, and this release reads version {}",
            self.version
        );
        serde_json::from_str(text).context("it is damaged")
    }

    pub fn write_json_line(&self, out: &mut impl Write, fields: &impl Serialize) -> io::Result<()> {
        serde_json::to_writer(
            &mut *out,
            &Versioned {
                version: self.version,
                fields,
            },
        )?;
        writeln!(out)
    }

    /// Replaces the file with what `fill` writes. A crash or an error leaves the old file or the new, whole.
    pub fn write(&self, fill: impl FnOnce(&mut BufWriter<&File>) -> io::Result<()>) -> Result<()> {
        let result = self.replace(fill);
        if let Err(error) = &result
            && let Some(resource) = Resource::of(error)
        {
            resource.record("save a file in server.state_dir");
        }
        result.with_context(|| {
            format!(
                "cannot save the {} as {}",
                self.contents,
                self.path().display()
            )
        })
    }

    fn replace(
        &self,
        fill: impl FnOnce(&mut BufWriter<&File>) -> io::Result<()>,
    ) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        self.remove_abandoned();
        // A temporary file has the mode 0600. Only the kind of error is kept, since the text holds a random name.
        let temporary = tempfile::Builder::new()
            .prefix(&self.temporary_prefix())
            .tempfile_in(&self.folder)
            .map_err(|error| error.kind())?;
        let mut out = BufWriter::new(temporary.as_file());
        fill(&mut out)?;
        let written = out.into_inner().map_err(io::IntoInnerError::into_error)?;
        written.sync_all()?;
        temporary.persist(self.path())?;
        self.sync_folder()
    }

    /// Makes a rename or a removal outlast a crash.
    fn sync_folder(&self) -> io::Result<()> {
        File::open(&self.folder)?.sync_all()
    }

    /// Deletes the file for good, if there is one.
    pub fn remove(&self) -> Result<()> {
        if !self.path().exists() {
            return Ok(());
        }
        fs::remove_file(self.path())
            .and_then(|()| self.sync_folder())
            .with_context(|| {
                format!(
                    "cannot remove the saved {}, {}",
                    self.contents,
                    self.path().display()
                )
            })
    }

    /// Logs why the file was not used, and keeps it as `NAME.unusable` in place of any earlier such file.
    pub fn set_aside(&self, why: &anyhow::Error) {
        // The file may be sound, if the host lacked the means to read it.
        if let Some(error) = why.downcast_ref::<io::Error>()
            && Resource::of(error).is_some()
        {
            return warn!("{why:#}");
        }
        let aside = self.folder.join(format!("{}.unusable", self.name));
        match fs::rename(self.path(), &aside) {
            Ok(()) => warn!("{why:#}; it is kept as {}", aside.display()),
            Err(error) => warn!("{why:#}; it cannot be set aside: {error}"),
        }
    }

    fn temporary_prefix(&self) -> String {
        format!(".{}.", self.name)
    }

    fn remove_abandoned(&self) {
        let prefix = self.temporary_prefix();
        for entry in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            let untouched_for = || entry.metadata().ok()?.modified().ok()?.elapsed().ok();
            if entry.file_name().to_string_lossy().starts_with(&prefix)
                && untouched_for() > Some(ABANDONED_AFTER)
            {
                // A file that cannot be removed only wastes space.
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{os::unix::fs::PermissionsExt, time::SystemTime};

    use super::*;

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Count {
        count: u32,
    }

    fn names_in(folder: &Path) -> Vec<String> {
        fs::read_dir(folder)
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect()
    }

    #[test]
    fn a_file_has_its_version_and_is_private() {
        let folder = tempfile::tempdir().unwrap();
        let file = StateFile::new(&folder.path().join("new"), "count.json", "count", 3);
        assert_eq!(file.read_json::<Count>().unwrap(), None);
        file.write_json(&Count { count: 7 }).unwrap();
        assert_eq!(
            fs::read_to_string(file.path()).unwrap(),
            "{\"version\":3,\"count\":7}\n"
        );
        assert_eq!(
            file.path().metadata().unwrap().permissions().mode() & 0o777,
            0o600
        );
        assert_eq!(file.load_json(), Some(Count { count: 7 }));
    }

    #[test]
    fn a_failed_write_keeps_the_old_file_and_leaves_nothing_behind() {
        let folder = tempfile::tempdir().unwrap();
        let file = StateFile::new(folder.path(), "count.json", "count", 1);
        file.write_json(&Count { count: 1 }).unwrap();
        let from_a_crash = File::create(folder.path().join(".count.json.abcdef")).unwrap();
        from_a_crash
            .set_modified(SystemTime::now() - 2 * ABANDONED_AFTER)
            .unwrap();

        file.write(|out| {
            out.write_all(b"{")
                .and(Err(io::ErrorKind::StorageFull.into()))
        })
        .unwrap_err();
        assert_eq!(file.load_json(), Some(Count { count: 1 }));
        assert_eq!(names_in(folder.path()), ["count.json"]);
    }

    #[test]
    fn only_loading_sets_a_damaged_or_newer_file_aside() {
        let folder = tempfile::tempdir().unwrap();
        let file = StateFile::new(folder.path(), "count.json", "count", 1);
        for text in ["", r#"{"version":1,"cou"#, r#"{"version":2,"count":1}"#] {
            fs::write(file.path(), text).unwrap();
            file.read_json::<Count>().unwrap_err();
            assert_eq!(file.load_json::<Count>(), None);
            assert_eq!(names_in(folder.path()), ["count.json.unusable"]);
            assert_eq!(
                fs::read_to_string(folder.path().join("count.json.unusable")).unwrap(),
                text
            );
        }
    }
}
