//! Real clients and forwarders, each run against Consul directly and then through the gateway.

#[path = "../support/mod.rs"]
mod support;

mod compare;
mod forwarders;
mod haproxy;
mod resolvers;
mod site;
