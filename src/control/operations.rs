//! Starts, reloads and stops what serves the operator: interventions, the query log, service counts, certificate dates.

use std::{sync::Arc, time::Duration};

use tokio::{sync::watch, task::JoinSet};

use super::{
    certificates::{self, CertificateExpiry},
    health::ZoneReport,
    logging,
    operator::{Interventions, Operator},
    services::ServiceCounter,
};
use crate::{
    config::{Config, LogLevel},
    query_log::{DestinationStatus, Progress, QueryLog},
    worker::Handle,
};

/// How long a stop waits for the query log's last entries.
const WAIT_AT_STOP: Duration = Duration::from_secs(10);
/// Shorter, because queries wait in the sockets meanwhile, and Cloud DNS gives up after 4 s.
const WAIT_AT_RESTART: Duration = Duration::from_secs(2);

pub struct Operations {
    view: OperationsView,
    config: watch::Sender<Arc<Config>>,
    interventions: watch::Receiver<Arc<Interventions>>,
    log_level: LogLevel,
    query_log: QueryLog,
    workers: Handle,
    _tasks: JoinSet<()>,
}

/// For the admin routes and the control socket.
#[derive(Clone)]
pub struct OperationsView {
    pub operator: Operator,
    pub services: ServiceCounter,
    query_log: watch::Receiver<Vec<Arc<Progress>>>,
    /// The soonest to expire comes first.
    pub certificates: watch::Receiver<Vec<CertificateExpiry>>,
}

impl OperationsView {
    pub fn query_log_status(&self) -> Vec<DestinationStatus> {
        self.query_log
            .borrow()
            .iter()
            .map(|progress| progress.status())
            .collect()
    }
}

impl Operations {
    /// Call it before the workers listen, so that the log and the counts miss no query.
    pub async fn start(
        config: &Config,
        operator: Operator,
        workers: &Handle,
        zones: &watch::Receiver<Arc<Vec<ZoneReport>>>,
    ) -> Self {
        let config = Arc::new(config.clone());
        let query_log = QueryLog::start(&config, workers.clone()).await;
        let services = ServiceCounter::default();
        services.configure(&config, workers).await;

        let (log_level, config) = (config.log.level, watch::Sender::new(config));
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
        let view = OperationsView {
            operator,
            services,
            query_log: query_log.progress(),
            certificates,
        };
        Self {
            view,
            config,
            interventions,
            log_level,
            query_log,
            workers: workers.clone(),
            _tasks: tasks,
        }
    }

    pub fn view(&self) -> OperationsView {
        self.view.clone()
    }

    /// Ends when the interventions differ from those last taken.
    pub async fn changed(&mut self) {
        // The view holds the sender, so this cannot fail.
        let _ = self.interventions.changed().await;
    }

    /// What the next policy must hold. Pass it to [`Operations::confirm`] once the workers have that policy.
    pub fn take_interventions(&mut self) -> Arc<Interventions> {
        self.interventions.borrow_and_update().clone()
    }

    pub fn confirm(&mut self, interventions: &Interventions, config: &Config) {
        let level = interventions.level(config);
        if std::mem::replace(&mut self.log_level, level) != level {
            logging::set_level(level);
        }
        self.view.operator.confirm(interventions);
    }

    /// Refuses a configuration that [`Operations::apply`] could not follow.
    pub async fn check(&self, new: &Config) -> anyhow::Result<()> {
        let running = self.config.borrow().clone();
        QueryLog::check(&running, new).await
    }

    pub async fn apply(&mut self, config: &Arc<Config>) {
        self.view.services.configure(config, &self.workers).await;
        self.config.send_replace(config.clone());
        self.query_log.apply(config).await;
    }

    /// Call it after the workers' last reply.
    pub async fn stop(self, is_restart: bool) {
        self.query_log
            .stop(if is_restart {
                WAIT_AT_RESTART
            } else {
                WAIT_AT_STOP
            })
            .await;
    }
}
