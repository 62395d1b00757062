//! Upstream sockets and the ids in use on them. A forger has to guess both, so both keep changing.

use std::{
    collections::HashMap,
    net::SocketAddr,
    time::{Duration, Instant},
};

use foldhash::fast::FixedState;
use rand::{RngExt, rngs::StdRng};
use slotmap::SlotMap;

use crate::engine::keys::{AttemptKey, BackendKey, SocketKey};

/// A forger has to guess among several ports, yet each still fills its batches.
const SOCKETS_PER_BACKEND: usize = 3;
/// Below conntrack's 30 s for a UDP flow without a reply, and short against a search for the port.
const MAX_AGE: Duration = Duration::from_secs(20);
/// A quarter of the ids, so that a free one is always found quickly.
const MAX_USES: u32 = 16_384;
/// Replies that match nothing, after which somebody may be guessing.
const MAX_STRAYS: u32 = 16;
/// Keeps a backend that only sends rubbish from making us open sockets without end.
const MIN_AGE: Duration = Duration::from_millis(100);
/// A socket that hears nothing for this long after a send is replaced, in case only its own flow is broken, as by a
/// NAT or a firewall on the way. It is above the longest hedge delay, and doubles while new sockets fare no better.
const REPLACE_AFTER: Duration = Duration::from_millis(250);
const MAX_REPLACE_AFTER: Duration = Duration::from_secs(2);

/// One of the [`SOCKETS_PER_BACKEND`] places for a socket to an address.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct SocketSlot {
    address: SocketAddr,
    index: usize,
}

struct SocketState {
    address: SocketAddr,
    /// Of the backends that share the address, the last to use the socket.
    backend: BackendKey,
    opened: Instant,
    uses: u32,
    strays: u32,
    pending: u32,
    last_reply: Option<Instant>,
    /// The first send since the last reply.
    unanswered_since: Option<Instant>,
    replace_after: Duration,
    /// The socket takes no new attempts, and closes after its last.
    retired: bool,
}

impl SocketState {
    fn is_due_for_replacement(&self, now: Instant) -> bool {
        let max_age = if self.strays >= MAX_STRAYS {
            MIN_AGE
        } else {
            MAX_AGE
        };
        let is_silent = self
            .unanswered_since
            .is_some_and(|since| now - since >= self.replace_after);
        self.retired || self.uses >= MAX_USES || is_silent || now >= self.opened + max_age
    }
}

#[derive(Default)]
pub(super) struct Sockets {
    sockets: SlotMap<SocketKey, SocketState>,
    /// Zones with a backend in common share its sockets, and so its batches.
    current: HashMap<SocketSlot, SocketKey, FixedState>,
    /// The latest batch, and the index of its slots.
    batch_slot: Option<(Instant, usize)>,
    /// The ids are random already, and a fixed hash keeps a simulation repeatable.
    ids: HashMap<(SocketKey, u16), AttemptKey, FixedState>,
}

impl Sockets {
    pub fn entries(&self) -> usize {
        self.sockets.len() + self.current.len() + self.ids.len()
    }

    pub fn is_empty(&self) -> bool {
        self.sockets.is_empty()
    }

    /// The socket in a slot, replaced first if that is due.
    pub fn usable(
        &mut self,
        slot: SocketSlot,
        backend: BackendKey,
        now: Instant,
        closed: &mut Vec<SocketKey>,
    ) -> SocketKey {
        let mut replace_after = REPLACE_AFTER;
        if let Some(&key) = self.current.get(&slot)
            && let Some(socket) = self.sockets.get_mut(key)
        {
            if !socket.is_due_for_replacement(now) {
                socket.backend = backend;
                return key;
            }
            if socket.last_reply.is_none() {
                replace_after = (socket.replace_after * 2).min(MAX_REPLACE_AFTER);
            }
            self.retire(key, closed);
        }
        let key = self.sockets.insert(SocketState {
            address: slot.address,
            backend,
            opened: now,
            uses: 0,
            strays: 0,
            pending: 0,
            last_reply: None,
            unanswered_since: None,
            replace_after,
            retired: false,
        });
        self.current.insert(slot, key);
        key
    }

