//! Consul's HTTP API.

mod client;
mod error;
mod settings;

pub use client::{Client, Reply};
pub use error::ApiError;
