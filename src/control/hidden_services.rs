//! Notices services that Consul's DNS denies while its API shows passing instances.
//!
//! A DNS token that was narrowed gives just that, with every probe still passing, and to the engine the NXDOMAIN looks
//! like a removal. So each service whose stored records an NXDOMAIN has ended becomes a suspect. A suspect is checked a
//! few at a time, and stays one for as long as the API and DNS disagree about it.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use hickory_proto::{op::ResponseCode, rr::RecordType};
use tokio::{sync::watch, task::spawn_blocking, time::sleep};
use tracing::warn;

use super::health::{ZoneReport, ZoneReports};
use crate::{
    backend::Health,
    consul::InstanceHealth,
    net::exchange::{over_udp, plain_query},
    policy::{
        DomainName,
        consul_name::{ConsulName, servers_name},
    },
    text::counted,
    worker::Handle,
};

const INTERVAL: Duration = Duration::from_secs(2);
const TIMEOUT: Duration = Duration::from_secs(2);
/// How many suspects of each zone are checked in a turn. A check is one read of the API and at most one DNS query.
const CHECKS_PER_TURN: usize = 8;
const MAX_SUSPECTS: usize = 32;
/// One disagreement may be an instance that failed between the read and the query.
const DISAGREEMENTS_TO_NOTE: u8 = 2;
const UNANSWERED_CHECKS_TO_GIVE_UP: u8 = 3;

/// A note for each zone that has hidden services.
pub type HiddenServiceNotes = BTreeMap<DomainName, String>;

pub async fn run(
    workers: Handle,
    zones: watch::Receiver<ZoneReports>,
    notes: watch::Sender<HiddenServiceNotes>,
) {
    let mut suspects = BTreeMap::<DomainName, Suspects>::new();
    let mut since = Instant::now();
    loop {
        sleep(INTERVAL).await;
        let reports = zones.borrow().clone();
        let with_api = || reports.iter().filter(|zone| zone.api.is_some());
        let last_turn = std::mem::replace(&mut since, Instant::now());
        let mut removed = Vec::new();
        if with_api().next().is_some() {
            let Some(store) = workers.store().await else {
                return;
            };
            removed = spawn_blocking(move || store.removed_services(last_turn))
                .await
                .unwrap_or_default();
        }

        let turns = with_api().map(|zone| {
            let mut own = suspects.remove(&zone.name).unwrap_or_default();
            for (_, service) in removed.iter().filter(|(name, _)| *name == zone.name) {
                own.add(service);
            }
            async move {
                own.check_some(zone).await;
                (zone.name.clone(), own)
            }
        });
        suspects = join_all(turns).await.into_iter().collect();
        let noted = suspects
            .iter()
            .filter_map(|(zone, own)| Some((zone.clone(), own.note()?)));
        notes.send_replace(noted.collect());
    }
}

/// One zone's suspects, in the order of their next check.
#[derive(Default)]
struct Suspects(VecDeque<Suspect>);

struct Suspect {
    service: Arc<str>,
    disagreements: u8,
    unanswered_checks: u8,
}

impl Suspects {
    fn add(&mut self, service: &Arc<str>) {
        if self.0.len() < MAX_SUSPECTS && self.0.iter().all(|known| known.service != *service) {
            self.0.push_back(Suspect {
                service: service.clone(),
                disagreements: 0,
                unanswered_checks: 0,
            });
        }
    }

    async fn check_some(&mut self, zone: &ZoneReport) {
        let due: Vec<_> = self.0.drain(..CHECKS_PER_TURN.min(self.0.len())).collect();
        for mut suspect in due {
            match is_hidden(zone, &suspect.service).await {
                Some(false) => continue,
                Some(true) => suspect.count_disagreement(&zone.name),
                None => suspect.unanswered_checks += 1,
            }
            if suspect.unanswered_checks < UNANSWERED_CHECKS_TO_GIVE_UP {
                self.0.push_back(suspect);
            }
        }
    }

    /// `/status` needs no authentication, so only the log names the services.
    fn note(&self) -> Option<String> {
        let count = self
            .0
            .iter()
            .filter(|suspect| suspect.disagreements >= DISAGREEMENTS_TO_NOTE)
            .count();
        if count == 0 {
            return None;
        }
        let at_least = if self.0.len() == MAX_SUSPECTS {
            "at least "
        } else {
            ""
        };
        Some(format!(
            "Consul's DNS now says NXDOMAIN for {at_least}{} of which its API shows passing instances (the log names \
             each); give Consul's DNS token (acl.tokens.dns, or else default) service:read and node:read on them",
            counted(count, "service")
        ))
    }
}

impl Suspect {
    fn count_disagreement(&mut self, zone: &DomainName) {
        self.unanswered_checks = 0;
        self.disagreements = self.disagreements.saturating_add(1);
        if self.disagreements == DISAGREEMENTS_TO_NOTE {
            warn!(
                "zone {zone}: service {} has passing instances, but Consul's DNS says NXDOMAIN; check Consul's DNS token",
                self.service
            );
        }
    }
}

/// `None` if no good backend, or no agent's API, can say.
async fn is_hidden(zone: &ZoneReport, service: &str) -> Option<bool> {
    let backend = zone
        .backends
        .iter()
        .find(|backend| backend.health == Health::Good)?;
    let servers = servers_name(&zone.name);
    let (_, after_service) = servers.as_str().split_once('.')?;
    let name: DomainName = format!("{service}.{after_service}").parse().ok()?;

    let lookup = ConsulName::parse(name.wire(), zone.name.wire())?;
    let agents = zone.agents();
    let instances = agents
        .first()?
        .instances_behind(lookup, TIMEOUT)
        .await?
        .ok()?
        .body;
    if !instances.iter().any(InstanceHealth::is_passing) {
        return Some(false);
    }

    let query = plain_query(name.wire(), RecordType::A)?;
    let deadline = (Instant::now() + TIMEOUT).into();
    let (reply, _) = over_udp(backend.address, &query, deadline).await.ok()?;
    match reply.metadata.response_code {
        ResponseCode::NXDomain => Some(true),
        ResponseCode::NoError => Some(false),
        _ => None,
    }
}
