//! The last good list of servers, kept on disk for a start beside a dead agent.

use std::{
    fs,
    io::{self, Write},
    net::IpAddr,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::policy::DomainName;

const VERSION: u32 = 1;

#[derive(Debug, Clone)]
pub struct SavedList {
    path: PathBuf,
}

#[derive(Deserialize)]
struct Header {
    version: u32,
}

#[derive(Serialize, Deserialize)]
struct Contents {
    version: u32,
    servers: Vec<IpAddr>,
}

impl SavedList {
    pub fn new(state_dir: &Path, zone: &DomainName) -> Self {
        // Neither stand-in can occur in a zone's name.
        let name = if zone.as_str() == "." { "@".into() } else { zone.as_str().replace('/', "+") };
        Self { path: state_dir.join(format!("servers-{name}.json")) }
    }

    /// Empty if nothing was saved.
    pub fn read(&self) -> Result<Vec<IpAddr>> {
        let parse = || {
            let text = match fs::read_to_string(&self.path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
                other => other?,
            };
            let text = text.trim_start_matches('\u{feff}');
            let Header { version } = serde_json::from_str(text).context("it is damaged")?;
            ensure!(version == VERSION, "it has version {version}, and this release reads version {VERSION}");
            Ok(serde_json::from_str::<Contents>(text).context("it is damaged")?.servers)
        };
        parse().with_context(|| format!("the saved list of servers, {}, is ignored", self.path.display()))
    }

    /// Replaces the file in one step, so that a crash leaves the old list or the new.
    pub fn write(&self, servers: Vec<IpAddr>) -> Result<()> {
        let folder = self.path.parent().unwrap_or(Path::new("."));
        let replace = || -> io::Result<()> {
            fs::create_dir_all(folder)?;
            let mut file = tempfile::NamedTempFile::new_in(folder).map_err(|error| error.kind())?;
            writeln!(file, "{}", serde_json::to_string(&Contents { version: VERSION, servers })?)?;
            file.as_file().sync_all()?;
            file.persist(&self.path)?;
            fs::File::open(folder)?.sync_all()
        };
        replace().with_context(|| format!("cannot save the list of servers as {}", self.path.display()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_zone_reads_back_its_own_list() {
        let folder = tempfile::tempdir().unwrap();
        let list = |zone: &str| SavedList::new(&folder.path().join("state"), &zone.parse().unwrap());
        let zones = [".", "consul", "0/25.2.0.192.in-addr.arpa"];
        for (number, zone) in (1..).zip(zones) {
            assert!(list(zone).read().unwrap().is_empty());
            list(zone).write(vec![[10, 0, 0, number].into()]).unwrap();
        }
        for (number, zone) in (1..).zip(zones) {
            assert_eq!(list(zone).read().unwrap(), [IpAddr::from([10, 0, 0, number])]);
        }
    }

    #[test]
    fn a_damaged_or_newer_file_is_refused_by_name() {
        let folder = tempfile::tempdir().unwrap();
        let list = SavedList::new(folder.path(), &"consul".parse().unwrap());
        for (text, expected) in [
            ("", "damaged"),
            (r#"{"version":1,"servers":["10.0"#, "damaged"),
            (r#"{"version":1,"servers":["ten"]}"#, "damaged"),
            (r#"{"version":2,"agents":{}}"#, "version 2"),
        ] {
            fs::write(&list.path, text).unwrap();
            let error = format!("{:#}", list.read().unwrap_err());
            assert!(error.contains(expected) && error.contains("servers-consul.json"), "{error}");
        }
    }
}
