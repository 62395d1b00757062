//! The thread that loads and writes the files. It writes all the answers once a minute, and what has been replaced
//! or removed once a second, so that a crash does not bring that back.

use std::{
    fs::File,
    io::{self, Write},
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use tokio::runtime;
use tracing::{info, warn};

use super::{
    LastSave, MovedZones, SaverRequest,
    clock::Timestamp,
    format::{self, Present, Writer},
    source::ZoneSource,
};
use crate::{
    config::Config,
    engine::{StoreView, StoredAnswer},
    host::StateFile,
    worker,
};

const SAVE_INTERVAL: Duration = Duration::from_secs(60);
const CHANGES_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Saver {
    config: Arc<Config>,
    workers: worker::Handle,
    runtime: runtime::Handle,
    /// The whole file holds all that was stored by then.
    saved_at: Option<Instant>,
    /// `None` until the file of changes is begun.
    changes: Option<OpenChanges>,
    is_failing: bool,
}

/// The file of changes, open for appending.
struct OpenChanges {
    opened: File,
    /// Encodes into memory, so that a batch of changes is one write.
    writer: Writer<Vec<u8>>,
}

impl Saver {
    pub fn new(config: Arc<Config>, workers: worker::Handle) -> Self {
        Self {
            config,
            workers,
            runtime: runtime::Handle::current(),
            saved_at: None,
            changes: None,
            is_failing: false,
        }
    }

    pub fn has_file_to_load(&self) -> bool {
        self.is_on() && self.files().iter().any(|file| file.path().exists())
    }

    pub fn run(mut self, store: Option<StoreView>, requests: &mpsc::Receiver<SaverRequest>) {
        if let Some(store) = store
            && store.is_loading()
        {
            self.load(&store);
            store.set_loading(false);
        }
        // An earlier process's changes must be in the whole file before this one's replace them.
        let mut must_save = !self.is_on() || self.changes_file().path().exists();
        let (mut save_due, mut changes_due) = (Instant::now() + SAVE_INTERVAL, Instant::now());
        loop {
            match requests.recv_timeout(changes_due.saturating_duration_since(Instant::now())) {
                Ok(SaverRequest::Apply(config, moved)) => must_save |= self.apply(config, &moved),
                Ok(SaverRequest::Rewrite(reply)) => {
                    let result = self.rewrite().map_err(|error| format!("{error:#}"));
                    // The command may have stopped waiting.
                    let _ = reply.send(result);
                }
                Ok(SaverRequest::SaveLast(last_save)) => self.save_or_warn(Some(last_save)),
                Ok(SaverRequest::Barrier(barrier)) => drop(barrier),
                Err(mpsc::RecvTimeoutError::Timeout) => {
                    if Instant::now() >= save_due {
                        save_due = Instant::now() + SAVE_INTERVAL;
                        must_save |= self.has_new_answers();
                    }
                    if std::mem::take(&mut must_save) {
                        self.save_or_warn(None);
                    }
                    self.save_changes();
                    changes_due = Instant::now() + CHANGES_INTERVAL;
                }
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn is_on(&self) -> bool {
        let cache = &self.config.cache;
        cache.persist && cache.enabled && !cache.max_stale.is_zero()
    }

    fn whole_file(&self) -> StateFile {
        format::file_in(&self.config.server.state_dir)
    }

    fn changes_file(&self) -> StateFile {
        format::changes_in(&self.config.server.state_dir)
    }

    fn files(&self) -> [StateFile; 2] {
        [self.whole_file(), self.changes_file()]
    }

    fn sources(&self) -> Vec<ZoneSource> {
        self.config.zones.iter().map(ZoneSource::of).collect()
    }

    fn store(&self) -> Option<StoreView> {
        self.runtime.block_on(self.workers.store())
    }

    /// True if the files must be written anew, since their headers no longer describe the zones.
    fn apply(&mut self, config: Arc<Config>, moved: &MovedZones) -> bool {
        let (old_files, old_sources) = (self.files(), self.sources());
        self.config = config;
        self.saved_at = None;
        // The load may have brought some of the moved zones' answers back.
        if let Some(store) = self.store() {
            moved.forget_answers(&store);
        }
        // No flush would reach a file that is left behind.
        if !self.is_on() || old_files[0].path() != self.whole_file().path() {
            self.changes = None;
            if let Err(error) = old_files.iter().try_for_each(StateFile::remove) {
                warn!("{error:#}");
            }
        }
        old_sources != self.sources()
    }

    fn load(&self, store: &StoreView) {
        let (now, timestamp, zones) = (Instant::now(), Timestamp::now(), self.sources());
        let present = Present {
            zones: &zones,
            now: &timestamp,
        };
        let restore = |answer: StoredAnswer| _ = store.restore(&answer, now);
        let [whole, changes] = self.files();
        match whole.read(|opened| format::read(&whole, opened, present, restore)) {
            Ok(Some(())) => info!(
                "loaded the last good answers from {}",
                whole.path().display()
            ),
            Ok(None) => {}
            Err(error) => whole.set_aside(&error),
        }
        if let Err(error) =
            changes.read(|opened| format::read_changes(&changes, opened, present, restore))
        {
            changes.set_aside(&error);
        }
    }

    /// When the query was sent for the oldest answer that could be stored after `moment`.
    fn earliest_send(&self, moment: Instant) -> Instant {
        let deadlines = self.config.zones.iter().map(|zone| zone.deadline);
        let longest = deadlines.max().unwrap_or_default();
        moment.checked_sub(longest).unwrap_or(moment)
    }

    fn has_new_answers(&self) -> bool {
        let (Some(saved_at), Some(store)) = (self.saved_at, self.store()) else {
            return true;
        };
        let mut new = store.asked_since(self.earliest_send(saved_at), Instant::now());
        new.next().is_some()
    }

    /// Where there is no room for new files, removing the old ones still keeps a flushed answer from coming back.
    fn rewrite(&mut self) -> Result<()> {
        self.save_or_warn(None);
        if self.is_failing {
            self.remove_files()
        } else {
            Ok(())
        }
    }

    fn remove_files(&mut self) -> Result<()> {
        self.changes = None;
        self.saved_at = None;
        self.files().iter().try_for_each(StateFile::remove)
    }

    fn save_or_warn(&mut self, last_save: Option<LastSave>) {
        let began = Instant::now();
        let result = if self.is_on() {
            self.save(last_save)
        } else {
            self.remove_files()
        };
        match result {
            Ok(()) => {
                if self.is_failing {
                    info!("the last good answers can be saved again");
                }
                self.is_failing = false;
                self.saved_at = Some(began);
            }
            Err(error) => {
                self.warn_once(&error);
                self.saved_at = None;
            }
        }
    }

    fn warn_once(&mut self, error: &anyhow::Error) {
        if !std::mem::replace(&mut self.is_failing, true) {
            warn!(
                "{error:#}; make server.state_dir writable and give it room, or set cache.persist = false"
            );
        }
    }

    fn save(&mut self, last_save: Option<LastSave>) -> Result<()> {
        let Some(store) = self.store() else {
            return Ok(());
        };
        let file = self.whole_file();
        file.write(|out| {
            let mut writer = Writer::begin(&file, out, &self.sources())?;
            let began = Instant::now();
            writer.append_all(store.all_to_save(began), began)?;
            if let Some(last_save) = last_save {
                writer.output().flush()?;
                writer.output().get_ref().sync_data()?;
                drop(last_save.bulk_written);
                let _ = last_save.workers_finished.recv();
                let now = Instant::now();
                writer.append_all(store.asked_since(self.earliest_send(began), now), now)?;
                writer.append_all(store.take_changes(now), now)?;
            }
            writer.write_checksum()
        })?;
        self.changes = None;
        self.changes_file().remove()
    }

    fn save_changes(&mut self) {
        if !self.is_on() {
            return;
        }
        let Some(store) = self.store() else {
            return;
        };
        let now = Instant::now();
        let changes = store.take_changes(now);
        if changes.is_empty() {
            return;
        }
        if let Err(error) = self.append_changes(changes, now) {
            self.warn_once(&error);
            // What is left on the disk would bring back what has just gone. If this fails too, the warning stands.
            let _ = self.remove_files();
        }
    }

    fn append_changes(&mut self, answers: Vec<StoredAnswer>, now: Instant) -> Result<()> {
        let file = self.changes_file();
        let OpenChanges { opened, writer } = match &mut self.changes {
            Some(begun) => begun,
            None => {
                ensure!(
                    !file.path().exists(),
                    "{} holds changes that could not be added to the whole file",
                    file.path().display()
                );
                let mut writer = Writer::begin(&file, Vec::new(), &self.sources())?;
                file.write(|out| out.write_all(&std::mem::take(writer.output())))?;
                let opened = File::options().append(true).open(file.path())?;
                self.changes.insert(OpenChanges { opened, writer })
            }
        };
        let append = || -> io::Result<()> {
            for answer in answers {
                writer.append_change(answer, now)?;
            }
            opened.write_all(&std::mem::take(writer.output()))?;
            opened.sync_data()
        };
        append().with_context(|| format!("cannot add to {}", file.path().display()))
    }
}
