//! A flight's steps, one event at a time.

use std::time::{Duration, Instant};

use slotmap::KeyData;

use super::{
    denial::Evidence,
    event::{Confidence, Event, Step},
    step::{Flight, Purpose},
};
use crate::{
    backend::Health,
    config::Config,
    control::worker_policy,
    engine::{
        query::Lookup,
        upstream::{
            Ask, AttemptLog, Better, FlightRequest, NotSent, Origin, Responder, UpstreamProtocol,
        },
        zone::NameGroup,
    },
    wire::{self, Answer, Question, Trail},
};

const NAME: &[u8] = b"\x03web\x07service\x06consul\0";
const DENIAL: Evidence = Evidence {
    is_credible: true,
    is_seconded: false,
    lately_agreed: false,
    ends_stored: false,
    is_outdated: false,
};

fn flight(now: Instant) -> Flight {
    let (question, trail) = (Question::new(NAME, 1), Trail::default());
    let lookup = Lookup {
        question,
        zone: Default::default(),
        key: Default::default(),
        trail,
        known: Default::default(),
    };
    let (group, deadline) = (NameGroup::of(NAME, b"\0"), now + Duration::from_secs(2));
    let request = FlightRequest {
        flight: Default::default(),
        lookup,
        group,
        started: now,
        deadline,
        wanted_by: deadline,
        attempts: AttemptLog::default(),
    };
    Flight::new(
        request,
        Purpose::Query,
        &worker_policy::build(&Config::default(), &[]).zones[0],
    )
}

fn source(backend: u64, health: Health, sent: Instant) -> Responder {
    let origin = Origin {
        backend: ([127, 0, 0, 1], 8600).into(),
        sent,
        health,
    };
    Responder {
        backend: KeyData::from_ffi(backend).into(),
        origin,
        protocol: UpstreamProtocol::Udp,
    }
}

/// The step takes an NXDOMAIN from the event's kind, so one answer serves for all.
fn answer(buffer: &mut Vec<u8>) -> Answer<'_> {
    wire::compose(
        buffer,
        &Question::new(NAME, 1),
        1,
        0,
        &[[10, 0, 0, 1].into()],
    )
    .unwrap()
}

#[test]
fn records_win_unless_their_backend_may_be_replaying() {
    let (now, mut buffer) = (Instant::now(), Vec::new());
    let answer = answer(&mut buffer);
    let step = |health| {
        flight(now).step(
            Event::Answer(answer, source(1, health, now), Better::None),
            now,
        )
    };
    for health in [Health::Good, Health::Stale, Health::Wrong] {
        assert!(
            matches!(step(health), Step::Won(won) if won.confidence == Confidence::Believed),
            "{health:?}"
        );
    }
    for health in [Health::Returning, Health::Silent] {
        assert!(
            matches!(step(health), Step::Fail(_, Some(held)) if held.confidence == Confidence::LastResort)
        );
    }
}

#[test]
fn a_denial_that_ends_a_stored_answer_takes_every_opinion_a_round_and_a_second_denial() {
    let (start, mut buffer) = (Instant::now(), Vec::new());
    let (answer, later) = (answer(&mut buffer), start + Duration::from_millis(5));
    for passed in [true, false] {
        let mut flight = flight(start);
        let denial = |backend, is_seconded, sent| {
            let evidence = Evidence {
                is_seconded,
                ends_stored: true,
                ..DENIAL
            };
            Event::Denial(answer, source(backend, Health::Good, sent), evidence)
        };
        let ask = Ask::EveryOpinion {
            worst: Health::Good,
        };
        for (backend, is_seconded) in [(1, false), (2, true), (3, true)] {
            let step = flight.step(denial(backend, is_seconded, start), start);
            assert!(matches!(step, Step::Ask(asked) if asked == ask));
        }
        let step = flight.step(Event::Asked(ask, Err(NotSent::NoBackend)), start);
        assert!(matches!(step, Step::AwaitRound(_)));
        let after_round = flight.step(Event::RoundFinished { passed }, later);
        if passed {
            assert!(matches!(after_round, Step::Ask(Ask::Again(..))));
            assert!(matches!(
                flight.step(denial(1, true, later), later),
                Step::Won(_)
            ));
        } else {
            assert!(matches!(after_round, Step::Ask(Ask::Retry { .. })));
        }
    }
}

#[test]
fn a_denial_from_a_backend_that_is_not_usable_or_is_outdated_is_discarded() {
    let (now, mut buffer) = (Instant::now(), Vec::new());
    let answer = answer(&mut buffer);
    let outdated = Evidence {
        ends_stored: true,
        is_outdated: true,
        ..DENIAL
    };
    for (health, evidence) in [
        (Health::Wrong, DENIAL),
        (Health::Silent, DENIAL),
        (Health::Stale, outdated),
    ] {
        let step = flight(now).step(Event::Denial(answer, source(1, health, now), evidence), now);
        assert!(
            matches!(step, Step::Ask(Ask::Retry { worst: None })),
            "{health:?}"
        );
    }
}
