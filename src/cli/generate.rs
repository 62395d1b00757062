use std::{
    fs,
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::Context;
use clap::Subcommand;
use clap_complete::Shell;

use super::help;

#[derive(Debug, clap::Args)]
pub struct GenerateArgs {
    #[command(subcommand)]
    output: Generated,
}

#[derive(Debug, Subcommand)]
enum Generated {
    /// Write a manual page for each command
    Man {
        /// The folder to write to, which is made if need be
        folder: PathBuf,
    },
    /// Print the completion script for a shell
    Completions {
        /// The shell that will read the script
        shell: Shell,
    },
}

pub fn execute(args: GenerateArgs) -> anyhow::Result<ExitCode> {
    match args.output {
        Generated::Man { folder } => fs::create_dir_all(&folder)
            .and_then(|()| clap_mangen::generate_to(help::command(), &folder))
            .with_context(|| format!("cannot write manual pages to {}", folder.display()))?,
        Generated::Completions { shell } => {
            // The generator panics when a write fails, as it does on a closed pipe.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut help::command(), "dnsgate", &mut script);
            io::stdout().write_all(&script)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
