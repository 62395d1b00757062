//! Probes, reload, and the one policy snapshot.

pub mod connections;
pub mod discovery;
mod gateway;
pub mod health;
pub mod listening;
pub mod logging;
pub mod operator;
pub mod refresh;
pub mod reload;
pub mod saved_answers;
pub mod snapshot;
mod socket;
mod tuning;
pub mod watch;

pub use gateway::{Gateway, Lifecycle, Reload, ReloadRequest};
