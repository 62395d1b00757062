//! The gateway's end of the control socket.

use std::{io, path::Path, sync::Arc, time::Duration};

use anyhow::anyhow;
use futures_util::StreamExt;
use serde::Serialize;
use tokio::{
    io::AsyncReadExt,
    net::{UnixListener, UnixStream},
    sync::Semaphore,
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_util::codec::{FramedRead, LinesCodec};

use super::{
    CachedAnswer, cache,
    listener::{self, SocketFile},
    protocol::{ControlReply, ControlRequest, MAX_REQUEST_BYTES, write_line},
    tail, top,
};
use crate::{
    control::{Gateway, operator::Receipt},
    engine::EventDetail,
    observe::{Snapshot, services::ServiceReader, status::Status},
    trace::Trace,
};

/// Further connections wait in the backlog.
const MAX_CONNECTIONS: usize = 32;
/// Streams never end by themselves, so they get only part of the connections.
const MAX_WATCHERS: usize = 8;
/// How long a client may take to send its request, or to take its reply.
const TIME_LIMIT: Duration = Duration::from_secs(5);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub struct ControlServer {
    listener: std::os::unix::net::UnixListener,
    file: SocketFile,
}

impl ControlServer {
    /// Listens at `path` with mode 0660. A socket left by a dead process is replaced; anything else is an error.
    pub fn bind(path: &Path) -> anyhow::Result<Self> {
        let (listener, file) = listener::listen(path).map_err(|error| {
            anyhow!(
                "cannot open the control socket {}: {error:#}; set admin.socket to another path",
                path.display()
            )
        })?;
        Ok(Self { listener, file })
    }

    /// Runs until dropped, which closes every connection and removes the file.
    pub async fn serve(self, gateway: Gateway) {
        let Self {
            listener,
            file: _file,
        } = self;
        let listener = match UnixListener::from_std(listener) {
            Ok(listener) => listener,
            Err(error) => return tracing::error!("cannot serve the control socket: {error}"),
        };
        let watchers = Arc::new(Semaphore::new(MAX_WATCHERS));
        let mut connections = JoinSet::new();
        loop {
            tokio::select! {
                Some(_) = connections.join_next() => {}
                accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => match accepted {
                    Ok((stream, _)) => {
                        connections.spawn(serve_client(stream, gateway.clone(), watchers.clone()));
                    }
                    // Out of descriptors, most likely: trying again at once would spin.
                    Err(_) => sleep(ACCEPT_PAUSE).await,
                },
            }
        }
    }
}

async fn serve_client(
    mut stream: UnixStream,
    gateway: Gateway,
    watchers: Arc<Semaphore>,
) -> io::Result<()> {
    // The kernel vouches for the user id, so a caller cannot act under another's name.
    let uid = stream.peer_cred()?.uid();
    let request = match read_request(&mut stream).await {
        Ok(request) => request,
        Err(why) => return refuse(&mut stream, why).await,
    };
    match request {
        ControlRequest::Status => {
            reply(&mut stream, Ok(Status::of(Snapshot::take(&gateway).await))).await
        }
        ControlRequest::Reload => {
            Receipt::of("asked for a reload".into()).log(uid);
            reply(&mut stream, gateway.reload().await).await
        }
        ControlRequest::Trace(question) => {
            reply(&mut stream, Trace::inside(&gateway, &question).await).await
        }
        ControlRequest::Top => watch(stream, &gateway, &watchers, LiveView::Top).await,
        ControlRequest::Tail(filter) => {
            watch(stream, &gateway, &watchers, LiveView::Tail(filter)).await
        }
        ControlRequest::Act(action) => reply(&mut stream, gateway.act(action, uid).await).await,
        ControlRequest::ListCache { name } => list_cache(&mut stream, &gateway, &name).await,
        ControlRequest::FlushCache { name } => {
            reply(&mut stream, cache::flush(&gateway, &name, uid).await).await
        }
    }
}

async fn list_cache(stream: &mut UnixStream, gateway: &Gateway, name: &str) -> io::Result<()> {
    let mut batches = match cache::list(gateway, name).await {
        Ok(batches) => batches,
        Err(why) => return refuse(stream, why).await,
    };
    reply(stream, Ok(())).await?;
    loop {
        let batch: Vec<CachedAnswer> = batches.recv().await.unwrap_or_default();
        timeout(TIME_LIMIT, write_line(stream, &batch)).await??;
        if batch.is_empty() {
            return Ok(());
        }
    }
}

enum LiveView {
    Top,
    Tail(tail::TailFilter),
}

/// Streams until the client hangs up.
async fn watch(
    mut stream: UnixStream,
    gateway: &Gateway,
    watchers: &Semaphore,
    view: LiveView,
) -> io::Result<()> {
    let Ok(_place) = watchers.try_acquire() else {
        let why = format!(
            "{MAX_WATCHERS} `top` or `tail` commands are already watching; end one of them"
        );
        return refuse(&mut stream, why).await;
    };
    let queue = match view {
        LiveView::Top => top::QUEUE,
        LiveView::Tail(_) => tail::QUEUE,
    };
    let events = gateway
        .workers
        .subscribe(gateway.workers.queue_share(queue), EventDetail::Summary)
        .await;
    reply(&mut stream, Ok(())).await?;
    let (mut input, mut output) = stream.split();
    let streaming = async {
        match view {
            LiveView::Tail(filter) => {
                let services = ServiceReader::new(gateway.policy.clone());
                tail::stream(events, filter, services, &mut output).await
            }
            LiveView::Top => top::stream(events, gateway, &mut output).await,
        }
    };
    tokio::select! {
        result = streaming => result,
        // A client sends nothing after its request, so this read ends when the client hangs up.
        _ = input.read_u8() => Ok(()),
    }
}

async fn read_request(stream: &mut UnixStream) -> Result<ControlRequest, String> {
    let mut lines = FramedRead::new(stream, LinesCodec::new_with_max_length(MAX_REQUEST_BYTES));
    let Ok(Some(line)) = timeout(TIME_LIMIT, lines.next()).await else {
        return Err("no request arrived".into());
    };
    let line = line.map_err(|error| {
        format!("a request is one line of at most {MAX_REQUEST_BYTES} bytes: {error}")
    })?;
    serde_json::from_str(&line).map_err(|error| {
        format!(
            "the gateway (version {}) does not understand the request: {error}; restart it if it was upgraded",
            env!("CARGO_PKG_VERSION")
        )
    })
}

async fn reply<T: Serialize>(stream: &mut UnixStream, result: Result<T, String>) -> io::Result<()> {
    let reply = match result {
        Ok(value) => ControlReply::Ok(value),
        Err(why) => ControlReply::Error(why),
    };
    timeout(TIME_LIMIT, write_line(stream, &reply)).await?
}

async fn refuse(stream: &mut UnixStream, why: String) -> io::Result<()> {
    reply::<()>(stream, Err(why)).await
}
