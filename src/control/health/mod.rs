//! Which backends each zone has, and what state they are in.
//!
//! A zone's [`roster`] holds the facts. Tasks feed it: one [`examine`]s each backend, one follows each of the
//! [`hosts`], and one follows the [`catalog`]. The [`monitor`] publishes what it then says.

mod catalog;
mod diagnose;
mod election;
mod examine;
mod finding;
mod freshness;
mod hosts;
mod journal;
mod monitor;
mod plan;
mod probe;
mod report;
mod roster;
mod survey;
mod tracker;

pub use monitor::Monitor;
pub use plan::{Plan, prepare};
pub use probe::Probe;
pub use report::{BackendReport, Origin, ZoneReport};
pub use survey::survey;
