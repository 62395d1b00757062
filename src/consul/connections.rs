//! The process's connections to one agent. Consul allows a client address 200, and zones and reloads share these.

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::{Arc, LazyLock, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use reqwest::{
    dns::{Addrs, Name, Resolve, Resolving},
    header::{HeaderMap, HeaderValue},
    redirect,
    tls::TlsInfo,
};
use tokio::sync::Semaphore;
use url::Url;

use super::{ApiError, ApiReply, settings::Tls};
use crate::net::coalesce::Coalescer;

/// Enough for the member list of a datacenter of 10,000 nodes.
const MAX_BODY: usize = 16 << 20;
/// A round's diagnosis makes three reads at once. With the blocking queries, an agent then sees at most about a dozen.
const MAX_SHORT_READS: usize = 6;

static OPEN: LazyLock<Mutex<HashMap<AgentEndpoint, Weak<AgentConnections>>>> =
    LazyLock::new(Mutex::default);

/// All that a connection depends on.
#[derive(Clone, PartialEq, Eq, Hash)]
struct AgentEndpoint {
    location: Url,
    socket: Option<PathBuf>,
    server_name: Option<String>,
    tls_digest: Option<u64>,
}

impl AgentEndpoint {
    /// The agent's location under the name that its certificate bears, if that is another.
    fn renamed(&self) -> Option<Url> {
        let mut url = self.location.clone();
        url.set_host(Some(self.server_name.as_deref()?)).ok()?;
        Some(url)
    }

    fn http_builder(&self, tls: Option<&Tls>) -> reqwest::ClientBuilder {
        // A redirect would carry the token to wherever it points.
        let mut builder = reqwest::Client::builder()
            .no_proxy()
            .redirect(redirect::Policy::none())
            .user_agent(concat!("dnsgate/", env!("CARGO_PKG_VERSION")));
        if let Some(socket) = &self.socket {
            builder = builder.unix_socket(socket.as_path());
        }
        match tls {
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
        if self.renamed().is_some() {
            let host = self.location.host_str().unwrap_or_default();
            builder = builder.dns_resolver(ResolveAs(host.trim_matches(['[', ']']).into()));
        }
        builder
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct ApiRequest {
    /// The path includes the query string.
    pub path: String,
    pub token: Option<HeaderValue>,
    pub basic_auth: Option<(String, Option<String>)>,
    pub timeout: Duration,
    pub blocking: bool,
}

type ApiResult = Result<ApiReply<Arc<Vec<u8>>>, ApiError>;

pub struct AgentConnections {
    endpoint: AgentEndpoint,
    http: reqwest::Client,
    /// What requests are addressed to: the agent's location, under the name that its certificate bears.
    base: Url,
    short_reads: Semaphore,
    requests: Coalescer<ApiRequest, ApiResult>,
}

impl AgentConnections {
    /// The connections that the process already has to this endpoint, or else a new and empty pool.
    pub fn to(
        location: &Url,
        socket: Option<&PathBuf>,
        server_name: Option<&str>,
        tls: Option<&Tls>,
    ) -> reqwest::Result<Arc<Self>> {
        let endpoint = AgentEndpoint {
            location: location.clone(),
            socket: socket.cloned(),
            server_name: server_name.map(Into::into),
            tls_digest: tls.map(|tls| tls.digest),
        };
        let mut open = OPEN.lock();
        if let Some(connections) = open.get(&endpoint).and_then(Weak::upgrade) {
            return Ok(connections);
        }
        let connections = Arc::new(Self::new(&endpoint, tls)?);
        open.retain(|_, connections| connections.strong_count() > 0);
        open.insert(endpoint, Arc::downgrade(&connections));
        Ok(connections)
    }

    fn new(endpoint: &AgentEndpoint, tls: Option<&Tls>) -> reqwest::Result<Self> {
        let builder = endpoint.http_builder(tls).http1_only().tls_info(true);
        Ok(Self {
            endpoint: endpoint.clone(),
            http: builder.pool_max_idle_per_host(MAX_SHORT_READS).build()?,
            base: endpoint.renamed().unwrap_or(endpoint.location.clone()),
            short_reads: Semaphore::new(MAX_SHORT_READS),
            requests: Coalescer::default(),
        })
    }

    /// For a further pool of connections to the same agent.
    pub fn http_builder(&self, tls: Option<&Tls>) -> reqwest::ClientBuilder {
        self.endpoint.http_builder(tls)
    }

    /// The name that the agent's certificate must bear, unless that is its address.
    pub fn server_name(&self) -> Option<&str> {
        self.base.domain()
    }

    /// Asks over a new connection, since an open one may date from before the agent got another certificate.
    pub async fn presented_certificate(&self, tls: &Tls, timeout: Duration) -> Option<Vec<u8>> {
        let fresh = Self::new(&self.endpoint, Some(tls)).ok()?;
        let request = fresh.http.get(self.url("/v1/status/leader?stale"));
        let response = request.timeout(timeout).send().await.ok()?;
        let handshake = response.extensions().get::<TlsInfo>()?;
        Some(handshake.peer_certificate()?.to_vec())
    }

    fn url(&self, path: &str) -> String {
        format!("{}{path}", self.base.as_str().trim_end_matches('/'))
    }

    /// Equal requests are sent once: a short read until it is sent, and a blocking query until it ends.
    ///
    /// A blocking query outlives its callers, because Consul counts a dropped one until its wait is over. The next
    /// caller, as after a reload, takes the query over.
    pub async fn get(self: &Arc<Self>, request: ApiRequest) -> ApiResult {
        let connections = self.clone();
        let send = move |request: ApiRequest, joinable| async move {
            if request.blocking {
                let _joinable = joinable;
                return connections.send(&connections.http, &request).await;
            }
            let _permit = connections.short_reads.acquire().await;
            drop(joinable);
            connections.send(&connections.http, &request).await
        };
        self.requests
            .run(request.clone(), |joinable| send(request, joinable))
            .await
    }

    pub async fn send(
        &self,
        http: &reqwest::Client,
        ApiRequest {
            path,
            token,
            basic_auth,
            timeout,
            ..
        }: &ApiRequest,
    ) -> ApiResult {
        let mut request = http.get(self.url(path)).timeout(*timeout);
        if let Some(token) = token {
            request = request.header("x-consul-token", token);
        }
        if let Some((user, password)) = basic_auth {
            request = request.basic_auth(user, password.as_ref());
        }
        let mut response = request.send().await?;
        let mut bytes = Vec::new();
        while let Some(chunk) = response.chunk().await? {
            if bytes.len() + chunk.len() > MAX_BODY {
                return Err(ApiError::Malformed(format!(
                    "it is larger than {} MiB",
                    MAX_BODY >> 20
                )));
            }
            bytes.extend_from_slice(&chunk);
        }
        // Failed reads carry freshness headers too, with misleading values.
        if !response.status().is_success() {
            let mut text = String::from_utf8_lossy(&bytes).into_owned();
            if let Some(token) = token.as_ref().and_then(|token| token.to_str().ok()) {
                text = text.replace(token, "<token>");
            }
            return Err(ApiError::from_status(response.status(), &text));
        }
        let headers = response.headers();
        Ok(ApiReply {
            body: Arc::new(bytes),
            index: header(headers, "x-consul-index"),
            known_leader: header(headers, "x-consul-knownleader"),
            last_contact: header(headers, "x-consul-lastcontact").map(Duration::from_millis),
            filtered_by_acls: header(headers, "x-consul-results-filtered-by-acls").unwrap_or(false),
            is_multiplexed: response.version() >= reqwest::Version::HTTP_2,
        })
    }
}

fn header<T: std::str::FromStr>(headers: &HeaderMap, name: &str) -> Option<T> {
    headers.get(name)?.to_str().ok()?.parse().ok()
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
