//! The nftables table `inet dnsgate`, and what it must know of other programs' tables in order to do them no harm.
//!
//! [`Surroundings`] says what the rest of the host does with port 53, by walking sample packets through the
//! [`foreign`] tables. From that and the configuration, [`TablePlan`] builds our tables as values. [`Nft`] installs
//! one, and reads it back as a [`TableListing`]. The [`TableManager`] repeats all this for as long as the gateway runs.

pub mod flows;
pub mod foreign;
mod guard;
mod listing;
mod manager;
mod nft;
mod plan;
mod surroundings;
mod table;
mod terms;
mod text;

pub use listing::{TableCounter, TableListing, TableMode};
pub use manager::{Ability, TableManager, TableState, TableStatus, remove_abandoned_table};
pub use nft::{Nft, NftError, legacy_tables};
pub use plan::{HANDOVER, TablePlan, bypass, is_redirected, listener_for};
pub use surroundings::{Surroundings, asked_addresses};
use table::NAME;
pub use table::{Expected, NftTable};
