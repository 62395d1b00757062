//! Moving port 53 between a redirect to Consul and the gateway.

use std::{net::SocketAddr, time::Instant};

use dnsgate::firewall::HANDOVER;
use serde_json::json;

use crate::{lab::*, support::*};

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

/// The steps of "From an nftables redirect" in `docs/clients.md`.
#[test]
fn migration_from_the_old_recipe_loses_nothing() {
    in_lab(|| {
        let vm = Vm::behind_balancer(10);
        let _consul = vm.consul();
        vm.nft(OLD_RECIPE);
        let old_tables = vm.nft("list ruleset");
        let traffic = Traffic::start(&TRANSPORTS);
        assert_reaches_gateway(false);

        let mut gateway = vm.gateway(&format!("vips = ['{VIP}']\n{ENABLED}"));
        cli(&gateway, "doctor");
        take_over(&mut gateway, &vm);
        traffic.flow();
        assert_reaches_gateway(true);
        assert!(vm.nft("list ruleset").starts_with(&old_tables));
        let report = cli(&gateway, "doctor");
        assert!(
            report.contains("nft delete table ip dnsnat")
                && report.contains("nft delete table ip clouddns")
        );

        vm.nft("delete table ip dnsnat; delete table ip clouddns");
        assert_reaches_gateway(true);
        assert_resolves(FORWARDER, vm.ip);
        traffic.assert_nothing_lost();
        assert_eq!(gateway.metric("dnsgate_nftables_repairs_total", &[]), 0.0);
    });
}

#[test]
fn a_leftover_redirect_is_overridden_and_serves_again_after_a_stop() {
    in_lab(|| {
        let vm = Vm::behind_balancer(10);
        let _consul = vm.consul();
        vm.nft(OLD_RECIPE);
        let gateway = vm.start(ENABLED);
        vm.wait_serving();
        assert_reaches_gateway(true);
        gateway.signal("TERM");
        assert!(gateway.wait_exit().success());
        assert_reaches_gateway(false);
    });
}

#[test]
fn a_bypass_carries_dns_through_a_stop_and_the_next_run_takes_over() {
    in_lab(|| {
        let vm = Vm::behind_balancer(10);
        let _consul = vm.consul();
        let mut gateway = vm.start(&format!("{ENABLED}rewrite_source = '{VIP}'"));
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
