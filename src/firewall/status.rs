use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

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

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableCounter {
    pub packets: u64,
    pub bytes: u64,
}
