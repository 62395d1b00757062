//! The results, on the terminal and as `results.md`.

mod table;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use self::table::Target;
pub use self::table::{Bound, Column, Table, number};

pub struct Report {
    folder: PathBuf,
    preamble: String,
    /// Each with the name of its scenario.
    tables: Vec<(&'static str, Table)>,
}

impl Report {
    pub fn begin(folder: &Path, preamble: String) -> Result<Self> {
        println!("{preamble}");
        let report = Self {
            folder: folder.to_owned(),
            preamble,
            tables: Vec::new(),
        };
        report.save()?;
        Ok(report)
    }

    /// Prints a scenario's tables and saves all so far, so that an interrupted run keeps them.
    pub fn add(&mut self, scenario: &'static str, mut tables: Vec<Table>) -> Result<()> {
        tables.retain(|table| !table.rows.is_empty());
        if tables.is_empty() {
            eprintln!("skipped: {scenario} measures none of the selected subjects\n");
        }
        for table in tables {
            println!("\n{}", table.markdown());
            self.tables.push((scenario, table));
        }
        self.save()
    }

    pub fn finish(self) {
        println!("{}", self.targets());
        eprintln!("Results and logs: {}", self.folder.display());
    }

    fn save(&self) -> Result<()> {
        let mut parts = vec![self.preamble.clone(), self.targets()];
        parts.extend(self.tables.iter().map(|(_, table)| table.markdown()));
        fs::write(self.folder.join("results.md"), parts.join("\n"))?;
        Ok(())
    }

    fn targets(&self) -> String {
        let mut lines = vec![Vec::from(
            ["Scenario", "Figure", "Target", "Measured", "Verdict"].map(String::from),
        )];
        for (scenario, table) in &self.tables {
            for target in &table.targets {
                let Target {
                    figure,
                    bound,
                    measured,
                } = target;
                let verdict = if bound.allows(*measured) {
                    "met"
                } else {
                    "**missed**"
                };
                let decimals = if measured.fract() == 0.0 || *measured >= 100.0 {
                    0
                } else {
                    2
                };
                let cells = [
                    *scenario,
                    figure,
                    &bound.to_string(),
                    &number(*measured, decimals),
                    verdict,
                ];
                lines.push(cells.map(String::from).into());
            }
        }
        format!("### Targets\n\n{}", table::grid(&lines))
    }
}
