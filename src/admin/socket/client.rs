use std::{
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    time::Duration,
};

use futures_util::StreamExt;
use serde::de::DeserializeOwned;
use tokio::{net::UnixStream, time::timeout};
use tokio_util::codec::{FramedRead, LinesCodec};

use super::protocol::{MAX_REPLY_BYTES, Reply, Request, write_line};
use crate::admin::status::Status;

/// Longer than the gateway waits for a stuck worker.
const PATIENCE: Duration = Duration::from_secs(5);
/// For requests that wait on others: a reload runs `nft`.
const LONG_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error(
        "no gateway is listening at {0}. Start it (systemctl start dnsgate), or name its socket with --config or \
         --socket"
    )]
    NotRunning(PathBuf),
    #[error("no permission to use {0}. Run this with sudo, or as a member of the socket's group")]
    Denied(PathBuf),
    #[error("the gateway at {0} did not reply within {1:?}. It may be frozen: see journalctl -u dnsgate")]
    Silent(PathBuf, Duration),
    #[error("the gateway closed the connection: it is stopping or restarting")]
    Closed,
    #[error("cannot read the gateway's reply: {0}. If dnsgate was upgraded, restart the gateway")]
    Unreadable(String),
    #[error("cannot use the control socket {0}: {1}")]
    Io(PathBuf, io::Error),
    /// The gateway understood, and says why not.
    #[error("{0}")]
    Refused(String),
}

/// The commands' end of the control socket. Each request makes its own connection.
#[derive(Debug, Clone)]
pub struct Client {
    path: PathBuf,
}

impl Client {
    pub fn new(path: &Path) -> Self {
        Self { path: path.to_owned() }
    }

    pub async fn status(&self) -> Result<Status, ClientError> {
        self.send(&Request::Status, PATIENCE).await?.next().await
    }

    /// [`ClientError::Refused`] means that the reload failed and changed nothing.
    pub async fn reload(&self) -> Result<(), ClientError> {
        self.send(&Request::Reload, LONG_PATIENCE).await?.next().await
    }

    async fn send(&self, request: &Request, patience: Duration) -> Result<Replies, ClientError> {
        let path = self.path.clone();
        let sent = async {
            let mut stream = UnixStream::connect(&self.path).await?;
            write_line(&mut stream, request).await.map(|()| stream)
        };
        match sent.await {
            Ok(stream) => {
                let lines = FramedRead::new(stream, LinesCodec::new_with_max_length(MAX_REPLY_BYTES));
                Ok(Replies { lines, path, patience })
            }
            Err(error) => Err(match error.kind() {
                ErrorKind::NotFound | ErrorKind::ConnectionRefused => ClientError::NotRunning(path),
                ErrorKind::PermissionDenied => ClientError::Denied(path),
                _ => ClientError::Io(path, error),
            }),
        }
    }
}

struct Replies {
    lines: FramedRead<UnixStream, LinesCodec>,
    path: PathBuf,
    patience: Duration,
}

impl Replies {
    async fn next<T: DeserializeOwned>(&mut self) -> Result<T, ClientError> {
        let line = timeout(self.patience, self.lines.next())
            .await
            .map_err(|_| ClientError::Silent(self.path.clone(), self.patience))?
            .and_then(Result::ok)
            .ok_or(ClientError::Closed)?;
        match serde_json::from_str(&line) {
            Ok(Reply::Ok(value)) => Ok(value),
            Ok(Reply::Error(why)) => Err(ClientError::Refused(why)),
            Err(error) => Err(ClientError::Unreadable(error.to_string())),
        }
    }
}
