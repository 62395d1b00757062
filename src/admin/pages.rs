//! Writes `/metrics` and `/status` on a thread of their own, so that no health check or probe waits for them.

use std::{io, thread};

use axum::body::Bytes;
use tokio::{
    runtime,
    sync::{mpsc, oneshot},
};

use crate::{
    control::Gateway,
    observe::{Snapshot, metrics, status::Status},
};

type PageRequest = oneshot::Sender<Bytes>;

/// The queue needs no bound, since a connection has at most one request and the connections have a cap.
#[derive(Clone)]
pub(super) struct AdminPage(mpsc::UnboundedSender<PageRequest>);

impl AdminPage {
    /// The page as it was at some moment after the call.
    pub async fn get(&self) -> Option<Bytes> {
        let (request, page) = oneshot::channel();
        self.0.send(request).ok()?;
        page.await.ok()
    }
}

pub(super) struct AdminPages {
    pub metrics: AdminPage,
    pub status: AdminPage,
}

impl AdminPages {
    /// Starts the thread, which ends when both pages are dropped.
    pub fn start(gateway: Gateway) -> io::Result<Self> {
        let (metrics, metrics_requests) = mpsc::unbounded_channel();
        let (status, status_requests) = mpsc::unbounded_channel();
        let runtime = runtime::Builder::new_current_thread()
            .enable_time()
            .build()?;
        let serve = || async move {
            let write_metrics = async || metrics::render(&Snapshot::take(&gateway).await).into();
            let write_status = async || {
                let status = Status::of(Snapshot::take(&gateway).await);
                serde_json::to_vec(&status).unwrap_or_default().into()
            };
            tokio::join!(
                answer(metrics_requests, write_metrics),
                answer(status_requests, write_status)
            );
        };
        thread::Builder::new()
            .name("pages".into())
            .spawn(move || runtime.block_on(serve()))?;
        Ok(Self {
            metrics: AdminPage(metrics),
            status: AdminPage(status),
        })
    }
}

/// Writes the page once for all the requests that are waiting.
async fn answer(
    mut requests: mpsc::UnboundedReceiver<PageRequest>,
    write: impl AsyncFn() -> Bytes,
) {
    let mut waiting = Vec::new();
    while requests.recv_many(&mut waiting, usize::MAX).await > 0 {
        let page = write().await;
        for request in waiting.drain(..) {
            // The client may have gone.
            let _ = request.send(page.clone());
        }
    }
}
