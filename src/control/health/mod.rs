//! Which backends each zone has, and what state they are in.

mod finding;
mod monitor;
mod plan;
mod probe;
mod report;
mod tracker;

pub use monitor::{Monitor, survey};
pub use plan::{Plan, prepare};
pub use probe::Probe;
pub use report::{BackendReport, Origin, ZoneReport};
