use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use bytesize::ByteSize;
use ipnet::IpNet;
use serde::{Deserialize, Serialize, Serializer};

use super::{ZoneConfig, kind::format_size};

const PRIVATE_RANGES: &[&str] =
    &["127.0.0.0/8", "::1/128", "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "fc00::/7"];
/// Where Cloud DNS forwards from.
const CLOUD_DNS_RANGES: &[&str] = &["35.199.192.0/19"];
/// Where Google's load balancer and autohealing checks come from.
pub const HEALTH_CHECK_RANGES: &[&str] = &["35.191.0.0/16", "130.211.0.0/22", "2600:2d00:1:b029::/64"];

fn networks(groups: &[&[&str]]) -> Vec<IpNet> {
    groups.concat().iter().map(|text| text.parse().expect("a valid network")).collect()
}

fn exact_size<S: Serializer>(size: &ByteSize, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&format_size(*size))
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub server: ServerConfig,
    pub admin: AdminConfig,
    pub zones: Vec<ZoneConfig>,
    pub health: HealthConfig,
    pub cache: CacheConfig,
    pub limits: LimitsConfig,
    pub rate_limit: RateLimitConfig,
    pub nftables: NftablesConfig,
    pub encrypted: EncryptedConfig,
    pub log: LogConfig,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            server: ServerConfig::default(),
            admin: AdminConfig::default(),
            zones: vec![ZoneConfig::default()],
            health: HealthConfig::default(),
            cache: CacheConfig::default(),
            limits: LimitsConfig::default(),
            rate_limit: RateLimitConfig::default(),
            nftables: NftablesConfig::default(),
            encrypted: EncryptedConfig::default(),
            log: LogConfig::default(),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ServerConfig {
    pub listen: Vec<SocketAddr>,
    pub allow: Vec<IpNet>,
    /// Without it, one a core.
    pub workers: Option<usize>,
    #[serde(with = "humantime_serde")]
    pub drain: Duration,
    pub max_udp_size: u16,
    /// For each UDP listening socket. It holds the queries that arrive during a restart.
    #[serde(serialize_with = "exact_size")]
    pub receive_buffer: ByteSize,
    /// Gives all UDP queries for a name to one worker, rather than all those from a client's port.
    pub steer_by_name: bool,
    /// Load balancer addresses whose absence is reported, besides `nftables.rewrite_source`.
    pub vips: Vec<IpAddr>,
    /// The cloud forwarders' ranges, for "last heard from".
    pub cloud_ranges: Vec<IpNet>,
    pub state_dir: PathBuf,
}

impl Default for ServerConfig {
    fn default() -> Self {
        Self {
            listen: vec![(Ipv4Addr::UNSPECIFIED, 53).into(), (Ipv6Addr::UNSPECIFIED, 53).into()],
            allow: networks(&[PRIVATE_RANGES, CLOUD_DNS_RANGES]),
            workers: None,
            drain: Duration::ZERO,
            max_udp_size: 1232,
            receive_buffer: ByteSize::mib(4),
            steer_by_name: true,
            vips: Vec::new(),
            cloud_ranges: networks(&[CLOUD_DNS_RANGES]),
            state_dir: "/var/lib/dnsgate".into(),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AdminConfig {
    pub listen: SocketAddr,
    pub socket: PathBuf,
    pub allow: Vec<IpNet>,
}

impl Default for AdminConfig {
    fn default() -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 9153).into(),
            socket: "/run/dnsgate/control.sock".into(),
            allow: networks(&[PRIVATE_RANGES, HEALTH_CHECK_RANGES]),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HealthConfig {
    #[serde(with = "humantime_serde")]
    pub interval: Duration,
    #[serde(with = "humantime_serde")]
    pub timeout: Duration,
    /// Good probes in a row that bring a backend back.
    pub rise: u32,
    /// Failed probes in a row that take a backend out.
    pub fall: u32,
}

impl Default for HealthConfig {
    fn default() -> Self {
        Self { interval: Duration::from_secs(1), timeout: Duration::from_millis(900), rise: 2, fall: 2 }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CacheConfig {
    pub enabled: bool,
    #[serde(with = "humantime_serde")]
    pub max_stale: Duration,
    /// The TTL of a last good answer.
    #[serde(with = "humantime_serde")]
    pub stale_ttl: Duration,
    #[serde(serialize_with = "exact_size")]
    pub size: ByteSize,
}

impl Default for CacheConfig {
    fn default() -> Self {
        Self {
            enabled: true,
            max_stale: Duration::from_secs(3600),
            stale_ttl: Duration::from_secs(5),
            size: ByteSize::mib(64),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LimitsConfig {
    /// Distinct questions in flight, for each zone and worker. One datacenter's names get at most half.
    pub flights: usize,
    /// Clients waiting, for each zone and worker. One datacenter's names get at most half.
    pub waiters: usize,
    /// Unanswered attempts, for each backend and worker.
    pub backend_attempts: usize,
    /// At either connection cap, the connection that has been idle longest makes room.
    pub tcp_connections: usize,
    pub tcp_connections_per_client: usize,
    #[serde(with = "humantime_serde")]
    pub tcp_idle_timeout: Duration,
    /// How long a client may take to send one query, or to take one answer.
    #[serde(with = "humantime_serde")]
    pub tcp_frame_timeout: Duration,
}

impl Default for LimitsConfig {
    fn default() -> Self {
        Self {
            flights: 8192,
            waiters: 32768,
            backend_attempts: 6144,
            tcp_connections: 10_000,
            tcp_connections_per_client: 2500,
            tcp_idle_timeout: Duration::from_secs(10),
            tcp_frame_timeout: Duration::from_secs(5),
        }
    }
}

/// For each client address (each /64 on IPv6), over all workers. Excess queries are REFUSED.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RateLimitConfig {
    /// Zero turns the limit off.
    pub queries_per_second: u32,
    /// Without it, one second's worth.
    pub burst: Option<u32>,
    pub exempt: Vec<IpNet>,
}

impl Default for RateLimitConfig {
    fn default() -> Self {
        Self { queries_per_second: 0, burst: None, exempt: networks(&[CLOUD_DNS_RANGES]) }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NftablesConfig {
    pub enabled: bool,
    pub rewrite_source: Option<IpAddr>,
    pub rewrite_clients: Vec<IpNet>,
    pub notrack: bool,
    /// Drops DNS from clients outside `server.allow` before it reaches the gateway.
    pub drop_unlisted: bool,
    /// Redirects port 53 to the listener's unprivileged port.
    pub redirect: bool,
    /// The `nft` program. Without it, the usual places are searched.
    pub program: Option<PathBuf>,
}

impl Default for NftablesConfig {
    fn default() -> Self {
        Self {
            enabled: false,
            rewrite_source: None,
            rewrite_clients: networks(&[CLOUD_DNS_RANGES]),
            notrack: true,
            drop_unlisted: false,
            redirect: false,
            program: None,
        }
    }
}

/// DNS over TLS and over HTTPS.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct EncryptedConfig {
    pub tls_listen: Vec<SocketAddr>,
    pub https_listen: Vec<SocketAddr>,
    pub https_path: String,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    pub max_connections: usize,
}

impl Default for EncryptedConfig {
    fn default() -> Self {
        Self {
            tls_listen: Vec::new(),
            https_listen: Vec::new(),
            https_path: "/dns-query".into(),
            cert_file: None,
            key_file: None,
            max_connections: 1000,
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LogConfig {
    pub level: LogLevel,
    pub format: LogFormat,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LogLevel {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}
