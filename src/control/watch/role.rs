//! Whether an agent can be watched: it must be a server whose DNS reads its own copy of the catalog.
//!
//! The agent itself is asked, each time that its watches start. What the zone knows of it would not do: a list of
//! servers may be a saved one, and the agent may have restarted with other settings since its last health round.

use std::{
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use super::report::Obstacle;
use crate::{
    consul::{AgentClient, ApiError},
    control::discovery::is_same_host,
    host::LocalAddresses,
};

/// Nothing waits on these reads, so they can outlast a busy server.
const TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct ServerRole {
    client: AgentClient,
    /// The address of the agent's DNS.
    ip: IpAddr,
    /// The agent logs each refused read of its role as an error, so a refused read is not repeated.
    lacks_agent_read: Arc<AtomicBool>,
}

impl ServerRole {
    pub fn new(client: AgentClient, ip: IpAddr) -> Self {
        Self {
            client,
            ip,
            lacks_agent_read: Arc::default(),
        }
    }

    /// The check needs no rights, though only with `agent:read` does it rule out `use_cache`.
    pub async fn datacenter_if_fit(&self) -> Result<String, Obstacle> {
        if !self.lacks_agent_read.load(Relaxed) {
            match self.client.role(TIMEOUT).await {
                Ok(own) if !own.is_server() => return Err(Obstacle::NotAServer),
                Ok(own) if own.dns_uses_cache() => return Err(Obstacle::AgentCache),
                Ok(own) => return Ok(own.datacenter().to_owned()),
                Err(ApiError::Denied(_)) => self.lacks_agent_read.store(true, Relaxed),
                Err(error) => return Err(error.into()),
            }
        }
        let peers = self.client.peers(TIMEOUT).await?;
        let local = LocalAddresses::read().unwrap_or_default();
        if !peers
            .iter()
            .any(|peer| is_same_host(self.ip, peer.ip(), &local))
        {
            return Err(Obstacle::NotAServer);
        }
        let nearest_first = self.client.datacenters(TIMEOUT).await?;
        nearest_first.into_iter().next().ok_or(Obstacle::NotAServer)
    }
}
