//! Consul's DNS says NXDOMAIN for many reasons. Its HTTP API can tell them apart.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};

use super::{
    Answer, Finding,
    subject::{Lookup, Subject, is_plain},
    text::counted,
};
use crate::{
    config::ZoneConfig,
    consul::{ApiError, Client},
    control::health::BackendReport,
    policy::{Standing, ZoneKind},
};

const PATIENCE: Duration = Duration::from_secs(2);
/// Besides the configured agent.
const MAX_OTHER_AGENTS: usize = 2;
const MAX_LISTED: usize = 10;
const MAX_OUTPUT_CHARACTERS: usize = 200;
const TOKEN_REMEDY: &str =
    "give the agents' DNS token (acl.tokens.dns, or else default) service:read and node:read on it";

/// What the catalog says about a name.
pub enum Catalog {
    NotConfigured,
    /// Read from an agent that is out of touch with its leader.
    Outdated(Box<Catalog>),
    Unavailable {
        why: String,
        remedy: &'static str,
    },
    Shapeless,
    UnknownDatacenter {
        name: String,
        known: Vec<String>,
    },
    /// `what` is such as "service web".
    Unknown {
        what: String,
        similar: Option<String>,
        acls: bool,
    },
    Node {
        name: String,
        acls: bool,
    },
    /// ACLs let this token see no service at all, not even Consul's own.
    Hidden,
    Service {
        name: String,
        tag: Option<String>,
        instances: Vec<Instance>,
        acls: bool,
    },
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Instance {
    node: Node,
    service: Service,
    checks: Vec<Check>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Node {
    node: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Service {
    tags: Option<Vec<String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Check {
    name: String,
    status: String,
    #[serde(default)]
    output: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Execution {
    service: String,
}

impl Catalog {
    /// `None` if the name is not one that the catalog can explain.
    pub async fn look_up(zone: &ZoneConfig, backends: &[BackendReport], name: &[u8]) -> Option<Self> {
        let lookup = Lookup::parse(name, zone.name.wire()).filter(|_| zone.kind == ZoneKind::Consul)?;
        if lookup.subject == Subject::Shapeless {
            return Some(Self::Shapeless);
        }
        let Some(settings) = &zone.consul else { return Some(Self::NotConfigured) };
        let configured = match Client::new(settings) {
            Ok(client) => client,
            Err(error) => {
                let remedy = "check [zones.consul]; if a file is not readable, run this with sudo";
                return Some(Self::Unavailable { why: format!("{error:#}"), remedy });
            }
        };
        // An agent that is known to be behind would explain the past, so good ones come first.
        let good = backends.iter().filter(|backend| backend.standing == Standing::Good).map(|b| b.address.ip());
        let mut agents: Vec<_> = good
            .filter(|&ip| !configured.is_at(ip))
            .filter_map(|ip| configured.at(ip).ok())
            .take(MAX_OTHER_AGENTS)
            .collect();
        let doubted = backends.iter().any(|b| b.standing != Standing::Good && configured.is_at(b.address.ip()));
        agents.insert(if doubted { agents.len() } else { 0 }, configured);
        let mut first_failure = None;
        for client in &agents {
            let mut api = Api { client, query: "stale".into(), max_lag: settings.max_lag, outdated: false };
            match api.look_up(&lookup).await {
                Ok(catalog) if api.outdated => return Some(Self::Outdated(Box::new(catalog))),
                Ok(catalog) => return Some(catalog),
                Err(error) => {
                    let why = format!("the HTTP API at {client} {error}");
                    first_failure.get_or_insert(Self::Unavailable { why, remedy: error.remedy() });
                }
            }
        }
        first_failure
    }

    /// Sets the catalog against what the backends answered.
    pub fn explain(self, answer: Option<&Answer>) -> Option<Finding> {
        let nxdomain = answer.is_some_and(Answer::is_nxdomain);
        let exists = answer.is_some_and(|answer| answer.is_definite() && !nxdomain);
        Some(match self {
            Self::Outdated(catalog) => {
                let mut finding = catalog.explain(answer)?;
                finding.text += " That may be out of date: the agent that says so has lost touch with its leader.";
                if finding.remedy.is_some() {
                    finding.remedy("mend the cluster first, and trace it again")
                } else {
                    finding
                }
            }
            Self::Service { name, tag, instances, acls } => {
                return explain_service(&name, tag.as_deref(), &instances, nxdomain, acls);
            }
            // The backends have settled it; a catalog that says otherwise only shows a narrower token.
            _ if exists => return None,
            Self::NotConfigured if nxdomain => Finding::note(
                "Consul says NXDOMAIN for an unknown name, for failing instances and for an ACL denial alike.",
            )
            .remedy("add [zones.consul] to the configuration, and trace will ask Consul which it is"),
            Self::Node { name, acls } if nxdomain => {
                let finding = Finding::problem(format!("Node {name} is in the catalog, yet DNS says NXDOMAIN."));
                if acls { finding.remedy(TOKEN_REMEDY) } else { finding }
            }
            Self::Shapeless if nxdomain => Finding::problem("The name has no form that Consul knows.")
                .remedy("write it like web.service.consul, v1.web.service.dc1.consul or host.node.consul"),
            // With every backend silent, this is one more symptom and no cause.
            Self::Unavailable { .. } if answer.is_none() => return None,
            Self::NotConfigured | Self::Node { .. } | Self::Shapeless => return None,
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
            Self::Unknown { what, similar, acls } => {
                let doubt = if acls { ", or its ACLs hide it from the gateway's token" } else { "" };
                let remedy = similar.map(|similar| format!("did you mean {similar}?"));
                Finding::problem(format!("Consul has no {what}{doubt}."))
                    .remedy(remedy.unwrap_or_else(|| "check the spelling and the datacenter, or register it".into()))
            }
        })
    }
}

fn explain_service(name: &str, tag: Option<&str>, all: &[Instance], nxdomain: bool, acls: bool) -> Option<Finding> {
    let has_tag = |instance: &&Instance| tag.is_none_or(|tag| instance.tags().any(|t| t.eq_ignore_ascii_case(tag)));
    let instances: Vec<_> = all.iter().filter(has_tag).collect();
    let service = format!("service {name}{}", tag.map(|tag| format!(" with tag {tag}")).unwrap_or_default());
    if instances.is_empty() {
        let tags: BTreeSet<_> = all.iter().flat_map(Instance::tags).take(1000).collect();
        let tags = tags.into_iter().take(MAX_LISTED).collect::<Vec<_>>().join(", ");
        let tags = if tags.is_empty() { "It has no tags".into() } else { format!("Its tags include: {tags}") };
        return nxdomain.then(|| Finding::problem(format!("There is no instance of {service}. {tags}.")));
    }
    let with_checks =
        |status: &str| -> Vec<_> { instances.iter().filter_map(|instance| instance.describe(status)).collect() };
    let (critical, total) = (with_checks("critical"), instances.len());
    let unwell = instances.iter().filter(|instance| instance.checks.iter().any(|check| check.status != "passing"));
    let all_of_them = counted(total, "instance");
    Some(if critical.len() == total {
        Finding::problem(format!(
            "Every instance of {service} is failing its checks ({total} of {total}), so Consul leaves them all out."
        ))
        .details(critical, MAX_LISTED)
        .remedy("mend the service or its checks; DNS follows by itself")
    } else if nxdomain && unwell.count() == total {
        Finding::problem(format!(
            "No instance of {service} is passing, and with dns_config.only_passing Consul leaves out warnings too."
        ))
        .details([with_checks("warning"), critical].concat(), MAX_LISTED)
        .remedy("mend the service or its checks, or turn only_passing off")
    } else if nxdomain {
        let usable = total - critical.len();
        let seen =
            format!("The catalog has {all_of_them} of {service}, {usable} of them healthy, yet DNS says NXDOMAIN");
        match acls {
            true => Finding::problem(format!("{seen}: Consul's ACLs probably hide it from DNS.")).remedy(TOKEN_REMEDY),
            false => Finding::problem(format!("{seen}: the agents may be catching up.")).remedy("trace it again"),
        }
    } else if critical.is_empty() {
        Finding::note(format!("The catalog has {all_of_them} of {service}, none failing."))
    } else {
        Finding::warning(format!(
            "The catalog has {all_of_them} of {service}, {} of them failing and left out.",
            critical.len()
        ))
        .details(critical, MAX_LISTED)
    })
}

impl Instance {
    fn tags(&self) -> impl Iterator<Item = &str> {
        self.service.tags.iter().flatten().map(String::as_str)
    }

    /// Its checks in that state, if it has any.
    fn describe(&self, status: &str) -> Option<String> {
        let describe = |check: &Check| {
            let words = check.output.split_whitespace().collect::<Vec<_>>().join(" ");
            let output: String = words.chars().take(MAX_OUTPUT_CHARACTERS).collect();
            format!("check \"{}\" is {status}{}{output}", check.name, if output.is_empty() { "" } else { ": " })
        };
        let checks: Vec<_> = self.checks.iter().filter(|check| check.status == status).map(describe).collect();
        (!checks.is_empty()).then(|| format!("on {}, {}", self.node.node, checks.join("; ")))
    }
}

/// Reads that are stale, and so work without a leader.
struct Api<'a> {
    client: &'a Client,
    query: String,
    max_lag: Duration,
    /// Whether the last read came from an agent with no leader, or one that lags.
    outdated: bool,
}

impl Api<'_> {
    async fn get<T: DeserializeOwned>(&mut self, path: &str) -> Result<T, ApiError> {
        let reply = self.client.get(&format!("/v1/{path}?{}", self.query), PATIENCE).await?;
        self.outdated = reply.known_leader == Some(false) || reply.last_contact > Some(self.max_lag);
        Ok(reply.body)
    }

    async fn look_up(&mut self, lookup: &Lookup) -> Result<Catalog, ApiError> {
        // This route needs no token, and is refused just when ACLs are off.
        let acls = self.get::<IgnoredAny>("acl/replication").await;
        let acls = match acls {
            Err(error @ (ApiError::Timeout | ApiError::Closed)) => return Err(error),
            Err(ApiError::Denied(text)) => !text.contains("disabled"),
            other => other.is_ok(),
        };
        if let Some(name) = &lookup.datacenter {
            let known: Vec<String> = self.get("catalog/datacenters").await?;
            if known.contains(name) {
                self.query += &format!("&dc={name}");
            } else if !lookup.datacenter_is_a_guess {
                return Ok(Catalog::UnknownDatacenter { name: name.clone(), known });
            }
        }
        let unknown = |what| Catalog::Unknown { what, similar: None, acls };
        match &lookup.subject {
            Subject::Shapeless => Ok(Catalog::Shapeless),
            Subject::Service { name, tag } => self.service(name, tag.clone(), acls).await,
            Subject::Node(name) => Ok(match self.get::<Option<IgnoredAny>>(&format!("catalog/node/{name}")).await? {
                Some(_) => Catalog::Node { name: name.clone(), acls },
                None => unknown(format!("node {name}")),
            }),
            Subject::PreparedQuery(name) => match self.get(&format!("query/{name}/execute")).await {
                Ok(Execution { service }) if is_plain(service.as_bytes()) => self.service(&service, None, acls).await,
                Ok(Execution { service }) => Ok(unknown(format!("service that DNS can name for {service:?}"))),
                Err(ApiError::Status { text, .. }) if text.contains("Query not found") => {
                    Ok(unknown(format!("prepared query {name}")))
                }
                Err(error) => Err(error),
            },
        }
    }

    async fn service(&mut self, name: &str, tag: Option<String>, acls: bool) -> Result<Catalog, ApiError> {
        let instances: Vec<Instance> = self.get(&format!("health/service/{name}")).await?;
        if !instances.is_empty() {
            return Ok(Catalog::Service { name: name.into(), tag, instances, acls });
        }
        let services: BTreeMap<String, IgnoredAny> = self.get("catalog/services").await?;
        if services.is_empty() && acls {
            return Ok(Catalog::Hidden);
        }
        let distances = services.into_keys().map(|other| (strsim::osa_distance(name, &other.to_lowercase()), other));
        let similar = distances.filter(|(distance, _)| (1..=name.len().div_ceil(3).min(3)).contains(distance)).min();
        Ok(Catalog::Unknown { what: format!("service {name}"), similar: similar.map(|(_, other)| other), acls })
    }
}
