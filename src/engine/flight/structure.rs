//! Which of the names that Consul denies have names below them, and so must get NODATA (RFC 8020).
//!
//! `service.consul` always has. `east.consul` has if `east` is a datacenter, and `web.consul`, which a search list
//! makes of `web`, must stay NXDOMAIN: NODATA would end musl's search. The datacenter's servers tell the two apart.

use std::{
    hash::BuildHasher,
    time::{Duration, Instant},
};

use foldhash::quality::FixedState;

use crate::{
    engine::{flight::recent::Recent, outbox::Outcome, zone::WorkerZone},
    policy::consul_name,
    wire::{self, Answer, Question, rcode, rtype},
};

/// Datacenters seldom go, and one that cannot be reached looks like none.
const REAL_MEMORY: Duration = Duration::from_hours(1);
/// Consul 1.7 logs each question about an unknown datacenter, and its SERVFAIL costs a retry at every backend.
const UNREAL_MEMORY: Duration = Duration::from_secs(30);
const SERVERS: &[u8] = b"\x06consul\x07service";

enum Structure<'a> {
    Leaf,
    HasNamesBelow,
    IfDatacenter(&'a [u8]),
}

/// Names the label that a check is about.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::engine) struct LabelKey(u64);

/// When labels were last found to be datacenters or not. The two are kept apart, so that junk pushes out only junk.
#[derive(Default)]
pub(in crate::engine) struct Datacenters {
    real: Recent<Instant>,
    unreal: Recent<Instant>,
}

impl Datacenters {
    /// Whether Consul's NXDOMAIN for this name hides names below it, as far as is known.
    pub fn has_names_below(&self, name: &[u8], zone: &WorkerZone) -> bool {
        match structure(name, zone) {
            Structure::Leaf => false,
            Structure::HasNamesBelow => true,
            Structure::IfDatacenter(label) => self.real.get(key(label, zone).0).is_some(),
        }
    }

    /// The question that must be asked before this name is, if any.
    pub fn check_for(
        &mut self,
        name: &[u8],
        zone: &WorkerZone,
        now: Instant,
    ) -> Option<(LabelKey, Question)> {
        let Structure::IfDatacenter(label) = structure(name, zone) else {
            return None;
        };
        let key = key(label, zone);
        let is_real = self
            .real
            .get(key.0)
            .is_some_and(|at| now < at + REAL_MEMORY);
        let is_unreal = self.unreal.get(key.0).is_some_and(|at| {
            now < at + UNREAL_MEMORY && zone.responsiveness.improved() <= Some(at)
        });
        if is_real || is_unreal {
            return None;
        }
        let domain = consul_name::domain(zone.rules().name.wire())?;
        let servers = [SERVERS, &[label.len() as u8], label, domain].concat();
        if servers.len() > wire::MAX_NAME_LEN {
            return None;
        }
        Some((key, Question::new(&servers, rtype::A)))
    }

    pub fn checked(
        &mut self,
        LabelKey(key): LabelKey,
        result: Result<Answer<'_>, Outcome>,
        now: Instant,
    ) {
        let is_real = match result {
            Ok(answer) => answer.shape.rcode == rcode::NOERROR,
            // Newer versions of Consul say NXDOMAIN for an unknown datacenter, and 1.7 says SERVFAIL.
            Err(Outcome::BackendError) => false,
            Err(_) => return,
        };
        let (right, wrong) = if is_real {
            (&mut self.real, &mut self.unreal)
        } else {
            (&mut self.unreal, &mut self.real)
        };
        right.insert(key, now);
        wrong.remove(key);
    }
}

fn key(label: &[u8], zone: &WorkerZone) -> LabelKey {
    LabelKey(FixedState::with_seed(zone.identity()).hash_one(label))
}

fn structure<'a>(name: &'a [u8], zone: &WorkerZone) -> Structure<'a> {
    // Most names are ruled out without being parsed.
    let is_service = name.get(1) != Some(&b'_') && wire::labels(name).nth(1) == Some(b"service");
    let apex = zone.rules().name.wire();
    if is_service || consul_name::domain(apex).is_none() {
        return Structure::Leaf;
    }
    let name = match zone.rules().consul_name(name) {
        Some(name) if name.is_structural() => name,
        _ => return Structure::Leaf,
    };
    // The operator vouches for a datacenter in the zone's own name.
    let configured = zone
        .rules()
        .consul_name(apex)
        .and_then(|apex| apex.datacenter());
    match name.datacenter() {
        Some(label) if Some(label) != configured => Structure::IfDatacenter(label),
        _ => Structure::HasNamesBelow,
    }
}
