//! What this host has run out of. Any thread may report a shortage, for the log, `status` and the metrics.
//!
//! A shortage is the host's problem, so a caller that reports one must not count it against a backend.

use std::{
    error::Error,
    fmt, io,
    time::{Duration, Instant, SystemTime},
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::throttle::LogThrottle;

/// Long enough to still be in `status` when someone follows up an alert.
const SHOWN_FOR: Duration = Duration::from_secs(15 * 60);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Resource {
    Descriptors,
    Ports,
    Memory,
    Buffers,
    Disk,
    /// The process did not run for a while.
    Cpu,
    /// The budget for what is held for stream clients.
    StreamMemory,
    /// This host's own firewall dropped a packet on its way out.
    Permission,
}

impl Resource {
    pub const ALL: [Self; 8] = [
        Self::Descriptors,
        Self::Ports,
        Self::Memory,
        Self::Buffers,
        Self::Disk,
        Self::Cpu,
        Self::StreamMemory,
        Self::Permission,
    ];

    /// The resource that has run out, if `error` tells of a shortage.
    ///
    /// `EAGAIN` and `EADDRINUSE` depend on the call: see [`report_opening`].
    pub fn of(error: &io::Error) -> Option<Self> {
        match error.raw_os_error() {
            Some(libc::EMFILE | libc::ENFILE) => Some(Self::Descriptors),
            Some(libc::ENOBUFS) => Some(Self::Buffers),
            _ => match error.kind() {
                io::ErrorKind::OutOfMemory => Some(Self::Memory),
                io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Some(Self::Disk),
                _ => None,
            },
        }
    }

    /// Like [`Resource::of`], for an error from opening, connecting, registering or first using a socket whose port
    /// the kernel chooses.
    fn of_opening(error: &io::Error) -> Option<Self> {
        match error.raw_os_error() {
            // No free port, as a UDP connect, a bind to port 0 and a TCP connect say it.
            Some(libc::EAGAIN | libc::EADDRINUSE | libc::EADDRNOTAVAIL) => Some(Self::Ports),
            // From epoll, at fs.epoll.max_user_watches.
            Some(libc::ENOSPC) => Some(Self::Descriptors),
            Some(libc::EPERM) => Some(Self::Permission),
            _ => Self::of(error),
        }
    }

    /// The label in metrics.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Descriptors => "descriptors",
            Self::Ports => "ports",
            Self::Memory => "memory",
            Self::Buffers => "buffers",
            Self::Disk => "disk",
            Self::Cpu => "cpu",
            Self::StreamMemory => "stream_memory",
            Self::Permission => "permission",
        }
    }

    pub fn remedy(self) -> &'static str {
        match self {
            Self::Descriptors => "raise the unit's LimitNOFILE, or fs.file-max",
            Self::Ports => {
                "widen net.ipv4.ip_local_port_range, and check that the host has a source address"
            }
            Self::Memory => "give the host or the unit more memory, or lower cache.size",
            Self::Buffers => {
                "check the network device's queue and the neighbour table, or raise net.ipv4.udp_mem"
            }
            Self::Disk => "free some space",
            Self::Cpu => "look for a CPU quota, swapping, or a pause of the process or its VM",
            Self::StreamMemory => {
                "find the client that does not read with `ss -tn`, or raise limits.stream_memory"
            }
            Self::Permission => {
                "look for an output rule in `nft list ruleset`, and for a full conntrack table"
            }
        }
    }

    /// Notes that the host could not do something, such as "accept a TCP client", for lack of this resource.
    pub fn report(self, action: &'static str) {
        if self.record(action) {
            tracing::warn!("{}; {}", self.describe(action), self.remedy());
        }
    }

    /// Counts a failure without logging it, for a caller that logs for itself. True if a log line is due.
    pub(super) fn record(self, action: &'static str) -> bool {
        TALLIES.lock()[self as usize].note(action, Instant::now())
    }

    fn describe(self, action: &str) -> String {
        format!("{self}, and could not {action}")
    }
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lacking = match self {
            Self::Descriptors => "file descriptors",
            Self::Ports => "local ports or addresses",
            Self::Memory => "memory",
            Self::Buffers => "network buffers",
            Self::Disk => "disk space",
            Self::Cpu => "CPU time",
            Self::StreamMemory => "memory for TCP, DoT and DoH clients",
            Self::Permission => return f.write_str("this host was stopped by its own firewall"),
        };
        write!(f, "this host ran out of {lacking}")
    }
}

