//! One zone's backends: where each came from, and the verdict on it. Sends nothing.

mod member;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    mem,
    net::{IpAddr, SocketAddr, SocketAddrV6},
    sync::Arc,
};

use tokio::time::Instant;

pub use self::member::Member;
use super::{
    DatacenterReport, Origin, ZoneReport,
    plan::ZonePlan,
    round::{Inputs, Peers, Round},
};
use crate::{
    config::BackendSpec,
    host::LocalAddresses,
    net::loops::receiving_listener,
    policy::{DomainName, RoundResult},
    sys::interface_index,
};

/// Host names and the catalog add no backend to a zone that has this many.
pub const MAX_BACKENDS: usize = 64;

/// What a note is about. A later note on a topic replaces the earlier.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    Host(DomainName),
    Catalog,
    CatalogEntry,
    DamagedList,
    UnsavedList,
    Skipped(SocketAddr),
    Interface(String),
    TooMany,
    AllExcluded,
    NodeMeta,
}

#[derive(Clone)]
pub struct Membership {
    plan: Arc<ZonePlan>,
    members: Vec<Member>,
    hosts: HashMap<DomainName, Vec<IpAddr>>,
    servers: Vec<IpAddr>,
    servers_origin: Origin,
    /// Servers, by their addresses in the catalog.
    in_maintenance: Vec<IpAddr>,
    /// The backends that match `prefer_node_meta`.
    preferred: Vec<IpAddr>,
    datacenters: Vec<DatacenterReport>,
    notes: BTreeMap<Topic, String>,
    /// The results of requested rounds, until the monitor takes them.
    results: Vec<RoundResult>,
}

impl Membership {
    /// Keeps whatever the membership from before a reload knew that still applies.
    pub fn new(plan: Arc<ZonePlan>, earlier: Option<Membership>) -> Self {
        let mut membership = Self {
            plan: plan.clone(),
            members: Vec::new(),
            hosts: HashMap::new(),
            servers: Vec::new(),
            servers_origin: Origin::SavedList,
            in_maintenance: Vec::new(),
            preferred: Vec::new(),
            datacenters: Vec::new(),
            notes: BTreeMap::new(),
            results: Vec::new(),
        };
        match plan.discovery().map(|discovery| &discovery.saved) {
            Some(Ok(saved)) => membership.servers.clone_from(saved),
            Some(Err(why)) => membership.note(
                Topic::DamagedList,
                Some(format!("{why}; discovery will replace it")),
            ),
            None => {}
        }
        if let Some(earlier) = earlier {
            (membership.members, membership.hosts) = (earlier.members, earlier.hosts);
            membership
                .hosts
                .retain(|known, _| plan.host_names().any(|name| name == known));
            if plan.discovery().is_some() && earlier.servers_origin == Origin::Catalog {
                (membership.servers, membership.servers_origin) =
                    (earlier.servers, Origin::Catalog);
            }
            if plan.discovery().is_some() {
                membership.in_maintenance = earlier.in_maintenance;
            }
            if plan
                .api
                .as_ref()
                .is_some_and(|api| !api.prefer_node_meta.is_empty())
            {
                membership.preferred = earlier.preferred;
            }
            match plan.api {
                Some(_) => membership.datacenters = earlier.datacenters,
                None => membership
                    .members
                    .iter_mut()
                    .for_each(|member| member.history = Default::default()),
            }
        }
        membership.rebuild();
        membership
    }

    pub fn members(&self) -> &[Member] {
        &self.members
    }

    pub fn servers(&self) -> &[IpAddr] {
        &self.servers
    }

    pub fn in_maintenance(&self) -> &[IpAddr] {
        &self.in_maintenance
    }

    pub fn set_in_maintenance(&mut self, servers: Vec<IpAddr>) {
        self.in_maintenance = servers;
        self.show();
    }

    pub fn set_preferred(&mut self, backends: Vec<IpAddr>) {
        self.preferred = backends;
        self.show();
    }

    pub fn datacenters(&self) -> &[DatacenterReport] {
        &self.datacenters
    }

    pub fn set_datacenters(&mut self, datacenters: Vec<DatacenterReport>) {
        self.datacenters = datacenters;
    }

    pub fn report(&self) -> ZoneReport {
        let outages = self.datacenters.iter().filter_map(DatacenterReport::note);
        ZoneReport {
            name: self.plan.name.clone(),
            backends: self
                .members
                .iter()
                .map(|member| member.report.clone())
                .collect(),
            datacenter: self.datacenter().map(str::to_owned),
            notes: self.notes.values().cloned().chain(outages).collect(),
            datacenters: self.datacenters.clone(),
        }
    }

    pub fn note(&mut self, topic: Topic, text: Option<String>) {
        match text {
            Some(text) => self.notes.insert(topic, text),
            None => self.notes.remove(&topic),
        };
    }

