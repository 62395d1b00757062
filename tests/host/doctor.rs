//! Each of `doctor`'s findings, on a host that really has the fault.

use std::{fs, net::SocketAddr, os::unix::fs::OpenOptionsExt};

use serde_json::{Value, json};

use crate::{lab::*, support::*};

pub struct Report(Vec<Value>);

impl Report {
    #[track_caller]
    pub fn of(gateway: &Gateway) -> Self {
        let doctor = gateway.cli(&["doctor", "--json"]);
        let document: Value =
            serde_json::from_str(&doctor.stdout).unwrap_or_else(|_| panic!("{doctor}"));
        let findings = document["findings"].as_array().unwrap().clone();
        let failures = findings
            .iter()
            .filter(|finding| finding["status"] == "failure")
            .count();
        assert_eq!(
            (&document["failures"], doctor.success()),
            (&json!(failures), failures == 0),
            "{doctor}"
        );
        assert!(
            findings
                .iter()
                .all(|it| (it["status"] == "ok") == it["remedy"].is_null()),
            "{doctor}"
        );
        Self(findings)
    }

    /// Returns the remedy of a finding whose message has these words.
    #[track_caller]
    pub fn expect(&self, step: &str, status: &str, words: &str) -> &str {
        let mut findings = self
            .0
            .iter()
            .filter(|finding| finding["step"] == step && finding["status"] == status);
        let found = findings.find(|finding| finding["message"].as_str().unwrap().contains(words));
        let found = found.unwrap_or_else(|| {
            panic!(
                "no {status} at {step} with {words:?} in {:#}",
                json!(self.0)
            )
        });
        found["remedy"].as_str().unwrap_or_default()
    }

    pub fn remedies(&self, step: &str, status: &str) -> Vec<&str> {
        let findings = self
            .0
            .iter()
            .filter(|finding| finding["step"] == step && finding["status"] == status);
        findings
            .map(|finding| finding["remedy"].as_str().unwrap())
            .collect()
    }

    #[track_caller]
    pub fn expect_clean(&self, step: &str) {
        let findings: Vec<_> = self
            .0
            .iter()
            .filter(|finding| finding["step"] == step)
            .collect();
        assert!(
            !findings.is_empty() && findings.iter().all(|it| it["status"] == "ok"),
            "{:#}",
            json!(findings)
        );
    }
}

/// Runs the last command that a remedy gives, as an operator would paste it.
pub fn follow(vm: &Vm, remedy: &str) {
    let (_, pasted) = remedy.rsplit_once("sudo ").unwrap();
    run_ok(command(&vm.prefix, "sh").args(["-c", pasted]));
}

/// Runs the `dnsgate` commands of a remedy.
pub fn follow_with(gateway: &Gateway, remedy: &str) {
    for words in remedy.split("sudo dnsgate ").skip(1) {
        cli(gateway, words.trim_end_matches([' ', '&']));
    }
}

fn with_api(zone: &str) -> String {
    format!(
        "{zone}[zones.consul]\nhttp = 'http://{NEIGHBOUR}:{}'\ndiscover = false\n",
        Consul::HTTP_PORT
    )
}

