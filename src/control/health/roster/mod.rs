//! One zone's backends: where each came from, and the verdict on it. Sends nothing.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    mem,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::{Duration, SystemTime},
};

use tokio::time::Instant;

use super::{
    BackendReport, Origin, ZoneReport,
    diagnose::datacenter_in,
    examine::{Chart, Peers},
    finding::Finding,
    plan::ZonePlan,
    tracker::Tracker,
};
use crate::{
    config::BackendSpec,
    host::{LocalAddresses, RESOLVED_STUBS},
    policy::{DomainName, Standing},
};

/// Host names and the catalog add no backend to a zone that has this many.
pub const MAX_BACKENDS: usize = 64;

/// Servers that lose their leader together last heard from it within this time of each other.
const OUTDATED: Duration = Duration::from_secs(2);

/// What a note is about. A later note on a topic replaces the earlier.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    Host(DomainName),
    Catalog,
    CatalogEntry,
    DamagedList,
    UnsavedList,
    Skipped(SocketAddr),
    TooMany,
}

#[derive(Clone)]
pub struct Member {
    pub chart: Chart,
    /// The tracker's verdict, unless a comparison with the others overrules it.
    pub report: BackendReport,
    tracker: Tracker,
}

impl Member {
    fn new(address: SocketAddr, origin: Origin) -> Self {
        let Finding { standing, cause, reason, remedy, .. } = Finding::unprobed();
        let (since, probe_latency, staleness) = (SystemTime::now(), None, None);
        let report =
            BackendReport { address, origin, standing, cause, reason, remedy, since, probe_latency, staleness };
        Self { chart: Chart::default(), report, tracker: Tracker::new() }
    }

    pub fn is_discovered(&self) -> bool {
        matches!(self.report.origin, Origin::Catalog | Origin::SavedList)
    }

    /// When it last heard from a leader, and its catalog's index, if it is stale and they are known.
    fn recency(&self) -> Option<(Instant, u64)> {
        let history = &self.chart.history;
        history.leader_contact.zip(history.index).filter(|_| self.tracker.verdict().standing == Standing::Stale)
    }

    /// `newest` is the best recency in the zone.
    fn show(&mut self, datacenter: Option<&str>, newest: Option<(Instant, u64)>) {
        // In an election all are stale, and one that was cut off long before must not come back into use.
        let outdated =
            self.recency().zip(newest).is_some_and(|(own, newest)| own.0 + OUTDATED < newest.0 && own.1 < newest.1);
        let tracked = self.tracker.verdict();
        let verdict = match (self.chart.datacenter.as_deref(), datacenter) {
            (Some(own), Some(wanted)) if own != wanted && tracked.standing.is_usable() => {
                &Finding::wrong_datacenter(own, wanted)
            }
            _ if outdated => &Finding {
                standing: Standing::Wrong,
                reason: format!("{}; other stale backends have newer data", tracked.reason),
                ..tracked.clone()
            },
            _ => tracked,
        };
        let report = &mut self.report;
        let state = report.state();
        (report.standing, report.cause) = (verdict.standing, verdict.cause);
        report.reason.clone_from(&verdict.reason);
        report.remedy.clone_from(&verdict.remedy);
        (report.probe_latency, report.staleness) = (self.chart.probe_latency, self.chart.history.staleness);
        if report.state() != state {
            report.since = SystemTime::now();
        }
    }
}

#[derive(Clone)]
pub struct Roster {
    plan: Arc<ZonePlan>,
    members: Vec<Member>,
    hosts: HashMap<DomainName, Vec<IpAddr>>,
    servers: Vec<IpAddr>,
    servers_origin: Origin,
    notes: BTreeMap<Topic, String>,
}

