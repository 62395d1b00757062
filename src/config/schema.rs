//! Every key: its type, default, range and meaning. `docs/configuration.md` must have a row for each.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use bytesize::ByteSize;
use ipnet::IpNet;
use serde::{Deserialize, Serialize, Serializer};

use super::{
    BackendSpec,
    kind::{
        Key,
        Kind::{self, *},
        format_size,
    },
};
use crate::policy::{DomainName, FixedType, Oversize, Strategy, ZoneKind};

const PRIVATE_RANGES: &[&str] = &[
    "127.0.0.0/8",
    "::1/128",
    "10.0.0.0/8",
    "172.16.0.0/12",
    "192.168.0.0/16",
    "100.64.0.0/10",
    "fc00::/7",
];
/// A host that gives its containers such an address for DNS also asks from it.
const LINK_LOCAL_RANGES: &[&str] = &["169.254.0.0/16", "fe80::/10"];
/// Where Cloud DNS forwards from.
const CLOUD_DNS_RANGES: &[&str] = &["35.199.192.0/19"];
/// Where Google's load balancer and autohealing checks come from.
pub const HEALTH_CHECK_RANGES: &[&str] =
    &["35.191.0.0/16", "130.211.0.0/22", "2600:2d00:1:b029::/64"];

const NETWORKS: Kind = List(&Network);
const COUNT: Kind = Number(1, 1_000_000);
const ZERO: Duration = Duration::ZERO;

