//! The last good list of servers, kept on disk for a start beside a dead agent.

use std::{net::IpAddr, path::Path};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::{host::StateFile, policy::DomainName};

const VERSION: u32 = 1;

#[derive(Debug, Clone)]
pub struct SavedList {
    file: StateFile,
}

#[derive(Default, Serialize, Deserialize)]
struct Contents {
    servers: Vec<IpAddr>,
}

impl SavedList {
    pub fn new(state_dir: &Path, zone: &DomainName) -> Self {
        // Neither stand-in can occur in a zone's name.
        let name = if zone.as_str() == "." {
            "@".into()
        } else {
            zone.as_str().replace('/', "+")
        };
        Self {
            file: StateFile::new(
                state_dir,
                &format!("servers-{name}.json"),
                "list of servers",
                VERSION,
            ),
        }
    }

    /// Empty if nothing was saved. It changes nothing on disk, since `dnsgate check` reads the list too.
    pub fn read(&self) -> Result<Vec<IpAddr>> {
        Ok(self
            .file
            .read_json::<Contents>()?
            .unwrap_or_default()
            .servers)
    }

    /// Replaces the list. One that is damaged, or from a newer release, is set aside first.
    pub fn write(&self, servers: Vec<IpAddr>) -> Result<()> {
        self.file.load_json::<Contents>();
        self.file.write_json(&Contents { servers })
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn version_1_still_opens() {
        let samples = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples");
        let servers = SavedList::new(&samples, &"consul".parse().unwrap())
            .read()
            .unwrap();
        assert_eq!(
            servers,
            ["10.0.0.1", "fd00::2"].map(|ip| ip.parse::<IpAddr>().unwrap())
        );
    }

    #[test]
    fn each_zone_reads_back_its_own_list() {
        let folder = tempfile::tempdir().unwrap();
        let list =
            |zone: &str| SavedList::new(&folder.path().join("state"), &zone.parse().unwrap());
        let zones = [".", "consul", "0/25.2.0.192.in-addr.arpa"];
        for (number, zone) in (1..).zip(zones) {
            assert!(list(zone).read().unwrap().is_empty());
            list(zone).write(vec![[10, 0, 0, number].into()]).unwrap();
        }
        for (number, zone) in (1..).zip(zones) {
            assert_eq!(
                list(zone).read().unwrap(),
                [IpAddr::from([10, 0, 0, number])]
            );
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
            fs::write(list.file.path(), text).unwrap();
            let error = format!("{:#}", list.read().unwrap_err());
            assert!(
                error.contains(expected) && error.contains("servers-consul.json"),
                "{error}"
            );
        }
    }
}
