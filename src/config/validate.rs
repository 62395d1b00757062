//! Rules that span several keys. Each value has already been checked by itself.

use std::{
    cell::LazyCell,
    collections::HashMap,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::LazyLock,
};

use bytesize::ByteSize;

use super::{
    BackendSpec, Config, ConsulConfig, ZoneConfig,
    kind::format_size,
    names,
    problem::{KeyPath, Problem},
};
use crate::{
    host::LocalAddresses,
    net::loops::receiving_listener,
    policy::{DomainName, ZoneKind},
};

const DNS_PORT: u16 = 53;
const SMALLEST_CACHE: ByteSize = ByteSize::mib(1);
/// `sun_path` holds 108 bytes with the terminator.
const LONGEST_SOCKET_PATH: usize = 107;

impl ZoneConfig {
    /// The zone's name and its aliases.
    pub fn suffixes(&self) -> impl Iterator<Item = &DomainName> + Clone {
        std::iter::once(&self.name).chain(&self.aliases)
    }

    pub fn is_reverse(&self) -> bool {
        crate::wire::labels(self.name.wire()).last() == Some(b"arpa")
    }

    /// How to use Consul's API, if the zone does.
    pub fn api(&self) -> Option<&ConsulConfig> {
        static IMPLIED: LazyLock<ConsulConfig> = LazyLock::new(|| ConsulConfig {
            is_implied: true,
            ..ConsulConfig::default()
        });
        match &self.consul {
            Some(written) => written.enabled.then_some(written),
            None if self.kind == ZoneKind::Consul => Some(&IMPLIED),
            None => None,
        }
    }

    fn excludes(&self, backend: &BackendSpec) -> bool {
        matches!(backend, BackendSpec::Address { ip, .. } if self.exclude.iter().any(|network| network.contains(ip)))
    }
}

pub(super) fn conflicts(config: &Config) -> Vec<Problem> {
    let local = LazyCell::new(LocalAddresses::read);
    let is_local =
        |ip: IpAddr| ip.is_loopback() || local.as_ref().is_ok_and(|local| local.contains(ip));
    let zones = config
        .zones
        .iter()
        .flat_map(ZoneConfig::suffixes)
        .map(|name| (name.wire(), name))
        .collect();
    let mut rules = Rules {
        config,
        zones,
        is_local: &is_local,
        problems: Vec::new(),
    };
    rules.server();
    rules.listeners();
    rules.zones();
    rules.problems.extend(names::conflicts(config));
    rules.nftables();
    rules.encrypted();
    rules.problems
}

struct Rules<'a> {
    config: &'a Config,
    /// The zones' names and aliases, by their wire form.
    zones: HashMap<&'a [u8], &'a DomainName>,
    is_local: &'a dyn Fn(IpAddr) -> bool,
    problems: Vec<Problem>,
}

