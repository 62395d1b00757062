//! Starting, reloading and stopping, without systemd.

#[path = "../support/mod.rs"]
mod support;

mod draining;
mod host_limits;
mod own_files;
mod reloading;
mod saved_answers;
mod starting;
