//! The control thread's work, which is all that is not a query.
//!
//! [`health`] and [`discovery`] find out about the backends, and [`operator`] holds what commands have changed. The
//! daemon joins those with the configuration into the [`worker_policy`]. [`watch`], [`refresh`] and
//! [`saved_answers`] look after the stored answers. [`Gateway`] is the view of it all that the admin routes get.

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
pub mod watch;
pub mod worker_policy;

pub use gateway::{Gateway, Lifecycle, Reload, ReloadRequest};
