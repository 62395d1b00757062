//! Compares the kernel's table with the one that is wanted, and mends the difference.
//!
//! The guard looks whenever nftables or the gateway's ability changes, and at least every [`POLL`]. Each look:
//!
//! 1. lists our table, and adds what its counters have gained to the status;
//! 2. brings the plan up to date, and chooses the standby table or the serving one;
//! 3. leaves a bypass alone, unless the bypass was there at the start and the gateway is now ready;
//! 4. lets a handover run its time;
//! 5. otherwise compares the listing with the one taken after the last install, and installs again if they differ.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::watch;
use tracing::{info, warn};

use super::{
    Ability, Expected, HANDOVER, Nft, NftError, NftTable, Surroundings, TableCounter, TableListing,
    TableMode, TablePlan, TableState, TableStatus, flows,
};
use crate::{config::Config, host::KernelChanges, throttle::LogThrottle};

/// Refreshes the counters, retries after a failure, and covers a missed notification.
const POLL: Duration = Duration::from_secs(2);
/// The least time between looks while failing, since a failed attempt may itself be announced as a change.
const FAILURE_PAUSE: Duration = Duration::from_millis(250);
/// Other tables may be huge and change all the time, so each reading is followed by this many times its length in rest.
const SURVEY_REST: u32 = 10;
const REPAIR_LINES_A_MINUTE: u32 = 10;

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

pub struct Guard {
    config: Arc<Config>,
    nft: Nft,
    surroundings: Surroundings,
    next_survey: Instant,
    plan: TablePlan,
    phase: TablePhase,
    /// The bypass that was there at the start. The gateway ends only this bypass, and leaves a later one alone.
    first_bypass: Option<Expected>,
    /// Whether the plan's standby table is wanted, rather than its serving table.
    is_on_standby: bool,
    /// The table has taken port 53 from whatever else would serve it.
    has_traffic: bool,
    /// How nft listed the wanted table just after it was installed.
    reference: Option<TableListing>,
    /// The kernel's counters at the last look. They restart with each replacement; the reported ones do not.
    counted: BTreeMap<String, TableCounter>,
    repair_lines: LogThrottle<REPAIR_LINES_A_MINUTE>,
    kernel_changes: KernelChanges,
    status: watch::Sender<TableStatus>,
}

impl Guard {
    pub fn new(config: &Arc<Config>, status: &watch::Sender<TableStatus>) -> Self {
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
            repair_lines: LogThrottle::new(),
            kernel_changes: KernelChanges::nftables(),
            status: status.clone(),
        }
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn follow(&mut self, config: Arc<Config>) {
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

    /// Returns when it is time for the next look.
    pub async fn wait(&self) {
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

    pub async fn look(&mut self, ability: Ability) {
        let error = match self.reconcile(ability).await {
            Ok(()) => None,
            // Someone else has replaced the table. The kernel announces that, so another look follows.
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
            status.state = state;
            status.error = error;
            true
        });
    }

    async fn reconcile(&mut self, ability: Ability) -> Result<(), NftError> {
        let found = self.nft.ours().await?;
        let found = found.as_ref();
        let old = Expected::from(found);
        let mode = found.map(TableListing::mode);
        if self.phase == TablePhase::Starting {
            self.has_traffic = found.is_some_and(TableListing::takes_traffic);
            self.first_bypass = Some(old);
        } else if let Some(found) = found {
            self.count(&found.counters);
        }
        if mode != Some(TableMode::Bypass) || self.first_bypass != Some(old) {
            self.first_bypass = None;
        }
        self.choose_table(ability).await?;

        let now = Instant::now();
        match (mode, self.phase) {
            (Some(TableMode::Bypass), _) => {
                if self.first_bypass.is_some() && ability == Ability::Backends {
                    return self.hand_over(old).await;
                }
                self.phase = TablePhase::Bypassed;
                return Ok(());
            }
            (Some(TableMode::Handover), TablePhase::HandingOver { until }) => {
                if now < until {
                    return Ok(());
                }
                return self.install_wanted(found).await;
            }
            // `dnsgate nft apply` is ending the bypass.
            (Some(TableMode::Handover), TablePhase::Bypassed) => {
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
        if self.repair_lines.allows(Instant::now()) {
            let repairs = self.status.borrow().repairs;
            warn!(
                repairs,
                "repaired the nftables table inet dnsgate, which {damage}"
            );
        }
        Ok(())
    }

    async fn install_wanted(&mut self, old: Option<&TableListing>) -> Result<(), NftError> {
        // A translated flow gets no replies once the handover's NAT rules are gone, so its client moves before that.
        let ends_handover = old.is_some_and(|old| old.mode() == TableMode::Handover);
        if ends_handover {
            flows::move_to_gateway(&self.config, &self.surroundings, old).await;
        }
        self.nft.install(self.wanted(), old.into()).await?;
        self.counted.clear();
        self.phase = TablePhase::Installed;
        // The reference comes first, since moving the clients may take a whole handover.
        let listed = match self.reference {
            Some(_) => Ok(()),
            None => self.take_reference().await,
        };
        if self.is_on_standby {
            if self.has_traffic {
                flows::move_off_gateway(&self.config).await;
            }
        } else if !ends_handover && self.phase != TablePhase::Bypassed {
            flows::move_to_gateway(&self.config, &self.surroundings, old).await;
        }
        listed?;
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
                Some(found) if found.mode() == TableMode::Bypass => {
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
        // A counter that went back has restarted.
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
