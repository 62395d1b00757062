use std::{sync::Arc, time::SystemTime};

use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot, watch};

use super::{
    health::ZoneReports,
    hidden_services::HiddenServiceNotes,
    operator::{Action, Operator, Receipt},
    saved_answers::SavedAnswers,
    watch::WatchReports,
};
use crate::{
    config::Config,
    firewall::TableStatus,
    host::VipStatus,
    listen::ConnectionLimits,
    observe::{certificates::CertificateExpiry, readiness::Readiness, services::ServiceCounter},
    policy::Policy,
    query_log::Progress,
    worker,
};

/// A view of the running gateway, for the admin routes and the control socket.
#[derive(Clone)]
pub struct Gateway {
    pub workers: worker::Handle,
    /// The configuration in force.
    pub config: watch::Receiver<Arc<Config>>,
    pub zones: watch::Receiver<ZoneReports>,
    /// What the workers were last given.
    pub policy: watch::Receiver<Arc<Policy>>,
    pub hidden_services: watch::Receiver<HiddenServiceNotes>,
    pub watches: watch::Receiver<WatchReports>,
    pub operator: Operator,
    pub services: ServiceCounter,
    pub query_log: watch::Receiver<Vec<Arc<Progress>>>,
    /// The soonest to expire comes first.
    pub certificates: watch::Receiver<Vec<CertificateExpiry>>,
    pub saved_answers: SavedAnswers,
    pub connections: Arc<ConnectionLimits>,
    pub table: watch::Receiver<TableStatus>,
    pub lifecycle: watch::Receiver<Lifecycle>,
    pub reloads: mpsc::Sender<ReloadRequest>,
}

pub type ReloadRequest = oneshot::Sender<Result<Vec<String>, String>>;

impl Gateway {
    /// Carries out an operator's command. An error says why nothing changed.
    pub async fn act(&self, action: Action, uid: u32) -> Result<Receipt, String> {
        let policy = Policy::clone(&self.policy.borrow());
        let (config, zones) = (self.config.borrow().clone(), self.zones.borrow().clone());
        self.operator
            .act(action, uid, &config, policy, &zones, &self.workers)
            .await
    }

    /// Reads the configuration again, and returns a warning for each kind of query that it now turns away. An error
    /// says why, and means that nothing changed.
    pub async fn reload(&self) -> Result<Vec<String>, String> {
        let (request, result) = oneshot::channel();
        // A refused request is dropped, which ends the wait below.
        let _ = self.reloads.send(request).await;
        result
            .await
            .unwrap_or_else(|_| Err("the gateway is stopping".into()))
    }
}

#[derive(Debug, Clone)]
pub struct Lifecycle {
    pub started: SystemTime,
    pub readiness: Readiness,
    /// The gateway has been ready, or has loaded saved answers.
    pub has_answers: bool,
    pub config_digest: String,
    /// Why a token or certificate file cannot be used as it is now.
    pub credentials_error: Option<String>,
    pub vips: Vec<VipStatus>,
    pub last_reload: Option<Reload>,
    pub reloads_succeeded: u64,
    pub reloads_failed: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Reload {
    #[serde(with = "humantime_serde")]
    pub at: SystemTime,
    /// Why it failed, if it did.
    pub error: Option<String>,
}
