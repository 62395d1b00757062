//! Reads and edits DNS messages in place.

mod name;

pub use name::{labels, suffixes};
