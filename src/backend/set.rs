//! A zone's backends, and what can be told only by comparing them.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    mem,
    net::SocketAddr,
    time::{Duration, Instant, SystemTime},
};

use super::{
    BackendOrigin, BackendReport, BackendState, Cause, Diagnosis, Health, Machine, Observation,
    Peers, Round, Thresholds,
};
use crate::policy::DomainName;

/// Servers that lose their leader together last heard from it within this time of each other.
const OUTDATED: Duration = Duration::from_secs(2);

/// What the configuration and discovery say about a backend.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Listing {
    pub address: SocketAddr,
    pub origin: BackendOrigin,
    pub is_server: bool,
    pub node: Option<String>,
    pub is_in_maintenance: bool,
    pub is_preferred: bool,
}

/// Which datacenter a zone's backends must be in, given that a name without one means the agent's own.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum DatacenterRule {
    /// The zone names its datacenter, so any agent that passes the probe gives the same answers.
    #[default]
    Any,
    Exactly(String),
    /// The datacenter of most backends, unless the first label of the zone's name turns out to be a datacenter.
    Majority {
        first_label: String,
    },
}

#[derive(Clone, Default)]
pub struct BackendSet {
    pub datacenter_rule: DatacenterRule,
    /// The zone's datacenter before the last start. Backends that have not told theirs since are counted for it, or
    /// a start during an outage would elect whichever stray backend is left.
    pub saved_datacenter: Option<String>,
    /// The addresses that an operator has drained.
    pub drains: Vec<SocketAddr>,
    members: Vec<Member>,
}

#[derive(Clone)]
struct Member {
    listing: Listing,
    machine: Machine,
    /// The state that was last reported, and since when.
    shown: Option<(BackendState, SystemTime)>,
}

impl BackendSet {
    /// Replaces the list of backends, of which those that stay keep their state. Returns the addresses of those that
    /// left while a worker waited for their round.
    pub fn relist(&mut self, listings: Vec<Listing>) -> Vec<SocketAddr> {
        let mut earlier = mem::take(&mut self.members);
        for listing in listings {
            let place = earlier
                .iter()
                .position(|member| member.listing.address == listing.address);
            self.members.push(match place {
                Some(place) => Member {
                    listing,
                    ..earlier.swap_remove(place)
                },
                None => Member {
                    listing,
                    machine: Machine::default(),
                    shown: None,
                },
            });
        }
        earlier.retain(|member| member.machine.has_request());
        earlier
            .iter()
            .map(|member| member.listing.address)
            .collect()
    }

    pub fn machines(&self) -> impl Iterator<Item = (SocketAddr, &Machine)> {
        self.members
            .iter()
            .map(|member| (member.listing.address, &member.machine))
    }

    pub fn machine(&mut self, address: SocketAddr) -> Option<&mut Machine> {
        let member = self
            .members
            .iter_mut()
            .find(|member| member.listing.address == address)?;
        Some(&mut member.machine)
    }

    /// [`Machine::observe`], beside the other backends. A backend that has left does not pass.
    pub fn observe(
        &mut self,
        address: SocketAddr,
        round: Round,
        seen: Observation,
        thresholds: Thresholds,
    ) -> bool {
        let others = self.machines().filter(|(other, _)| *other != address);
        let peers = Peers::of(others.map(|(_, machine)| machine));
        self.machine(address)
            .is_some_and(|machine| machine.observe(round, seen, peers, thresholds))
    }

    pub fn failed_canaries(&self) -> BTreeSet<&DomainName> {
        self.machines()
            .flat_map(|(_, machine)| machine.failed_canaries())
            .collect()
    }

    /// The datacenter that the backends must be in, if there is one and it is known.
    pub fn datacenter(&self) -> Option<&str> {
        let first_label = match &self.datacenter_rule {
            DatacenterRule::Any => return None,
            DatacenterRule::Exactly(name) => return Some(name),
            DatacenterRule::Majority { first_label } => first_label,
        };
        #[derive(PartialEq, Eq, PartialOrd, Ord)]
        struct Votes {
            /// Discovered servers do not count, since they only echo the agent that listed them.
            named: usize,
            first_place: Reverse<usize>,
        }
        let mut votes = BTreeMap::<&str, Votes>::new();
        for (place, member) in self.members.iter().enumerate() {
            let Some(own) = member.datacenter().or(self.saved_datacenter.as_deref()) else {
                continue;
            };
            if own == first_label {
                return None;
            }
            let votes = votes.entry(own).or_insert(Votes {
                named: 0,
                first_place: Reverse(place),
            });
            votes.named += usize::from(!member.listing.origin.is_discovered());
        }
        let (winner, _) = votes.into_iter().max_by(|one, other| one.1.cmp(&other.1))?;
        Some(winner)
    }

