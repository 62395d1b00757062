//! `doctor` on the gateway's own table, on redirects, and on rules that it cannot read.

use crate::{
    doctor::{Report, follow, follow_with},
    lab::*,
    support::*,
    table::provide_nft,
};

#[test]
fn a_missing_table_or_a_bypass_is_named_with_the_command_that_fits() {
    in_lab(|| {
        let (_consul, zone) = remote_consul();
        let vm = Vm::behind_balancer(10);
        let mut gateway = vm.start(&zone);
        gateway.write_config(&vm.config(&format!("{ENABLED}{zone}")));
        assert_eq!(
            Report::of(&gateway).expect("table", "failure", "is missing"),
            "sudo dnsgate reload"
        );
        cli(&gateway, "reload");
        vm.wait_serving();
        Report::of(&gateway).expect("table", "ok", "is installed");

        // With no Consul on this VM, a bypass is refused while the gateway serves.
        std::fs::write(
            gateway.dir().join("bypass.nft"),
            cli(&gateway, "nft show --bypass"),
        )
        .unwrap();
        vm.nft(&format!(
            "delete table inet dnsgate; include \"{}/bypass.nft\"",
            gateway.dir().display()
        ));
        let remedy = |gateway: &Gateway| {
            Report::of(gateway)
                .expect("table", "warning", "a bypass")
                .to_owned()
        };
        assert_eq!(remedy(&gateway), "sudo dnsgate nft apply");
        gateway.kill();
        assert_eq!(remedy(&gateway), "sudo systemctl start dnsgate");
        gateway.write_config(&vm.config(&zone));
        assert_eq!(
            remedy(&gateway),
            "sudo systemctl start dnsgate, and run this again"
        );
    });
}

#[test]
fn the_removal_of_a_redirect_is_advised_only_once_the_gateway_has_its_clients() {
    in_lab(|| {
        let vm = Vm::behind_balancer(10);
        let _consul = vm.consul();
        vm.nft(OLD_RECIPE);
        let assert_kept = |gateway: &Gateway, status, words| {
            Report::of(gateway).expect("leftovers", status, words);
            let printed = gateway.cli(&["doctor"]).stdout;
            assert!(!printed.contains("nft delete"), "{printed}");
            assert_reaches_gateway(false);
        };
        let side_port = format!("listen = ['0.0.0.0:5300']\nvips = ['{VIP}']\n");
        for table in ["", ENABLED, UNTRACKED] {
            let gateway = vm.start(&format!("{side_port}{table}"));
            assert_kept(
                &gateway,
                "ok",
                "dnsnat serves port 53 where the gateway does not listen",
            );
        }
        vm.nft("add table inet dnsgate; delete table inet dnsgate");
        assert_kept(
            &vm.start(""),
            "warning",
            "dnsnat takes remote DNS past the gateway",
        );
        let gateway = vm.gateway(ENABLED);
        assert_kept(&gateway, "ok", "dnsnat serves until the gateway is ready");

        let gateway = started(gateway);
        wait_until("the override", || vm.table().contains("chain override"));
        let report = Report::of(&gateway);
        report.expect_clean("table");
        for words in [
            "dnsnat would redirect DNS past the gateway",
            "table ip clouddns",
        ] {
            follow(&vm, report.expect("leftovers", "warning", words));
            assert_reaches_gateway(true);
        }
        drop(gateway);

        vm.nft("flush ruleset");
        Report::of(&vm.start(&side_port)).expect(
            "port",
            "failure",
            "nothing on this host serves port 53",
        );
        vm.nft(
            "table ip other { chain pre { type nat hook prerouting priority 0; meta mark 7 udp dport 53 redirect to :8600; }; }",
        );
        Report::of(&vm.gateway("")).expect(
            "leftovers",
            "warning",
            "chain pre of table ip other may redirect remote DNS",
        );
    });
}

#[test]
fn what_nft_cannot_show_is_called_unchecked() {
    in_lab(|| {
        let (_consul, zone) = remote_consul();
        let vm = Vm::behind_balancer(10);
        let gateway = vm.gateway(&format!("[nftables]\nprogram = '{{dir}}/nft'\n{zone}"));
        let report = Report::of(&gateway);
        report.expect_clean("table");
        for step in ["leftovers", "firewall"] {
            assert!(
                report
                    .expect(step, "warning", "nft was not found")
                    .contains("nft list tables")
            );
        }
        gateway.write_config(&vm.config(&format!("{ENABLED}program = '{{dir}}/nft'\n{zone}")));
        Report::of(&gateway).expect("table", "failure", "nft was not found");

        vm.nft(&format!(
            "add table ip garbled; add table ip fatal; {OLD_RECIPE}"
        ));
        let faults = "*garbled*) echo '{' ;; *fatal*) exit 1 ;;";
        provide_nft(
            &gateway,
            &format!("ask=$(cat); case $ask in {faults} *) echo \"$ask\" | nft \"$@\" ;; esac"),
        );
        let report = Report::of(&gateway);
        report.expect_clean("table");
        report.expect("leftovers", "ok", "table ip dnsnat serves until");
        for step in ["leftovers", "firewall"] {
            for table in ["garbled", "fatal"] {
                follow(
                    &vm,
                    report.expect(
                        step,
                        "warning",
                        &format!("nft cannot list table ip {table}"),
                    ),
                );
            }
        }
    });
}

