//! Built-in backends and clients for `dnsgate demo`.

mod backend;
mod catalog;
mod load;

pub use backend::{Condition, DemoAgent, is_free};
pub use load::{Burst, steady_load};
