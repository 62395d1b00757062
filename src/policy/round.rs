//! A health round that a worker asks for, because a query's fate depends on the verdict.

use std::{net::SocketAddr, time::Instant};

use super::DomainName;

/// Asks for a whole health round of one backend, now.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RoundRequest {
    pub zone: DomainName,
    pub backend: SocketAddr,
    /// The worker found the backend's port closed, so the backend was away whatever the round finds.
    pub port_closed: bool,
}

/// A worker gets the result after the policy that holds the round's verdict.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RoundResult {
    pub zone: DomainName,
    pub backend: SocketAddr,
    /// The round says nothing about what the backend did after this time.
    pub started: Instant,
    /// Every probe name resolved, and the backend is not replaying its log.
    pub passed: bool,
}
