//! A simulated network, catalog, backends, probes and watch around one engine. Every reply is held to the promises.

mod agent;
mod catalog;
mod clients;
mod disk;
mod exceptions;
mod probes;
mod promises;
mod watch;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use dnsgate::{
    backend::{Health, Observation, Round},
    config::HealthConfig,
    engine::{AttemptKey, Culprit, Engine, EventDetail, SocketKey, ZoneCounters},
    policy::{Policy, RoundResult},
};
use rand::{RngExt, SeedableRng, rngs::StdRng};

use self::{
    agent::{Agent, Exchange},
    clients::Waiting,
    disk::Disk,
    probes::Probes,
    promises::Record,
    watch::Watcher,
};
pub use self::{
    agent::{Conduct, Given},
    catalog::{Catalog, MANY},
    clients::Ended,
    exceptions::Exception,
};
use crate::fixture::{self, backend_address};

pub const AGENTS: usize = 5;

pub const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

enum Event {
    Datagram(SocketKey, Vec<u8>),
    Fetched(AttemptKey, Result<Vec<u8>, Culprit>),
    SocketError(SocketKey, Culprit),
    Conduct(usize, Conduct),
    RoundDue(usize),
    /// For a backend that is on its way back.
    EarlyRoundDue(usize),
    RoundOver(usize, Box<(Round, Observation)>),
    WatchHeartbeat,
    /// With the name of the service.
    WatchWakeUp(String),
    RefreshesDue,
}

pub struct World {
    pub rng: StdRng,
    pub engine: Engine,
    pub now: Instant,
    pub agents: [Agent; AGENTS],
    pub probes: [Probes; AGENTS],
    pub watcher: Option<Watcher>,
    pub ended: Vec<Ended>,
    pub given: Vec<Given>,
    pub disk: Disk,
    /// No socket can be opened or written to.
    pub lacks_descriptors: bool,
    /// This host's firewall drops what is sent to that agent.
    pub barred: Option<usize>,
    began: Instant,
    /// The policy, less the verdicts.
    settings: Policy,
    catalog: Catalog,
    record: Record,
    events: BTreeMap<(Instant, u64), Event>,
    serial: u64,
    waiting: HashMap<u64, Waiting>,
    open_sockets: HashSet<SocketKey>,
    closed_sockets: HashSet<SocketKey>,
    deaf_sockets: HashSet<SocketKey>,
}

fn agent_at(address: SocketAddr) -> usize {
    (0..AGENTS)
        .find(|&index| backend_address(index) == address)
        .unwrap()
}

impl World {
    /// The default settings as `edit` leaves them, with every backend known to be good.
    pub fn new(seed: u64, edit: impl FnOnce(&mut Policy)) -> Self {
        let mut policy = fixture::policy();
        edit(&mut policy);
        Self::with_verdict(Health::Good, policy, seed)
    }

    pub fn with_verdict(health: Health, settings: Policy, seed: u64) -> Self {
        // Far enough from the clock's origin for any age to be subtracted.
        let now = Instant::now() + Duration::from_secs(100_000);
        let mut world = Self {
            rng: StdRng::seed_from_u64(seed),
            engine: fixture::engine(settings.clone(), seed, now),
            now,
            agents: std::array::from_fn(|_| Agent::new(now)),
            probes: Default::default(),
            watcher: None,
            ended: Vec::new(),
            lacks_descriptors: false,
            barred: None,
            began: now - Duration::from_secs(60),
            settings,
            catalog: Catalog::default(),
            given: Vec::new(),
            disk: Disk::default(),
            record: Record::default(),
            events: BTreeMap::new(),
            serial: 0,
            waiting: HashMap::new(),
            open_sockets: HashSet::new(),
            closed_sockets: HashSet::new(),
            deaf_sockets: HashSet::new(),
        };
        world.engine.outbox.event_detail = Some(EventDetail::Summary);
        world
            .agents
            .iter_mut()
            .for_each(|agent| agent.since = world.began);
        if health == Health::Good {
            (0..AGENTS).for_each(|agent| world.check_at_once(agent));
        }
        world.publish();
        world.record.backdate(world.began);
        for agent in 0..AGENTS {
            let first = world
                .rng
                .random_range(..if health == Health::Unprobed { 20 } else { 1000 });
            world.schedule(millis(first), Event::RoundDue(agent));
        }
        world
    }

    // What happens to the gateway.

    pub fn reload(&mut self, edit: impl FnOnce(&mut Policy)) {
        edit(&mut self.settings);
        self.record.reloaded(&self.settings, self.now);
        self.publish();
    }

    pub fn flush(&mut self, name: &str) -> usize {
        self.record.flushed(name, self.now);
        self.engine
            .store()
            .flush(&fixture::wire_name(name), self.now)
    }

    /// The worker does not run for a while. Replies wait in its sockets.
    pub fn pause(&mut self, time: Duration) {
        self.engine.next_timeout();
        self.record.paused(self.now, time);
        self.now += time;
    }

