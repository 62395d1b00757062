//! Three real servers with a large catalog: its moves, the load on it, and what that load costs.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use crate::consul::{self, Agent, Instance};
use crate::dns;
use crate::lab::{Core, Lab, alongside, in_parallel};
use crate::launch::{self, Setup};
use crate::load::{Load, Names, Records, Tally, Transport, service_name};
use crate::process::Process;
use crate::report::Column;
use crate::subject::Subject;

const SERVICES: u64 = 1000;
const INSTANCES: u64 = 10;
const RATE: f64 = 5000.0;
/// How long Cloud DNS waits for an answer.
const TIME_LIMIT: Duration = Duration::from_secs(4);
/// Three times the default `watch_max_age`, so that renewing old answers is counted in full.
const COST_WINDOW: Duration = Duration::from_secs(15);
const BACKGROUND_WINDOW: Duration = Duration::from_secs(10);
/// Enough for a subject that keeps no answers.
const SHORT_WARM_UP: Duration = Duration::from_secs(2);
/// With several, a slow write does not hold up the next.
const MOVERS: u32 = 4;
const SAMPLE_INTERVAL: Duration = Duration::from_millis(500);
const ELECTION_LIMIT: Duration = Duration::from_secs(20);

/// The figures of [`Catalog::cost`], by position.
pub const COST: [Column; 7] = [
    Column::new("CPU of all, % of a core", 1),
    Column::new("The subject's own", 1),
    Column::new("Never reached Consul, %", 1),
    Column::new("Leader's share, %", 0),
    Column::new("Most connections", 0),
    Column::new("Moves a second", 0),
    Column::new("Failed", 0),
];
pub const ALL_CPU: usize = 0;
pub const SPARED: usize = 2;
pub const LEADERS_SHARE: usize = 3;
pub const CONNECTIONS: usize = 4;
pub const MOVES: usize = 5;
pub const FAILED: usize = 6;

pub struct Catalog {
    pub servers: Vec<Agent>,
    /// Each node and each move takes the next address, so no two instances ever share one.
    next_address: AtomicU32,
    moves: AtomicU32,
}

/// What clients ask: a subject, or else the first server.
pub struct Front {
    pub address: SocketAddr,
    pub process: Option<Process>,
}

fn node_name(service: u64, instance: u64) -> String {
    format!("node-{service}-{instance}")
}

/// The services' names, with Zipf weights.
pub fn names() -> Names {
    Names::zipf(SERVICES).expecting(Records {
        record_type: dns::A,
        count: INSTANCES as u16,
    })
}

/// A load that runs until it is stopped.
pub fn steady(rate: f64) -> Load {
    Load {
        time_limit: TIME_LIMIT,
        ..Load::steady(Transport::Udp, rate, Duration::MAX)
    }
}

/// Runs `work` while the catalog's clients ask `address`.
pub fn under_load<T>(address: SocketAddr, work: impl FnOnce() -> Result<T>) -> Result<(T, Tally)> {
    alongside(
        |stop| steady(RATE).run_until(stop, address, &mut names()),
        work,
    )
}

/// Has the catalog's clients ask `address` for a while, unmeasured.
pub fn keep_asking(address: SocketAddr, duration: Duration) -> Result<()> {
    Load {
        duration,
        ..steady(RATE)
    }
    .run(address, &mut names())?;
    Ok(())
}

impl Catalog {
    pub fn start(lab: &Lab) -> Result<Self> {
        let mut catalog = Self {
            servers: consul::start_servers(lab, 3)?,
            next_address: AtomicU32::new(Ipv4Addr::new(10, 0, 0, 1).to_bits()),
            moves: AtomicU32::new(0),
        };
        let mut instances = Vec::new();
        for service in 0..SERVICES {
            instances.extend((0..INSTANCES).map(|instance| Instance {
                service: service_name(service),
                node: node_name(service, instance),
                address: catalog.new_address(),
            }));
        }
        catalog.servers[catalog.leader()?].register(&instances)?;
        let last = format!("{}.service.consul", service_name(SERVICES - 1));
        for server in &mut catalog.servers {
            server.process.await_answer(&last, 1)?;
        }
        Ok(catalog)
    }

    /// The leader's position in `servers`, once there is one.
    pub fn leader(&self) -> Result<usize> {
        let start = Instant::now();
        while start.elapsed() < ELECTION_LIMIT {
            for (index, server) in self.servers.iter().enumerate() {
                if server.is_leader()? {
                    return Ok(index);
                }
            }
            thread::sleep(Duration::from_millis(100));
        }
        bail!("Consul elected no leader")
    }

    fn new_address(&self) -> Ipv4Addr {
        self.next_address.fetch_add(1, Relaxed).into()
    }

    /// Moves the one node of `service` that [`Self::while_moving`] leaves alone. Returns its new address.
    pub fn move_reserved_node(&self, server: &Agent, service: u64) -> Result<Ipv4Addr> {
        let address = self.new_address();
        server.move_node(&node_name(service, 0), address)?;
        Ok(address)
    }

