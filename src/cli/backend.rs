use std::{process::ExitCode, time::Duration};

use anyhow::bail;
use tokio::time::{Instant, sleep};

use super::{remote::Remote, terminal::write_receipt};
use crate::{
    admin::socket::Client,
    backend::Health,
    config::Source,
    control::operator::{Action, BackendAddress, parse_duration},
    text::printable,
};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    remote: Remote,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// Send a backend no more queries. It is still probed, and is asked if no other is usable
    Drain {
        /// As `dnsgate status` shows it. Without the port, every backend at that address
        address: BackendAddress,
        /// Resume by itself after this long, such as 30m [default: never]
        #[arg(long = "for", value_name = "DURATION", value_parser = parse_duration)]
        duration: Option<Duration>,
    },
    /// End a drain
    Resume {
        /// As `dnsgate status` shows it. Without the port, every backend at that address
        address: BackendAddress,
        /// First wait up to this long for it to be good, and change nothing if it is not
        #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
        wait: Option<Duration>,
    },
}

pub async fn execute(source: Source, args: Args) -> anyhow::Result<ExitCode> {
    let client = args.remote.client(&source)?;
    let action = match args.command {
        Command::Drain { address, duration } => Action::Drain { address, duration },
        Command::Resume { address, wait } => {
            if let Some(limit) = wait {
                wait_until_good(&client, address, limit).await?;
            }
            Action::Resume { address }
        }
    };
    write_receipt(&client.act(action).await?)?;
    Ok(ExitCode::SUCCESS)
}

/// A server that restarts may leave the catalog for a while, so a drained address that is no backend is waited for.
async fn wait_until_good(
    client: &Client,
    address: BackendAddress,
    limit: Duration,
) -> anyhow::Result<()> {
    let deadline = Instant::now() + limit;
    loop {
        let status = client.status().await?;
        let backends = status
            .zones
            .iter()
            .flat_map(|zone| &zone.backends)
            .map(|backend| &backend.report);
        let backends: Vec<_> = backends
            .filter(|backend| address.matches(backend.address))
            .collect();
        let is_drained = status
            .operation
            .drains
            .iter()
            .any(|drain| address.matches(drain.address));
        let trouble = match backends
            .iter()
            .find(|backend| backend.health != Health::Good)
        {
            Some(it) => format!(
                "{} is still {}: {}",
                it.address,
                it.state(),
                printable(&it.reason)
            ),
            None if backends.is_empty() && is_drained => {
                format!("{address} is not among the backends")
            }
            None => return Ok(()),
        };
        if Instant::now() >= deadline {
            bail!("{trouble}; nothing changed");
        }
        sleep(POLL_INTERVAL).await;
    }
}
