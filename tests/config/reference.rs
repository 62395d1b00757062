//! The reference and the schema say the same.

use std::collections::{BTreeMap, BTreeSet};

use dnsgate::config::{Config, ConsulConfig, KEYS, RecordConfig};
use serde_json::Value;

use crate::Setup;

const REFERENCE: &str = include_str!("../../docs/configuration.md");
const PACKAGED: &str = include_str!("../../packaging/dnsgate.toml");
const PRIVATE_RANGES: &str = "private ranges";

/// Every field of the schema by its dotted path, with its default.
fn defaults() -> BTreeMap<String, Value> {
    fn flatten(path: &str, value: Value, found: &mut BTreeMap<String, Value>) {
        match value {
            Value::Array(mut tables) if tables.first().is_some_and(Value::is_object) => {
                flatten(path, tables.remove(0), found)
            }
            Value::Object(table) => {
                for (key, value) in table {
                    flatten(
                        format!("{path}.{key}").trim_start_matches('.'),
                        value,
                        found,
                    );
                }
            }
            value => drop(found.insert(path.into(), value)),
        }
    }
    let mut config = Config::default();
    config.zones[0].consul = Some(ConsulConfig::default());
    config.records.push(RecordConfig::default());
    let mut found = BTreeMap::new();
    flatten("", serde_json::to_value(config).unwrap(), &mut found);
    found
}

/// The reference's rows: the default, the range and the meaning of each dotted key.
fn documented() -> BTreeMap<String, [&'static str; 3]> {
    let mut rows = BTreeMap::new();
    for section in REFERENCE.split("\n#") {
        let Some((heading, table)) = section.split_once("| Key | Default |") else {
            continue;
        };
        // Under a heading that names no TOML table, each row gives the whole path.
        let prefix = match heading.strip_prefix("## `") {
            Some(rest) => format!(
                "{}.",
                rest.split('`').next().unwrap().trim_matches(['[', ']'])
            ),
            None => String::new(),
        };
        for row in table.lines().filter(|line| line.starts_with("| `")) {
            let cells: Vec<_> = row.split('|').map(str::trim).collect();
            let path = format!("{prefix}{}", cells[1].trim_matches('`'));
            rows.insert(path, [cells[2], cells[3], cells[4]]);
        }
    }
    rows
}

fn code_spans(text: &str) -> impl Iterator<Item = &str> {
    text.split('`').skip(1).step_by(2)
}

#[test]
fn the_reference_has_a_row_for_every_key_and_no_other() {
    let known: BTreeSet<_> = KEYS.iter().map(|(key, _)| key.to_string()).collect();
    let documented: BTreeSet<_> = documented().into_keys().collect();
    let differing: Vec<_> = known.symmetric_difference(&documented).collect();
    assert!(
        differing.is_empty(),
        "docs/configuration.md and the schema differ in {differing:?}"
    );
}

#[test]
fn the_documented_defaults_and_ranges_are_the_real_ones() {
    let (defaults, documented) = (defaults(), documented());
    let private = REFERENCE
        .split("\"Private ranges\"")
        .nth(1)
        .unwrap()
        .split("\n\n")
        .next()
        .unwrap();
    for (path, key) in KEYS.iter() {
        let [default, range, meaning] = documented[path];
        let real = defaults.get(path).unwrap_or(&Value::Null);
        assert_eq!(range, key.kind.range().unwrap_or_default(), "{path}");
        assert_eq!(meaning.contains("*restart*"), key.needs_restart, "{path}");
        if let Some(more) = default.strip_prefix(PRIVATE_RANGES) {
            assert_eq!(
                *real,
                code_spans(private)
                    .chain(code_spans(more))
                    .collect::<Value>(),
                "{path}"
            );
        } else if default.starts_with('`') {
            assert_eq!(
                *real,
                default.trim_matches('`').parse::<Value>().unwrap(),
                "{path}"
            );
        } else {
            assert!(
                real.is_null() || *real == Value::Array(vec![]),
                "{path} has a default"
            );
        }
    }
}

#[test]
fn the_references_examples_are_valid() {
    let block = |language: &str| {
        REFERENCE
            .split(&format!("```{language}\n"))
            .nth(1)
            .unwrap()
            .split("```")
            .next()
            .unwrap()
    };
    let variables = block("sh")
        .lines()
        .map(|line| line.split_once('=').unwrap());
    let config = variables
        .fold(Setup::new(block("toml")), |setup, (name, value)| {
            setup.with(name, value)
        })
        .effective();
    assert_eq!(config["cache"]["size"].as_str(), Some("256MiB"));

    let shown = block("console")
        .replace("$ dnsgate check\n", "")
        .replace("/etc/dnsgate/", "");
    assert_eq!(
        Setup::new("[server]\nwokers = 4\n\n[[zones]]\n\ndeadline = 2").refused(&[]),
        shown
    );
}

#[test]
fn the_packaged_file_is_valid_with_or_without_its_suggestions() {
    assert_eq!(
        Setup::new(PACKAGED).effective()["nftables"]["enabled"].as_bool(),
        Some(false)
    );

    let uncommented = PACKAGED.lines().map(|line| {
        line.strip_prefix('#')
            .filter(|rest| !rest.starts_with(' '))
            .unwrap_or(line)
    });
    let setup = Setup::new(
        uncommented
            .collect::<Vec<_>>()
            .join("\n")
            .replace("/etc/dnsgate/", ""),
    );
    // The certificates that it names are not here, so only the settings are read.
    let config = setup.source().load().unwrap();
    let api = config.zones[0].consul.as_ref().unwrap();
    assert!(api.ca_file.is_some() && api.token_file.is_some() && config.nftables.notrack);
    assert_eq!(config.warnings(), [""; 0]);
}
