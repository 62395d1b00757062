//! The one model of a backend. Nothing here sends, waits or reads a clock.

mod state;

pub use state::{Health, Verdict};