    /// Nothing that is sent on the sockets open now will be answered.
    pub fn deafen_sockets(&mut self) {
        self.deaf_sockets.extend(&self.open_sockets);
    }

    // What happens to Consul.

    pub fn set(&mut self, agent: usize, conduct: Conduct) {
        self.record
            .conduct_changed(agent, self.agents[agent].conduct, self.now);
        (self.agents[agent].conduct, self.agents[agent].since) = (conduct, self.now);
        if matches!(conduct, Conduct::Closed | Conduct::Replaying)
            && !self.agents[agent].passes_probes
        {
            self.disconnect(agent);
        }
    }

    pub fn set_all(&mut self, conduct: Conduct) {
        (0..AGENTS).for_each(|agent| self.set(agent, conduct));
    }

    /// A fault that only real queries show.
    pub fn set_unseen(&mut self, agent: usize, conduct: Conduct) {
        self.agents[agent].passes_probes = true;
        self.record.may_deny_unseen |= conduct == Conduct::Blind;
        self.set(agent, conduct);
    }

    pub fn restart(&mut self, agent: usize, closed_for: Duration, replays_for: Duration) {
        self.set(agent, Conduct::Closed);
        self.schedule(closed_for, Event::Conduct(agent, Conduct::Replaying));
        self.schedule(
            closed_for + replays_for,
            Event::Conduct(agent, Conduct::Honest),
        );
    }

    /// Gives a name new addresses, or with none removes it.
    pub fn change(&mut self, name: &str, instances: u16) {
        self.change_unseen(name, instances);
        let delay = self.rng.random_range(millis(1)..watch::LONGEST_WAKE_UP);
        let service = name.split('.').next().unwrap();
        self.schedule(delay, Event::WatchWakeUp(service.into()));
    }

    /// A change that wakes no watch.
    pub fn change_unseen(&mut self, name: &str, instances: u16) {
        // So that a query of this very moment is clearly before or after.
        self.pass(Duration::from_micros(1));
        self.catalog.change(name, instances, self.now);
    }

    pub fn refresh_in_background(&mut self) {
        self.schedule(Duration::from_secs(1), Event::RefreshesDue);
    }

    /// No last good answer is owed from before now.
    pub fn forget_last_good(&mut self) {
        self.record.flushed("", self.now);
    }

    pub fn watch(&mut self, server: usize) {
        self.watcher = Some(Watcher::new(server));
        self.schedule(Duration::ZERO, Event::WatchHeartbeat);
    }

    // Time.

    pub fn pass(&mut self, time: Duration) {
        let end = self.now + time;
        loop {
            let event = self.events.first_key_value().map(|((at, _), _)| *at);
            let Some(next) = event
                .into_iter()
                .chain(self.engine.next_timeout())
                .min()
                .filter(|&at| at <= end)
            else {
                break;
            };
            self.now = self.now.max(next);
            // As a worker does, it reads what has arrived before it runs its timers.
            match self
                .events
                .first_entry()
                .filter(|entry| entry.key().0 <= self.now)
                .map(|entry| entry.remove())
            {
                Some(event) => self.handle(event),
                None => self.engine.handle_timeout(self.now),
            }
            self.carry_out();
        }
        self.now = end;
    }

    /// Runs every timer, and checks that nothing is left.
    pub fn come_to_rest(&mut self) {
        self.events
            .retain(|_, event| !matches!(event, Event::RefreshesDue));
        self.pass(Duration::from_secs(30));
        assert!(self.waiting.is_empty(), "a query never ended");
        assert_eq!(
            (self.engine.entries_in_use(), self.engine.next_timeout()),
            (0, None),
            "the tables are not empty"
        );
        for zone in self.engine.stats(self.now).zones.values() {
            assert_eq!(
                (zone.counters.flights_active, zone.counters.waiters_active),
                (0, 0)
            );
            assert!(
                zone.backends
                    .values()
                    .all(|backend| backend.counters.outstanding == 0)
            );
        }
    }

    // Figures.

    pub fn upstream_queries(&self) -> usize {
        self.agents.iter().map(|agent| agent.queries).sum()
    }

    /// Over all zones.
    pub fn count(&self, counter: impl Fn(&ZoneCounters) -> u64) -> u64 {
        self.engine
            .stats(self.now)
            .zones
            .values()
            .map(|zone| counter(&zone.counters))
            .sum()
    }

    pub fn blames(&self) -> u64 {
        let stats = self.engine.stats(self.now);
        stats
            .zones
            .values()
            .flat_map(|zone| zone.backends.values())
            .map(|backend| backend.counters.blames)
            .sum()
    }

    fn schedule(&mut self, delay: Duration, event: Event) {
        self.serial += 1;
        self.events.insert((self.now + delay, self.serial), event);
    }

