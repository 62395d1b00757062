//! Moving port 53 between a redirect to Consul and the gateway.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use dnsgate::firewall::HANDOVER;
use serde_json::json;

use crate::{
    doctor::{Report, follow},
    lab::*,
    support::*,
};

/// Starts the gateway while Consul holds a redirected TCP connection, which must last out the handover.
fn take_over(gateway: &mut Gateway, vm: &Vm) {
    let mut connection = client(Transport::Tcp, FORWARDER, VIP).connect().unwrap();
    let mut ask = || {
        connection
            .send(&query(NAME, RecordType::A))
            .and_then(|()| connection.receive())
    };
    let start = Instant::now();
    ask().unwrap();
    gateway.spawn();
    wait_until("the gateway's table", || {
        vm.table().contains("untracked_in")
    });
    let reply = ask();
    assert!(reply.is_ok() || start.elapsed() > HANDOVER, "{reply:?}");
    gateway.wait_ready();
    assert_reaches_gateway(true);
    vm.wait_serving();
}

/// Nothing listens there.
const NO_BACKEND: &str = "[[zones]]\nbackends = ['127.0.0.1:8699']\n";
/// Only the gateway refuses this name. Consul says SERVFAIL.
const FOREIGN: &str = "elsewhere.test";

fn wait_reaches_gateway(expected: bool) {
    wait_until("port 53 to change hands", || {
        let reply = client(Transport::Udp, FORWARDER, VIP).ask(FOREIGN, RecordType::A);
        (reply.rcode() == ResponseCode::Refused) == expected
    });
    assert_reaches_gateway(expected);
}

#[test]
fn a_redirect_serves_until_the_gateway_can_answer_and_again_after_a_stop() {
    in_lab(|| {
        let vm = Vm::behind_balancer(10);
        let _consul = vm.consul();
        vm.nft(OLD_RECIPE);
        let old_tables = vm.nft("list ruleset");
        for table in [UNTRACKED, ENABLED] {
            let traffic = Traffic::start(&TRANSPORTS);
            let gateway = vm.gateway(&format!("{table}{NO_BACKEND}")).spawned();
            gateway.wait_log("port 53 stays with what serves it now");
            vm.wait_serving();
            assert_reaches_gateway(false);
            let refused = gateway.cli(&["nft", "apply"]);
            assert!(
                refused.stderr.contains("the gateway is not ready"),
                "{refused}"
            );
            assert!(!gateway.cli(&["doctor"]).stdout.contains("nft delete"));
            traffic.flow();

            gateway.write_config(&vm.config(table));
            cli(&gateway, "reload");
            wait_reaches_gateway(true);
            vm.wait_serving();
            assert!(vm.nft("list ruleset").starts_with(&old_tables));
            traffic.flow();

            gateway.signal("TERM");
            assert!(gateway.wait_exit().success());
            assert_reaches_gateway(false);
            assert_eq!(vm.nft("list ruleset"), old_tables);
            traffic.assert_nothing_lost();
        }
    });
}

#[test]
fn a_restart_with_nothing_to_answer_from_gives_the_traffic_back() {
    in_lab(|| {
        let vm = Vm::behind_balancer(10);
        let _consul = vm.consul();
        vm.nft(OLD_RECIPE);
        let mut gateway = vm.start(ENABLED);
        wait_reaches_gateway(true);
        let mut one_port = OnePort::connect();
        assert_eq!(one_port.ask(FOREIGN).rcode(), ResponseCode::Refused);

        gateway.write_config(&vm.config(&format!("{ENABLED}{NO_BACKEND}")));
        gateway.spawn();
        gateway.wait_log("port 53 stays with what serves it now");
        wait_reaches_gateway(false);
        wait_until("the client that keeps its port to follow", || {
            one_port.ask(FOREIGN).rcode() == ResponseCode::ServFail
        });
    });
}

#[test]
fn the_nat_chain_exists_only_while_a_redirect_does_and_spares_a_container() {
    in_lab(|| {
        let vm = Vm::behind_balancer(10);
        let _consul = vm.consul();
        let gateway = vm.start(ENABLED);
        let bare = vm.wait_serving();
        assert!(!bare.contains("chain"), "{bare}");

        // Another host stands for the container.
        let container = Backend::start_at(SocketAddr::new(NEIGHBOUR, 5353));
        vm.forward_packets();
        let dns = "meta l4proto { tcp, udp } th dport 53";
        vm.nft(&format!(
            "table ip docker {{
                chain pre {{ type nat hook prerouting priority -160; ip daddr {} {dns} dnat to {}; }}
                chain post {{ type nat hook postrouting priority 100; ct status dnat masquerade; }}
            }}
            table ip early {{
                chain pre {{ type nat hook prerouting priority -150; {dns} redirect to :8600; }}
            }}",
            vm.ip, container.addr
        ));
        wait_until("the chain", || vm.table().contains("chain override"));
        assert_reaches_gateway(true);
        for transport in TRANSPORTS {
            let before = container.queries();
            client(transport, FORWARDER, vm.ip).ask("web.service.consul", RecordType::A);
            assert_eq!(container.queries(), before + 1);
        }

        vm.nft("delete table ip early");
        wait_until("the chain to go", || vm.table() == bare);
        assert_reaches_gateway(true);
        assert_eq!(gateway.metric("dnsgate_nftables_repairs_total", &[]), 0.0);
    });
}

