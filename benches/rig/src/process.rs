//! A server that the rig started: its readiness, CPU time and memory. The server ends when its `Process` is dropped.

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{self, Signal};
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;

use crate::{dns, http};

/// A name that every backend has.
pub const PROBE: &str = "consul.service.consul";
const START_LIMIT: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_millis(10);

pub struct Process {
    pub address: SocketAddr,
    /// dnsgate's admin listener.
    pub metrics_address: Option<SocketAddr>,
    command: Command,
    child: Child,
    log: PathBuf,
}

impl Process {
    pub fn spawn(mut command: Command, address: SocketAddr, log: PathBuf) -> Result<Self> {
        let output = File::create(&log)?;
        command.stdin(Stdio::null());
        command.stdout(output.try_clone()?).stderr(output);
        let child = command
            .spawn()
            .with_context(|| format!("cannot run {command:?}"))?;
        Ok(Self {
            address,
            metrics_address: None,
            command,
            child,
            log,
        })
    }

    pub fn kill_and_restart(&mut self) -> Result<()> {
        self.child.kill()?;
        self.child.wait()?;
        self.child = self.command.spawn()?;
        self.await_answer(PROBE, 1)
    }

    /// Waits until the server answers `name` with at least `records` records.
    pub fn await_answer(&mut self, name: &str, records: u16) -> Result<()> {
        let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
        socket.set_read_timeout(Some(RETRY))?;
        let start = Instant::now();
        let mut reply = [0; 512];
        while start.elapsed() < START_LIMIT && self.child.try_wait()?.is_none() {
            socket.send_to(&dns::query(1, name), self.address)?;
            if let Ok(length) = socket.recv(&mut reply) {
                if dns::answer_count(&reply[..length]) >= Some(records) {
                    return Ok(());
                }
                thread::sleep(RETRY);
            }
        }
        let log = fs::read(&self.log)?;
        let (path, log) = (self.log.display(), String::from_utf8_lossy(&log));
        bail!("no answer for {name}; {path} says:\n{log}")
    }

    /// User and kernel time of all threads, to the scheduler's precision.
    pub fn cpu_time(&self) -> Result<Duration> {
        Ok(clock_getcpuclockid(self.pid())?.now()?.into())
    }

    /// Runs `work`, and also returns the CPU time that this process used meanwhile.
    pub fn cpu_during<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<(T, Duration)> {
        let before = self.cpu_time()?;
        let result = work()?;
        Ok((result, self.cpu_time()? - before))
    }

    /// How often its threads have gone to sleep, and so been woken.
    pub fn wake_ups(&self) -> Result<f64> {
        let mut total = 0.0;
        for thread in fs::read_dir(format!("/proc/{}/task", self.pid()))? {
            // A thread may have ended since the listing.
            let status = fs::read_to_string(thread?.path().join("status")).unwrap_or_default();
            total += status_field(&status, "voluntary_ctxt_switches:").unwrap_or(0.0);
        }
        Ok(total)
    }

    /// The sum of dnsgate's samples of `metric` that have `label`.
    pub fn metric(&self, metric: &str, label: &str) -> Result<f64> {
        let address = self
            .metrics_address
            .context("the subject serves no metrics")?;
        http::sum_samples(
            &http::request(address, "GET", "/metrics", "")?,
            metric,
            label,
        )
    }

    pub fn resident_mib(&self) -> Result<f64> {
        self.status_mib("VmRSS:")
    }

    pub fn peak_resident_mib(&self) -> Result<f64> {
        self.status_mib("VmHWM:")
    }

    pub fn descriptors(&self) -> Result<usize> {
        Ok(fs::read_dir(format!("/proc/{}/fd", self.pid()))?.count())
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(signal::kill(self.pid(), signal)?)
    }

    fn status_mib(&self, field: &str) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid()))?;
        let kib = status_field(&status, field);
        let kib =
            kib.with_context(|| format!("the server has exited; see {}", self.log.display()))?;
        Ok(kib / 1024.0)
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// Runs a tool to its end, and returns what it printed.
pub fn output_of(command: &mut Command) -> Result<String> {
    let output = command
        .output()
        .with_context(|| format!("cannot run {command:?}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?} failed: {complaint}");
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// A number from a `status` file of `/proc`.
fn status_field(status: &str, field: &str) -> Option<f64> {
    let mut words = status.split_whitespace().skip_while(|word| *word != field);
    words.nth(1)?.parse().ok()
}
