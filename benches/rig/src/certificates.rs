//! A throwaway authority and one certificate from it, for Consul's API and for DoT and DoH.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::process::output_of;

pub const SERVER_NAME: &str = "server.dc1.consul";

pub struct Certificates {
    pub authority: PathBuf,
    pub certificate: PathBuf,
    pub key: PathBuf,
}

impl Certificates {
    pub fn make(folder: &Path) -> Result<Self> {
        issue(folder, "ca", "-addext basicConstraints=critical,CA:TRUE")?;
        let signed = format!("-CA ca.pem -CAkey ca.key -addext subjectAltName=DNS:{SERVER_NAME}");
        issue(folder, "server", &signed)?;
        Ok(Self {
            authority: folder.join("ca.pem"),
            certificate: folder.join("server.pem"),
            key: folder.join("server.key"),
        })
    }
}

/// Writes `NAME.pem` and `NAME.key`.
fn issue(folder: &Path, name: &str, more_flags: &str) -> Result<()> {
    let flags = format!(
        "req -x509 -config /dev/null -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 \
         -subj /CN={name} -out {name}.pem -keyout {name}.key {more_flags}"
    );
    output_of(
        Command::new("openssl")
            .args(flags.split(' '))
            .current_dir(folder),
    )?;
    Ok(())
}
