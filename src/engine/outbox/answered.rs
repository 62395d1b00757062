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
}

#[derive(Debug)]
pub struct AnsweredSample {
    hasher: RandomState,
    slots: Box<[Option<AnsweredQuery>]>,
    /// When each slot may be written again. Every query reads two of these, so they lie close together.
    held_until: Box<[Option<Instant>]>,
}

impl Default for AnsweredSample {
    fn default() -> Self {
        Self {
            hasher: RandomState::default(),
            slots: vec![None; 2 * SLOTS_IN_A_HALF].into(),
            held_until: vec![None; 2 * SLOTS_IN_A_HALF].into(),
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
            if Some(now) > self.held_until[index] {
                self.held_until[index] = Some(now + HELD_FOR);
                self.slots[index] = Some(AnsweredQuery {
                    client: client.to_canonical(),
                    name: name.iter().map(u8::to_ascii_lowercase).collect(),
                    qtype,
                });
            }
        }
    }

    pub fn recent(&self, now: Instant) -> Vec<AnsweredQuery> {
        let mut recent = Vec::new();
        for (slot, held_until) in self.slots.iter().zip(&self.held_until) {
            if held_until.is_some_and(|until| now < until + REMEMBERED_FOR) {
                recent.extend(slot.clone());
            }
        }
        recent
    }
}
