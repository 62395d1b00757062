//! The nftables table `inet dnsgate`.

mod status;

pub use status::{TableCounter, TableState, TableStatus};
