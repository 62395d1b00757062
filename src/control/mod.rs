//! Probes, reload, and the one policy snapshot.

pub mod config_files;
pub mod credential_files;
pub mod discovery;
mod gateway;
pub mod health;
pub mod hidden_services;
pub mod logging;
pub mod operator;
pub mod refresh;
pub mod reload;
pub mod saved_answers;
pub mod snapshot;
pub mod watch;

pub use gateway::{Gateway, Lifecycle, Reload, ReloadRequest};