#[test]
fn a_redirect_that_the_firewall_depends_on_is_left_to_serve() {
    in_lab(|| {
        let vm = Vm::behind_balancer(10);
        let _consul = vm.consul();
        vm.nft(OLD_RECIPE);
        vm.nft(
            "table inet filter { chain input { type filter hook input priority 0; policy drop;
                iif lo accept; ct state established accept; th dport { 8600, 9153 } accept; }; }",
        );
        let mut one_port = OnePort::connect();
        let gateway = vm.start(ENABLED);
        vm.wait_serving();
        assert_reaches_gateway(false);
        assert_eq!(one_port.ask(FOREIGN).rcode(), ResponseCode::ServFail);

        follow(
            &vm,
            Report::of(&gateway).expect("firewall", "failure", "blocks DNS"),
        );
        wait_reaches_gateway(true);
        follow(
            &vm,
            Report::of(&gateway).expect("leftovers", "warning", "dnsnat would redirect"),
        );
        // The firewall keeps connection tracking on, and with it the old flow.
        wait_until("the client that keeps its port to follow", || {
            let reply = one_port.try_ask(FOREIGN);
            reply.is_ok_and(|reply| reply.rcode() == ResponseCode::Refused)
        });
    });
}

#[test]
fn a_table_is_removed_though_the_file_has_a_typo() {
    in_lab(|| {
        let vm = Vm::behind_balancer(10);
        let _consul = vm.consul();
        vm.nft(OLD_RECIPE);
        let gateway = vm.start(UNTRACKED);
        vm.wait_serving();
        gateway.signal("USR2");
        gateway.wait_exit();
        assert_unanswered(FORWARDER, VIP);
        Report::of(&gateway).expect(
            "leftovers",
            "failure",
            "would serve DNS while the gateway is stopped",
        );

        gateway.write_config("[nftables\n");
        cli(&gateway, "nft remove");
        assert_reaches_gateway(false);
    });
}

#[test]
fn a_tracked_client_that_keeps_its_port_follows_a_bypass_and_its_end() {
    in_lab(|| {
        let vm = Vm::behind_balancer(10);
        let _consul = vm.consul();
        vm.nft("table inet host { chain input { type filter hook input priority 0; ct state new counter; }; }");
        let gateway = vm.start(ENABLED);
        vm.wait_serving();
        let traffic = Traffic::from_new_ports(&TRANSPORTS);
        let mut one_port = OnePort::connect();
        assert_eq!(one_port.ask(FOREIGN).rcode(), ResponseCode::Refused);
        cli(&gateway, "nft bypass");
        assert_eq!(one_port.ask(FOREIGN).rcode(), ResponseCode::ServFail);
        cli(&gateway, "nft apply");
        assert_eq!(one_port.ask(FOREIGN).rcode(), ResponseCode::Refused);
        traffic.assert_nothing_lost();
    });
}

/// A backend at which some queries are always under way, and its zone. It has the port that a bypass takes.
fn slow_backend() -> (Backend, String) {
    let address = SocketAddr::new(NEIGHBOUR, 8600);
    let backend = Backend::start_at(address);
    backend.script(|request| Response::after(Duration::from_millis(500), request.healthy()));
    (backend, zone("consul", &[address]))
}

#[test]
fn queries_under_way_are_answered_when_the_gateways_own_redirect_ends() {
    in_lab(|| {
        let vm = Vm::behind_balancer(10);
        let _consul = vm.consul();
        let (_backend, zone) = slow_backend();
        vm.nft(OLD_RECIPE);
        let side_port = "listen = ['0.0.0.0:5300']";
        let redirected = vm.config(&format!("{side_port}\n{ENABLED}redirect = true\n{zone}"));
        let without_table = vm.config(&format!("{side_port}\n{zone}"));
        let gateway = started(Gateway::new(&redirected).prefix(&vm.prefix));

        let lose_nothing_through = |change: &dyn Fn()| {
            wait_reaches_gateway(true);
            // The clients of the side port must go on getting their replies from that port.
            let loads = [53, 5300].map(|port| {
                let client = Client::new(Transport::Udp, SocketAddr::new(VIP, port));
                Load::start(client.source(FORWARDER), 50, Load::new_names())
            });
            loads[1].wait_for_more(10);
            change();
            wait_reaches_gateway(false);
            for outcomes in loads.map(Load::stop) {
                outcomes.assert_all(|outcome| outcome.reply.is_ok());
            }
        };
        let reload = |config: &str| {
            gateway.write_config(config);
            cli(&gateway, "reload");
        };
        lose_nothing_through(&|| reload(&without_table));
        reload(&redirected);
        lose_nothing_through(&|| drop(cli(&gateway, "nft bypass")));
    });
}

