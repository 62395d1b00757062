//! A warm subject before an instant backend: the start of most measurements.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::consul::{Agent, Instance};
use crate::lab::{Core, Lab};
use crate::launch::{self, Setup};
use crate::load::{Load, Names, Tally, Transport, service_name};
use crate::process::Process;
use crate::report::Column;
use crate::subject::Subject;

/// Consul's default.
pub const NO_TTL: u32 = 0;
/// Outlasts any measurement.
pub const LONG_TTL: u32 = 3600;
pub const WARM_UP: Duration = Duration::from_millis(200);
/// Few enough that even 1,000 queries a second seldom meet an answer that is past `watch_max_age`.
pub const WATCHED_NAMES: u64 = 100;
const WATCH_START_LIMIT: Duration = Duration::from_secs(30);

/// The figures of [`Trial::throughput`].
pub const THROUGHPUT: [Column; 3] = [
    Column::new("Answers per CPU-second", 0),
    Column::new("Answers per second", 0),
    Column::FAILED,
];

pub struct Trial {
    pub subject: Process,
    /// Dropped after the subject, so that no subject sees its backend end. `None` before a real Consul.
    backend: Option<Process>,
    names: Names,
    /// Every query should be answered from the subject's cache.
    expects_hits: bool,
}

pub fn new_names() -> Names {
    Names::new_each_time(&["consul"])
}

/// Gives Consul the names of [`Trial::watched`], with the instant backend's addresses for them.
pub fn register_watched_names(server: &Agent) -> Result<()> {
    let names = Names::repeating(WATCHED_NAMES);
    let instance = |number| Instance {
        service: service_name(number),
        node: format!("node-{number}"),
        address: names.address_of(number),
    };
    server.register(&(0..WATCHED_NAMES).map(instance).collect::<Vec<_>>())
}

impl Trial {
    pub fn new(subject: Process, backend: Option<Process>, names: Names) -> Self {
        Self {
            subject,
            backend,
            names,
            expects_hits: false,
        }
    }

    /// Starts `subject` before `backends` addresses of one instant backend process.
    pub fn start(
        lab: &Lab,
        subject: Subject,
        ttl: u32,
        backends: usize,
        names: Names,
        adjust: impl FnOnce(&mut Setup),
    ) -> Result<Self> {
        let addresses: Vec<SocketAddr> = (0..backends).map(|_| lab.fresh_address()).collect();
        let backend = lab.backend(Core::Load, ttl, &addresses)?;
        let mut setup = Setup::forwarding_to(&addresses);
        adjust(&mut setup);
        Ok(Self::new(
            launch::start(lab, subject, &setup)?,
            Some(backend),
            names,
        ))
    }

    /// Every name is new and has Consul's TTL.
    pub fn forwarding(lab: &Lab, subject: Subject) -> Result<Self> {
        Self::start(lab, subject, NO_TTL, 1, new_names(), |_| {})
    }

    /// The cache holds all of `distinct` names.
    pub fn cached(lab: &Lab, subject: Subject, distinct: u64) -> Result<Self> {
        let names = Names::repeating(distinct);
        let mut trial = Self::start(lab, subject, LONG_TTL, 1, names, |setup| setup.cache = true)?;
        trial.ask(2 * distinct)?;
        trial.expects_hits = true;
        Ok(trial)
    }

    /// A dnsgate before a real server that has had [`register_watched_names`].
    pub fn watched(lab: &Lab, subject: Subject, server: &Agent) -> Result<Self> {
        let setup = Setup {
            has_consul_api: true,
            ..Setup::forwarding_to(&[server.dns()])
        };
        Ok(Self::new(
            launch::start(lab, subject, &setup)?,
            None,
            Names::repeating(WATCHED_NAMES),
        ))
    }

    /// Asks for the names of [`Self::watched`] until nearly all of them get a watched answer.
    pub fn await_watched_answers(&mut self) -> Result<()> {
        let watched =
            |gateway: &Process| gateway.metric("dnsgate_outcomes_total", "outcome=\"watched\"");
        let start = Instant::now();
        loop {
            let before = watched(&self.subject)?;
            self.ask(WATCHED_NAMES)?;
            if watched(&self.subject)? - before >= 0.95 * WATCHED_NAMES as f64 {
                return Ok(());
            }
            ensure!(
                start.elapsed() < WATCH_START_LIMIT,
                "the watch does not cover the names"
            );
        }
    }

    /// Sends this many queries, one at a time.
    pub fn ask(&mut self, queries: u64) -> Result<()> {
        self.run(Load {
            most_queries: queries,
            ..Load::one_at_a_time(Duration::from_secs(30))
        })?;
        Ok(())
    }

    /// Sends `load`. Also returns the CPU time that the subject used.
    pub fn run(&mut self, load: Load) -> Result<(Tally, Duration)> {
        let backend_before = self.backend_cpu_time()?;
        let subject = &self.subject;
        let (tally, cpu) = subject.cpu_during(|| load.run(subject.address, &mut self.names))?;
        let backend_cpu = self.backend_cpu_time()? - backend_before;
        ensure!(tally.right > 0, "no right answer to {} queries", tally.sent);
        ensure!(
            !self.expects_hits || backend_cpu < load.duration / 50,
            "these were not all cache hits: the backend worked for {backend_cpu:?}"
        );
        Ok((tally, cpu))
    }

    /// Like [`Self::run`], after a short unmeasured spell of the same load.
    pub fn run_warm(&mut self, load: Load) -> Result<(Tally, Duration)> {
        self.run(Load {
            duration: WARM_UP,
            ..load
        })?;
        self.run(load)
    }

    fn backend_cpu_time(&self) -> Result<Duration> {
        self.backend
            .as_ref()
            .map_or(Ok(Duration::ZERO), Process::cpu_time)
    }

    /// Saturates the subject, with each query from another port than the one before.
    pub fn throughput(&mut self, lab: &Lab) -> Result<Vec<f64>> {
        self.throughput_under(Load {
            alternates_ports: true,
            ..Load::saturating(Transport::Udp, lab.options.duration)
        })
    }

    pub fn throughput_under(&mut self, load: Load) -> Result<Vec<f64>> {
        let (tally, cpu) = self.run_warm(load)?;
        let per_cpu_second = tally.right as f64 / cpu.as_secs_f64();
        Ok(vec![
            per_cpu_second,
            tally.right_per_second(),
            tally.failed() as f64,
        ])
    }
}
