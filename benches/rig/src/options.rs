//! The command line of `benches/compare`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lexopt::prelude::*;

use crate::scenarios::{self, Scenario};
use crate::subject::Subject;

pub struct Options {
    pub scenarios: Vec<&'static Scenario>,
    pub subjects: Vec<Subject>,
    pub rounds: usize,
    pub duration: Duration,
    pub flood_names: u64,
    pub soak: Duration,
    pub dnsgate: PathBuf,
    pub out: PathBuf,
}

impl Options {
    pub fn parse(arguments: &[&str]) -> Result<Self> {
        let mut options = Self {
            scenarios: Vec::new(),
            subjects: Subject::ALL.to_vec(),
            rounds: 5,
            duration: Duration::from_millis(1500),
            flood_names: scenarios::FLOOD_NAMES,
            soak: Duration::from_secs(600),
            dnsgate: "target/release/dnsgate".into(),
            out: "target/compare".into(),
        };
        let mut parser = lexopt::Parser::from_args(arguments);
        while let Some(argument) = parser.next()? {
            match argument {
                Long("rounds") => options.rounds = number(&mut parser, "rounds", 1, 100)?,
                Long("seconds") => {
                    let seconds = number(&mut parser, "seconds", 0.1, 600.0)?;
                    options.duration = Duration::from_secs_f64(seconds);
                }
                Long("names") => {
                    options.flood_names = number(&mut parser, "names", 1000, 1_000_000_000)?;
                }
                Long("soak") => {
                    options.soak = Duration::from_secs(number(&mut parser, "soak", 10, 86_400)?)
                }
                Long("subjects") => options.subjects = subjects(&parser.value()?.string()?)?,
                Long("dnsgate") => options.dnsgate = parser.value()?.into(),
                Long("out") => options.out = parser.value()?.into(),
                Value(name) => options.scenarios.push(scenario(&name.string()?)?),
                _ => return Err(argument.unexpected()).context("see benches/compare --help"),
            }
        }
        if options.scenarios.is_empty() {
            options.scenarios = scenarios::ALL
                .iter()
                .filter(|scenario| scenario.name != "soak")
                .collect();
        }
        Ok(options)
    }
}

fn number<T>(parser: &mut lexopt::Parser, option: &str, least: T, most: T) -> Result<T>
where
    T: std::str::FromStr + PartialOrd + std::fmt::Display,
{
    let text = parser.value()?.string()?;
    let number = text.parse().ok();
    number
        .filter(|number| *number >= least && *number <= most)
        .with_context(|| format!("--{option} takes a number from {least} to {most}, not {text:?}"))
}

fn scenario(name: &str) -> Result<&'static Scenario> {
    let found = scenarios::ALL.iter().find(|scenario| scenario.name == name);
    found.with_context(|| format!("no scenario {name:?}; benches/compare --help lists them"))
}

fn subjects(list: &str) -> Result<Vec<Subject>> {
    let mut chosen = Vec::new();
    for name in list.split(',').map(|name| name.trim().to_lowercase()) {
        let before = chosen.len();
        chosen.extend(Subject::ALL.iter().filter(|subject| {
            subject.name() == name || (name == "dnsgate" && subject.is_dnsgate())
        }));
        ensure!(
            chosen.len() > before,
            "no subject {name:?}; benches/compare --help lists them"
        );
    }
    Ok(chosen)
}

pub fn help() -> String {
    let scenarios: String = scenarios::ALL
        .iter()
        .map(|scenario| format!("  {:<11}{}\n", scenario.name, scenario.summary))
        .collect();
    let subjects = Subject::ALL.map(Subject::name).join(", ");
    format!(
        "\
Measures dnsgate beside its peers.

Usage: benches/compare [OPTION]... [SCENARIO]...

Scenarios (default: all but soak):
{scenarios}
Options:
  --rounds N       interleaved rounds (default 5)
  --seconds S      length of one measurement (default 1.5)
  --subjects A,B   measure only these; \"dnsgate\" means all its settings
  --names N        new names in the flood (default 10000000)
  --soak S         length of the soak in seconds (default 600)
  --dnsgate FILE   measure this binary instead of building one
  --out FOLDER     where results.md, the chart and the logs go (default target/compare)

Subjects: {subjects}

A quick check: benches/compare forward --subjects dnsgate,dnsdist --rounds 3 --seconds 1
"
    )
}
