use std::{io::Write, process::ExitCode};

use anyhow::bail;

use super::remote::Remote;
use crate::{admin::socket::ClientError, config::Source};

#[derive(Debug, clap::Args)]
pub struct ReloadArgs {
    #[command(flatten)]
    remote: Remote,
}

pub async fn execute(source: Source, args: ReloadArgs) -> anyhow::Result<ExitCode> {
    let warnings = match args.remote.client(&source)?.reload().await {
        Err(ClientError::Refused(why)) => {
            bail!("the reload failed, and the gateway keeps its configuration: {why}")
        }
        result => result?,
    };
    for warning in warnings {
        writeln!(std::io::stderr(), "warning: {warning}")?;
    }
    writeln!(std::io::stdout(), "reloaded")?;
    Ok(ExitCode::SUCCESS)
}