    /// Runs `work` while `rate` nodes a second, chosen at random, change their address.
    pub fn while_moving<T>(&self, rate: u32, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if rate == 0 {
            return work();
        }
        let (leader, start) = (&self.servers[self.leader()?], Instant::now());
        let interval = Duration::from_secs(1) / rate;
        let mover = |first: u32, stop: &AtomicBool| {
            for turn in (first..).step_by(MOVERS as usize) {
                thread::sleep((interval * turn).saturating_sub(start.elapsed()));
                if stop.load(Relaxed) {
                    break;
                }
                let node = node_name(fastrand::u64(..SERVICES), fastrand::u64(1..INSTANCES));
                // A write fails during an election. The tables show how many went through.
                if leader.move_node(&node, self.new_address()).is_ok() {
                    self.moves.fetch_add(1, Relaxed);
                }
            }
            Ok(())
        };
        let movers = |stop: &AtomicBool| in_parallel(0..MOVERS, |first| mover(first, stop));
        Ok(alongside(movers, work)?.0)
    }

    /// Starts `subject` before the servers, and warms it up.
    pub fn front(&self, lab: &Lab, subject: Subject) -> Result<Front> {
        let backends: Vec<_> = self.servers.iter().map(Agent::dns).collect();
        let setup = Setup {
            core: Core::Any,
            cache: true,
            has_consul_api: true,
            ..Setup::forwarding_to(&backends)
        };
        let process = match subject {
            Subject::Direct => None,
            _ => Some(launch::start(lab, subject, &setup)?),
        };
        let address = process
            .as_ref()
            .map_or(backends[0], |process| process.address);
        if subject.is_dnsgate() || subject == Subject::CachingAgent {
            keep_asking(address, lab.options.warm_up)?;
        } else {
            keep_asking(address, SHORT_WARM_UP)?;
        }
        Ok(Front { address, process })
    }

    pub fn servers_cpu_time(&self) -> Result<Duration> {
        self.servers
            .iter()
            .map(|server| server.process.cpu_time())
            .sum()
    }

    /// The servers' CPU while nobody asks, in per cent of a core.
    pub fn background_cpu(&self) -> Result<f64> {
        thread::sleep(SHORT_WARM_UP);
        let before = self.servers_cpu_time()?;
        thread::sleep(BACKGROUND_WINDOW);
        Ok(100.0 * (self.servers_cpu_time()? - before).div_duration_f64(BACKGROUND_WINDOW))
    }

    /// The most connections that any server's API has during the next `duration`.
    pub fn most_connections(&self, duration: Duration) -> Result<f64> {
        let (start, mut most) = (Instant::now(), 0);
        while start.elapsed() < duration {
            for server in &self.servers {
                most = most.max(server.api_connections()?);
            }
            thread::sleep(SAMPLE_INTERVAL);
        }
        Ok(most as f64)
    }

    fn dns_queries(&self) -> Result<Vec<f64>> {
        self.servers.iter().map(Agent::dns_queries).collect()
    }

    /// The figures of [`COST`]. The CPU is what lies beyond `background_cpu`.
    pub fn cost(&self, front: &Front, background_cpu: f64) -> Result<Vec<f64>> {
        let leader = self.leader()?;
        let queries_before = self.dns_queries()?;
        let (own_before, servers_before) = (front.cpu_time()?, self.servers_cpu_time()?);
        let (moves_before, start) = (self.moves.load(Relaxed), Instant::now());

        let (connections, tally) =
            under_load(front.address, || self.most_connections(COST_WINDOW))?;

        let elapsed = start.elapsed();
        let moves = f64::from(self.moves.load(Relaxed) - moves_before);
        let own_cpu = front.cpu_time()? - own_before;
        let all_cpu = own_cpu + self.servers_cpu_time()? - servers_before;
        // The wait for queries that were lost costs nothing, and must not thin out the cost of the rest.
        let percent_of_a_core = |time: Duration| 100.0 * time.div_duration_f64(tally.sending_time);
        let background = elapsed.mul_f64(background_cpu / 100.0);
        let queries = self.dns_queries()?;
        let reached = queries.iter().sum::<f64>() - queries_before.iter().sum::<f64>();
        Ok(vec![
            percent_of_a_core(all_cpu) - percent_of_a_core(background),
            percent_of_a_core(own_cpu),
            // A query that failed was not spared.
            100.0 * (tally.right as f64 - reached) / tally.sent as f64,
            100.0 * (queries[leader] - queries_before[leader]) / reached,
            connections,
            moves / elapsed.as_secs_f64(),
            tally.failed() as f64,
        ])
    }
}

impl Front {
    pub fn cpu_time(&self) -> Result<Duration> {
        self.process
            .as_ref()
            .map_or(Ok(Duration::ZERO), Process::cpu_time)
    }
}
