//! Keeps the table installed while the gateway runs.
//!
//! Whatever served port 53 before, be it another table's redirect or a bypass, keeps the traffic until the gateway can
//! answer, and gets it back at a stop. Both changes go by way of a table that lets the exchanges under way finish.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};
use tokio::{
    sync::{mpsc, oneshot, watch},
    task::JoinHandle,
};
use tracing::{info, warn};

use super::{
    Expected, HANDOVER, Mode, Nft, NftError, NftTable, Surroundings, TableCounter, TableListing,
    TablePlan, flows,
};
use crate::{
    config::{Config, NftablesConfig},
    host::KernelChanges,
    sys::systemd,
};

/// Refreshes the counters, retries after a failure, and covers a missed notification.
const POLL: Duration = Duration::from_secs(2);
/// How long a start or a reload waits for the table before it goes on without.
const TIME_LIMIT: Duration = Duration::from_secs(1);
/// The least time between looks while failing, since a failed attempt may itself be announced as a change.
const FAILURE_PAUSE: Duration = Duration::from_millis(250);
/// Other tables may be huge and change all the time, so each reading is followed by this many times its length in rest.
const SURVEY_REST: u32 = 10;
const REPAIR_LINES_A_MINUTE: u32 = 10;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct TableStatus {
    pub state: TableState,
    /// Why the table could not be installed, with the remedy.
    pub error: Option<String>,
    /// Times the table was put back after it vanished or changed.
    pub repairs: u64,
    /// The table's named counters.
    pub counters: BTreeMap<String, TableCounter>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TableState {
    #[default]
    Disabled,
    Installed,
    /// Port 53 goes straight to Consul.
    Bypassed,
    Failed,
}

/// What the gateway has to answer with.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ability {
    Nothing,
    /// Enough to keep the traffic, but not to take it from something that may do better.
    LastGoodAnswers,
    Backends,
}

/// Installs the table, puts it back when it vanishes or changes, and reports on it. DNS never depends on it.
pub struct Manager {
    config: Arc<Config>,
    orders: mpsc::UnboundedSender<Order>,
    ability: watch::Sender<Ability>,
    status: watch::Receiver<TableStatus>,
    task: JoinHandle<()>,
}

struct Order {
    config: Arc<Config>,
    /// Dropped once the traffic goes where the configuration wants it.
    done: oneshot::Sender<()>,
}

impl Manager {
    /// Call it once the listeners are bound.
    pub async fn start(config: &Arc<Config>, ability: Ability) -> Self {
        let (orders, inbox) = mpsc::unbounded_channel();
        let (reporter, status) = watch::channel(TableStatus::default());
        let ability = watch::Sender::new(ability);
        let mut manager = Self {
            task: tokio::spawn(keep(inbox, ability.subscribe(), reporter)),
            config: config.clone(),
            orders,
            ability,
            status,
        };
        manager.apply(config).await;
        manager
    }

    /// Follows a reload. A bypass stays in place.
    pub async fn apply(&mut self, config: &Arc<Config>) {
        self.config = config.clone();
        let config = config.clone();
        let (done, finished) = oneshot::channel();
        let _ = self.orders.send(Order { config, done });
        let _ = tokio::time::timeout(TIME_LIMIT, finished).await;
    }

    /// Says whether the gateway has the backends to be ready.
    pub fn set_ready(&self, is_ready: bool) {
        self.ability.send_if_modified(|ability| {
            let before = *ability;
            if is_ready {
                *ability = Ability::Backends;
            } else if before == Ability::Backends {
                *ability = Ability::LastGoodAnswers;
            }
            *ability != before
        });
    }

    pub fn status(&self) -> watch::Receiver<TableStatus> {
        self.status.clone()
    }

    /// Ends the repairs. A bypass stays even with `remove_table`, for it is what serves DNS from now on.
    pub async fn stop(self, remove_table: bool) {
        self.task.abort();
        let _ = self.task.await;
        // A reload that turned the table off may not have finished with it.
        let has_table = self.status.borrow().state != TableState::Disabled;
        if remove_table && (self.config.nftables.enabled || has_table) {
            withdraw(&self.config, None).await;
        }
    }
}

