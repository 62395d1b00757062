//! Asks Consul's agents about what only their HTTP API shows.

use std::{collections::BTreeSet, time::Duration};

use futures_util::future::join_all;

use super::{
    DoctorStep, Scene,
    catalog::{self, REQUEST_TIMEOUT},
    recursors::{self, AgentRecursors},
};
use crate::{
    backend::Cause,
    config::ZoneConfig,
    consul::{AgentClient, ApiError},
    control::health::agent_of,
    observe::status::{BackendStatus, ZoneStatus},
    policy::ZoneKind,
};

/// For the whole catalog, which takes one request a service.
const CATALOG_TIMEOUT: Duration = Duration::from_secs(15);

pub struct AgentSteps {
    pub recursors: DoctorStep,
    pub catalog: DoctorStep,
}

pub async fn examine(scene: &Scene, zones: &[ZoneStatus]) -> AgentSteps {
    let mut recursors = DoctorStep::new("recursors");
    let mut catalog = DoctorStep::new("catalog");
    let mut catalogs_read = BTreeSet::new();
    for config in &scene.config.zones {
        if config.kind != ZoneKind::Consul {
            continue;
        }
        let zone = zones.iter().find(|zone| zone.name == config.name);
        let clients = match zone {
            Some(zone) => clients(config, &zone.backends),
            None => clients(config, &[]),
        };
        let mut failures = ApiFailures {
            config,
            zone,
            remedies_given: BTreeSet::new(),
        };
        if clients.is_empty() {
            failures.no_api(&mut recursors);
            failures.no_api(&mut catalog);
            continue;
        }
        let first_alive = check_recursors(&mut recursors, scene, &clients, &mut failures).await;
        // Any agent has the whole catalog.
        let client = first_alive.unwrap_or(&clients[0]);
        if catalogs_read.insert(client.to_string()) {
            let step = check_catalog(client, &mut failures).await;
            catalog.findings.extend(step.findings);
        }
    }
    AgentSteps {
        recursors: recursors.or_ok("no zone is Consul's"),
        catalog: catalog.or_ok("no zone is Consul's"),
    }
}

/// Asks all of a zone's agents at once. Returns the first in the list that replied, if only with a denial.
async fn check_recursors<'c>(
    step: &mut DoctorStep,
    scene: &Scene,
    clients: &'c [AgentClient],
    failures: &mut ApiFailures<'_>,
) -> Option<&'c AgentClient> {
    let requests = clients
        .iter()
        .map(|client| client.get::<AgentRecursors>("/v1/agent/self", REQUEST_TIMEOUT));
    let mut first_alive = None;
    for (client, reply) in clients.iter().zip(join_all(requests).await) {
        match reply {
            Ok(reply) => recursors::judge(step, scene, failures.config, client, &reply.body),
            Err(ApiError::Denied(_)) => {
                step.ok("not checked: that takes agent:read, which the gateway can do without");
            }
            Err(error) => {
                failures.report(step, client, &error);
                continue;
            }
        }
        first_alive.get_or_insert(client);
    }
    first_alive
}

async fn check_catalog(client: &AgentClient, failures: &mut ApiFailures<'_>) -> DoctorStep {
    let mut step = DoctorStep::new("catalog");
    if let Err(error) = catalog::judge(&mut step, client, CATALOG_TIMEOUT).await {
        failures.report(&mut step, client, &error);
    }
    if !failures.is_api_wanted() {
        // Every warning of this step says that something could not be read.
        step.turn_warnings_into_notes();
    }
    step
}

/// Reports each fault of one zone's API once, however many agents and steps meet it.
struct ApiFailures<'a> {
    config: &'a ZoneConfig,
    zone: Option<&'a ZoneStatus>,
    remedies_given: BTreeSet<&'static str>,
}

impl ApiFailures<'_> {
    /// Whether the operator asked for the API. Otherwise nothing is amiss without it.
    fn is_api_wanted(&self) -> bool {
        self.config.api().is_some_and(|api| !api.is_implied)
    }

    fn no_api(&self, step: &mut DoctorStep) {
        let name = &self.config.name;
        let message = format!("not checked for zone {name}, which has no usable HTTP API");
        if self.is_api_wanted() {
            step.warn(message, "see the configuration step");
        } else {
            step.ok(message);
        }
    }

    fn report(&mut self, step: &mut DoctorStep, client: &AgentClient, error: &ApiError) {
        let message = format!("not checked: the HTTP API at {client} {error}");
        let remedy = error.remedy();
        let is_known = self.zone.is_some_and(|zone| zone.repeats_a_remedy(remedy));
        if !self.is_api_wanted() {
            step.ok(message);
        } else if !is_known && self.remedies_given.insert(remedy) {
            step.warn(message, remedy);
        } else {
            step.ok(format!(
                "not checked wherever the HTTP API of zone {} fails; see above",
                self.config.name
            ));
        }
    }
}

/// The configured API, then each backend's. An API that is only implied counts where it is known to answer.
fn clients(zone: &ZoneConfig, backends: &[BackendStatus]) -> Vec<AgentClient> {
    let Some(Ok(api)) = zone.api().map(AgentClient::new) else {
        return Vec::new();
    };
    let mut clients = Vec::new();
    if !api.is_implied() {
        clients.push(api.clone());
    }
    for BackendStatus { report, .. } in backends {
        let may_answer =
            report.api_answers || !api.is_implied() && report.cause != Cause::NeverAnswered;
        if may_answer
            && let Some(agent) = agent_of(&api, report)
            && !clients.contains(&agent)
        {
            clients.push(agent);
        }
    }
    clients
}