#[test]
fn a_healthy_host_has_no_finding_and_speaks_of_the_cloud_once_it_is_heard() {
    in_lab(|| {
        let (_consul, zone) = remote_consul();
        let vm = Vm::behind_balancer(10);
        let gateway = vm.gateway(&format!(
            "vips = ['{VIP}', '{VIP6}']\n{ENABLED}{}",
            with_api(&zone)
        ));
        let stopped = Report::of(&gateway);
        stopped.expect("gateway", "warning", "not running");
        stopped.expect("port", "ok", "0.0.0.0:53 is free");
        stopped.expect("backends", "ok", "is good");
        assert_eq!(vm.nft("list ruleset"), "");

        let gateway = started(gateway);
        vm.wait_serving();
        assert_resolves(NEIGHBOUR, VIP);
        let text = cli(&gateway, "doctor");
        let has_word = |word| text.to_lowercase().contains(word);
        assert!(
            !["cloud", "google"].into_iter().any(has_word)
                && text.ends_with("\n0 failures, 0 warnings\n"),
            "{text}"
        );
        assert_resolves(FORWARDER, VIP);
        let text = cli(&gateway, "doctor");
        assert!(
            text.contains("last heard") && text.ends_with("\n0 failures, 0 warnings\n"),
            "{text}"
        );
        println!("{text}");

        vm.nft("flush ruleset");
        gateway.wait_log("repaired");
        Report::of(&gateway).expect("table", "warning", "repairs since the start: 1");
        gateway.write_config(&vm.config(&format!("{ENABLED}drop_unlisted = true\n{zone}")));
        Report::of(&gateway).expect("table", "warning", "does not have the rules");
        gateway
            .write_config(&vm.config(&format!("listen = ['10.1.0.10:54']\nworkers = 3\n{zone}")));
        assert!(!gateway.cli(&["reload"]).success());
        let report = Report::of(&gateway);
        report.expect("gateway", "warning", "the last reload failed");
        report.expect("port", "warning", "does not listen on 10.1.0.10:54");
        report.expect("table", "warning", "though nftables.enabled is false");
    });
}

#[test]
fn faults_in_the_configuration_are_named() {
    in_lab(|| {
        let (_consul, zone) = remote_consul();
        let vm = Vm::behind_balancer(10);
        Report::of(&vm.gateway("wrokers = 2")).expect("configuration", "failure", "wrokers");
        let report =
            Report::of(&vm.gateway(&format!("{}token_file = '{{dir}}/absent'", with_api(&zone))));
        report.expect("configuration", "failure", "absent");

        let server = format!(
            "[server]\nlisten = ['10.1.0.10:53']\nallow = ['10.0.0.0/8']\nvips = ['{VIP}']\n{CLOUD_DNS}"
        );
        let gateway = Gateway::new(&format!("{server}[nftables]\ndrop_unlisted = true\n{zone}"))
            .prefix(&vm.prefix);
        let report = Report::of(&gateway);
        report.expect("forwarder", "warning", "server.allow lacks");
        report.expect(
            "vip",
            "failure",
            "no address in server.listen covers 10.1.0.100",
        );
        report.expect("configuration", "warning", "drop_unlisted makes no rule");
        report.expect("firewall", "warning", "health probes cannot reach /ready");
        report.expect("recursors", "ok", "not checked");

        let other_family = Report::of(&vm.gateway(&format!("vips = ['{VIP6}']\n{zone}")));
        assert!(
            other_family
                .expect("firewall", "warning", "cannot reach /ready")
                .contains("[::]:9153")
        );

        let admin = "[admin]\nlisten = '0.0.0.0:9153'\nallow = ['10.0.0.0/8']\n";
        let report = Report::of(
            &Gateway::new(&format!("[server]\n{CLOUD_DNS}{admin}{zone}"))
                .prefix(&vm.unprivileged("-all")),
        );
        report.expect("firewall", "warning", "admin.allow refuses");
        assert_eq!(
            report.expect("leftovers", "warning", "not checked"),
            "sudo dnsgate doctor"
        );
    });
}

#[test]
fn whoever_holds_port_53_is_named() {
    in_lab(|| {
        let backend = Backend::start();
        let gateway = Gateway::new(&format!(
            "[server]\nlisten = ['0.0.0.0:53']\n{}",
            zone("consul", &[backend.addr])
        ));
        let stub = Backend::start_at("127.0.0.53:53".parse().unwrap());
        let report = Report::of(&gateway);
        report.expect_clean("port");
        report.expect("port", "ok", "systemd-resolved's 127.0.0.53:53");

        let name = fs::read_to_string("/proc/self/comm").unwrap();
        let holds = |address: &str| {
            format!(
                "{} (pid {}) holds {address}",
                name.trim(),
                std::process::id()
            )
        };
        let squatter = Backend::start_at("10.1.0.1:53".parse().unwrap());
        Report::of(&gateway).expect("port", "warning", &holds("10.1.0.1:53"));
        stub.kill();
        Report::of(&gateway).expect("port", "failure", &holds("10.1.0.1:53"));
        assert!(!gateway.cli(&["run"]).success());
        squatter.kill();

        let _wildcard = std::net::UdpSocket::bind("0.0.0.0:53").unwrap();
        let _admin = std::net::TcpListener::bind(gateway.admin).unwrap();
        let report = Report::of(&gateway);
        report.expect("port", "failure", &holds("0.0.0.0:53"));
        let remedy = report.expect("port", "failure", &holds(&gateway.admin.to_string()));
        assert!(remedy.contains("admin.listen"));
    });
}

