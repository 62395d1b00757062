//! Keeps the last good answers in `server.state_dir`, from a thread of its own.

mod clock;
mod format;
mod saver;
mod source;

pub use source::ZoneSource;

use std::{
    io,
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{sync::oneshot, task::spawn_blocking, time::timeout};
use tracing::{info, warn};

use self::{saver::Saver, source::LastSources};
use crate::{config::Config, engine::StoreView, policy::DomainName, worker};

/// How long a stop waits for the disk while queries are still answered, and how long after that.
const BULK_SAVE_LIMIT: Duration = Duration::from_secs(20);
const FINAL_SAVE_LIMIT: Duration = Duration::from_secs(2);

enum SaverRequest {
    Apply(Arc<Config>, MovedZones),
    Rewrite(oneshot::Sender<Result<(), String>>),
    SaveLast(LastSave),
    /// Dropped when all earlier requests are done.
    Barrier(oneshot::Sender<()>),
}

/// Holds the last save open until the workers have finished. Each side signals by dropping its sender.
struct LastSave {
    bulk_written: oneshot::Sender<()>,
    workers_finished: mpsc::Receiver<()>,
}

/// The zones that a reload has pointed at another cluster.
#[derive(Clone)]
struct MovedZones {
    names: Vec<DomainName>,
    at: Instant,
}

impl MovedZones {
    fn forget_answers(&self, store: &StoreView) {
        for zone in &self.names {
            store.forget_zone(zone, self.at);
        }
    }
}

#[derive(Clone)]
pub struct SavedAnswers {
    requests: mpsc::Sender<SaverRequest>,
    workers: worker::Handle,
    sources: Arc<Mutex<LastSources>>,
}

impl SavedAnswers {
    /// Begins by loading the files into the workers' store. Call it before the first query.
    pub async fn start(config: Arc<Config>, workers: worker::Handle) -> io::Result<Self> {
        let (sender, requests) = mpsc::channel();
        let mut sources = LastSources::default();
        sources.update(&config);
        let saver = Saver::new(config, workers.clone());
        let store = workers.store().await;
        if let Some(store) = &store {
            store.set_loading(saver.has_file_to_load());
        }
        thread::Builder::new()
            .name("saved-answers".into())
            .spawn(move || saver.run(store, &requests))?;
        Ok(Self {
            requests: sender,
            workers,
            sources: Arc::new(Mutex::new(sources)),
        })
    }

    /// Drops the answers of each zone that now points elsewhere, as a start would. Call it once the workers have the
    /// new configuration.
    pub async fn apply(&self, config: Arc<Config>) {
        let moved = MovedZones {
            names: self.sources.lock().update(&config),
            at: Instant::now(),
        };
        for zone in &moved.names {
            info!("zone {zone} now points elsewhere, so its stored answers are dropped");
        }
        self.send(SaverRequest::Apply(config, moved.clone()));
        if !moved.names.is_empty()
            && let Some(store) = self.workers.store().await
        {
            // The task fails only by a panic, which ends the process.
            let _ = spawn_blocking(move || moved.forget_answers(&store)).await;
        }
    }

    /// Returns when the file holds nothing that has been flushed. An error says why the file still may.
    pub async fn rewrite(&self) -> Result<(), String> {
        let (reply, result) = oneshot::channel();
        self.send(SaverRequest::Rewrite(reply));
        result
            .await
            .unwrap_or_else(|_| Err("the gateway is stopping".into()))
    }

    /// Returns when the load, and any save that was asked for, has ended.
    pub async fn idle(&self) {
        let (barrier, passed) = oneshot::channel();
        self.send(SaverRequest::Barrier(barrier));
        let _ = passed.await;
    }

    /// Saves the store before `finish_workers` runs, and afterwards only what has changed, because at a restart
    /// queries queue from then on.
    pub async fn save_around(&self, finish_workers: impl Future<Output = ()>) {
        let (bulk_written, bulk) = oneshot::channel();
        let (finishing, workers_finished) = mpsc::channel();
        self.send(SaverRequest::SaveLast(LastSave {
            bulk_written,
            workers_finished,
        }));
        let is_in_time = timeout(BULK_SAVE_LIMIT, bulk).await.is_ok();
        finish_workers.await;
        drop(finishing);
        if !is_in_time || timeout(FINAL_SAVE_LIMIT, self.idle()).await.is_err() {
            warn!("the disk of server.state_dir is too slow, so the latest answers were not saved");
        }
    }

    fn send(&self, request: SaverRequest) {
        // The thread ends only after the last sender.
        let _ = self.requests.send(request);
    }
}
