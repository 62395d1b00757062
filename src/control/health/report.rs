//! What is known of a zone, and the one way to choose which of its agents to ask.

use std::sync::Arc;

use crate::{
    backend::{BackendReport, Cause},
    consul::{AgentClient, Standing},
    control::discovery::DatacenterReport,
    policy::DomainName,
};

/// How many agents are asked besides the configured one. Each agent that hangs adds its timeout to a read.
const MAX_OTHER_AGENTS: usize = 2;

/// One for each configured zone, in their order.
pub type ZoneReports = Arc<Vec<ZoneReport>>;

#[derive(Clone)]
pub struct ZoneReport {
    pub name: DomainName,
    /// The configured backends in their order, then the discovered ones.
    pub backends: Vec<BackendReport>,
    /// The datacenter that the backends are in, if that is known.
    pub datacenter: Option<String>,
    /// Trouble that is no one backend's: a name that does not resolve, a skipped address, a damaged saved list.
    pub notes: Vec<String>,
    /// What is worth knowing but needs nobody's attention, and so raises no alert.
    pub quiet_notes: Vec<String>,
    /// The federation's other datacenters. Each that is slow or cannot be reached also has a note.
    pub datacenters: Vec<DatacenterReport>,
    /// The configured agent, if the zone uses Consul's API.
    pub api: Option<AgentClient>,
}

impl ZoneReport {
    pub fn usable_backends(&self) -> usize {
        let backends = self.backends.iter();
        backends
            .filter(|backend| backend.health.is_usable())
            .count()
    }

    /// Whether the zone's API is only implied, and no backend has turned out to have one.
    pub fn lacks_implied_api(&self) -> bool {
        self.api.as_ref().is_some_and(AgentClient::is_implied)
            && !self.backends.iter().any(|backend| backend.api_answers)
    }

    /// The agents to ask about the cluster, to be tried in this order: the configured one and the best of the others.
    ///
    /// An agent that is behind would tell of the past, so health comes first. Then come those that the operator named,
    /// or an old list of servers could hold on to an old cluster.
    pub fn agents(&self) -> Vec<AgentClient> {
        let Some(api) = &self.api else {
            return Vec::new();
        };
        let mut backends: Vec<_> = self.backends.iter().collect();
        backends.retain(|backend| {
            let is_vouched_for =
                standing(backend) != Standing::Unconfirmed || api.is_at(backend.address.ip());
            let may_answer = backend.api_answers || !api.is_implied();
            is_vouched_for && may_answer && backend.cause != Cause::WrongDatacenter
        });
        backends.sort_by_key(|backend| {
            (
                !backend.api_answers,
                backend.health,
                backend.origin.is_discovered(),
            )
        });
        let mut agents = Vec::new();
        if !api.is_implied() && self.backend_behind(api).is_none() {
            agents.push(api.clone());
        }
        let mut others = 0;
        for backend in backends {
            if !api.is_at(backend.address.ip()) {
                others += 1;
                if others > MAX_OTHER_AGENTS {
                    continue;
                }
            }
            if let Some(agent) = agent_of(api, backend)
                && !agents.contains(&agent)
            {
                agents.push(agent);
            }
        }
        agents
    }

    /// The backend whose API this is. The configured agent need not be a backend.
    pub fn backend_behind(&self, agent: &AgentClient) -> Option<&BackendReport> {
        self.backends
            .iter()
            .find(|backend| agent.is_at(backend.address.ip()))
    }

    /// Whether more than figures and wording has changed.
    pub(super) fn differs_from(&self, other: &Self) -> bool {
        let mut pairs = self.backends.iter().zip(&other.backends);
        self.notes != other.notes
            || self.datacenter != other.datacenter
            || self.backends.len() != other.backends.len()
            || pairs.any(|(one, other)| one.differs_from(other))
    }
}

/// A backend's own API, with the credentials that it may be given. `api` is its zone's.
pub fn agent_of(api: &AgentClient, backend: &BackendReport) -> Option<AgentClient> {
    api.at(backend.address.ip(), standing(backend)).ok()
}

pub(super) fn standing(backend: &BackendReport) -> Standing {
    match (backend.origin.is_discovered(), backend.server) {
        (false, _) => Standing::Named,
        (true, true) => Standing::Listed,
        (true, false) => Standing::Unconfirmed,
    }
}
