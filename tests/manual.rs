//! The README and the pages under `docs/`, as a reader follows them.

mod support;

use std::{
    fs,
    net::Ipv4Addr,
    path::{Path, PathBuf},
};

use dnsgate::config::Source;
use serde_json::json;
use support::*;
use tempfile::TempDir;

const PROGRAM: &str = env!("CARGO_BIN_EXE_dnsgate");
const README: &str = include_str!("../README.md");

fn pages() -> Vec<(PathBuf, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let docs = fs::read_dir(root.join("docs"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let paths = docs
        .chain(["README.md", "CHANGELOG.md", "terraform/README.md"].map(|path| root.join(path)));
    let markdown = paths.filter(|path| path.extension().is_some_and(|extension| extension == "md"));
    markdown
        .map(|path| (path.clone(), fs::read_to_string(path).unwrap()))
        .collect()
}

/// The contents of the fenced blocks in one language.
fn blocks<'a>(page: &'a str, language: &'a str) -> impl Iterator<Item = &'a str> {
    page.split("```")
        .skip(1)
        .step_by(2)
        .filter_map(move |block| block.strip_prefix(language)?.strip_prefix('\n'))
}

fn anchor(heading: &str) -> String {
    let kept = heading
        .trim()
        .chars()
        .filter(|&c| c.is_alphanumeric() || " -_".contains(c));
    kept.collect::<String>().to_lowercase().replace(' ', "-")
}

#[test]
fn every_link_leads_somewhere_and_the_readme_lists_every_page() {
    for (path, page) in pages() {
        let links = page
            .split("](")
            .skip(1)
            .map(|rest| rest.split(')').next().unwrap());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, section) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() {
                path.clone()
            } else {
                path.with_file_name(file)
            };
            let text =
                fs::read_to_string(target).unwrap_or_else(|_| panic!("{path:?} links to {link}"));
            let mut headings = text.lines().filter_map(|line| line.strip_prefix('#'));
            let has_section =
                headings.any(|heading| anchor(heading.trim_start_matches('#')) == section);
            assert!(
                section.is_empty() || has_section,
                "{path:?} links to {link}"
            );
        }
        let name = path.file_name().unwrap().display().to_string();
        assert!(
            name == "README.md" || README.contains(&format!("{name})")),
            "the README lacks {name}"
        );
    }
}

#[test]
fn every_configuration_is_valid() {
    let folder = TempDir::new().unwrap();
    let source = Source {
        file: Some(folder.path().join("dnsgate.toml")),
        ..Source::default()
    };
    let (mut count, mut fences) = (0, 0);
    for (path, page) in pages() {
        fences += page.matches("```toml").count();
        for block in blocks(&page, "toml") {
            fs::write(source.path().unwrap(), block).unwrap();
            source
                .load()
                .unwrap_or_else(|error| panic!("{path:?}: {error:#}\n{block}"));
            count += 1;
        }
    }
    assert!(count > 0 && count == fences, "{count} of {fences}");
}

#[test]
fn every_dnsgate_command_has_arguments_that_the_program_takes() {
    let mut count = 0;
    for (path, page) in pages() {
        let first_cells = page
            .lines()
            .filter_map(|row| row.strip_prefix("| `")?.split('`').next());
        for line in blocks(&page, "sh")
            .chain(blocks(&page, "console"))
            .flat_map(str::lines)
            .chain(first_cells)
        {
            let line = line
                .trim_start()
                .trim_start_matches("$ ")
                .trim_start_matches("sudo ");
            let Some(rest) = line.strip_prefix("dnsgate ") else {
                continue;
            };
            let arguments = rest.split(['#', '|', '&']).next().unwrap();
            // An unknown command or flag is refused before --help is reached.
            let help =
                run(command(&[], "sh").args(["-c", &format!("{PROGRAM} {arguments} --help")]));
            assert!(help.success(), "{path:?}: {line}: {help}");
            count += 1;
        }
    }
    assert!(count >= 25, "only {count} were found");
}

#[test]
fn the_readmes_commands_resolve_a_name_through_a_real_consul() {
    in_own_network(|| {
        if !require(&["consul", "dig"]) {
            return;
        }
        let consul = Consul::new(json!({ "bootstrap": true, "ports": { "dns": 8600 } }));
        let consul = consul
            .placed(&[] as &[&str], Ipv4Addr::LOCALHOST.into())
            .spawned();
        consul.wait_ready();
        let folder = TempDir::new().unwrap();
        let as_written = |start: &str| {
            let line = blocks(README, "sh")
                .flat_map(str::lines)
                .find(|line| line.starts_with(start))
                .unwrap();
            let mut shell = command(&[], "sh");
            shell.args([
                "-c",
                &format!("exec {}", line.replacen("dnsgate", PROGRAM, 1)),
            ]);
            shell.env("DNSGATE_SERVER__STATE_DIR", folder.path());
            shell.env("DNSGATE_ADMIN__SOCKET", folder.path().join("control.sock"));
            shell
        };
        let _gateway = Process::spawn(&mut as_written("dnsgate run"), &folder.path().join("log"));
        wait_until("dig to get an answer", || {
            run(&mut as_written("dig")).stdout.contains("ANSWER: 1")
        });
        let trace = run_ok(&mut as_written("dnsgate trace"));
        assert!(
            trace.contains("127.0.0.1:8600") && !trace.contains("problem:"),
            "{trace}"
        );
    });
}
