//! The rendered start-up scripts, in booted containers. Each script has `consul validate` and
//! `dnsgate check` judge its configuration, and fails if they refuse it.

use std::net::{IpAddr, TcpStream};
use std::time::Duration;
use std::{fs, thread};

use serde_json::json;

use crate::container::Container;
use crate::operator::PROJECT;
use crate::project::{Project, Slot, VIP, available, startup_script};
use crate::support::*;

/// For what needs an election, on a machine that is also booting several containers.
const ELECTION: Duration = Duration::from_secs(90);
const WEB: [u8; 4] = [10, 20, 0, 7];

#[test]
fn a_cluster_boots_answers_and_keeps_its_data() {
    in_own_network(|| {
        if !available() {
            return;
        }
        let project = Project::new();
        let slots = [1, 2, 3].map(|number| project.slot("server", number));
        let vms = each(&slots, Slot::create_vm);

        // With no quorum a server is not ready. Even without dnsgate, it passes autohealing's check.
        boot(&project, &vms[0]);
        assert_eq!(admin_status(&vms[0], "ready"), "503");
        vms[0].sh_ok("systemctl stop dnsgate");
        wait_until("Consul's RPC port to be open", || {
            TcpStream::connect((slots[0].address, 8300)).is_ok()
        });
        vms[0].sh_ok("systemctl start dnsgate");

        each(&vms[1..], |vm| boot(&project, vm));
        slots[0].take_traffic(VIP);
        let web = json!({ "Node": "web-1", "Address": IpAddr::from(WEB), "Service": { "Service": "web", "Port": 80 } });
        wait_until_within("a registration", ELECTION, || {
            put(&project, true, "catalog/register", &web.to_string()).success()
        });
        each_answers(&project, &slots);
        access_is_limited(&project, &slots[0], &vms[0]);

        a_second_boot_changes_nothing(&project, &vms[0]);
        the_units_return_without_the_script(&vms[1]);
        a_snapshot_restores(&project, &vms);
        each_answers(&project, &slots);
        restored_tokens_cover_a_renamed_deployment(&project, &vms[0]);

        // Every boot disk is lost at once, so the service can come only from the data disks.
        each(&vms, |vm| vm.sh_ok("systemctl stop var-lib-consul.mount"));
        drop(vms);
        let gateway = project.slot("gateway", 4);
        let slots: Vec<_> = slots.into_iter().chain([gateway]).collect();
        let vms = each(&slots, |slot| {
            let vm = slot.create_vm();
            // Takes the number that Consul's user had.
            vm.sh_ok("useradd --system another");
            assert!(!boot(&project, &vm).contains("formatting"));
            vm
        });
        each_answers(&project, &slots);

        // Discovery works through TLS and ACLs, on a server and on the lone gateway.
        for vm in [&vms[0], &vms[3]] {
            wait_until_within("three good backends", ELECTION, || {
                vm.sh_ok("dnsgate status --json | jq -c '[.zones[].backends[].state]'")
                    == r#"["good","good","good"]"#
            });
            wait_until("doctor to find no failure", || {
                vm.sh("dnsgate doctor").success()
            });
        }

        // The gateway has `rewrite_source = false`, so it follows the load balancer to a new address as it runs.
        let new_vip = "10.10.0.200";
        slots[3].add_vip(new_vip);
        answers_at(&project, &slots[3], new_vip);
    });
}