#[test]
fn a_missing_vip_route_fails_and_the_remedy_mends_it() {
    in_lab(|| {
        let (_consul, zone) = remote_consul();
        let vm = Vm::new(10);
        vm.attract_traffic();
        let gateway = vm.start(&format!(
            "vips = ['{VIP6}']\n{ENABLED}rewrite_source = '{VIP}'\n{zone}"
        ));
        let report = Report::of(&gateway);
        for (vip, forwarder) in [(VIP, FORWARDER), (VIP6, FORWARDER6)] {
            follow(
                &vm,
                report.expect("vip", "failure", &format!("{vip} has no local route")),
            );
            assert_resolves(forwarder, vip);
        }
        Report::of(&gateway).expect_clean("vip");
    });
}

#[test]
fn leftover_tables_are_named_though_a_local_query_passes() {
    in_lab(|| {
        let (_consul, zone) = remote_consul();
        let vm = Vm::behind_balancer(10);
        vm.nft(OLD_RECIPE);
        vm.nft(
            "table inet other { chain pre { type nat hook prerouting priority -90; udp dport 53 dnat to :5300; }; }",
        );
        let gateway = vm.start(&zone);
        assert!(dig(&vm.prefix, SocketAddr::new(VIP, 53), &[NAME]).contains("ANSWER SECTION"));
        assert_unanswered(FORWARDER, VIP);

        let report = Report::of(&gateway);
        follow(
            &vm,
            report.expect(
                "leftovers",
                "failure",
                "table ip dnsnat redirects remote DNS",
            ),
        );
        follow(
            &vm,
            report.expect("leftovers", "failure", "in chain pre of table inet other"),
        );
        assert_resolves(FORWARDER, VIP);
        follow(
            &vm,
            Report::of(&gateway).expect("leftovers", "warning", "table ip clouddns"),
        );
        Report::of(&gateway).expect_clean("leftovers");
    });
}

#[test]
fn clamped_buffers_and_kernel_drops_are_reported() {
    in_lab(|| {
        let (_consul, zone) = remote_consul();
        let vm = Vm::behind_balancer(10);
        let limit: u64 = fs::read_to_string("/proc/sys/net/core/rmem_max")
            .unwrap()
            .trim()
            .parse()
            .unwrap();
        let config = format!("receive_buffer = {}\n{zone}", 2 * limit);
        let gateway = vm
            .gateway(&config)
            .prefix(&vm.unprivileged("+net_bind_service"));
        Report::of(&gateway).expect("buffers", "ok", "need CAP_NET_ADMIN");
        let report = Report::of(&started(gateway));
        assert!(
            report
                .expect("buffers", "warning", "are clamped")
                .contains(&format!("rmem_max={}", 2 * limit))
        );
        Report::of(&vm.start(&config)).expect_clean("buffers");

        let gateway = vm.start(&format!("receive_buffer = '64KiB'\n{zone}"));
        gateway.signal("STOP");
        let mut socket = client(Transport::Udp, FORWARDER, VIP).connect().unwrap();
        (0..2000).for_each(|_| socket.send(&query(NAME, RecordType::A)).unwrap());
        Report::of(&gateway).expect("gateway", "failure", "did not reply");
        gateway.signal("CONT");
        Report::of(&gateway).expect("buffers", "warning", "the kernel dropped");
    });
}

