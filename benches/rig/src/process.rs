//! A server that the rig started: its readiness, CPU time and memory. Dropping it ends it.

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::sys::signal::{self, Signal};
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;

use crate::dns;

const START_LIMIT: Duration = Duration::from_secs(20);
const RETRY: Duration = Duration::from_millis(10);

pub struct Process {
    pub address: SocketAddr,
    /// Consul's API, or dnsgate's metrics.
    pub http: Option<SocketAddr>,
    child: Child,
    log: PathBuf,
}

impl Process {
    pub fn spawn(mut command: Command, address: SocketAddr, log: PathBuf) -> Result<Self> {
        let output = File::create(&log)?;
        command.stdin(Stdio::null());
        command.stdout(output.try_clone()?).stderr(output);
        let child = command.spawn();
        Ok(Self {
            address,
            http: None,
            child: child.with_context(|| format!("cannot run {command:?}"))?,
            log,
        })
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
        let mut words = status.split_whitespace().skip_while(|word| *word != field);
        let kib = words.nth(1);
        let kib = kib.with_context(|| format!("it has exited; see {}", self.log.display()))?;
        Ok(kib.parse::<f64>()? / 1024.0)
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
