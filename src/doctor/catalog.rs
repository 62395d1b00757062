//! Looks through Consul's catalog for addresses that no client can use.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::Duration,
};

use futures_util::{StreamExt, stream};
use serde::{Deserialize, de::IgnoredAny};
use url::form_urlencoded::byte_serialize;

use super::{DoctorStep, finding::a_few};
use crate::consul::{AgentClient, ApiError};

pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(3);
const PARALLEL_REQUESTS: usize = 8;

/// A node, or an instance of a service on one.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct AddressEntry {
    node: String,
    address: String,
    #[serde(default)]
    service_address: String,
}

/// Reads every node, and as many services as `time_limit` allows.
pub async fn judge(
    step: &mut DoctorStep,
    client: &AgentClient,
    time_limit: Duration,
) -> Result<(), ApiError> {
    let nodes: Vec<AddressEntry> = client
        .get("/v1/catalog/nodes?stale", REQUEST_TIMEOUT)
        .await?
        .body;
    let services: BTreeMap<String, IgnoredAny> = client
        .get("/v1/catalog/services?stale", REQUEST_TIMEOUT)
        .await?
        .body;
    let mut culprits = BTreeSet::new();
    for node in &nodes {
        if is_unspecified(&node.address) {
            culprits.insert(format!("node {:?} ({})", node.node, node.address));
        }
    }
    let replies = stream::iter(services.keys())
        .map(async |service| (service, instances_of(client, service).await))
        .buffer_unordered(PARALLEL_REQUESTS)
        .take_until(tokio::time::sleep(time_limit));
    let mut replies = std::pin::pin!(replies);
    let mut unread = services.len();
    let mut first_error = None;
    while let Some((service, reply)) = replies.next().await {
        match reply {
            Ok(instances) => {
                unread -= 1;
                for AddressEntry {
                    node,
                    service_address,
                    ..
                } in instances
                {
                    if is_unspecified(&service_address) {
                        culprits.insert(format!(
                            "service {service:?} on {node:?} ({service_address})"
                        ));
                    }
                }
            }
            Err(ApiError::Timeout) => {}
            Err(error) => {
                first_error.get_or_insert(error);
            }
        }
    }
    if !culprits.is_empty() {
        step.fail(
            format!("clients are told to connect to 0.0.0.0, which is themselves, by {}", a_few(&culprits)),
            "correct the address in the agent that registered each, since an agent undoes changes to the catalog; \
             remove one that has no agent with PUT /v1/catalog/deregister",
        );
    }
    let shortfall = format!("{unread} of {} services could not be read", services.len());
    // Every catalog has its servers, as nodes and as a service. Consul leaves out what a token may not read.
    if nodes.is_empty() || services.is_empty() {
        let kind = if nodes.is_empty() { "node" } else { "service" };
        let message =
            format!("{client} shows no {kind}, not even its servers, so ACLs hide the catalog");
        step.warn(message, ApiError::Denied(String::new()).remedy());
    } else if let Some(error) = first_error {
        step.warn(
            format!("{shortfall}: the HTTP API at {client} {error}"),
            error.remedy(),
        );
    } else if unread > 0 {
        step.warn(format!("{shortfall} in time"), "run this again");
    } else if culprits.is_empty() {
        let (nodes, services) = (nodes.len(), services.len());
        step.ok(format!(
            "no readable entry advertises 0.0.0.0 (nodes: {nodes}, services: {services})"
        ));
    }
    Ok(())
}

async fn instances_of(client: &AgentClient, service: &str) -> Result<Vec<AddressEntry>, ApiError> {
    // The encoder is for forms, where a space is `+`. In a path that would be a plus sign.
    let segment = byte_serialize(service.as_bytes())
        .collect::<String>()
        .replace('+', "%20");
    let path = format!("/v1/catalog/service/{segment}?stale");
    Ok(client.get(&path, REQUEST_TIMEOUT).await?.body)
}

/// Consul refuses some spellings, such as `0.0.0.0` for a service, and serves the others.
fn is_unspecified(address: &str) -> bool {
    address
        .trim_matches(['[', ']'])
        .parse::<IpAddr>()
        .is_ok_and(|ip| ip.to_canonical().is_unspecified())
}
