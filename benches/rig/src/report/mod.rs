//! The results, on the terminal and as `results.md` and `performance.svg`.

mod chart;
mod table;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

pub use self::table::{Column, Row, Table, number};

const CHARTED: [&str; 3] = ["forward", "cache", "consul"];

pub struct Report {
    folder: PathBuf,
    preamble: String,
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

    /// Prints a scenario's table and saves all so far, so that an interrupted run keeps them.
    pub fn add(&mut self, scenario: &'static str, table: Table) -> Result<()> {
        if table.rows.is_empty() {
            eprintln!("skipped: it measures none of the selected subjects\n");
            return Ok(());
        }
        println!("\n{}", table.markdown());
        self.tables.push((scenario, table));
        self.save()
    }

    pub fn finish(self) {
        println!("{}", self.targets());
        eprintln!("Results, chart and logs: {}", self.folder.display());
    }

    fn save(&self) -> Result<()> {
        let mut parts = vec![self.preamble.clone(), self.targets()];
        parts.extend(self.tables.iter().map(|(_, table)| table.markdown()));
        fs::write(self.folder.join("results.md"), parts.join("\n"))?;

        let charted = self
            .tables
            .iter()
            .filter(|(name, _)| CHARTED.contains(name));
        let charted: Vec<&Table> = charted.map(|(_, table)| table).collect();
        fs::write(self.folder.join("performance.svg"), chart::draw(&charted))?;
        Ok(())
    }

    fn targets(&self) -> String {
        let mut lines = vec![Vec::from(
            ["Scenario", "Target", "Measured", "Verdict"].map(String::from),
        )];
        for (scenario, table) in &self.tables {
            for target in &table.targets {
                let (measured, verdict) = match &target.outcome {
                    Some((measured, true)) => (measured.as_str(), "met"),
                    Some((measured, false)) => (measured.as_str(), "**missed**"),
                    None => ("", "not shown by this run"),
                };
                let cells = [*scenario, &target.claim, measured, verdict];
                lines.push(cells.map(String::from).into());
            }
        }
        format!("### Targets\n\n{}", table::grid(&lines))
    }
}
