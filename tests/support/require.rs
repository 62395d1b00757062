//! What a test needs from the machine.

use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::{env, fs, thread};

use super::process::{command, run, run_ok};

const MARKER: &str = "TEST_IN_OWN_NETWORK";

/// True when every need is met. A need is a program on PATH, or `"root"`.
///
/// Otherwise the skip is recorded, and the caller returns: `if !require(&["dig"]) { return; }`.
#[must_use]
pub fn require(needs: &[&str]) -> bool {
    let missing: Vec<_> = needs.iter().filter(|need| !is_met(need)).collect();
    for need in &missing {
        skip(need);
    }
    missing.is_empty()
}

/// Records for `tests/run` that this test cannot run without `need`. In CI, fails instead.
pub fn skip(need: &str) {
    let test = format!("{}::{}", env!("CARGO_CRATE_NAME"), test_name());
    let in_ci = env::var("CI").is_ok_and(|value| value == "true");
    assert!(!in_ci, "{test} needs {need}, and CI=true allows no skip");
    eprintln!("skipped: {test} needs {need}");
    if let Some(path) = env::var_os("TEST_SKIP_LOG") {
        let log = fs::File::options().create(true).append(true).open(path);
        let line = format!("{need}\t{test}\n");
        log.unwrap().write_all(line.as_bytes()).unwrap();
    }
}

/// Runs `body` in a new network namespace that has only loopback. Needs root.
///
/// The test is run again as a child process, so this call must be the whole of it. Inside, every
/// fixture works as usual, and any address, port or nftables table may be used.
pub fn in_own_network(body: impl FnOnce()) {
    if is_in_own_network() {
        let namespace = |pid: &str| fs::read_link(format!("/proc/{pid}/ns/net")).unwrap();
        let parent = std::os::unix::process::parent_id().to_string();
        assert_ne!(namespace("self"), namespace(&parent), "unset {MARKER}");
        run_ok(command(&[], "ip").args(["link", "set", "lo", "up"]));
        return body();
    }
    if !require(&["root", "unshare", "ip"]) {
        return;
    }
    let child = run(command(&[], "unshare")
        .arg("--net")
        .arg(env::current_exe().unwrap())
        .args(["--exact", &test_name(), "--nocapture", "--include-ignored"])
        .env(MARKER, "1"));
    assert!(child.success(), "{child}");
    assert!(child.stdout.contains(" 1 passed"), "{child}");
    print!("{}", child.stdout);
}

pub(super) fn is_in_own_network() -> bool {
    env::var_os(MARKER).is_some()
}

fn test_name() -> String {
    thread::current().name().unwrap_or("unnamed").to_owned()
}

fn is_met(need: &str) -> bool {
    if need == "root" {
        return fs::metadata("/proc/self").unwrap().uid() == 0;
    }
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path).any(|folder| folder.join(need).is_file())
}
