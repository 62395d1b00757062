//! A booted Debian with a real systemd, and the packages to install in it. Uses `crate::support`.
//!
//! ```ignore
//! in_own_network(|| {
//!     if !container::available() { return; }
//!     let machine = Container::boot();
//!     machine.install(&Packages::build(1).deb);
//!     machine.sh_ok("systemctl is-active dnsgate");
//! });
//! ```

// Each test executable compiles this module and uses only part of it.
#![allow(dead_code, unused_imports)]

mod cgroup;
mod packages;

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::NamedTempFile;

use self::cgroup::Cgroup;
pub use self::packages::{Packages, project_file};
use crate::support::{Finished, Process, command, require, run, run_ok, wait_for, wait_until};

/// With no repository to ask.
pub const DNF: &str =
    "dnf --assumeyes --quiet --releasever=9 --disablerepo='*' --setopt=protected_packages=";

/// Whether containers can run here. If not, the skip is recorded and the caller returns.
#[must_use]
pub fn available() -> bool {
    require(&["root", "debootstrap", "systemd-nspawn", "nsenter"])
}

/// The Debian tree, bootstrapped on first use. That needs the network, which a test's namespace lacks.
pub fn image() -> PathBuf {
    run_ok(&mut with_host_network(&project_file(
        "tests/container/image",
    )))
    .trim()
    .into()
}

/// A script that fills a cache, run outside the test's network namespace if there is one.
fn with_host_network(script: &Path) -> Command {
    let parent = std::os::unix::process::parent_id();
    let outside = ["nsenter".into(), format!("--net=/proc/{parent}/ns/net")];
    command(if has_own_network() { &outside } else { &[] }, script)
}

fn has_own_network() -> bool {
    let namespace = |process: &str| fs::read_link(format!("/proc/{process}/ns/net")).ok();
    let outer = namespace(&std::os::unix::process::parent_id().to_string());
    outer.is_some() && namespace("self") != outer
}

/// A machine whose changes live in memory. It is switched off when dropped.
pub struct Container {
    init: u32,
    nspawn: Process,
    console: NamedTempFile,
    _cgroup: Cgroup,
}

impl Container {
    /// Boots in the test's own network namespace (see `in_own_network`), sharing its loopback.
    #[track_caller]
    pub fn boot() -> Self {
        Self::boot_with(&[])
    }

    /// Takes more arguments for `systemd-nspawn`, such as `--hostname=`, `--bind=` or `--network-namespace-path=`.
    #[track_caller]
    pub fn boot_with(arguments: &[&str]) -> Self {
        let names_network = arguments
            .iter()
            .any(|argument| argument.starts_with("--network-namespace-path="));
        assert!(
            names_network || has_own_network(),
            "a container must not share the host's network"
        );

        let name = format!("dnsgate-test-{:08x}", rand::random::<u32>());
        let cgroup = Cgroup::create(&name);
        let console = NamedTempFile::new().unwrap();
        let mut boot = command(&cgroup.prefix(), "systemd-nspawn");
        boot.args([
            "--boot",
            "--volatile=overlay",
            "--register=no",
            "--keep-unit",
            "--capability=CAP_NET_ADMIN",
        ])
        .args([
            "--console=read-only",
            "--resolv-conf=off",
            "--timezone=off",
            "--link-journal=no",
            "--settings=no",
        ])
        .args(["--machine", &name, "--directory"])
        .arg(image())
        .args(arguments);
        let nspawn = Process::spawn(&mut boot, console.path());

        let init = wait_for("systemd to start", || {
            assert_eq!(
                nspawn.exit_status(),
                None,
                "{}",
                fs::read_to_string(console.path()).unwrap()
            );
            child_named(nspawn.pid(), "systemd")
        });
        let container = Self {
            init,
            nspawn,
            console,
            _cgroup: cgroup,
        };
        wait_until("the boot to finish", || {
            matches!(
                container.sh("systemctl is-system-running").stdout.trim(),
                "running" | "degraded"
            )
        });
        container
    }

    /// Words that run the command after them inside, for fixtures that take a prefix.
    pub fn prefix(&self) -> Vec<String> {
        let enter = format!(
            "nsenter --target {} --mount --uts --ipc --net --pid --cgroup",
            self.init
        );
        let environment = "env -i PATH=/usr/local/bin:/usr/sbin:/usr/bin HOME=/root DEBIAN_FRONTEND=noninteractive";
        enter
            .split(' ')
            .chain(environment.split(' '))
            .map(String::from)
            .collect()
    }

    pub fn command(&self, program: &str) -> Command {
        command(&self.prefix(), program)
    }

    /// Runs a shell script as root. It ends at the first command that fails.
    pub fn sh(&self, script: &str) -> Finished {
        run(self.command("sh").args(["-ec", script]))
    }

    /// Runs a script that must succeed, and returns its trimmed output.
    #[track_caller]
    pub fn sh_ok(&self, script: &str) -> String {
        run_ok(self.command("sh").args(["-ec", script]))
            .trim()
            .into()
    }

    /// Copies a file of the host to `path`, making the folders above it.
    #[track_caller]
    pub fn copy_in(&self, file: &Path, path: &str) {
        let script = r#"mkdir -p "${0%/*}/" && cat >"$0""#;
        run_ok(
            self.command("sh")
                .args(["-c", script, path])
                .stdin(fs::File::open(file).unwrap()),
        );
    }

    #[track_caller]
    pub fn write(&self, path: &str, text: &str) {
        let mut file = NamedTempFile::new().unwrap();
        file.write_all(text.as_bytes()).unwrap();
        self.copy_in(file.path(), path);
    }

    /// Installs or upgrades a deb or an rpm, which must succeed.
    #[track_caller]
    pub fn install(&self, package: &Path) -> Finished {
        let path = format!("/root/{}", package.file_name().unwrap().display());
        self.copy_in(package, &path);
        let installer = if path.ends_with(".rpm") {
            &format!("{DNF} install")
        } else {
            "dpkg --install"
        };
        let finished = self.sh(&format!("{installer} {path}; rm {path}"));
        assert!(finished.success(), "{finished}");
        finished
    }

    /// One of a unit's properties, such as `MainPID`.
    pub fn property(&self, unit: &str, name: &str) -> String {
        self.sh_ok(&format!("systemctl show --value --property={name} {unit}"))
    }

    pub fn journal(&self, unit: &str) -> String {
        self.sh(&format!(
            "journalctl --sync; journalctl --output=cat --unit={unit}"
        ))
        .stdout
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        if self.nspawn.exit_status().is_some() {
            return eprintln!(
                "---- console\n{}",
                fs::read_to_string(self.console.path()).unwrap_or_default()
            );
        }
        if std::thread::panicking() {
            eprintln!(
                "---- journal\n{}",
                self.sh("journalctl --lines=80 --output=short-precise")
                    .stdout
            );
        }
        // The end of a PID namespace's first process is the end of all the others. A reboot changes its id.
        if let Some(init) = child_named(self.nspawn.pid(), "systemd") {
            run(command(&[], "sh").args(["-c", &format!("kill -s KILL {init}")]));
        }
        self.nspawn.wait_exit();
    }
}

fn child_named(parent: u32, name: &str) -> Option<u32> {
    let identity = [format!("Name:\t{name}\n"), format!("\nPPid:\t{parent}\n")];
    let mut processes = fs::read_dir("/proc")
        .ok()?
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    processes.find(|pid: &u32| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
        identity.iter().all(|line| status.contains(line))
    })
}
