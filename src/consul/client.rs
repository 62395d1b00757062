//! One agent's API, and which credentials that agent is given.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    path::Path,
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use reqwest::header::HeaderValue;
use serde::de::DeserializeOwned;
use url::{Host, Url};

use super::{
    ApiError, ApiReply,
    connections::{AgentConnections, ApiRequest},
    settings::{CertificateFiles, Settings, environment},
};
use crate::{config::ConsulConfig, host::LocalAddresses, text::excerpt};

/// The most that a blocking query asks to wait. Consul adds up to a sixteenth, and 1.22.4 and many proxies cut a
/// response at 30 s.
pub const LONGEST_WAIT: Duration = Duration::from_secs(25);
/// When a blocking query is given up.
const WAIT_LIMIT: Duration = Duration::from_secs(29);

/// Why the gateway knows of an agent, which decides whether it may be given the token.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Standing {
    /// The operator named the agent.
    Named,
    /// Raft lists the agent, which gets the credentials, unless they were meant for this host only.
    Listed,
    /// Only a saved list of version 1 has the agent, which gets no credentials.
    Unconfirmed,
}

/// One agent's HTTP API. Its `Display` is the agent's URL, with no secret in it.
#[derive(Clone)]
pub struct AgentClient {
    settings: Arc<Settings>,
    connections: Arc<AgentConnections>,
    /// Where the agent is.
    location: Url,
    sends_token: bool,
}

impl AgentClient {
    /// The agent at the configured URL. Reads the token and the certificates, and sends nothing.
    pub fn new(config: &ConsulConfig) -> anyhow::Result<Self> {
        Self::with(Settings::read(config, &environment)?)
    }

    /// Stands in for a client that could not be made. Each of its requests fails with `fault`, and sends nothing.
    pub fn unusable(config: &ConsulConfig, fault: &anyhow::Error) -> anyhow::Result<Self> {
        Self::with(Settings::unusable(config, format!("{fault:#}")))
    }

    fn with(settings: Settings) -> anyhow::Result<Self> {
        // An error means that a provider is installed already.
        #[expect(deprecated, reason = "ring is the one provider that is built in")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let location = settings.url.clone();
        let name = settings
            .tls
            .as_ref()
            .and_then(|tls| tls.server_name.as_deref());
        let connections = AgentConnections::to(
            &location,
            settings.socket.as_ref(),
            name,
            settings.tls.as_ref(),
        )
        .context("cannot use the certificates and key of [zones.consul]")?;
        Ok(Self {
            settings: Arc::new(settings),
            connections,
            location,
            sends_token: true,
        })
    }

    /// The agent at `ip`, with the configured scheme and port, and the credentials that its standing allows.
    pub fn at(&self, ip: IpAddr, standing: Standing) -> Result<Self, ApiError> {
        let settings = if self.may_have_credentials(ip, standing) {
            self.settings.clone()
        } else {
            Arc::new(self.settings.without_credentials())
        };
        if self.is_at(ip) {
            return Ok(Self {
                settings,
                ..self.clone()
            });
        }
        let mut location = self.settings.url.clone();
        // Only URLs that cannot have a host fail here, and ours has one.
        let _ = location.set_ip_host(ip);
        let tls = self.settings.tls.as_ref();
        let server_name = match tls {
            Some(_) => self.connections.server_name(),
            None => None,
        };
        let connections = AgentConnections::to(&location, None, server_name, tls)?;
        Ok(Self {
            settings,
            connections,
            location,
            sends_token: self.sends_token,
        })
    }

    fn may_have_credentials(&self, ip: IpAddr, standing: Standing) -> bool {
        let settings = &self.settings;
        if settings.token.is_none() && settings.basic_auth.is_none() {
            return true;
        }
        // Variables that were set for Consul's own commands are no consent to send a token to another host.
        if settings.is_implied {
            let is_local = || LocalAddresses::read().is_ok_and(|local| local.contains(ip));
            return standing != Standing::Unconfirmed && (ip.is_loopback() || is_local());
        }
        self.is_at(ip)
            || match standing {
                Standing::Named => true,
                Standing::Listed => !settings.is_for_this_host_only(),
                Standing::Unconfirmed => false,
            }
    }

    /// Whether the zone has no `[zones.consul]`. Only its backends are then asked, by [`AgentClient::at`].
    pub fn is_implied(&self) -> bool {
        self.settings.is_implied
    }

    /// Whether this is the API of the agent whose DNS is at `ip`.
    pub fn is_at(&self, ip: IpAddr) -> bool {
        match self.location.host() {
            Some(Host::Ipv4(own)) => own == ip,
            Some(Host::Ipv6(own)) => own == ip,
            Some(Host::Domain(name)) => {
                name == "localhost" && (ip == Ipv4Addr::LOCALHOST || ip == Ipv6Addr::LOCALHOST)
            }
            None => false,
        }
    }

