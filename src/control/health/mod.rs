//! Which backends each zone has, and what state they are in.

mod report;

pub use report::{BackendReport, Origin, ZoneReport};
