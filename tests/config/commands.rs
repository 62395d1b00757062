//! What `check` and `generate` print and touch.

use std::fs;

use crate::support::{Backend, command, run_ok, zone};
use crate::{Setup, dnsgate};

#[test]
fn check_binds_sends_and_writes_nothing() {
    let (backend, occupant) = (Backend::start(), Backend::start());
    let server = format!(
        "server = {{ listen = \"{}\", state_dir = \"state\" }}",
        occupant.addr
    );
    let setup = Setup::new(format!(
        "{server}\nadmin.socket = \"control.sock\"\n{}",
        zone("consul", &[backend.addr])
    ));
    assert_eq!(
        setup.check(&[]).stdout,
        format!("dnsgate.toml is valid\n  zone consul: {}\n", backend.addr)
    );
    assert_eq!(backend.probes() + backend.queries(), 0);
    assert_eq!(fs::read_dir(setup.folder.path()).unwrap().count(), 1);
}

#[test]
fn every_command_has_a_manual_page_and_is_completed() {
    let folder = tempfile::tempdir().unwrap();
    run_ok(
        dnsgate()
            .args(["generate", "man"])
            .arg(folder.path().join("man1")),
    );
    let script = run_ok(dnsgate().args(["generate", "completions", "bash"]));
    fs::write(folder.path().join("completions"), script).unwrap();
    let complete = r#". ./completions; COMP_WORDS=(dnsgate ""); COMP_CWORD=1
        _dnsgate dnsgate "" dnsgate; echo "${COMPREPLY[@]}""#;
    let offered = run_ok(
        command(&[], "bash")
            .current_dir(folder.path())
            .args(["-c", complete]),
    );

    for name in [
        "run", "demo", "check", "reload", "status", "trace", "top", "tail", "doctor", "nft",
    ] {
        let page =
            fs::read_to_string(folder.path().join(format!("man1/dnsgate-{name}.1"))).unwrap();
        assert!(page.contains("config"), "{page}");
        assert!(
            offered.split_whitespace().any(|word| word == name),
            "{name} is not in {offered}"
        );
    }
}
