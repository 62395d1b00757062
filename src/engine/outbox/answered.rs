//! A sample of who was answered lately, and for which names, so that a reload can tell whom it shuts out.
//!
//! One half has a slot for each client and zone, and the other for each name. So neither a busy client nor a flood of
//! names pushes the rest out.

use std::{
    hash::BuildHasher,
    net::IpAddr,
    time::{Duration, Instant},
};

use foldhash::fast::RandomState;

use crate::wire::NameBytes;

const SLOTS_IN_A_HALF: usize = 256;
/// A slot is written at most this often, so that most queries only read it.
const HELD_FOR: Duration = Duration::from_secs(1);
const REMEMBERED_FOR: Duration = Duration::from_hours(1);

#[derive(Debug, Clone)]
pub struct AnsweredQuery {
    pub client: IpAddr,
    /// In wire form and lower case.
    pub name: NameBytes,
    pub qtype: u16,
    /// The query's slot is not written again before this.
    held_until: Instant,
}

#[derive(Debug)]
pub struct AnsweredSample {
    hasher: RandomState,
    slots: Box<[Option<AnsweredQuery>]>,
}

impl Default for AnsweredSample {
    fn default() -> Self {
        Self {
            hasher: RandomState::default(),
            slots: vec![None; 2 * SLOTS_IN_A_HALF].into(),
        }
    }
}

impl AnsweredSample {
    pub(super) fn note(
        &mut self,
        client: IpAddr,
        zone: &str,
        name: &[u8],
        qtype: u16,
        now: Instant,
    ) {
        let by_client = self.hasher.hash_one((client, zone)) as usize % SLOTS_IN_A_HALF;
        let by_name = self.hasher.hash_one(name) as usize % SLOTS_IN_A_HALF;
        for index in [by_client, SLOTS_IN_A_HALF + by_name] {
            let slot = &mut self.slots[index];
            if slot.as_ref().is_none_or(|held| now > held.held_until) {
                *slot = Some(AnsweredQuery {
                    client: client.to_canonical(),
                    name: name.iter().map(u8::to_ascii_lowercase).collect(),
                    qtype,
                    held_until: now + HELD_FOR,
                });
            }
        }
    }

    pub fn recent(&self, now: Instant) -> Vec<AnsweredQuery> {
        let held = self.slots.iter().flatten();
        held.filter(|query| now < query.held_until + REMEMBERED_FOR)
            .cloned()
            .collect()
    }
}
