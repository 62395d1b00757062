//! Keeps the last good answers in `server.state_dir`, from a thread of its own.

mod clock;
mod format;
mod source;

use std::{
    io::{self, Write},
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use tokio::{runtime, sync::oneshot, time::timeout};
use tracing::{info, warn};

use self::{clock::Timestamp, format::Writer, source::ZoneSource};
use crate::{config::Config, engine::StoreView, host::StateFile, worker};

/// What a crash can lose.
const SAVE_INTERVAL: Duration = Duration::from_secs(60);
/// How long a stop waits for the disk while queries are still answered, and how long after that.
const BULK_SAVE_LIMIT: Duration = Duration::from_secs(20);
const FINAL_SAVE_LIMIT: Duration = Duration::from_secs(2);
/// The root's name in wire form.
const ALL_NAMES: &[u8] = &[0];

enum Request {
    Apply(Arc<Config>),
    Rewrite(oneshot::Sender<Result<(), String>>),
    SaveLast(Pause),
    /// Dropped when all earlier requests are done.
    Barrier(oneshot::Sender<()>),
}

/// Holds the last save open until the workers have finished. Each side signals by dropping its sender.
struct Pause {
    bulk_written: oneshot::Sender<()>,
    workers_finished: mpsc::Receiver<()>,
}

#[derive(Clone)]
pub struct SavedAnswers(mpsc::Sender<Request>);

impl SavedAnswers {
    /// Begins by loading the file into the workers' store.
    pub fn start(config: Arc<Config>, workers: worker::Handle) -> io::Result<Self> {
        let (sender, requests) = mpsc::channel();
        let runtime = runtime::Handle::current();
        let saver = Saver {
            config,
            workers,
            runtime,
            saved_at: None,
            is_failing: false,
        };
        thread::Builder::new()
            .name("saved-answers".into())
            .spawn(move || saver.run(&requests))?;
        Ok(Self(sender))
    }

    pub fn apply(&self, config: Arc<Config>) {
        self.send(Request::Apply(config));
    }

    /// Returns when the file holds nothing that has been flushed. An error says why it still may.
    pub async fn rewrite(&self) -> Result<(), String> {
        let (reply, result) = oneshot::channel();
        self.send(Request::Rewrite(reply));
        result
            .await
            .unwrap_or_else(|_| Err("the gateway is stopping".into()))
    }

    /// Returns when the load, and any save that was asked for, has ended.
    pub async fn idle(&self) {
        let (barrier, passed) = oneshot::channel();
        self.send(Request::Barrier(barrier));
        let _ = passed.await;
    }

    /// Saves the store before `finish_workers` runs, and afterwards only what has changed, because at a restart
    /// queries queue from then on.
    pub async fn save_around(&self, finish_workers: impl Future<Output = ()>) {
        let (bulk_written, bulk) = oneshot::channel();
        let (finishing, workers_finished) = mpsc::channel();
        self.send(Request::SaveLast(Pause {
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

    fn send(&self, request: Request) {
        // The thread ends only after the last sender.
        let _ = self.0.send(request);
    }
}

struct Saver {
    config: Arc<Config>,
    workers: worker::Handle,
    runtime: runtime::Handle,
    /// The file holds all that was stored by then.
    saved_at: Option<Instant>,
    is_failing: bool,
}

impl Saver {
    fn run(mut self, requests: &mpsc::Receiver<Request>) {
        if self.is_on() {
            self.load()
        } else {
            self.save_or_warn(None)
        }
        let mut due = Instant::now() + SAVE_INTERVAL;
        loop {
            match requests.recv_timeout(due.saturating_duration_since(Instant::now())) {
                Ok(Request::Apply(config)) => self.apply(config),
                Ok(Request::Rewrite(reply)) => {
                    drop(reply.send(self.rewrite().map_err(|error| format!("{error:#}"))))
                }
                Ok(Request::SaveLast(pause)) => self.save_or_warn(Some(pause)),
                Ok(Request::Barrier(barrier)) => drop(barrier),
                Err(mpsc::RecvTimeoutError::Timeout) => {
                    if self.has_changes() {
                        self.save_or_warn(None);
                    }
                    due = Instant::now() + SAVE_INTERVAL;
                }
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn is_on(&self) -> bool {
        let cache = &self.config.cache;
        cache.persist && cache.enabled && !cache.max_stale.is_zero()
    }

    fn file(&self) -> StateFile {
        format::file_in(&self.config.server.state_dir)
    }

    fn sources(&self) -> Vec<ZoneSource> {
        self.config.zones.iter().map(ZoneSource::of).collect()
    }

    fn store(&self) -> Option<StoreView> {
        self.runtime.block_on(self.workers.store())
    }

    fn apply(&mut self, config: Arc<Config>) {
        let old_file = self.file();
        (self.config, self.saved_at) = (config, None);
        // No flush would reach a file that is left behind.
        if (!self.is_on() || old_file.path() != self.file().path())
            && let Err(error) = old_file.remove()
        {
            warn!("{error:#}");
        }
    }

    fn load(&self) {
        let Some(store) = self.store() else { return };
        let (file, now, timestamp) = (self.file(), Instant::now(), Timestamp::now());
        let restore = |answer| _ = store.restore(&answer, now);
        match file
            .read(|opened| format::read(&file, opened, (&self.sources(), &timestamp), restore))
        {
            Ok(Some(())) => info!(
                "loaded the last good answers from {}",
                file.path().display()
            ),
            Ok(None) => {}
            Err(error) => file.set_aside(&error),
        }
    }

    /// When the query was sent for the oldest answer that could be stored after `moment`.
    fn earliest_send(&self, moment: Instant) -> Instant {
        let longest = self
            .config
            .zones
            .iter()
            .map(|zone| zone.deadline)
            .max()
            .unwrap_or_default();
        moment.checked_sub(longest).unwrap_or(moment)
    }

    fn has_changes(&self) -> bool {
        let Some((saved_at, store)) = self.saved_at.zip(self.store()) else {
            return true;
        };
        store
            .asked_since(self.earliest_send(saved_at), Instant::now())
            .next()
            .is_some()
    }

    /// Where there is no room for a new file, removing the old one still keeps a flushed answer from coming back.
    fn rewrite(&mut self) -> Result<()> {
        self.save_or_warn(None);
        if self.is_failing {
            self.file().remove()
        } else {
            Ok(())
        }
    }

    fn save_or_warn(&mut self, pause: Option<Pause>) {
        let began = Instant::now();
        let result = if self.is_on() {
            self.save(pause)
        } else {
            self.file().remove()
        };
        match &result {
            Err(error) if !self.is_failing => {
                warn!(
                    "{error:#}; make server.state_dir writable and give it room, or set cache.persist = false"
                )
            }
            Ok(()) if self.is_failing => info!("the last good answers can be saved again"),
            _ => {}
        }
        (self.is_failing, self.saved_at) = (result.is_err(), result.is_ok().then_some(began));
    }

    fn save(&self, pause: Option<Pause>) -> Result<()> {
        let Some(store) = self.store() else {
            return Ok(());
        };
        let file = self.file();
        file.write(|out| {
            let mut writer = Writer::begin(&file, out, &self.sources())?;
            let began = Instant::now();
            writer.append(store.list(ALL_NAMES, began), began)?;
            if let Some(Pause {
                bulk_written,
                workers_finished,
            }) = pause
            {
                writer.output().flush()?;
                writer.output().get_ref().sync_data()?;
                drop(bulk_written);
                let _ = workers_finished.recv();
                let now = Instant::now();
                writer.append(store.asked_since(self.earliest_send(began), now), now)?;
            }
            writer.end()
        })
    }
}
