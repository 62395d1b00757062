//! The deb and the rpm under a booted systemd, the image under a real runtime, and the chart, each with a real Consul.

mod chart;
mod cluster;
#[path = "../container/mod.rs"]
mod container;
mod contents;
mod cutting_over;
mod image;
#[allow(dead_code, reason = "tests/host uses the rest")]
#[path = "../host/lab.rs"]
mod lab;
mod lifecycle;
mod rate;
mod restarts;
mod runtime;
#[path = "../support/mod.rs"]
mod support;
mod unit;
mod upgrade;

use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Deref;

use container::{Container, Packages};
use serde_json::json;
use support::{
    Client, Consul, Load, Outcome, Transport, http, in_own_network, require, wait_until,
};

const CONFIG: &str = "/etc/dnsgate/dnsgate.toml";
const TABLE_DROP_IN: &str = "/etc/dnsgate/dnsgate.d/table.toml";
const SERVICE: &str = "web.service.consul";
const SERVICE_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 9, 8, 7);

/// A booted machine with Consul on its usual ports, and as yet no gateway.
struct Host {
    machine: Container,
    consul: Consul,
}

fn on_host(test: impl FnOnce(&Host)) {
    if !container::available() || !require(&["consul"]) {
        return;
    }
    in_own_network(|| {
        let consul = Consul::dev(
            json!({ "client_addr": "0.0.0.0", "ports": { "dns": 8600, "http": 8500 } }),
        );
        consul.register("web", "node", &SERVICE_ADDRESS.to_string(), &[]);
        test(&Host {
            machine: Container::boot(),
            consul,
        });
    });
}

/// With the deb installed and nothing edited.
fn on_gateway(test: impl FnOnce(&Host)) {
    on_host(|host| {
        host.install(&Packages::build(1).deb);
        wait_until("the gateway to be ready", || readiness() == Some(200));
        test(host);
    });
}

impl Host {
    fn service(&self, property: &str) -> String {
        self.property("dnsgate", property)
    }

    fn edit_config(&self, from: &str, to: &str) {
        let config = self.sh_ok(&format!("cat {CONFIG}"));
        assert!(config.contains(from), "no {from:?} in {config}");
        self.write(CONFIG, &format!("{}\n", config.replacen(from, to, 1)));
    }

    fn override_unit(&self, settings: &str) {
        self.write(
            "/etc/systemd/system/dnsgate.service.d/test.conf",
            &format!("[Service]\n{settings}\n"),
        );
        self.sh_ok("systemctl daemon-reload");
    }

    /// Asserts that `action` leaves a new process running.
    #[track_caller]
    fn replace_process(&self, action: impl FnOnce()) {
        let before = self.service("MainPID");
        action();
        wait_until("a new process", || {
            ![before.as_str(), "0"].contains(&self.service("MainPID").as_str())
                && self.service("SubState") == "running"
        });
    }

    #[track_caller]
    fn restart(&self) {
        self.replace_process(|| drop(self.sh_ok("systemctl restart dnsgate")));
    }

    /// The packaged file leaves it off.
    fn enable_table(&self) {
        self.write(
            TABLE_DROP_IN,
            "[nftables]\nenabled = true\nnotrack = true\n",
        );
        self.sh_ok("systemctl reload dnsgate");
        wait_until("the table", || self.has_table());
    }

    fn has_table(&self) -> bool {
        self.sh_ok("nft list tables").contains("inet dnsgate")
    }
}

impl Deref for Host {
    type Target = Container;

    fn deref(&self) -> &Container {
        &self.machine
    }
}

fn udp(address: &str) -> Client {
    Client::new(Transport::Udp, address.parse().unwrap())
}

#[track_caller]
fn assert_answers(address: &str) {
    for transport in support::TRANSPORTS {
        let reply =
            Client::new(transport, address.parse().unwrap()).ask(SERVICE, support::RecordType::A);
        assert_eq!(
            reply.addresses(),
            [SERVICE_ADDRESS],
            "{transport:?} at {address}"
        );
    }
}

fn readiness() -> Option<u16> {
    http(
        SocketAddr::from((Ipv4Addr::LOCALHOST, 9153)),
        "GET",
        "/ready",
        "",
    )
    .ok()
    .map(|response| response.status)
}

/// Queries that are never retried, already flowing.
fn steady_load(address: &str) -> Load {
    let load = Load::start(udp(address), 200, |_| SERVICE.into());
    load.wait_for_more(10);
    load
}

fn is_answered(outcome: &Outcome) -> bool {
    outcome
        .reply
        .as_ref()
        .is_ok_and(|reply| reply.addresses() == [SERVICE_ADDRESS])
}

#[track_caller]
fn assert_none_lost(load: Load) {
    load.wait_for_more(40);
    load.stop().assert_all(is_answered);
}
