//! The command line of `benches/compare`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lexopt::prelude::*;

use crate::subject::Subject;

pub const FLOOD_NAMES: u64 = 10_000_000;

/// A part of the scenario `busy`. Each is described in `benches/README.md`.
#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Cost,
    Changes,
    Ttl,
    Junk,
    Silent,
    Frozen,
    Restart,
}

impl Part {
    const ALL: [Self; 7] = [
        Self::Cost,
        Self::Changes,
        Self::Ttl,
        Self::Junk,
        Self::Silent,
        Self::Frozen,
        Self::Restart,
    ];

    fn name(self) -> &'static str {
        match self {
            Self::Cost => "cost",
            Self::Changes => "changes",
            Self::Ttl => "ttl",
            Self::Junk => "junk",
            Self::Silent => "silent",
            Self::Frozen => "frozen",
            Self::Restart => "restart",
        }
    }
}

pub struct Options {
    /// Empty for the default selection.
    pub scenarios: Vec<String>,
    pub subjects: Vec<Subject>,
    pub rounds: usize,
    pub duration: Duration,
    pub parts: Vec<Part>,
    pub moves_per_second: u32,
    pub warm_up: Duration,
    pub flood_names: u64,
    pub soak: Duration,
    pub dnsgate: PathBuf,
    pub baseline: Option<PathBuf>,
    pub out: PathBuf,
}

impl Options {
    pub fn parse(arguments: &[&str]) -> Result<Self> {
        let mut options = Self {
            scenarios: Vec::new(),
            subjects: Subject::ALL.to_vec(),
            rounds: 7,
            duration: Duration::from_secs(1),
            parts: Part::ALL.to_vec(),
            moves_per_second: 100,
            warm_up: Duration::from_secs(30),
            flood_names: FLOOD_NAMES,
            soak: Duration::from_secs(600),
            dnsgate: "target/release/dnsgate".into(),
            baseline: None,
            out: "target/compare".into(),
        };
        let parser = &mut lexopt::Parser::from_args(arguments);
        while let Some(argument) = parser.next()? {
            match argument {
                Long("subjects") => {
                    options.subjects = some_of(parser, "subjects", &Subject::ALL, Subject::name)?
                }
                Long("rounds") => options.rounds = number(parser, "rounds", 1, 100)?,
                Long("seconds") => options.duration = seconds(parser, "seconds", 0.1, 600.0)?,
                Long("parts") => options.parts = some_of(parser, "parts", &Part::ALL, Part::name)?,
                Long("moves") => options.moves_per_second = number(parser, "moves", 0, 1000)?,
                Long("warm-up") => options.warm_up = seconds(parser, "warm-up", 1.0, 600.0)?,
                Long("names") => {
                    options.flood_names = number(parser, "names", 1000, 1_000_000_000)?
                }
                Long("soak") => options.soak = seconds(parser, "soak", 10.0, 86_400.0)?,
                Long("dnsgate") => options.dnsgate = parser.value()?.into(),
                Long("baseline") => options.baseline = Some(parser.value()?.into()),
                Long("out") => options.out = parser.value()?.into(),
                Value(name) => options.scenarios.push(name.string()?),
                _ => return Err(argument.unexpected()).context("see benches/compare --help"),
            }
        }
        if options.baseline.is_none() {
            options
                .subjects
                .retain(|&subject| subject != Subject::Baseline);
            ensure!(
                !options.subjects.is_empty(),
                "the subject baseline needs --baseline FILE"
            );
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

fn seconds(parser: &mut lexopt::Parser, option: &str, least: f64, most: f64) -> Result<Duration> {
    number(parser, option, least, most).map(Duration::from_secs_f64)
}

/// Reads a list of names with commas between them.
fn some_of<T: Copy>(
    parser: &mut lexopt::Parser,
    option: &str,
    all: &[T],
    name_of: fn(T) -> &'static str,
) -> Result<Vec<T>> {
    let mut chosen = Vec::new();
    for name in parser.value()?.string()?.split(',').map(str::trim) {
        let found = all
            .iter()
            .find(|item| name_of(**item).eq_ignore_ascii_case(name));
        chosen.push(*found.with_context(|| {
            let names: Vec<_> = all.iter().copied().map(name_of).collect();
            format!("--{option} takes some of {}, not {name:?}", names.join(","))
        })?);
    }
    Ok(chosen)
}

pub fn help(scenarios: &str) -> String {
    let subjects = Subject::ALL.map(Subject::name).join(", ");
    let parts = Part::ALL.map(Part::name).join(", ");
    format!(
        "\
Measures dnsgate beside its peers. benches/README.md has the method and the targets.

Usage: benches/compare [OPTION]... [SCENARIO]...

Scenarios (default: all but soak):
{scenarios}
Options:
  --subjects A,B   measure only these
  --dnsgate FILE   measure this binary instead of building one
  --baseline FILE  measure this other dnsgate too, such as the last release
  --rounds N       interleaved rounds, except in busy and quiet (default 7)
  --seconds S      length of one measurement in those rounds (default 1)
  --parts A,B      run only these parts of busy
  --moves N        nodes that move each second in busy (default 100)
  --warm-up S      seconds before busy and quiet measure (default 30)
  --names N        new names in the flood (default 10000000)
  --soak S         length of the soak in seconds (default 600)
  --out FOLDER     where results.md and the logs go (default target/compare)

Subjects: {subjects}
Parts: {parts}

A quick check: benches/compare busy --subjects dnsgate --parts cost
"
    )
}
