//! Probes, reload, and the one policy snapshot.

pub mod certificates;
pub mod connections;
mod gateway;
pub mod health;
pub mod listening;
pub mod logging;
pub mod operations;
pub mod operator;
pub mod readiness;
pub mod refresh;
pub mod reload;
pub mod saved_answers;
pub mod services;
pub mod snapshot;
mod socket;
mod tuning;
pub mod watch;

pub use gateway::{Gateway, Lifecycle, Readiness, Reload, ReloadRequest};
