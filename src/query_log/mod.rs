//! `[query_log]`: every query, to a file and to a dnstap collector. Each destination has a thread and a queue of its own.

mod dnstap;
mod file;
mod frame_stream;
mod json;
mod writer;

use std::{path::Path, sync::Arc, time::Duration};

use anyhow::Context;
use futures_util::future::join_all;
use tokio::{sync::watch, task::spawn_blocking, time::timeout};

pub use self::writer::{DestinationStatus, Progress};
use self::{
    dnstap::Collector,
    file::LogFile,
    writer::{LogDestination, LogWriter},
};
use crate::{config::Config, observe::services::ServiceReader, policy::Policy, worker::Handle};

/// How long a reload waits for a disk or a collector. The writer goes on by itself afterwards.
const RELOAD_WAIT: Duration = Duration::from_secs(2);

pub struct QueryLog {
    workers: Handle,
    policies: watch::Receiver<Arc<Policy>>,
    writers: Vec<LogWriter>,
    progress: watch::Sender<Vec<Arc<Progress>>>,
}

impl QueryLog {
    /// A destination that cannot be opened is reported and tried again, since DNS matters more.
    pub async fn start(
        config: &Arc<Config>,
        workers: Handle,
        policies: watch::Receiver<Arc<Policy>>,
    ) -> Self {
        let mut log = Self {
            workers,
            policies,
            writers: Vec::new(),
            progress: watch::Sender::default(),
        };
        log.apply(config).await;
        log
    }

    pub fn progress(&self) -> watch::Receiver<Vec<Arc<Progress>>> {
        self.progress.subscribe()
    }

    /// Refuses a reload that would give up the file in use for one that cannot be opened.
    pub async fn check(&self, running: &Config, new: &Config) -> anyhow::Result<()> {
        let Some(path) = &new.query_log.file else {
            return Ok(());
        };
        if new.query_log.file == running.query_log.file {
            return Ok(());
        }
        let setting = format!("query_log.file = {path:?}");
        let mut file = self.file_at(path);
        let opening = timeout(RELOAD_WAIT, spawn_blocking(move || file.prepare()));
        let finished = opening
            .await
            .with_context(|| format!("{setting} did not open within {RELOAD_WAIT:?}"))?;
        let opened = finished?;
        opened.context(setting)?;
        Ok(())
    }

    /// Starts and stops writers to match `config`, and reopens the file.
    pub async fn apply(&mut self, config: &Arc<Config>) {
        let mut unwanted = std::mem::take(&mut self.writers);
        let mut kept = Vec::new();
        for destination in self.destinations(config) {
            let running = unwanted
                .iter()
                .position(|writer| writer.writes_to(&*destination));
            if let Some(index) = running {
                kept.push(unwanted.swap_remove(index));
            } else if let Some(started) = LogWriter::start(destination, &self.workers).await {
                self.writers.push(started);
            }
        }
        // The old writers stop after the new ones have started, so that no query falls between them.
        join_all(unwanted.into_iter().map(|writer| writer.stop(RELOAD_WAIT))).await;
        let reloads = kept
            .iter()
            .map(|writer| writer.reload(config.clone(), RELOAD_WAIT));
        join_all(reloads).await;
        self.writers.extend(kept);
        self.progress
            .send_replace(self.writers.iter().map(LogWriter::progress).collect());
    }

    /// Writes out what is queued, for at most `limit`.
    pub async fn stop(self, limit: Duration) {
        join_all(self.writers.into_iter().map(|writer| writer.stop(limit))).await;
    }

    fn file_at(&self, path: &Path) -> LogFile {
        LogFile::new(path.to_owned(), ServiceReader::new(self.policies.clone()))
    }

    fn destinations(&self, config: &Config) -> Vec<Box<dyn LogDestination>> {
        let mut destinations: Vec<Box<dyn LogDestination>> = Vec::new();
        if let Some(path) = &config.query_log.file {
            destinations.push(Box::new(self.file_at(path)));
        }
        if let Some(url) = &config.query_log.dnstap {
            destinations.push(Box::new(Collector::new(url.clone(), config)));
        }
        destinations
    }
}
