//! The table `inet dnsgate`: what it does, and how it is kept.

use std::{
    fs,
    net::SocketAddr,
    os::unix::fs::PermissionsExt,
    time::{Duration, Instant},
};

use crate::{lab::*, support::*};

/// Any use of state turns connection tracking on for the whole host.
const STATEFUL: &str =
    "table inet host { chain input { type filter hook input priority 0; ct state new counter; }; }";
const EVERYTHING: &str = "[nftables]\nenabled = true\nnotrack = true\nrewrite_source = '10.1.0.100'\ndrop_unlisted = true\n";

fn repairs(gateway: &Gateway) -> f64 {
    gateway.metric("dnsgate_nftables_repairs_total", &[])
}

fn wait_state(gateway: &Gateway, state: &str) -> serde_json::Value {
    wait_for(state, || {
        Some(gateway.status()["nftables"].take()).filter(|table| table["state"] == state)
    })
}

/// Writes the script that `program = '{dir}/nft'` names.
pub fn provide_nft(gateway: &Gateway, script: &str) {
    let draft = gateway.dir().join("draft");
    fs::write(&draft, format!("#!/bin/sh\n{script}\n")).unwrap();
    fs::set_permissions(&draft, fs::Permissions::from_mode(0o755)).unwrap();
    fs::rename(draft, gateway.dir().join("nft")).unwrap();
}

#[test]
fn ten_thousand_queries_add_no_conntrack_entry() {
    in_lab(|| {
        let (_consul, zone) = remote_consul();
        let zone = format!("{zone}min_ttl = '1m'\n");
        let vm = Vm::behind_balancer(10);
        vm.nft(STATEFUL);
        let gateway = vm.start(&format!("{UNTRACKED}{zone}"));
        vm.wait_serving();
        for index in 0..10_000 {
            let transport = if index % 50 < 2 {
                Transport::Tcp
            } else {
                Transport::Udp
            };
            let (from, to) = if index % 2 == 0 {
                (FORWARDER, VIP)
            } else {
                (FORWARDER6, VIP6)
            };
            assert_eq!(
                client(transport, from, to).ask(NAME, RecordType::A).rcode(),
                ResponseCode::NoError
            );
        }
        assert!(
            dig(&vm.prefix, "127.0.0.1:53".parse().unwrap(), &[NAME]).contains("ANSWER SECTION")
        );
        assert_eq!(vm.tracked_dns_flows(), 0);

        gateway.write_config(&vm.config(&format!("{ENABLED}{zone}")));
        cli(&gateway, "reload");
        wait_until("notrack to go", || !vm.table().contains("notrack"));
        assert_resolves(FORWARDER, VIP);
        assert_eq!(vm.tracked_dns_flows(), 2);
        assert_eq!(repairs(&gateway), 0.0);
    });
}

#[test]
fn a_hundred_repairs_a_kill_and_a_restart_leave_one_identical_table() {
    in_lab(|| {
        let (_consul, zone) = remote_consul();
        let vm = Vm::behind_balancer(10);
        let mut gateway = vm.start(&format!("{EVERYTHING}{zone}"));
        wait_state(&gateway, "installed");
        let original = vm.table();
        let damage = [
            "flush ruleset",
            "delete table inet dnsgate",
            "flush table inet dnsgate",
            "flush chain inet dnsgate rewrite",
            "add rule inet dnsgate inbound udp dport 9 counter",
            "add element inet dnsgate allow_ipv4 { 198.51.100.0/24 }",
            "flush set inet dnsgate allow_ipv4",
            "add chain inet dnsgate extra",
            "add counter inet dnsgate extra",
            "add table inet dnsgate { flags dormant; }",
            "add rule inet dnsgate inbound meta l4proto sctp ct zone set 7",
        ];
        let traffic = Traffic::start(&[Transport::Udp]);
        let repair = |script: &&str| {
            let start = Instant::now();
            vm.nft(script);
            wait_until(script, || vm.table() == original);
            start.elapsed()
        };
        let mut times: Vec<_> = damage.iter().cycle().take(100).map(repair).collect();
        times.sort();
        println!("repairs: median {:?}, slowest {:?}", times[50], times[99]);
        // Polling alone would take 2 s for each.
        assert!(times[10] < Duration::from_secs(1));
        traffic.assert_nothing_lost();
        wait_until("the count", || repairs(&gateway) == 100.0);
        assert!(gateway.log().contains("repaired the nftables table"));
        assert!(gateway.log().matches("repaired").count() < 50);

        gateway.spawn();
        gateway.wait_ready();
        wait_state(&gateway, "installed");
        assert_eq!(vm.nft("list ruleset"), original);
    });
}

