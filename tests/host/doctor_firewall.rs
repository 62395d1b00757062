//! `doctor`'s reading of other people's firewalls, checked against what the kernel does with the packets.

use std::time::Duration;

use crate::{
    doctor::{Report, follow},
    lab::*,
    support::*,
};

/// Drops what `rules` do not accept, but for the gateway's own traffic to Consul and to itself.
fn default_drop(rules: &str) -> String {
    format!(
        "add table inet filter; delete table inet filter
        table inet filter {{
            set forwarders {{ type ipv4_addr; flags interval; elements = {{ 35.199.192.0/19, 10.0.0.0/8 }}; }}
            set services {{ type inet_proto . inet_service; elements = {{ udp . 53, tcp . 53 }}; }}
            chain dns {{ ip saddr != @forwarders return; accept; }}
            chain input {{
                type filter hook input priority 0; policy drop;
                iif lo accept
                ct state established,related accept
                {rules}
            }}
        }}"
    )
}

const PROBES: &str = "tcp dport 9153 accept";

#[test]
fn a_stateful_firewall_clashes_with_notrack_and_either_remedy_ends_it() {
    in_lab(|| {
        let (_consul, zone) = remote_consul();
        let vm = Vm::behind_balancer(10);
        let firewall = default_drop("ct state new th dport { 53, 9153 } accept");
        vm.nft(&firewall);
        let gateway = vm.gateway(&format!("{CLOUD_DNS}{UNTRACKED}{zone}"));
        Report::of(&gateway).expect("firewall", "failure", "clashes with notrack");
        let gateway = started(gateway);
        vm.wait_serving();
        assert_unanswered(FORWARDER, VIP);

        let report = Report::of(&gateway);
        let remedy = report.expect(
            "firewall",
            "failure",
            "chain input of table inet filter clashes with notrack",
        );
        assert!(remedy.contains("nftables.notrack = false"), "{remedy}");
        follow(&vm, remedy);
        assert_resolves(FORWARDER, VIP);
        Report::of(&gateway).expect_clean("firewall");

        vm.nft(&firewall);
        gateway.write_config(&vm.config(&format!("{CLOUD_DNS}{ENABLED}{zone}")));
        cli(&gateway, "reload");
        wait_until("notrack to go", || !vm.table().contains("notrack"));
        assert_resolves(FORWARDER, VIP);
        let report = Report::of(&gateway);
        report.expect_clean("firewall");
        report.expect("firewall", "ok", "leave nftables.notrack off");
    });
}

#[test]
fn the_table_alone_changes_no_verdict_of_a_stateful_firewall() {
    in_lab(|| {
        let vm = Vm::behind_balancer(10);
        let _consul = vm.consul();
        let _gateway = vm.start(ENABLED);
        vm.wait_serving();
        // The second round has the chain that overrides a redirect.
        for is_redirected in [false, true] {
            if is_redirected {
                vm.nft(OLD_RECIPE);
                vm.nft(&default_drop("accept"));
                wait_until("the override", || vm.table().contains("chain override"));
            }
            vm.nft(&default_drop("ct state new th dport { 53, 8600 } accept"));
            assert_reaches_gateway(true);
            vm.nft(&default_drop(
                "iifname eth0 ip saddr 35.199.192.0/19 ct state new drop; accept",
            ));
            assert_unanswered(FORWARDER, VIP);
            assert_resolves(NEIGHBOUR, VIP);
        }
    });
}

#[test]
fn a_drop_by_state_that_notrack_would_disable_is_a_clash_too() {
    in_lab(|| {
        let (_consul, zone) = remote_consul();
        let vm = Vm::behind_balancer(10);
        let report = |table: &str, rules: &str| {
            vm.nft(&default_drop(rules));
            Report::of(&vm.gateway(&format!("{table}{zone}")))
        };
        let by_state = "iifname eth1 ct state new drop; accept";
        report(ENABLED, by_state).expect("firewall", "ok", "leave nftables.notrack off");
        report(UNTRACKED, by_state).expect(
            "firewall",
            "warning",
            "the clients that it blocks are answered",
        );
        report(ENABLED, "iifname eth1 drop; accept").expect(
            "firewall",
            "ok",
            "no rule would clash",
        );
    });
}