/// Reports `error` if it is a shortage, and then returns what ran out. `action` completes "could not ...".
pub fn report(action: &'static str, error: &io::Error) -> Option<Resource> {
    let resource = Resource::of(error)?;
    resource.report(action);
    Some(resource)
}

/// Like [`report`], for an error from opening a socket to another host. A library such as reqwest may have wrapped it.
pub fn report_opening(action: &'static str, error: &(dyn Error + 'static)) -> Option<Resource> {
    let causes = std::iter::successors(Some(error), |&error| error.source());
    let resource = causes
        .filter_map(|cause| cause.downcast_ref())
        .find_map(Resource::of_opening)?;
    resource.report(action);
    Some(resource)
}

/// A shortage as `status` shows it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Shortage {
    pub resource: Resource,
    pub reason: String,
    pub remedy: String,
    /// Failures since the start.
    pub count: u64,
    #[serde(with = "humantime_serde")]
    pub last: SystemTime,
}

/// What has run out lately.
pub fn recent() -> Vec<Shortage> {
    let tallies = *TALLIES.lock();
    let mut shortages = Vec::new();
    for resource in Resource::ALL {
        let tally = &tallies[resource as usize];
        if let Some((action, at)) = tally.last
            && at.elapsed() < SHOWN_FOR
        {
            shortages.push(Shortage {
                resource,
                reason: resource.describe(action),
                remedy: resource.remedy().into(),
                count: tally.count,
                last: SystemTime::now() - at.elapsed(),
            });
        }
    }
    shortages
}

/// Failures for lack of `resource` since the start.
pub fn count(resource: Resource) -> u64 {
    TALLIES.lock()[resource as usize].count
}

static TALLIES: Mutex<[ShortageTally; Resource::ALL.len()]> =
    Mutex::new([ShortageTally::NEVER; Resource::ALL.len()]);

#[derive(Clone, Copy)]
struct ShortageTally {
    count: u64,
    /// What last could not be done, and when.
    last: Option<(&'static str, Instant)>,
    /// A shortage fails every query or connection alike, and one line says as much as thousands.
    lines: LogThrottle,
}

impl ShortageTally {
    const NEVER: Self = Self {
        count: 0,
        last: None,
        lines: LogThrottle::new(),
    };

    /// True if it is time for a log line.
    fn note(&mut self, action: &'static str, now: Instant) -> bool {
        self.count += 1;
        self.last = Some((action, now));
        self.lines.allows(now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backends_failure_is_no_shortage() {
        for errno in [
            libc::ECONNREFUSED,
            libc::ECONNRESET,
            libc::ETIMEDOUT,
            libc::EHOSTUNREACH,
        ] {
            assert_eq!(
                Resource::of_opening(&io::Error::from_raw_os_error(errno)),
                None
            );
        }
    }

    #[test]
    fn an_errno_is_read_by_the_call_that_gave_it() {
        let both = |errno| {
            let error = io::Error::from_raw_os_error(errno);
            (Resource::of(&error), Resource::of_opening(&error))
        };
        assert_eq!(
            both(libc::EMFILE),
            (Some(Resource::Descriptors), Some(Resource::Descriptors))
        );
        assert_eq!(both(libc::EAGAIN), (None, Some(Resource::Ports)));
        assert_eq!(
            both(libc::ENOSPC),
            (Some(Resource::Disk), Some(Resource::Descriptors))
        );
    }

    #[test]
    fn a_wrapped_error_is_found_and_shown() {
        let error = anyhow::Error::new(io::Error::from_raw_os_error(libc::ENOMEM))
            .context("cannot connect");
        assert_eq!(
            report_opening("reach a backend", &*error),
            Some(Resource::Memory)
        );
        assert!(recent().iter().any(|shown| {
            shown
                .reason
                .ends_with("of memory, and could not reach a backend")
        }));
    }

    #[test]
    fn every_failure_is_counted_and_one_a_minute_is_logged() {
        let (mut record, start) = (ShortageTally::NEVER, Instant::now());
        let logged = [0, 1, 59, 60, 61]
            .map(|second| record.note("accept", start + Duration::from_secs(second)));
        assert_eq!(
            (logged, record.count),
            ([true, false, false, true, false], 5)
        );
    }
}
