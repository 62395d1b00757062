//! What several parts of the gateway do with sockets.

pub mod coalesce;
pub mod exchange;
pub mod loops;
