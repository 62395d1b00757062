//! From installation to removal.

use std::path::PathBuf;

use crate::container::{DNF, Packages};
use crate::support::{RecordType, ResponseCode, wait_until};
use crate::*;

/// Installs, reloads, restarts and upgrades under load.
fn serve_through_every_change(host: &Host, pick: fn(Packages) -> PathBuf) {
    let [first, rebuilt] = [1, 2].map(Packages::build).map(pick);
    host.install(&first);
    assert_eq!(host.service("UnitFileState"), "enabled");
    assert_answers("127.0.0.1:53");
    assert_answers("[::1]:53");
    assert_eq!(host.sh_ok("nft list ruleset"), "");
    host.enable_table();

    let load = steady_load("127.0.0.1:53");
    let process = host.service("MainPID");
    host.edit_config(
        "[[zones]]",
        "[[zones]]\nname = \"in-addr.arpa\"\nprobe = \"consul.service.consul\"\n[[zones]]",
    );
    host.sh_ok("systemctl reload dnsgate");
    assert_eq!((readiness(), host.service("MainPID")), (Some(200), process));
    assert_ne!(
        udp("127.0.0.1:53")
            .ask("7.8.9.10.in-addr.arpa", RecordType::PTR)
            .rcode(),
        ResponseCode::Refused
    );

    for _ in 0..3 {
        load.wait_for_more(20);
        host.restart();
        assert!(host.has_table());
    }
    host.replace_process(|| drop(host.install(&rebuilt)));
    assert_none_lost(load);
    assert!(
        host.sh_ok(&format!("cat {CONFIG}"))
            .contains("in-addr.arpa"),
        "the upgrade lost an edit"
    );
    host.sh_ok(&format!("rm {TABLE_DROP_IN}"));
    assert_eq!(
        host.sh_ok(&format!("readlink /proc/{}/exe", host.service("MainPID"))),
        "/usr/bin/dnsgate"
    );
}

#[track_caller]
fn assert_nothing_runs(host: &Host) {
    assert!(!host.has_table());
    assert_eq!(host.sh("pgrep --list-full --uid dnsgate").stdout, "");
    assert_eq!(
        host.sh_ok("ss --no-header --listening --tcp --udp 'sport = :53 or sport = :9153'"),
        ""
    );
    assert_eq!(host.service("LoadState"), "not-found");
}

fn leftovers(host: &Host) -> String {
    host.sh_ok("find /etc /usr /var/lib /run/dnsgate -path '*dnsgate*' 2>/dev/null | sort")
}

#[test]
fn the_deb_loses_no_query_from_installation_to_purge() {
    on_host(|host| {
        serve_through_every_change(host, |packages| packages.deb);
        host.sh_ok("dpkg --remove dnsgate");
        assert_nothing_runs(host);
        assert!(leftovers(host).contains(CONFIG));
        host.sh_ok("dpkg --purge dnsgate");
        assert_eq!(leftovers(host), "");
    });
}

#[test]
fn the_rpm_loses_no_query_from_installation_to_removal() {
    on_host(|host| {
        host.copy_in(&Packages::build(1).rpm, "/root/early.rpm");
        let refused = host.sh(&format!("{DNF} install /root/early.rpm"));
        assert!(
            refused.stderr.contains("nothing provides glibc >= 2.34"),
            "{refused}"
        );

        host.write("/root/base.spec", include_str!("base-system.spec"));
        host.sh_ok(&format!(
            "rpmbuild -bb --quiet -D '_rpmdir /root' /root/base.spec; {DNF} install /root/noarch/*.rpm"
        ));
        serve_through_every_change(host, |packages| packages.rpm);
        host.sh_ok(&format!("{DNF} remove --noautoremove dnsgate"));
        assert_nothing_runs(host);
        let leftovers = leftovers(host);
        assert!(
            leftovers.contains(&format!("{CONFIG}.rpmsave")),
            "{leftovers}"
        );
        assert!(
            !leftovers.contains("/usr/") && !leftovers.contains("systemd"),
            "{leftovers}"
        );
    });
}

