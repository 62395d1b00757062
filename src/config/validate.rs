//! Rules that span several keys. Each value has already been checked by itself.

use std::{
    cell::LazyCell,
    collections::HashMap,
    net::{IpAddr, Ipv4Addr, SocketAddr},
};

use bytesize::ByteSize;
use ipnet::IpNet;

use super::{
    BackendSpec, Config, ConsulConfig, ZoneConfig,
    kind::format_size,
    names,
    problem::{KeyPath, Problem},
};
use crate::{
    host::{DNS_PORT, LocalAddresses},
    net::loops::receiving_listener,
    policy::{DomainName, ZoneKind},
    wire,
};

const SMALLEST_CACHE: ByteSize = ByteSize::mib(1);
/// `sun_path` holds 108 bytes with the terminator.
const LONGEST_SOCKET_PATH: usize = 107;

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
        let mut listeners = Vec::new();
        for (key, addresses) in lists {
            for (index, &address) in addresses.iter().enumerate() {
                let key = KeyPath::dotted(key).child(index);
                listeners.push(ListenerSetting { key, address });
            }
        }
        listeners.push(ListenerSetting {
            key: KeyPath::dotted("admin.listen"),
            address: admin.listen,
        });

        let mut by_family_and_port = HashMap::<_, PortHolders>::new();
        for listener in listeners {
            let address = listener.address;
            // The kernel picks a free port for port 0.
            if address.port() == 0 {
                continue;
            }
            let holders = by_family_and_port
                .entry((address.is_ipv4(), address.port()))
                .or_default();
            match holders.overlapping(address.ip()) {
                Some(other) => {
                    let advice = format!(
                        "{} already takes {}; remove one, or change its port",
                        other.key, other.address
                    );
                    self.problems
                        .push(Problem::new(listener.key, advice).with_text(address));
                }
                None => holders.add(listener),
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
            if excludes_every_backend(zone) && !zone.expects_discovery() {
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
        let mut below_root = wire::suffixes(host.wire()).filter(|suffix| suffix.len() > 1);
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
            && let Some(host) = url.domain()
            && let Ok(host) = host.parse()
            && let Some(advice) = self.resolves_through_us(&host)
        {
            self.refuse_value(&format!("{key}.http"), url, advice);
        }
    }

    fn nftables(&mut self) {
        let nftables = &self.config.nftables;
        let listeners = &self.config.server.listen;
        if nftables.redirect && listeners.iter().all(|listener| listener.port() == DNS_PORT) {
            let advice = "server.listen is on port 53 already; listen on another, such as \"0.0.0.0:5353\", or remove this key";
            self.refuse("nftables.redirect", advice);
        }
        let Some(source) = nftables.rewrite_source else {
            return;
        };
        let family = if source.is_ipv4() { "IPv4" } else { "IPv6" };
        let is_of_family = |network: &IpNet| network.addr().is_ipv4() == source.is_ipv4();
        if !nftables.rewrite_clients.iter().any(is_of_family) {
            let advice = format!(
                "nftables.rewrite_clients has no {family} network for this {family} address; add one"
            );
            self.refuse_value("nftables.rewrite_source", source, advice);
        }
    }

    fn encrypted(&mut self) {
        let encrypted = &self.config.encrypted;
        if !encrypted.has_listeners() {
            return;
        }
        let files = [
            ("cert_file", "certificate chain", &encrypted.cert_file),
            ("key_file", "private key", &encrypted.key_file),
        ];
        for (key, content, file) in files {
            if file.is_none() {
                let advice =
                    format!("encrypted listeners need a {content}; set this key to its PEM file");
                self.refuse(&format!("encrypted.{key}"), advice);
            }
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

fn excludes_every_backend(zone: &ZoneConfig) -> bool {
    let is_excluded = |backend: &BackendSpec| match backend {
        BackendSpec::Address { ip, .. } => zone.exclude.iter().any(|network| network.contains(ip)),
        BackendSpec::Host { .. } => false,
    };
    !zone.backends.is_empty() && zone.backends.iter().all(is_excluded)
}

struct ListenerSetting {
    key: KeyPath,
    address: SocketAddr,
}

/// The listeners on one port of one address family: either a wildcard alone, or any number of single addresses.
#[derive(Default)]
struct PortHolders(HashMap<IpAddr, ListenerSetting>);

impl PortHolders {
    fn overlapping(&self, ip: IpAddr) -> Option<&ListenerSetting> {
        let any_holder = self.0.values().next()?;
        if ip.is_unspecified() || any_holder.address.ip().is_unspecified() {
            return Some(any_holder);
        }
        self.0.get(&ip)
    }

    fn add(&mut self, listener: ListenerSetting) {
        self.0.insert(listener.address.ip(), listener);
    }
}
