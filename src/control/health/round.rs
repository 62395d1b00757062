//! One health round with one backend: the DNS probes and, beside them, what Consul's API says.
//!
//! A round only observes. The backend's [`Machine`](crate::backend::Machine) judges what the round saw.

use std::{future::pending, net::SocketAddr, pin::pin, slice, sync::Arc, time::Duration};

use hickory_proto::op::ResponseCode;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

use super::{
    election::Election,
    explain::{self, ApiExplainer, Liveness},
    plan::ZonePlan,
    probe::{Failure, Probe, ProbeFault, Probed},
    zone::ZoneMonitor,
};
use crate::{
    backend::{
        ApiObservation, Comparison, Contact, Diagnosis, Health, Observation, Reading, Round,
    },
    consul::{AgentClient, ApiError, Indexes},
    host::shortage::Resource,
    policy::DomainName,
    text::excerpt,
};

/// A dying process closes its sockets one by one, well within this time.
const EXIT_TIME: Duration = Duration::from_millis(10);
/// A follower learns that an entry is committed up to 100 ms after its leader does.
const COMMIT_DELAY: Duration = Duration::from_millis(150);
/// How often a round looks whether this process still runs. A shorter delay is ordinary scheduling.
const PAUSE_CHECK: Duration = Duration::from_millis(100);

/// Runs the rounds of one zone with one backend.
pub struct Checker {
    dns: DnsCheck,
    api: Option<ApiCheck>,
}

struct DnsCheck {
    plan: Arc<ZonePlan>,
    address: SocketAddr,
    agent: Option<AgentClient>,
}

struct ApiCheck {
    plan: Arc<ZonePlan>,
    agent: AgentClient,
    election: Election,
    /// The leader's indexes, and when they were read. They stand for a while, or a follower of a busy leader would
    /// never reach them.
    target: Option<(Indexes, Instant)>,
    has_datacenter: bool,
}

/// What a round has gathered, before any failure is explained.
struct RoundFindings {
    probed: Probed,
    /// Present if a probe was slow.
    liveness: Option<Liveness>,
    /// `None` without an API.
    reading: Option<Result<Reading, ApiError>>,
}

impl RoundFindings {
    fn comparison(&self) -> Option<&Comparison> {
        match &self.reading {
            Some(Ok(reading)) => Some(&reading.comparison),
            _ => None,
        }
    }

    fn faults(&self) -> impl Iterator<Item = &ProbeFault> {
        self.probed.failures.iter().map(|failure| &failure.fault)
    }

    fn has_timeout(&self) -> bool {
        self.faults().any(|fault| *fault == ProbeFault::SILENCE)
            || matches!(self.comparison(), Some(Comparison::NoWordFromLeader))
            || matches!(self.reading, Some(Err(ApiError::Timeout)))
    }
}

impl Checker {
    pub fn new(plan: Arc<ZonePlan>, address: SocketAddr, agent: Option<AgentClient>) -> Self {
        let api = agent.clone().map(|agent| ApiCheck {
            plan: plan.clone(),
            agent,
            election: Election::default(),
            target: None,
            has_datacenter: false,
        });
        Self {
            dns: DnsCheck {
                plan,
                address,
                agent,
            },
            api,
        }
    }

    pub fn has_api(&self) -> bool {
        self.api.is_some()
    }

    pub fn address(&self) -> SocketAddr {
        self.dns.address
    }

    /// Holds a connection to the agent, after `delay`, and ends when the connection breaks.
    pub fn disconnection(&self, delay: Duration) -> impl Future<Output = ()> + use<> {
        let (agent, interval) = (self.dns.agent.clone(), self.dns.plan.health.interval);
        let mut not_before = Instant::now() + delay;
        async move {
            let Some(agent) = agent else {
                return pending().await;
            };
            loop {
                if not_before > Instant::now() {
                    sleep_until(not_before).await;
                }
                not_before = Instant::now() + interval;
                if let Err(ApiError::Unreachable(_) | ApiError::Status { code: 502, .. }) =
                    agent.hold().await
                {
                    return sleep(EXIT_TIME).await;
                }
            }
        }
    }

