//! What an agent is, and how much of its catalog the gateway can see.

use std::{net::IpAddr, time::Duration};

use super::report::Obstacle;
use crate::{
    consul::{ApiError, Client, Version},
    host::LocalAddresses,
};

/// Nothing waits on these reads, so they can outlast a busy server.
const TIMEOUT: Duration = Duration::from_secs(3);
/// From here on, a reply says when ACLs have hidden part of it.
const REPORTS_FILTERING: Version = (1, 11);
/// From here on, DNS can have a token of its own. Before, it has the rights of a request without one.
const HAS_DNS_TOKEN: Version = (1, 17);

/// An agent that can be watched: a server whose DNS reads its own copy of the catalog.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Server {
    pub datacenter: String,
    pub is_leader: bool,
    advertised: IpAddr,
    acls_disabled: bool,
}

impl Server {
    /// Identifies the agent whose DNS is at `ip`. It needs no rights, though `agent:read` lets it be surer.
    pub async fn identify(agent: &Client, ip: IpAddr) -> Result<Self, Obstacle> {
        let (advertised, datacenter, acls_disabled) = match agent.description(TIMEOUT).await {
            Ok(own) if !own.is_server => return Err(Obstacle::NotAServer),
            Ok(own) if own.dns_uses_cache => return Err(Obstacle::AgentCache),
            Ok(own) => (own.advertised, own.datacenter, own.acls_disabled),
            Err(ApiError::Denied(_)) => {
                let voters: Vec<_> = agent
                    .voters(TIMEOUT)
                    .await?
                    .iter()
                    .map(|voter| voter.ip())
                    .collect();
                let local = LocalAddresses::read().unwrap_or_default();
                let advertised = voter_at(ip, &voters, &local).ok_or(Obstacle::NotAServer)?;
                let datacenter = agent.datacenters(TIMEOUT).await?.into_iter().next();
                (advertised, datacenter.ok_or(Obstacle::NotAServer)?, false)
            }
            Err(error) => return Err(error.into()),
        };
        let mut server = Self {
            datacenter,
            is_leader: false,
            advertised,
            acls_disabled,
        };
        server.refresh(agent).await?;
        Ok(server)
    }

    pub async fn refresh(&mut self, agent: &Client) -> Result<(), ApiError> {
        self.is_leader = agent
            .leader(TIMEOUT)
            .await?
            .is_some_and(|leader| leader.ip() == self.advertised);
        Ok(())
    }

    /// A client that sees every check that DNS sees, or is told when it does not.
    ///
    /// ACLs hide checks from a list without a word. Only with such a client does an unchanged list prove anything.
    pub async fn check_reader(&self, agent: &Client) -> Result<Option<Client>, ApiError> {
        if self.acls_disabled {
            return Ok(Some(agent.clone()));
        }
        let anonymous = agent.without_token();
        if all_servers(&anonymous, |version| version < HAS_DNS_TOKEN).await? {
            return Ok(Some(anonymous));
        }
        // Consul tells only a request with a token what was filtered.
        let is_told =
            agent.has_token() && all_servers(agent, |version| version >= REPORTS_FILTERING).await?;
        Ok(is_told.then(|| agent.clone()))
    }
}

/// False also when `client` sees no server, or one whose version is unknown.
async fn all_servers(client: &Client, test: impl Fn(Version) -> bool) -> Result<bool, ApiError> {
    match client.server_versions(TIMEOUT).await {
        Ok(versions) => Ok(!versions.is_empty()
            && versions
                .into_iter()
                .all(|version| version.is_some_and(&test))),
        Err(ApiError::Denied(_)) => Ok(false),
        Err(error) => Err(error),
    }
}

/// The voter that a backend is. A loopback address stands for this host's own server.
fn voter_at(ip: IpAddr, voters: &[IpAddr], local: &LocalAddresses) -> Option<IpAddr> {
    let is_own =
        |voter: &IpAddr| ip.is_loopback() && !voter.is_loopback() && local.contains(*voter);
    voters
        .iter()
        .copied()
        .find(|voter| *voter == ip)
        .or_else(|| voters.iter().copied().find(is_own))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loopback_backend_is_a_server_only_on_a_servers_host() {
        let ip = |text: &str| text.parse::<IpAddr>().unwrap();
        let voters = [ip("10.0.0.1"), ip("10.0.0.2")];
        let host = |own: &str| LocalAddresses::from_iter([ip(own).into()]);
        assert_eq!(
            voter_at(ip("127.0.0.1"), &voters, &host("10.0.0.2")),
            Some(voters[1])
        );
        assert_eq!(voter_at(ip("127.0.0.1"), &voters, &host("10.0.0.9")), None);
        assert_eq!(
            voter_at(ip("10.0.0.1"), &voters, &host("10.0.0.2")),
            Some(voters[0])
        );
        assert_eq!(voter_at(ip("10.0.0.9"), &voters, &host("10.0.0.2")), None);
    }
}
