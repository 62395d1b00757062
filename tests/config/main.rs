//! The configuration as an operator meets it, through `dnsgate check`.

mod commands;
mod drop_ins;
mod errors;
mod names;
mod reference;
mod sources;
#[path = "../support/mod.rs"]
mod support;

use std::fs;
use std::process::Command;

use support::{Finished, command, run};
use tempfile::TempDir;
use toml_edit::DocumentMut;

/// A configuration file in a folder of its own, and variables to go with it.
struct Setup {
    folder: TempDir,
    variables: Vec<(String, String)>,
}

impl Setup {
    fn new(file: impl AsRef<[u8]>) -> Self {
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join("dnsgate.toml"), file).unwrap();
        Self {
            folder,
            variables: Vec::new(),
        }
    }

    fn with(mut self, name: &str, value: &str) -> Self {
        self.variables.push((name.into(), value.into()));
        self
    }

    fn source(&self) -> dnsgate::config::Source {
        dnsgate::config::Source {
            file: Some(self.folder.path().join("dnsgate.toml")),
            ..Default::default()
        }
    }

    fn check(&self, flags: &[&str]) -> Finished {
        let mut check = dnsgate();
        check
            .current_dir(self.folder.path())
            .envs(self.variables.clone());
        run(check
            .args(["check", "--config", "dnsgate.toml"])
            .args(flags))
    }

    /// The configuration in effect, which must be valid.
    #[track_caller]
    fn printed(&self) -> String {
        let finished = self.check(&["--print"]);
        assert!(finished.success(), "{finished}");
        finished.stdout
    }

    #[track_caller]
    fn effective(&self) -> DocumentMut {
        self.printed().parse().unwrap()
    }

    /// Asserts that the configuration is refused with all these words, and returns the message.
    #[track_caller]
    fn refused(&self, words: &[&str]) -> String {
        let finished = self.check(&[]);
        assert_eq!(
            (finished.status.code(), finished.stdout.as_str()),
            (Some(1), ""),
            "{words:?}: {finished}"
        );
        for word in words {
            assert!(finished.stderr.contains(word), "no {word:?} in: {finished}");
        }
        finished.stderr
    }
}

fn dnsgate() -> Command {
    command(&[], env!("CARGO_BIN_EXE_dnsgate"))
}
