//! Upgrades: from an earlier release and its files, and the check that comes before the restart.

use crate::container::{Packages, project_file};
use crate::support::wait_until;
use crate::*;

const TOKEN: &str = "/etc/dnsgate/consul-token";

#[test]
fn the_configuration_and_state_of_0_1_0_still_serve() {
    on_gateway(|host| {
        let sample = |name| project_file("tests/package/from-0.1.0").join(name);
        host.sh_ok("systemctl stop dnsgate; find /var/lib/dnsgate -mindepth 1 -delete");
        host.copy_in(&sample("dnsgate.toml"), CONFIG);
        host.copy_in(
            &sample("servers-consul.json"),
            "/var/lib/dnsgate/servers-consul.json",
        );
        host.sh_ok(&format!(
            "echo secret >{TOKEN}; chown -R dnsgate: /var/lib/dnsgate"
        ));

        let upgrade = host.install(&Packages::build(2).deb);
        assert!(upgrade.stderr.is_empty(), "{upgrade}");
        wait_until("the saved server to be found good", || {
            readiness() == Some(200)
        });
        assert_answers("127.0.0.1:53");
        assert!(
            host.sh_ok("nft list table inet dnsgate")
                .contains("saddr set 10.0.0.100")
        );
        assert_eq!(
            host.sh_ok(&format!("cat {CONFIG}")),
            include_str!("from-0.1.0/dnsgate.toml").trim()
        );
    });
}

#[test]
#[ignore = "for a release: EARLIER_DEB=FILE cargo test --test package earlier -- --ignored"]
fn an_earlier_release_is_upgraded_under_load_and_its_state_carries_over() {
    let earlier = std::env::var("EARLIER_DEB").expect("the path of an earlier release's deb");
    on_host(|host| {
        host.consul.register("quiet", "other", "10.9.8.6", &[]);
        host.install(std::path::Path::new(&earlier));
        wait_until("the gateway to be ready", || readiness() == Some(200));
        let address_of = |name| {
            udp("127.0.0.1:53")
                .ask(name, support::RecordType::A)
                .addresses()
        };
        assert_eq!(
            address_of("quiet.service.consul"),
            [Ipv4Addr::new(10, 9, 8, 6)]
        );
        host.sh_ok("dnsgate override set pinned.service.consul A 10.9.8.5 --for 1h");

        let load = steady_load("127.0.0.1:53");
        host.replace_process(|| drop(host.install(&Packages::build(1).deb)));
        assert_none_lost(load);
        assert!(
            host.sh_ok("dnsgate status")
                .contains(env!("CARGO_PKG_VERSION"))
        );

        host.consul.signal("STOP");
        assert_eq!(
            address_of("quiet.service.consul"),
            [Ipv4Addr::new(10, 9, 8, 6)]
        );
        assert_eq!(
            address_of("pinned.service.consul"),
            [Ipv4Addr::new(10, 9, 8, 5)]
        );
    });
}

#[test]
fn the_check_sees_the_files_as_the_service_does() {
    on_gateway(|host| {
        let upgrade = Packages::build(2).deb;
        let assert_refused = |file: &str| {
            let process = host.service("MainPID");
            host.sh_ok("dnsgate check");
            let finished = host.install(&upgrade);
            assert!(
                finished.stderr.contains(file) && finished.stderr.contains("left as it is"),
                "{finished}"
            );
            assert_eq!(host.service("MainPID"), process);
        };

        host.sh_ok(&format!(
            "groupadd tokens; echo secret >{TOKEN}; chown root:tokens {TOKEN}; chmod 640 {TOKEN}"
        ));
        host.edit_config(
            "#[zones.consul]",
            &format!("[zones.consul]\ntoken_file = \"{TOKEN}\""),
        );
        assert_refused(TOKEN);

        // Anyone may read this one, but the unit hides /home.
        host.sh_ok("echo secret >/home/token");
        host.edit_config(TOKEN, "/home/token");
        assert_refused("/home/token");

        // What a drop-in gives the service, the check has too. The usual file is still wrong.
        host.write(
            "/etc/other.toml",
            "[[zones]]\nname = 'consul'\n[zones.consul]\n",
        );
        let command = "ExecStart=\nExecStart=/usr/bin/dnsgate run --config /etc/other.toml";
        host.override_unit(&format!(
            "{command}\nSupplementaryGroups=tokens\nEnvironment=CONSUL_HTTP_TOKEN_FILE={TOKEN}"
        ));
        host.restart();
        host.replace_process(|| drop(host.install(&upgrade)));
        host.sh_ok(&format!("chmod 600 {TOKEN}"));
        assert_refused(TOKEN);

        // A service that is stopped is not started into a file that it cannot read.
        host.sh_ok("systemctl stop dnsgate; systemctl revert dnsgate; chmod 600 /home/token");
        assert_refused("/home/token");
    });
}
