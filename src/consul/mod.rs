//! Consul's HTTP API.

mod api;
mod blocking;
mod changes;
mod client;
mod connections;
mod error;
mod reply;
mod saved;
mod settings;

pub use api::{CatalogNode, GossipServer, Position, ServerHealth};
pub use blocking::{Pace, next_index};
pub use changes::{Blocking, Indexes, ScopeIndex, Table, WatchLine, WatchScope};
pub use client::Client;
pub use error::{ApiError, printable};
pub use reply::Reply;
pub use saved::SavedList;
