//! The control socket: reload, and everything that shows names or clients.
//!
//! A client sends one line of JSON and reads one line back, or a stream of them. The protocol is private to the binary.

mod client;
mod listener;
mod protocol;
mod server;

pub use client::{Client, ClientError};
pub use server::Server;
