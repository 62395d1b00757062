//! The commands' end of the control socket.

use std::{
    io::{self, ErrorKind},
    marker::PhantomData,
    path::{Path, PathBuf},
    time::Duration,
};

use futures_util::StreamExt;
use serde::de::DeserializeOwned;
use tokio::{net::UnixStream, time::timeout};
use tokio_util::codec::{FramedRead, LinesCodec};

use super::{
    CachedAnswer, TailBatch, TailFilter, TopFrame,
    protocol::{ControlReply, ControlRequest, MAX_REPLY_BYTES, write_line},
};
use crate::{
    control::operator::{Action, Receipt},
    observe::status::Status,
    trace::{Trace, TraceRequest},
};

/// Longer than the gateway waits for a stuck worker.
const TIME_LIMIT: Duration = Duration::from_secs(5);
/// For requests that wait on others: a reload runs `nft`, a trace asks backends, and a change is saved.
const LONG_TIME_LIMIT: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error(
        "no gateway is listening at {0}. Start it (systemctl start dnsgate), or name its socket with --config or \
         --socket"
    )]
    NotRunning(PathBuf),
    #[error("no permission to use {0}. Run this with sudo, or as a member of the socket's group")]
    Denied(PathBuf),
    #[error(
        "the gateway at {0} did not reply within {1:?}. It may be frozen: see journalctl -u dnsgate"
    )]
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

/// Makes a connection of its own for each request.
#[derive(Debug, Clone)]
pub struct ControlClient {
    path: PathBuf,
}

impl ControlClient {
    pub fn new(path: &Path) -> Self {
        Self {
            path: path.to_owned(),
        }
    }

    pub async fn status(&self) -> Result<Status, ClientError> {
        self.ask(&ControlRequest::Status, TIME_LIMIT).await
    }

    /// Returns the warnings. [`ClientError::Refused`] means that the reload failed and changed nothing.
    pub async fn reload(&self) -> Result<Vec<String>, ClientError> {
        self.ask(&ControlRequest::Reload, LONG_TIME_LIMIT).await
    }

    pub async fn trace(&self, question: TraceRequest) -> Result<Trace, ClientError> {
        self.ask(&ControlRequest::Trace(question), LONG_TIME_LIMIT)
            .await
    }

    /// Returns once the change is in force. [`ClientError::Refused`] means that nothing changed.
    pub async fn act(&self, action: Action) -> Result<Receipt, ClientError> {
        self.ask(&ControlRequest::Act(action), LONG_TIME_LIMIT)
            .await
    }

    pub async fn flush_cache(&self, name: String) -> Result<Receipt, ClientError> {
        self.ask(&ControlRequest::FlushCache { name }, LONG_TIME_LIMIT)
            .await
    }

    pub async fn list_cache(
        &self,
        name: String,
        mut take: impl FnMut(CachedAnswer),
    ) -> Result<(), ClientError> {
        let mut batches = self
            .watch::<Vec<_>>(&ControlRequest::ListCache { name })
            .await?;
        loop {
            let Ok(batch) = timeout(LONG_TIME_LIMIT, batches.next()).await else {
                return Err(ClientError::Silent(self.path.clone(), LONG_TIME_LIMIT));
            };
            let batch = batch?;
            if batch.is_empty() {
                return Ok(());
            }
            batch.into_iter().for_each(&mut take);
        }
    }

    pub async fn top(&self) -> Result<ReplyStream<TopFrame>, ClientError> {
        self.watch(&ControlRequest::Top).await
    }

    /// The stream covers every query that finishes after this returns.
    pub async fn tail(&self, filter: TailFilter) -> Result<ReplyStream<TailBatch>, ClientError> {
        self.watch(&ControlRequest::Tail(filter)).await
    }

    async fn watch<T>(&self, request: &ControlRequest) -> Result<ReplyStream<T>, ClientError> {
        let ((), lines) = self.exchange(request, TIME_LIMIT).await?;
        Ok(ReplyStream {
            lines,
            item: PhantomData,
        })
    }

    async fn ask<T: DeserializeOwned>(
        &self,
        request: &ControlRequest,
        time_limit: Duration,
    ) -> Result<T, ClientError> {
        let (reply, _) = self.exchange(request, time_limit).await?;
        Ok(reply)
    }

    /// Returns the reply, and the connection on which more lines may follow it.
    async fn exchange<T: DeserializeOwned>(
        &self,
        request: &ControlRequest,
        time_limit: Duration,
    ) -> Result<(T, SocketLines), ClientError> {
        let exchange = async {
            let mut stream = UnixStream::connect(&self.path)
                .await
                .map_err(|error| self.explain(error))?;
            // A gateway that stops reading says why, so the reply matters more than this result.
            let _ = write_line(&mut stream, request).await;
            let mut lines =
                FramedRead::new(stream, LinesCodec::new_with_max_length(MAX_REPLY_BYTES));
            match read_line(&mut lines).await? {
                ControlReply::Ok(value) => Ok((value, lines)),
                ControlReply::Error(why) => Err(ClientError::Refused(why)),
            }
        };
        timeout(time_limit, exchange)
            .await
            .map_err(|_| ClientError::Silent(self.path.clone(), time_limit))?
    }

    fn explain(&self, error: io::Error) -> ClientError {
        let path = self.path.clone();
        match error.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => ClientError::NotRunning(path),
            ErrorKind::PermissionDenied => ClientError::Denied(path),
            _ => ClientError::Io(path, error),
        }
    }
}

type SocketLines = FramedRead<UnixStream, LinesCodec>;

/// The lines that follow the reply to `top`, `tail` or `cache list`.
pub struct ReplyStream<T> {
    lines: SocketLines,
    item: PhantomData<T>,
}

impl<T: DeserializeOwned> ReplyStream<T> {
    pub async fn next(&mut self) -> Result<T, ClientError> {
        read_line(&mut self.lines).await
    }
}

async fn read_line<T: DeserializeOwned>(lines: &mut SocketLines) -> Result<T, ClientError> {
    let Some(Ok(line)) = lines.next().await else {
        return Err(ClientError::Closed);
    };
    match serde_json::from_str(&line) {
        Ok(value) => Ok(value),
        Err(error) if error.is_eof() => Err(ClientError::Closed),
        Err(error) => Err(ClientError::Unreadable(error.to_string())),
    }
}
