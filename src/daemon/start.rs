//! The order of a start.
//!
//! 1. The health checks and the workers begin, so that backends are probed during the rest.
//! 2. Every socket is bound. Queries queue there until each zone has a usable backend or its saved answers.
//! 3. The workers listen. The nftables table follows the first verdicts, which say whether to take the traffic.
//! 4. The admin routes open, and systemd is told.

use std::{
    net::{SocketAddr, TcpListener},
    time::{Duration, SystemTime},
};

use anyhow::Context;
use sd_notify::NotifyState;
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
    time,
};
use tracing::{error, info, warn};

use super::{
    Daemon, FIRST_VERDICT_WAIT, Prepared, Signals, is_ready_by_backends, policy_of,
    wait_for_backends,
};
use crate::{
    admin,
    config::{AdminConfig, Config},
    control::{
        Gateway, Lifecycle, Reload,
        config_files::{ConfigFiles, ReadingThread},
        health::{Monitor, ZoneReport, ZoneReports},
        hidden_services::{self, HiddenServiceNotes},
        operator::{Interventions, Operator},
        refresh,
        saved_answers::SavedAnswers,
        watch::Watcher,
    },
    encrypted::{self, Credentials},
    firewall::{Ability, TableManager},
    host,
    listen::{ConnectionLimits, Listening},
    observe::{certificates, readiness, services::ServiceCounter},
    policy::Policy,
    query_log::QueryLog,
    sys::systemd,
    worker::{self, Handle},
};

/// How long a start during an outage lets queries queue while the last good answers are loaded.
const LOAD_WAIT: Duration = Duration::from_secs(2);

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
        let config_error = files.as_ref().and_then(|files| files.fault.clone());
        let credentials_error = credentials.fault();
        for error in config_error.iter().chain(&credentials_error) {
            error!("{error}");
        }
        let lacks_credentials = credentials.health.fault.is_some();
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        let worker_count = config.server.workers.unwrap_or_else(cores);
        let connections = ConnectionLimits::new(&config, worker_count);
        warnings.iter().for_each(|warning| warn!("{warning}"));
        let mut monitor = Monitor::start(credentials.health);
        let mut zones = monitor.reports();
        wait_for_backends(&zones).await;
        let operator = Operator::load(&config).await;
        let restored = operator.in_force();
        monitor.set_drains(restored.drained_addresses());
        let policy = policy_of(&settings, &zones.borrow(), &restored);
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
        let admin = AdminSockets::bind(&config.admin, &mut listening).await?;
        let tls = bind_all(&mut listening, tls, "encrypted.tls_listen").await?;
        let https = bind_all(&mut listening, https, "encrypted.https_listen").await?;
        let certificate = match credentials.encrypted {
            Ok(certificate) => certificate,
            Err(_) => Some(Credentials::missing()?),
        };
        let encrypted = match certificate {
            Some(certificate) => Some(encrypted::Listeners::start(
                &config,
                certificate,
                tls,
                https,
                connections.encrypted.clone(),
                workers.clone(),
            )?),
            None => None,
        };
        let saved_answers = SavedAnswers::start(config.clone(), workers.clone())
            .await
            .context("cannot start to load the saved answers")?;
        wait_for_answers(&saved_answers, &zones).await;
        let stats = workers.stats().await;
        let has_saved_answers = stats.is_some_and(|stats| stats.cache.names > 0);
        listening.commit(change).await;

        let _ = time::timeout(
            FIRST_VERDICT_WAIT,
            pass_on_first_verdicts(&config, &settings, &restored, &mut zones, &workers),
        )
        .await;
        let is_ready = is_ready_by_backends(&config, &zones.borrow());
        let ability = match (is_ready, has_saved_answers) {
            (true, _) => Ability::Backends,
            (false, true) => Ability::LastGoodAnswers,
            (false, false) => Ability::Nothing,
        };
        let table = TableManager::start(&config, ability).await;

        let lifecycle = watch::Sender::new(Lifecycle {
            started: SystemTime::now(),
            readiness: readiness::assess(&config, &[], false, false),
            has_answers: has_saved_answers,
            config_digest: digest,
            credentials_error,
            vips: Vec::new(),
            last_reload: config_error.map(|error| Reload {
                at: SystemTime::now(),
                error: Some(error),
            }),
            reloads_succeeded: 0,
            reloads_failed: 0,
        });
        let admin_address = match &admin.http {
            Some(listener) => listener.local_addr()?,
            None => config.admin.listen,
        };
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
        daemon.spawn_tasks(admin, hidden_services);
        info!(
            "dnsgate {} is answering, with {} workers",
            env!("CARGO_PKG_VERSION"),
            daemon.gateway.workers.count()
        );
        systemd::notify(&[NotifyState::Ready]);
        Ok(daemon)
    }

    /// Starts the tasks that need the first policy to be published.
    fn spawn_tasks(&mut self, admin: AdminSockets, notes: watch::Sender<HiddenServiceNotes>) {
        let Gateway { workers, zones, .. } = &self.gateway;
        self.tasks.spawn(refresh::run(workers.clone()));
        self.tasks
            .spawn(hidden_services::run(workers.clone(), zones.clone(), notes));
        if let Some(listener) = admin.http {
            self.tasks
                .spawn(admin::http::serve(listener, self.gateway.clone()));
        }
        if let Some(server) = admin.control {
            self.tasks.spawn(server.serve(self.gateway.clone()));
        }
        if let Some(limit) = sd_notify::watchdog_enabled() {
            self.tasks.spawn(feed_watchdog(limit / 4, workers.clone()));
        }
    }
}

/// The sockets of `[admin]`. Each is `None` if it has its default address and could not be bound.
struct AdminSockets {
    http: Option<TcpListener>,
    control: Option<admin::socket::ControlServer>,
}

impl AdminSockets {
    async fn bind(config: &AdminConfig, listening: &mut Listening) -> anyhow::Result<Self> {
        let http = listening
            .other_listener(config.listen, "admin.listen")
            .await;
        let http = optional_if(config.listen == AdminConfig::default().listen, http)?;
        let control = admin::socket::ControlServer::bind(&config.socket);
        let control = optional_if(config.has_default_socket(), control)?;
        Ok(Self { http, control })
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
        if is_ready_by_backends(config, &reports)
            || !reports.iter().any(readiness::is_undecided)
            || zones.changed().await.is_err()
        {
            return;
        }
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