    fn handle(&mut self, event: Event) {
        let now = self.now;
        match event {
            Event::Datagram(socket, reply) => self.engine.handle_reply(socket, &reply, now),
            Event::Fetched(attempt, reply) => {
                self.engine
                    .handle_fetched(attempt, reply.as_deref().map_err(|&it| it), now)
            }
            Event::SocketError(socket, culprit) => {
                self.engine.handle_socket_error(socket, culprit, now)
            }
            // No process restarts without closing its port first.
            Event::Conduct(agent, Conduct::Replaying)
                if self.agents[agent].conduct != Conduct::Closed => {}
            Event::Conduct(agent, conduct) => self.set(agent, conduct),
            Event::RoundDue(agent) => {
                self.begin_round(agent);
                self.schedule(HealthConfig::default().interval, Event::RoundDue(agent));
            }
            Event::EarlyRoundDue(agent) => self.begin_round(agent),
            Event::RoundOver(agent, over) => self.finish_round(agent, over.0, over.1),
            Event::WatchHeartbeat => {
                self.hear_from_watched_server(None);
                self.schedule(watch::HEARTBEAT, Event::WatchHeartbeat);
            }
            Event::WatchWakeUp(service) => self.hear_from_watched_server(Some(&service)),
            Event::RefreshesDue => {
                let overdue = self.engine.store().take_overdue(now);
                self.engine.handle_overdue(overdue, now);
                self.refresh_in_background();
            }
        }
    }

    /// Hands the engine the settings with the latest verdicts.
    fn publish(&mut self) {
        let mut policy = self.settings.clone();
        for backend in policy.zones.iter_mut().flat_map(|zone| &mut zone.backends) {
            *backend = self.probes[agent_at(backend.address)]
                .machine
                .verdict(*backend);
        }
        self.record.published(&policy, self.now);
        self.engine.set_policy(Arc::new(policy), self.now);
        self.carry_out();
    }

    fn hear_from_watched_server(&mut self, changed: Option<&str>) {
        let Some(watcher) = &mut self.watcher else {
            return;
        };
        if watcher.is_deaf || self.agents[watcher.server].conduct != Conduct::Honest {
            watcher.missed = Some(self.now);
        } else {
            watcher.heard(changed, &mut self.engine, self.now);
        }
    }

    fn carry_out(&mut self) {
        let outbox = std::mem::take(&mut self.engine.outbox.datagrams);
        let (fetches, closed, rounds) = {
            let outbox = &mut self.engine.outbox;
            (
                std::mem::take(&mut outbox.fetches),
                std::mem::take(&mut outbox.closed),
                std::mem::take(&mut outbox.rounds),
            )
        };
        self.end_queries();
        self.engine.outbox.clear();
        for (to, query) in outbox.iter() {
            self.send_datagram(to.socket, agent_at(to.address), query);
        }
        for fetch in fetches {
            let agent = agent_at(fetch.address);
            let reply = match self.agents[agent].conduct {
                _ if self.lacks_descriptors => Some((Duration::ZERO, Err(Culprit::Host))),
                Conduct::Closed => Some((Duration::from_micros(50), Err(Culprit::Backend))),
                _ => self
                    .replies_of(agent, &fetch.query, false)
                    .pop()
                    .map(|(delay, reply)| (delay, Ok(reply))),
            };
            if let Some((delay, reply)) = reply {
                self.schedule(delay, Event::Fetched(fetch.attempt, reply));
            }
        }
        self.closed_sockets.extend(closed);
        for round in rounds {
            let agent = agent_at(round.backend);
            self.probes[agent]
                .machine
                .request_round(round.port_closed, self.now);
            if round.port_closed {
                self.publish();
            }
            self.begin_round(agent);
        }
    }

    fn send_datagram(&mut self, socket: SocketKey, agent: usize, query: &[u8]) {
        assert!(
            !self.closed_sockets.contains(&socket),
            "a closed socket was used"
        );
        self.open_sockets.insert(socket);
        if self.lacks_descriptors || self.barred == Some(agent) {
            return self.schedule(Duration::ZERO, Event::SocketError(socket, Culprit::Host));
        }
        if self.deaf_sockets.contains(&socket) {
            return;
        }
        if self.agents[agent].conduct == Conduct::Closed {
            self.schedule(
                Duration::from_micros(50),
                Event::SocketError(socket, Culprit::Backend),
            );
        }
        for (delay, reply) in self.replies_of(agent, query, true) {
            self.schedule(delay, Event::Datagram(socket, reply));
        }
    }

    fn replies_of(
        &mut self,
        backend: usize,
        query: &[u8],
        is_udp: bool,
    ) -> Vec<(Duration, Vec<u8>)> {
        let mut verdicts = self
            .engine
            .policy()
            .zones
            .iter()
            .flat_map(|zone| &zone.backends);
        let is_known_good =
            verdicts.any(|it| (it.address, it.health) == (backend_address(backend), Health::Good));
        let Self {
            agents,
            catalog,
            given,
            rng,
            began,
            now,
            ..
        } = self;
        agents[backend].replies(Exchange {
            backend,
            query,
            is_udp,
            is_known_good,
            catalog,
            given,
            rng,
            began: *began,
            now: *now,
        })
    }
}
