//! The one model of a backend. Nothing here sends, waits or reads a clock.
//!
//! A health round yields an [`Observation`]. The backend's [`Machine`] turns those into its [`Health`], with the
//! [`Diagnosis`] that explains it. The zone's [`BackendSet`] compares its backends and adds what discovery and the
//! operator say. The result is a [`BackendReport`], which readiness and every report show unchanged, and of which the
//! workers get the [`Verdict`].

mod freshness;
mod machine;
mod observation;
mod set;
mod state;
#[cfg(test)]
mod tests;

pub use machine::{Machine, Peers, Thresholds};
pub use observation::{ApiObservation, Comparison, Contact, Observation, Reading, Round};
pub use set::{BackendSet, DatacenterRule, Listing};
pub use state::{BackendOrigin, BackendReport, BackendState, Cause, Diagnosis, Health, Verdict};
