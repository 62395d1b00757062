//! Upstream sockets and the ids in use on them. A forger has to guess both, so both keep changing.

use std::{
    collections::HashMap,
    net::SocketAddr,
    time::{Duration, Instant},
};

use foldhash::fast::FixedState;
use rand::{RngExt, rngs::StdRng};
use slotmap::SlotMap;

use super::{AttemptKey, backend::BackendKey};

slotmap::new_key_type! { pub struct LinkKey; }

const LINKS_PER_BACKEND: usize = 3;
const MAX_AGE: Duration = Duration::from_secs(20);
/// A quarter of the ids, so that a free one is always found quickly.
const MAX_USES: u32 = 16_384;
/// Replies that match nothing, after which somebody may be guessing.
const MAX_STRAYS: u32 = 16;
/// Keeps a backend that only sends rubbish from making us open sockets without end.
const MIN_AGE: Duration = Duration::from_millis(100);

struct Link {
    /// The one that used it last, of those that share its address.
    backend: BackendKey,
    opened: Instant,
    uses: u32,
    strays: u32,
    pending: u32,
    /// It takes no new attempts, and closes after its last.
    retired: bool,
}

impl Link {
    fn is_worn(&self, now: Instant) -> bool {
        self.retired
            || self.uses >= MAX_USES
            || now >= self.opened + if self.strays >= MAX_STRAYS { MIN_AGE } else { MAX_AGE }
    }
}

#[derive(Default)]
pub(super) struct Links {
    links: SlotMap<LinkKey, Link>,
    /// By address and place. Zones with a backend in common share its links, and so its batches.
    current: HashMap<(SocketAddr, usize), LinkKey, FixedState>,
    batch_place: Option<(Instant, usize)>,
    /// The ids are random already, and a fixed hash keeps a simulation repeatable.
    ids: HashMap<(LinkKey, u16), AttemptKey, FixedState>,
}

impl Links {
    pub fn entries(&self) -> usize {
        self.links.len() + self.current.len() + self.ids.len()
    }

    pub fn is_empty(&self) -> bool {
        self.links.is_empty()
    }

    /// The link in that place for that address, replaced first if it is worn out.
    pub fn usable(
        &mut self,
        place: (SocketAddr, usize),
        backend: BackendKey,
        now: Instant,
        closed: &mut Vec<LinkKey>,
    ) -> LinkKey {
        if let Some(&key) = self.current.get(&place) {
            if let Some(link) = self.links.get_mut(key).filter(|link| !link.is_worn(now)) {
                link.backend = backend;
                return key;
            }
            self.retire(key, closed);
        }
        let key = self.links.insert(Link { backend, opened: now, uses: 0, strays: 0, pending: 0, retired: false });
        self.current.insert(place, key);
        key
    }

    /// Which of a backend's links to use: a random one, but the same for all of a batch.
    pub fn place(&mut self, batch: Instant, rng: &mut StdRng) -> usize {
        let chosen = self.batch_place.filter(|&(at, _)| at == batch);
        self.batch_place.insert(chosen.unwrap_or_else(|| (batch, rng.random_range(..LINKS_PER_BACKEND)))).1
    }

    /// Gives an attempt a random id that is free on the link.
    pub fn claim(&mut self, key: LinkKey, attempt: AttemptKey, rng: &mut StdRng) -> u16 {
        let link = &mut self.links[key];
        link.uses += 1;
        link.pending += 1;
        loop {
            let id = rng.random();
            if *self.ids.entry((key, id)).or_insert(attempt) == attempt {
                return id;
            }
        }
    }

    pub fn release(&mut self, key: LinkKey, id: u16, closed: &mut Vec<LinkKey>) {
        self.ids.remove(&(key, id));
        let link = &mut self.links[key];
        link.pending -= 1;
        if link.retired {
            self.retire(key, closed);
        }
    }

    pub fn find(&self, key: LinkKey, id: u16) -> Option<AttemptKey> {
        self.ids.get(&(key, id)).copied()
    }

    pub fn backend(&self, key: LinkKey) -> Option<BackendKey> {
        self.links.get(key).map(|link| link.backend)
    }

    pub fn is_awaiting(&self, key: LinkKey) -> bool {
        self.links.get(key).is_some_and(|link| link.pending > 0)
    }

    pub fn note_stray(&mut self, key: LinkKey) {
        if let Some(link) = self.links.get_mut(key) {
            link.strays = link.strays.saturating_add(1);
        }
    }

    fn retire(&mut self, key: LinkKey, closed: &mut Vec<LinkKey>) {
        let Some(link) = self.links.get_mut(key) else { return };
        link.retired = true;
        if link.pending == 0 {
            self.links.remove(key);
            closed.push(key);
        }
    }

    /// Closes the worn links that no traffic came to replace.
    pub fn sweep(&mut self, now: Instant, closed: &mut Vec<LinkKey>) {
        self.links.retain(|key, link| {
            let keep = link.pending > 0 || !link.is_worn(now);
            if !keep {
                closed.push(key);
            }
            keep
        });
        self.current.retain(|_, key| self.links.contains_key(*key));
    }
}
