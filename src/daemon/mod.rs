//! The running gateway: its parts, and the loop that passes each change on to them.
//!
//! [`start`] builds the parts. [`Daemon::run`] then turns every verdict of the health checks and every command of an
//! operator into a new policy for the workers, until a signal ends the loop. [`reload`] and [`stop`] each give the
//! order of their steps.

mod reload;
mod start;
mod stop;

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use sd_notify::NotifyState;
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    sync::{mpsc, watch},
    task::JoinSet,
    time::{self, Instant},
};
use tracing::{info, warn};

use self::{reload::Prepared, stop::Exit};
use crate::{
    config::{Config, LogLevel},
    control::{
        Gateway, Lifecycle, ReloadRequest,
        config_files::{ConfigFiles, ReadingThread},
        credential_files::CredentialReading,
        health::{Monitor, ZoneReport, ZoneReports},
        logging,
        operator::Interventions,
        watch::Watcher,
        worker_policy,
    },
    encrypted,
    firewall::TableManager,
    host::{LocalAddresses, VipStatus},
    listen::Listening,
    observe::readiness,
    policy::{Policy, RoundResult},
    query_log::QueryLog,
    sys::systemd,
};

/// How long a start waits for the first verdicts, so that a restart shows the load balancer no dip.
const FIRST_VERDICT_WAIT: Duration = Duration::from_secs(1);

/// Until these handlers exist a signal ends the process. From then on a signal waits for [`Daemon::run`].
pub struct Signals {
    reload: Signal,
    stop: Signal,
    interrupt: Signal,
    restart: Signal,
}

impl Signals {
    pub fn listen() -> io::Result<Self> {
        Ok(Self {
            reload: signal(SignalKind::hangup())?,
            stop: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
            restart: signal(SignalKind::user_defined2())?,
        })
    }
}

pub struct Daemon {
    files: Option<ConfigFiles>,
    gateway: Gateway,
    config: watch::Sender<Arc<Config>>,
    /// The policy, less the backends and the overrides.
    settings: Policy,
    policy: watch::Sender<Arc<Policy>>,
    lifecycle: watch::Sender<Lifecycle>,
    reloads: mpsc::Receiver<ReloadRequest>,
    /// Holds one task while a reload is prepared. Only further reloads wait for that task.
    preparing: JoinSet<anyhow::Result<Prepared>>,
    reading_thread: ReadingThread,
    reload_request: Option<ReloadRequest>,
    /// Holds one task, which ends when a token or a certificate has been replaced.
    renewal: JoinSet<anyhow::Result<CredentialReading>>,
    /// Whether the health checks lack a token or a certificate that they should have.
    lacks_credentials: bool,
    signals: Signals,
    monitor: Monitor,
    interventions: watch::Receiver<Arc<Interventions>>,
    log_level: LogLevel,
    query_log: QueryLog,
    watcher: Watcher,
    addresses: watch::Receiver<LocalAddresses>,
    listening: Listening,
    table: TableManager,
    encrypted: Option<encrypted::Listeners>,
    admin_address: SocketAddr,
    tasks: JoinSet<()>,
    /// Until then, the backends that a reload has added count as usable.
    grace_ends: Option<Instant>,
    drain_ends: Option<Instant>,
}

impl Daemon {
    pub fn gateway(&self) -> Gateway {
        self.gateway.clone()
    }

    pub fn dns_addresses(&self) -> Vec<SocketAddr> {
        self.listening.dns_addresses()
    }

    pub fn admin_address(&self) -> SocketAddr {
        self.admin_address
    }

    /// Serves until a signal says to stop.
    pub async fn run(mut self) -> anyhow::Result<()> {
        let exit = loop {
            tokio::select! {
                Ok(()) = self.gateway.zones.changed() => self.publish().await,
                Ok(()) = self.interventions.changed() => self.publish().await,
                result = self.monitor.next_result() => self.report_round(result).await,
                Ok(()) = self.addresses.changed() => self.follow_addresses().await,
                Some(request) = self.reloads.recv(), if self.preparing.is_empty() => self.begin_reload(Some(request)),
                _ = self.signals.reload.recv(), if self.preparing.is_empty() => self.begin_reload(None),
                Some(prepared) = self.preparing.join_next() => self.finish_reload(prepared).await,
                Some(Ok(reading)) = self.renewal.join_next() => self.renew_credentials(reading).await,
                () = until(self.grace_ends) => {
                    self.grace_ends = None;
                    self.publish().await;
                }
                _ = self.signals.stop.recv() => self.begin_drain().await,
                () = until(self.drain_ends) => break Exit::Stop,
                _ = self.signals.interrupt.recv() => break Exit::Stop,
                _ = self.signals.restart.recv() => break Exit::Restart,
            }
        };
        self.finish(exit).await;
        Ok(())
    }