    /// An error keeps the addresses that the name had.
    pub fn set_host(&mut self, name: &DomainName, resolved: Result<Vec<IpAddr>, String>) {
        let kept = if self.hosts.contains_key(name) {
            "its last addresses stay in use"
        } else {
            "it is being retried"
        };
        let trouble = resolved
            .as_ref()
            .err()
            .map(|why| format!("the backend {name} does not resolve ({why}); {kept}"));
        self.note(Topic::Host(name.clone()), trouble);
        if let Ok(addresses) = resolved {
            self.hosts.insert(name.clone(), addresses);
            self.rebuild();
        }
    }

    /// A list that may be out of date can add servers, but remove none.
    pub fn set_servers(&mut self, mut servers: Vec<IpAddr>, current: bool) {
        if !current {
            servers.extend(self.servers.iter().take(MAX_BACKENDS));
        }
        servers.sort_unstable();
        servers.dedup();
        (self.servers, self.servers_origin) = (servers, Origin::Catalog);
        self.rebuild();
    }

    pub fn member(&self, address: SocketAddr) -> Option<&Member> {
        self.members
            .iter()
            .find(|member| member.report.address == address)
    }

    fn member_mut(&mut self, address: SocketAddr) -> Option<&mut Member> {
        self.members
            .iter_mut()
            .find(|member| member.report.address == address)
    }

    /// Notes that a worker wants a round. It gets a result from the first round that starts after `now`.
    pub fn request_round(&mut self, address: SocketAddr, port_closed: bool, now: Instant) {
        match self.member_mut(address) {
            Some(member) => member.request_round(port_closed, now),
            None => self.answer(address, now, false),
        }
        self.show();
    }

    /// What a round with a backend starts from.
    pub fn inputs(&self, address: SocketAddr) -> Inputs {
        let others = self
            .members
            .iter()
            .filter(|member| member.report.address != address);
        let mut peers = Peers::default();
        for other in others.filter(|member| member.report.health.is_usable()) {
            peers.index = peers.index.max(other.history.catalog.index);
            peers.leader_contact = peers
                .leader_contact
                .max(other.history.catalog.leader_contact);
        }
        self.member(address)
            .map(|member| member.inputs(peers))
            .unwrap_or_default()
    }

    /// Returns whether the backend is on its way back, and so worth another round soon.
    pub fn record(&mut self, address: SocketAddr, round: Round, requested: bool) -> bool {
        if requested {
            self.answer(address, round.started, round.passed);
        }
        let plan = self.plan.clone();
        let recovering = self
            .member_mut(address)
            .is_some_and(|member| member.record(round, requested, &plan.health));
        self.show();
        recovering
    }

    pub fn take_results(&mut self) -> Vec<RoundResult> {
        mem::take(&mut self.results)
    }

    fn answer(&mut self, backend: SocketAddr, started: Instant, passed: bool) {
        self.results.push(RoundResult {
            zone: self.plan.name.clone(),
            backend,
            started: started.into_std(),
            passed,
        });
    }

    fn show(&mut self) {
        let datacenter = self.datacenter().map(str::to_owned);
        let local = self
            .members
            .iter()
            .filter(|member| datacenter.is_none() || member.history.datacenter == datacenter);
        let newest = local.filter_map(Member::recency).max();
        let matches = |member: &Member| self.preferred.contains(&member.report.address.ip());
        let any_matches = self.members.iter().any(matches);
        for member in &mut self.members {
            member.report.maintenance = member
                .listed_as
                .is_some_and(|server| self.in_maintenance.contains(&server));
            member.report.preferred = matches(member) || !any_matches;
            member.show(datacenter.as_deref(), newest);
        }
    }

    /// The datacenter that backends must be in, because names without one mean the agent's own.
    pub fn datacenter(&self) -> Option<&str> {
        if let given @ Some(_) = self.plan.datacenter() {
            return given;
        }
        let known = self
            .members
            .iter()
            .filter_map(|member| Some((member, member.history.datacenter.as_deref()?)));
        let first_label = self.plan.name.as_str().split('.').next();
        if self.plan.datacenter_in(&self.plan.name).is_some()
            || known.clone().any(|(_, own)| Some(own) == first_label)
        {
            // The zone names its datacenter, so any agent that passes the probe gives the same answers.
            return None;
        }
        // Discovered servers only echo the agent that listed them, so they count after all that the operator named.
        let mut votes: BTreeMap<&str, (usize, usize, Reverse<usize>)> = BTreeMap::new();
        for (place, (member, own)) in known.enumerate() {
            let (named, discovered, _) = votes.entry(own).or_insert((0, 0, Reverse(place)));
            *if member.is_discovered() {
                discovered
            } else {
                named
            } += 1;
        }
        votes
            .into_iter()
            .max_by_key(|&(_, count)| count)
            .map(|(datacenter, _)| datacenter)
    }

