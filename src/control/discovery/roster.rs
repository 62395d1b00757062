//! What discovery knows, and the list of backends that follows from it and from the configuration.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6},
};

use crate::{
    backend::{BackendOrigin, Listing},
    config::BackendSpec,
    control::health::plan::ZonePlan,
    host::LocalAddresses,
    net::loops::receiving_listener,
    policy::DomainName,
    sys::interface_index,
};

/// Host names and discovery add no backend to a zone that has this many.
const MAX_BACKENDS: usize = 64;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Roster {
    pub hosts: BTreeMap<DomainName, BTreeSet<IpAddr>>,
    /// The addresses that Raft has listed.
    pub servers: BTreeSet<IpAddr>,
    /// Whether an agent has given a list since the start. Until then `servers` are the saved ones.
    is_live: bool,
    /// The addresses of a saved list of version 1, until Raft confirms or removes them.
    unconfirmed: BTreeSet<IpAddr>,
    /// Where discovery is only implied: the server that is one of the configured backends. With no such server the
    /// backends are client agents, whose DNS settings the servers need not share, so nothing is discovered. The anchor
    /// stays when Raft drops it, as Raft does with a dead server.
    pub anchor: Option<IpAddr>,
    pub nodes: BTreeMap<IpAddr, ServerNode>,
    /// The backends that match `prefer_node_meta`.
    pub preferred: BTreeSet<IpAddr>,
}

/// What the catalog says about a server.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ServerNode {
    pub name: String,
    pub is_in_maintenance: bool,
}

impl Roster {
    pub fn forget_cluster(&mut self) {
        *self = Self {
            hosts: std::mem::take(&mut self.hosts),
            ..Self::default()
        };
    }

    /// Drops what a new plan has no use for, and takes up its saved list. Returns why that list could not be read.
    pub fn adapt_to(&mut self, plan: &ZonePlan) -> Option<String> {
        self.hosts
            .retain(|known, _| plan.host_names().any(|name| name == known));
        if plan
            .api
            .as_ref()
            .is_none_or(|api| api.prefer_node_meta.is_empty())
        {
            self.preferred.clear();
        }
        if let Err(why) = &plan.discovery()?.saved {
            return Some(format!("{why}; discovery will replace it"));
        }
        match plan.saved_servers() {
            _ if self.is_live => {}
            Some(saved) if saved.is_confirmed() => self.servers.clone_from(&saved.servers),
            Some(saved) => self.unconfirmed.clone_from(&saved.servers),
            None => {}
        }
        None
    }

    /// Takes Raft's list. A list that may be out of date can add servers, but remove none.
    pub fn take_servers(&mut self, listed: BTreeSet<IpAddr>, is_current: bool) {
        if is_current {
            self.unconfirmed.clear();
            self.servers.clear();
        }
        // With room for addresses that are excluded or skipped.
        let room = (2 * MAX_BACKENDS).saturating_sub(self.servers.len());
        self.servers.extend(listed.into_iter().take(room));
        self.is_live = true;
    }

    pub fn find_anchor(&mut self, plan: &ZonePlan) {
        let known = self.anchor.take();
        let mut candidates = known
            .iter()
            .chain(&self.servers)
            .chain(&self.unconfirmed)
            .peekable();
        if !plan.has_implied_api() || candidates.peek().is_none() {
            return;
        }
        let named = self.named(plan, &mut Vec::new());
        let local = LocalAddresses::read().unwrap_or_default();
        let is_named = |server: &&IpAddr| {
            let mut backends = named.iter().map(|(address, _)| address.ip());
            backends.any(|ip| is_same_host(ip, **server, &local))
        };
        self.anchor = candidates.find(is_named).copied();
    }

    /// The zone's backends, and a note for each address that is left out.
    pub fn list(&self, plan: &ZonePlan) -> (Vec<Listing>, Vec<String>) {
        if self.hosts.is_empty() && self.servers.is_empty() && self.unconfirmed.is_empty() {
            return self.list_on(plan, &LocalAddresses::default());
        }
        self.list_on(plan, &LocalAddresses::read().unwrap_or_default())
    }

