use std::{
    io::{self, Write},
    process::ExitCode,
};

use serde_json::json;

use super::terminal::{BAD, GOOD, WARNING};
use crate::{
    config::Source,
    doctor::{self, StepFinding, status_word},
    observe::Severity,
    text::{counted, printable},
};

const LEVEL_WIDTH: usize = 9;
const STEP_WIDTH: usize = 15;
/// The column at which each line of a message or a remedy begins.
const INDENT: usize = LEVEL_WIDTH + STEP_WIDTH;

#[derive(Debug, clap::Args)]
pub struct DoctorArgs {
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
}

pub async fn execute(source: Source, args: DoctorArgs) -> anyhow::Result<ExitCode> {
    let findings = doctor::examine(&source).await;
    let count = |level| {
        findings
            .iter()
            .filter(|finding| finding.status == level)
            .count()
    };
    let (failures, warnings) = (count(Severity::Problem), count(Severity::Warning));
    let mut out = anstream::stdout().lock();
    let printed = if args.json {
        let report = json!({ "failures": failures, "warnings": warnings, "findings": findings });
        writeln!(out, "{report:#}")
    } else {
        print_all(&mut out, &findings, failures, warnings)
    };
    // A reader such as `head` must not change the verdict.
    if failures > 0 {
        return Ok(ExitCode::FAILURE);
    }
    printed?;
    Ok(ExitCode::SUCCESS)
}

fn print_all(
    out: &mut impl Write,
    findings: &[StepFinding],
    failures: usize,
    warnings: usize,
) -> io::Result<()> {
    for finding in findings {
        print(out, finding)?;
    }
    let (failures, warnings) = (counted(failures, "failure"), counted(warnings, "warning"));
    writeln!(out, "\n{failures}, {warnings}")
}

fn print(out: &mut impl Write, finding: &StepFinding) -> io::Result<()> {
    let style = match finding.status {
        Severity::Note => GOOD,
        Severity::Warning => WARNING,
        Severity::Problem => BAD.bold(),
    };
    let (level, step) = (status_word(finding.status), finding.step);
    writeln!(
        out,
        "{style}{level:LEVEL_WIDTH$}{style:#}{step:STEP_WIDTH$}{}",
        indented(&finding.message)
    )?;
    if let Some(remedy) = &finding.remedy {
        writeln!(out, "{:INDENT$}fix: {}", "", indented(remedy))?;
    }
    Ok(())
}

/// Names of processes, tables and nodes are other people's text, which must not steer the terminal.
fn indented(text: &str) -> String {
    let lines: Vec<_> = text.lines().map(printable).collect();
    lines.join(&format!("\n{:INDENT$}", ""))
}
