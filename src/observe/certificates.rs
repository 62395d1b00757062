//! When the certificates in use expire: the gateway's own, and those that Consul's agents present.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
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
    consul::Client,
    control::health::{ZoneReport, ZoneReports, agent_of},
    text::read_file,
};

/// Each look costs an agent a TLS handshake, and certificates change rarely.
const LOOK_INTERVAL: Duration = Duration::from_secs(300);
/// For an agent whose certificate has not been seen yet, such as one that is still starting.
const RETRY_INTERVAL: Duration = Duration::from_secs(10);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// Presented to clients of DNS over TLS and HTTPS.
    Encrypted,
    ConsulCa,
    /// Presented to Consul.
    ConsulClient,
    /// Presented by Consul.
    ConsulAgent,
}

impl Role {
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
    pub role: Role,
    /// The file, or the agent's URL.
    pub source: String,
    /// As `openssl x509 -serial` prints it. It tells the certificates of one file apart.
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
            presented.extend(
                seen.into_iter()
                    .flatten()
                    .map(|expiry| (expiry.source.clone(), expiry)),
            );
            publish(&presented);

            let pause = if presented.len() < agents.len() {
                RETRY_INTERVAL
            } else {
                LOOK_INTERVAL
            };
            let other_backends = async {
                zones
                    .wait_for(|zones| tls_agents(zones).keys().ne(agents.keys()))
                    .await
                    .is_ok()
            };
            tokio::select! {
                Ok(()) = config.changed() => break,
                Ok(true) | Err(_) = timeout(pause, other_backends) => {}
                else => return,
            }
        }
    }
}

/// Zones may share a file, and a series may appear only once.
fn distinct<'a>(expiries: impl Iterator<Item = &'a CertificateExpiry>) -> Vec<CertificateExpiry> {
    let mut seen = BTreeSet::new();
    let sorted = BTreeSet::from_iter(expiries).into_iter();
    sorted
        .filter(|it| seen.insert((it.role, &it.source, &it.serial)))
        .cloned()
        .collect()
}

fn read_files(config: &Config, zones: &[ZoneReport]) -> Vec<CertificateExpiry> {
    let listens =
        !(config.encrypted.tls_listen.is_empty() && config.encrypted.https_listen.is_empty());
    let mut files: Vec<(Role, &PathBuf)> = Vec::new();
    files.extend(
        config
            .encrypted
            .cert_file
            .iter()
            .filter(|_| listens)
            .map(|path| (Role::Encrypted, path)),
    );
    for named in zones
        .iter()
        .filter_map(|zone| zone.api.as_ref()?.certificate_files())
    {
        files.extend(named.authorities.iter().map(|path| (Role::ConsulCa, path)));
        files.extend(named.own.iter().map(|path| (Role::ConsulClient, path)));
    }
    files
        .into_iter()
        .flat_map(|(role, path)| in_file(role, path))
        .collect()
}

/// The file has just been loaded for use, and whatever is wrong with it was reported then.
fn in_file(role: Role, path: &Path) -> Vec<CertificateExpiry> {
    let text = read_file(path).unwrap_or_default();
    let certificates = CertificateDer::pem_slice_iter(text.as_bytes()).flatten();
    certificates
        .filter_map(|der| expiry(role, path.display().to_string(), &der).ok())
        .collect()
}

/// The configured agent of each zone that uses TLS, and those of its backends, by URL.
fn tls_agents(zones: &[ZoneReport]) -> BTreeMap<String, Client> {
    let mut agents = BTreeMap::new();
    for zone in zones {
        let Some(api) = zone
            .api
            .as_ref()
            .filter(|api| api.certificate_files().is_some())
        else {
            continue;
        };
        let backends = zone
            .backends
            .iter()
            .filter_map(|backend| agent_of(api, backend));
        agents.extend(
            backends
                .chain([api.clone()])
                .map(|agent| (agent.to_string(), agent)),
        );
    }
    agents
}

async fn look_at(url: &str, agent: &Client) -> Option<CertificateExpiry> {
    expiry(
        Role::ConsulAgent,
        url.into(),
        &agent.presented_certificate(HANDSHAKE_TIMEOUT).await?,
    )
    .ok()
}

fn expiry(role: Role, source: String, certificate: &[u8]) -> der::Result<CertificateExpiry> {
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
