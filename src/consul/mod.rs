//! Consul's HTTP API.

mod api;
mod blocking;
mod changes;
mod client;
mod connections;
mod error;
mod reply;
mod settings;

pub use api::{CatalogNode, GossipServer, InstanceHealth, Position};
pub use blocking::{Pace, next_index};
pub use changes::{Blocking, CatalogTable, Indexes, ScopeIndex, WatchLine, WatchScope};
pub use client::{Client, Standing};
pub use error::ApiError;
pub use reply::ApiReply;
pub use settings::credential_paths;