    /// `now` dates the states that have changed since the last call.
    pub fn report(&mut self, now: SystemTime) -> Vec<BackendReport> {
        let datacenter = self.datacenter().map(str::to_owned);
        let datacenter = datacenter.as_deref();
        let is_local = |member: &&Member| datacenter.is_none() || member.datacenter() == datacenter;
        let newest = self
            .members
            .iter()
            .filter(is_local)
            .filter_map(Member::recency)
            .max();
        let mut reports = Vec::new();
        for member in &mut self.members {
            let diagnosis = member.diagnosis(datacenter, newest);
            let is_drained = self.drains.contains(&member.listing.address);
            reports.push(member.report(diagnosis, is_drained, now));
        }
        reports
    }
}

/// How recent a stale backend's catalog is.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Recency {
    leader_contact: Instant,
    index: u64,
}

impl Member {
    fn datacenter(&self) -> Option<&str> {
        self.machine.catalog.datacenter.as_deref()
    }

    fn recency(&self) -> Option<Recency> {
        if self.machine.health() != Health::Stale {
            return None;
        }
        Some(Recency {
            leader_contact: self.machine.catalog.leader_contact?,
            index: self.machine.catalog.index?,
        })
    }

    /// The machine's diagnosis, unless the comparison with the other backends overrules it.
    fn diagnosis(&self, datacenter: Option<&str>, newest: Option<Recency>) -> Diagnosis {
        let mut diagnosis = self.machine.diagnosis();
        // By default a server's DNS listens on loopback alone, which is nobody's mistake.
        if self.listing.origin.is_discovered()
            && diagnosis.health == Health::Silent
            && !self.machine.has_replied
        {
            diagnosis.cause = Cause::NeverAnswered;
            diagnosis.reason = format!(
                "it was discovered, and has never answered: {}",
                diagnosis.reason
            );
            diagnosis.remedy = Some("to have it used, let its DNS listen beyond loopback (client_addr or addresses.dns)".into());
        }
        // In an election all backends are stale, and a backend that was cut off long before must not come back into use.
        if let (Some(own), Some(newest)) = (self.recency(), newest)
            && own.leader_contact + OUTDATED < newest.leader_contact
            && own.index < newest.index
        {
            diagnosis.health = Health::Behind;
            diagnosis.reason += "; other stale backends have newer data";
        }
        if let (Some(own), Some(wanted)) = (self.datacenter(), datacenter)
            && own != wanted
        {
            // Otherwise the failure of its probe stays the cause that is shown.
            if self.machine.health() <= Health::Returning {
                diagnosis = Diagnosis::wrong_datacenter(own, wanted);
            }
            diagnosis.health = Health::Foreign;
        }
        diagnosis
    }

    fn report(&mut self, diagnosis: Diagnosis, is_drained: bool, now: SystemTime) -> BackendReport {
        let Self {
            listing,
            machine,
            shown,
        } = self;
        let Diagnosis {
            health,
            cause,
            mut reason,
            remedy,
        } = diagnosis;
        let since = match *shown {
            Some((state, since)) if state == health.state() => since,
            _ => now,
        };
        *shown = Some((health.state(), since));
        if !machine.edns {
            reason += "; it rejects EDNS, and is asked without";
        }
        if listing.is_in_maintenance {
            reason += "; it is drained while it is in Consul's maintenance mode";
        } else if !listing.is_preferred {
            reason += "; it is asked after those that match prefer_node_meta";
        }
        BackendReport {
            address: listing.address,
            origin: listing.origin,
            server: listing.is_server,
            node: listing.node.clone(),
            health,
            cause,
            reason,
            remedy,
            since,
            drained: is_drained || listing.is_in_maintenance,
            maintenance: listing.is_in_maintenance,
            preferred: listing.is_preferred,
            edns: machine.edns,
            api_answers: machine.catalog.api_answers(),
            staleness_seconds: machine.catalog.staleness.map(|age| age.as_secs_f64()),
            probe_latency: machine.probe_latency,
            leader_contact: machine.leader_contact,
        }
    }
}
