//! A DNS forwarding gateway for Consul.
//!
//! This library exists for the binary, the tests and the benchmarks. It is not a public interface.
#![doc(hidden)]
// Not in Cargo.toml, where the lint would also judge each test binary, which uses few of the crates.
#![cfg_attr(not(test), warn(unused_crate_dependencies))]

// Listed only to choose its version; see Cargo.toml.
use idna_adapter as _;

pub mod admin;
pub mod backend;
pub mod cli;
pub mod compare;
pub mod config;
pub mod consul;
pub mod control;
pub mod daemon;
pub mod demo;
pub mod doctor;
pub mod encrypted;
pub mod engine;
pub mod firewall;
pub mod host;
pub mod listen;
pub mod net;
pub mod observe;
pub mod policy;
pub mod query_log;
#[allow(unsafe_code)]
pub mod sys;
pub mod text;
pub mod throttle;
pub mod trace;
pub mod wire;
pub mod worker;
