//! Answers from a real Consul agent, through the gateway.

#[path = "../support/mod.rs"]
mod support;

mod for_resolvers;
mod large;
mod last_good;
mod names;
mod same_as_consul;
mod watched;

use serde_json::{Value, json};
use support::*;

/// A started agent, and a gateway before it. `more` follows the `consul` zone in the file.
fn gateway_and_consul(more: &str) -> (Gateway, Consul) {
    let consul = Consul::dev(json!({}));
    let gateway = Gateway::start(&(zone("consul", &[consul.dns()]) + more));
    gateway.wait_all_good();
    (gateway, consul)
}

fn prepare_query(consul: &Consul, name: &str, service: Value) {
    consul.api(
        "POST",
        "/v1/query",
        json!({ "Name": name, "Service": service }),
    );
}
