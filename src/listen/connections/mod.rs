//! Client connections over TCP, TLS and HTTP: their caps, their memory, and their turn to write.

mod connection;
mod limiter;
mod memory;
mod permit;
mod socket;
mod table;
mod turns;

pub use self::{
    limiter::Limiter,
    memory::{Charge, StreamMemory},
    permit::Permit,
    socket::{ClientSocket, local_address},
    table::Caps,
    turns::turn_for_large_write,
};
