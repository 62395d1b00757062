//! Wires the parts together, and orders start, reload and stop.

use std::{
    net::{SocketAddr, TcpListener},
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Context, bail};
use sd_notify::NotifyState;
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    sync::{mpsc, watch},
    task::{JoinError, JoinSet},
    time::{self, Instant},
};
use tracing::{error, info, warn};

use crate::{
    admin,
    config::{AdminConfig, Config, LogLevel},
    control::{
        Gateway, Lifecycle, Reload, ReloadRequest,
        config_files::{ConfigFiles, ReadingThread},
        credential_files::{CredentialFiles, CredentialReading},
        health::{Monitor, ZoneReport, ZoneReports},
        hidden_services, logging,
        operator::{Interventions, Operator},
        refresh, reload,
        saved_answers::SavedAnswers,
        snapshot,
        watch::Watcher,
    },
    encrypted::{self, Credentials},
    firewall::{Ability, Manager},
    host::{self, LocalAddresses, VipStatus},
    listen::{Connections, Listening},
    observe::{certificates, readiness, services::ServiceCounter},
    policy::{Policy, RoundResult},
    query_log::QueryLog,
    sys::systemd,
    worker::{self, Handle},
};

/// How long a start waits for the first verdicts, so that a restart shows the load balancer no dip.
const FIRST_VERDICT_WAIT: Duration = Duration::from_secs(1);
/// How long a reload's new backends count as usable while they are resolved and probed.
const RELOAD_GRACE: Duration = Duration::from_secs(3);
/// How long a start during an outage lets queries queue while the last good answers are loaded.
const LOAD_WAIT: Duration = Duration::from_secs(2);
/// Longer than any zone's deadline.
const FINISH_LIMIT: Duration = Duration::from_secs(32);
/// How long a stop waits for the query log's last entries.
const LOG_WAIT_AT_STOP: Duration = Duration::from_secs(10);
/// Shorter, because queries wait in the sockets meanwhile, and Cloud DNS gives up after 4 s.
const LOG_WAIT_AT_RESTART: Duration = Duration::from_secs(2);

/// A configuration with its files read and its tables built. That can take seconds, so a reload does it on another thread.
struct Prepared {
    config: Arc<Config>,
    /// The policy, less the backends and the overrides.
    settings: Policy,
    credentials: CredentialReading,
    digest: String,
    warnings: Vec<String>,
    /// What a reload reads. The demo has none.
    files: Option<ConfigFiles>,
}

impl Prepared {
    fn new(config: Config, files: Option<ConfigFiles>) -> anyhow::Result<Self> {
        Ok(Self {
            digest: config.digest(),
            settings: snapshot::policy(&config, &[]),
            credentials: CredentialReading::new(&config)?,
            warnings: config.warnings(),
            config: Arc::new(config),
            files,
        })
    }
}

/// A signal that comes before these exist ends the process, and one that comes after waits for [`Daemon::run`].
pub struct Signals {
    reload: Signal,
    stop: Signal,
    interrupt: Signal,
    restart: Signal,
}