/// For a service that cannot start. The last process left its table for this one, and no stop will remove it now.
pub async fn remove_abandoned_table(settings: &NftablesConfig) {
    // Started by hand, this process may be a second gateway, beside the one that owns the table.
    if !systemd::is_service() {
        return;
    }
    let nft = Nft::new(settings);
    if let Ok(Some(found)) = nft.ours().await
        && found.mode() != Mode::Bypass
    {
        log_removal(nft.remove(Some(&found).into()).await);
    }
}

/// Removes the table, unless it is a bypass. `done` is dropped as soon as the table takes no more traffic.
async fn withdraw(config: &Config, done: Option<oneshot::Sender<()>>) {
    let nft = Nft::new(&config.nftables);
    let mut found = nft.ours().await;
    if let Ok(Some(table)) = &found
        && table.takes_traffic()
        && let Ok(surroundings) = Surroundings::read(&nft, config).await
        && surroundings.has_other_server
    {
        let leaving = TablePlan::new(config, &surroundings).leaving;
        if nft.install(&leaving, Some(table).into()).await.is_ok() {
            drop(done);
            tokio::join!(
                flows::move_off_gateway(config),
                tokio::time::sleep(HANDOVER)
            );
        }
        found = nft.ours().await;
    }
    match found {
        Ok(None) => {}
        Ok(Some(table)) if table.mode() == Mode::Bypass => {
            info!("leaving the nftables bypass in place");
        }
        Ok(Some(table)) => log_removal(nft.remove(Some(&table).into()).await),
        Err(error) => log_removal(Err(error)),
    }
}

fn log_removal(result: Result<(), NftError>) {
    match result {
        Ok(()) => info!("removed the nftables table inet dnsgate"),
        Err(error) => warn!("cannot remove the nftables table inet dnsgate: {error}"),
    }
}

