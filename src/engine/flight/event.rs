//! What can happen to a flight, and what it can decide.

use super::denial::Evidence;
use crate::{
    engine::{
        keys::BackendKey,
        outbox::Outcome,
        upstream::{Ask, Better, NotSent, Responder, Sent},
    },
    wire::{Answer, OwnedAnswer},
};

pub(in crate::engine) enum Event<'a> {
    /// There is a backend to believe, or every backend has a verdict.
    Start,
    /// No backend is good, and some have yet to be probed.
    StartWithoutVerdicts,
    /// Another flight must first find out whether its name is a datacenter's.
    AwaitDatacenter,
    /// The flight that checked the datacenter has ended.
    DatacenterChecked,
    /// The time that [`super::Flight::due`] gave has come.
    Timer,
    /// What came of a [`Step::Ask`].
    Asked(Ask, Result<Sent, NotSent>),
    /// A whole answer that is no denial.
    Answer(Answer<'a>, Responder, Better),
    /// An answer over UDP that lacks records, or may.
    PartialAnswer(Answer<'a>, Responder),
    /// A good backend's answer over UDP that is worth asking for over TCP, but stands if that fails.
    ProbablyWholeAnswer(Answer<'a>, Responder),
    /// The backend says that the name does not exist.
    Denial(Answer<'a>, Responder, Evidence),
    /// An error or a closed port.
    AttemptFailed,
    /// The round of a [`Step::AwaitRound`] is over.
    RoundFinished { passed: bool },
}

pub(in crate::engine) enum Step<'a> {
    /// Until the next event, or [`super::Flight::due`].
    Wait,
    Ask(Ask),
    /// Have the backend's health checked, and wait.
    AwaitRound(BackendKey),
    /// Give the waiting clients the last good answer, if there is one, and go on.
    StopWaiting,
    /// A backend's answer has won, and ends the flight.
    Won(Resolution<'a>),
    /// The flight ends with the last good answer, else with the last resort, else with SERVFAIL.
    Fail(Outcome, Option<Box<Resolution<'static>>>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::engine) enum Confidence {
    Believed,
    /// An NXDOMAIN that got no second opinion. It is relayed, but not reused.
    Unconfirmed,
    /// Better than SERVFAIL and worse than the last good answer: a partial answer, or a dubious one.
    LastResort,
}

enum Bytes<'a> {
    Borrowed(Answer<'a>),
    Owned(OwnedAnswer),
}

/// An answer for a flight's clients.
pub(in crate::engine) struct Resolution<'a> {
    bytes: Bytes<'a>,
    pub source: Responder,
    pub confidence: Confidence,
}

impl<'a> Resolution<'a> {
    pub(super) fn new(answer: Answer<'a>, source: Responder, confidence: Confidence) -> Self {
        Self {
            bytes: Bytes::Borrowed(answer),
            source,
            confidence,
        }
    }

    /// A resolution that outlives the datagram in which its answer came.
    pub(super) fn held(
        answer: OwnedAnswer,
        source: Responder,
        confidence: Confidence,
    ) -> Box<Resolution<'static>> {
        Box::new(Resolution {
            bytes: Bytes::Owned(answer),
            source,
            confidence,
        })
    }

    pub fn answer(&self) -> Answer<'_> {
        match &self.bytes {
            Bytes::Borrowed(answer) => *answer,
            Bytes::Owned(answer) => answer.view(),
        }
    }
}
