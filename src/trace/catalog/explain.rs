//! What the catalog's contents mean, beside what DNS answered.

use std::collections::BTreeSet;

use super::{Catalog, Instance};
use crate::{
    control::discovery::DatacenterReport, observe::Finding, policy::consul_name::LookupKind,
    text::counted, trace::AnswerSummary,
};

/// Keeps a finding within half a screen.
const MAX_LISTED: usize = 10;
const TOKEN_REMEDY: &str =
    "give the agents' DNS token (acl.tokens.dns, or else default) service:read and node:read on it";
const GATEWAY_TOKEN_REMEDY: &str =
    "let the token in zones.consul.token_file read service_prefix \"\" and node_prefix \"\"";

impl Catalog {
    /// Sets the catalog against the backends' answer, if they gave one. `None` if the catalog adds nothing.
    pub fn explain(self, answer: Option<&AnswerSummary>) -> Option<Finding> {
        let nxdomain = answer.is_some_and(AnswerSummary::is_nxdomain);
        let exists = answer.is_some_and(|answer| answer.is_definite() && !nxdomain);
        Some(match self {
            Self::Outdated(catalog) => {
                let mut finding = catalog.explain(answer)?;
                finding.text += " That may be out of date: the agent that says so has lost touch with its leader.";
                if finding.remedy.is_some() {
                    finding.remedy("fix the cluster first, and trace it again")
                } else {
                    finding
                }
            }
            Self::Service { name, port: Some(port), instances, .. }
                if nxdomain && instances.iter().any(Instance::is_passing) =>
            {
                Finding::problem(format!("Service {name} has passing instances, but DNS finds none with port {port}."))
                    .remedy("check the names of its ports, and that this version of Consul knows the .port label")
            }
            Self::Service { name, tag, instances, acls, .. } => {
                return explain_service(&name, tag.as_deref(), &instances, nxdomain, acls);
            }
            Self::Failover { query, answered_by, datacenters_tried, local } => {
                explain_failover(&query, answered_by.as_deref(), datacenters_tried, &local)
            }
            Self::Forbidden { right } => {
                let text = format!("The gateway's token lacks {right}, so trace cannot see it in the catalog.");
                let finding = if exists { Finding::warning(text) } else { Finding::problem(text) };
                finding.remedy(GATEWAY_TOKEN_REMEDY)
            }
            Self::Hidden if exists => {
                Finding::warning("The gateway's token lacks service:read, so trace cannot see the catalog.")
                    .remedy(GATEWAY_TOKEN_REMEDY)
            }
            // DNS shows that the name exists; a catalog that says otherwise only shows a narrower token.
            _ if exists => return None,
            Self::NotConfigured if nxdomain => Finding::note(
                "Consul says NXDOMAIN for an unknown name or datacenter, failing instances and an ACL denial alike.",
            )
            .remedy("add [zones.consul] with the address of Consul's HTTP API, and trace will ask Consul which it is"),
            Self::Node { name, acls } => {
                let rcode = &answer?.rcode;
                let remedy = if acls {
                    TOKEN_REMEDY
                } else {
                    "the agents' lookup failed, which Consul may report as NXDOMAIN; read an agent's log"
                };
                Finding::problem(format!("Node {name} is in the catalog, yet DNS says {rcode}.")).remedy(remedy)
            }
            Self::UnknownAddress { acls } if answer.is_some() => {
                let doubt = if acls { ", unless the gateway's token lacks node:read on it" } else { "" };
                Finding::problem(format!(
                    "No node in the catalog has this address{doubt}. Consul says NXDOMAIN or SERVFAIL for that."
                ))
                .remedy("give the zone a fallback that knows the network's other addresses")
            }
            Self::NotInMesh { name, kind } if nxdomain => explain_mesh(&name, kind),
            Self::Shapeless if nxdomain => Finding::problem("The name has no form that Consul knows.")
                .remedy("write it like web.service.consul, v1.web.service.dc1.consul or host.node.consul"),
            // With every backend silent, a silent API is one more symptom and no cause.
            Self::Unavailable { .. } if answer.is_none() => return None,
            Self::NotConfigured | Self::Shapeless => return None,
            Self::UnknownAddress { .. } | Self::NotInMesh { .. } => return None,
            Self::DatacenterDown { name, why } => {
                Finding::problem(format!("Datacenter {name} cannot be reached ({why})."))
                    .remedy(DatacenterReport::REMEDY)
            }
            Self::UnknownScope { why } => {
                Finding::problem(format!("Consul rejects the name's namespace, partition or peer ({why})."))
                    .remedy("correct the name; namespaces and partitions need Consul Enterprise")
            }
            Self::Unavailable { why, remedy } => {
                Finding::warning(format!("Consul's catalog cannot be read: {why}.")).remedy(remedy)
            }
            Self::UnknownDatacenter { name, known } => {
                Finding::problem(format!("Consul knows no datacenter {name}. It knows: {}.", known.join(", ")))
                    .remedy("correct the name, or join that datacenter to the WAN pool")
            }
            Self::Hidden => Finding::problem(
                "Consul's ACLs hide every service from the gateway's token, so the catalog cannot tell more.",
            )
            .remedy("give service:read and node:read to the agents' DNS token, and to zones.consul.token_file"),
            Self::Unknown { what, similar, may_be_hidden } => {
                let doubt = if may_be_hidden { ", or the gateway's token lacks node:read on it" } else { "" };
                let remedy = match similar {
                    Some(similar) => format!("did you mean {similar}?"),
                    None => "check the spelling and the datacenter, or register it".into(),
                };
                Finding::problem(format!("Consul has no {what}{doubt}.")).remedy(remedy)
            }
        })
    }
}

