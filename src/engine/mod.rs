//! Every decision about a query.

mod outcome;
mod stats;

pub use outcome::{Outcome, QueryEvent, Transport};
pub use stats::*;
