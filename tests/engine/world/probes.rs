//! The health rounds, at their default settings and with Consul's API in reach. The world only makes up what a round
//! sees; the gateway's own machine judges that.

use dnsgate::{
    backend::{
        ApiObservation, Cause, Comparison, Contact, Diagnosis, Machine, Observation, Peers,
        Reading, Round, Thresholds, Verdict,
    },
    config::ConsulConfig,
    consul::ApiError,
};

use super::*;

/// The index of the catalog before the world's first change.
const FIRST_INDEX: u64 = 100;

#[derive(Default)]
pub struct Probes {
    pub machine: Machine,
    pub rounds: usize,
    /// When the round that is under way began.
    pub running: Option<Instant>,
}

pub fn thresholds() -> Thresholds {
    let HealthConfig { rise, fall, .. } = HealthConfig::default();
    Thresholds {
        rise,
        fall,
        max_lag: ConsulConfig::default().max_lag,
    }
}

impl World {
    /// A round that takes no time and that nobody hears of.
    pub(super) fn check_at_once(&mut self, agent: usize) {
        let round = self.probes[agent]
            .machine
            .begin_round(thresholds(), self.now);
        let (_, seen) = self.observe(agent, round);
        self.probes[agent]
            .machine
            .observe(round, seen, Peers::default(), thresholds());
    }

    pub(super) fn begin_round(&mut self, agent: usize) {
        let probes = &mut self.probes[agent];
        if probes.running.is_none() {
            (probes.running, probes.rounds) = (Some(self.now), probes.rounds + 1);
            let round = probes.machine.begin_round(thresholds(), self.now);
            let (takes, seen) = self.observe(agent, round);
            self.schedule(takes, Event::RoundOver(agent, Box::new((round, seen))));
        }
    }

    /// The agent's process has ended, which breaks the connection that is held to it, and any round under way.
    pub(super) fn disconnect(&mut self, agent: usize) {
        self.events
            .retain(|_, event| !matches!(event, Event::RoundOver(of, _) if *of == agent));
        self.probes[agent].running = None;
        self.probes[agent].machine.note_disconnection();
        self.begin_round(agent);
    }

    pub(super) fn finish_round(&mut self, agent: usize, round: Round, seen: Observation) {
        let others = self
            .probes
            .iter()
            .enumerate()
            .filter(|(other, _)| *other != agent);
        let peers = Peers::of(others.map(|(_, probes)| &probes.machine));
        let (backend, probes) = (backend_address(agent), &mut self.probes[agent]);
        let blank = Verdict::new(backend, Health::Good);
        let before = probes.machine.verdict(blank);
        let passed = probes.machine.observe(round, seen, peers, thresholds());
        probes.running = None;
        if probes.machine.verdict(blank) != before {
            self.publish();
        }
        for zone in self.settings.zones.iter().filter(|_| round.is_requested) {
            let (zone, started) = (zone.name.clone(), round.started);
            self.engine.handle_round(
                &RoundResult {
                    zone,
                    backend,
                    started,
                    passed,
                },
                self.now,
            );
        }
        if self.probes[agent].machine.has_request() {
            self.begin_round(agent);
        } else if self.probes[agent].machine.is_recovering() {
            self.schedule(
                HealthConfig::default().interval / 5,
                Event::EarlyRoundDue(agent),
            );
        }
    }

    /// How long a round takes, and what it sees.
    fn observe(&mut self, index: usize, round: Round) -> (Duration, Observation) {
        use Conduct::*;
        let (now, timeout, agent) = (
            self.now,
            HealthConfig::default().timeout,
            &mut self.agents[index],
        );
        let conduct = if agent.passes_probes {
            Honest
        } else {
            agent.conduct
        };
        let mut takes = agent.delay(conduct, now) + millis(2);
        let failure = |health, cause| Err(Diagnosis::new(health, cause, ""));
        let (contact, probes) = match conduct {
            Closed => (
                Contact::PortClosed,
                failure(Health::Silent, Cause::PortClosed),
            ),
            _ if conduct == Frozen || takes > timeout => {
                (Contact::Silent, failure(Health::Silent, Cause::NoReply))
            }
            Garbage | WrongQuestion => (Contact::Replied, failure(Health::Wrong, Cause::BadReply)),
            Error(_) | BareError => (Contact::Replied, failure(Health::Wrong, Cause::Servfail)),
            Blind | FailingProbe | PartitionedAndFailingProbe => {
                (Contact::Replied, failure(Health::Wrong, Cause::AclDenied))
            }
            // One that replays its log knows its servers from the start.
            _ => (Contact::Replied, Ok(takes)),
        };
        let leaders_index = FIRST_INDEX + self.catalog.changes_until(now);
        let own_index = match conduct {
            Replaying => 1,
            _ => {
                FIRST_INDEX
                    + self
                        .catalog
                        .changes_until(agent.knows_until(conduct, self.began, now))
            }
        };
        let last_contact = if conduct.is_partitioned() {
            now - agent.since
        } else {
            Duration::ZERO
        };
        let comparison = match conduct {
            _ if last_contact > thresholds().max_lag => {
                Comparison::OutOfTouch(Diagnosis::new(Health::Stale, Cause::NoLeader, ""))
            }
            _ if !round.needs_comparison(own_index) => Comparison::NotNeeded,
            _ if conduct.is_partitioned() => Comparison::NoWordFromLeader,
            _ => Comparison::Lacks(leaders_index - own_index),
        };
        let is_unanswered =
            contact == Contact::Silent || matches!(conduct, Garbage | WrongQuestion);
        if is_unanswered || matches!(comparison, Comparison::NoWordFromLeader) {
            takes = timeout;
        }
        let reading = match conduct {
            Closed => Err(ApiError::Closed),
            Frozen => Err(ApiError::Timeout),
            _ => Ok(Reading {
                at: now,
                index: own_index,
                last_contact: Some(last_contact),
                comparison,
                datacenter: None,
            }),
        };
        let api = Some(ApiObservation {
            url: String::new(),
            reading,
        });
        (
            takes,
            Observation {
                contact,
                probes,
                failed_canaries: Vec::new(),
                edns: None,
                api,
            },
        )
    }
}