    /// Rebuilds the list of members from the plan, the host names and the servers.
    fn rebuild(&mut self) {
        self.notes.retain(|topic, _| {
            !matches!(
                topic,
                Topic::Skipped(_) | Topic::TooMany | Topic::AllExcluded
            )
        });
        let all_literal = self.hosts.is_empty() && self.servers.is_empty();
        let local = if all_literal {
            LocalAddresses::default()
        } else {
            LocalAddresses::read().unwrap_or_default()
        };
        for backend in &self.plan.clone().backends {
            let BackendSpec::Address {
                interface: Some(name),
                ..
            } = backend
            else {
                continue;
            };
            let trouble = || {
                format!("{backend} is skipped: there is no interface {name}; reload once there is")
            };
            self.note(
                Topic::Interface(name.clone()),
                interface_index(name).is_none().then(trouble),
            );
        }
        let candidates = self.candidates(&local);
        if candidates.is_empty() && !self.plan.exclude.is_empty() {
            self.note(
                Topic::AllExcluded,
                Some("no backend is known that `exclude` allows".into()),
            );
        }
        let mut earlier = mem::take(&mut self.members);
        let literals = candidates
            .iter()
            .filter(|(_, origin)| *origin == Origin::Configured)
            .count();
        let mut room = MAX_BACKENDS.saturating_sub(literals);
        for (address, origin) in candidates {
            if self
                .members
                .iter()
                .any(|member| member.report.address == address)
            {
                continue;
            }
            if origin != Origin::Configured {
                if let Some(why) = objection(address, &self.plan.listeners, &local) {
                    let source = if origin == Origin::HostName {
                        "a host name"
                    } else {
                        "Consul's catalog"
                    };
                    self.note(
                        Topic::Skipped(address),
                        Some(format!("{address}, from {source}, is skipped: {why}")),
                    );
                    continue;
                }
                let Some(left) = room.checked_sub(1) else {
                    self.note(
                        Topic::TooMany,
                        Some(format!("only the first {MAX_BACKENDS} backends are used")),
                    );
                    continue;
                };
                room = left;
            }
            let kept = earlier
                .iter()
                .position(|member| member.report.address == address);
            let mut member = kept.map_or_else(
                || Member::new(address, origin),
                |place| earlier.swap_remove(place),
            );
            member.report.origin = origin;
            member.listed_as = self
                .servers
                .iter()
                .copied()
                .find(|&server| is_same_host(address.ip(), server, &local));
            self.members.push(member);
        }
        for removed in earlier.iter().filter(|member| member.has_request()) {
            self.answer(removed.report.address, Instant::now(), false);
        }
        self.show();
    }

    fn candidates(&self, local: &LocalAddresses) -> Vec<(SocketAddr, Origin)> {
        let mut found = Vec::new();
        for backend in &self.plan.backends {
            let (ips, origin) = match backend {
                BackendSpec::Address {
                    ip: IpAddr::V6(ip),
                    interface: Some(name),
                    ..
                } => {
                    let address = |index| {
                        SocketAddrV6::new(*ip, self.plan.port(Some(backend)), 0, index).into()
                    };
                    found.extend(
                        interface_index(name).map(|index| (address(index), Origin::Configured)),
                    );
                    continue;
                }
                BackendSpec::Address { ip, .. } => (std::slice::from_ref(ip), Origin::Configured),
                BackendSpec::Host { name, .. } => (
                    self.hosts.get(name).map_or(&[][..], Vec::as_slice),
                    Origin::HostName,
                ),
            };
            found.extend(ips.iter().map(|ip| {
                (
                    SocketAddr::new(ip.to_canonical(), self.plan.port(Some(backend))),
                    origin,
                )
            }));
        }
        let is_allowed = |ip: IpAddr| {
            !self
                .plan
                .exclude
                .iter()
                .any(|network| network.contains(&ip.to_canonical()))
        };
        found.retain(|(address, _)| is_allowed(address.ip()));
        let port = self.plan.port(self.plan.backends.first());
        // Listed twice, this host's own server would be asked for a second opinion on its own answer.
        let has_loopback = found
            .iter()
            .any(|(address, _)| address.ip().is_loopback() && address.port() == port);
        let own: Vec<_> = self
            .servers
            .iter()
            .filter(|&&ip| !ip.is_loopback() && local.contains(ip))
            .collect();
        let others = self
            .servers
            .iter()
            .filter(|&ip| is_allowed(*ip) && !(has_loopback && own == [ip]));
        found.extend(others.map(|ip| {
            (
                SocketAddr::new(ip.to_canonical(), port),
                self.servers_origin,
            )
        }));
        found
    }
}

/// Whether the backend at `backend` is the agent that the catalog lists at `listed`.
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
    } else if ip.is_multicast() || ip == std::net::Ipv4Addr::BROADCAST {
        Some("it is not one host's address")
    } else {
        receiving_listener(address, listeners, |ip| local.contains(ip))
            .map(|_| "it is this gateway's own listener, so queries would loop")
    }
}

#[cfg(test)]
mod tests;
