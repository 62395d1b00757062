//! The nftables table `inet dnsgate`, and what it must know of other programs' tables in order to do them no harm.

pub mod flows;
pub mod foreign;
mod listing;
mod manager;
mod nft;
mod plan;
mod surroundings;
mod table;
mod terms;
mod text;

pub use listing::{Mode, TableCounter, TableListing};
pub use manager::{Ability, Manager, TableState, TableStatus, remove_abandoned_table};
pub use nft::{Nft, NftError, legacy_tables};
pub use plan::{DNS_PORT, HANDOVER, TablePlan, bypass, is_redirected, listener_for};
pub use surroundings::{Surroundings, asked_addresses};
pub use table::{Expected, NAME, NftTable};
