//! Accepts TCP clients within the caps, and deals them out to the workers.

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{net::TcpListener, sync::Notify};

use super::Handle;
use crate::policy::Policy;

/// Clients outside the allow list are kept only to be refused. They share this cap, and displace nobody else.
const UNLISTED_CONNECTIONS: usize = 32;
/// Accepting fails at once for as long as descriptors are short.
const ERROR_PAUSE: Duration = Duration::from_millis(50);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

struct Occupant {
    /// Milliseconds from the gate's epoch to the last whole query.
    last_active: AtomicU64,
    evicted: Notify,
}

struct Table {
    policy: Arc<Policy>,
    /// By client address; `None` holds the unlisted clients.
    occupants: HashMap<Option<IpAddr>, Vec<Arc<Occupant>>>,
    listed: usize,
}

impl Table {
    fn remove(&mut self, group: Option<IpAddr>, occupant: &Arc<Occupant>) {
        let Some(members) = self.occupants.get_mut(&group) else { return };
        if let Some(position) = members.iter().position(|member| Arc::ptr_eq(member, occupant)) {
            members.remove(position);
            self.listed -= usize::from(group.is_some());
        }
        if members.is_empty() {
            self.occupants.remove(&group);
        }
    }

    fn evict_idlest(&mut self, group: Option<IpAddr>) {
        let members = self.occupants.get(&group).into_iter().flatten();
        if let Some(idlest) = members.min_by_key(|member| member.last_active.load(Relaxed)).cloned() {
            self.remove(group, &idlest);
            idlest.evicted.notify_one();
        }
    }
}

/// The caps on client connections, over all listeners and workers.
#[derive(Clone)]
pub struct Gate {
    table: Arc<Mutex<Table>>,
    epoch: Instant,
}

impl Gate {
    pub fn new(policy: Arc<Policy>) -> Self {
        let table = Table { policy, occupants: HashMap::new(), listed: 0 };
        Self { table: Arc::new(Mutex::new(table)), epoch: Instant::now() }
    }

    pub fn set_policy(&self, policy: Arc<Policy>) {
        self.table.lock().policy = policy;
    }

    pub async fn accept(self, listener: TcpListener, workers: Handle) {
        let mut warned: Option<Instant> = None;
        loop {
            match listener.accept().await.and_then(|(stream, client)| Ok((stream.into_std()?, client))) {
                Ok((stream, client)) => workers.serve(stream, client, self.seat(client.ip())).await,
                Err(error) => {
                    if warned.is_none_or(|then| then.elapsed() >= WARNING_INTERVAL) {
                        warned = Some(Instant::now());
                        tracing::warn!(
                            "cannot accept a TCP client: {error}; raise LimitNOFILE or lower limits.tcp_connections"
                        );
                    }
                    tokio::time::sleep(ERROR_PAUSE).await;
                }
            }
        }
    }

    /// At a cap the newcomer still gets in, since refusing it would let idle connections lock everyone out.
    fn seat(&self, client: IpAddr) -> Seat {
        let mut table = self.table.lock();
        let limits = table.policy.limits;
        let group = Some(client).filter(|&client| table.policy.allow.contains(client));
        let cap = if group.is_some() { limits.tcp_connections_per_client } else { UNLISTED_CONNECTIONS };
        if table.occupants.get(&group).is_some_and(|members| members.len() >= cap) {
            table.evict_idlest(group);
        } else if group.is_some() && table.listed >= limits.tcp_connections {
            let listed = table.occupants.iter().filter(|(group, _)| group.is_some());
            let greediest = listed.max_by_key(|(_, members)| members.len()).and_then(|(group, _)| *group);
            table.evict_idlest(greediest);
        }
        let occupant = Arc::new(Occupant { last_active: AtomicU64::new(0), evicted: Notify::new() });
        table.occupants.entry(group).or_default().push(occupant.clone());
        table.listed += usize::from(group.is_some());
        let seat = Seat { gate: self.clone(), group, occupant };
        seat.touch(Instant::now());
        seat
    }
}

/// One connection's place under the caps.
pub(super) struct Seat {
    gate: Gate,
    group: Option<IpAddr>,
    occupant: Arc<Occupant>,
}

impl Seat {
    pub fn touch(&self, now: Instant) {
        self.occupant.last_active.store((now - self.gate.epoch).as_millis() as u64, Relaxed);
    }

    pub async fn evicted(&self) {
        self.occupant.evicted.notified().await;
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.gate.table.lock().remove(self.group, &self.occupant);
    }
}