#[test]
fn tables_of_iptables_legacy_are_called_unchecked() {
    if !require(&["iptables-legacy", "ip6tables-legacy"]) {
        return;
    }
    in_lab(|| {
        let backend = Backend::start();
        let gateway = Gateway::new(&zone("consul", &[backend.addr]));
        let before = Report::of(&gateway);
        let cases = [
            ("firewall", "iptables-legacy", "filter"),
            ("firewall", "ip6tables-legacy", "filter"),
            ("leftovers", "iptables-legacy", "nat"),
        ];
        for (step, program, table) in cases {
            before.expect_clean(step);
            // Listing a table creates it.
            if !run(command(&[], program).args(["-t", table, "-S"])).success() {
                return skip("a kernel with iptables-legacy's tables");
            }
        }
        let report = Report::of(&gateway);
        for (step, program, table) in cases {
            let remedy = report.expect(step, "warning", &format!("{program} has a {table} table"));
            assert_eq!(remedy, format!("sudo {program} -t {table} -S"));
        }
    });
}

#[test]
fn each_remedy_for_our_table_ends_its_finding_for_good() {
    in_lab(|| {
        let vm = Vm::behind_balancer(10);
        let _consul = vm.consul();
        let mut gateway = vm.start(ENABLED);
        vm.wait_serving();
        let stricter = format!("{ENABLED}drop_unlisted = true");
        let cases = [
            (&*stricter, false, "warning", "does not have the rules"),
            ("", false, "warning", "though nftables.enabled is false"),
            (ENABLED, false, "failure", "is missing"),
            (ENABLED, true, "warning", "a bypass"),
            ("", true, "warning", "a bypass"),
        ];
        let wait_state =
            |state| wait_until(state, || gateway.status()["nftables"]["state"] == state);
        for (config, is_bypassed, status, words) in cases {
            if is_bypassed {
                cli(&gateway, "nft bypass");
                wait_state("bypassed");
            }
            gateway.write_config(&vm.config(config));
            follow_with(
                &gateway,
                Report::of(&gateway).expect("table", status, words),
            );
            wait_state(if config.is_empty() {
                "disabled"
            } else {
                "installed"
            });
            wait_until("the table to follow", || {
                vm.table().is_empty() == config.is_empty()
            });
            Report::of(&gateway).expect_clean("table");
        }
        gateway.kill();
        cli(&gateway, "nft apply");
        follow_with(
            &gateway,
            Report::of(&gateway).expect("table", "warning", "though nftables.enabled is false"),
        );
        Report::of(&gateway).expect_clean("table");
    });
}

#[test]
fn the_remedy_for_a_dead_redirect_also_frees_a_client_that_keeps_its_port() {
    in_lab(|| {
        let vm = Vm::behind_balancer(10);
        let consul = vm.consul();
        let rules = "udp dport 53 redirect to :8600; tcp dport 53 redirect to :8600; tcp dport 80 redirect to :8080";
        vm.nft(&format!(
            "table ip old {{ chain pre {{ type nat hook prerouting priority -100; {rules}; }}; }}"
        ));
        let gateway = vm.start("");
        let mut one_port = OnePort::connect();
        assert_eq!(
            one_port.ask("elsewhere.test").rcode(),
            ResponseCode::ServFail
        );
        drop(consul);
        let report = Report::of(&gateway);
        let remedies = report.remedies("leftovers", "failure");
        remedies.iter().for_each(|remedy| follow(&vm, remedy));
        assert_reaches_gateway(true);
        assert!(
            one_port.try_ask("elsewhere.test").is_err(),
            "the rules are gone, but not the flow"
        );
        run_ok(command(&vm.prefix, "sh").args(["-c", remedies[0].split('`').nth(1).unwrap()]));
        assert_eq!(
            one_port.ask("elsewhere.test").rcode(),
            ResponseCode::Refused
        );
    });
}
