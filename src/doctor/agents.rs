//! What only Consul's HTTP API shows: where agents send foreign names, and unusable addresses in the catalog.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    time::Duration,
};

use futures_util::{StreamExt, future::join_all, stream};
use serde::{Deserialize, de::IgnoredAny};
use url::form_urlencoded::byte_serialize;

use super::{Scene, Step, backends::Zone, finding::a_few};
use crate::{
    config::{ConsulConfig, ZoneConfig},
    consul::{ApiError, Client},
    firewall::DNS_PORT,
    host::RESOLVED_STUBS,
    policy::{DomainName, ZoneKind},
};

const TIMEOUT: Duration = Duration::from_secs(3);
/// For the whole catalog, which takes one request a service.
const CATALOG_TIMEOUT: Duration = Duration::from_secs(15);
const PARALLEL_REQUESTS: usize = 8;
/// Resolvers that obey the cloud's forwarding zones: Google's, AWS's, Azure's, and the stub that leads to them.
const CLOUD_RESOLVERS: [Ipv4Addr; 4] = [
    Ipv4Addr::new(169, 254, 169, 254),
    Ipv4Addr::new(169, 254, 169, 253),
    Ipv4Addr::new(168, 63, 129, 16),
    RESOLVED_STUBS[0],
];

#[derive(Deserialize)]
struct Agent {
    #[serde(rename = "DebugConfig")]
    dns: AgentDns,
}

#[derive(Deserialize)]
struct AgentDns {
    #[serde(rename = "DNSRecursors")]
    recursors: Option<Vec<String>>,
    #[serde(rename = "DNSDomain")]
    domain: String,
    #[serde(rename = "DNSAltDomain", default)]
    alt_domain: String,
}

/// A node, or an instance of a service on one.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Entry {
    node: String,
    address: String,
    #[serde(default)]
    service_address: String,
}

/// The `recursors` and `catalog` steps.
pub async fn examine(scene: &Scene, zones: &[Zone]) -> (Step, Step) {
    let (mut recursors, mut catalog) = (Step::new("recursors"), Step::new("catalog"));
    let mut examined = BTreeSet::new();
    for config in scene.config.zones.iter().filter(|zone| zone.kind == ZoneKind::Consul) {
        let addresses = zones.iter().filter(|zone| zone.name == config.name).flat_map(Zone::addresses);
        let clients = clients(scene, config, addresses.map(|address| address.ip()).collect());
        if clients.is_empty() {
            for step in [&mut recursors, &mut catalog] {
                let message = format!("not checked for zone {}, which has no usable HTTP API", config.name);
                step.warn(message, "give that zone a [zones.consul] table with `http`");
            }
        }
        let agents = join_all(clients.iter().map(|client| client.get::<Agent>("/v1/agent/self", TIMEOUT))).await;
        for (client, agent) in clients.iter().zip(agents) {
            match agent {
                Ok(agent) => judge_recursors(&mut recursors, scene, config, client, &agent.body.dns),
                Err(error @ ApiError::Denied(_)) => {
                    recursors.warn(unchecked(client, &error), "give the token agent:read, or read `recursors` there");
                }
                Err(error) => recursors.warn(unchecked(client, &error), error.remedy()),
            }
        }
        if let Some(client) = clients.first().filter(|client| examined.insert(client.to_string()))
            && let Err(error) = judge_catalog(&mut catalog, client).await
        {
            catalog.warn(unchecked(client, &error), error.remedy());
        }
    }
    (recursors.or_ok("no zone is Consul's"), catalog.or_ok("no zone is Consul's"))
}

fn unchecked(client: &Client, error: &ApiError) -> String {
    format!("not checked: the HTTP API at {client} {error}")
}

/// The configured API, then each backend's. With none configured, only an agent on this host is tried.
fn clients(scene: &Scene, zone: &ZoneConfig, backends: BTreeSet<IpAddr>) -> Vec<Client> {
    let Ok(base) = Client::new(zone.consul.as_ref().unwrap_or(&ConsulConfig::default())) else { return Vec::new() };
    let is_configured = zone.consul.is_some();
    let wanted = |&ip: &IpAddr| if is_configured { !base.is_at(ip) } else { scene.local.contains(ip) };
    let others = backends.into_iter().filter(wanted).filter_map(|ip| base.at(ip).ok());
    is_configured.then(|| base.clone()).into_iter().chain(others).collect()
}