    fn list_on(&self, plan: &ZonePlan, local: &LocalAddresses) -> (Vec<Listing>, Vec<String>) {
        let mut notes = Vec::new();
        let mut candidates = self.named(plan, &mut notes);
        candidates.retain(|(address, _)| !plan.excludes(address.ip()));
        candidates.extend(self.discovered(plan, &candidates, local));
        if candidates.is_empty() && !plan.exclude.is_empty() {
            notes.push("no backend is known that `exclude` allows".into());
        }
        let literals = candidates
            .iter()
            .filter(|(_, origin)| *origin == BackendOrigin::Configured);
        let mut room = MAX_BACKENDS.saturating_sub(literals.count());
        let mut listings = Vec::<Listing>::new();
        for (address, origin) in candidates {
            if listings.iter().any(|listing| listing.address == address) {
                continue;
            }
            if origin != BackendOrigin::Configured {
                if let Some(why) = objection(address, &plan.listeners, local) {
                    let source = if origin.is_discovered() {
                        "Consul's list of servers"
                    } else {
                        "a host name"
                    };
                    notes.push(format!("{address}, from {source}, is skipped: {why}"));
                    continue;
                }
                if room == 0 {
                    notes.push(format!("only the first {MAX_BACKENDS} backends are used"));
                    continue;
                }
                room -= 1;
            }
            listings.push(self.listing(plan, address, origin, local));
        }
        if !listings.iter().any(|listing| listing.is_preferred) {
            listings
                .iter_mut()
                .for_each(|listing| listing.is_preferred = true);
        }
        notes.dedup();
        (listings, notes)
    }

    fn listing(
        &self,
        plan: &ZonePlan,
        address: SocketAddr,
        origin: BackendOrigin,
        local: &LocalAddresses,
    ) -> Listing {
        let ip = address.ip();
        // A loopback address that only a saved list gave is not thereby this host's server.
        let is_this_backend = |server: &&IpAddr| {
            **server == ip || !origin.is_discovered() && is_same_host(ip, **server, local)
        };
        let server = self.servers.iter().find(is_this_backend);
        let node = server.and_then(|server| self.nodes.get(server));
        Listing {
            address,
            origin,
            is_server: server.is_some(),
            node: node.map(|node| node.name.clone()),
            is_in_maintenance: plan.discovery().is_some()
                && node.is_some_and(|node| node.is_in_maintenance),
            is_preferred: self.preferred.contains(&ip),
        }
    }

    /// The configured addresses, and those of the configured host names.
    fn named(&self, plan: &ZonePlan, notes: &mut Vec<String>) -> Vec<(SocketAddr, BackendOrigin)> {
        let mut found = Vec::new();
        for backend in &plan.backends {
            let port = plan.port(Some(backend));
            match backend {
                BackendSpec::Address {
                    ip: IpAddr::V6(ip),
                    interface: Some(name),
                    ..
                } => match interface_index(name) {
                    Some(index) => found.push((
                        SocketAddrV6::new(*ip, port, 0, index).into(),
                        BackendOrigin::Configured,
                    )),
                    None => notes.push(format!(
                        "{backend} is skipped: there is no interface {name}; reload once there is"
                    )),
                },
                BackendSpec::Address { ip, .. } => {
                    found.push((
                        SocketAddr::new(ip.to_canonical(), port),
                        BackendOrigin::Configured,
                    ));
                }
                BackendSpec::Host { name, .. } => {
                    for &ip in self.hosts.get(name).into_iter().flatten() {
                        found.push((SocketAddr::new(ip, port), BackendOrigin::HostName));
                    }
                }
            }
        }
        found
    }

    /// The servers, on the port of the first configured backend.
    fn discovered(
        &self,
        plan: &ZonePlan,
        named: &[(SocketAddr, BackendOrigin)],
        local: &LocalAddresses,
    ) -> Vec<(SocketAddr, BackendOrigin)> {
        if plan.discovery().is_none() || plan.has_implied_api() && self.anchor.is_none() {
            return Vec::new();
        }
        let port = plan.port(plan.backends.first());
        let mut all: Vec<_> = self.servers.union(&self.unconfirmed).copied().collect();
        // Listed twice, this host's own server would be asked for a second opinion on its own answer.
        let has_loopback = named
            .iter()
            .any(|(address, _)| address.ip().is_loopback() && address.port() == port);
        let own: Vec<_> = all
            .iter()
            .copied()
            .filter(|&ip| !ip.is_loopback() && local.contains(ip))
            .collect();
        all.retain(|&ip| !(plan.excludes(ip) || has_loopback && own == [ip]));
        let origin = |ip| match self.is_live && self.servers.contains(&ip) {
            true => BackendOrigin::Catalog,
            false => BackendOrigin::SavedList,
        };
        all.into_iter()
            .map(|ip| (SocketAddr::new(ip.to_canonical(), port), origin(ip)))
            .collect()
    }
}