fn explain_service(
    name: &str,
    tag: Option<&str>,
    all: &[Instance],
    nxdomain: bool,
    acls: bool,
) -> Option<Finding> {
    let mut instances: Vec<_> = all.iter().collect();
    let mut service = format!("service {name}");
    if let Some(tag) = tag {
        instances.retain(|instance| instance.has_tag(tag));
        service += &format!(" with tag {tag}");
    }
    if instances.is_empty() {
        if !nxdomain {
            return None;
        }
        let tags = describe_tags(all);
        return Some(Finding::problem(format!(
            "There is no instance of {service}. {tags}."
        )));
    }
    let with_checks = |status: &str| -> Vec<_> {
        instances
            .iter()
            .filter_map(|instance| instance.describe(status))
            .collect()
    };
    let (critical, total) = (with_checks("critical"), instances.len());
    let is_any_passing = instances.iter().any(|instance| instance.is_passing());
    let all_of_them = counted(total, "instance");
    Some(if critical.len() == total {
        Finding::problem(format!(
            "Every instance of {service} is failing its checks ({total} of {total}), so Consul leaves them all out."
        ))
        .details(critical, MAX_LISTED)
        .remedy("fix the service or its checks; DNS follows by itself")
    } else if nxdomain && !is_any_passing {
        Finding::problem(format!(
            "No instance of {service} is passing, and with dns_config.only_passing Consul leaves out warnings too."
        ))
        .details([with_checks("warning"), critical].concat(), MAX_LISTED)
        .remedy("fix the service or its checks, or turn only_passing off")
    } else if nxdomain {
        let usable = total - critical.len();
        let seen = format!(
            "The catalog has {all_of_them} of {service}, {usable} of them healthy, yet DNS says NXDOMAIN"
        );
        if acls {
            Finding::problem(format!("{seen}: Consul's ACLs probably hide it from DNS."))
                .remedy(TOKEN_REMEDY)
        } else {
            Finding::problem(format!("{seen}: the agents may be catching up."))
                .remedy("trace it again")
        }
    } else if critical.is_empty() {
        Finding::note(format!(
            "The catalog has {all_of_them} of {service}, none failing."
        ))
    } else {
        Finding::warning(format!(
            "The catalog has {all_of_them} of {service}, {} of them failing and left out.",
            critical.len()
        ))
        .details(critical, MAX_LISTED)
    })
}

fn describe_tags(instances: &[Instance]) -> String {
    let tags: BTreeSet<_> = instances
        .iter()
        .flat_map(Instance::tags)
        .take(1000)
        .collect();
    let listed: Vec<_> = tags.into_iter().take(MAX_LISTED).collect();
    let listed = listed.join(", ");
    if listed.is_empty() {
        "It has no tags".into()
    } else {
        format!("Its tags include: {listed}")
    }
}

fn explain_failover(
    query: &str,
    answered_by: Option<&str>,
    datacenters_tried: usize,
    local: &Catalog,
) -> Finding {
    let mut critical = Vec::new();
    let why = match local {
        Catalog::Service {
            name, instances, ..
        } => {
            critical.extend(
                instances
                    .iter()
                    .filter_map(|instance| instance.describe("critical")),
            );
            let fault = if critical.len() == instances.len() {
                "fails its checks"
            } else {
                "fails its conditions"
            };
            format!("here, every instance of service {name} {fault}")
        }
        Catalog::Unknown { what, .. } => format!("here, Consul has no {what}"),
        _ => "it finds no instance here that the gateway's token may read".into(),
    };
    let finding = match answered_by {
        Some(other) => Finding::warning(format!(
            "Prepared query {query} has failed over to datacenter {other}: {why}."
        ))
        .remedy("fix the service here, and the query returns to it by itself"),
        None => {
            let others = counted(datacenters_tried, "other datacenter");
            Finding::problem(format!("Prepared query {query} tried {others} and found no instance; {why}."))
                .remedy("fix the service in one of them; `dnsgate status` names any datacenter that is down")
        }
    };
    finding.details(critical, MAX_LISTED)
}

fn explain_mesh(name: &str, kind: LookupKind) -> Finding {
    let (lack, remedy) = match kind {
        LookupKind::Connect => (
            "has no proxy in the mesh",
            "register a sidecar proxy for it",
        ),
        LookupKind::Ingress => (
            "has no ingress gateway",
            "add it to a listener of an ingress gateway",
        ),
        LookupKind::ApiGateway => (
            "DNS finds no healthy API gateway for it",
            "check the gateway, and its route",
        ),
        _ => (
            "DNS finds no virtual address for it",
            "register a sidecar proxy for it",
        ),
    };
    Finding::problem(format!("Service {name} is in the catalog, but {lack}.")).remedy(format!(
        "{remedy}, and check that this version of Consul knows the name's form"
    ))
}
