//! The command line. Each command has a module with its arguments and an `execute`.

mod backend;
mod backoff;
mod cache;
mod check;
mod compare;
mod demo;
mod doctor;
mod generate;
mod help;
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

use clap::{FromArgMatches, Parser, Subcommand};

use crate::config::Source;

/// The README's first sentence.
const TAGLINE: &str = "dnsgate answers DNS for a Consul cluster, so that every machine resolves web.service.consul with no local agent.";

#[derive(Debug, Parser)]
#[command(name = "dnsgate", version, about = TAGLINE)]
struct Cli {
    /// The configuration file [default: /etc/dnsgate/dnsgate.toml, if it exists]
    #[arg(long, short, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Try the gateway in front of built-in backends, with no root
    Demo(demo::DemoArgs),
    /// Serve DNS
    ///
    /// SIGHUP reloads, SIGTERM drains and stops, and SIGUSR2 stops for a restart.
    Run(run::RunArgs),
    /// Validate the configuration, and change nothing
    Check(check::CheckArgs),
    /// Apply the configuration to the running gateway, or say why not
    Reload(reload::ReloadArgs),
    /// Show each backend's state, with its cause and remedy
    Status(status::StatusArgs),
    /// Explain why a name does or does not resolve
    Trace(trace::TraceArgs),
    /// Check the host and Consul, whether or not the gateway runs
    Doctor(doctor::DoctorArgs),
    /// Ask DNS servers the same questions, and show where they differ
    ///
    /// Order, letter case and TTLs are no difference, and a question that differs is asked again first. The exit
    /// status is 0 if the servers agree, 1 if they do not, and 2 for an error.
    Compare(compare::CompareArgs),
    /// Show rates, latency, and the busiest names and clients
    Top(top::TopArgs),
    /// Print queries as they finish
    ///
    /// A filter may be repeated, or given a list with commas. A query must match one value of each filter given.
    Tail(tail::TailArgs),
    /// Drain a backend, or resume it
    Backend(backend::BackendArgs),
    /// Answer a name with your own records for a while
    Override(overrides::OverrideArgs),
    /// List or flush stored answers
    Cache(cache::CacheArgs),
    /// Change the log level
    LogLevel(log_level::LogLevelArgs),
    /// Show, apply, remove or bypass the nftables table `inet dnsgate`
    Nft(nft::NftArgs),
    /// Write shell completions or manual pages
    Generate(generate::GenerateArgs),
}

pub fn main() -> ExitCode {
    let matches = help::command().get_matches();
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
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
            Command::Check(args) => check::execute(source, args),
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
            Command::Generate(args) => generate::execute(args),
        }
    });
    // A host name lookup or a read of the terminal may still block a thread; do not wait for it.
    runtime.shutdown_background();
    result
}
