//! Health, reasons and discovery, against real Consul agents.

#[path = "../support/mod.rs"]
mod support;

mod access;
mod agreement;
mod choice;
mod discovery;
mod implied;
mod many_zones;
mod newer_consul;
mod operating;
mod outages;
mod probes;
mod reasons;
mod trust;

use std::net::{IpAddr, SocketAddr};
use std::thread;

use serde_json::{Value, json};
use support::*;

const WEB: &str = "web.service.consul";
const WEB_ADDRESS: &str = "10.9.0.1";
const MOVED: &str = "10.9.0.2";
const QUICK_PROBES: &str = "[health]\ninterval = \"100ms\"\ntimeout = \"5s\"\n";

/// A zone that uses the first backend's API. Keys that follow belong to `[zones.consul]`.
///
/// The cache is off, so that a stored answer cannot hide a failure.
fn with_api(name: &str, backends: &[SocketAddr]) -> String {
    let http = SocketAddr::new(backends[0].ip(), Consul::HTTP_PORT);
    format!(
        "[cache]\nenabled = false\n{}[zones.consul]\nhttp = \"http://{http}\"\n",
        zone(name, backends)
    )
}

/// A gateway before exactly these agents.
fn gateway_before<'a>(agents: impl IntoIterator<Item = &'a Consul>) -> Gateway {
    let backends: Vec<_> = agents.into_iter().map(Consul::dns).collect();
    started(&(with_api("consul", &backends) + "discover = false"))
}

/// A gateway that may never become ready.
fn started(config: &str) -> Gateway {
    live(Gateway::new(config))
}

fn live(gateway: Gateway) -> Gateway {
    let gateway = gateway.spawned();
    gateway.wait_live();
    gateway
}

/// Three servers that all serve [`WEB`], with the leader first.
fn cluster() -> Vec<Consul> {
    cluster_with(json!({}))
}

fn cluster_with(config: Value) -> Vec<Consul> {
    let mut servers = Consul::cluster(3, config);
    register_surely(&servers[0], "web", WEB_ADDRESS);
    servers
        .iter()
        .for_each(|server| wait_answer(server.client(Transport::Udp), WEB, WEB_ADDRESS));
    let leader = wait_for("a leader", || servers[0].leader());
    servers.sort_by_key(|server| server.ip != leader.ip());
    servers
}

/// The same with 3,000 log entries. The last moves [`WEB`] to [`MOVED`], so a half-replayed log gives a wrong address.
fn cluster_with_long_log() -> Vec<Consul> {
    const WRITERS: usize = 30;
    let servers = cluster();
    thread::scope(|scope| {
        for writer in 0..WRITERS {
            let numbers = (writer..3000).step_by(WRITERS);
            scope.spawn(|| {
                numbers
                    .for_each(|n| register_surely(&servers[0], &format!("filler-{n}"), "10.9.1.1"))
            });
        }
    });
    register_surely(&servers[0], "web", MOVED);
    servers
        .iter()
        .for_each(|server| wait_answer(server.client(Transport::Udp), WEB, MOVED));
    servers
}

/// Outlasts an election, which a loaded machine can cause.
fn register_surely(server: &Consul, service: &str, address: &str) {
    let entry = json!({ "Node": format!("{service}-1"), "Address": address, "Service": { "Service": service } });
    let register = || server.request("PUT", "/v1/catalog/register", &entry.to_string());
    wait_until("a write to succeed", || {
        register().is_ok_and(|reply| reply.status == 200)
    });
}

fn lone_server() -> Consul {
    let server = Consul::dev(json!({}));
    server.register("web", "web-1", WEB_ADDRESS, &[]);
    server
}

/// A gateway's table for an API behind `proxy`, whose Raft is made to list `servers`. No real server can be scripted.
fn with_raft_listing(proxy: &ApiProxy, servers: &[IpAddr]) -> String {
    let peers = json!(
        servers
            .iter()
            .map(|&ip| SocketAddr::new(ip, 8300))
            .collect::<Vec<_>>()
    )
    .to_string();
    proxy
        .script(move |path| (path == "/v1/status/peers").then(|| ApiProxy::reply(200, "", &peers)));
    format!("[zones.consul]\nhttp = \"http://{}\"\n", proxy.addr)
}

const MASTER_TOKEN: &str = "5e1ec7ed-0000-4000-8000-000000000001";

/// A lone server that denies everything without a token. Its DNS uses `dns_token`.
fn server_with_acls(dns_token: &str) -> Consul {
    let tokens = json!({ "master": MASTER_TOKEN, "agent": MASTER_TOKEN, "default": dns_token });
    let acl = json!({ "enabled": true, "default_policy": "deny", "tokens": tokens });
    let server = Consul::new(json!({ "bootstrap": true, "acl": acl })).spawned();
    wait_until("the server to list itself", || {
        let servers = server.request(
            "GET",
            &format!("/v1/catalog/service/consul?token={MASTER_TOKEN}"),
            "",
        );
        servers.is_ok_and(|reply| reply.body.contains("Address"))
    });
    server
}

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

#[track_caller]
fn wait_answer(client: Client, name: &str, address: &str) {
    let right = || {
        client
            .try_ask(name, RecordType::A)
            .is_ok_and(|reply| reply.addresses() == [ip(address)])
    };
    wait_until(
        &format!("{name} to be {address} at {}", client.server),
        right,
    );
}

fn steady_queries(gateway: &Gateway, name: &'static str) -> Load {
    Load::start(gateway.udp(), 100, move |_| name.into())
}

#[track_caller]
fn assert_all_answered(load: Load, address: &str) {
    load.wait_for_more(30);
    load.stop().assert_all(|outcome| {
        outcome
            .reply
            .as_ref()
            .is_ok_and(|reply| reply.addresses() == [ip(address)])
    });
}

/// Waits for a state, a cause and some words of the reason.
#[track_caller]
fn wait_reason(
    gateway: &Gateway,
    backend: SocketAddr,
    (state, cause): (&str, &str),
    words: &str,
) -> Value {
    let entry = wait_for(
        &format!("{backend} to be {state} for {cause}, with {words:?}"),
        || {
            let says_why = |entry: &Value| {
                entry["reason"]
                    .as_str()
                    .is_some_and(|reason| reason.contains(words))
            };
            gateway.backend(backend).filter(|entry| {
                entry["state"] == state && entry["cause"] == cause && says_why(entry)
            })
        },
    );
    assert_eq!(entry["remedy"].is_string(), cause != "healthy", "{entry}");
    entry
}

#[track_caller]
fn wait_healthy(gateway: &Gateway, backend: SocketAddr) -> Value {
    wait_reason(gateway, backend, ("good", "healthy"), "")
}

#[track_caller]
fn wait_watching(gateway: &Gateway) {
    wait_until("the watch to be on", || {
        gateway.metric("dnsgate_watch_active", &[]) == 1.0
    });
}

fn notes(gateway: &Gateway) -> String {
    gateway.status()["zones"][0]["notes"].to_string()
}

#[track_caller]
fn wait_note(gateway: &Gateway, words: &str) {
    wait_until(&format!("a note with {words:?}"), || {
        notes(gateway).contains(words)
    });
    gateway.wait_log(words);
}
