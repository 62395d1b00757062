//! Fixtures for the black-box tests. Each takes a loopback address of its own, so tests run side by side.
//! Each ends its process when dropped, and prints its log if the test is failing.

// Each test executable compiles this module and uses only part of it.
#![allow(dead_code, unused_imports)]

mod address;
mod authority;
mod backend;
mod client;
mod consul;
mod gateway;
mod http;
mod load;
mod process;
mod proxy;
mod require;
mod script;
mod wait;

pub use hickory_proto::op::{Message, ResponseCode};
pub use hickory_proto::rr::{RData, Record, RecordType};

pub use address::{Loopback, Port};
pub use authority::ConsulCa;
pub use backend::Backend;
pub use client::{
    Client, Connection, Reply, TRANSPORTS, Transport, dig, frame, name, on_each_transport, query,
    read_frame,
};
pub use consul::Consul;
pub use gateway::{Gateway, zone};
pub use http::http;
pub use load::{Load, Outcome, Outcomes};
pub use process::{Finished, Process, command, run, run_ok};
pub use proxy::ApiProxy;
pub use require::{in_own_network, require, skip};
pub use script::{Fault, OPAQUE, Request, Response, a_record, address_of, record, soa_record};
pub use wait::{TIME_LIMIT, wait_for, wait_for_within, wait_until, wait_until_within};
