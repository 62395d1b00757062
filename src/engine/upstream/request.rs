//! What a flight and upstream say to each other.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use super::attempt::{AttemptLog, UpstreamProtocol};
use crate::{
    backend::Health,
    engine::{
        keys::{BackendKey, FlightKey},
        query::Lookup,
        zone::{NameGroup, WorkerZone},
    },
};

/// A flight, as upstream needs to know it.
pub(in crate::engine) struct FlightRequest {
    pub flight: FlightKey,
    pub lookup: Lookup,
    pub group: NameGroup,
    pub started: Instant,
    pub deadline: Instant,
    /// The deadline, or the earlier one of a client that came by way of another zone.
    pub wanted_by: Instant,
    pub attempts: AttemptLog,
}

impl FlightRequest {
    /// The name's group, if a backend may have to ask another datacenter for it.
    pub(super) fn remote_group(&self, zone: &WorkerZone) -> Option<NameGroup> {
        let name = self.lookup.question.name();
        let may_be_remote =
            self.group != NameGroup::LOCAL_SERVICES && zone.rules().may_be_remote(name);
        if may_be_remote {
            Some(self.group)
        } else {
            None
        }
    }
}

/// The attempt that a flight wants next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::engine) enum Ask {
    First,
    /// The flight's attempts are late. With `worst`, no backend that is trusted less will do.
    Hedge {
        worst: Option<Health>,
    },
    /// The flight's attempts have all failed.
    Retry {
        worst: Option<Health>,
    },
    /// An attempt that is already pending may serve. A `free` one needs no budget.
    SecondOpinion {
        worst: Health,
        free: bool,
    },
    /// Every backend that is no worse, and that has not been asked. This needs no budget.
    EveryOpinion {
        worst: Health,
    },
    /// The same backend once more.
    Again(BackendKey, UpstreamProtocol),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::engine) struct Sent {
    /// When the attempt's answer will be late.
    pub late_after: Duration,
    /// The backend is one that is asked only for want of a better.
    pub to_avoided: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::engine) enum NotSent {
    /// The zone has no backends, or none in its datacenter.
    EmptyZone,
    /// No backend is left that fits and has room.
    NoBackend,
    /// A backend that must be asked is at its cap.
    NoRoom,
    NoBudget,
    /// The question has hung for so long that more attempts could only keep a forwarding loop alive.
    Hung,
}

/// Who gave an answer, and when it was asked.
#[derive(Debug, Clone, Copy)]
pub(in crate::engine) struct Origin {
    pub backend: SocketAddr,
    /// An answer's age counts from here, since its reply may have waited anywhere on the way.
    pub sent: Instant,
    /// The worse of the backend's health at the send and at the reply.
    pub health: Health,
}

/// The attempt that an answer came from.
#[derive(Debug, Clone, Copy)]
pub(in crate::engine) struct Responder {
    pub backend: BackendKey,
    pub origin: Origin,
    pub protocol: UpstreamProtocol,
}

/// Whether a flight could still hear from a backend that is trusted more than the one that answered.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::engine) enum Better {
    None,
    Awaited,
    Unasked,
}

/// Whose fault it is that a query could not be sent, or its reply not read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Culprit {
    /// The backend's port is closed, or there is no way to it.
    Backend,
    /// This host has run out of something, or its firewall dropped the query.
    Host,
}
