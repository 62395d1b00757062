//! What `check`, `generate` and `--help` print and touch.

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

#[test]
fn help_has_the_readmes_tagline_and_every_command_in_a_group_with_examples_that_parse() {
    let overview = run_ok(dnsgate().arg("--help"));
    let tagline = include_str!("../../README.md").lines().nth(2).unwrap();
    let words: Vec<_> = overview.split_whitespace().collect();
    assert!(
        words.join(" ").starts_with(&tagline.replace('`', "")),
        "{overview}"
    );
    assert!(
        overview.contains("\nFind what is wrong:\n  status "),
        "{overview}"
    );

    // The manual pages are named after every command and subcommand.
    let folder = tempfile::tempdir().unwrap();
    run_ok(dnsgate().args(["generate", "man"]).arg(folder.path()));
    let mut commands = 0;
    for page in fs::read_dir(&folder).unwrap() {
        let page = page.unwrap().file_name().into_string().unwrap();
        let Some(path) = page.trim_end_matches(".1").strip_prefix("dnsgate-") else {
            continue;
        };
        let path = path.replace('-', " ").replace("log level", "log-level");
        let name = path.split(' ').next().unwrap();
        assert!(
            overview.contains(&format!("$ dnsgate {name}")),
            "{name}: {overview}"
        );
        let help = run_ok(dnsgate().args(path.split(' ')).arg("--help"));
        let (_, examples) = help.split_once("Examples:\n").unwrap();
        assert!(examples.contains(&format!("dnsgate {path}")), "{help}");
        for example in examples.lines() {
            // An unknown flag or a bad value is refused before --help is reached.
            run_ok(
                dnsgate()
                    .args(example.split_whitespace().skip(1))
                    .arg("--help"),
            );
        }
        commands += 1;
    }
    assert!(commands >= 25, "only {commands} were found");
}