#[test]
fn a_broken_file_never_ends_a_serving_gateway() {
    on_gateway(|host| {
        let (load, process) = (steady_load("127.0.0.1:53"), host.service("MainPID"));
        host.edit_config("[server]", "[server]\nworkers = 7");
        let reload = host.sh("dnsgate reload");
        assert!(
            !reload.success() && reload.stderr.contains("server.workers"),
            "{reload}"
        );

        host.edit_config("workers = 7", "drain = 5s");
        let reload = host.sh("dnsgate reload");
        assert!(
            !reload.success() && reload.stderr.contains("line 6: drain = 5s"),
            "{reload}"
        );
        assert!(!host.sh("systemctl reload dnsgate").success());
        assert!(host.journal("dnsgate").contains("line 6: drain = 5s"));
        assert!(
            host.sh("dnsgate status")
                .stdout
                .contains("line 6: drain = 5s")
        );

        let upgrade = host.install(&Packages::build(2).deb);
        assert!(
            upgrade.stderr.contains("line 6") && upgrade.stderr.contains("left as it is"),
            "{upgrade}"
        );
        assert_eq!((readiness(), host.service("MainPID")), (Some(200), process));
        assert_none_lost(load);

        // Asked to restart all the same, it serves by the last configuration that ran.
        host.restart();
        assert_answers("127.0.0.1:53");
        let doctor = host.sh("dnsgate doctor");
        assert!(
            !doctor.success() && doctor.stdout.contains("line 6: drain = 5s"),
            "{doctor}"
        );

        // With none saved, it fails once and says why, rather than trying for ever.
        host.sh_ok("rm /var/lib/dnsgate/configuration-*");
        assert!(!host.sh("systemctl restart dnsgate").success());
        wait_until("the unit to give up", || {
            host.service("ActiveState") == "failed"
        });
        assert_eq!(host.service("NRestarts"), "0");
    });
}

#[test]
fn no_table_outlives_a_restart_that_fails_or_turns_it_off() {
    on_gateway(|host| {
        host.enable_table();
        host.sh_ok(&format!("rm {TABLE_DROP_IN}"));
        host.restart();
        wait_until("the table to go", || !host.has_table());

        // With no earlier configuration to fall back on.
        host.enable_table();
        host.edit_config("[server]", "[server]\ndrain = 5s");
        host.override_unit("ExecStartPre=/usr/bin/find /var/lib/dnsgate -mindepth 1 -delete");
        assert!(!host.sh("systemctl restart dnsgate").success());
        host.sh_ok("systemctl stop dnsgate");
        assert!(!host.has_table());
    });
}

#[test]
fn an_upgrade_respects_a_disabled_unit_and_removal_clears_a_bypass() {
    on_gateway(|host| {
        host.sh_ok("systemctl disable --now dnsgate; dnsgate nft bypass");
        host.install(&Packages::build(2).deb);
        assert_eq!(
            [host.service("UnitFileState"), host.service("ActiveState")],
            ["disabled", "inactive"]
        );
        assert!(host.has_table());
        host.sh_ok("dpkg --purge dnsgate");
        assert_nothing_runs(host);
    });
}

#[test]
fn it_serves_beside_systemd_resolved_with_no_edit() {
    on_host(|host| {
        host.sh_ok("ip address add 10.1.0.10/32 dev lo; systemctl start systemd-resolved");
        let stub = || {
            udp("127.0.0.53:53")
                .ask("localhost", RecordType::A)
                .addresses()
        };
        assert_eq!(stub(), [Ipv4Addr::LOCALHOST]);

        host.install(&Packages::build(1).deb);
        assert_answers("127.0.0.1:53");
        assert_answers("10.1.0.10:53");
        host.sh_ok("ip route add local 10.1.0.100 dev lo");
        wait_until("the VIP to answer", || {
            udp("10.1.0.100:53").try_ask(SERVICE, RecordType::A).is_ok()
        });

        let load = steady_load("10.1.0.100:53");
        host.restart();
        host.sh_ok("systemctl restart systemd-resolved");
        assert_none_lost(load);
        assert_eq!(stub(), [Ipv4Addr::LOCALHOST]);

        // Started in one transaction, as at boot, the resolver gets its addresses first.
        host.sh_ok("systemctl stop dnsgate systemd-resolved; systemctl add-wants multi-user.target systemd-resolved");
        host.sh_ok("systemctl start multi-user.target");
        wait_until("the gateway to be ready", || readiness() == Some(200));
        assert_eq!(stub(), [Ipv4Addr::LOCALHOST]);
        assert_answers("10.1.0.10:53");
    });
}