impl Roster {
    /// Keeps whatever the roster from before a reload knew that still applies.
    pub fn new(plan: Arc<ZonePlan>, earlier: Option<Roster>) -> Self {
        let mut roster = Self {
            plan: plan.clone(),
            members: Vec::new(),
            hosts: HashMap::new(),
            servers: Vec::new(),
            servers_origin: Origin::SavedList,
            notes: BTreeMap::new(),
        };
        match plan.discovery().map(|discovery| &discovery.saved) {
            Some(Ok(saved)) => roster.servers.clone_from(saved),
            Some(Err(why)) => roster.note(Topic::DamagedList, Some(format!("{why}; discovery will replace it"))),
            None => {}
        }
        if let Some(earlier) = earlier {
            (roster.members, roster.hosts) = (earlier.members, earlier.hosts);
            roster.hosts.retain(|known, _| plan.host_names().any(|name| name == known));
            if plan.discovery().is_some() && earlier.servers_origin == Origin::Catalog {
                (roster.servers, roster.servers_origin) = (earlier.servers, Origin::Catalog);
            }
            if plan.api.is_none() {
                roster.members.iter_mut().for_each(|member| member.chart = Chart::default());
            }
        }
        roster.enrol();
        roster
    }

    pub fn members(&self) -> &[Member] {
        &self.members
    }

    pub fn servers(&self) -> &[IpAddr] {
        &self.servers
    }

