//! Whether an agent sends names that it cannot answer back to the gateway.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use serde::Deserialize;

use super::{DoctorStep, Scene, finding::a_few};
use crate::{
    config::ZoneConfig,
    consul::AgentClient,
    firewall::is_redirected,
    host::{DNS_PORT, RESOLVED_STUBS},
    policy::{DomainName, ZoneKind},
};

/// Resolvers that obey the cloud's forwarding zones: Google's, AWS's, Azure's, and the stubs that lead to them.
const CLOUD_RESOLVERS: [Ipv4Addr; 5] = [
    Ipv4Addr::new(169, 254, 169, 254),
    Ipv4Addr::new(169, 254, 169, 253),
    Ipv4Addr::new(168, 63, 129, 16),
    RESOLVED_STUBS[0],
    RESOLVED_STUBS[1],
];

/// The part of `/v1/agent/self` that says where the agent's DNS passes names on to.
#[derive(Deserialize)]
pub struct AgentRecursors {
    #[serde(rename = "DebugConfig")]
    dns: AgentDns,
    #[serde(rename = "Member")]
    member: OwnMember,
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

#[derive(Deserialize)]
struct OwnMember {
    #[serde(rename = "Addr")]
    address: IpAddr,
}

pub fn judge(
    step: &mut DoctorStep,
    scene: &Scene,
    zone: &ZoneConfig,
    api: &AgentClient,
    AgentRecursors { dns, member }: &AgentRecursors,
) {
    let name = &zone.name;
    let recursors = dns.recursors.as_deref().unwrap_or_default();
    let is_within = |domain: &str| {
        !domain.is_empty()
            && domain
                .parse::<DomainName>()
                .is_ok_and(|own| own.covers(name))
    };
    // Consul passes on only the names outside its own domains.
    let passes_on = !is_within(&dns.domain) && !is_within(&dns.alt_domain);
    let has_way_out = scene
        .config
        .zones
        .iter()
        .any(|zone| zone.kind == ZoneKind::Dns);
    let is_on_this_host =
        scene.local.contains(member.address) || api.is_at(Ipv4Addr::LOCALHOST.into());
    let remedy = "take it out of `recursors` in that agent's configuration, and restart the agent";
    let mut is_sound = true;
    for text in recursors {
        let has = format!("{api} has the recursor {text}");
        match parse_recursor(text) {
            None => step.warn(
                format!("{has}, which is not an address, so it is not checked"),
                "make sure that it does not lead to this gateway, or give its address in `recursors`",
            ),
            Some(recursor) if is_cloud_resolver(recursor.ip()) => {
                if !passes_on {
                    continue;
                }
                let why = format!("the cloud forwards zone {name} here, and it is outside Consul's domain");
                step.warn(format!("{has}, which would loop back if {why}"), remedy);
            }
            Some(recursor)
                if is_gateway(scene, recursor, is_on_this_host) && (passes_on || !has_way_out) =>
            {
                step.fail(format!("{has}, which is this gateway: queries loop back"), remedy);
            }
            Some(_) => continue,
        }
        is_sound = false;
    }
    if recursors.is_empty() {
        step.ok(format!("{api} has none"));
    } else if is_sound {
        step.ok(format!(
            "{api} has {}, by which no name of zone {name} loops back",
            a_few(recursors)
        ));
    }
}

fn parse_recursor(text: &str) -> Option<SocketAddr> {
    match text.parse() {
        Ok(ip) => Some(SocketAddr::new(ip, DNS_PORT)),
        Err(_) => text.parse().ok(),
    }
}

fn is_cloud_resolver(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V4(ip) if CLOUD_RESOLVERS.contains(&ip))
}

fn is_gateway(scene: &Scene, recursor: SocketAddr, agent_is_on_this_host: bool) -> bool {
    let (config, ip) = (&scene.config, recursor.ip().to_canonical());
    // A loopback or unspecified address means the agent's own host.
    let is_relative = ip.is_loopback() || ip.is_unspecified();
    if is_relative && !agent_is_on_this_host {
        return false;
    }
    let is_here = is_relative || scene.local.contains(ip) || scene.vips().contains(&ip);
    config.server.listen.iter().any(|&listener| {
        let takes_dns_port = config.nftables.enabled && is_redirected(config, listener);
        let has_port =
            listener.port() == recursor.port() || takes_dns_port && recursor.port() == DNS_PORT;
        let is_wildcard = listener.ip().is_unspecified() && listener.is_ipv4() == ip.is_ipv4();
        has_port && (listener.ip() == ip || is_wildcard && is_here)
    })
}
