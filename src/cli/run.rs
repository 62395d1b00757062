use std::{net::SocketAddr, process::ExitCode};

use super::backoff;
use crate::{
    config::{BackendSpec, NftablesConfig, Source},
    control::{config_files::ConfigFiles, logging},
    daemon::{Daemon, Signals},
    firewall::remove_abandoned_table,
};

/// `EX_CONFIG`. The unit does not restart the service after this status, since a restart could not help.
const BAD_CONFIGURATION: u8 = 78;

#[derive(Debug, clap::Args)]
pub struct RunArgs {
    /// Answer on this address instead of server.listen; may be repeated
    #[arg(long, value_name = "ADDRESS:PORT", value_delimiter = ',')]
    listen: Vec<SocketAddr>,
    /// Forward to this address or host name instead of the zone's backends; may be repeated
    #[arg(long, value_name = "HOST[:PORT]", value_delimiter = ',')]
    backend: Vec<BackendSpec>,
}

pub async fn execute(source: Source, args: RunArgs) -> anyhow::Result<ExitCode> {
    // Signals are caught first, since a large configuration takes seconds to read.
    let signals = Signals::listen()?;
    let source = Source {
        listen: args.listen,
        backends: args.backend,
        ..source
    };
    let (config, files) = match ConfigFiles::open(source) {
        Ok(opened) => opened,
        Err(error) => {
            logging::fatal(&error);
            remove_abandoned_table(&NftablesConfig::default()).await;
            return Ok(ExitCode::from(BAD_CONFIGURATION));
        }
    };
    logging::init(&config.log);
    let nftables = config.nftables.clone();
    match Daemon::start(config, Some(files), signals).await {
        Ok(daemon) => {
            backoff::forget_failures();
            daemon.run().await.map(|()| ExitCode::SUCCESS)
        }
        Err(error) => {
            logging::fatal(&error);
            remove_abandoned_table(&nftables).await;
            backoff::wait_after(&error).await;
            Ok(ExitCode::FAILURE)
        }
    }
}