#[test]
fn boot_stops_at_a_disk_package_or_secret_that_it_cannot_trust() {
    in_own_network(|| {
        if !available() {
            return;
        }
        let project = Project::new();
        let slot = project.slot("server", 1);
        let (vm, device) = (slot.create_vm(), &slot.disk.device);
        let refuses = |cause: &str| {
            let boot = run(&mut startup_script(&vm));
            assert!(!boot.success() && boot.stderr.contains(cause), "{boot}");
            assert_eq!(vm.property("consul", "ActiveState"), "inactive");
            assert_eq!(
                vm.property("dnsgate-boot-retry.timer", "SubState"),
                "waiting"
            );
        };

        let damaged_ext4 =
            format!("mkfs.ext4 -qF {device}; dd if=/dev/zero of={device} bs=4k count=1");
        for (prepare, cause) in [
            (format!("mkswap {device}"), "it holds swap"),
            (damaged_ext4, "it holds unknown data"),
        ] {
            let before = vm.sh_ok(&format!("({prepare}) >&2; cksum {device}"));
            refuses(cause);
            assert_eq!(vm.sh_ok(&format!("cksum {device}")), before);
        }
        vm.sh_ok(&format!("dd if=/dev/zero of={device} bs=16M count=1"));

        let while_altered = |file: &str, text: &str, cause: &str| {
            let (path, original) = (
                project.operator.path(file),
                project.operator.path("original"),
            );
            fs::rename(&path, &original).unwrap();
            fs::write(&path, text).unwrap();
            refuses(cause);
            fs::rename(&original, &path).unwrap();
        };
        while_altered(
            "packages/consul.zip",
            "another file",
            "consul.zip has SHA-256",
        );
        assert!(!vm.sh("command -v consul").success());
        while_altered(
            "secrets/consul-agent-token",
            "hunter2",
            "consul-agent-token/versions/latest must be a UUID",
        );
        while_altered(
            "secrets/consul-gossip-key",
            "\u{feff}AAAA",
            "no byte order mark",
        );
        while_altered(
            "secrets/consul-gossip-key",
            "not-base64",
            "Consul refuses the new configuration",
        );

        // None of that left anything in the way.
        boot_waits_for_another_apt(&project, &vm);
        assert_eq!(
            vm.sh_ok("systemctl is-active consul dnsgate"),
            "active\nactive"
        );
        newer_keys_are_set_if_consul_knows_them(&vm);

        // A lone server has no leader, so it can take no snapshot.
        assert!(!vm.sh("systemctl start consul-snapshot.service").success());
        wait_for_log(
            &project,
            "consul-snapshots",
            "ERROR",
            "no snapshot was saved",
        );

        a_certificate_near_its_end_is_reported(&project, &vm);
        a_newer_consul_gets_no_default_token(&project, &vm);
    });
}

/// Boots an image that lacks a tool, while another apt updates the package lists.
fn boot_waits_for_another_apt(project: &Project, vm: &Container) {
    vm.sh_ok(include_str!("move-unzip-to-a-mirror"));
    let pause = "touch /run/apt-paused; while test -e /run/apt-paused; do sleep 0.1; done";
    vm.sh_ok(&format!(
        "systemd-run apt-get update -o 'APT::Update::Pre-Invoke::={pause}'"
    ));
    wait_until("apt to hold its lock", || {
        vm.sh("test -e /run/apt-paused").success()
    });

    let log = project.operator.path("console");
    let console = || fs::read_to_string(&log).unwrap();
    let boot = Process::spawn(&mut startup_script(vm), &log);
    wait_until("boot to wait", || {
        console().contains("waiting for apt's lock")
    });
    vm.sh_ok("rm /run/apt-paused");
    let status = wait_for_within("boot to end", ELECTION, || boot.exit_status());
    assert!(
        status.success() && console().contains("Setting up unzip"),
        "{}",
        console()
    );
}

fn newer_keys_are_set_if_consul_knows_them(vm: &Container) {
    for (key, settings) in [
        (
            ".server_rejoin_age_max",
            json!({ "server_rejoin_age_max": "1h" }),
        ),
        (
            ".acl.tokens.dns",
            json!({ "acl": { "tokens": { "dns": "any" } } }),
        ),
    ] {
        vm.write("/root/trial.json", &settings.to_string());
        let is_known = vm
            .sh("consul validate /etc/consul.d /root/trial.json")
            .success();
        assert_eq!(consul_setting(vm, key).is_some(), is_known, "{key}");
    }
}

/// A value in Consul's installed files.
fn consul_setting(vm: &Container, key: &str) -> Option<String> {
    let value = vm.sh_ok(&format!("jq -r '{key} // empty' /etc/consul.d/*.json"));
    Some(value).filter(|value| !value.is_empty())
}

/// No release with `acl.tokens.dns` can be installed here, so a program that accepts every key stands in for one.
fn a_newer_consul_gets_no_default_token(project: &Project, vm: &Container) {
    vm.write(
        "/root/consul",
        "#!/bin/sh\n[ $1 = validate ] || exec sleep infinity\n",
    );
    vm.sh_ok("chmod +x /root/consul; mv /root/consul /usr/local/bin/consul");
    boot(project, vm);

    let token = project
        .operator
        .secret("consul-dns-token")
        .trim()
        .to_owned();
    assert_eq!(
        vm.sh_ok("bash -c 'source /opt/dnsgate-boot/server.sh; token dns'"),
        token
    );
    assert_eq!(consul_setting(vm, ".acl.tokens.dns"), Some(token));
    assert_eq!(consul_setting(vm, ".acl.tokens.default"), None);
    assert_eq!(
        consul_setting(vm, ".server_rejoin_age_max").unwrap(),
        "8760h"
    );
}

