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

/// There is at most one request for each connection, and those have a cap.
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

/// The metrics and the status. The thread ends when both are dropped.
pub(super) fn start(gateway: Gateway) -> io::Result<(AdminPage, AdminPage)> {
    let ((metrics, scrapes), (status, requests)) =
        (mpsc::unbounded_channel(), mpsc::unbounded_channel());
    let runtime = runtime::Builder::new_current_thread()
        .enable_time()
        .build()?;
    let serve = || async move {
        let metrics = async || metrics::render(&Snapshot::take(&gateway).await).into();
        let status = async || {
            serde_json::to_vec(&Status::of(Snapshot::take(&gateway).await))
                .unwrap_or_default()
                .into()
        };
        tokio::join!(answer(scrapes, metrics), answer(requests, status));
    };
    thread::Builder::new()
        .name("pages".into())
        .spawn(move || runtime.block_on(serve()))?;
    Ok((AdminPage(metrics), AdminPage(status)))
}

/// All who are waiting share one copy.
async fn answer(
    mut requests: mpsc::UnboundedReceiver<PageRequest>,
    write: impl AsyncFn() -> Bytes,
) {
    let mut waiting = Vec::new();
    while requests.recv_many(&mut waiting, usize::MAX).await > 0 {
        let page = write().await;
        waiting
            .drain(..)
            .for_each(|request| drop(request.send(page.clone())));
    }
}
