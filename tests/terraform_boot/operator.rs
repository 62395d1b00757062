//! The operator's machine: Terraform, the module's scripts, and a stand-in for `gcloud`.

use std::collections::HashMap;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use serde_json::Value;
use tempfile::TempDir;

use crate::support::{Finished, command, run, run_ok};

pub const PROJECT: &str = "example-project";

fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub struct Operator(TempDir);

impl Operator {
    pub fn new() -> Self {
        let operator = Self(TempDir::with_prefix("operator-").unwrap());
        for folder in ["bin", "secrets"] {
            fs::create_dir(operator.path(folder)).unwrap();
        }
        symlink(
            repository("tests/terraform_boot/gcloud"),
            operator.path("bin/gcloud"),
        )
        .unwrap();
        operator
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn script(&self, name: &str) -> Command {
        let mut script = command(&[], repository("terraform/scripts").join(name));
        let search = format!(
            "{}:{}",
            self.path("bin").display(),
            env::var("PATH").unwrap()
        );
        script
            .current_dir(self.0.path())
            .env("FAKE_GCLOUD", self.0.path())
            .env("PATH", search);
        script
    }

    pub fn create_secrets(&self) -> Finished {
        run(self.script("create-secrets").arg(PROJECT))
    }

    pub fn secret(&self, name: &str) -> String {
        fs::read_to_string(self.path("secrets").join(name)).unwrap()
    }

    /// Applies the module to the mock provider. Gives the instance templates' start-up scripts,
    /// `server` and `gateway`. `secrets` is what `create-secrets` printed.
    pub fn render(&self, variables: &Value, secrets: &str) -> HashMap<String, String> {
        let mut check = command(&[], repository("terraform/check"));
        check.args(["terraform", "test", "-json", "-verbose"]);
        for phase in ["init", "test"] {
            check.env(
                format!("TF_CLI_ARGS_{phase}"),
                "-test-directory=tests/render",
            );
        }
        for (name, text) in [
            ("test.tfvars.json", variables.to_string().as_str()),
            ("secrets.tfvars", secrets),
        ] {
            fs::write(self.path(name), text).unwrap();
            check.arg("-var-file").arg(self.path(name));
        }
        let output = run_ok(&mut check);
        let events = output
            .lines()
            .map(|line| serde_json::from_str::<Value>(line).unwrap());
        let scripts = events.filter_map(|event| {
            let modules = event["test_state"]["root_module"]["child_modules"].as_array()?;
            let mut resources = modules
                .iter()
                .filter_map(|module| module["resources"].as_array())
                .flatten();
            let script = resources
                .find_map(|resource| resource["values"]["metadata"]["startup-script"].as_str())?;
            Some((event["@testrun"].as_str()?.to_owned(), script.to_owned()))
        });
        scripts.collect()
    }
}
