//! Certificates made by `consul tls`. Tests that use them start with `require(&["consul"])`.

use std::path::{Path, PathBuf};

use super::process::{command, run_ok};

/// A throwaway certificate authority. Its files go to one folder, under the names that Consul gives them.
pub struct ConsulCa {
    folder: PathBuf,
    domain: &'static str,
}

/// The files of a certificate and its key.
pub struct Certificate {
    pub cert_file: PathBuf,
    pub key_file: PathBuf,
}

impl ConsulCa {
    /// `domain` is usually `"consul"`. `flags` go to `consul tls ca create`.
    #[track_caller]
    pub fn create(folder: &Path, domain: &'static str, flags: &[&str]) -> Self {
        let folder = folder.into();
        let ca = Self { folder, domain };
        ca.consul_tls(&["ca", "create"], flags);
        ca
    }

    pub fn ca_file(&self) -> PathBuf {
        self.folder.join(format!("{}-agent-ca.pem", self.domain))
    }

    /// The one server certificate. Unless `flags` add names, it names `server.dc1.DOMAIN` and no fixture's address.
    #[track_caller]
    pub fn server(&self, flags: &[&str]) -> Certificate {
        self.issue("server", flags)
    }

    /// The one certificate for a client of the API.
    #[track_caller]
    pub fn cli(&self, flags: &[&str]) -> Certificate {
        self.issue("cli", flags)
    }

    #[track_caller]
    fn issue(&self, role: &str, flags: &[&str]) -> Certificate {
        self.consul_tls(&["cert", "create", &format!("-{role}")], flags);
        let stem = format!("dc1-{role}-{}-0", self.domain);
        Certificate {
            cert_file: self.folder.join(format!("{stem}.pem")),
            key_file: self.folder.join(format!("{stem}-key.pem")),
        }
    }

    #[track_caller]
    fn consul_tls(&self, words: &[&str], flags: &[&str]) {
        let mut consul = command(&[], "consul");
        consul.arg("tls").args(words).current_dir(&self.folder);
        run_ok(consul.arg(format!("-domain={}", self.domain)).args(flags));
    }
}
