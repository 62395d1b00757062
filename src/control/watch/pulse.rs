//! Whether a server is alive, and the watch on its whole catalog. Nothing here does I/O.
//!
//! A blocking query that never returns looks the same as a catalog that never changes. So only short *readings* of
//! the tables' indexes show that the server is alive, and how long its catalog has been still. Once that is a few
//! seconds, a blocking query on each table reports the next move at once.

use std::time::{Duration, Instant};

use crate::consul::{Blocking, CatalogTable, Indexes, LONGEST_WAIT};

pub const READING_INTERVAL: Duration = Duration::from_millis(500);
/// How long one reading keeps the watches alive: less than the two seconds that an answer may lag behind.
const LIFETIME: Duration = Duration::from_millis(1500);
/// Each blocking query makes Consul scan a table twice, so they are sent only after this long without a move.
const STILL_FOR: Duration = Duration::from_secs(2);

/// The server had these indexes at some moment between the two times.
#[derive(Debug, Clone, Copy)]
pub struct IndexReading {
    pub started: Instant,
    pub ended: Instant,
    pub indexes: Indexes,
}

/// An unbroken run of readings.
#[derive(Debug, Clone, Copy)]
pub struct Pulse {
    pub alive_since: Instant,
    pub alive_until: Instant,
    /// When the watch on the whole catalog last woke.
    pub woke: Option<Instant>,
    indexes: Indexes,
    last_move: Instant,
    watches_catalog: bool,
}

impl Pulse {
    pub fn new(first: IndexReading) -> Self {
        Self {
            alive_since: first.ended,
            alive_until: first.started + LIFETIME,
            woke: None,
            indexes: first.indexes,
            last_move: first.ended,
            watches_catalog: false,
        }
    }

    pub fn record(&mut self, reading: IndexReading) {
        self.alive_until = reading.started + LIFETIME;
        if reading.indexes != self.indexes {
            self.indexes = reading.indexes;
            self.note_move(reading.ended);
        } else if reading.started >= self.last_move + STILL_FOR {
            self.watches_catalog = true;
        }
    }

    pub fn note_move(&mut self, now: Instant) {
        if std::mem::take(&mut self.watches_catalog) {
            self.woke = Some(now);
        }
        self.last_move = now;
    }

    /// `None` unless the whole catalog is watched.
    pub fn still_since(&self) -> Option<Instant> {
        if self.watches_catalog {
            Some(self.last_move)
        } else {
            None
        }
    }

    pub fn latest_index(&self) -> u64 {
        self.indexes.latest()
    }
}

/// The blocking queries on the tables. They outlive a [`Pulse`], since Consul holds a dropped one to its end.
#[derive(Default)]
pub struct TableQueries {
    waiting: Vec<CatalogTable>,
    last_sent: Option<Instant>,
}

impl TableQueries {
    /// The queries to send now.
    pub fn take_missing(&mut self, pulse: &Pulse, now: Instant) -> Vec<(CatalogTable, Blocking)> {
        // A proxy that never lets a query block must not make Consul scan without end.
        let is_too_soon = self.last_sent.is_some_and(|sent| now < sent + STILL_FOR);
        if !pulse.watches_catalog || is_too_soon || self.waiting.len() == CatalogTable::ALL.len() {
            return Vec::new();
        }
        let blocking = Blocking {
            index: pulse.latest_index(),
            wait: LONGEST_WAIT,
        };
        let waiting = std::mem::replace(&mut self.waiting, CatalogTable::ALL.into());
        self.last_sent = Some(now);
        let missing = CatalogTable::ALL
            .into_iter()
            .filter(|table| !waiting.contains(table));
        missing.map(|table| (table, blocking)).collect()
    }

    pub fn note_return(&mut self, table: CatalogTable) {
        self.waiting.retain(|waiting| *waiting != table);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_catalog_is_watched_once_it_is_still_and_until_it_moves() {
        let start = Instant::now();
        let at = |millis| start + Duration::from_millis(millis);
        let reading = |millis, checks| IndexReading {
            started: at(millis),
            ended: at(millis + 1),
            indexes: Indexes { catalog: 5, checks },
        };
        let (mut pulse, mut tables) = (Pulse::new(reading(0, 7)), TableQueries::default());
        for (millis, is_watched) in [(1000, false), (2000, false), (2500, true)] {
            pulse.record(reading(millis, 7));
            assert_eq!(pulse.still_since(), is_watched.then_some(at(1)), "{millis}");
            let sent = tables.take_missing(&pulse, at(millis)).len();
            assert_eq!(sent, if is_watched { 3 } else { 0 });
        }
        pulse.record(reading(3000, 8));
        assert_eq!((pulse.still_since(), pulse.woke), (None, Some(at(3001))));
        pulse.record(reading(3500, 9));
        assert_eq!(pulse.woke, Some(at(3001)), "nothing was watching");
        assert_eq!(pulse.alive_until, at(5000));
    }
}