async fn keep(
    mut inbox: mpsc::UnboundedReceiver<Order>,
    mut ability: watch::Receiver<Ability>,
    status: watch::Sender<TableStatus>,
) {
    let mut next = inbox.recv().await;
    let mut guard: Option<Guard> = None;
    // A restart keeps the table, even if the new configuration turns it off.
    if systemd::is_service()
        && let Some(order) = next.take_if(|order| !order.config.nftables.enabled)
        && let Ok(Some(_)) = Nft::new(&order.config.nftables).ours().await
    {
        withdraw(&order.config, Some(order.done)).await;
    }
    loop {
        let mut done = None;
        match (next.take(), &mut guard) {
            (Some(order), _) if order.config.nftables.enabled => {
                let guard = guard.get_or_insert_with(|| Guard::new(&order.config, &status));
                guard.follow(order.config);
                done = Some(order.done);
            }
            (Some(order), Some(old)) => {
                withdraw(&old.config, Some(order.done)).await;
                guard = None;
                status.send_modify(|status| {
                    (status.state, status.error) = (TableState::Disabled, None)
                });
            }
            _ => {}
        }
        if let Some(guard) = &mut guard {
            let ability = *ability.borrow_and_update();
            guard.look(ability).await;
        }
        drop(done);

        let change = async {
            match &guard {
                Some(guard) => guard.wait().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            order = inbox.recv() => match order {
                Some(order) => next = Some(order),
                None => return,
            },
            Ok(()) = ability.changed() => {}
            () = change => {}
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum TablePhase {
    /// Nothing of this run's is installed yet.
    Starting,
    HandingOver {
        until: Instant,
    },
    Installed,
    Bypassed,
}

struct Guard {
    config: Arc<Config>,
    nft: Nft,
    surroundings: Surroundings,
    next_survey: Instant,
    plan: TablePlan,
    phase: TablePhase,
    /// The bypass that was there at the start. The gateway ends that one, and leaves any later one alone.
    first_bypass: Option<Expected>,
    /// The plan's standby table is the one wanted, and not its serving one.
    is_on_standby: bool,
    /// The table has taken port 53 from whatever else would serve it.
    has_traffic: bool,
    /// How nft listed the wanted table just after it was installed.
    reference: Option<TableListing>,
    /// The kernel's counters at the last look. They restart with each replacement; the reported ones do not.
    counted: BTreeMap<String, TableCounter>,
    /// When the present minute of logging repairs began.
    minute_began: Instant,
    repairs_this_minute: u32,
    kernel_changes: KernelChanges,
    status: watch::Sender<TableStatus>,
}

impl Guard {
    fn new(config: &Arc<Config>, status: &watch::Sender<TableStatus>) -> Self {
        Self {
            config: config.clone(),
            nft: Nft::new(&config.nftables),
            surroundings: Surroundings::default(),
            next_survey: Instant::now(),
            plan: TablePlan::default(),
            phase: TablePhase::Starting,
            first_bypass: None,
            is_on_standby: false,
            has_traffic: false,
            reference: None,
            counted: BTreeMap::new(),
            minute_began: Instant::now(),
            repairs_this_minute: 0,
            kernel_changes: KernelChanges::nftables(),
            status: status.clone(),
        }
    }

    fn follow(&mut self, config: Arc<Config>) {
        self.nft = Nft::new(&config.nftables);
        self.config = config;
        self.next_survey = Instant::now();
    }

    fn wanted(&self) -> &NftTable {
        if self.is_on_standby {
            &self.plan.standby
        } else {
            &self.plan.serving
        }
    }

    async fn wait(&self) {
        let failed = self.status.borrow().state == TableState::Failed;
        let poll = match self.phase {
            TablePhase::HandingOver { until } if !failed => {
                until.saturating_duration_since(Instant::now())
            }
            _ => POLL,
        };
        if failed {
            tokio::time::sleep(FAILURE_PAUSE).await;
        }
        self.kernel_changes.wait(poll).await;
    }

    async fn look(&mut self, ability: Ability) {
        let error = match self.reconcile(ability).await {
            Ok(()) => None,
            // The kernel has announced that change too.
            Err(NftError::Overtaken) => return,
            Err(error) => Some(error.to_string()),
        };
        let state = match self.phase {
            _ if error.is_some() => TableState::Failed,
            TablePhase::Bypassed => TableState::Bypassed,
            _ => TableState::Installed,
        };
        self.status.send_if_modified(|status| {
            if status.state == state && status.error == error {
                return false;
            }
            match &error {
                Some(error) => warn!("cannot keep the nftables table inet dnsgate, and DNS goes on without: {error}"),
                None if state != TableState::Bypassed => info!("installed the nftables table inet dnsgate"),
                None if self.first_bypass.is_some() => {
                    warn!("an nftables bypass sends DNS straight to Consul, until the gateway is ready");
                }
                None => warn!("an nftables bypass sends DNS straight to Consul; `dnsgate nft apply` ends it"),
            }
            (status.state, status.error) = (state, error);
            true
        });
    }

    async fn reconcile(&mut self, ability: Ability) -> Result<(), NftError> {
        let found = self.nft.ours().await?;
        let found = found.as_ref();
        let (old, mode) = (Expected::from(found), found.map(TableListing::mode));
        if self.phase == TablePhase::Starting {
            self.has_traffic = found.is_some_and(TableListing::takes_traffic);
            self.first_bypass = Some(old);
        } else if let Some(found) = found {
            self.count(&found.counters);
        }
        if mode != Some(Mode::Bypass) || self.first_bypass != Some(old) {
            self.first_bypass = None;
        }
        self.choose_table(ability).await?;

        let now = Instant::now();
        match (mode, self.phase) {
            (Some(Mode::Bypass), _) => {
                if self.first_bypass.is_some() && ability == Ability::Backends {
                    return self.hand_over(old).await;
                }
                self.phase = TablePhase::Bypassed;
                return Ok(());
            }
            (Some(Mode::Handover), TablePhase::HandingOver { until }) => {
                if now < until {
                    return Ok(());
                }
                return self.install_wanted(found).await;
            }
            // `dnsgate nft apply` is ending the bypass.
            (Some(Mode::Handover), TablePhase::Bypassed) => {
                self.phase = TablePhase::HandingOver {
                    until: now + HANDOVER,
                };
                return Ok(());
            }
            _ => {}
        }

        match (found, &self.reference) {
            (None, _) if self.phase != TablePhase::Starting => {
                self.repair(None, "had vanished").await
            }
            (Some(found), Some(reference)) if found.objects == reference.objects => {
                self.phase = TablePhase::Installed;
                Ok(())
            }
            // A new version of nft may list the same table in other words.
            (Some(found), Some(reference))
                if found.objects.is_empty() || found.version == reference.version =>
            {
                self.repair(Some(found), "had been changed").await
            }
            _ => {
                self.reference = None;
                if !self.is_on_standby && self.plan.needs_handover(found) {
                    return self.hand_over(old).await;
                }
                self.install_wanted(found).await
            }
        }
    }

    /// Brings the plan up to date, and chooses between its standby table and its serving one.
    async fn choose_table(&mut self, ability: Ability) -> Result<(), NftError> {
        let wanted_before = self.wanted().clone();
        let began = Instant::now();
        if began >= self.next_survey {
            self.surroundings = Surroundings::read(&self.nft, &self.config).await?;
            self.next_survey = Instant::now() + began.elapsed() * SURVEY_REST;
            self.plan = TablePlan::new(&self.config, &self.surroundings);
        }
        let can_answer = match ability {
            Ability::Nothing => false,
            Ability::LastGoodAnswers => self.has_traffic,
            Ability::Backends => true,
        };
        let is_on_standby = !can_answer && self.surroundings.has_other_server;
        if is_on_standby && !self.is_on_standby {
            info!("port 53 stays with what serves it now, until the gateway is ready");
        }
        self.is_on_standby = is_on_standby;
        // A needless replacement would empty the set of tracked clients.
        if *self.wanted() != wanted_before {
            self.reference = None;
        }
        Ok(())
    }

    async fn hand_over(&mut self, old: Expected) -> Result<(), NftError> {
        self.nft.install(&self.plan.handover, old).await?;
        self.counted.clear();
        self.has_traffic = true;
        self.phase = TablePhase::HandingOver {
            until: Instant::now() + HANDOVER,
        };
        Ok(())
    }

    async fn repair(&mut self, found: Option<&TableListing>, damage: &str) -> Result<(), NftError> {
        let was_bypassed = self.phase == TablePhase::Bypassed;
        self.install_wanted(found).await?;
        if was_bypassed {
            return Ok(());
        }
        self.status.send_modify(|status| status.repairs += 1);
        if self.minute_began.elapsed() > Duration::from_secs(60) {
            (self.minute_began, self.repairs_this_minute) = (Instant::now(), 0);
        }
        self.repairs_this_minute += 1;
        if self.repairs_this_minute <= REPAIR_LINES_A_MINUTE {
            let repairs = self.status.borrow().repairs;
            warn!(
                repairs,
                "repaired the nftables table inet dnsgate, which {damage}"
            );
        }
        Ok(())
    }

    async fn install_wanted(&mut self, old: Option<&TableListing>) -> Result<(), NftError> {
        self.nft.install(self.wanted(), old.into()).await?;
        self.counted.clear();
        self.phase = TablePhase::Installed;
        if !self.is_on_standby {
            flows::follow_serving_table(&self.config, &self.surroundings, old).await;
        } else if self.has_traffic {
            flows::move_off_gateway(&self.config).await;
        }
        if self.reference.is_none() {
            self.take_reference().await?;
        }
        self.has_traffic = self
            .reference
            .as_ref()
            .is_some_and(TableListing::takes_traffic);
        Ok(())
    }

    /// Someone may edit the table as soon as it is installed, and their edit must not become the reference.
    async fn take_reference(&mut self) -> Result<(), NftError> {
        for _ in 0..3 {
            match self.nft.ours().await? {
                Some(found) if found.mode() == Mode::Bypass => {
                    self.phase = TablePhase::Bypassed;
                    return Ok(());
                }
                Some(found) if found.has_outline_of(self.wanted()) => {
                    self.count(&found.counters);
                    self.reference = Some(found);
                    return Ok(());
                }
                edited => {
                    let edited = edited.as_ref().into();
                    self.nft.install(self.wanted(), edited).await?;
                }
            }
        }
        Err(NftError::Failed(
            "the table does not list as it was installed; see `nft list table inet dnsgate`".into(),
        ))
    }

    fn count(&mut self, counters: &BTreeMap<String, TableCounter>) {
        let known = self.plan.serving.counters();
        let growth = |now: u64, before: u64| now.checked_sub(before).unwrap_or(now);
        self.status.send_modify(|status| {
            for (name, now) in counters {
                // Names that an edit brought in must not become metric labels.
                if !known.contains(name.as_str()) && name != "bypassed" {
                    continue;
                }
                let before = self.counted.get(name).copied().unwrap_or_default();
                let total = status.counters.entry(name.clone()).or_default();
                let packets = growth(now.packets, before.packets);
                total.packets = total.packets.saturating_add(packets);
                total.bytes = total.bytes.saturating_add(growth(now.bytes, before.bytes));
            }
        });
        self.counted.clone_from(counters);
    }
}