#[test]
fn each_backend_is_judged_whether_or_not_the_gateway_runs() {
    in_lab(|| {
        let [good, dead] = Backend::several();
        dead.kill();
        let gateway = Gateway::new(&zone("consul", &[good.addr, dead.addr]));
        let assert_judged = |report: Report| {
            report.expect(
                "backends",
                "ok",
                &format!("{} of zone consul is good", good.addr),
            );
            report.expect(
                "backends",
                "failure",
                &format!("{} of zone consul is down", dead.addr),
            );
        };
        assert_judged(Report::of(&gateway));
        let gateway = started(gateway);
        assert_judged(Report::of(&gateway));
        good.kill();
        gateway.wait_http("/ready", 503);
        Report::of(&gateway).expect("gateway", "failure", "not ready");
    });
}

#[test]
fn a_recursor_that_loops_back_is_found() {
    in_lab(|| {
        // Nothing here asks a foreign name, so Consul contacts none of them.
        let recursors = ["10.1.0.1", "127.0.0.53", "192.0.2.1:5353"];
        let _consul = loopback_consul(json!({ "recursors": recursors }));
        let report = |listen, zones| {
            Report::of(&Gateway::new(&format!(
                "[server]\nlisten = ['{listen}']\n{zones}"
            )))
        };
        report("0.0.0.0:53", "").expect(
            "recursors",
            "failure",
            "recursor 10.1.0.1, which is this gateway",
        );
        report("127.0.0.1:53", "").expect_clean("recursors");
        let reverse = "[[zones]]\nname = '10.in-addr.arpa'\nprobe = 'consul.service.consul'";
        report("127.0.0.1:53", reverse).expect(
            "recursors",
            "warning",
            "recursor 127.0.0.53, which would loop back",
        );
    });
}

#[test]
fn catalog_entries_that_advertise_no_address_are_found() {
    in_lab(|| {
        let (mut consul, zone) = remote_consul();
        let gateway = Gateway::new(&with_api(&zone));
        consul.register("web", "sound", "10.1.0.30", &[]);
        Report::of(&gateway).expect_clean("catalog");

        consul.register("web", "phantom\u{1b}[2J", "0.0.0.0", &[]);
        let service = json!({ "Service": "my db?", "Address": "::ffff:0.0.0.0" });
        consul.api(
            "PUT",
            "/v1/catalog/register",
            json!({ "Node": "n", "Address": "10.1.0.31", "Service": service }),
        );
        let report = Report::of(&gateway);
        report.expect("catalog", "failure", "node \"phantom");
        report.expect("catalog", "failure", "service \"my db?\" on \"n\"");
        assert!(!gateway.cli(&["doctor"]).stdout.contains('\u{1b}'));

        consul.kill();
        let report = Report::of(&gateway);
        report.expect("recursors", "warning", "is closed");
        report.expect("catalog", "ok", "see above");
    });
}

#[test]
fn what_a_token_may_not_read_is_called_unchecked() {
    in_lab(|| {
        // Requests without a token, Consul's own DNS among them, may do anything.
        let master = "5e1ec7ed-0000-4000-8000-000000000002";
        let acl = json!({ "enabled": true, "default_policy": "deny", "tokens": { "master": master, "default": master } });
        let consul = Consul::dev(json!({ "acl": acl }));
        let api = format!(
            "[zones.consul]\nhttp = 'http://{}'\ntoken_file = '{{dir}}/token'",
            consul.http()
        );
        let gateway = Gateway::new(&(zone("consul", &[consul.dns()]) + &api));
        let report = |kinds: &[&str]| {
            let rules: String = kinds
                .iter()
                .map(|kind| format!("{kind}_prefix \"\" {{ policy = \"read\" }}\n"))
                .collect();
            let token = consul.token_with_policy(&kinds.join("-"), &rules);
            fs::write(gateway.dir().join("token"), token).unwrap();
            Report::of(&gateway)
        };
        wait_until("Consul's ACLs", || {
            consul
                .request("GET", "/v1/acl/policies", "")
                .is_ok_and(|got| got.status == 200)
        });

        assert!(
            report(&["node"])
                .expect("catalog", "warning", "shows no service")
                .contains("service:read")
        );
        assert!(
            report(&["service"])
                .expect("catalog", "warning", "shows no node")
                .contains("node:read")
        );
        let usual = report(&["node", "service"]);
        usual.expect_clean("catalog");
        usual.expect("recursors", "ok", "takes agent:read");
        report(&["agent"]).expect("recursors", "ok", "has none");
    });
}