    /// `None` for a host name or a Unix socket.
    pub(super) fn tcp_address(&self) -> Option<IpAddr> {
        if self.socket().is_some() {
            return None;
        }
        match self.location.host()? {
            Host::Ipv4(address) => Some(address.into()),
            Host::Ipv6(address) => Some(address.into()),
            Host::Domain(_) => None,
        }
    }

    /// Whether the agent is reached without leaving this host.
    pub(super) fn is_local(&self) -> bool {
        self.socket().is_some()
            || self.is_at(Ipv4Addr::LOCALHOST.into())
            || self.tcp_address().is_some_and(|ip| ip.is_loopback())
    }

    /// Only the configured agent is behind the Unix socket.
    fn socket(&self) -> Option<&Path> {
        if self.location != self.settings.url {
            return None;
        }
        self.settings.socket.as_deref()
    }

    /// The same agent asked with no token, so that it falls back on its default one.
    pub fn without_token(&self) -> Self {
        Self {
            sends_token: false,
            ..self.clone()
        }
    }

    pub fn has_token(&self) -> bool {
        self.token().is_some()
    }

    fn token(&self) -> Option<&HeaderValue> {
        if !self.sends_token {
            return None;
        }
        self.settings.token.as_ref()
    }

    /// `None` without TLS.
    pub fn certificate_files(&self) -> Option<&CertificateFiles> {
        self.settings.tls.as_ref().map(|tls| &tls.files)
    }

    /// The certificate that the agent presents now, in DER, if the handshake succeeds.
    pub async fn presented_certificate(&self, timeout: Duration) -> Option<Vec<u8>> {
        self.connections
            .presented_certificate(self.settings.tls.as_ref()?, timeout)
            .await
    }

    /// Fetches JSON from a path with its query, such as `/v1/catalog/services?stale`.
    ///
    /// The timeout starts when the request is sent, which may be after other reads of this agent have ended.
    pub async fn get<T: DeserializeOwned>(
        &self,
        path: &str,
        timeout: Duration,
    ) -> Result<ApiReply<T>, ApiError> {
        self.request(path.into(), timeout, false).await
    }

    /// Like [`AgentClient::get`], once the index passes `index` or the wait ends. An equal query that waits is joined.
    pub(super) async fn get_blocking<T: DeserializeOwned>(
        &self,
        path: &str,
        index: u64,
    ) -> Result<ApiReply<T>, ApiError> {
        let separator = if path.contains('?') { '&' } else { '?' };
        self.request(
            format!(
                "{path}{separator}index={index}&wait={}s",
                LONGEST_WAIT.as_secs()
            ),
            WAIT_LIMIT,
            true,
        )
        .await
    }

    /// For a further pool of connections to the same agent.
    pub(super) fn http_builder(&self) -> reqwest::ClientBuilder {
        self.connections.http_builder(self.settings.tls.as_ref())
    }

    /// Sends a request over such a pool, for the sake of its reply's headers.
    pub(super) async fn get_over(
        &self,
        http: &reqwest::Client,
        path: String,
        timeout: Duration,
    ) -> Result<ApiReply<()>, ApiError> {
        let request = self.authorized(path, timeout, false)?;
        Ok(self.connections.send(http, &request).await?.with_body(()))
    }

    fn authorized(
        &self,
        path: String,
        timeout: Duration,
        blocking: bool,
    ) -> Result<ApiRequest, ApiError> {
        if let Some(fault) = &self.settings.fault {
            return Err(ApiError::NoCredentials(fault.clone()));
        }
        Ok(ApiRequest {
            path,
            token: self.token().cloned(),
            basic_auth: self.settings.basic_auth.clone(),
            timeout,
            blocking,
        })
    }

    async fn request<T: DeserializeOwned>(
        &self,
        path: String,
        timeout: Duration,
        blocking: bool,
    ) -> Result<ApiReply<T>, ApiError> {
        let request = self.authorized(path, timeout, blocking)?;
        let reply = self.connections.get(request).await?;
        match serde_json::from_slice(&reply.body) {
            Ok(body) => Ok(reply.with_body(body)),
            Err(error) => Err(ApiError::Malformed(excerpt(&error.to_string()))),
        }
    }
}

/// Equal clients reach the same agent with the same rights.
impl PartialEq for AgentClient {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.connections, &other.connections)
            && self.settings.fault == other.settings.fault
            && self.token() == other.token()
            && self.settings.basic_auth == other.settings.basic_auth
    }
}

impl fmt::Display for AgentClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.socket() {
            Some(path) => write!(f, "unix://{}", path.display()),
            _ => f.write_str(self.location.as_str().trim_end_matches('/')),
        }
    }
}
