use serde::{Deserialize, Serialize};
use tracing::info;

use crate::control::logging::AUDIT;

/// What a command did, in lines for the operator and the log.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Receipt {
    pub done: Vec<String>,
    pub warnings: Vec<String>,
}

impl Receipt {
    pub fn of(done: String) -> Self {
        Self {
            done: vec![done],
            warnings: Vec::new(),
        }
    }

    pub fn log(&self, uid: u32) {
        self.done
            .iter()
            .for_each(|line| info!(target: AUDIT, uid, "{line}"));
    }
}