    /// Gives the workers a new policy, and the load balancer a new verdict.
    async fn publish(&mut self) {
        let config = self.config.borrow().clone();
        let interventions = self.interventions.borrow_and_update().clone();
        self.monitor.set_drains(interventions.drained_addresses());
        let zones = self.gateway.zones.borrow_and_update().clone();
        let policy = policy_of(&self.settings, &zones, &interventions);
        self.watcher.follow(&config, zones.clone());
        self.policy.send_replace(policy.clone());
        self.gateway.workers.set_policy(policy).await;
        let level = interventions.level(&config);
        if std::mem::replace(&mut self.log_level, level) != level {
            logging::set_level(level);
        }
        self.gateway.operator.confirm(&interventions);
        // A reload's grace is no reason to take the traffic from a redirect that works.
        self.table.set_ready(is_ready_by_backends(&config, &zones));
        self.publish_readiness(&config, &zones);
    }

    fn publish_readiness(&self, config: &Config, zones: &[ZoneReport]) {
        let is_draining = self.drain_ends.is_some();
        let is_in_grace = self.grace_ends.is_some();
        let readiness = readiness::assess(config, zones, is_draining, is_in_grace);
        let status = if readiness.ready {
            format!("ready: {}", readiness.reason)
        } else {
            format!("not ready: {}", readiness.reason)
        };
        systemd::notify(&[NotifyState::Status(&status)]);
        match (self.lifecycle.borrow().readiness.ready, readiness.ready) {
            (false, true) => info!("{status}"),
            (true, false) if !readiness.draining => warn!("{status}"),
            _ => {}
        }
        self.lifecycle.send_modify(|lifecycle| {
            lifecycle.has_answers |= readiness.ready;
            lifecycle.readiness = readiness;
        });
    }

    /// The workers act on a round's result by their policy, so the policy must hold the round's verdict first.
    async fn report_round(&mut self, result: RoundResult) {
        if matches!(self.gateway.zones.has_changed(), Ok(true)) {
            self.publish().await;
        }
        self.gateway.workers.report_round(result).await;
    }

    async fn follow_addresses(&mut self) {
        let config = self.config.borrow().clone();
        let local = self.addresses.borrow_and_update().clone();
        match self.listening.prepare(&config.server, &local).await {
            Ok(change) => self.listening.commit(change).await,
            Err(error) => warn!("{error:#}"),
        }
        self.check_vips();
    }

    fn check_vips(&mut self) {
        let (config, local) = (self.config.borrow(), self.addresses.borrow());
        let mut addresses = config.server.vips.clone();
        addresses.extend(config.nftables.rewrite_source);
        addresses.sort_unstable();
        addresses.dedup();
        let vips: Vec<_> = addresses
            .into_iter()
            .map(|address| VipStatus {
                address,
                present: local.contains(address),
            })
            .collect();
        for vip in &vips {
            if self.lifecycle.borrow().vips.contains(vip) {
                continue;
            }
            let address = vip.address;
            if vip.present {
                info!("VIP {address} has its local route");
            } else {
                warn!(
                    "VIP {address} has no local route, so queries sent to it are lost; restart the guest agent, \
                     or run `ip route add local {address} dev lo`"
                );
            }
        }
        self.lifecycle
            .send_modify(|lifecycle| lifecycle.vips = vips);
    }
}

fn policy_of(
    settings: &Policy,
    zones: &[ZoneReport],
    interventions: &Interventions,
) -> Arc<Policy> {
    let mut policy = settings.clone();
    worker_policy::take_verdicts(&mut policy, zones);
    interventions.applied_to(policy)
}

/// Readiness with no regard to a drain or to a reload's grace.
fn is_ready_by_backends(config: &Config, zones: &[ZoneReport]) -> bool {
    readiness::assess(config, zones, false, false).ready
}

/// Host names take a moment to resolve, and until then their zone could only give SERVFAIL.
async fn wait_for_backends(zones: &watch::Receiver<ZoneReports>) {
    let settled = |zone: &ZoneReport| !zone.backends.is_empty() || !zone.notes.is_empty();
    let _ = time::timeout(
        FIRST_VERDICT_WAIT,
        zones.clone().wait_for(|zones| zones.iter().all(settled)),
    )
    .await;
}

async fn until(moment: Option<Instant>) {
    match moment {
        Some(moment) => time::sleep_until(moment).await,
        None => std::future::pending().await,
    }
}
