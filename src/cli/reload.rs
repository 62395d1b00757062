use std::process::ExitCode;

use anyhow::bail;

use crate::{
    admin::socket::{Client, ClientError},
    config::Source,
};

#[derive(Debug, clap::Args)]
pub struct Args {}

pub async fn execute(source: Source, _args: Args) -> anyhow::Result<ExitCode> {
    match Client::new(&source.load()?.admin.socket).reload().await {
        Err(ClientError::Refused(why)) => bail!("the reload failed, and the gateway keeps its configuration: {why}"),
        result => result?,
    }
    println!("reloaded");
    Ok(ExitCode::SUCCESS)
}
