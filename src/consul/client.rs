use std::{
    env, fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    str::FromStr,
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use reqwest::{
    dns::{Addrs, Name, Resolve, Resolving},
    header::HeaderMap,
    redirect,
};
use serde::de::DeserializeOwned;
use url::{Host, Url};

use super::{ApiError, error::printable, settings::Settings};
use crate::config::ConsulConfig;

/// Enough for the member list of a datacenter of 10,000 nodes.
const MAX_BODY: usize = 16 << 20;

/// One agent's HTTP API. Its `Display` is the agent's URL, with no secret in it.
#[derive(Clone)]
pub struct Client {
    settings: Arc<Settings>,
    http: reqwest::Client,
    /// Where the agent is.
    location: Url,
    /// What requests are addressed to: the location, under the name that its certificate bears.
    base: Url,
    sends_token: bool,
}

/// A successful reply, with what Consul's headers say about its freshness.
#[derive(Debug, Clone)]
pub struct Reply<T> {
    pub body: T,
    pub index: Option<u64>,
    pub known_leader: Option<bool>,
    pub last_contact: Option<Duration>,
}

impl Client {
    /// The agent at the configured URL. Reads the token and the certificates, and sends nothing.
    pub fn new(config: &ConsulConfig) -> anyhow::Result<Self> {
        let settings = Settings::read(config, &|name| env::var(name).ok().filter(|value| !value.is_empty()))?;
        // An error means that a provider is installed already.
        #[expect(deprecated, reason = "ring is the one provider that is built in")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let location = settings.url.clone();
        let name = settings.tls.as_ref().and_then(|tls| tls.server_name.clone());
        Self::build(Arc::new(settings), location, name.as_deref(), true)
            .context("cannot use the certificates and key of [zones.consul]")
    }

    /// The agent at `ip`, with the configured scheme, port and credentials.
    pub fn at(&self, ip: IpAddr) -> Result<Self, ApiError> {
        if self.is_at(ip) {
            return Ok(self.clone());
        }
        let mut location = self.settings.url.clone();
        // Only URLs that cannot have a host fail here, and ours has one.
        let _ = location.set_ip_host(ip);
        let name = self.settings.tls.as_ref().and(self.base.domain());
        if name.is_none() && self.settings.socket.is_none() {
            return Ok(Self { base: location.clone(), location, ..self.clone() });
        }
        Ok(Self::build(self.settings.clone(), location, name, false)?)
    }

    /// Whether this is the API of the agent whose DNS is at `ip`.
    pub fn is_at(&self, ip: IpAddr) -> bool {
        match self.location.host() {
            Some(Host::Ipv4(own)) => own == ip,
            Some(Host::Ipv6(own)) => own == ip,
            Some(Host::Domain(name)) => name == "localhost" && (ip == Ipv4Addr::LOCALHOST || ip == Ipv6Addr::LOCALHOST),
            None => false,
        }
    }

    /// The same agent asked with no token, so that it falls back on its default one.
    pub fn without_token(&self) -> Self {
        Self { sends_token: false, ..self.clone() }
    }

    fn build(settings: Arc<Settings>, location: Url, name: Option<&str>, own: bool) -> reqwest::Result<Self> {
        // A redirect would carry the token to wherever it points.
        let mut builder = reqwest::Client::builder()
            .no_proxy()
            .redirect(redirect::Policy::none())
            .user_agent(concat!("dnsgate/", env!("CARGO_PKG_VERSION")))
            .pool_max_idle_per_host(2);
        if let Some(socket) = settings.socket.as_ref().filter(|_| own) {
            builder = builder.unix_socket(socket.as_path());
        }
        match &settings.tls {
            // Plain HTTP needs no authorities, and the system's take memory.
            None => builder = builder.tls_certs_only([]),
            Some(tls) => {
                builder = builder.tls_danger_accept_invalid_certs(!tls.verify);
                if !tls.authorities.is_empty() {
                    builder = builder.tls_certs_only(tls.authorities.clone());
                }
                if let Some(identity) = &tls.identity {
                    builder = builder.identity(identity.clone());
                }
            }
        }
        let mut base = location.clone();
        if name.is_some() && base.set_host(name).is_ok() {
            let host = location.host_str().unwrap_or_default().trim_matches(['[', ']']);
            builder = builder.dns_resolver(ResolveAs(host.into()));
        }
        Ok(Self { http: builder.build()?, settings, location, base, sends_token: true })
    }

    /// Fetches JSON from a path with its query, such as `/v1/catalog/services?stale`.
    pub async fn get<T: DeserializeOwned>(&self, path: &str, timeout: Duration) -> Result<Reply<T>, ApiError> {
        let url = format!("{}{path}", self.base.as_str().trim_end_matches('/'));
        let mut request = self.http.get(url).timeout(timeout);
        let token = self.settings.token.as_ref();
        if let Some(token) = token.filter(|_| self.sends_token) {
            request = request.header("x-consul-token", token);
        }
        if let Some((user, password)) = &self.settings.basic_auth {
            request = request.basic_auth(user, password.as_ref());
        }
        let mut response = request.send().await?;
        let mut bytes = Vec::new();
        while let Some(chunk) = response.chunk().await? {
            if bytes.len() + chunk.len() > MAX_BODY {
                return Err(ApiError::Malformed(format!("it is larger than {} MiB", MAX_BODY >> 20)));
            }
            bytes.extend_from_slice(&chunk);
        }
        // Failed reads carry freshness headers too, with misleading values.
        if !response.status().is_success() {
            let mut text = String::from_utf8_lossy(&bytes).into_owned();
            if let Some(token) = token.and_then(|token| token.to_str().ok()) {
                text = text.replace(token, "<token>");
            }
            return Err(ApiError::from_status(response.status(), &text));
        }
        let headers = response.headers();
        Ok(Reply {
            body: serde_json::from_slice(&bytes).map_err(|error| ApiError::Malformed(printable(&error.to_string())))?,
            index: header(headers, "x-consul-index"),
            known_leader: header(headers, "x-consul-knownleader"),
            last_contact: header(headers, "x-consul-lastcontact").map(Duration::from_millis),
        })
    }
}

fn header<T: FromStr>(headers: &HeaderMap, name: &str) -> Option<T> {
    headers.get(name)?.to_str().ok()?.parse().ok()
}

impl fmt::Display for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.settings.socket {
            Some(path) if self.location == self.settings.url => write!(f, "unix://{}", path.display()),
            _ => f.write_str(self.location.as_str().trim_end_matches('/')),
        }
    }
}

/// Connects to one host, whatever name the request bears.
struct ResolveAs(Arc<str>);

impl Resolve for ResolveAs {
    fn resolve(&self, _: Name) -> Resolving {
        let host = self.0.clone();
        Box::pin(async move {
            let addresses: Vec<_> = tokio::net::lookup_host((&*host, 0)).await?.collect();
            Ok(Box::new(addresses.into_iter()) as Addrs)
        })
    }
}
