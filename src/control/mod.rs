//! Probes, reload, and the one policy snapshot.

mod gateway;
pub mod health;

pub use gateway::{Gateway, Lifecycle, Readiness, Reload, ReloadRequest};
