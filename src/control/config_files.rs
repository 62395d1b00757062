//! A running gateway's files: those that it starts on, even after a typo, and their saved copy.

use std::{
    io,
    path::Path,
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use anyhow::{Result, anyhow};
use tokio::{sync::oneshot, task::spawn_blocking, time::timeout};
use tracing::warn;

use crate::{
    config::{Config, LastGood, Loaded, Source},
    sys,
};

const SAVE_WAIT: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct ConfigFiles {
    source: Source,
    running: Arc<LastGood>,
    /// Why the start fell back on the saved copy, if it did.
    pub fault: Option<String>,
}

impl ConfigFiles {
    /// The configuration to start on: the files as they are, or else as they last ran.
    pub fn open(source: Source) -> Result<(Config, Self)> {
        // A default file that goes away must fail a reload, and not bring the defaults.
        let source = Source {
            file: source.path(),
            is_for_gateway: true,
            ..source
        };
        let error = match source.load_after(None) {
            Ok(loaded) => return Ok(Self::of(source, loaded, None)),
            Err(error) => error,
        };
        match source.load_last_good() {
            Ok(Some(loaded)) => {
                let fault = format!(
                    "started on the last configuration that ran, because of this: {error:#}"
                );
                Ok(Self::of(source, loaded, Some(fault)))
            }
            Ok(None) => Err(error),
            // A fault in a variable or a flag comes up twice.
            Err(again) if again.to_string() == error.to_string() => Err(error),
            Err(again) => Err(anyhow!(
                "{error:#}\nthe last configuration that ran cannot be used either: {again:#}"
            )),
        }
    }

    /// Waits for the disk.
    pub fn read_again(&self) -> Result<(Config, Self)> {
        let loaded = self.source.load_after(Some(&self.running))?;
        Ok(Self::of(self.source.clone(), loaded, None))
    }

    fn of(source: Source, loaded: Loaded, fault: Option<String>) -> (Config, Self) {
        let files = Self {
            source,
            running: Arc::new(loaded.files),
            fault,
        };
        (loaded.config, files)
    }

    /// Keeps a copy for the next start. Only for a configuration that is running.
    pub async fn save(&self, state_dir: &Path) {
        if self.fault.is_some() {
            return;
        }
        let (running, state_dir) = (self.running.clone(), state_dir.to_owned());
        let saving = spawn_blocking(move || {
            if let Err(error) = running.save(&state_dir) {
                warn!(
                    "{error:#}; make server.state_dir writable, or a typo can prevent the next start"
                );
            }
        });
        // The save goes on by itself, if the disk is slow.
        let _ = timeout(SAVE_WAIT, saving).await;
    }
}

/// The one thread on which reloads read. Parsing takes some 35 times a file's size, and glibc keeps what a thread has
/// freed for that thread, so on a pool each reload could add as much again.
pub struct ReadingThread(mpsc::Sender<Box<dyn FnOnce() + Send>>);

impl ReadingThread {
    pub fn start() -> io::Result<Self> {
        let (sender, jobs) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        let work = move || jobs.into_iter().for_each(|job| job());
        thread::Builder::new().name("reload".into()).spawn(work)?;
        Ok(Self(sender))
    }

    pub fn run<T, F>(&self, job: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce() -> Result<T> + Send + 'static,
    {
        let (sender, result) = oneshot::channel();
        // If the thread has ended, the wait below says so.
        let _ = self.0.send(Box::new(move || drop(sender.send(job()))));
        async { result.await? }
    }

    /// Returns what parsing has freed to the system, once the configuration that was read is in force or refused.
    pub fn release_memory(&self) {
        let _ = self.0.send(Box::new(sys::release_free_memory));
    }
}