#[test]
fn foreign_tables_stay_as_they_are_from_start_to_stop() {
    in_lab(|| {
        let (_consul, zone) = remote_consul();
        let vm = Vm::behind_balancer(10);
        vm.nft(
            "table ip dnsgate { chain namesake { counter; }; }
            table inet exotic {
                map marks { typeof ip saddr . meta cpu : meta mark; }
                chain input { type filter hook input priority 0; meta hour \"03:00\"-\"03:01\" tcp dport 9 counter; }
            }",
        );
        let listed = run_ok(command(&vm.prefix, "nft").args(["--json", "list", "ruleset"]));
        assert!(serde_json::from_str::<nftables::schema::Nftables>(&listed).is_err());
        let list = || run_ok(command(&vm.prefix, "nft").args(["--handle", "list", "ruleset"]));
        let before = list();

        let gateway = vm.start(&format!("{EVERYTHING}{zone}"));
        wait_state(&gateway, "installed");
        assert!(list().starts_with(&before));
        assert_resolves(FORWARDER, VIP);
        gateway.signal("TERM");
        assert!(gateway.wait_exit().success());
        assert_eq!(list(), before);
    });
}

#[test]
fn the_table_follows_reloads_and_outlives_a_restart() {
    in_lab(|| {
        let (_consul, zone) = remote_consul();
        let vm = Vm::behind_balancer(10);
        let gateway = vm.start(&zone);
        for (settings, state) in [
            (ENABLED, "installed"),
            ("", "disabled"),
            (EVERYTHING, "installed"),
        ] {
            assert_eq!(vm.table().is_empty(), state == "installed");
            gateway.write_config(&vm.config(&format!("{settings}{zone}")));
            cli(&gateway, "reload");
            wait_state(&gateway, state);
        }
        gateway.signal("USR2");
        assert!(gateway.wait_exit().success());
        assert!(vm.table().contains("saddr set 10.1.0.100"));
    });
}

#[test]
fn dns_goes_on_when_nft_is_missing_hangs_or_is_denied() {
    in_lab(|| {
        let (_consul, zone) = remote_consul();
        let vm = Vm::behind_balancer(10);
        let assert_reports = |gateway: &Gateway, cause: &str| {
            assert_resolves(FORWARDER, VIP);
            wait_until(cause, || {
                wait_state(gateway, "failed")["error"]
                    .to_string()
                    .contains(cause)
            });
            gateway.wait_log(cause);
            let doctor = gateway.cli(&["doctor"]);
            assert!(
                !doctor.success() && doctor.stdout.contains(cause),
                "{doctor}"
            );
        };

        let denied = vm
            .gateway(&format!("{ENABLED}{zone}"))
            .prefix(&vm.unprivileged("+net_bind_service"));
        assert_reports(&started(denied), "CAP_NET_ADMIN");

        let gateway = vm.start(&format!("{UNTRACKED}program = '{{dir}}/nft'\n{zone}"));
        assert_reports(&gateway, "was not found");
        // It hangs only the once, so that no process outlives the test.
        provide_nft(
            &gateway,
            "mkdir \"$0.hung\" 2>/dev/null && exec sleep 20; exec nft \"$@\"",
        );
        wait_until("nft to hang", || gateway.dir().join("nft.hung").exists());
        assert_resolves(FORWARDER, VIP);
        gateway.wait_log("timed out");
        wait_state(&gateway, "installed");
        assert!(vm.table().contains("notrack"));
    });
}

#[test]
fn a_bypass_that_lands_in_the_middle_of_a_repair_or_a_stop_survives() {
    in_lab(|| {
        let (_consul, zone) = remote_consul();
        let vm = Vm::behind_balancer(10);
        let mut gateway = vm.gateway(&format!("{UNTRACKED}program = '{{dir}}/nft'\n{zone}"));
        // Installs the file `race`, if there is one, between the gateway's look and its change.
        let script = r#"input=$(cat)
            case $input in *'"create"'* | *'"delete"'*) [ ! -e race ] || { nft -f race; rm race; } ;; esac
            printf %s "$input" | nft "$@""#;
        provide_nft(&gateway, script);
        let bypass = format!("flush ruleset\n{}", cli(&gateway, "nft show --bypass"));
        for damage in [
            Some("flush ruleset"),
            Some("flush table inet dnsgate"),
            None,
        ] {
            vm.nft("flush ruleset");
            gateway.spawn();
            gateway.wait_ready();
            wait_state(&gateway, "installed");
            fs::write(gateway.dir().join("race"), &bypass).unwrap();
            if let Some(script) = damage {
                vm.nft(script);
                wait_state(&gateway, "bypassed");
            }
            gateway.signal("TERM");
            assert!(gateway.wait_exit().success());
            assert!(vm.table().contains("chain bypass"), "{damage:?}");
        }
    });
}

