//! What operators see. A [`Snapshot`] reads the running gateway once, and the [`status`] document, the [`metrics`] and
//! `trace` are views of it. `top` and `doctor` read the status. Whatever is wrong is told as a [`Finding`].

pub mod certificates;
mod finding;
pub mod metrics;
pub mod readiness;
pub mod services;
mod snapshot;
pub mod status;

pub use finding::{Finding, Severity};
pub use snapshot::{HostStatus, OperationStatus, Snapshot};

/// An rcode as one of a fixed set of words, fit for a metric label.
fn rcode_name(rcode: u16) -> &'static str {
    crate::text::known_rcode(rcode).unwrap_or("other")
}
