use std::{net::SocketAddr, time::Instant};

use crate::backend::Health;

/// Who gave an answer, and when it was asked.
#[derive(Debug, Clone, Copy)]
pub(in crate::engine) struct Origin {
    pub backend: SocketAddr,
    /// An answer's age counts from here, since its reply may have waited anywhere on the way.
    pub sent: Instant,
    /// The worse of the backend's health at the send and at the reply.
    pub health: Health,
}
