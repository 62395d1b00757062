use std::{process::ExitCode, time::Duration};

use anyhow::bail;
use tokio::time::{Instant, sleep};

use super::{remote::Remote, terminal::write_receipt};
use crate::{
    admin::socket::ControlClient,
    backend::Health,
    config::Source,
    control::operator::{Action, BackendChoice, parse_duration},
    observe::status::Status,
    text::printable,
};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Debug, clap::Args)]
pub struct BackendArgs {
    #[command(subcommand)]
    command: BackendCommand,
    #[command(flatten)]
    remote: Remote,
}

#[derive(Debug, clap::Subcommand)]
enum BackendCommand {
    /// Send a backend no more queries. It is still probed, and is asked if no other is usable
    Drain {
        /// An address or a node name, as `dnsgate status` shows them. Without a port, every backend at the address
        backend: BackendChoice,
        /// Resume by itself after this long, such as 30m [default: never]
        #[arg(long = "for", value_name = "DURATION", value_parser = parse_duration)]
        duration: Option<Duration>,
    },
    /// End a drain
    Resume {
        /// An address or a node name, as `dnsgate status` shows them. Without a port, every backend at the address
        backend: BackendChoice,
        /// First wait up to this long for it to be good, and change nothing if it is not
        #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
        wait: Option<Duration>,
    },
}

pub async fn execute(source: Source, args: BackendArgs) -> anyhow::Result<ExitCode> {
    let client = args.remote.client(&source)?;
    let action = match args.command {
        BackendCommand::Drain { backend, duration } => Action::Drain { backend, duration },
        BackendCommand::Resume { backend, wait } => {
            if let Some(limit) = wait {
                wait_until_good(&client, &backend, limit).await?;
            }
            Action::Resume { backend }
        }
    };
    write_receipt(&client.act(action).await?)?;
    Ok(ExitCode::SUCCESS)
}

async fn wait_until_good(
    client: &ControlClient,
    choice: &BackendChoice,
    limit: Duration,
) -> anyhow::Result<()> {
    let deadline = Instant::now() + limit;
    while let Some(trouble) = why_not_good(&client.status().await?, choice) {
        if Instant::now() >= deadline {
            bail!("{trouble}; nothing changed");
        }
        sleep(POLL_INTERVAL).await;
    }
    Ok(())
}

/// A server that restarts may leave the catalog for a while. So a drained server that is missing from the backends
/// counts as not good yet.
fn why_not_good(status: &Status, choice: &BackendChoice) -> Option<String> {
    let drains = status.operation.drains.iter();
    let drained: Vec<_> = drains
        .filter(|drain| choice.matches_drain(drain))
        .map(|drain| drain.address)
        .collect();
    let mut is_backend = false;
    for backend in status.zones.iter().flat_map(|zone| &zone.backends) {
        let report = &backend.report;
        if !choice.matches(report) && !drained.contains(&report.address) {
            continue;
        }
        if report.health != Health::Good {
            return Some(format!(
                "{} is still {}: {}",
                report.address,
                report.state(),
                printable(&report.reason)
            ));
        }
        is_backend = true;
    }
    if !is_backend && !drained.is_empty() {
        return Some(format!("{choice} is not among the backends"));
    }
    None
}
