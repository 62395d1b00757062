//! The list of servers, kept on disk for a start beside a dead agent.
//!
//! Version 1 came from the catalog, where anyone may pose as a server. Version 2 holds only what Raft has listed.

use std::{collections::BTreeSet, io, net::IpAddr, path::Path};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::{control::saved_answers::ZoneSource, host::StateFile, policy::DomainName};

const VERSION: u32 = 2;

#[derive(Debug, Clone)]
pub struct SavedList {
    file: StateFile,
    as_version_1: StateFile,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SavedServers {
    #[serde(skip_serializing)]
    version: u32,
    pub servers: BTreeSet<IpAddr>,
    /// The datacenter that the zone's backends were found to be in.
    pub datacenter: Option<String>,
    /// The zone as it was configured, so that the list is not used for another cluster.
    source: Option<ZoneSource>,
}

impl SavedServers {
    pub fn confirmed(
        servers: BTreeSet<IpAddr>,
        datacenter: Option<String>,
        source: ZoneSource,
    ) -> Self {
        Self {
            version: VERSION,
            servers,
            datacenter,
            source: Some(source),
        }
    }

    pub fn is_confirmed(&self) -> bool {
        self.version >= 2
    }

    pub fn is_for(&self, zone: &ZoneSource) -> bool {
        self.source
            .as_ref()
            .is_none_or(|source| source.has_same_data_as(zone))
    }
}

impl SavedList {
    pub fn new(state_dir: &Path, zone: &DomainName) -> Self {
        // Neither stand-in can occur in a zone's name.
        let zone = if zone.is_root() {
            "@".into()
        } else {
            zone.as_str().replace('/', "+")
        };
        let file = |version| {
            StateFile::new(
                state_dir,
                &format!("servers-{zone}.json"),
                "list of servers",
                version,
            )
        };
        Self {
            file: file(VERSION),
            as_version_1: file(1),
        }
    }

    /// Changes nothing on disk, since `dnsgate check` reads the list too.
    pub fn read(&self) -> Result<Option<SavedServers>> {
        self.file.read(|file| {
            let text = io::read_to_string(file)?;
            match self.as_version_1.parse_json::<serde::de::IgnoredAny>(&text) {
                Ok(_) => self.as_version_1.parse_json(&text),
                Err(_) => self.file.parse_json(&text),
            }
        })
    }

    /// Replaces the list. A file that is damaged, or from a newer release, is set aside first.
    pub fn write(&self, servers: &SavedServers) -> Result<()> {
        if let Err(error) = self.read() {
            self.file.set_aside(&error);
        }
        self.file.write_json(servers)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::config::ZoneConfig;

    #[test]
    fn each_version_still_opens_and_only_the_second_is_confirmed() {
        let samples = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples");
        for (zone, is_confirmed) in [("consul", false), ("dc1.consul", true)] {
            let saved = SavedList::new(&samples, &zone.parse().unwrap())
                .read()
                .unwrap()
                .unwrap();
            assert_eq!(
                saved.servers,
                ["10.0.0.1", "fd00::2"].map(|ip| ip.parse().unwrap()).into()
            );
            assert_eq!(saved.is_confirmed(), is_confirmed);
        }
    }

    #[test]
    fn each_zone_reads_back_its_own_list() {
        let folder = tempfile::tempdir().unwrap();
        let list =
            |zone: &str| SavedList::new(&folder.path().join("state"), &zone.parse().unwrap());
        let servers = |number| {
            SavedServers::confirmed(
                [[10, 0, 0, number].into()].into(),
                Some("dc1".into()),
                ZoneSource::of(&ZoneConfig::default()),
            )
        };
        let zones = [".", "consul", "0/25.2.0.192.in-addr.arpa"];
        for (number, zone) in (1..).zip(zones) {
            assert_eq!(list(zone).read().unwrap(), None);
            list(zone).write(&servers(number)).unwrap();
        }
        for (number, zone) in (1..).zip(zones) {
            assert_eq!(list(zone).read().unwrap(), Some(servers(number)));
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
            (r#"{"version":3,"agents":{}}"#, "version 3"),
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
