//! How a command finds the running gateway.

use std::path::PathBuf;

use crate::{admin::socket::ControlClient, config::Source};

#[derive(Debug, clap::Args)]
pub struct Remote {
    /// The gateway's control socket [default: admin.socket in the configuration]
    #[arg(long, global = true, value_name = "PATH")]
    pub socket: Option<PathBuf>,
}

impl Remote {
    pub fn client(&self, source: &Source) -> anyhow::Result<ControlClient> {
        Ok(match &self.socket {
            Some(path) => ControlClient::new(path),
            None => ControlClient::new(&source.load_admin()?.socket),
        })
    }

    /// Whether `source` configures the gateway that the command addresses. `--socket` alone may name another gateway.
    pub fn is_configured_by(&self, source: &Source) -> bool {
        self.socket.is_none() || source.file.is_some()
    }
}