impl Signals {
    pub fn listen() -> std::io::Result<Self> {
        Ok(Self {
            reload: signal(SignalKind::hangup())?,
            stop: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
            restart: signal(SignalKind::user_defined2())?,
        })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Exit {
    Stop,
    /// Another process takes over the sockets and the table.
    Restart,
}

pub struct Daemon {
    files: Option<ConfigFiles>,
    gateway: Gateway,
    config: watch::Sender<Arc<Config>>,
    /// As in [`Prepared`].
    settings: Policy,
    policy: watch::Sender<Arc<Policy>>,
    lifecycle: watch::Sender<Lifecycle>,
    reloads: mpsc::Receiver<ReloadRequest>,
    /// Holds one task while a reload is prepared. Further reloads wait for it, and nothing else does.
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
    table: Manager,
    encrypted: Option<encrypted::Listeners>,
    admin_address: SocketAddr,
    tasks: JoinSet<()>,
    grace_ends: Option<Instant>,
    drain_ends: Option<Instant>,
}

impl Daemon {
    /// Binds, starts answering, and tells systemd. A token or certificate that cannot be used does not stop DNS.
    pub async fn start(
        config: Config,
        files: Option<ConfigFiles>,
        signals: Signals,
    ) -> anyhow::Result<Self> {
        let Prepared {
            config,
            settings,
            credentials,
            digest,
            warnings,
            files,
        } = Prepared::new(config, files)?;
        let fault = files.as_ref().and_then(|files| files.fault.clone());
        let credentials_error = credentials.fault();
        for error in fault.iter().chain(&credentials_error) {
            error!("{error}");
        }
        let lacks_credentials = credentials.health.fault.is_some();
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        let worker_count = config.server.workers.unwrap_or_else(cores);
        let connections = Connections::new(&config, worker_count);
        warnings.iter().for_each(|warning| warn!("{warning}"));
        let mut monitor = Monitor::start(credentials.health);
        let mut zones = monitor.reports();
        wait_for_backends(&zones).await;
        let operator = Operator::load(&config).await;
        let saved = operator.in_force();
        monitor.set_drains(saved.drained_addresses());
        let policy = policy_of(&settings, &zones.borrow(), &saved);
        let workers =
            worker::spawn(worker_count, policy.clone()).context("cannot start the workers")?;
        let policy = watch::Sender::new(policy);
        monitor.take_requests_from(workers.round_requests().await);
        let watcher = Watcher::start(workers.clone());
        // Before the workers listen, so that the log and the counts miss no query.
        let query_log = QueryLog::start(&config, workers.clone(), policy.subscribe()).await;
        let services = ServiceCounter::new(policy.subscribe());
        services.configure(&config, &workers).await;

        let addresses = host::watch_addresses();
        let local = addresses.borrow().clone();
        let mut listening = Listening::new(workers.clone(), connections.tcp.clone());
        let (tls, https) = (&config.encrypted.tls_listen, &config.encrypted.https_listen);
        listening.release_unwanted(
            &config.server,
            &local,
            &[&[config.admin.listen][..], tls, https].concat(),
        );
        let change = listening.prepare(&config.server, &local).await?;
        let defaults = AdminConfig::default();
        let http = listening
            .other_listener(config.admin.listen, "admin.listen")
            .await;
        let http = optional_if(config.admin.listen == defaults.listen, http)?;
        let control = admin::socket::Server::bind(&config.admin.socket);
        let control = optional_if(config.admin.has_default_socket(), control)?;
        let tls = bind_all(&mut listening, tls, "encrypted.tls_listen").await?;
        let https = bind_all(&mut listening, https, "encrypted.https_listen").await?;
        let certificate = credentials
            .encrypted
            .or_else(|_| Credentials::missing().map(Some))?;
        let encrypted = certificate.map(|credentials| {
            encrypted::Listeners::start(
                &config,
                credentials,
                (tls, https),
                connections.encrypted.clone(),
                workers.clone(),
            )
        });
        let encrypted = encrypted.transpose()?;
        let saved_answers = SavedAnswers::start(config.clone(), workers.clone())
            .await
            .context("cannot start to load the saved answers")?;
        wait_for_answers(&saved_answers, &zones).await;
        let stats = workers.stats().await;
        let has_saved_answers = stats.is_some_and(|stats| stats.cache.names > 0);
        listening.commit(change).await;

        let _ = time::timeout(
            FIRST_VERDICT_WAIT,
            pass_on_first_verdicts(&config, &settings, &saved, &mut zones, &workers),
        )
        .await;
        let is_ready = readiness::assess(&config, &zones.borrow(), false, false).ready;
        let ability = match (is_ready, has_saved_answers) {
            (true, _) => Ability::Backends,
            (false, true) => Ability::LastGoodAnswers,
            (false, false) => Ability::Nothing,
        };
        let table = Manager::start(&config, ability).await;

        let lifecycle = watch::Sender::new(Lifecycle {
            started: SystemTime::now(),
            readiness: readiness::assess(&config, &[], false, false),
            has_answers: has_saved_answers,
            config_digest: digest,
            credentials_error,
            vips: Vec::new(),
            last_reload: fault.map(|error| Reload {
                at: SystemTime::now(),
                error: Some(error),
            }),
            reloads_succeeded: 0,
            reloads_failed: 0,
        });
        let admin_address = http
            .as_ref()
            .map_or(Ok(config.admin.listen), TcpListener::local_addr)?;
        let log_level = config.log.level;
        let config = watch::Sender::new(config);
        let (expiries, certificates) = watch::channel(Vec::new());
        let mut tasks = JoinSet::new();
        tasks.spawn(operator.clone().run(config.subscribe()));
        tasks.spawn(services.clone().run(config.subscribe()));
        tasks.spawn(certificates::follow(
            config.subscribe(),
            zones.clone(),
            expiries,
        ));
        let interventions = operator.subscribe();
        let (requests, reloads) = mpsc::channel(8);
        let hidden_services = watch::Sender::default();
        let gateway = Gateway {
            workers,
            config: config.subscribe(),
            zones,
            hidden_services: hidden_services.subscribe(),
            watches: watcher.reports(),
            policy: policy.subscribe(),
            operator,
            services,
            query_log: query_log.progress(),
            certificates,
            saved_answers,
            connections,
            table: table.status(),
            lifecycle: lifecycle.subscribe(),
            reloads: requests,
        };
        let mut daemon = Self {
            files,
            gateway,
            config,
            settings,
            policy,
            lifecycle,
            reloads,
            preparing: JoinSet::new(),
            reading_thread: ReadingThread::start()
                .context("cannot start the thread for reloads")?,
            reload_request: None,
            renewal: JoinSet::new(),
            lacks_credentials,
            signals,
            monitor,
            interventions,
            log_level,
            query_log,
            watcher,
            addresses,
            listening,
            table,
            encrypted,
            admin_address,
            tasks,
            grace_ends: None,
            drain_ends: None,
        };
        daemon.publish().await;
        daemon.check_vips();
        daemon.follow_credentials(credentials.files);
        daemon.save_files().await;
        daemon.reading_thread.release_memory();
        daemon
            .tasks
            .spawn(refresh::run(daemon.gateway.workers.clone()));
        let (workers, zones) = (daemon.gateway.workers.clone(), daemon.gateway.zones.clone());
        daemon
            .tasks
            .spawn(hidden_services::run(workers, zones, hidden_services));
        daemon.serve_admin(http, control);
        info!(
            "dnsgate {} is answering, with {} workers",
            env!("CARGO_PKG_VERSION"),
            daemon.gateway.workers.count()
        );
        systemd::notify(&[NotifyState::Ready]);
        Ok(daemon)
    }

    pub fn gateway(&self) -> Gateway {
        self.gateway.clone()
    }

    pub fn dns_addresses(&self) -> Vec<SocketAddr> {
        self.listening.dns_addresses()
    }

    pub fn admin_address(&self) -> SocketAddr {
        self.admin_address
    }

    fn serve_admin(&mut self, http: Option<TcpListener>, control: Option<admin::socket::Server>) {
        if let Some(listener) = http {
            self.tasks
                .spawn(admin::http::serve(listener, self.gateway()));
        }
        if let Some(server) = control {
            self.tasks.spawn(server.serve(self.gateway()));
        }
        if let Some(limit) = sd_notify::watchdog_enabled() {
            self.tasks
                .spawn(feed_watchdog(limit / 4, self.gateway.workers.clone()));
        }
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

    /// Gives the workers a new snapshot, and the load balancer a new verdict.
    async fn publish(&mut self) {
        let (config, interventions) = (
            self.config.borrow().clone(),
            self.interventions.borrow_and_update().clone(),
        );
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
        self.table
            .set_ready(readiness::assess(&config, &zones, false, false).ready);

        let readiness = readiness::assess(
            &config,
            &zones,
            self.drain_ends.is_some(),
            self.grace_ends.is_some(),
        );
        let status = format!(
            "{}: {}",
            if readiness.ready {
                "ready"
            } else {
                "not ready"
            },
            readiness.reason
        );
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

    /// The workers act on a round's result by the policy, so that must hold its verdict first.
    async fn report_round(&mut self, result: RoundResult) {
        if self
            .gateway
            .zones
            .has_changed()
            .is_ok_and(|changed| changed)
        {
            self.publish().await;
        }
        self.gateway.workers.report_round(result).await;
    }

    async fn follow_addresses(&mut self) {
        let (config, local) = (
            self.config.borrow().clone(),
            self.addresses.borrow_and_update().clone(),
        );
        match self.listening.prepare(&config.server, &local).await {
            Ok(change) => self.listening.commit(change).await,
            Err(error) => warn!("{error:#}"),
        }
        self.check_vips();
    }

    fn check_vips(&mut self) {
        let (config, local) = (self.config.borrow(), self.addresses.borrow());
        let mut addresses: Vec<_> = config
            .server
            .vips
            .iter()
            .copied()
            .chain(config.nftables.rewrite_source)
            .collect();
        addresses.sort_unstable();
        addresses.dedup();
        let vips: Vec<_> = addresses
            .into_iter()
            .map(|address| VipStatus {
                address,
                present: local.contains(address),
            })
            .collect();
        for VipStatus { address, present } in vips
            .iter()
            .filter(|vip| !self.lifecycle.borrow().vips.contains(vip))
        {
            if *present {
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

    fn begin_reload(&mut self, request: Option<ReloadRequest>) {
        // A request that is dropped is told that the gateway is stopping.
        if self.drain_ends.is_some() {
            return;
        }
        let states: Vec<_> = [NotifyState::Reloading]
            .into_iter()
            .chain(NotifyState::monotonic_usec_now())
            .collect();
        systemd::notify(&states);
        let (files, running) = (self.files.clone(), self.config.borrow().clone());
        self.reload_request = request;
        self.preparing.spawn(self.reading_thread.run(move || {
            let files = files.context("this gateway has no configuration to read again")?;
            let (config, files) = files.read_again()?;
            reload::check_applicable(&running, &config)?;
            Prepared::new(config, Some(files))
        }));
    }

    async fn finish_reload(&mut self, prepared: Result<anyhow::Result<Prepared>, JoinError>) {
        let request = self.reload_request.take();
        if self.drain_ends.is_some() {
            return;
        }
        let applied = async { self.apply(prepared??).await };
        let result = applied
            .await
            .map_err(|error: anyhow::Error| format!("{error:#}"));
        self.reading_thread.release_memory();
        match &result {
            Ok(_) => info!("reloaded the configuration"),
            Err(error) => error!("reload failed, and nothing changed: {error}"),
        }
        self.lifecycle.send_modify(|lifecycle| {
            lifecycle.last_reload = Some(Reload {
                at: SystemTime::now(),
                error: result.clone().err(),
            });
            *if result.is_ok() {
                &mut lifecycle.reloads_succeeded
            } else {
                &mut lifecycle.reloads_failed
            } += 1;
        });
        systemd::notify(&[NotifyState::Ready]);
        if let Some(request) = request {
            // The command may have stopped waiting.
            let _ = request.send(result);
        }
    }

    /// Returns a warning for each kind of query that is now turned away. An error means that nothing changed.
    async fn apply(&mut self, prepared: Prepared) -> anyhow::Result<Vec<String>> {
        let Prepared {
            config,
            settings,
            credentials,
            digest,
            warnings,
            files,
        } = prepared;
        if let Some(fault) = credentials.fault() {
            bail!(fault);
        }
        let running = self.config.borrow().clone();
        self.query_log.check(&running, &config).await?;
        let local = self.addresses.borrow().clone();
        let change = self.listening.prepare(&config.server, &local).await?;

        // Nothing below can fail.
        warnings.iter().for_each(|warning| warn!("{warning}"));
        let answered = self.gateway.workers.answered().await;
        let earlier_policy = self.policy.borrow().clone();
        self.monitor.apply(credentials.health);
        wait_for_backends(&self.gateway.zones).await;
        self.gateway
            .services
            .configure(&config, &self.gateway.workers)
            .await;
        self.query_log.apply(&config).await;
        self.settings = settings;
        self.config.send_replace(config.clone());
        self.gateway.connections.apply(&config);
        if let Some((listeners, credentials)) = self
            .encrypted
            .as_ref()
            .zip(credentials.encrypted.unwrap_or_default())
        {
            listeners.apply(&config, credentials);
        }
        (self.files, self.lacks_credentials) = (files, false);
        self.follow_credentials(credentials.files);
        self.lifecycle.send_modify(|lifecycle| {
            (lifecycle.config_digest, lifecycle.credentials_error) = (digest, None);
        });
        self.grace_ends = self
            .lifecycle
            .borrow()
            .readiness
            .ready
            .then(|| Instant::now() + RELOAD_GRACE);
        self.publish().await;
        self.gateway.saved_answers.apply(config.clone()).await;
        self.listening.commit(change).await;
        self.check_vips();
        self.table.apply(&config).await;
        self.save_files().await;
        let losses = reload::losses(&answered, &earlier_policy, &self.policy.borrow());
        losses.iter().for_each(|loss| warn!("{loss}"));
        Ok(losses)
    }

    async fn save_files(&self) {
        let state_dir = self.config.borrow().server.state_dir.clone();
        if let Some(files) = &self.files {
            files.save(&state_dir).await;
        }
    }

    fn follow_credentials(&mut self, files: CredentialFiles) {
        self.renewal = JoinSet::new();
        self.renewal
            .spawn(files.read_when_replaced(self.config.borrow().clone()));
    }

    /// What cannot be used leaves what was read before in place.
    async fn renew_credentials(&mut self, reading: anyhow::Result<CredentialReading>) {
        let reading = match reading {
            Ok(reading) => reading,
            Err(error) => {
                return error!("cannot read the tokens and certificates again: {error:#}; reload");
            }
        };
        let (config, fault) = (self.config.borrow().clone(), reading.fault());
        match &fault {
            Some(fault) => error!("{fault}; what was read before stays in use"),
            None => info!("took up the new token or certificate"),
        }
        if reading.health.fault.is_none() || self.lacks_credentials {
            self.lacks_credentials = reading.health.fault.is_some();
            self.monitor.apply(reading.health);
        }
        if let (Some(listeners), Ok(Some(credentials))) = (&self.encrypted, reading.encrypted) {
            listeners.apply(&config, credentials);
        }
        self.follow_credentials(reading.files);
        self.lifecycle
            .send_modify(|lifecycle| lifecycle.credentials_error = fault);
        // Has the certificates' dates read again.
        self.config.send_replace(config);
        self.publish().await;
    }

    async fn begin_drain(&mut self) {
        if self.drain_ends.is_some() {
            return;
        }
        let drain = self.config.borrow().server.drain;
        info!(
            "draining: unready, but answering for {}",
            humantime::format_duration(drain)
        );
        let allowance = (drain + FINISH_LIMIT)
            .as_micros()
            .try_into()
            .unwrap_or(u32::MAX);
        systemd::notify(&[
            NotifyState::Stopping,
            NotifyState::ExtendTimeoutUsec(allowance),
        ]);
        self.drain_ends = Some(Instant::now() + drain);
        self.publish().await;
    }

    async fn finish(mut self, exit: Exit) {
        drop(self.reloads);
        // First, so that whatever the table was overriding takes the traffic while this process can still answer.
        self.table.stop(exit == Exit::Stop).await;
        let longest_deadline = self
            .config
            .borrow()
            .zones
            .iter()
            .map(|zone| zone.deadline)
            .max()
            .unwrap_or_default();
        let finish_workers = async {
            if let Some(encrypted) = self.encrypted {
                encrypted.finish(longest_deadline).await;
            }
            self.listening.stop_accepting();
            if time::timeout(FINISH_LIMIT, self.gateway.workers.finish())
                .await
                .is_err()
            {
                warn!("a worker did not finish its queries");
            }
        };
        self.gateway.saved_answers.save_around(finish_workers).await;
        self.tasks.shutdown().await;
        let log_wait = if exit == Exit::Stop {
            LOG_WAIT_AT_STOP
        } else {
            LOG_WAIT_AT_RESTART
        };
        self.query_log.stop(log_wait).await;
        info!(
            "{}",
            if exit == Exit::Stop {
                "stopped"
            } else {
                "stopped for a restart"
            }
        );
    }
}

fn policy_of(
    settings: &Policy,
    zones: &[ZoneReport],
    interventions: &Interventions,
) -> Arc<Policy> {
    let mut policy = settings.clone();
    snapshot::take_verdicts(&mut policy, zones);
    interventions.applied_to(policy)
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

/// Ends when every zone has a source of answers: a usable backend, or else the saved ones.
async fn wait_for_answers(saved_answers: &SavedAnswers, zones: &watch::Receiver<ZoneReports>) {
    let has_backend = |zone: &ZoneReport| zone.usable_backends() > 0;
    let mut zones = zones.clone();
    tokio::select! {
        () = saved_answers.idle() => {}
        _ = zones.wait_for(|zones| zones.iter().all(has_backend)) => {}
        () = time::sleep(LOAD_WAIT) => {}
    }
}

/// Ends when the gateway is ready, or cannot become so. Queries wait for these verdicts, so each goes out at once.
async fn pass_on_first_verdicts(
    config: &Config,
    settings: &Policy,
    interventions: &Interventions,
    zones: &mut watch::Receiver<ZoneReports>,
    workers: &Handle,
) {
    loop {
        let reports = zones.borrow_and_update().clone();
        workers
            .set_policy(policy_of(settings, &reports, interventions))
            .await;
        let is_ready = readiness::assess(config, &reports, false, false).ready;
        if is_ready
            || !reports.iter().any(readiness::is_undecided)
            || zones.changed().await.is_err()
        {
            return;
        }
    }
}

/// DNS matters more than a default that nobody asked for, such as a socket under `/run` without root.
fn optional_if<T>(is_default: bool, result: anyhow::Result<T>) -> anyhow::Result<Option<T>> {
    match result {
        Err(error) if is_default => {
            warn!("{error:#}; going on without it");
            Ok(None)
        }
        result => result.map(Some),
    }
}

async fn bind_all(
    listening: &mut Listening,
    addresses: &[SocketAddr],
    key: &str,
) -> anyhow::Result<Vec<TcpListener>> {
    let mut listeners = Vec::new();
    for &address in addresses {
        listeners.push(listening.other_listener(address, key).await?);
    }
    Ok(listeners)
}

async fn until(moment: Option<Instant>) {
    match moment {
        Some(moment) => time::sleep_until(moment).await,
        None => std::future::pending().await,
    }
}

async fn feed_watchdog(interval: Duration, workers: Handle) {
    loop {
        if workers.stats().await.is_some() {
            systemd::notify(&[NotifyState::Watchdog]);
        }
        time::sleep(interval).await;
    }
}
