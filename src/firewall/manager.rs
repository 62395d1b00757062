//! Keeps the table installed while the gateway runs.
//!
//! Whatever served port 53 before, be it another table's redirect or a bypass, keeps the traffic until the gateway can
//! answer, and gets it back at a stop. Both changes go by way of a table that lets the exchanges under way finish.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::{
    sync::{mpsc, oneshot, watch},
    task::JoinHandle,
};
use tracing::{info, warn};

use super::{
    HANDOVER, Nft, NftError, Surroundings, TableCounter, TableMode, TablePlan, flows, guard::Guard,
};
use crate::{
    config::{Config, NftablesConfig},
    sys::systemd,
};

/// How long a start or a reload waits for the table before it goes on without.
const TIME_LIMIT: Duration = Duration::from_secs(1);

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
pub struct TableManager {
    config: Arc<Config>,
    orders: mpsc::UnboundedSender<Order>,
    ability: watch::Sender<Ability>,
    status: watch::Receiver<TableStatus>,
    task: JoinHandle<()>,
}

/// A configuration for the task to follow.
struct Order {
    config: Arc<Config>,
    /// Dropped once the traffic goes where the configuration wants it.
    done: oneshot::Sender<()>,
}

impl TableManager {
    /// The listeners must be bound by now, since the table may send queries to them.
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
        && found.mode() != TableMode::Bypass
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
        Ok(Some(table)) if table.mode() == TableMode::Bypass => {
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

/// The manager's task. It has a [`Guard`] for as long as the configuration wants a table.
async fn keep(
    mut inbox: mpsc::UnboundedReceiver<Order>,
    mut ability: watch::Receiver<Ability>,
    status: watch::Sender<TableStatus>,
) {
    let mut next = inbox.recv().await;
    let mut guard: Option<Guard> = None;
    // The last process leaves its table in place for a restart, but the new configuration may turn the table off.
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
                withdraw(old.config(), Some(order.done)).await;
                guard = None;
                status.send_modify(|status| {
                    status.state = TableState::Disabled;
                    status.error = None;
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