#[test]
fn the_catalog_is_read_from_another_agent_when_the_first_is_gone() {
    in_lab(|| {
        let consul = Consul::dev(json!({}));
        let api = format!(
            "[zones.consul]\nhttp = 'http://{{ip}}:{}'\n",
            Consul::HTTP_PORT
        );
        let report = Report::of(&Gateway::new(&(zone("consul", &[consul.dns()]) + &api)));
        report.expect("recursors", "warning", "is closed");
        report.expect_clean("catalog");
    });
}

#[test]
fn a_draining_gateway_warns_and_a_second_one_finds_its_port_taken() {
    in_lab(|| {
        let (_consul, zone) = remote_consul();
        let vm = Vm::behind_balancer(10);
        let gateway = vm.start(&format!("drain = '2m'\n{zone}"));
        Report::of(&gateway).expect("port", "ok", "dnsgate holds 0.0.0.0:53");
        let holder = format!("dnsgate (pid {}) holds 0.0.0.0:53", gateway.process().pid());
        Report::of(&vm.gateway(&zone)).expect("port", "failure", &holder);

        gateway.signal("TERM");
        gateway.wait_http("/ready", 503);
        Report::of(&gateway).expect("gateway", "warning", "draining");
    });
}

#[test]
fn without_root_a_closed_token_or_a_hidden_process_leads_to_sudo() {
    in_lab(|| {
        let (_consul, zone) = remote_consul();
        let vm = Vm::behind_balancer(10);
        let _holder = vm.start(&zone);
        let config = format!("{}token_file = '{{dir}}/token'", with_api(&zone));
        let gateway = vm.gateway(&config).prefix(&vm.unprivileged("-all"));
        fs::File::options()
            .create_new(true)
            .write(true)
            .mode(0o000)
            .open(gateway.dir().join("token"))
            .unwrap();
        let report = Report::of(&gateway);
        assert_eq!(
            report.expect("configuration", "warning", "Permission denied"),
            "sudo dnsgate doctor"
        );
        assert!(
            report
                .expect("port", "failure", "another process holds")
                .starts_with("sudo dnsgate doctor")
        );
        for (step, words) in [
            ("backends", "cannot be probed"),
            ("catalog", "no usable HTTP API"),
        ] {
            assert_eq!(
                report.expect(step, "warning", words),
                "see the configuration step"
            );
        }
    });
}

#[test]
fn a_gateway_on_its_last_good_configuration_fails_and_is_examined_by_that() {
    in_lab(|| {
        let (_consul, zone) = remote_consul();
        let vm = Vm::behind_balancer(10);
        let mut gateway = vm.start(&zone);
        wait_until("the saved configuration", || {
            let mut files = fs::read_dir(gateway.dir().join("state"))
                .into_iter()
                .flatten()
                .flatten();
            files.any(|file| {
                file.file_name()
                    .to_string_lossy()
                    .starts_with("configuration-")
            })
        });
        gateway.write_config(&vm.config(&format!("wrokers = 2\n{zone}")));
        gateway.spawn();
        gateway.wait_ready();
        let report = Report::of(&gateway);
        assert!(
            report
                .expect("configuration", "failure", "wrokers")
                .contains("last configuration that ran")
        );
        report.expect_clean("backends");

        gateway.write_config(&vm.config(&zone));
        let report = Report::of(&gateway);
        follow_with(
            &gateway,
            report
                .expect("gateway", "warning", "wrokers")
                .split_once("then: ")
                .unwrap()
                .1,
        );
        Report::of(&gateway).expect_clean("gateway");
    });
}