/// Whether the backend at `backend` is the agent that Consul lists at `listed`.
pub fn is_same_host(backend: IpAddr, listed: IpAddr, local: &LocalAddresses) -> bool {
    backend == listed || backend.is_loopback() && !listed.is_loopback() && local.contains(listed)
}

/// Why an address cannot be a backend.
fn objection(
    address: SocketAddr,
    listeners: &[SocketAddr],
    local: &LocalAddresses,
) -> Option<&'static str> {
    let ip = address.ip();
    if ip.is_unspecified() {
        Some(
            "it is an address to bind, and would reach this host; register the agent's own address",
        )
    } else if ip.is_multicast() || ip == Ipv4Addr::BROADCAST {
        Some("it is not one host's address")
    } else {
        receiving_listener(address, listeners, |ip| local.contains(ip))
            .map(|_| "it is this gateway's own listener, so queries would loop")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        config::{Config, ConsulConfig, ZoneConfig},
        control::health::prepare,
    };

    /// The backends and the number of notes, on a host at 192.0.2.1, after these lists of servers.
    fn list(backend: &str, lists: &[(&str, bool)]) -> (Vec<String>, usize) {
        let mut config = Config::default();
        config.server.state_dir = tempfile::tempdir().unwrap().path().into();
        config.zones = vec![ZoneConfig {
            backends: vec![backend.parse().unwrap()],
            consul: Some(ConsulConfig {
                http: "http://127.0.0.1:1".parse().ok(),
                ..ConsulConfig::default()
            }),
            ..ZoneConfig::default()
        }];
        let mut roster = Roster::default();
        for &(servers, is_current) in lists {
            let servers = servers
                .split(' ')
                .map(|ip| ip.parse::<IpAddr>().unwrap().to_canonical());
            roster.take_servers(servers.collect(), is_current);
        }
        let local: LocalAddresses = ["192.0.2.1/32".parse().unwrap()].into_iter().collect();
        let (listings, notes) = roster.list_on(&prepare(&config).unwrap().zones[0], &local);
        (
            listings
                .iter()
                .map(|listing| listing.address.to_string())
                .collect(),
            notes.len(),
        )
    }

    #[test]
    fn only_a_current_list_removes_servers() {
        let lists = [
            ("192.0.2.2 192.0.2.4", true),
            ("192.0.2.3", false),
            ("192.0.2.3", true),
        ];
        assert_eq!(
            list("192.0.2.2:1053", &lists[..2]).0,
            ["192.0.2.2:1053", "192.0.2.3:1053", "192.0.2.4:1053"]
        );
        assert_eq!(
            list("192.0.2.2:1053", &lists).0,
            ["192.0.2.2:1053", "192.0.2.3:1053"]
        );
    }

    #[test]
    fn bind_addresses_and_the_gateways_own_listeners_are_skipped() {
        let (backends, notes) = list(
            "192.0.2.9:53",
            &[(
                "0.0.0.0 :: ::ffff:0.0.0.0 192.0.2.1 224.0.0.1 192.0.2.2",
                true,
            )],
        );
        assert_eq!(backends, ["192.0.2.9:53", "192.0.2.2:53"]);
        assert_eq!(notes, 4);
    }

    #[test]
    fn this_hosts_server_is_not_listed_again_beside_loopback() {
        for (backend, expected) in [("127.0.0.1", 2), ("192.0.2.9", 3)] {
            assert_eq!(
                list(backend, &[("192.0.2.1 192.0.2.2", true)]).0.len(),
                expected
            );
        }
    }

    #[test]
    fn a_huge_list_is_cut_and_noted() {
        let servers: Vec<_> = (0..=255).map(|host| format!("198.51.100.{host}")).collect();
        let (backends, notes) = list("192.0.2.9", &[(&servers.join(" "), true)]);
        assert_eq!((backends.len(), notes), (MAX_BACKENDS, 1));
    }
}