    pub async fn observe(&mut self, round: Round, zone: &ZoneMonitor) -> Observation {
        let (evidence, pause) = longest_pause_in(self.gather(round)).await;
        // A timeout says nothing about the backend if this process was not running.
        if evidence.has_timeout() && pause > PAUSE_CHECK.max(self.dns.plan.health.timeout / 3) {
            Resource::Cpu.report("wait for a backend's reply to a probe");
            return Observation {
                contact: Contact::Unknown,
                probes: Err(explain::not_probed(Resource::Cpu)),
                failed_canaries: Vec::new(),
                edns: None,
                api: None,
            };
        }

        let RoundFindings {
            mut probed,
            liveness,
            reading,
        } = evidence;
        let failed_canaries = self.dns.excuse_failed_canaries(&mut probed, zone).await;
        let is_withheld = matches!(&reading, Some(Err(error)) if error.is_withheld());
        let probes = match probed.most_telling_failure() {
            None => Ok(probed.slowest),
            // More reads of the API would not help.
            Some(failure) if is_withheld => Err(explain::by_dns(failure, probed.contact)),
            Some(failure) => Err(self.explain(failure, probed.contact, liveness).await),
        };
        let api = match (&self.dns.agent, reading) {
            (Some(agent), Some(reading)) => Some(ApiObservation {
                url: agent.to_string(),
                reading,
            }),
            _ => None,
        };
        Observation {
            contact: probed.contact,
            probes,
            failed_canaries,
            edns: probed.edns,
            api,
        }
    }

    /// Sends the probes and reads the API, side by side.
    async fn gather(&mut self, round: Round) -> RoundFindings {
        let Self { dns, api } = self;
        let read = async { Some(api.as_mut()?.read(round).await) };
        let ((probed, liveness), reading) = tokio::join!(dns.probe(), read);
        let mut evidence = RoundFindings {
            probed,
            liveness,
            reading,
        };
        let has_caught_up =
            round.is_in_doubt && matches!(evidence.comparison(), Some(Comparison::Lacks(0)));
        let got_error = evidence
            .faults()
            .any(|fault| matches!(fault, ProbeFault::Rcode(_)));
        if has_caught_up && got_error {
            // The agent may have caught up since it was probed.
            (evidence.probed, evidence.liveness) = dns.probe().await;
        }
        evidence
    }

    async fn explain(
        &mut self,
        failure: &Failure,
        contact: Contact,
        liveness: Option<Liveness>,
    ) -> Diagnosis {
        let Some(api) = &mut self.api else {
            return explain::without_api(failure, contact, self.dns.plan.kind);
        };
        let mut explainer = ApiExplainer {
            plan: &api.plan,
            address: self.dns.address,
            agent: &api.agent,
            election: &mut api.election,
        };
        explainer.explain(failure, contact, liveness).await
    }
}

impl DnsCheck {
    async fn send(&self, probes: &[Probe], limit: Duration) -> Probed {
        self.plan
            .prober
            .run(probes, self.plan.kind, self.address, limit)
            .await
    }

    /// A probe that every working agent passes, if the zone's own do not include it.
    fn spare_probe(&self) -> Option<&[Probe]> {
        let probe = self.plan.local_servers.as_ref()?;
        if self.plan.probes.contains(probe) {
            return None;
        }
        Some(slice::from_ref(probe))
    }

    /// Looks for signs of life while a slow probe runs out, so that a silent backend costs one timeout a round.
    async fn probe(&self) -> (Probed, Option<Liveness>) {
        let limit = self.plan.health.timeout;
        let (third, rest) = (limit / 3, limit * 2 / 3);
        let mut probing = pin!(self.send(&self.plan.probes, limit));
        if let Ok(probed) = timeout(third, &mut probing).await {
            return (probed, None);
        }
        let liveness =
            async { Some(Liveness::check(self.agent.as_ref()?, self.address, rest).await) };
        // A backend that hangs on a canary, as in a dead datacenter, may still have fresh answers for other names.
        let other_name = async { Some(self.send(self.spare_probe()?, rest).await.contact) };
        let (mut probed, liveness, other_name) =
            tokio::join!(probing, Box::pin(liveness), Box::pin(other_name));
        probed.contact = probed.contact.min(other_name.unwrap_or(Contact::Unknown));
        (probed, liveness)
    }

