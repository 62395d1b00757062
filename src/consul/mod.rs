//! Consul's HTTP API.
//!
//! An [`AgentClient`] is one agent's API with the credentials that the agent may be given. It is made from the [`settings`],
//! and shares its [`connections`] with every other client of that agent. The endpoints are in [`api`], and the
//! blocking queries of watches in [`changes`].

mod api;
mod changes;
mod client;
mod connections;
mod error;
mod reply;
mod settings;

pub use api::{CatalogNode, GossipServer, Indexes, InstanceHealth};
pub use changes::{Blocking, CatalogTable, ScopeIndex, WatchLine, WatchScope};
pub use client::{AgentClient, LONGEST_WAIT, Standing};
pub use error::ApiError;
pub use reply::ApiReply;
pub use settings::credential_paths;
