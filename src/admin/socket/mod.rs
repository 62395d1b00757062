//! The control socket: every command that changes something, and everything that shows names or clients.
//!
//! A client sends one line of JSON and reads one line back, which for `top`, `tail` and `cache list` opens a stream of
//! more. The protocol is private to the binary.

mod cache;
mod client;
mod listener;
mod protocol;
mod server;
mod sketch;
mod tail;
mod top;

pub use cache::CachedAnswer;
pub use client::{ClientError, ControlClient, ReplyStream};
pub use server::ControlServer;
pub use tail::{QueryRecord, TailBatch, TailFilter};
pub use top::{Ranked, Rankings, TopFrame};
