//! The thread that moves queries from the workers' queues to one destination.
//!
//! At each interval the thread opens the destination if need be, writes what an earlier write left over, and then
//! encodes and writes the queued queries. While the destination fails, queries wait in the queues and the thread tries
//! less often. Once a failure has lasted some seconds, queries are dropped and counted.

use std::{
    io::{self, ErrorKind},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::{Duration, Instant, SystemTime},
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{sync::oneshot, time::timeout};
use tracing::{error, info, warn};

use crate::{
    config::Config,
    engine::{EventDetail, QueryEvent},
    worker::{Handle, Subscription},
};

/// Long enough that waking and writing cost little for each query, and too short to notice in `tail -f`.
const INTERVAL: Duration = Duration::from_millis(50);
/// The length of each worker's queue: enough for a pause of 6 s at 10,000 queries a second.
const QUEUE: usize = 65_536;
/// A destination that is away is tried this often.
const RETRY_INTERVAL: Duration = Duration::from_millis(500);
/// Covers a collector's restart. In a longer failure entries are dropped as they come, so that the metrics show it.
const KEEP_WHILE_FAILING: Duration = Duration::from_secs(5);
/// One interval at 300,000 queries a second. After a larger burst the buffer shrinks to this size.
const KEPT_BUFFER_BYTES: usize = 4 << 20;

/// Whether [`LogDestination::prepare`] found its file or connection open, or had to open it.
#[derive(Debug, PartialEq, Eq)]
pub enum Opened {
    Before,
    Anew,
}

/// Every method but `encode` may block.
pub trait LogDestination: Send {
    /// The destination's key in `[query_log]`.
    fn key(&self) -> &'static str;
    /// The value of that key: a path or a URL.
    fn target(&self) -> String;
    fn detail(&self) -> EventDetail;
    fn encode(&mut self, event: QueryEvent<'_>, time: SystemTime, out: &mut Vec<u8>);
    /// Opens the file or the connection, unless the one that is open is still good.
    fn prepare(&mut self) -> io::Result<Opened>;
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize>;
    fn reload(&mut self, config: &Config);
    /// Ends the stream, after its last whole entry.
    fn finish(&mut self) {}
}

/// How one destination fares, readable even while its thread is stuck.
pub struct Progress {
    key: &'static str,
    target: String,
    written: AtomicU64,
    /// Entries that did not fit in a worker's queue.
    overflowed: Arc<AtomicU64>,
    /// Entries that were taken from the queues and dropped, because the destination was failing.
    discarded: AtomicU64,
    error: Mutex<Option<String>>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DestinationStatus {
    /// `file` or `dnstap`.
    pub destination: String,
    pub target: String,
    pub written: u64,
    pub dropped: u64,
    /// Why nothing can be written now.
    pub error: Option<String>,
}

impl Progress {
    pub fn status(&self) -> DestinationStatus {
        DestinationStatus {
            destination: self.key.into(),
            target: self.target.clone(),
            written: self.written.load(Relaxed),
            dropped: self.overflowed.load(Relaxed) + self.discarded.load(Relaxed),
            error: self.error.lock().clone(),
        }
    }
}

/// The thread confirms a command by dropping the sender.
enum WriterCommand {
    Reload(Arc<Config>, oneshot::Sender<()>),
    Stop(oneshot::Sender<()>),
}

pub struct LogWriter {
    commands: mpsc::Sender<WriterCommand>,
    progress: Arc<Progress>,
}

impl LogWriter {
    /// The writer gets every query that ends after this returns. If no thread can be started, logs the error and
    /// returns `None`.
    pub async fn start(destination: Box<dyn LogDestination>, workers: &Handle) -> Option<Self> {
        let events = workers.subscribe(QUEUE, destination.detail()).await;
        let key = destination.key();
        let progress = Arc::new(Progress {
            key,
            target: destination.target(),
            written: AtomicU64::new(0),
            overflowed: events.dropped(),
            discarded: AtomicU64::new(0),
            error: Mutex::new(None),
        });
        let (commands, inbox) = mpsc::channel();
        let job = WriterThread {
            destination,
            events,
            unsent: Unsent::default(),
            failure: None,
            progress: progress.clone(),
        };
        let thread = thread::Builder::new()
            .name(format!("log-{key}"))
            .spawn(move || job.run(&inbox));
        if let Err(error) = thread {
            error!("query_log.{key} is off until the next reload: no thread: {error}");
            return None;
        }
        Some(Self { commands, progress })
    }

    pub fn progress(&self) -> Arc<Progress> {
        self.progress.clone()
    }

    pub fn writes_to(&self, destination: &dyn LogDestination) -> bool {
        self.progress.key == destination.key() && self.progress.target == destination.target()
    }

    pub async fn reload(&self, config: Arc<Config>, limit: Duration) {
        self.command(|done| WriterCommand::Reload(config, done), limit)
            .await;
    }

    pub async fn stop(self, limit: Duration) {
        if !self.command(WriterCommand::Stop, limit).await {
            warn!(
                "query_log.{} is stuck, so its last entries may be lost",
                self.progress.key
            );
        }
    }

    /// Whether the thread obeyed in time.
    async fn command(
        &self,
        command: impl FnOnce(oneshot::Sender<()>) -> WriterCommand,
        limit: Duration,
    ) -> bool {
        let (done, confirmation) = oneshot::channel();
        // A refused command is dropped, which ends the wait.
        let _ = self.commands.send(command(done));
        timeout(limit, confirmation).await.is_ok()
    }
}

struct FailingSpell {
    since: Instant,
    retry_at: Instant,
}

struct WriterThread {
    destination: Box<dyn LogDestination>,
    events: Subscription,
    unsent: Unsent,
    failure: Option<FailingSpell>,
    progress: Arc<Progress>,
}

impl WriterThread {
    fn run(mut self, inbox: &mpsc::Receiver<WriterCommand>) {
        self.attempt();
        loop {
            match inbox.recv_timeout(INTERVAL) {
                Err(RecvTimeoutError::Timeout) => self.tick(Instant::now()),
                Ok(WriterCommand::Reload(config, _done)) => {
                    self.destination.reload(&config);
                    self.attempt();
                }
                Ok(WriterCommand::Stop(_done)) => return self.finish(),
                Err(RecvTimeoutError::Disconnected) => return self.finish(),
            }
        }
    }

    fn tick(&mut self, now: Instant) {
        let is_due = match &self.failure {
            Some(failure) => now >= failure.retry_at,
            None => true,
        };
        if is_due {
            self.attempt();
        }
        if let Some(failure) = &self.failure
            && now >= failure.since + KEEP_WHILE_FAILING
        {
            self.discard_queued();
        }
    }

    fn finish(&mut self) {
        self.attempt();
        if self.failure.is_none() {
            return self.destination.finish();
        }
        let lost = self.discard_queued() + self.unsent.entries();
        if lost > 0 {
            warn!(
                "query_log.{} has lost its last {lost} entries",
                self.progress.key
            );
        }
    }

    fn discard_queued(&mut self) -> u64 {
        let mut count = 0;
        self.events.drain(|_| count += 1);
        self.progress.discarded.fetch_add(count, Relaxed);
        count
    }

    /// Writes as much as the destination takes, and reports when a failure begins and ends.
    fn attempt(&mut self) {
        let result = self.write_all();
        let Progress { key, target, .. } = &*self.progress;
        let now = Instant::now();
        let retry_at = now + RETRY_INTERVAL;
        match (&result, &mut self.failure) {
            (Ok(()), None) => {}
            (Ok(()), Some(_)) => {
                info!("query_log.{key}, {target}, works again");
                self.failure = None;
            }
            (Err(error), None) => {
                warn!("query_log.{key}, {target}, fails and will be tried again: {error}");
                self.failure = Some(FailingSpell {
                    since: now,
                    retry_at,
                });
            }
            (Err(_), Some(failure)) => failure.retry_at = retry_at,
        }
        *self.progress.error.lock() = result.err().map(|error| error.to_string());
    }

    fn write_all(&mut self) -> io::Result<()> {
        if self.destination.prepare()? == Opened::Anew {
            self.unsent.restart_entry();
        }
        self.write_unsent()?;
        let (now, wall_clock) = (Instant::now(), SystemTime::now());
        let Self {
            destination,
            unsent,
            events,
            ..
        } = self;
        events.drain(|event| {
            let time = event.query.time(now, wall_clock);
            unsent.push(|out| destination.encode(event, time, out));
        });
        self.write_unsent()
    }

    fn write_unsent(&mut self) -> io::Result<()> {
        while !self.unsent.rest().is_empty() {
            let count = match self.destination.write(self.unsent.rest()) {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                result => result?,
            };
            self.progress
                .written
                .fetch_add(self.unsent.advance(count), Relaxed);
        }
        self.unsent.clear();
        Ok(())
    }
}

/// Encoded entries that the destination has not wholly taken. A short write resumes where it stopped.
#[derive(Default)]
struct Unsent {
    bytes: Vec<u8>,
    /// Where each entry ends.
    ends: Vec<usize>,
    sent: usize,
}

impl Unsent {
    fn push(&mut self, encode: impl FnOnce(&mut Vec<u8>)) {
        encode(&mut self.bytes);
        self.ends.push(self.bytes.len());
    }

    fn rest(&self) -> &[u8] {
        &self.bytes[self.sent..]
    }

    fn entries_sent(&self) -> usize {
        self.ends.partition_point(|&end| end <= self.sent)
    }

    fn entries(&self) -> u64 {
        (self.ends.len() - self.entries_sent()) as u64
    }

    /// Returns how many entries these bytes completed.
    fn advance(&mut self, bytes: usize) -> u64 {
        let before = self.entries();
        self.sent += bytes;
        before - self.entries()
    }

    /// A new file or connection must not begin in the middle of an entry.
    fn restart_entry(&mut self) {
        self.sent = match self.entries_sent() {
            0 => 0,
            count => self.ends[count - 1],
        };
    }

    fn clear(&mut self) {
        self.bytes.clear();
        self.bytes.shrink_to(KEPT_BUFFER_BYTES);
        self.ends.clear();
        self.sent = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_write_resumes_and_a_new_stream_gets_the_entry_whole() {
        let mut unsent = Unsent::default();
        for entry in ["one\n", "two\n", "three\n"] {
            unsent.push(|out| out.extend(entry.bytes()));
        }
        assert_eq!((unsent.advance(6), unsent.rest()), (1, &b"o\nthree\n"[..]));
        unsent.restart_entry();
        assert_eq!((unsent.entries(), unsent.rest()), (2, &b"two\nthree\n"[..]));
        assert_eq!(unsent.advance(4), 1);
        unsent.restart_entry();
        assert_eq!(unsent.rest(), b"three\n");
    }
}
