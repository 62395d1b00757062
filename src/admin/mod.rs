//! The read-only HTTP routes and the control socket.

pub mod socket;
pub mod status;
