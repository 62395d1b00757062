//! Keeps the table installed while the gateway runs.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use tokio::{
    sync::{mpsc, oneshot, watch},
    task::JoinHandle,
};
use tracing::{info, warn};

use super::{
    Expected, HANDOVER, Listing, Mode, Nft, NftError, Plan, Table, TableCounter, TableState,
    TableStatus,
};
use crate::{config::Config, host::KernelChanges};

/// Refreshes the counters, retries after a failure, and covers a missed notification.
const POLL: Duration = Duration::from_secs(2);
/// How long a start or a reload waits for the table before it goes on without.
const TIME_LIMIT: Duration = Duration::from_secs(1);
/// The least time between looks while failing, since a failed attempt may itself be announced as a change.
const FAILURE_PAUSE: Duration = Duration::from_millis(250);
const REPAIR_LINES_A_MINUTE: u32 = 10;

/// Installs the table, puts it back when it vanishes or changes, and reports on it. DNS never depends on it.
pub struct Manager {
    /// What removes the table at the stop, while it is enabled.
    nft: parking_lot::Mutex<Option<Nft>>,
    orders: mpsc::UnboundedSender<Order>,
    status: watch::Receiver<TableStatus>,
    task: JoinHandle<()>,
}

struct Order {
    wanted: Option<Wanted>,
    done: oneshot::Sender<()>,
}

#[derive(PartialEq)]
struct Wanted {
    nft: Nft,
    plan: Plan,
    beside_local_nat: Plan,
}

impl Wanted {
    fn new(nft: Nft, config: &Config) -> Self {
        Self {
            nft,
            plan: Plan::new(config, false),
            beside_local_nat: Plan::new(config, true),
        }
    }
}

impl Manager {
    /// Call it once the listeners are bound: the table takes the traffic from any redirect, a bypass included.
    pub async fn start(config: &Config) -> Self {
        let (orders, inbox) = mpsc::unbounded_channel();
        let (reporter, status) = watch::channel(TableStatus::default());
        let task = tokio::spawn(keep(inbox, reporter));
        let manager = Self {
            nft: None.into(),
            orders,
            status,
            task,
        };
        manager.apply(config).await;
        manager
    }

    /// Follows a reload. A bypass stays in place.
    pub async fn apply(&self, config: &Config) {
        let nft = config.nftables.enabled.then(|| Nft::new(&config.nftables));
        self.nft.lock().clone_from(&nft);
        let (done, finished) = oneshot::channel();
        let _ = self.orders.send(Order {
            wanted: nft.map(|nft| Wanted::new(nft, config)),
            done,
        });
        let _ = tokio::time::timeout(TIME_LIMIT, finished).await;
    }

    pub fn status(&self) -> watch::Receiver<TableStatus> {
        self.status.clone()
    }

    /// Ends the repairs. A bypass stays even with `remove_table`, for it is what serves DNS from now on.
    pub async fn stop(self, remove_table: bool) {
        self.task.abort();
        let _ = self.task.await;
        if let Some(nft) = self.nft.into_inner().filter(|_| remove_table) {
            withdraw(&nft).await;
        }
    }
}

async fn withdraw(nft: &Nft) {
    let result = match nft.ours().await {
        Ok(None) => return,
        Ok(Some(listing)) if listing.mode() == Mode::Bypass => {
            return info!("leaving the nftables bypass in place");
        }
        Ok(Some(listing)) => nft.remove(Some(&listing).into()).await,
        Err(error) => Err(error),
    };
    match result {
        Ok(()) => info!("removed the nftables table inet dnsgate"),
        Err(error) => warn!("cannot remove the nftables table inet dnsgate: {error}"),
    }
}

