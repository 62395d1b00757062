use std::{process::ExitCode, time::Duration};

use clap::builder::PossibleValue;

use super::{remote::Remote, terminal::write_receipt};
use crate::{
    config::{LogLevel, Source},
    control::operator::{Action, parse_duration},
};

#[derive(Debug, clap::Args)]
pub struct LogLevelArgs {
    /// The configured level, with no --for, ends an earlier change
    #[arg(ignore_case = true)]
    level: LogLevel,
    /// Go back to log.level after this long, such as 10m [default: at the next restart]
    #[arg(long = "for", value_name = "DURATION", value_parser = parse_duration)]
    duration: Option<Duration>,
    #[command(flatten)]
    remote: Remote,
}

impl clap::ValueEnum for LogLevel {
    fn value_variants<'a>() -> &'a [Self] {
        &[Self::Error, Self::Warn, Self::Info, Self::Debug]
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        Some(match self {
            Self::Error => PossibleValue::new("error"),
            Self::Warn => PossibleValue::new("warn").alias("warning"),
            Self::Info => PossibleValue::new("info"),
            Self::Debug => PossibleValue::new("debug"),
        })
    }
}

pub async fn execute(source: Source, args: LogLevelArgs) -> anyhow::Result<ExitCode> {
    let LogLevelArgs {
        level,
        duration,
        remote,
    } = args;
    let action = Action::SetLogLevel { level, duration };
    write_receipt(&remote.client(&source)?.act(action).await?)?;
    Ok(ExitCode::SUCCESS)
}
