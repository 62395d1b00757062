//! What an operator changes by command: drains, overrides and the log level. Each change is logged and saved.

mod action;
mod drain;
mod interventions;
mod overrides;
mod spellings;

use std::{
    path::Path,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use parking_lot::Mutex;
use tokio::{
    sync::watch,
    task::spawn_blocking,
    time::{sleep, timeout},
};
use tracing::{info, warn};

pub use self::{
    action::{Action, Receipt, parse_duration, parse_ttl},
    drain::{BackendChoice, with_node},
    interventions::{Drain, Interventions, LevelChange, Term},
    overrides::Override,
};
use super::{health::ZoneReport, logging::AUDIT};
use crate::{config::Config, host::StateFile, policy::Policy, worker::Handle};

const FILE_VERSION: u32 = 1;
/// How long a command waits for the disk. The change is in force meanwhile.
const SAVE_WAIT: Duration = Duration::from_secs(5);
/// Ends are times of day, and a timer does not notice when the clock is set or the VM was suspended.
const CLOCK_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// How long a drain waits for the backend's last answers. A healthy Consul needs milliseconds.
const LAST_ANSWERS_WAIT: Duration = Duration::from_secs(2);
const LAST_ANSWERS_POLL: Duration = Duration::from_millis(10);

#[derive(Clone)]
pub struct Operator {
    wanted: watch::Sender<Arc<Interventions>>,
    /// The revision that the workers have been given.
    applied: watch::Sender<u64>,
    /// Held while the file is written, so that an older state never replaces a newer.
    saving: Arc<Mutex<()>>,
}

fn state_file(state_dir: &Path) -> StateFile {
    StateFile::new(
        state_dir,
        "interventions.json",
        "list of drains and overrides",
        FILE_VERSION,
    )
}

impl Operator {
    /// Takes up the drains and overrides that an earlier process saved.
    pub async fn load(config: &Config) -> Self {
        let file = state_file(&config.server.state_dir);
        let saved = spawn_blocking(move || file.load_json())
            .await
            .unwrap_or_default();
        let mut interventions = Interventions::restored(saved.unwrap_or_default());
        log_ends(interventions.end_due(SystemTime::now()));
        for line in interventions.describe() {
            info!(target: AUDIT, "still in force: {line}");
        }
        let wanted = watch::Sender::new(Arc::new(interventions));
        Self {
            wanted,
            applied: watch::Sender::default(),
            saving: Arc::default(),
        }
    }

    pub fn in_force(&self) -> Arc<Interventions> {
        self.wanted.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<Arc<Interventions>> {
        self.wanted.subscribe()
    }

    /// Says that the workers follow these interventions, so that the commands that made them can return.
    pub fn confirm(&self, interventions: &Interventions) {
        self.applied.send_replace(interventions.revision());
    }

    /// Returns once the change is in force and saved. An error says why nothing changed.
    pub async fn act(
        &self,
        action: Action,
        uid: u32,
        config: &Config,
        mut policy: Policy,
        zones: &[ZoneReport],
        workers: &Handle,
    ) -> Result<Receipt, String> {
        policy.fixed.clear_overrides();
        if let Action::SetOverride { name, .. } = &action {
            spellings::learn_datacenter(name, &mut policy).await;
        }
        let before = self.in_force();
        let (after, mut receipt) =
            action.apply(&before, uid, SystemTime::now(), config, &policy, zones)?;
        let after = Arc::new(after);
        self.wanted.send_replace(after.clone());
        receipt.log(uid);

        let mut applied = self.applied.subscribe();
        let in_force = async {
            let _ = applied
                .wait_for(|&applied| applied >= after.revision())
                .await;
        };
        let saving = async {
            if action.is_saved() {
                self.save(&config.server.state_dir).await
            } else {
                Ok(())
            }
        };
        if let ((), Err(error)) = tokio::join!(in_force, saving) {
            receipt.warnings.push(format!(
                "the change is in force, but a restart may undo it: {error}"
            ));
        }
        if matches!(action, Action::Drain { .. }) && receipt.warnings.is_empty() {
            wait_for_last_answers(&after, workers).await;
        }
        if let Action::SetOverride { name, .. } = action
            && let Some(store) = workers.store().await
        {
            let policy = after.applied_to(policy);
            let uncovered = spawn_blocking(move || spellings::uncovered(&name, &policy, &store));
            receipt.warnings.extend(uncovered.await.unwrap_or_default());
        }
        Ok(receipt)
    }

    /// Ends each change when its time is up, and keeps the file in `server.state_dir` if a reload moves that.
    pub async fn run(self, mut config: watch::Receiver<Arc<Config>>) {
        let mut changes = self.subscribe();
        let mut saved_in = config.borrow().server.state_dir.clone();
        loop {
            let next_end = changes.borrow_and_update().next_end();
            tokio::select! {
                () = sleep_towards(next_end) => {}
                _ = changes.changed() => {}
                Ok(()) = config.changed() => {}
            }
            let (now, state_dir) = (SystemTime::now(), config.borrow().server.state_dir.clone());
            let is_due = self.in_force().next_end().is_some_and(|end| end <= now);
            if is_due {
                self.wanted.send_modify(|interventions| {
                    log_ends(Arc::make_mut(interventions).end_due(now))
                });
            }
            if is_due || state_dir != saved_in {
                // The error has been logged, and an entry whose time is up is dropped at the next start too.
                let _ = self.save(&state_dir).await;
                saved_in = state_dir;
            }
        }
    }

    async fn save(&self, state_dir: &Path) -> Result<(), String> {
        let (file, operator) = (state_file(state_dir), self.clone());
        let writing = spawn_blocking(move || {
            let _saving = operator.saving.lock();
            match operator.in_force().to_saved() {
                Some(saved) => file.write_json(&saved),
                None => file.remove(),
            }
        });
        let result = match timeout(SAVE_WAIT, writing).await {
            Ok(Ok(result)) => result.map_err(|error| format!("{error:#}")),
            _ => Err(format!(
                "the disk of {} has not answered for {SAVE_WAIT:?}",
                state_dir.display()
            )),
        };
        if let Err(error) = &result {
            warn!("{error}");
        }
        result
    }
}

/// Sleeps until `end`, or until the clock should be read again.
async fn sleep_towards(end: Option<SystemTime>) {
    let Some(end) = end else {
        return std::future::pending().await;
    };
    let remaining = end.duration_since(SystemTime::now()).unwrap_or_default();
    sleep(remaining.min(CLOCK_CHECK_INTERVAL)).await;
}

fn log_ends(ended: Vec<String>) {
    for line in ended {
        info!(target: AUDIT, "its time is up: {line}");
    }
}

/// Waits for the drained backends' outstanding answers, so that a backend can be stopped
/// the moment that `backend drain` returns.
async fn wait_for_last_answers(interventions: &Interventions, workers: &Handle) {
    let deadline = Instant::now() + LAST_ANSWERS_WAIT;
    while let Some(stats) = workers.stats().await {
        let mut backends = stats.zones.values().flat_map(|zone| &zone.backends);
        let busy = backends.any(|(&address, backend)| {
            interventions.is_drained(address) && backend.counters.outstanding > 0
        });
        if !busy || Instant::now() >= deadline {
            return;
        }
        sleep(LAST_ANSWERS_POLL).await;
    }
}
