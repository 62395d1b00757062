//! When the certificates in use expire: the gateway's own, and those that Consul's agents present.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures_util::future::join_all;
use rustls::pki_types::{CertificateDer, pem::PemObject};
use serde::{Deserialize, Serialize};
use tokio::{sync::watch, task::spawn_blocking, time::timeout};
use x509_cert::{
    Certificate,
    der::{self, Decode},
};

use crate::{
    config::Config,
    consul::AgentClient,
    control::health::{ZoneReport, ZoneReports, agent_of},
    text::read_file,
};

/// Each look costs an agent a TLS handshake, and certificates change rarely.
const LOOK_INTERVAL: Duration = Duration::from_secs(300);
/// The pause while an agent's certificate has not been seen yet, as when the agent is still starting.
const RETRY_INTERVAL: Duration = Duration::from_secs(10);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CertificateRole {
    /// Presented to clients of DNS over TLS and HTTPS.
    Encrypted,
    ConsulCa,
    /// Presented to Consul.
    ConsulClient,
    /// Presented by Consul.
    ConsulAgent,
}

impl CertificateRole {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Encrypted => "encrypted",
            Self::ConsulCa => "consul_ca",
            Self::ConsulClient => "consul_client",
            Self::ConsulAgent => "consul_agent",
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CertificateExpiry {
    #[serde(with = "humantime_serde")]
    pub expires: SystemTime,
    pub role: CertificateRole,
    /// The file, or the agent's URL.
    pub source: String,
    /// Tells the certificates of one file apart. The form is that of `openssl x509 -serial`.
    pub serial: String,
}

/// Keeps `expiries` up to date, soonest first. Files are read at a start and a reload, as the rest of the gateway does.
pub async fn follow(
    mut config: watch::Receiver<Arc<Config>>,
    mut zones: watch::Receiver<ZoneReports>,
    expiries: watch::Sender<Vec<CertificateExpiry>>,
) {
    // An agent whose certificate has expired fails the handshake, so the last one seen is kept.
    let mut presented = BTreeMap::<String, CertificateExpiry>::new();
    loop {
        let current = config.borrow_and_update().clone();
        let reports = zones.borrow().clone();
        let from_files = spawn_blocking(move || read_files(&current, &reports))
            .await
            .unwrap_or_default();
        let publish = |presented: &BTreeMap<_, CertificateExpiry>| {
            expiries.send_replace(distinct(from_files.iter().chain(presented.values())));
        };
        loop {
            let agents = tls_agents(&zones.borrow());
            presented.retain(|url, _| agents.contains_key(url));
            publish(&presented);
            let seen = join_all(agents.iter().map(|(url, agent)| look_at(url, agent))).await;
            for expiry in seen.into_iter().flatten() {
                presented.insert(expiry.source.clone(), expiry);
            }
            publish(&presented);

            let pause = if presented.len() < agents.len() {
                RETRY_INTERVAL
            } else {
                LOOK_INTERVAL
            };
            let agents_changed = async {
                zones
                    .wait_for(|zones| tls_agents(zones).keys().ne(agents.keys()))
                    .await
                    .is_ok()
            };
            tokio::select! {
                Ok(()) = config.changed() => break,
                // The agents have changed, or the pause is over. `Ok(false)` means that the health checks have ended.
                Ok(true) | Err(_) = timeout(pause, agents_changed) => {}
                else => return,
            }
        }
    }
}

/// Zones may share a file, and a series may appear only once.
fn distinct<'a>(expiries: impl Iterator<Item = &'a CertificateExpiry>) -> Vec<CertificateExpiry> {
    let mut seen = BTreeSet::new();
    let mut sorted = Vec::new();
    for expiry in BTreeSet::from_iter(expiries) {
        if seen.insert((expiry.role, &expiry.source, &expiry.serial)) {
            sorted.push(expiry.clone());
        }
    }
    sorted
}

fn read_files(config: &Config, zones: &[ZoneReport]) -> Vec<CertificateExpiry> {
    let encrypted = &config.encrypted;
    let mut expiries = Vec::new();
    if encrypted.has_listeners()
        && let Some(path) = &encrypted.cert_file
    {
        expiries.extend(in_file(CertificateRole::Encrypted, path));
    }
    for zone in zones {
        let Some(api) = &zone.api else { continue };
        let Some(files) = api.certificate_files() else {
            continue;
        };
        for path in &files.authorities {
            expiries.extend(in_file(CertificateRole::ConsulCa, path));
        }
        if let Some(path) = &files.own {
            expiries.extend(in_file(CertificateRole::ConsulClient, path));
        }
    }
    expiries
}

/// Errors are ignored: the file has just been loaded for use, and whatever is wrong with it was reported then.
fn in_file(role: CertificateRole, path: &Path) -> Vec<CertificateExpiry> {
    let text = read_file(path).unwrap_or_default();
    let certificates = CertificateDer::pem_slice_iter(text.as_bytes()).flatten();
    certificates
        .filter_map(|der| expiry(role, path.display().to_string(), &der).ok())
        .collect()
}

/// The configured agent of each zone that uses TLS, and those of its backends, by URL.
fn tls_agents(zones: &[ZoneReport]) -> BTreeMap<String, AgentClient> {
    let mut agents = BTreeMap::new();
    for zone in zones {
        let Some(api) = &zone.api else { continue };
        if api.certificate_files().is_none() {
            continue;
        }
        let backends = zone
            .backends
            .iter()
            .filter_map(|backend| agent_of(api, backend));
        for agent in backends.chain([api.clone()]) {
            agents.insert(agent.to_string(), agent);
        }
    }
    agents
}

async fn look_at(url: &str, agent: &AgentClient) -> Option<CertificateExpiry> {
    let certificate = agent.presented_certificate(HANDSHAKE_TIMEOUT).await?;
    expiry(CertificateRole::ConsulAgent, url.into(), &certificate).ok()
}

fn expiry(
    role: CertificateRole,
    source: String,
    certificate: &[u8],
) -> der::Result<CertificateExpiry> {
    let certificate = Certificate::from_der(certificate)?;
    let fields = certificate.tbs_certificate();
    // A leading zero only keeps the number positive.
    let digits = match fields.serial_number().as_bytes() {
        [0, rest @ ..] if !rest.is_empty() => rest,
        all => all,
    };
    let serial = digits.iter().map(|byte| format!("{byte:02X}")).collect();
    Ok(CertificateExpiry {
        expires: SystemTime::UNIX_EPOCH + fields.validity().not_after.to_unix_duration(),
        role,
        source,
        serial,
    })
}