#[test]
fn unlisted_clients_are_dropped_early_and_refused_without_the_table() {
    in_lab(|| {
        let (_consul, zone) = remote_consul();
        let vm = Vm::behind_balancer(10);
        let allow = "allow = ['35.199.192.0/19', '35.199.192.0/24']\n";
        let gateway = vm.start(&format!("{allow}{ENABLED}drop_unlisted = true\n{zone}"));
        vm.wait_serving();
        assert_resolves(FORWARDER, VIP);
        assert_unanswered(STRANGER, VIP);
        assert_unanswered(FORWARDER6, VIP6);
        let dropped = || {
            gateway.metric(
                "dnsgate_nftables_packets_total",
                &[("counter", "dropped_unlisted")],
            )
        };
        wait_until("the counter", || dropped() >= 4.0);

        gateway.write_config(&vm.config(&format!("{allow}{zone}")));
        cli(&gateway, "reload");
        wait_state(&gateway, "disabled");
        assert_eq!(
            client(Transport::Udp, STRANGER, VIP)
                .ask(NAME, RecordType::A)
                .rcode(),
            ResponseCode::Refused
        );
    });
}

#[test]
fn port_53_is_redirected_to_an_unprivileged_listener() {
    in_lab(|| {
        let (_consul, zone) = remote_consul();
        let vm = Vm::behind_balancer(10);
        for listen in [
            "['0.0.0.0:5353', '[::]:5353']",
            "['10.1.0.100:5354', '[fd20:2::100]:5354']",
        ] {
            let config = format!("listen = {listen}\n{ENABLED}redirect = true\n{zone}");
            let gateway = started(vm.gateway(&config).prefix(&vm.unprivileged("+net_admin")));
            wait_state(&gateway, "installed");
            assert_resolves(FORWARDER, VIP);
            assert_resolves(FORWARDER6, VIP6);
            let local = dig(&vm.prefix, SocketAddr::new(VIP, 53), &[NAME]);
            assert!(local.contains("ANSWER SECTION"), "{local}");
            run_ok(command(&vm.prefix, "conntrack").arg("--flush"));
        }
    });
}

#[test]
fn show_needs_no_privilege_and_prints_what_apply_installs() {
    in_lab(|| {
        let vm = Vm::behind_balancer(10);
        for config in [
            ENABLED.to_owned(),
            EVERYTHING.to_owned(),
            format!(
                "allow = ['0.0.0.0/0', '::1/128']\nlisten = ['10.1.0.10:5353', '[::]:5353']\n{EVERYTHING}redirect = true"
            ),
            UNTRACKED.to_owned(),
        ] {
            let commands = vm.gateway(&config);
            let unprivileged = vm.gateway(&config).prefix(&vm.unprivileged("-all"));
            for (show, install) in [
                ("nft show", "nft apply"),
                ("nft show --bypass", "nft bypass"),
            ] {
                vm.nft(&cli(&unprivileged, show));
                let shown = vm.table();
                assert!(cli(&commands, "nft remove").contains("removed"));
                assert!(cli(&commands, "nft remove").contains("no table"));
                cli(&commands, install);
                assert_eq!(vm.nft("list ruleset"), shown);

                let refused = unprivileged.cli(&["nft", "remove"]);
                assert!(
                    !refused.success() && refused.stderr.contains("run as root"),
                    "{refused}"
                );
                cli(&commands, "nft remove");
            }
        }
    });
}