    /// Takes the canaries whose NXDOMAIN is true out of the failures, and returns their names. The backend must then
    /// pass the spare probe in their place.
    async fn excuse_failed_canaries(
        &self,
        probed: &mut Probed,
        zone: &ZoneMonitor,
    ) -> Vec<DomainName> {
        let mut excused = Vec::new();
        for Failure { name, fault } in &probed.failures {
            if *fault == ProbeFault::Rcode(ResponseCode::NXDomain)
                && self.has_only_failing_instances(name, zone).await
            {
                excused.push(name.clone());
            }
        }
        if !excused.is_empty() {
            probed
                .failures
                .retain(|failure| !excused.contains(&failure.name));
            if let Some(probe) = self.spare_probe() {
                let spare = self.send(probe, self.plan.health.timeout).await;
                probed.slowest = probed.slowest.max(spare.slowest);
                probed.failures.extend(spare.failures);
            }
        }
        excused
    }

    /// An empty list proves nothing: ACLs may hide the service, or the agent may have formed a cluster of its own.
    async fn has_only_failing_instances(&self, name: &DomainName, zone: &ZoneMonitor) -> bool {
        let (Some(api), Some(own), Some(parsed)) =
            (&self.plan.api, &self.agent, self.plan.parse(name))
        else {
            return false;
        };
        // An agent that was not given the token sees nothing, so then the zone's best agents speak for it.
        let has_zones_rights = |agent: &AgentClient| agent.has_token() == api.client.has_token();
        let mut agents = zone.report().agents();
        if has_zones_rights(own) {
            agents.insert(0, own.clone());
        }
        for agent in agents {
            let Some(Ok(listed)) = agent
                .instances_behind(parsed, self.plan.health.timeout / 2)
                .await
            else {
                continue;
            };
            let may_be_partial =
                listed.filtered_by_acls || !has_zones_rights(&agent) && listed.body.is_empty();
            if listed.is_in_touch(api.max_lag) && !may_be_partial {
                return !listed.body.is_empty()
                    && !listed.body.iter().any(|instance| instance.is_passing());
            }
        }
        false
    }
}

impl ApiCheck {
    /// Usually two cheap reads.
    async fn read(&mut self, round: Round) -> Result<Reading, ApiError> {
        let (limit, max_lag) = (self.plan.health.timeout, self.plan.thresholds().max_lag);
        let reply = self.agent.own_indexes(limit).await;
        if round.may_follow_restart || reply.is_err() {
            self.forget_leader();
        }
        let (reply, at) = (reply?, std::time::Instant::now());
        let index = reply.body.latest();
        let comparison = if !reply.is_in_touch(max_lag) {
            Comparison::OutOfTouch(
                self.election
                    .explain(&self.agent, Health::Stale, limit / 2)
                    .await,
            )
        } else if round.needs_comparison(index) {
            match self.distance_to_leader(max_lag, limit).await {
                Ok(entries) => Comparison::Lacks(entries),
                Err(ApiError::Timeout | ApiError::Status { code: 500.., .. }) => {
                    Comparison::NoWordFromLeader
                }
                Err(error) => return Err(error),
            }
        } else {
            Comparison::NotNeeded
        };
        if matches!(comparison, Comparison::Lacks(0)) {
            self.forget_leader();
            // A restart may have moved the agent.
            self.has_datacenter &= !round.is_in_doubt;
        }
        let mut datacenter = None;
        if !self.has_datacenter {
            let known = self.agent.datacenters(limit).await.unwrap_or_default();
            datacenter = known.first().map(|own| excerpt(own).to_ascii_lowercase());
            self.has_datacenter = datacenter.is_some();
        }
        Ok(Reading {
            at,
            index,
            last_contact: reply.last_contact,
            comparison,
            datacenter,
        })
    }

    fn forget_leader(&mut self) {
        self.target = None;
        self.election = Election::default();
    }

    async fn distance_to_leader(
        &mut self,
        max_lag: Duration,
        limit: Duration,
    ) -> Result<u64, ApiError> {
        let target = match self.target {
            Some((target, at)) if at.elapsed() < max_lag => target,
            _ => {
                let target = self.agent.leader_indexes(limit).await?;
                self.target = Some((target, Instant::now()));
                target
            }
        };
        // The order matters: until a server has heard from its leader, it forwards even stale reads.
        let own = self.agent.own_indexes(limit).await?;
        if own.body.distance_to(target) == 0 {
            return Ok(0);
        }
        sleep(COMMIT_DELAY).await;
        let own = self.agent.own_indexes(limit).await?;
        Ok(own.body.distance_to(target))
    }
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