    /// Which of a backend's sockets to use: a random one, but the same for all of a batch.
    pub fn slot(&mut self, address: SocketAddr, batch: Instant, rng: &mut StdRng) -> SocketSlot {
        let index = match self.batch_slot {
            Some((latest, index)) if latest == batch => index,
            _ => rng.random_range(..SOCKETS_PER_BACKEND),
        };
        self.batch_slot = Some((batch, index));
        SocketSlot { address, index }
    }

    /// Gives an attempt a random id that is free on the socket.
    pub fn claim(
        &mut self,
        key: SocketKey,
        attempt: AttemptKey,
        rng: &mut StdRng,
        now: Instant,
    ) -> u16 {
        let socket = &mut self.sockets[key];
        socket.uses += 1;
        socket.pending += 1;
        socket.unanswered_since.get_or_insert(now);
        loop {
            let id = rng.random();
            if *self.ids.entry((key, id)).or_insert(attempt) == attempt {
                return id;
            }
        }
    }

    pub fn release(&mut self, key: SocketKey, id: u16, closed: &mut Vec<SocketKey>) {
        self.ids.remove(&(key, id));
        let socket = &mut self.sockets[key];
        socket.pending -= 1;
        if socket.retired {
            self.retire(key, closed);
        }
    }

    pub fn find(&self, key: SocketKey, id: u16) -> Option<AttemptKey> {
        self.ids.get(&(key, id)).copied()
    }

    pub fn backend(&self, key: SocketKey) -> Option<BackendKey> {
        self.sockets.get(key).map(|socket| socket.backend)
    }

    pub fn is_awaiting(&self, key: SocketKey) -> bool {
        self.sockets
            .get(key)
            .is_some_and(|socket| socket.pending > 0)
    }

    pub fn note_reply(&mut self, key: SocketKey, now: Instant) {
        let socket = &mut self.sockets[key];
        socket.last_reply = Some(now);
        socket.unanswered_since = None;
        socket.replace_after = REPLACE_AFTER;
    }

    /// If a socket has heard nothing `since` a send, retires those to its address that worked before and have heard
    /// nothing either: what breaks one flow tends to break them all. True if `key` is retired.
    pub fn retire_if_silent(
        &mut self,
        key: SocketKey,
        since: Instant,
        closed: &mut Vec<SocketKey>,
    ) -> bool {
        let socket = &self.sockets[key];
        if socket.last_reply.is_some_and(|reply| reply > since) {
            return false;
        }
        let address = socket.address;
        for index in 0..SOCKETS_PER_BACKEND {
            let has_gone_quiet =
                |socket: &SocketState| socket.last_reply.is_some_and(|reply| reply <= since);
            if let Some(&other) = self.current.get(&SocketSlot { address, index })
                && self.sockets.get(other).is_some_and(has_gone_quiet)
            {
                self.retire(other, closed);
            }
        }
        self.sockets[key].retired
    }

    pub fn note_stray(&mut self, key: SocketKey) {
        if let Some(socket) = self.sockets.get_mut(key) {
            socket.strays = socket.strays.saturating_add(1);
        }
    }

    fn retire(&mut self, key: SocketKey, closed: &mut Vec<SocketKey>) {
        let Some(socket) = self.sockets.get_mut(key) else {
            return;
        };
        socket.retired = true;
        if socket.pending == 0 {
            self.sockets.remove(key);
            closed.push(key);
        }
    }

    /// Closes the sockets that are due for replacement, when no traffic came to replace them.
    pub fn close_unused(&mut self, now: Instant, closed: &mut Vec<SocketKey>) {
        self.sockets.retain(|key, socket| {
            let keep = socket.pending > 0 || !socket.is_due_for_replacement(now);
            if !keep {
                closed.push(key);
            }
            keep
        });
        self.current
            .retain(|_, key| self.sockets.contains_key(*key));
    }
}
