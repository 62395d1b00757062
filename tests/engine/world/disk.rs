//! The state folder, and what a gateway that crashes finds there.

use dnsgate::engine::{EventDetail, StoredAnswer};

use super::*;

/// The answers as they were saved, each with the moment of its age.
#[derive(Default)]
pub struct Disk {
    answers: Vec<(StoredAnswer, Instant)>,
    /// It gets only the whole saves.
    pub loses_changes: bool,
    pub crashes: Vec<Instant>,
}

impl World {
    pub fn save(&mut self) {
        let store = self.engine.store();
        self.disk.answers = store
            .all_to_save(self.now)
            .map(|it| (it, self.now))
            .collect();
    }

    /// The process is killed a second after its last query, and starts again.
    pub fn crash(&mut self) {
        self.crash_without_loading();
        self.load_saved();
    }

    pub fn crash_without_loading(&mut self) {
        while !self.waiting.is_empty() {
            self.pass(millis(10));
        }
        self.pass(millis(1000));
        if !self.disk.loses_changes {
            let changes = self.engine.store().take_changes(self.now);
            self.disk
                .answers
                .extend(changes.into_iter().map(|it| (it, self.now)));
        }
        self.disk.crashes.push(self.now);
        self.events.retain(|_, event| {
            !matches!(
                event,
                Event::Datagram(..) | Event::Fetched(..) | Event::SocketError(..)
            )
        });
        (self.open_sockets, self.closed_sockets, self.deaf_sockets) = Default::default();
        self.engine = fixture::engine(self.settings.clone(), self.rng.random(), self.now);
        self.engine.outbox.event_detail = Some(EventDetail::Summary);
        self.engine.store().set_loading(true);
        self.forget_last_good();
        if let Some(watcher) = &mut self.watcher {
            watcher.missed = Some(self.now);
        }
        self.publish();
    }

    pub fn load_saved(&mut self) {
        let store = self.engine.store();
        for (mut answer, saved) in self.disk.answers.iter().cloned() {
            answer.age += self.now - saved;
            answer.idle += self.now - saved;
            store.restore(&answer, self.now);
        }
        store.set_loading(false);
    }
}