    pub fn report(&self) -> ZoneReport {
        ZoneReport {
            name: self.plan.name.clone(),
            backends: self.members.iter().map(|member| member.report.clone()).collect(),
            notes: self.notes.values().cloned().collect(),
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
        let kept = if self.hosts.contains_key(name) { "its last addresses stay in use" } else { "it is being retried" };
        let trouble = resolved.as_ref().err().map(|why| format!("the backend {name} does not resolve ({why}); {kept}"));
        self.note(Topic::Host(name.clone()), trouble);
        if let Ok(addresses) = resolved {
            self.hosts.insert(name.clone(), addresses);
            self.enrol();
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
        self.enrol();
    }

    /// What the next round with a backend starts from.
    pub fn brief(&self, address: SocketAddr) -> (Chart, Peers) {
        let (mut chart, mut peers) = (Chart::default(), Peers::default());
        for member in &self.members {
            if member.report.address == address {
                chart = member.chart.clone();
            } else if member.report.standing.is_usable() {
                peers.index = peers.index.max(member.chart.history.index);
                peers.leader_contact = peers.leader_contact.max(member.chart.history.leader_contact);
            }
        }
        (chart, peers)
    }

    /// Returns whether the backend is on its way back, and so worth another round soon.
    pub fn record(&mut self, address: SocketAddr, chart: Chart, finding: Finding) -> bool {
        let Some(member) = self.members.iter_mut().find(|member| member.report.address == address) else {
            return false;
        };
        let replaying = finding.cause == Finding::REPLAYING;
        member.chart = chart;
        member.tracker.observe(finding, &self.plan.health);
        let recovering = replaying || member.tracker.is_rising();
        self.show();
        recovering
    }

    fn show(&mut self) {
        let datacenter = self.datacenter().map(str::to_owned);
        let local = self.members.iter().filter(|member| datacenter.is_none() || member.chart.datacenter == datacenter);
        let newest = local.filter_map(Member::recency).max();
        self.members.iter_mut().for_each(|member| member.show(datacenter.as_deref(), newest));
    }

    /// The datacenter that backends must be in, because names without one mean the agent's own.
    pub fn datacenter(&self) -> Option<&str> {
        if let given @ Some(_) = self.plan.datacenter() {
            return given;
        }
        let known = self.members.iter().filter_map(|member| Some((member, member.chart.datacenter.as_deref()?)));
        let first_label = self.plan.name.as_str().split('.').next();
        if datacenter_in(&self.plan.name).is_some() || known.clone().any(|(_, own)| Some(own) == first_label) {
            // The zone names its datacenter, so any agent that passes the probe gives the same answers.
            return None;
        }
        // Discovered servers only echo the agent that listed them, so they count after all that the operator named.
        let mut votes: BTreeMap<&str, (usize, usize, Reverse<usize>)> = BTreeMap::new();
        for (place, (member, own)) in known.enumerate() {
            let (named, discovered, _) = votes.entry(own).or_insert((0, 0, Reverse(place)));
            *if member.is_discovered() { discovered } else { named } += 1;
        }
        votes.into_iter().max_by_key(|&(_, count)| count).map(|(datacenter, _)| datacenter)
    }

    /// Rebuilds the list of members from the plan, the host names and the servers.
    fn enrol(&mut self) {
        self.notes.retain(|topic, _| !matches!(topic, Topic::Skipped(_) | Topic::TooMany));
        let all_literal = self.hosts.is_empty() && self.servers.is_empty();
        let local = if all_literal { LocalAddresses::default() } else { LocalAddresses::read().unwrap_or_default() };
        let candidates = self.candidates(&local);
        let mut earlier = mem::take(&mut self.members);
        let literals = candidates.iter().filter(|(_, origin)| *origin == Origin::Configured).count();
        let mut room = MAX_BACKENDS.saturating_sub(literals);
        for (address, origin) in candidates {
            if self.members.iter().any(|member| member.report.address == address) {
                continue;
            }
            if origin != Origin::Configured {
                if let Some(why) = objection(address, &self.plan.listeners, &local) {
                    let source = if origin == Origin::HostName { "a host name" } else { "Consul's catalog" };
                    self.note(Topic::Skipped(address), Some(format!("{address}, from {source}, is skipped: {why}")));
                    continue;
                }
                let Some(left) = room.checked_sub(1) else {
                    self.note(Topic::TooMany, Some(format!("only the first {MAX_BACKENDS} backends are used")));
                    continue;
                };
                room = left;
            }
            let kept = earlier.iter().position(|member| member.report.address == address);
            let mut member = kept.map_or_else(|| Member::new(address, origin), |place| earlier.swap_remove(place));
            member.report.origin = origin;
            self.members.push(member);
        }
        self.show();
    }

    fn candidates(&self, local: &LocalAddresses) -> Vec<(SocketAddr, Origin)> {
        let mut found = Vec::new();
        for backend in &self.plan.backends {
            let (ips, origin) = match backend {
                BackendSpec::Address { ip, .. } => (std::slice::from_ref(ip), Origin::Configured),
                BackendSpec::Host { name, .. } => {
                    (self.hosts.get(name).map_or(&[][..], Vec::as_slice), Origin::HostName)
                }
            };
            found.extend(
                ips.iter().map(|ip| (SocketAddr::new(ip.to_canonical(), self.plan.port(Some(backend))), origin)),
            );
        }
        let port = self.plan.port(self.plan.backends.first());
        // Listed twice, this host's own server would be asked for a second opinion on its own answer.
        let has_loopback = found.iter().any(|(address, _)| address.ip().is_loopback() && address.port() == port);
        let own: Vec<_> = self.servers.iter().filter(|&&ip| !ip.is_loopback() && local.contains(ip)).collect();
        let others = self.servers.iter().filter(|ip| !(has_loopback && own == [*ip]));
        found.extend(others.map(|ip| (SocketAddr::new(ip.to_canonical(), port), self.servers_origin)));
        found
    }
}

/// Why an address cannot be a backend.
fn objection(address: SocketAddr, listeners: &[SocketAddr], local: &LocalAddresses) -> Option<&'static str> {
    let ip = address.ip();
    let is_local = (ip.is_loopback() || local.contains(ip))
        && !(address.port() == 53 && RESOLVED_STUBS.iter().any(|&stub| ip == stub));
    let reaches = |listener: &SocketAddr| {
        let wildcard = listener.ip().is_unspecified() && listener.is_ipv4() == ip.is_ipv4();
        listener.port() == address.port() && (listener.ip().to_canonical() == ip || wildcard && is_local)
    };
    if ip.is_unspecified() {
        Some("it is an address to bind, and would reach this host; register the agent's own address")
    } else if ip.is_multicast() || ip == std::net::Ipv4Addr::BROADCAST {
        Some("it is not one host's address")
    } else {
        listeners.iter().any(reaches).then_some("it is this gateway's own listener, so queries would loop")
    }
}

#[cfg(test)]
mod tests;
