//! The command line. Each command has a module with its `Args` and `execute`.

mod backend;
mod backoff;
mod cache;
mod check;
mod compare;
mod demo;
mod doctor;
mod generate;
mod log_level;
mod nft;
mod overrides;
mod reload;
mod remote;
mod run;
mod status;
mod tail;
mod terminal;
mod top;
mod trace;

use std::{io, path::PathBuf, process::ExitCode};

use clap::{Parser, Subcommand};

use crate::config::Source;

/// A DNS forwarding gateway for Consul, for VMs behind a cloud load balancer
#[derive(Debug, Parser)]
#[command(name = "dnsgate", version)]
pub struct Cli {
    /// The configuration file [default: /etc/dnsgate/dnsgate.toml, if it exists]
    #[arg(long, short, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Serve DNS. SIGHUP reloads, SIGTERM drains and stops, SIGUSR2 stops for a restart
    Run(run::Args),
    /// Try the gateway before built-in backends, on a high loopback port, with no root
    Demo(demo::Args),
    /// Validate the configuration, without starting or changing anything
    Check(check::Args),
    /// Make the running gateway read its configuration again, and report whether it worked
    Reload(reload::Args),
    /// Show the running gateway's backends, with their states and reasons
    Status(status::Args),
    /// Explain why a name does or does not resolve, with each backend's answer
    Trace(trace::Args),
    /// Ask two or more DNS servers the same questions, and show where they differ
    Compare(compare::Args),
    /// Watch rates, latency, backends, and the busiest names and clients
    Top(top::Args),
    /// Print queries as they finish
    Tail(tail::Args),
    /// Drain a backend, or resume it
    Backend(backend::Args),
    /// List or flush cached answers
    Cache(cache::Args),
    /// Override a name's records for a while
    Override(overrides::Args),
    /// Change the running gateway's log level
    LogLevel(log_level::Args),
    /// Diagnose the host and Consul, whether or not the gateway runs
    Doctor(doctor::Args),
    /// Show, apply, remove or bypass the nftables table `inet dnsgate`
    Nft(nft::Args),
    /// Write manual pages or shell completions
    Generate(generate::Args),
}

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    // Fails only if a provider is already installed.
    #[expect(
        deprecated,
        reason = "ring lacks post-quantum key exchange, but builds anywhere with a C compiler"
    )]
    let _ = rustls::crypto::ring::default_provider().install_default();
    match execute(cli) {
        Ok(code) => code,
        // The reader of a pipe, such as `head`, has seen enough.
        Err(error)
            if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn execute(cli: Cli) -> anyhow::Result<ExitCode> {
    let source = Source {
        file: cli.config,
        ..Source::default()
    };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let result = runtime.block_on(async {
        match cli.command {
            Command::Run(args) => run::execute(source, args).await,
            Command::Demo(args) => demo::execute(source, args).await,
            Command::Check(args) => check::execute(source, args).await,
            Command::Reload(args) => reload::execute(source, args).await,
            Command::Status(args) => status::execute(source, args).await,
            Command::Trace(args) => trace::execute(source, args).await,
            Command::Compare(args) => compare::execute(source, args).await,
            Command::Top(args) => top::execute(source, args).await,
            Command::Tail(args) => tail::execute(source, args).await,
            Command::Backend(args) => backend::execute(source, args).await,
            Command::Cache(args) => cache::execute(source, args).await,
            Command::Override(args) => overrides::execute(source, args).await,
            Command::LogLevel(args) => log_level::execute(source, args).await,
            Command::Doctor(args) => doctor::execute(source, args).await,
            Command::Nft(args) => nft::execute(source, args).await,
            Command::Generate(args) => generate::execute(source, args).await,
        }
    });
    // A host name lookup or a read of the terminal may still block a thread; do not wait for it.
    runtime.shutdown_background();
    result
}