impl Rules<'_> {
    fn server(&mut self) {
        let Config {
            server,
            admin,
            cache,
            ..
        } = self.config;
        if server.listen.is_empty() {
            self.refuse(
                "server.listen",
                "the list is empty; name an address such as \"0.0.0.0:53\"",
            );
        }
        if server.allow.is_empty() {
            self.refuse(
                "server.allow",
                "an empty list refuses every client; name networks such as \"10.0.0.0/8\"",
            );
        }
        if admin.socket.as_os_str().len() > LONGEST_SOCKET_PATH {
            let advice = format!(
                "a socket's path holds at most {LONGEST_SOCKET_PATH} bytes; choose a shorter one"
            );
            self.refuse_value("admin.socket", admin.socket.display(), advice);
        }
        if cache.enabled && cache.size < SMALLEST_CACHE {
            let advice = format!(
                "too small; write at least \"{}\", or set enabled = false",
                format_size(SMALLEST_CACHE)
            );
            self.refuse_value("cache.size", format_size(cache.size), advice);
        }
    }

    /// Every listener takes a TCP port, so no two may overlap.
    fn listeners(&mut self) {
        let Config {
            server,
            admin,
            encrypted,
            ..
        } = self.config;
        let lists = [
            ("server.listen", &server.listen),
            ("encrypted.tls_listen", &encrypted.tls_listen),
            ("encrypted.https_listen", &encrypted.https_listen),
        ];
        let listed = lists.into_iter().flat_map(|(key, list)| {
            list.iter()
                .enumerate()
                .map(move |(index, &address)| (format!("{key}.{index}"), address))
        });
        let mut by_port = HashMap::<_, HashMap<IpAddr, (String, SocketAddr)>>::new();
        for (key, address) in listed
            .chain([("admin.listen".into(), admin.listen)])
            .filter(|(_, at)| at.port() != 0)
        {
            let (ip, taken) = (
                address.ip(),
                by_port
                    .entry((address.is_ipv4(), address.port()))
                    .or_default(),
            );
            let first = taken
                .values()
                .next()
                .filter(|(_, other)| ip.is_unspecified() || other.ip().is_unspecified());
            if let Some((other_key, other)) = first.or_else(|| taken.get(&ip)) {
                let advice = format!(
                    "{} already takes {other}; remove one, or change its port",
                    KeyPath::dotted(other_key)
                );
                self.refuse_value(&key, address, advice);
            } else {
                taken.insert(ip, (key, address));
            }
        }
    }

    fn zones(&mut self) {
        if self.config.zones.is_empty() {
            self.refuse(
                "zones",
                "with no zones every query is refused; add a [[zones]] table",
            );
        }
        for (index, zone) in self.config.zones.iter().enumerate() {
            let key = format!("zones.{index}");
            if zone.allow.as_ref().is_some_and(Vec::is_empty) {
                let advice = "an empty list refuses every client; name networks, or remove the key to admit them all";
                self.refuse(&format!("{key}.allow"), advice);
            }
            let discovers = zone
                .api()
                .is_some_and(|api| api.discover && !api.is_implied);
            if !discovers
                && !zone.backends.is_empty()
                && zone.backends.iter().all(|backend| zone.excludes(backend))
            {
                self.refuse(
                    &format!("{key}.exclude"),
                    "this leaves the zone no backend; narrow it, or add a backend",
                );
            }
            self.backends(&format!("{key}.backends"), zone);
            if zone.kind != ZoneKind::Consul && !zone.never_stale.is_empty() {
                let advice = "a zone of kind \"dns\" has no services; remove this key, or set kind = \"consul\"";
                self.refuse(&format!("{key}.never_stale"), advice);
            }
            if let Some(consul) = zone.api() {
                self.consul(&format!("{key}.consul"), zone.kind, consul);
            }
        }
    }

    fn backends(&mut self, key: &str, zone: &ZoneConfig) {
        if zone.backends.is_empty() {
            self.refuse(
                key,
                "a zone needs at least one backend, such as \"10.0.0.5:8600\"",
            );
        }
        for (index, backend) in zone.backends.iter().enumerate() {
            let port = backend.port().unwrap_or(zone.kind.default_port());
            let advice = match backend {
                // A host on one link may have the address that this host has on another.
                BackendSpec::Address {
                    interface: Some(_), ..
                } => None,
                BackendSpec::Address { ip, .. } => self.loops_back(SocketAddr::new(*ip, port)),
                BackendSpec::Host { name, .. } if name.as_str() == "localhost" => {
                    self.loops_back((Ipv4Addr::LOCALHOST, port).into())
                }
                BackendSpec::Host { name, .. } => self.resolves_through_us(name),
            };
            if let Some(advice) = advice {
                self.refuse_value(&format!("{key}.{index}"), backend, advice);
            }
        }
    }

    fn loops_back(&self, backend: SocketAddr) -> Option<String> {
        let listener = receiving_listener(backend, &self.config.server.listen, self.is_local)?;
        Some(format!(
            "{backend} is this gateway's own listener {listener}, so queries would loop; \
             name the DNS server to forward to (Consul's port is 8600)"
        ))
    }

    fn resolves_through_us(&self, host: &DomainName) -> Option<String> {
        let mut below_root = crate::wire::suffixes(host.wire()).filter(|suffix| suffix.len() > 1);
        let zone = below_root.find_map(|suffix| self.zones.get(suffix))?;
        Some(format!(
            "{host} lies in the zone \"{zone}\", so only this gateway could resolve it; use an IP address"
        ))
    }

    fn consul(&mut self, key: &str, kind: ZoneKind, consul: &ConsulConfig) {
        if kind != ZoneKind::Consul {
            self.refuse(key, "a zone of kind \"dns\" has no Consul API; remove this table, or set kind = \"consul\"");
        }
        if let Some(url) = &consul.http
            && let Some(advice) = url
                .domain()
                .and_then(|host| self.resolves_through_us(&host.parse().ok()?))
        {
            self.refuse_value(&format!("{key}.http"), url, advice);
        }
    }

    fn nftables(&mut self) {
        let nftables = &self.config.nftables;
        if nftables.redirect
            && self
                .config
                .server
                .listen
                .iter()
                .all(|listener| listener.port() == DNS_PORT)
        {
            let advice = "server.listen is on port 53 already; listen on another, such as \"0.0.0.0:5353\", or remove this key";
            self.refuse("nftables.redirect", advice);
        }
        let Some(source) = nftables.rewrite_source else {
            return;
        };
        let family = if source.is_ipv4() { "IPv4" } else { "IPv6" };
        let clients = &nftables.rewrite_clients;
        if !clients
            .iter()
            .any(|network| network.addr().is_ipv4() == source.is_ipv4())
        {
            let advice = format!(
                "nftables.rewrite_clients has no {family} network for this {family} address; add one"
            );
            self.refuse_value("nftables.rewrite_source", source, advice);
        }
    }

    fn encrypted(&mut self) {
        let encrypted = &self.config.encrypted;
        if encrypted.tls_listen.is_empty() && encrypted.https_listen.is_empty() {
            return;
        }
        let files = [
            ("cert_file", "certificate chain", &encrypted.cert_file),
            ("key_file", "private key", &encrypted.key_file),
        ];
        for (key, content, _) in files.into_iter().filter(|(_, _, file)| file.is_none()) {
            let advice =
                format!("encrypted listeners need a {content}; set this key to its PEM file");
            self.refuse(&format!("encrypted.{key}"), advice);
        }
    }

    fn refuse(&mut self, key: &str, advice: impl Into<String>) {
        self.problems
            .push(Problem::new(KeyPath::dotted(key), advice));
    }

    fn refuse_value(&mut self, key: &str, value: impl ToString, advice: impl Into<String>) {
        self.problems
            .push(Problem::new(KeyPath::dotted(key), advice).with_text(value));
    }
}
