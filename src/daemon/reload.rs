//! The order of a reload, and of taking up a replaced token or certificate.
//!
//! A reload is *prepared* on another thread, while the daemon's loop goes on. The loop then *applies* it: first every
//! step that can fail, and only then the steps that change something.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Context, bail};
use sd_notify::NotifyState;
use tokio::{
    task::{JoinError, JoinSet},
    time::Instant,
};
use tracing::{error, info, warn};

use super::{Daemon, wait_for_backends};
use crate::{
    config::Config,
    control::{
        Reload, ReloadRequest,
        config_files::ConfigFiles,
        credential_files::{CredentialFiles, CredentialReading},
        reload, worker_policy,
    },
    encrypted::Credentials,
    policy::Policy,
    sys::systemd,
};

/// How long a reload's new backends count as usable while they are resolved and probed.
const RELOAD_GRACE: Duration = Duration::from_secs(3);

/// A configuration with its files read and its tables built, which can take seconds.
pub(super) struct Prepared {
    pub config: Arc<Config>,
    /// The policy, less the backends and the overrides.
    pub settings: Policy,
    pub credentials: CredentialReading,
    pub digest: String,
    pub warnings: Vec<String>,
    /// What a reload reads. The demo has none.
    pub files: Option<ConfigFiles>,
}

impl Prepared {
    pub fn new(config: Config, files: Option<ConfigFiles>) -> anyhow::Result<Self> {
        Ok(Self {
            digest: config.digest(),
            settings: worker_policy::build(&config, &[]),
            credentials: CredentialReading::new(&config)?,
            warnings: config.warnings(),
            config: Arc::new(config),
            files,
        })
    }
}

impl Daemon {
    pub(super) fn begin_reload(&mut self, request: Option<ReloadRequest>) {
        // Dropping the request tells its command that the gateway is stopping.
        if self.drain_ends.is_some() {
            return;
        }
        let mut states = vec![NotifyState::Reloading];
        states.extend(NotifyState::monotonic_usec_now());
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

    pub(super) async fn finish_reload(
        &mut self,
        prepared: Result<anyhow::Result<Prepared>, JoinError>,
    ) {
        let request = self.reload_request.take();
        if self.drain_ends.is_some() {
            return;
        }
        let result = match prepared {
            Ok(Ok(prepared)) => self.apply(prepared).await,
            Ok(Err(error)) => Err(error),
            Err(error) => Err(error.into()),
        };
        let result = result.map_err(|error| format!("{error:#}"));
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
            match result {
                Ok(_) => lifecycle.reloads_succeeded += 1,
                Err(_) => lifecycle.reloads_failed += 1,
            }
        });
        systemd::notify(&[NotifyState::Ready]);
        if let Some(request) = request {
            // The command may have stopped waiting.
            let _ = request.send(result);
        }
    }

    /// Returns a warning for each kind of query that is now turned away. An error means that nothing changed.
    async fn apply(&mut self, prepared: Prepared) -> anyhow::Result<Vec<String>> {
        let (config, credentials) = (prepared.config, prepared.credentials);
        if let Some(fault) = credentials.fault() {
            bail!(fault);
        }
        let running = self.config.borrow().clone();
        self.query_log.check(&running, &config).await?;
        let local = self.addresses.borrow().clone();
        let change = self.listening.prepare(&config.server, &local).await?;

        // Nothing below can fail.
        for warning in &prepared.warnings {
            warn!("{warning}");
        }
        let answered = self.gateway.workers.answered().await;
        let earlier_policy = self.policy.borrow().clone();
        self.monitor.apply(credentials.health);
        wait_for_backends(&self.gateway.zones).await;
        self.gateway
            .services
            .configure(&config, &self.gateway.workers)
            .await;
        self.query_log.apply(&config).await;
        self.settings = prepared.settings;
        self.config.send_replace(config.clone());
        self.gateway.connections.apply(&config);
        self.apply_certificate(&config, credentials.encrypted);
        self.files = prepared.files;
        self.lacks_credentials = false;
        self.follow_credentials(credentials.files);
        self.lifecycle.send_modify(|lifecycle| {
            lifecycle.config_digest = prepared.digest;
            lifecycle.credentials_error = None;
        });
        self.grace_ends = if self.lifecycle.borrow().readiness.ready {
            Some(Instant::now() + RELOAD_GRACE)
        } else {
            None
        };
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

    fn apply_certificate(&self, config: &Config, certificate: anyhow::Result<Option<Credentials>>) {
        if let (Some(listeners), Ok(Some(certificate))) = (&self.encrypted, certificate) {
            listeners.apply(config, certificate);
        }
    }

    pub(super) async fn save_files(&self) {
        let state_dir = self.config.borrow().server.state_dir.clone();
        if let Some(files) = &self.files {
            files.save(&state_dir).await;
        }
    }

    pub(super) fn follow_credentials(&mut self, files: CredentialFiles) {
        self.renewal = JoinSet::new();
        self.renewal
            .spawn(files.read_when_replaced(self.config.borrow().clone()));
    }

    /// If a new token or certificate cannot be used, the earlier one stays in use.
    pub(super) async fn renew_credentials(&mut self, reading: anyhow::Result<CredentialReading>) {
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
        self.apply_certificate(&config, reading.encrypted);
        self.follow_credentials(reading.files);
        self.lifecycle
            .send_modify(|lifecycle| lifecycle.credentials_error = fault);
        // Wakes the task that reads the certificates' dates.
        self.config.send_replace(config);
        self.publish().await;
    }
}
