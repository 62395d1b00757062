//! Attempts, each one send to one backend, and a flight's record of its own.

use std::{
    collections::VecDeque,
    ops::{Index, IndexMut},
    time::{Duration, Instant},
};

use slotmap::SlotMap;
use smallvec::SmallVec;

use crate::{
    backend::Health,
    engine::{
        keys::{AttemptKey, BackendKey, FlightKey, SocketKey},
        zone::NameGroup,
    },
};

/// How long an attempt that lost is still listened for, so that its backend's true latency is learned. Five times the
/// longest hedge delay; anything slower is as good as silent.
const LISTEN_AFTER_LOSS: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::engine) enum UpstreamProtocol {
    Udp,
    Tcp,
}

#[derive(Clone, Copy)]
pub(super) struct Attempt {
    pub owner: AttemptOwner,
    pub backend: BackendKey,
    /// The backend's health at the send.
    pub health: Health,
    /// `None` over TCP.
    pub socket: Option<SocketKey>,
    pub form: Form,
    /// The name's group, if the backend may have to ask another datacenter for it.
    pub remote: Option<NameGroup>,
    pub id: u16,
    pub sent: Instant,
    pub last_sent: Instant,
}

impl Attempt {
    pub fn protocol(&self) -> UpstreamProtocol {
        if self.socket.is_some() {
            UpstreamProtocol::Udp
        } else {
            UpstreamProtocol::Tcp
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Form {
    Edns,
    WithoutEdns,
    /// Without EDNS, after the backend rejected the same question with it. An answer shows that EDNS was the cause.
    Fallback,
}

#[derive(Clone, Copy)]
pub(super) enum AttemptOwner {
    Flight(FlightKey),
    /// The attempt's flight has ended. The hash still tells a true reply from a stray one.
    Nobody {
        question_hash: u64,
        question_len: usize,
        /// The backend whose NXDOMAIN was relayed, which records from this one would refute.
        denier: Option<BackendKey>,
    },
}

#[derive(Default)]
pub(super) struct Attempts {
    attempts: SlotMap<AttemptKey, Attempt>,
    /// The attempts without a flight. All are kept equally long, so a queue holds them in order.
    losers: VecDeque<(Instant, AttemptKey)>,
}

impl Attempts {
    pub fn count(&self) -> usize {
        self.attempts.len()
    }

    pub fn insert_with(&mut self, make: impl FnOnce(AttemptKey) -> Attempt) -> AttemptKey {
        self.attempts.insert_with_key(make)
    }

    pub fn get(&self, key: AttemptKey) -> Option<&Attempt> {
        self.attempts.get(key)
    }

    pub fn remove(&mut self, key: AttemptKey) -> Option<Attempt> {
        self.attempts.remove(key)
    }

    pub fn on_socket(&self, socket: SocketKey) -> Vec<AttemptKey> {
        self.attempts
            .iter()
            .filter(|(_, attempt)| attempt.socket == Some(socket))
            .map(|(key, _)| key)
            .collect()
    }

    /// Detaches an attempt from a flight that another has won.
    pub fn keep_listening(&mut self, key: AttemptKey, owner: AttemptOwner, now: Instant) {
        self.attempts[key].owner = owner;
        self.losers.push_back((now + LISTEN_AFTER_LOSS, key));
    }

    pub fn next_timeout(&mut self) -> Option<Instant> {
        while self
            .losers
            .pop_front_if(|(_, key)| !self.attempts.contains_key(*key))
            .is_some()
        {}
        self.losers.front().map(|&(at, _)| at)
    }

    pub fn take_timed_out(&mut self, now: Instant) -> Option<AttemptKey> {
        self.losers
            .pop_front_if(|(at, _)| *at <= now)
            .map(|(_, key)| key)
    }
}

impl Index<AttemptKey> for Attempts {
    type Output = Attempt;

    fn index(&self, key: AttemptKey) -> &Attempt {
        &self.attempts[key]
    }
}

impl IndexMut<AttemptKey> for Attempts {
    fn index_mut(&mut self, key: AttemptKey) -> &mut Attempt {
        &mut self.attempts[key]
    }
}

/// What came of an attempt.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Response {
    Pending(AttemptKey),
    /// An error, or a closed port.
    Failed,
    /// A reply that is not believed. It is not held against the backend.
    Discarded,
    /// This host could not send the query.
    NotSent,
    Denied,
    Answered,
}

#[derive(Debug, Clone, Copy)]
struct LoggedAttempt {
    backend: BackendKey,
    protocol: UpstreamProtocol,
    response: Response,
    /// Made over TCP, in case the backend's reply over UDP was dropped. Such an attempt stands or falls with the one
    /// over UDP, and its failure is no fault.
    is_speculative: bool,
}

/// The attempts that a flight has made, in order.
#[derive(Default)]
pub(in crate::engine) struct AttemptLog(SmallVec<[LoggedAttempt; 3]>);

impl AttemptLog {
    pub fn is_awaiting(&self) -> bool {
        self.pending().next().is_some()
    }

    /// The backend of the latest attempt that came to nothing.
    pub fn last_failed(&self) -> Option<BackendKey> {
        let failed = self.0.iter().rfind(|logged| {
            matches!(
                logged.response,
                Response::Failed | Response::Discarded | Response::NotSent
            )
        });
        failed.map(|logged| logged.backend)
    }

    /// Whether the latest attempt never left this host, and so cost no backend anything.
    pub(super) fn last_was_not_sent(&self) -> bool {
        self.0
            .last()
            .is_some_and(|logged| logged.response == Response::NotSent)
    }

    /// Notes that this backend's replies are of no use.
    pub fn discard_replies(&mut self, backend: BackendKey) {
        for logged in self.0.iter_mut().filter(|logged| logged.backend == backend) {
            if matches!(logged.response, Response::Answered | Response::Denied) {
                logged.response = Response::Discarded;
            }
        }
    }

    /// Like [`AttemptLog::count_to`], this leaves out the speculative attempts.
    pub(super) fn count(&self) -> usize {
        self.0.len() - self.count_speculative()
    }

    pub(super) fn count_to(&self, backend: BackendKey) -> usize {
        self.0
            .iter()
            .filter(|logged| logged.backend == backend && !logged.is_speculative)
            .count()
    }

    pub(super) fn count_speculative(&self) -> usize {
        self.0.iter().filter(|logged| logged.is_speculative).count()
    }

    pub(super) fn mark_last_speculative(&mut self) {
        if let Some(last) = self.0.last_mut() {
            last.is_speculative = true;
        }
    }

    /// The speculative attempt that is pending at this backend.
    pub(super) fn speculation_at(&self, backend: BackendKey) -> Option<AttemptKey> {
        self.0.iter().find_map(|logged| match logged.response {
            Response::Pending(attempt) if logged.is_speculative && logged.backend == backend => {
                Some(attempt)
            }
            _ => None,
        })
    }

    /// Whether a speculative attempt has been answered, so that any backend's reply over UDP may have been dropped.
    pub(super) fn shows_lost_fragments(&self) -> bool {
        self.0
            .iter()
            .any(|logged| logged.is_speculative && logged.response == Response::Answered)
    }

    /// What came of the latest attempt to this backend over TCP.
    pub(super) fn over_tcp(&self, backend: BackendKey) -> Option<Response> {
        let over_tcp = self
            .0
            .iter()
            .rfind(|logged| logged.backend == backend && logged.protocol == UpstreamProtocol::Tcp);
        over_tcp.map(|logged| logged.response)
    }

    /// The first backend, if it was asked only over TCP and has not answered there.
    pub(super) fn skipped_udp(&self) -> Option<BackendKey> {
        let first = self.0.first()?;
        let is_unanswered = matches!(
            first.response,
            Response::Pending(_) | Response::Failed | Response::Discarded | Response::NotSent
        );
        let is_only_over_tcp =
            first.protocol == UpstreamProtocol::Tcp && self.count_to(first.backend) == 1;
        if is_only_over_tcp && is_unanswered {
            Some(first.backend)
        } else {
            None
        }
    }

    pub(super) fn pending(&self) -> impl Iterator<Item = AttemptKey> + Clone {
        self.0.iter().filter_map(|logged| match logged.response {
            Response::Pending(attempt) => Some(attempt),
            _ => None,
        })
    }

    /// The backends that denied the name, each once.
    pub fn deniers(&self) -> impl Iterator<Item = BackendKey> {
        let denials = self
            .0
            .iter()
            .filter(|logged| logged.response == Response::Denied)
            .map(|logged| logged.backend);
        let all = denials.clone();
        let firsts = denials
            .enumerate()
            .filter(move |&(index, backend)| !all.clone().take(index).any(|it| it == backend));
        firsts.map(|(_, backend)| backend)
    }

    pub(super) fn push(
        &mut self,
        backend: BackendKey,
        protocol: UpstreamProtocol,
        attempt: AttemptKey,
    ) {
        self.0.push(LoggedAttempt {
            backend,
            protocol,
            response: Response::Pending(attempt),
            is_speculative: false,
        });
    }

    pub(super) fn record(&mut self, attempt: AttemptKey, response: Response) {
        if let Some(logged) = self
            .0
            .iter_mut()
            .find(|logged| logged.response == Response::Pending(attempt))
        {
            logged.response = match response {
                Response::Failed if logged.is_speculative => Response::Discarded,
                _ => response,
            };
        }
    }

    /// As if the attempt had never been made.
    pub(super) fn forget(&mut self, attempt: AttemptKey) {
        self.0
            .retain(|logged| logged.response != Response::Pending(attempt));
    }

    pub(super) fn pop(&mut self) -> Option<(BackendKey, Response)> {
        self.0.pop().map(|logged| (logged.backend, logged.response))
    }
}