/// Makes one declaration of a table into its struct, its defaults and its list of keys.
///
/// Each key is `name: Type = default => Kind;`, with `, needs_restart` after the kind if a reload cannot change it.
/// A field without a kind is not a key.
macro_rules! table {
    (
        $(#[$table_attribute:meta])*
        $table:ident {
            $($(#[$attribute:meta])* $field:ident: $type:ty = $default:expr $(=> $kind:expr $(, $mark:ident)?)?;)*
        }
    ) => {
        $(#[$table_attribute])*
        #[derive(Debug, Clone, PartialEq, serde::Serialize, serde::Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct $table {
            $($(#[$attribute])* pub $field: $type,)*
        }

        impl Default for $table {
            fn default() -> Self {
                Self { $($field: $default,)* }
            }
        }

        impl $table {
            pub(super) const KEYS: &[Key] =
                &[$($(Key::new(stringify!($field), $kind)$(.$mark())?,)?)*];
        }
    };
}

table! {
    Config {
        server: ServerConfig = Default::default() => Table(ServerConfig::KEYS);
        admin: AdminConfig = Default::default() => Table(AdminConfig::KEYS);
        zones: Vec<ZoneConfig> = vec![Default::default()] => Tables(ZoneConfig::KEYS);
        #[serde(skip_serializing_if = "Vec::is_empty")]
        records: Vec<RecordConfig> = Vec::new() => Tables(RecordConfig::KEYS);
        health: HealthConfig = Default::default() => Table(HealthConfig::KEYS);
        cache: CacheConfig = Default::default() => Table(CacheConfig::KEYS);
        limits: LimitsConfig = Default::default() => Table(LimitsConfig::KEYS);
        rate_limit: RateLimitConfig = Default::default() => Table(RateLimitConfig::KEYS);
        nftables: NftablesConfig = Default::default() => Table(NftablesConfig::KEYS);
        encrypted: EncryptedConfig = Default::default() => Table(EncryptedConfig::KEYS);
        log: LogConfig = Default::default() => Table(LogConfig::KEYS);
        query_log: QueryLogConfig = Default::default() => Table(QueryLogConfig::KEYS);
        metrics: MetricsConfig = Default::default() => Table(MetricsConfig::KEYS);
        /// The part of [`Config::warnings`] that is about how the sources were written.
        #[serde(skip)]
        source_warnings: Vec<String> = Vec::new();
        /// Whether `server.cloud_ranges` was written, rather than left to its default.
        #[serde(skip)]
        has_cloud_ranges: bool = false;
    }
}

table! {
    ServerConfig {
        listen: Vec<SocketAddr> = vec![(Ipv4Addr::UNSPECIFIED, 53).into(), (Ipv6Addr::UNSPECIFIED, 53).into()]
            => List(&Listener(53));
        allow: Vec<IpNet> = networks(&[PRIVATE_RANGES, LINK_LOCAL_RANGES, CLOUD_DNS_RANGES]) => NETWORKS;
        /// By default, one for each core.
        workers: Option<usize> = None => Number(1, 1024), needs_restart;
        /// How long the gateway is unready but still answers, after SIGTERM.
        #[serde(with = "humantime_serde")]
        drain: Duration = ZERO => Time(ZERO, seconds(300));
        /// By default, what each client offers, but 1,232 for `cloud_ranges`.
        max_udp_size: Option<u16> = None => Number(512, 65_507);
        /// Each UDP listener's buffer, which holds the queries that arrive during a restart.
        #[serde(serialize_with = "exact_size")]
        receive_buffer: ByteSize = ByteSize::mib(4) => Size(ByteSize::kib(4), ByteSize::mib(512));
        /// Gives all UDP queries for a name to one worker, rather than all those from a client's port.
        steer_by_name: bool = true => Switch;
        /// Load balancer addresses whose absence is reported, besides `nftables.rewrite_source`.
        vips: Vec<IpAddr> = Vec::new() => List(&Address);
        /// The cloud forwarders' ranges, for "last heard from" and the default size of replies.
        cloud_ranges: Vec<IpNet> = networks(&[CLOUD_DNS_RANGES]) => NETWORKS;
        state_dir: PathBuf = "/var/lib/dnsgate".into() => Path;
        /// The answer to NSID and `id.server`: printable ASCII, at most 255 characters.
        identity: Option<String> = None => Word;
    }
}

table! {
    AdminConfig {
        listen: SocketAddr = (Ipv4Addr::LOCALHOST, 9153).into() => Listener(9153), needs_restart;
        socket: PathBuf = "/run/dnsgate/control.sock".into() => Path, needs_restart;
        allow: Vec<IpNet> = networks(&[PRIVATE_RANGES, HEALTH_CHECK_RANGES]) => NETWORKS;
    }
}

table! {
    ZoneConfig {
        name: DomainName = "consul".parse().expect("a valid name") => Name;
        backends: Vec<BackendSpec> = vec![BackendSpec::Address { ip: Ipv4Addr::LOCALHOST.into(), interface: None, port: None }]
            => List(&Backend);
        kind: ZoneKind = ZoneKind::Consul => Choice(&["consul", "dns"]);
        /// More suffixes for the same data.
        aliases: Vec<DomainName> = Vec::new() => List(&Name);
        /// Narrows `server.allow`.
        allow: Option<Vec<IpNet>> = None => NETWORKS;
        /// The zone that is asked for the names that this one does not have.
        fallback: Option<DomainName> = None => Name;
        /// Never used as backends.
        exclude: Vec<IpNet> = Vec::new() => NETWORKS;
        /// Names that must each resolve to an address. Empty means the kind's default probe.
        probe: Vec<DomainName> = Vec::new() => List(&Name);
        #[serde(with = "humantime_serde")]
        deadline: Duration = seconds(2) => Time(millis(50), seconds(30));
        #[serde(with = "humantime_serde")]
        min_ttl: Duration = ZERO => Time(ZERO, hours(24));
        /// Services and prepared queries that never get a last good answer.
        never_stale: Vec<String> = Vec::new() => List(&ServicePattern);
        strategy: Strategy = Strategy::Hedge => Choice(&["hedge", "race", "ordered"]);
        /// How many backends the `race` strategy asks at once.
        fanout: usize = 2 => Number(1, 8);
        confirm_nxdomain: bool = true => Switch;
        oversize: Oversize = Oversize::Truncate => Choice(&["truncate", "subset"]);
        /// Adds the client's subnet to prepared queries.
        client_subnet: bool = false => Switch;
        /// Makes the gateway unready while this zone has no usable backend, whatever the others have.
        required: bool = false => Switch;
        /// As written. [`ZoneConfig::api`] gives what is in effect.
        consul: Option<ConsulConfig> = None => Table(ConsulConfig::KEYS);
    }
}

table! {
    /// Consul's HTTP API. A key that is absent falls back on its usual `CONSUL_*` variable.
    ConsulConfig {
        /// With the API off, only DNS probes decide health.
        enabled: bool = true => Switch;
        /// By default `CONSUL_HTTP_ADDR`, else `http://127.0.0.1:8500`.
        http: Option<url::Url> = None => Url;
        discover: bool = true => Switch;
        /// An agent that last heard from its leader longer ago than this is stale.
        #[serde(with = "humantime_serde")]
        max_lag: Duration = seconds(2) => Time(millis(100), hours(1));
        /// The datacenter that the backends must be in. By default, the datacenter is inferred.
        datacenter: Option<String> = None => Word;
        /// Reuses answers until the catalog changes.
        watch: bool = true => Switch;
        /// How long an answer may outlast a change that moves no index, such as one to ACLs.
        #[serde(with = "humantime_serde")]
        watch_max_age: Duration = seconds(5) => Time(millis(100), hours(1));
        /// Agents whose node has all of this metadata are asked first.
        #[serde(skip_serializing_if = "BTreeMap::is_empty")]
        prefer_node_meta: BTreeMap<String, String> = BTreeMap::new() => Pairs;
        token_file: Option<PathBuf> = None => Credential;
        ca_file: Option<PathBuf> = None => Credential;
        cert_file: Option<PathBuf> = None => Credential;
        key_file: Option<PathBuf> = None => Credential;
        tls_server_name: Option<String> = None => Word;
        /// The zone has no such table, so the API is used only where it turns out to answer.
        #[serde(skip)]
        is_implied: bool = false;
    }
}

table! {
    /// The fixed records of one name and type.
    RecordConfig {
        /// Required.
        #[serde(deserialize_with = "super::names::record_name")]
        name: Option<DomainName> = None => RecordName;
        r#type: FixedType = FixedType::A => Choice(FixedType::NAMES);
        /// The data of each record, as a zone file has it.
        values: Vec<String> = Vec::new() => List(&Text);
        #[serde(with = "humantime_serde")]
        ttl: Duration = seconds(5) => Time(ZERO, hours(7 * 24));
    }
}

table! {
    HealthConfig {
        #[serde(with = "humantime_serde")]
        interval: Duration = seconds(1) => Time(millis(10), hours(1));
        #[serde(with = "humantime_serde")]
        timeout: Duration = millis(900) => Time(millis(10), seconds(60));
        /// Good probes in a row that bring a backend back.
        rise: u32 = 2 => COUNT;
        /// Failed probes in a row that take a backend out.
        fall: u32 = 2 => COUNT;
    }
}

table! {
    CacheConfig {
        enabled: bool = true => Switch;
        /// How long after it expires an answer may cover an outage.
        #[serde(with = "humantime_serde")]
        max_stale: Duration = hours(1) => Time(ZERO, hours(7 * 24));
        /// The TTL of a last good answer.
        #[serde(with = "humantime_serde")]
        stale_ttl: Duration = seconds(5) => Time(ZERO, hours(1));
        #[serde(serialize_with = "exact_size")]
        size: ByteSize = ByteSize::mib(64) => Size(ByteSize::b(0), ByteSize::gib(64));
        /// Keeps last good answers in `server.state_dir` across restarts.
        persist: bool = true => Switch;
    }
}

table! {
    LimitsConfig {
        /// Distinct questions in flight, for each zone and worker. One datacenter's names get at most half.
        flights: usize = 8192 => COUNT;
        /// Clients waiting, for each zone and worker. One datacenter's names get at most half.
        waiters: usize = 32768 => COUNT;
        /// Unanswered attempts, for each backend and worker.
        backend_attempts: usize = 6144 => COUNT;
        /// At either connection cap, the connection that has been idle longest makes room.
        tcp_connections: usize = 10_000 => COUNT;
        tcp_connections_per_client: usize = 2500 => COUNT;
        #[serde(with = "humantime_serde")]
        tcp_idle_timeout: Duration = seconds(10) => Time(millis(50), hours(1));
        /// How long a client may take to send one query, or to take one answer.
        #[serde(with = "humantime_serde")]
        tcp_frame_timeout: Duration = seconds(5) => Time(millis(50), hours(1));
        /// For the queries and unsent answers of all TCP, DoT and DoH clients.
        #[serde(serialize_with = "exact_size")]
        stream_memory: ByteSize = ByteSize::mib(64) => Size(ByteSize::mib(1), ByteSize::gib(64));
    }
}

table! {
    /// For each client address (each /64 on IPv6), over all workers. Excess queries are REFUSED.
    RateLimitConfig {
        /// Zero turns the limit off.
        queries_per_second: u32 = 0 => Number(0, 10_000_000);
        /// By default, one second's worth.
        burst: Option<u32> = None => Number(1, 10_000_000);
        exempt: Vec<IpNet> = networks(&[CLOUD_DNS_RANGES]) => NETWORKS;
    }
}

table! {
    NftablesConfig {
        enabled: bool = false => Switch;
        /// UDP replies to `rewrite_clients` leave from this address.
        rewrite_source: Option<IpAddr> = None => Address;
        rewrite_clients: Vec<IpNet> = networks(&[CLOUD_DNS_RANGES]) => NETWORKS;
        notrack: bool = false => Switch;
        /// Drops DNS from clients outside `server.allow` before it reaches the gateway.
        drop_unlisted: bool = false => Switch;
        /// Redirects port 53 to the listener's unprivileged port.
        redirect: bool = false => Switch;
        /// The `nft` program. By default, the usual places are searched.
        program: Option<PathBuf> = None => Program;
    }
}

table! {
    /// DNS over TLS and over HTTPS.
    EncryptedConfig {
        tls_listen: Vec<SocketAddr> = Vec::new() => List(&Listener(853)), needs_restart;
        https_listen: Vec<SocketAddr> = Vec::new() => List(&Listener(443)), needs_restart;
        https_path: String = "/dns-query".into() => UrlPath, needs_restart;
        cert_file: Option<PathBuf> = None => Credential;
        key_file: Option<PathBuf> = None => Credential;
        max_connections: usize = 1000 => COUNT;
    }
}

table! {
    LogConfig {
        level: LogLevel = LogLevel::Info => Choice(&["error", "warn", "info", "debug"]);
        format: LogFormat = LogFormat::Text => Choice(&["text", "json"]), needs_restart;
    }
}

table! {
    QueryLogConfig {
        /// Takes one JSON object a line.
        file: Option<PathBuf> = None => Path;
        /// `unix:///path`, or `tcp://host:port`.
        dnstap: Option<url::Url> = None => SocketUrl;
    }
}

table! {
    MetricsConfig {
        /// How many of the busiest services get series of their own.
        services: usize = 0 => Number(0, 1000);
    }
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

const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

const fn hours(count: u64) -> Duration {
    Duration::from_hours(count)
}

fn networks(groups: &[&[&str]]) -> Vec<IpNet> {
    groups
        .concat()
        .iter()
        .map(|text| text.parse().expect("a valid network"))
        .collect()
}

fn exact_size<S: Serializer>(size: &ByteSize, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&format_size(*size))
}