async fn keep(mut inbox: mpsc::UnboundedReceiver<Order>, status: watch::Sender<TableStatus>) {
    let mut guard: Option<Guard> = None;
    loop {
        let change = async {
            match &guard {
                Some(guard) => guard.wait().await,
                None => std::future::pending().await,
            }
        };
        let order = tokio::select! {
            order = inbox.recv() => match order {
                Some(order) => Some(order),
                None => return,
            },
            () = change => None,
        };
        let (wanted, done) = order.map(|order| (order.wanted, order.done)).unzip();
        match (wanted, &mut guard) {
            (Some(Some(wanted)), Some(guard)) => guard.want(wanted),
            (Some(Some(wanted)), None) => guard = Some(Guard::new(wanted, status.clone())),
            (Some(None), Some(old)) => {
                withdraw(&old.wanted.nft).await;
                guard = None;
                status.send_modify(|status| {
                    (status.state, status.error) = (TableState::Disabled, None)
                });
            }
            (Some(None), None) | (None, _) => {}
        }
        if let Some(guard) = &mut guard {
            guard.look().await;
        }
        drop(done);
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// Nothing of this run's is installed yet, so a bypass is one that it takes over from.
    Starting,
    HandingOver {
        until: Instant,
    },
    Serving,
    /// The table differs for a known reason, so replacing it is no repair.
    Outdated,
    Bypassed,
}

struct Guard {
    wanted: Wanted,
    has_local_nat: bool,
    phase: Phase,
    /// How nft listed the serving table just after it was installed.
    reference: Option<Listing>,
    /// The kernel's counters at the last look. They restart with each replacement; the reported ones do not.
    counted: BTreeMap<String, TableCounter>,
    /// When the present minute of repair logging began, and the repairs in it.
    recent_repairs: (Instant, u32),
    kernel_changes: KernelChanges,
    status: watch::Sender<TableStatus>,
}

impl Guard {
    fn new(wanted: Wanted, status: watch::Sender<TableStatus>) -> Self {
        Self {
            wanted,
            has_local_nat: false,
            phase: Phase::Starting,
            reference: None,
            counted: BTreeMap::new(),
            recent_repairs: (Instant::now(), 0),
            kernel_changes: KernelChanges::nftables(),
            status,
        }
    }

    fn want(&mut self, wanted: Wanted) {
        if wanted != self.wanted {
            (self.wanted, self.reference) = (wanted, None);
            if self.phase == Phase::Serving {
                self.phase = Phase::Outdated;
            }
        }
    }

    fn plan(&self) -> &Plan {
        if self.has_local_nat {
            &self.wanted.beside_local_nat
        } else {
            &self.wanted.plan
        }
    }

    async fn wait(&self) {
        let failed = self.status.borrow().state == TableState::Failed;
        let poll = match self.phase {
            Phase::HandingOver { until } if !failed => {
                until.saturating_duration_since(Instant::now())
            }
            _ => POLL,
        };
        if failed {
            tokio::time::sleep(FAILURE_PAUSE).await;
        }
        self.kernel_changes.wait(poll).await;
    }

    async fn look(&mut self) {
        let error = match self.reconcile().await {
            // The kernel has announced that change too.
            Err(NftError::Overtaken) => return,
            result => result.err().map(|error| error.to_string()),
        };
        let state = match self.phase {
            _ if error.is_some() => TableState::Failed,
            Phase::Bypassed => TableState::Bypassed,
            _ => TableState::Installed,
        };
        self.status.send_if_modified(|status| {
            if (status.state, &status.error) == (state, &error) {
                return false;
            }
            match &error {
                Some(error) => warn!("cannot keep the nftables table inet dnsgate, and DNS goes on without: {error}"),
                None if state == TableState::Bypassed => {
                    warn!("an nftables bypass sends DNS straight to Consul; `dnsgate nft apply` ends it");
                }
                None => info!("installed the nftables table inet dnsgate"),
            }
            (status.state, status.error) = (state, error);
            true
        });
    }

    async fn reconcile(&mut self) -> Result<(), NftError> {
        let found = self.wanted.nft.ours().await?;
        let plans_differ = self.wanted.plan != self.wanted.beside_local_nat;
        if plans_differ && self.has_local_nat != self.wanted.nft.has_local_nat().await {
            (self.has_local_nat, self.reference) = (!self.has_local_nat, None);
        }
        let (old, now) = (Expected::from(found.as_ref()), Instant::now());
        if self.phase == Phase::Starting {
            if self.wanted.nft.needs_handover(found.as_ref()).await {
                self.install(old, |plan| &plan.handover).await?;
                self.phase = Phase::HandingOver {
                    until: Instant::now() + HANDOVER,
                };
                return Ok(());
            }
            return self.serve(old).await;
        }
        let Some(found) = found else {
            return self.restore(old, "had vanished").await;
        };
        self.count(&found.counters);
        match (found.mode(), self.phase) {
            (Mode::Bypass, _) => self.phase = Phase::Bypassed,
            (Mode::Handover, Phase::HandingOver { until }) if now < until => {}
            // `dnsgate nft apply` is ending the bypass.
            (Mode::Handover, Phase::Bypassed) => {
                self.phase = Phase::HandingOver {
                    until: now + HANDOVER,
                }
            }
            _ => match &self.reference {
                Some(reference) if reference.objects == found.objects => {
                    self.phase = Phase::Serving
                }
                Some(reference)
                    if found.objects.is_empty() || reference.version == found.version =>
                {
                    return self.restore(old, "had been changed").await;
                }
                _ => {
                    self.reference = None;
                    return self.serve(old).await;
                }
            },
        }
        Ok(())
    }

    async fn restore(&mut self, old: Expected, what_happened: &str) -> Result<(), NftError> {
        let is_repair = match self.phase {
            Phase::Serving => true,
            Phase::HandingOver { until } => Instant::now() < until,
            Phase::Starting | Phase::Outdated | Phase::Bypassed => false,
        };
        self.serve(old).await?;
        if is_repair {
            self.status.send_modify(|status| status.repairs += 1);
            let (since, count) = &mut self.recent_repairs;
            if since.elapsed() > Duration::from_secs(60) {
                (*since, *count) = (Instant::now(), 0);
            }
            *count += 1;
            if *count <= REPAIR_LINES_A_MINUTE {
                let repairs = self.status.borrow().repairs;
                warn!(
                    repairs,
                    "repaired the nftables table inet dnsgate, which {what_happened}"
                );
            }
        }
        Ok(())
    }

    async fn serve(&mut self, old: Expected) -> Result<(), NftError> {
        self.install(old, |plan| &plan.serving).await?;
        self.phase = Phase::Serving;
        // Someone may edit the table between these two steps, and their edit must not become the reference.
        for _ in 0..3 {
            if self.reference.is_some() {
                return Ok(());
            }
            match self.wanted.nft.ours().await? {
                Some(found) if found.mode() == Mode::Bypass => {
                    self.phase = Phase::Bypassed;
                    return Ok(());
                }
                Some(found) if found.has_outline_of(&self.plan().serving) => {
                    self.count(&found.counters);
                    self.reference = Some(found);
                    return Ok(());
                }
                found => {
                    self.install(found.as_ref().into(), |plan| &plan.serving)
                        .await?
                }
            }
        }
        Err(NftError::Failed(
            "the table does not list as it was installed; see `nft list table inet dnsgate`".into(),
        ))
    }

    async fn install(
        &mut self,
        old: Expected,
        choose: fn(&Plan) -> &Table,
    ) -> Result<(), NftError> {
        self.wanted.nft.install(choose(self.plan()), old).await?;
        self.counted.clear();
        Ok(())
    }

    fn count(&mut self, counters: &BTreeMap<String, TableCounter>) {
        // Names that an edit brought in must not become metric labels.
        let known = self.wanted.plan.serving.counters();
        let ours = counters
            .iter()
            .filter(|(name, _)| known.contains(name.as_str()) || *name == "bypassed");
        let growth = |now: u64, before: u64| now.checked_sub(before).unwrap_or(now);
        self.status.send_modify(|status| {
            for (name, now) in ours {
                let before = self.counted.get(name).copied().unwrap_or_default();
                let total = status.counters.entry(name.clone()).or_default();
                total.packets = total
                    .packets
                    .saturating_add(growth(now.packets, before.packets));
                total.bytes = total.bytes.saturating_add(growth(now.bytes, before.bytes));
            }
        });
        self.counted.clone_from(counters);
    }
}