#[test]
fn the_verdict_on_dns_agrees_with_the_kernel() {
    in_lab(|| {
        let (_consul, zone) = remote_consul();
        let vm = Vm::behind_balancer(10);
        let gateway = vm.start(&format!("vips = ['{VIP}']\n{CLOUD_DNS}{UNTRACKED}{zone}"));
        vm.wait_serving();
        for rules in [
            "th dport 53 accept",
            "meta l4proto . th dport @services jump dns",
            "iifname \"eth*\" ip daddr 10.1.0.100 th dport 50-60 limit rate 100/second counter accept",
            "ct state vmap { invalid : drop, untracked : goto dns }",
            "tcp flags & (fin|syn|rst|ack) != syn ct state new drop; ip protocol { tcp, udp } th dport < 1024 accept",
            "ip6 saddr ::/0 drop; icmp type echo-request drop; fib daddr type local ct state new,untracked accept",
        ] {
            vm.nft(&default_drop(&format!("{PROBES}; {rules}")));
            assert_resolves(FORWARDER, VIP);
            Report::of(&gateway).expect_clean("firewall");
        }
        for (rules, blocked) in [
            ("", Transport::Udp),
            ("udp dport 53 accept", Transport::Tcp),
            ("ip saddr 10.0.0.0/8 accept; reject", Transport::Udp),
            ("ip daddr 10.1.0.10 accept", Transport::Udp),
            (
                "iifname \"eth1\" accept; ip saddr @forwarders th dport != 53 goto dns",
                Transport::Udp,
            ),
            (
                "accept; }; chain out { type filter hook output priority 0; udp sport 53 drop",
                Transport::Udp,
            ),
        ] {
            vm.nft(&default_drop(&format!("{PROBES}; {rules}")));
            let hasty = client(blocked, FORWARDER, VIP).timeout(Duration::from_millis(100));
            assert!(hasty.try_ask(NAME, RecordType::A).is_err(), "{rules}");
            follow(
                &vm,
                Report::of(&gateway).expect(
                    "firewall",
                    "failure",
                    "blocks DNS from a cloud forwarder",
                ),
            );
            assert_resolves(FORWARDER, VIP);
        }
    });
}

#[test]
fn the_remedies_of_one_run_open_every_chain_at_the_port_that_it_sees() {
    in_lab(|| {
        let (_consul, zone) = remote_consul();
        let vm = Vm::behind_balancer(10);
        let both_ways = "ct state new th dport { 53, 9153 } accept; }; \
            chain out { type filter hook output priority 0; policy drop; ct state new,established accept";
        let around_nat = "accept; }; chain pre { type filter hook prerouting priority -300; th dport 53 drop; }; \
            chain post { type filter hook postrouting priority 200; th sport 53 drop";
        let redirected = format!("listen = ['0.0.0.0:5353']\n{ENABLED}redirect = true\n");
        for (rules, config) in [(both_ways, UNTRACKED), (around_nat, &redirected)] {
            vm.nft("flush ruleset");
            let gateway = vm.start(&format!("{CLOUD_DNS}{config}{zone}"));
            vm.wait_serving();
            vm.nft(&default_drop(rules));
            assert_unanswered(FORWARDER, VIP);
            Report::of(&gateway)
                .remedies("firewall", "failure")
                .iter()
                .for_each(|remedy| follow(&vm, remedy));
            assert_resolves(FORWARDER, VIP);
            Report::of(&gateway).expect_clean("firewall");
        }
    });
}

#[test]
fn blocked_probes_fail_and_doubtful_rules_warn() {
    in_lab(|| {
        let (_consul, zone) = remote_consul();
        let vm = Vm::behind_balancer(10);
        let gateway = vm.gateway(&format!("{CLOUD_DNS}{UNTRACKED}{zone}"));
        let report = |rules: &str| {
            vm.nft(&default_drop(rules));
            Report::of(&gateway)
        };
        report("th dport 53 accept").expect(
            "firewall",
            "failure",
            "blocks the load balancer's health probes",
        );
        report("ip saddr 35.0.0.0/8 accept").expect(
            "firewall",
            "warning",
            "blocks DNS from the VPC",
        );
        report("meta mark 7 accept").expect(
            "firewall",
            "warning",
            "may block DNS from a cloud forwarder",
        );
    });
}

#[test]
fn rules_made_by_iptables_are_read_as_far_as_nft_shows_them() {
    if !require(&["iptables-nft"]) {
        return;
    }
    in_lab(|| {
        let (_consul, zone) = remote_consul();
        let vm = Vm::behind_balancer(10);
        let gateway = vm.gateway(&format!("{CLOUD_DNS}{UNTRACKED}{zone}"));
        let iptables =
            |words: &str| run_ok(command(&vm.prefix, "iptables-nft").args(words.split(' ')));
        iptables("-A INPUT -s 35.199.192.0/19 -j REJECT");
        follow(
            &vm,
            Report::of(&gateway).expect(
                "firewall",
                "failure",
                "chain INPUT of table ip filter blocks DNS",
            ),
        );
        Report::of(&gateway).expect_clean("firewall");
        assert_eq!(
            iptables("-S INPUT").matches("--dport 53 -j ACCEPT").count(),
            2,
            "iptables still reads its table"
        );
        iptables("-I INPUT -s 35.199.192.0/19 -j REJECT");
        iptables("-I INPUT -m conntrack --ctstate NEW -j ACCEPT");
        assert!(
            Report::of(&gateway)
                .expect("firewall", "warning", "may block DNS")
                .contains("notrack = false")
        );
    });
}