fn a_certificate_near_its_end_is_reported(project: &Project, vm: &Container) {
    assert_eq!(
        vm.property("consul-certificates.timer", "SubState"),
        "waiting"
    );
    let entries = || project.google.log_entries.lock().len();
    let before = entries();
    vm.sh_ok("systemctl start consul-certificates.service");
    assert_eq!(entries(), before, "a new certificate was reported");

    vm.sh_ok("cd /etc/consul.d/tls; openssl req -x509 -key key.pem -days 89 -subj /CN=server -out certificate.pem");
    vm.sh_ok("systemctl start consul-certificates.service");
    wait_for_log(
        project,
        "consul-certificates",
        "ERROR",
        "tls_certificate expires on",
    );
}

fn wait_for_log(project: &Project, log: &str, severity: &str, message: &str) {
    let name = format!("projects/{PROJECT}/logs/{log}");
    let entry = wait_for(&format!("an entry of severity {severity} in {log}"), || {
        let entries = project.google.log_entries.lock();
        entries
            .iter()
            .find(|entry| entry["logName"] == name && entry["severity"] == severity)
            .cloned()
    });
    let text = entry["jsonPayload"]["message"].as_str().unwrap();
    assert!(text.starts_with(message), "{entry}");
}

fn each<T: Sync, R: Send>(items: &[T], action: impl Fn(&T) -> R + Sync) -> Vec<R> {
    thread::scope(|scope| {
        let threads: Vec<_> = items
            .iter()
            .map(|item| scope.spawn(|| action(item)))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    })
}

/// Runs the start-up script, whose output goes to the serial console, and returns that output.
fn boot(project: &Project, vm: &Container) -> String {
    let boot = run(&mut startup_script(vm));
    assert!(boot.success(), "{boot}");
    let console = boot.to_string();
    for secret in ["gossip-key", "management-token", "agent-token", "dns-token"] {
        assert!(
            !console.contains(project.operator.secret(&format!("consul-{secret}")).trim()),
            "{secret} was printed"
        );
    }
    console
}

fn admin_status(vm: &Container, route: &str) -> String {
    vm.sh_ok(&format!(
        "curl -so /dev/null -w '%{{http_code}}' http://127.0.0.1:9153/{route}"
    ))
}

/// A write to Consul's API on the load balancer's address.
fn put(project: &Project, with_token: bool, path: &str, body: &str) -> Finished {
    let token = if with_token {
        project.operator.secret("consul-management-token")
    } else {
        String::new()
    };
    run(command(&[], "curl")
        .args([
            "-q",
            "-fsS",
            "--noproxy",
            "*",
            "--request",
            "PUT",
            "--data",
            body,
        ])
        .args(["--header", &format!("X-Consul-Token: {token}")])
        .args([
            "--resolve",
            &format!("consul.service.consul:8501:{VIP}"),
            "--cacert",
        ])
        .arg(project.operator.path("consul-ca/consul-agent-ca.pem"))
        .arg(format!("https://consul.service.consul:8501/v1/{path}")))
}

fn each_answers(project: &Project, slots: &[Slot]) {
    for slot in slots {
        answers_at(project, slot, VIP);
    }
}

fn answers_at(project: &Project, slot: &Slot, vip: &str) {
    slot.take_traffic(vip);
    for transport in TRANSPORTS {
        wait_until_within(
            &format!("{} to resolve web at {vip}", slot.name),
            ELECTION,
            || {
                let reply = project
                    .cloud_dns(vip, transport)
                    .try_ask("web.service.consul", RecordType::A);
                reply.is_ok_and(|reply| {
                    reply.addresses() == [IpAddr::from(WEB)] && reply.extended_error().is_none()
                })
            },
        );
    }
}

