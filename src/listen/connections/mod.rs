//! Client connections over TCP, TLS and HTTP: their caps, their memory, and their turn to write.
//!
//! A [`Limiter`] accepts each connection and gives it a [`Permit`], through which the task that serves the client
//! learns when to end. A connection that is *closing* answers what it has read, and then closes. One that is
//! *aborted* is dropped at once, because its descriptor or its memory is needed.

mod connection;
mod limiter;
mod memory;
mod permit;
mod socket;
mod table;
mod turns;

pub(super) use self::table::Caps;
pub use self::{
    limiter::Limiter,
    memory::{Charge, StreamMemory},
    permit::Permit,
    socket::{ClientSocket, local_address},
    turns::turn_for_large_write,
};
