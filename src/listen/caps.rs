//! The caps on each kind of client connection, fitted to the process's limit on descriptors.

use std::sync::Arc;

use parking_lot::Mutex;
use tracing::warn;

use crate::{
    config::Config,
    listen::connections::{Caps, Limiter, StreamMemory},
    policy::AccessList,
};

const ADMIN_CONNECTIONS: usize = 256;
/// Descriptors kept for listeners, files, probes and Consul's API.
const BASE_RESERVE: usize = 256;
/// A worker may hold 3 UDP sockets and 32 TCP connections to a backend, but seldom to more than seven at once.
const WORKER_RESERVE: usize = 256;
/// No cap is lowered further, since a cap of zero would close a health check before its answer.
const MIN_CAP: usize = 4;

/// A limiter for each kind of connection, and the memory budget that they share.
pub struct ConnectionLimits {
    pub tcp: Limiter,
    pub encrypted: Limiter,
    pub admin: Limiter,
    pub memory: Arc<StreamMemory>,
    workers: usize,
    shortfall: Mutex<Option<String>>,
}

impl ConnectionLimits {
    pub fn new(config: &Config, workers: usize) -> Arc<Self> {
        let memory = Arc::<StreamMemory>::default();
        let [tcp, encrypted, admin] =
            ["TCP", "encrypted", "admin"].map(|name| Limiter::new(name, memory.clone()));
        let connections = Self {
            tcp,
            encrypted,
            admin,
            memory,
            workers,
            shortfall: Mutex::default(),
        };
        connections.apply(config);
        Arc::new(connections)
    }

    pub fn apply(&self, config: &Config) {
        let limit = raise_descriptor_limit();
        let encrypted = if config.encrypted.has_listeners() {
            config.encrypted.max_connections
        } else {
            0
        };
        let wanted = [config.limits.tcp_connections, encrypted, ADMIN_CONNECTIONS];
        let backends: usize = config.zones.iter().map(|zone| zone.backends.len()).sum();
        let reserve = BASE_RESERVE + WORKER_RESERVE * self.workers + backends;
        let fitted @ [tcp, encrypted, admin] = fit(wanted, limit - reserve.min(limit / 2));

        self.tcp.set_caps(Caps {
            allow: AccessList::new(&config.server.allow),
            connections: tcp,
            per_client: config.limits.tcp_connections_per_client,
        });
        self.encrypted.set_caps(Caps {
            allow: AccessList::new(&config.server.allow),
            connections: encrypted,
            per_client: usize::MAX,
        });
        self.admin.set_caps(Caps {
            allow: AccessList::new(&config.admin.allow),
            connections: admin,
            per_client: usize::MAX,
        });
        let budget = config.limits.stream_memory.as_u64();
        self.memory
            .set_budget(budget.try_into().unwrap_or(usize::MAX));

        if fitted == wanted {
            *self.shortfall.lock() = None;
            return;
        }
        let encrypted = if config.encrypted.has_listeners() {
            format!(", {encrypted} encrypted")
        } else {
            String::new()
        };
        self.report_shortfall(format!(
            "the limit of {limit} file descriptors (RLIMIT_NOFILE) leaves room for only {tcp} TCP{encrypted} and \
             {admin} admin connections; raise LimitNOFILE or `ulimit -n` to {}, or lower limits.tcp_connections",
            descriptors(wanted) + reserve
        ));
    }

    /// A reload that leaves the shortfall as it was logs nothing.
    fn report_shortfall(&self, message: String) {
        let mut reported = self.shortfall.lock();
        if reported.as_ref() != Some(&message) {
            warn!("{message}");
            *reported = Some(message);
        }
    }

    /// A message for the operator, if the caps are lower than the configuration's.
    pub fn shortfall(&self) -> Option<String> {
        self.shortfall.lock().clone()
    }
}

/// Raises the soft limit, whose usual 1,024 is below the caps, and returns the limit that then holds.
fn raise_descriptor_limit() -> usize {
    match rlimit::increase_nofile_limit(u64::MAX).or_else(|_| rlimit::Resource::NOFILE.get_soft()) {
        Ok(limit) => limit.try_into().unwrap_or(usize::MAX),
        Err(_) => usize::MAX,
    }
}

/// The most descriptors that connections hold under these caps. A cap of zero stands for a listener that is off.
fn descriptors(caps: [usize; 3]) -> usize {
    caps.into_iter()
        .filter(|&cap| cap > 0)
        .map(Limiter::descriptors_for)
        .sum()
}

/// Lowers the highest caps until all fit.
fn fit(wanted: [usize; 3], available: usize) -> [usize; 3] {
    let capped = |ceiling: usize| wanted.map(|cap| cap.min(ceiling));
    let highest = wanted.into_iter().max().unwrap_or(0);
    let ceiling = (MIN_CAP..=highest)
        .rev()
        .find(|&ceiling| descriptors(capped(ceiling)) <= available);
    capped(ceiling.unwrap_or(MIN_CAP))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_highest_caps_give_way_first() {
        assert_eq!(fit([10_000, 1000, 256], 130_000), [10_000, 1000, 256]);
        assert_eq!(fit([10_000, 1000, 256], 3000), [1336, 1000, 256]);
        assert_eq!(fit([10_000, 0, 256], 256), [89, 0, 89]);
        assert_eq!(fit([10_000, 2, 256], 0), [MIN_CAP, 2, MIN_CAP]);
    }
}