fn judge_recursors(step: &mut Step, scene: &Scene, zone: &ZoneConfig, agent: &Client, dns: &AgentDns) {
    let recursors = dns.recursors.as_deref().unwrap_or_default();
    let domains = [&dns.domain, &dns.alt_domain].into_iter().filter(|domain| !domain.is_empty());
    // Consul passes on only the names outside its own domains.
    let passes_on = !domains.filter_map(|domain| domain.parse::<DomainName>().ok()).any(|own| own.covers(&zone.name));
    let has_way_out = scene.config.zones.iter().any(|zone| zone.kind == ZoneKind::Dns);
    let remedy = "take it out of `recursors` in that agent's configuration, and restart the agent";
    let mut is_sound = true;
    for text in recursors {
        let Ok(recursor) = text.parse().or_else(|_| text.parse().map(|ip| SocketAddr::new(ip, DNS_PORT))) else {
            continue;
        };
        let name = &zone.name;
        let is_cloud = CLOUD_RESOLVERS.iter().any(|&resolver| recursor.ip() == resolver);
        if is_cloud && passes_on {
            let why = format!("the cloud forwards zone {name} here, and it is outside Consul's domain");
            step.warn(format!("{agent} has the recursor {text}, which would loop back if {why}"), remedy);
        } else if !is_cloud && is_gateway(scene, recursor) && (passes_on || !has_way_out) {
            step.fail(format!("{agent} has the recursor {text}, which is this gateway: queries loop back"), remedy);
        } else {
            continue;
        }
        is_sound = false;
    }
    if recursors.is_empty() {
        step.ok(format!("{agent} has none"));
    } else if is_sound {
        step.ok(format!("{agent} sends only names outside the Consul zones to {}", a_few(recursors)));
    }
}

fn is_gateway(scene: &Scene, recursor: SocketAddr) -> bool {
    let ip = recursor.ip().to_canonical();
    let is_here = scene.local.contains(ip) || ip.is_unspecified() || scene.vips().contains(&ip);
    scene.config.server.listen.iter().any(|listener| {
        let is_redirected = scene.config.nftables.redirect && recursor.port() == DNS_PORT;
        let has_port = listener.port() == recursor.port() || is_redirected;
        has_port && (listener.ip() == ip || listener.ip().is_unspecified() && is_here)
    })
}

async fn judge_catalog(step: &mut Step, client: &Client) -> Result<(), ApiError> {
    let nodes: Vec<Entry> = client.get("/v1/catalog/nodes?stale", TIMEOUT).await?.body;
    let services: BTreeMap<String, IgnoredAny> = client.get("/v1/catalog/services?stale", TIMEOUT).await?.body;
    if services.is_empty() {
        let message = format!("{client} shows no service, not even `consul`, so ACLs hide the catalog");
        step.warn(message, ApiError::Denied(String::new()).remedy());
        return Ok(());
    }
    let unusable = nodes.iter().filter(|node| is_unspecified(&node.address));
    let mut culprits: BTreeSet<_> = unusable.map(|node| format!("node {:?} ({})", node.node, node.address)).collect();
    let instances = stream::iter(services.keys()).map(async |service| {
        let segment = byte_serialize(service.as_bytes()).collect::<String>().replace('+', "%20");
        (service, client.get::<Vec<Entry>>(&format!("/v1/catalog/service/{segment}?stale"), TIMEOUT).await)
    });
    let instances = instances.buffer_unordered(PARALLEL_REQUESTS).take_until(tokio::time::sleep(CATALOG_TIMEOUT));
    let mut instances = std::pin::pin!(instances);
    let mut unread = services.len();
    while let Some((service, reply)) = instances.next().await {
        let Ok(reply) = reply else { continue };
        unread -= 1;
        let unusable = reply.body.into_iter().filter(|entry| is_unspecified(&entry.service_address));
        culprits.extend(unusable.map(|it| format!("service {service:?} on {:?} ({})", it.node, it.service_address)));
    }
    if !culprits.is_empty() {
        step.fail(
            format!("clients are told to connect to 0.0.0.0, which is themselves, by {}", a_few(&culprits)),
            "register each again with its real address, or remove it with PUT /v1/catalog/deregister",
        );
    }
    if unread > 0 {
        step.warn(format!("{unread} of {} services could not be read in time", services.len()), "run this again");
    } else if culprits.is_empty() {
        step.ok(format!("no entry advertises 0.0.0.0 (nodes: {}, services: {})", nodes.len(), services.len()));
    }
    Ok(())
}

/// Consul refuses some spellings, such as `0.0.0.0` for a service, and serves the others.
fn is_unspecified(address: &str) -> bool {
    address.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|ip| ip.to_canonical().is_unspecified())
}
