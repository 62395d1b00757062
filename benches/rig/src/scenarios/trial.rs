//! A fresh, warm subject before an instant backend: the start of most measurements.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::lab::{Core, Lab};
use crate::load::{Load, Names, Tally, Transport};
use crate::process::Process;
use crate::report::Column;
use crate::subject::{Setup, Subject};

/// Consul's default.
pub const NO_TTL: u32 = 0;
/// Outlasts any measurement.
pub const LONG_TTL: u32 = 3600;
pub const WARM_UP: Duration = Duration::from_millis(200);

/// The columns of [`Trial::throughput`].
pub const THROUGHPUT: [Column; 3] = [
    Column::new("Answers per CPU-second", 0),
    Column::new("Answers per second", 0),
    Column::FAILED,
];

pub struct Trial {
    /// The backend comes second so that it is dropped second, and no subject sees it die.
    subject: Option<Process>,
    backend: Process,
    names: Names,
}

pub fn new_names() -> Names {
    Names::new_each_time(&["consul".into()])
}

impl Trial {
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
        let subject = (subject != Subject::Direct).then(|| subject.start(lab, &setup));
        Ok(Self {
            subject: subject.transpose()?,
            backend,
            names,
        })
    }

    pub fn new(subject: Process, backend: Process, names: Names) -> Self {
        Self {
            subject: Some(subject),
            backend,
            names,
        }
    }

    /// The cache holds all of `distinct` names.
    pub fn cached(lab: &Lab, subject: Subject, distinct: u64) -> Result<Self> {
        let names = Names::repeating(&["consul".into()], distinct);
        let mut trial = Self::start(lab, subject, LONG_TTL, 1, names, |setup| setup.cache = true)?;
        trial.fill_cache(distinct)?;
        Ok(trial)
    }

    /// Asks each of the `distinct` names twice.
    pub fn fill_cache(&mut self, distinct: u64) -> Result<()> {
        let load = Load {
            most_queries: 2 * distinct,
            ..Load::saturating(Transport::Udp, Duration::from_secs(30))
        };
        self.run(load).map(drop)
    }

    /// Every name is new and has Consul's TTL.
    pub fn forwarding(lab: &Lab, subject: Subject) -> Result<Self> {
        Self::start(lab, subject, NO_TTL, 1, new_names(), |_| {})
    }

    /// The process that the load is sent to.
    pub fn server(&self) -> &Process {
        self.subject.as_ref().unwrap_or(&self.backend)
    }

    /// Sends `load`. Also returns the CPU time that the subject used.
    pub fn run(&mut self, load: Load) -> Result<(Tally, Duration)> {
        let server = self.subject.as_ref().unwrap_or(&self.backend);
        let (tally, cpu) = server.cpu_during(|| load.run(server.address, &mut self.names))?;
        ensure!(tally.right > 0, "no right answer to {} queries", tally.sent);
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

    /// Saturates the subject.
    pub fn throughput(&mut self, lab: &Lab, transport: Transport) -> Result<Vec<f64>> {
        self.throughput_under(Load::saturating(transport, lab.options.duration))
    }

    pub fn throughput_under(&mut self, load: Load) -> Result<Vec<f64>> {
        let (tally, cpu) = self.run_warm(load)?;
        let per_cpu_second = tally.right as f64 / cpu.as_secs_f64();
        let failed = tally.failed() as f64;
        Ok(vec![per_cpu_second, tally.right_per_second(), failed])
    }
}

/// Fills the cache of `subject` with `distinct` names, then saturates it with them.
pub fn cache_hits(lab: &Lab, subject: Subject, distinct: u64) -> Result<Vec<f64>> {
    let mut trial = Trial::cached(lab, subject, distinct)?;
    let before = trial.backend.cpu_time()?;
    let values = trial.throughput(lab, Transport::Udp)?;
    let backend_cpu = trial.backend.cpu_time()? - before;
    ensure!(
        backend_cpu < lab.options.duration / 50,
        "these were not all cache hits: the backend worked for {backend_cpu:?}"
    );
    Ok(values)
}
