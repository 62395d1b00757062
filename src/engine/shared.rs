use std::{sync::Arc, time::Instant};

use rand::{RngExt, rngs::StdRng};

use super::{
    admit::SharedAdmission,
    store::{NameHasher, Shards},
    upstream::HungQuestions,
};

/// What all the engines of a process have in common.
pub struct Shared {
    pub(super) admission: Arc<SharedAdmission>,
    pub(super) answers: Arc<Shards>,
    pub(super) hung: Arc<HungQuestions>,
    pub(super) hasher: NameHasher,
}

impl Shared {
    pub fn new(now: Instant, rng: &mut StdRng) -> Self {
        Self {
            admission: SharedAdmission::new(now, rng),
            answers: Arc::new(Shards::new(now)),
            hung: Arc::new(HungQuestions::new(now)),
            hasher: NameHasher::new(rng.random()),
        }
    }
}