#[test]
fn queries_under_way_are_answered_when_the_gateways_own_redirect_overrides_another() {
    in_lab(|| {
        let vm = Vm::behind_balancer(10);
        let (_backend, zone) = slow_backend();
        let _old_server = vm.start(&format!("listen = ['0.0.0.0:8600']\n{zone}"));
        vm.nft(OLD_RECIPE);
        let client = client(Transport::Udp, FORWARDER, VIP).unused_ports();
        let load = Load::start(client, 50, Load::new_names());
        load.wait_for_more(10);
        let _gateway = started(
            Gateway::new(&format!(
                "[server]\nlisten = ['0.0.0.0:5300']\n{ENABLED}redirect = true\n{zone}"
            ))
            .prefix(&vm.prefix),
        );
        vm.wait_serving();
        load.wait_for_more(10);
        load.stop().assert_all(Outcome::is_right);
    });
}

#[test]
fn a_start_that_ends_a_bypass_moves_a_client_that_keeps_its_port_to_a_side_port() {
    in_lab(|| {
        let vm = Vm::behind_balancer(10);
        let _consul = vm.consul();
        let mut gateway = vm.gateway(&format!(
            "listen = ['0.0.0.0:5300']\n{ENABLED}redirect = true"
        ));
        cli(&gateway, "nft bypass");
        let mut one_port = OnePort::connect();
        assert_eq!(one_port.ask(FOREIGN).rcode(), ResponseCode::ServFail);
        gateway.spawn();
        wait_until("the client that keeps its port to follow", || {
            let reply = one_port.try_ask(FOREIGN);
            reply.is_ok_and(|reply| reply.rcode() == ResponseCode::Refused)
        });
    });
}

#[test]
fn a_late_reply_does_not_keep_its_client_from_a_bypass() {
    in_lab(|| {
        let vm = Vm::behind_balancer(10);
        let _consul = vm.consul();
        let (_backend, zone) = slow_backend();
        let gateway = vm.start(&format!("{ENABLED}{zone}"));
        vm.wait_serving();
        let mut one_port = client(Transport::Udp, FORWARDER, VIP).connect().unwrap();
        let only_at_backend = query("web.service.consul", RecordType::A);
        one_port.send(&only_at_backend).unwrap();
        cli(&gateway, "nft bypass");
        assert_eq!(one_port.receive().unwrap().rcode(), ResponseCode::NoError);

        one_port.send(&only_at_backend).unwrap();
        assert_eq!(one_port.receive().unwrap().rcode(), ResponseCode::NXDomain);
    });
}

#[test]
fn a_bypass_carries_dns_through_a_stop_and_the_next_run_takes_over() {
    in_lab(|| {
        let vm = Vm::behind_balancer(10);
        let _consul = vm.consul();
        let mut gateway = vm.start(&format!("{UNTRACKED}rewrite_source = '{VIP}'"));
        let serving = vm.wait_serving();
        let traffic = Traffic::start(&TRANSPORTS);
        let bypass = |gateway: &Gateway| {
            let mut open = client(Transport::Tcp, FORWARDER, VIP).connect().unwrap();
            cli(gateway, "nft bypass");
            open.send(&query(NAME, RecordType::A))
                .and_then(|()| open.receive())
                .expect("the open connection to last");
            wait_until("the gateway to notice", || {
                gateway.status()["nftables"]["state"] == "bypassed"
            });
            assert_reaches_gateway(false);
            traffic.flow();
        };

        bypass(&gateway);
        cli(&gateway, "nft apply");
        assert_eq!(vm.wait_serving(), serving);
        assert_reaches_gateway(true);

        bypass(&gateway);
        cli(&gateway, "reload");
        assert_eq!(gateway.metric("dnsgate_nftables_repairs_total", &[]), 0.0);
        gateway.signal("TERM");
        assert!(gateway.wait_exit().success());
        traffic.flow();
        assert_resolves(NEIGHBOUR, vm.ip);
        assert_unanswered(STRANGER, VIP);
        assert!(dig(&vm.prefix, SocketAddr::new(VIP, 53), &[NAME]).contains("ANSWER SECTION"));
        assert!(cli(&gateway, "doctor").contains("a bypass sends DNS straight to Consul"));

        take_over(&mut gateway, &vm);
        assert_eq!(vm.table(), serving);
        traffic.assert_nothing_lost();
    });
}

#[test]
fn a_bypass_that_would_cut_dns_off_is_refused() {
    in_lab(|| {
        let _consul = loopback_consul(json!({}));
        let gateway = Gateway::start(&format!("[server]\nlisten = ['0.0.0.0:53']\n{ENABLED}"));
        let refused = gateway.cli(&["nft", "bypass"]);
        assert!(
            !refused.success() && refused.stderr.contains("listens only on 127.0.0.1:8600"),
            "{refused}"
        );
        assert!(!run_ok(command(&[], "nft").args(["list", "ruleset"])).contains("bypass"));
    });
}
