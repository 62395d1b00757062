//! One health round with one backend: the DNS probes and, beside them, what Consul's API says.

use std::{future::pending, net::SocketAddr, pin::pin, slice, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

use super::{
    diagnose::{Diagnosis, Liveness, no_servers},
    finding::Finding,
    freshness::{CatalogHistory, CatchUp, Freshness},
    plan::{ApiPlan, ZonePlan},
    probe::{Contact, Failure, Fault, Probed},
};
use crate::{
    backend::Health,
    consul::{ApiError, Client, printable},
    host::shortage::Resource,
    policy::ZoneKind,
};

/// A dying process closes its sockets one by one, well within this time.
const EXIT_TIME: Duration = Duration::from_millis(10);
/// When the leader dies, all lose it within one heartbeat, which is at most this long.
const HEARTBEAT: Duration = Duration::from_secs(1);
/// How often a round looks whether this process still runs. A shorter delay is ordinary scheduling.
const PAUSE_CHECK: Duration = Duration::from_millis(100);

/// The best that the zone's other backends have shown.
#[derive(Debug, Clone, Copy, Default)]
pub struct Peers {
    pub index: Option<u64>,
    pub leader_contact: Option<Instant>,
}

/// What the rounds so far have shown about a backend.
#[derive(Debug, Clone, Default)]
pub struct HealthHistory {
    pub catalog: CatalogHistory,
    pub datacenter: Option<String>,
    pub probe_latency: Option<Duration>,
    pub edns: Option<bool>,
    election: Option<(Finding, Instant)>,
}

impl HealthHistory {
    pub fn suspect_restart(&mut self) {
        self.catalog.suspect_restart();
        self.election = None;
    }
}

/// What a round starts from.
#[derive(Debug, Clone, Default)]
pub struct Inputs {
    pub history: HealthHistory,
    pub peers: Peers,
    /// A query waits on it. So the backend is compared with its leader, and a failed probe counts at once.
    pub requested: bool,
}

/// What a round found.
#[derive(Debug, Clone)]
pub struct Round {
    pub started: Instant,
    pub history: HealthHistory,
    pub finding: Finding,
    pub contact: Contact,
    pub catch_up: CatchUp,
    /// Every probe name resolved, and nothing shows that the backend lacks entries of its leader's log.
    pub passed: bool,
}

/// Runs the rounds of one zone with one backend.
pub struct Checker {
    plan: Arc<ZonePlan>,
    address: SocketAddr,
    /// `None` without `[zones.consul]`.
    agent: Option<Client>,
}

/// What a round's requests brought back.
struct Evidence {
    probed: Probed,
    liveness: Option<Liveness>,
    /// `None` without an API.
    freshness: Option<Result<Freshness, ApiError>>,
}

impl Checker {
    pub fn new(plan: Arc<ZonePlan>, address: SocketAddr) -> Self {
        let agent = plan
            .api
            .as_ref()
            .and_then(|api| api.client.at(address.ip()).ok());
        Self {
            plan,
            address,
            agent,
        }
    }

    /// Ends when a connection to the agent breaks. A restart can fit between two rounds, and must not go unseen.
    pub async fn disconnected(&self, mut not_before: Option<Instant>) {
        let Some(agent) = &self.agent else {
            return pending().await;
        };
        loop {
            if let Some(moment) = not_before.filter(|&moment| moment > Instant::now()) {
                sleep_until(moment).await;
            }
            not_before = Some(Instant::now() + self.plan.health.interval);
            if let Err(ApiError::Unreachable(_) | ApiError::Status { code: 502, .. }) =
                agent.hold().await
            {
                return sleep(EXIT_TIME).await;
            }
        }
    }

    pub async fn run(
        &self,
        Inputs {
            mut history,
            peers,
            requested,
        }: Inputs,
    ) -> Round {
        let started = Instant::now();
        let gathering = self.gather(&mut history, peers, requested);
        let (evidence, pause) = longest_pause_in(gathering).await;
        let Evidence {
            probed:
                Probed {
                    result,
                    contact,
                    edns,
                },
            liveness,
            freshness,
        } = evidence;

        let timed_out = result
            .as_ref()
            .is_err_and(|failure| failure.fault == Fault::SILENCE)
            || matches!(
                freshness,
                Some(Ok(Freshness::Unconfirmed) | Err(ApiError::Timeout))
            );
        if timed_out && pause > PAUSE_CHECK.max(self.plan.health.timeout / 3) {
            Resource::Cpu.report("wait for a backend's reply to a probe");
            let finding = Finding::not_probed(Resource::Cpu);
            let (contact, catch_up) = (Contact::Unknown, CatchUp::Unknown);
            return Round {
                started,
                history,
                finding,
                contact,
                catch_up,
                passed: false,
            };
        }

        history.edns = edns.or(history.edns);
        history.probe_latency = result.as_ref().ok().copied();
        if contact == Contact::PortClosed {
            history.suspect_restart();
        }
        let failure = result.as_ref().err();
        let mut finding = match (&self.agent, &self.plan.api, &freshness) {
            (Some(agent), Some(api), Some(freshness)) => {
                let mut diagnosis = Diagnosis {
                    plan: &self.plan,
                    address: self.address,
                    agent,
                    others_have_leader: self.others_have_leader(api, peers, &history.catalog),
                    api_is_withheld: freshness.as_ref().is_err_and(ApiError::is_withheld),
                    election: &mut history.election,
                };
                match (failure, history.catalog.last_finding()) {
                    (Some(failure), last) if !matches!(last, Some(Freshness::Replaying(_))) => {
                        diagnosis
                            .failure(failure, Finding::failed(failure, contact), liveness)
                            .await
                    }
                    (_, last) => {
                        by_freshness(&mut diagnosis, last, freshness.as_ref().err(), requested)
                            .await
                    }
                }
            }
            _ => failure.map_or_else(Finding::healthy, |failure| {
                self.by_dns_alone(failure, contact)
            }),
        };
        finding.certain |= requested && failure.is_some();
        let catch_up = freshness.map_or(CatchUp::Done, |freshness| {
            history.catalog.catch_up(freshness.ok())
        });
        let passed = failure.is_none() && !history.catalog.lacks_entries();
        Round {
            started,
            history,
            finding,
            contact,
            catch_up,
            passed,
        }
    }

    async fn gather(&self, history: &mut HealthHistory, peers: Peers, requested: bool) -> Evidence {
        let (Some(agent), Some(api)) = (&self.agent, &self.plan.api) else {
            let (probed, liveness) = self.probe().await;
            return Evidence {
                probed,
                liveness,
                freshness: None,
            };
        };
        let timeout = self.plan.health.timeout;
        let was_current = history.catalog.is_current();
        if requested {
            history.catalog.suspect_lag();
        }
        let ((mut probed, mut liveness), freshness) = tokio::join!(
            self.probe(),
            history
                .catalog
                .check(agent, peers.index, api.max_lag, timeout)
        );
        let caught_up = !was_current && history.catalog.is_current();
        // A restart may have moved it.
        if caught_up || (history.datacenter.is_none() && freshness.is_ok()) {
            let datacenters = agent.datacenters(timeout).await.unwrap_or_default();
            let own = datacenters
                .first()
                .map(|name| printable(name).to_ascii_lowercase());
            history.datacenter = own.or(history.datacenter.take());
        }
        if caught_up {
            history.election = None;
            if let Err(Failure {
                fault: Fault::Rcode(_),
                ..
            }) = probed.result
            {
                // It may have caught up since it was asked.
                (probed, liveness) = self.probe().await;
            }
        }
        Evidence {
            probed,
            liveness,
            freshness: Some(freshness),
        }
    }

    /// Looks for signs of life while a slow probe runs out, so that a silent backend costs one timeout a round.
    async fn probe(&self) -> (Probed, Option<Liveness>) {
        let (plan, third) = (&self.plan, self.plan.health.timeout / 3);
        let mut probing =
            pin!(
                plan.prober
                    .run(&plan.probes, plan.kind, self.address, plan.health.timeout)
            );
        if let Ok(probed) = timeout(third, &mut probing).await {
            return (probed, None);
        }
        let liveness =
            async { Some(Liveness::check(self.agent.as_ref()?, self.address, third * 2).await) };
        // A backend that hangs on a canary, as in a dead datacenter, may still have fresh answers for other names.
        let other_name = async {
            let probe = plan
                .local_servers
                .as_ref()
                .filter(|probe| !plan.probes.contains(probe))?;
            Some(
                plan.prober
                    .run(slice::from_ref(probe), plan.kind, self.address, third * 2)
                    .await
                    .contact,
            )
        };
        let (mut probed, liveness, other_name) =
            tokio::join!(probing, Box::pin(liveness), Box::pin(other_name));
        probed.contact = probed.contact.min(other_name.unwrap_or(Contact::Unknown));
        (probed, liveness)
    }

    fn others_have_leader(&self, api: &ApiPlan, peers: Peers, own: &CatalogHistory) -> bool {
        peers.leader_contact.is_some_and(|theirs| {
            theirs.elapsed() < api.max_lag + self.plan.schedule.interval()
                && own
                    .leader_contact
                    .is_none_or(|own| theirs > own + HEARTBEAT)
        })
    }

    fn by_dns_alone(&self, failure: &Failure, contact: Contact) -> Finding {
        use hickory_proto::op::ResponseCode::{NXDomain, ServFail};
        let plain = Finding::failed(failure, contact);
        let likely = match &failure.fault {
            _ if self.plan.kind != ZoneKind::Consul => return plain,
            fault if *fault == Fault::SILENCE && contact == Contact::Silent => {
                "a cluster with no leader, a frozen agent, or a firewall"
            }
            Fault::Rcode(ServFail) => {
                "a client with no servers, a deleted token, or the wrong datacenter or domain"
            }
            Fault::Rcode(NXDomain) => {
                "ACLs that hide the name, a log being replayed, the wrong datacenter, or no passing instance"
            }
            _ => return plain,
        };
        plain.remedy(format!(
            "look for {likely}; with [zones.consul] set, the gateway tells which"
        ))
    }
}

/// The finding on a backend that answers its probes or is replaying. `error` is why `last` is not from this round.
async fn by_freshness(
    diagnosis: &mut Diagnosis<'_>,
    last: Option<Freshness>,
    error: Option<&ApiError>,
    requested: bool,
) -> Finding {
    let agent = diagnosis.agent;
    let lagging = |reason: String| {
        let remedy = "check its disk, its CPU, and the network to its leader";
        Finding::new(Health::Stale, "lagging", reason).remedy(remedy)
    };
    let finding = match (last, error) {
        (Some(Freshness::Replaying(entries)), _) => {
            let reason = format!(
                "it is still replaying its log after a restart, and is {entries} entries behind"
            );
            let remedy = "wait; it is used once it has caught up";
            Finding::new(Health::Wrong, Finding::REPLAYING, reason)
                .remedy(remedy)
                .certain()
        }
        (Some(Freshness::OutOfTouch), _) => diagnosis.leaderless(Health::Stale).await.certain(),
        // A requested round compares it with its leader on no suspicion, and a busy follower may be a moment late.
        (Some(Freshness::Lagging(entries)), _) => Finding {
            certain: !requested,
            ..lagging(format!("it lags {entries} log entries behind its leader"))
        },
        (Some(Freshness::Unconfirmed), _) => {
            lagging("its leader has not confirmed that it is up to date".into())
        }
        // Its DNS answers from its cache.
        (_, Some(ApiError::Status { code: 500, text }))
            if text.contains("No known Consul servers") =>
        {
            return no_servers(Health::Stale, text).certain();
        }
        (Some(Freshness::Current), Some(ApiError::NotSent(_))) | (_, None) => {
            let reason = "it answers the probe and is in step with its leader".into();
            return Finding {
                reason,
                ..Finding::healthy()
            };
        }
        (_, Some(error)) => {
            let reason = format!(
                "it answers the probe; its freshness is unknown, as its HTTP API at {agent} {error}"
            );
            return Finding::new(Health::Good, "api_unavailable", reason).remedy(error.remedy());
        }
    };
    let Some(error) = error else { return finding };
    let reason = format!(
        "{}; that was last known before its HTTP API {error}",
        finding.reason
    );
    Finding { reason, ..finding }.remedy(error.remedy())
}

/// Runs `work`, and gives the longest time for which this process did not run meanwhile.
async fn longest_pause_in<T>(work: impl Future<Output = T>) -> (T, Duration) {
    let (mut work, mut longest) = (pin!(work), Duration::ZERO);
    loop {
        let due = Instant::now() + PAUSE_CHECK;
        let done = timeout_at(due, &mut work).await;
        longest = longest.max(due.elapsed());
        if let Ok(value) = done {
            return (value, longest);
        }
    }
}
