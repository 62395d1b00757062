//! What every scenario shares: the cores, ports and files, and the interleaving of rounds.

use std::ffi::OsStr;
use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;

use anyhow::{Context, Result, bail, ensure};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::prctl;
use nix::unistd::Pid;

use crate::certificates::Certificates;
use crate::options::Options;
use crate::process::{PROBE, Process};
use crate::report::Table;
use crate::subject::Subject;

/// Below the kernel's ephemeral range, so that no client socket can hold one.
const PORTS: std::ops::Range<u16> = 10_000..30_000;

#[derive(Clone, Copy, PartialEq)]
pub enum Core {
    Subject,
    /// The core that the load and the instant backend share.
    Load,
    Any,
}

pub struct Lab {
    pub options: Options,
    pub certificates: Certificates,
    cores: Vec<usize>,
    folder: PathBuf,
    ports_used: AtomicUsize,
}

impl Lab {
    /// Checks the surroundings and moves this process, which makes the load, to its core.
    pub fn open(options: Options) -> Result<Self> {
        let routes = fs::read_to_string("/proc/net/route")?;
        ensure!(
            routes.lines().count() <= 1,
            "this network namespace has a route out; run benches/compare, which makes its own"
        );

        let this_thread = Pid::from_raw(0);
        let allowed = sched_getaffinity(this_thread)?;
        let cores = (0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true));
        let cores: Vec<usize> = cores.collect();
        let [load_core, _, ..] = cores[..] else {
            bail!("the benchmark needs two cores: one for the subject and one for the load");
        };
        let mut pinned = CpuSet::new();
        pinned.set(load_core)?;
        sched_setaffinity(this_thread, &pinned)?;

        let folder = std::path::absolute(options.out.join("logs"))?;
        fs::create_dir_all(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
        Ok(Self {
            options,
            certificates: Certificates::make(&folder)?,
            cores,
            folder,
            ports_used: AtomicUsize::new(0),
        })
    }

    /// A loopback address that no recent measurement has used.
    pub fn fresh_address(&self) -> SocketAddr {
        let offset = self.ports_used.fetch_add(1, Ordering::Relaxed) % PORTS.len();
        (Ipv4Addr::LOCALHOST, PORTS.start + offset as u16).into()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    pub fn write(&self, name: &str, text: &str) -> Result<PathBuf> {
        let path = self.path(name);
        fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
        Ok(path)
    }

    pub fn command(&self, core: Core, program: impl AsRef<OsStr>) -> Command {
        let cores = match core {
            Core::Load => &self.cores[..1],
            Core::Subject => &self.cores[1..2],
            Core::Any => &self.cores[..],
        };
        let cores: Vec<String> = cores.iter().map(usize::to_string).collect();
        let mut command = Command::new("taskset");
        command.args(["--cpu-list", &cores.join(",")]).arg(program);
        command
    }

    /// Starts `command` and waits until it answers at `address`.
    pub fn serve(&self, name: &str, command: Command, address: SocketAddr) -> Result<Process> {
        let mut process = Process::spawn(command, address, self.path(&format!("{name}.log")))?;
        process.await_answer(PROBE, 1)?;
        Ok(process)
    }

    /// Starts one instant backend that listens on all of `addresses`.
    pub fn backend(&self, core: Core, ttl: u32, addresses: &[SocketAddr]) -> Result<Process> {
        let mut command = self.command(core, std::env::current_exe()?);
        command.args(["backend", &ttl.to_string()]);
        command.args(addresses.iter().map(SocketAddr::to_string));
        self.serve("backend", command, addresses[0])
    }

    pub fn selects(&self, subject: Subject) -> bool {
        self.options.subjects.contains(&subject)
    }

    /// Those of `subjects` that the user selected.
    pub fn selected(&self, subjects: &[Subject]) -> Vec<Subject> {
        let mut subjects = subjects.to_vec();
        subjects.retain(|&subject| self.selects(subject));
        subjects
    }

    /// Measures each selected subject in each named case once a round, in an order that rotates, so that drift hits
    /// all alike.
    pub fn compare<T>(
        &self,
        table: &mut Table,
        subjects: &[Subject],
        cases: &[(impl AsRef<str>, T)],
        mut measure: impl FnMut(Subject, &T) -> Result<Vec<f64>>,
    ) -> Result<()> {
        let mut subjects = self.selected(subjects);
        if subjects.is_empty() {
            return Ok(());
        }
        for _ in 0..self.options.rounds {
            for (name, case) in cases {
                for &subject in &subjects {
                    let label = subject.label(name.as_ref());
                    let figures = measure(subject, case).with_context(|| label.clone())?;
                    table.record(label, figures);
                }
            }
            subjects.rotate_left(1);
        }
        Ok(())
    }
}

/// Runs `background` on another thread for as long as `work` takes, and then sets its flag to stop it.
pub fn alongside<T, B: Send>(
    background: impl FnOnce(&AtomicBool) -> Result<B> + Send,
    work: impl FnOnce() -> Result<T>,
) -> Result<(T, B)> {
    let stop = AtomicBool::new(false);
    thread::scope(|scope| {
        let background = scope.spawn(|| background(&stop));
        let result = work();
        stop.store(true, Ordering::Relaxed);
        let background = background.join().expect("a panic ends the process");
        Ok((result?, background?))
    })
}

/// Runs `work` for each of `items` at once.
pub fn in_parallel<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> = items
            .into_iter()
            .map(|item| scope.spawn(move || work(item)))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().expect("a panic ends the process"))
            .collect()
    })
}

/// Runs `work` with exact timers: the default slack would bunch up a steady load's queries.
/// Servers are started outside `work`, because a child inherits the setting.
pub fn with_exact_timers<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    prctl::set_timerslack(1)?;
    let result = work();
    prctl::set_timerslack(0)?;
    result
}