fn access_is_limited(project: &Project, slot: &Slot, vm: &Container) {
    let anonymous = put(project, false, "kv/key", "value");
    assert!(anonymous.stderr.contains("403"), "{anonymous}");
    assert!(http((slot.address, 8500).into(), "GET", "/v1/status/leader", "").is_err());

    let unnamed_client = Client::new(Transport::Udp, (slot.address, 53).into());
    assert_eq!(
        unnamed_client
            .ask("web.service.consul", RecordType::A)
            .rcode(),
        ResponseCode::Refused
    );

    assert_eq!(
        vm.sh_ok("find /etc/consul.d /etc/dnsgate/consul-token -type f -perm /o=r"),
        ""
    );
    wait_until("the source rewrite and notrack", || {
        let table = vm.sh("nft list table inet dnsgate").stdout;
        table.contains(VIP) && table.contains("notrack")
    });
    wait_until("both tokens to be created", || {
        ["ActiveState", "Result"].map(|name| vm.property("consul-tokens", name))
            == ["inactive", "success"]
    });
}

fn a_second_boot_changes_nothing(project: &Project, vm: &Container) {
    let state = || {
        let files = vm.sh_ok(
            "find /etc/consul.d /etc/dnsgate /etc/fstab -type f -printf '%p %i %T@\\n' | sort",
        );
        let mounts = vm.sh_ok("grep /var/lib/consul /proc/mounts");
        let processes = ["consul", "dnsgate"].map(|unit| vm.property(unit, "InvocationID"));
        (
            files,
            mounts,
            processes,
            project.google.downloads.lock().len(),
        )
    };
    let before = state();
    boot(project, vm);
    assert_eq!(state(), before);

    let mut downloads = project.google.downloads.lock().clone();
    downloads.sort();
    downloads.dedup();
    assert_eq!(
        downloads,
        [("consul.zip".into(), false), ("dnsgate.deb".into(), true)],
        "credentials go only to Google"
    );
}

/// What a reboot does, short of losing the container's in-memory root.
fn the_units_return_without_the_script(vm: &Container) {
    let units = "dnsgate consul consul-snapshot.timer var-lib-consul.mount";
    vm.sh_ok(&format!(
        "systemctl stop {units}; systemctl isolate multi-user.target"
    ));
    assert_eq!(
        vm.sh(&format!("systemctl is-active {units}")).stdout,
        "active\n".repeat(4)
    );
    assert!(
        !vm.journal("consul").contains("starting leave"),
        "a stopping server must stay in the Raft peer set"
    );
}

fn restored_tokens_cover_a_renamed_deployment(project: &Project, vm: &Container) {
    let token = project.operator.secret("consul-agent-token");
    let register = format!(
        r#"curl -fsS -X PUT -H 'X-Consul-Token: {}' -d '{{"Node": "moved-1", "Address": "10.10.0.21"}}' {}"#,
        token.trim(),
        "http://127.0.0.1:8500/v1/catalog/register"
    );
    wait_until_within("a refusal", ELECTION, || {
        vm.sh(&register).stderr.contains("403")
    });
    vm.sh_ok(r#"sed -i 's/"name":"consul"/"name":"moved"/' /opt/dnsgate-boot/server.json"#);
    vm.sh_ok("systemctl restart consul-tokens");
    wait_until_within("the agent token to cover the new name", ELECTION, || {
        vm.sh(&register).success()
    });
}

/// Leaves the service `web` deleted unless the restore brings it back.
fn a_snapshot_restores(project: &Project, vms: &[Container]) {
    let snapshot = wait_for_within("the leader's snapshot", ELECTION, || {
        each(vms, |vm| vm.sh("systemctl start consul-snapshot.service"));
        Some(
            fs::read_dir(project.operator.path("uploads"))
                .unwrap()
                .next()?
                .unwrap()
                .path(),
        )
    });
    wait_for_log(
        project,
        "consul-snapshots",
        "INFO",
        "saved gs://snapshots/consul/",
    );
    wait_until_within("web to be gone", ELECTION, || {
        put(project, true, "catalog/deregister", r#"{"Node": "web-1"}"#);
        let reply = project
            .cloud_dns(VIP, Transport::Udp)
            .try_ask("web.service.consul", RecordType::A);
        reply.is_ok_and(|reply| reply.rcode() == ResponseCode::NXDomain)
    });

    vms[0].copy_in(&snapshot, "/root/saved.snap");
    let token = project.operator.secret("consul-management-token");
    vms[0].sh_ok("consul snapshot inspect /root/saved.snap");
    wait_until_within("the restore", ELECTION, || {
        vms[0]
            .sh(&format!(
                "CONSUL_HTTP_TOKEN={token} consul snapshot restore /root/saved.snap"
            ))
            .success()
    });
}
