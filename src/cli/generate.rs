use std::process::ExitCode;

use crate::config::Source;

#[derive(Debug, clap::Args)]
pub struct Args {}

pub async fn execute(_source: Source, _args: Args) -> anyhow::Result<ExitCode> {
    anyhow::bail!("this build has no generate command")
}
