//! The commands of `docs/operating.md`, taken from the page and run against real servers.

use std::{
    collections::VecDeque,
    fs,
    os::unix::fs::PermissionsExt,
    process::Command,
    time::{Duration, SystemTime},
};

use super::*;

const PAGE: &str = include_str!("../../docs/operating.md");

/// An operator's shell, at one gateway and one server.
struct Shell<'a> {
    gateway: &'a Gateway,
    server: IpAddr,
    blocks: VecDeque<&'static str>,
}

impl<'a> Shell<'a> {
    /// Follows the section with this heading.
    fn new(heading: &str, gateway: &'a Gateway, server: &Consul) -> Self {
        let section = PAGE
            .split("\n## ")
            .find(|section| section.starts_with(heading))
            .unwrap();
        let blocks = section
            .split("```sh\n")
            .skip(1)
            .map(|rest| rest.split_once("```").unwrap().0);
        Self {
            gateway,
            server: server.ip,
            blocks: blocks.collect(),
        }
    }

    /// Runs the section's next block, and returns its output.
    #[track_caller]
    fn run(&mut self) -> String {
        let folder = self.gateway.dir().to_str().unwrap();
        let ours = [
            ("10.0.0.11", &*self.server.to_string()),
            ("/etc/dnsgate", folder),
            ("/etc/consul.d", folder),
            ("/var/log/dnsgate", folder),
            ("-g dnsgate", "-g $(id -g)"),
            ("-g consul", "-g $(id -g)"),
            ("journalctl -u dnsgate", "cat log"),
        ];
        let block = self.blocks.pop_front().expect("another block").to_owned();
        let block = ours
            .iter()
            .fold(block, |block, (theirs, ours)| block.replace(theirs, ours));
        let (program, config) = (env!("CARGO_BIN_EXE_dnsgate"), self.gateway.config_path());
        let script = format!("dnsgate() {{ {program:?} --config {config:?} \"$@\"; }}\n{block}");
        let mut shell = command(&[], "bash");
        shell
            .args(["-e", "-o", "pipefail", "-c", &script])
            .current_dir(folder);
        run_ok(at_server(&mut shell, self.server))
    }

    /// Passes over a block that the test carries out itself.
    #[track_caller]
    fn stand_in_for(&mut self, expected: &str) {
        assert_eq!(self.blocks.pop_front().map(str::trim), Some(expected));
    }
}

impl Drop for Shell<'_> {
    fn drop(&mut self) {
        assert!(
            self.blocks.is_empty() || std::thread::panicking(),
            "never run: {:?}",
            self.blocks
        );
    }
}

fn at_server(command: &mut Command, server: IpAddr) -> &mut Command {
    let address = SocketAddr::new(server, Consul::HTTP_PORT).to_string();
    command
        .env("CONSUL_HTTP_ADDR", address)
        .env("CONSUL_HTTP_TOKEN", MASTER_TOKEN)
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    assert!(
        parts.iter().all(|part| text.contains(part)),
        "not all of {parts:?} in:\n{text}"
    );
}

#[test]
fn three_servers_are_restarted_in_turn_and_one_is_retired_without_a_query_sent_to_a_stopped_one() {
    if !require(&["consul"]) {
        return;
    }
    let mut servers = cluster();
    let gateway = Gateway::start(&with_api("consul", &[servers[0].dns()]));
    servers
        .iter()
        .for_each(|server| drop(wait_healthy(&gateway, server.dns())));
    let load = steady_queries(&gateway, WEB);
    let attempts = |server: &Consul| gateway.backend(server.dns()).unwrap()["attempts"].clone();

    for server in servers.iter_mut().rev() {
        let mut shell = Shell::new("Upgrade Consul", &gateway, server);
        shell.run();
        let when_drained = attempts(server);
        shell.stand_in_for("systemctl restart consul");
        server.signal("TERM");
        server.process().wait_exit();
        server.spawn();
        server.wait_leader();
        assert_eq!(attempts(server), when_drained);
        assert_has(&shell.run(), &["resumed"]);
        assert_eq!(shell.run().matches("true").count(), 3);
    }
    for failures in [
        "dnsgate_backend_errors_total",
        "dnsgate_backend_timeouts_total",
    ] {
        assert_eq!(gateway.metric(failures, &[]), 0.0, "{failures}");
    }

    let old = &servers[2];
    let mut shell = Shell::new("Replace a server", &gateway, old);
    shell.run();
    wait_until("the drain", || {
        gateway
            .backend(old.dns())
            .is_some_and(|backend| backend["drained"] == true)
    });
    wait_until("its last answer", || {
        gateway.metric(
            "dnsgate_backend_attempts_active",
            &[("backend", &old.dns().to_string())],
        ) == 0.0
    });
    let when_drained = attempts(old);
    load.wait_for_more(30);
    assert_eq!(attempts(old), when_drained);
    assert_has(
        &gateway.cli(&["status"]).stdout,
        &["good, drained", "while it is in Consul's maintenance mode"],
    );
    assert_eq!(gateway.metric("dnsgate_backend_drained", &[]), 1.0);
    shell.run();
    wait_until("the server to be dropped", || {
        gateway.backend(old.dns()).is_none()
    });
    assert_has(&shell.run(), &["READY"]);

    let outcomes = load.stop();
    outcomes.assert_all(|outcome| {
        outcome
            .reply
            .as_ref()
            .is_ok_and(|reply| reply.addresses() == [ip(WEB_ADDRESS)])
    });
    let slowest = outcomes
        .iter()
        .map(|outcome| outcome.latency)
        .max()
        .unwrap();
    let hedges = gateway.metric("dnsgate_hedges_total", &[]);
    println!(
        "{} queries, {hedges} hedged; the slowest took {slowest:?}",
        outcomes.len()
    );
}

#[test]
fn a_drained_server_is_not_watched() {
    if !require(&["consul"]) {
        return;
    }
    let server = lone_server();
    let api = format!(
        "[zones.consul]\nhttp = \"http://{}\"\nwatch = true",
        server.http()
    );
    let gateway = Gateway::start(&(zone("consul", &[server.dns()]) + &api));
    let wait_watch = |active| {
        wait_until("the watch", || {
            gateway.metric("dnsgate_watch_active", &[]) == active
        })
    };
    wait_watch(1.0);
    run_ok(&mut gateway.command(&["backend", "drain", &server.ip.to_string()]));
    wait_watch(0.0);
    (0..3).for_each(|_| wait_answer(gateway.udp(), WEB, WEB_ADDRESS));
    assert_eq!(gateway.queries_ended("watched"), 0);
    run_ok(&mut gateway.command(&["backend", "resume", &server.ip.to_string()]));
    wait_watch(1.0);
}

#[test]
fn an_audit_and_an_outage() {
    if !require(&["consul", "jq"]) {
        return;
    }
    let server = lone_server();
    let config = zone("consul", &[server.dns()]);
    let gateway = Gateway::start(&config);
    let table = PAGE
        .split("```toml\n")
        .nth(1)
        .unwrap()
        .split_once("```")
        .unwrap()
        .0;
    gateway.write_config(&(config + &table.replace("/var/log/dnsgate", "{dir}")));
    let mut audit = Shell::new("An audit", &gateway, &server);
    audit.run();
    let client = Loopback::reserve();
    wait_answer(gateway.udp().source(client.ip), WEB, WEB_ADDRESS);

    server.signal("STOP");
    gateway.wait_state(server.dns(), "down");
    let mut outage = Shell::new("An outage", &gateway, &server);
    assert_has(&outage.run(), &["NOT READY", "last_good", WEB_ADDRESS]);
    assert_has(&outage.run(), &["10.0.1.5, 10.0.1.6"]);
    assert_eq!(gateway.udp().ask(WEB, RecordType::A).addresses().len(), 2);
    server.signal("CONT");
    gateway.wait_state(server.dns(), "good");
    assert_has(&outage.run(), &["resolves", WEB_ADDRESS]);

    assert_has(
        &audit.run(),
        &[
            &format!(" {}\n", client.ip),
            "\n0\n",
            "set the override",
            "flushed",
        ],
    );
}

#[test]
fn a_second_datacenter_takes_a_failover_and_is_named_when_it_is_down() {
    if !require(&["consul"]) {
        return;
    }
    let ports = json!({ "serf_wan": 18_302 });
    let mut remote = Consul::dev(json!({ "datacenter": "dc2", "ports": ports }));
    remote.register("web", "web-2", "10.9.0.2", &[]);
    let local =
        Consul::dev(json!({ "ports": ports, "retry_join_wan": [format!("{}:18302", remote.ip)] }));
    wait_answer(
        local.client(Transport::Udp),
        "web.service.dc2.consul",
        "10.9.0.2",
    );
    let api = format!("[zones.consul]\nhttp = \"http://{}\"", local.http());
    let gateway = Gateway::start(&(zone("consul", &[local.dns()]) + &api));
    let reachable = || gateway.metric("dnsgate_datacenter_reachable", &[("datacenter", "dc2")]);
    let trace = |name: &str| run_ok(&mut gateway.command(&["trace", name]));
    wait_until("dc2 to be reachable", || reachable() == 1.0);

    let check =
        json!({ "Name": "HTTP", "ServiceID": "web", "Status": "critical", "Output": "503 here" });
    let failing = json!({ "Node": "web-1", "Address": WEB_ADDRESS, "Service": { "Service": "web" }, "Check": check });
    local.api("PUT", "/v1/catalog/register", failing);
    let service = json!({ "Service": "web", "Failover": { "Datacenters": ["dc2"] } });
    local.api(
        "POST",
        "/v1/query",
        json!({ "Name": "any-web", "Service": service }),
    );
    assert_has(
        &trace("any-web.query.consul"),
        &["10.9.0.2", "failed over to datacenter dc2", "503 here"],
    );
    wait_answer(gateway.udp(), "web.service.dc2.consul", "10.9.0.2");

    remote.kill();
    wait_note(&gateway, "datacenter dc2 cannot be reached");
    assert!(gateway.get("/metrics").body.contains("datacenter=\"dc2\"") && reachable() == 0.0);
    assert_has(
        &trace("any-web.query.consul"),
        &["tried 1 other datacenter and found no instance"],
    );
    assert!(!trace("consul.service.consul").contains("dc2"));
    let mut shell = Shell::new("Several datacenters", &gateway, &local);
    let named = [
        "note:   datacenter dc2 cannot be reached",
        "Datacenter dc2 cannot be reached",
        "last_good",
    ];
    assert_has(&shell.run(), &named);
    assert_has(&shell.run(), &["flushed 1 answer"]);
    assert_eq!(
        gateway
            .udp()
            .ask("web.service.dc2.consul", RecordType::A)
            .rcode(),
        ResponseCode::ServFail
    );
    assert_eq!(
        (
            gateway.blames(),
            wait_healthy(&gateway, local.dns())["blamed"].is_null()
        ),
        (0, true)
    );

    remote.spawn();
    wait_until("dc2 to be back", || {
        reachable() == 1.0 && notes(&gateway) == "[]"
    });
}

#[test]
fn the_documented_policy_lets_trace_see_the_catalog_and_a_missing_right_is_named() {
    if !require(&["consul"]) {
        return;
    }
    let server = server_with_acls(MASTER_TOKEN);
    server.register("web", "web-1", WEB_ADDRESS, &[]);
    let without = |right| {
        documented_policy()
            .lines()
            .filter(|line| !line.contains(right))
            .collect::<Vec<_>>()
            .join("\n")
    };
    let cases = [
        (
            documented_policy().into(),
            "The catalog has 1 instance of service web",
        ),
        (
            without("service_prefix") + "\nservice \"consul\" { policy = \"read\" }",
            "lacks service:read on web",
        ),
        (
            without("node_prefix"),
            "lacks node:read on the nodes of service web",
        ),
    ];
    for (index, (rules, words)) in cases.into_iter().enumerate() {
        let token = server.token_with_policy(&format!("policy-{index}"), &rules);
        let gateway = Gateway::new(&with_api("consul", &[server.dns()]));
        let gateway = live(gateway.env("CONSUL_HTTP_TOKEN", &token));
        gateway.wait_ready();
        assert_has(&run_ok(&mut gateway.command(&["trace", WEB])), &[words]);
    }
}

fn documented_policy() -> &'static str {
    let section = include_str!("../../docs/consul.md")
        .split_once("## Tokens")
        .unwrap()
        .1;
    section
        .split("```hcl\n")
        .nth(1)
        .unwrap()
        .split_once("```")
        .unwrap()
        .0
}

/// The days until the certificate with this role expires.
fn days_left(gateway: &Gateway, role: &str) -> u64 {
    let expires = gateway.metric(
        "dnsgate_certificate_expiry_timestamp_seconds",
        &[("role", role)],
    );
    let left = (SystemTime::UNIX_EPOCH + Duration::from_secs_f64(expires))
        .duration_since(SystemTime::now());
    left.unwrap_or_default().as_secs().div_ceil(86_400)
}

#[test]
fn a_token_and_a_certificate_are_rotated() {
    if !require(&["consul", "jq"]) {
        return;
    }
    let gateway = Gateway::new("");
    let (folder, file) = (gateway.dir().to_owned(), |name: &str| {
        gateway.dir().join(name)
    });
    let ca = ConsulCa::create(&folder, "consul", &["-days", "1000"]);
    let certificate = ca.server(&["-days", "20"]);
    ca.cli(&["-days", "90"]);
    fs::rename(certificate.cert_file, file("server.pem")).unwrap();
    fs::rename(certificate.key_file, file("server-key.pem")).unwrap();
    let tokens = json!({ "master": MASTER_TOKEN, "agent": MASTER_TOKEN, "default": MASTER_TOKEN });
    let server = Consul::dev(json!({
        "acl": { "enabled": true, "default_policy": "deny", "tokens": tokens },
        "ports": { "https": 18_501 },
        "ca_file": ca.ca_file(),
        "cert_file": file("server.pem"),
        "key_file": file("server-key.pem"),
    }));
    server.api(
        "PUT",
        "/v1/acl/policy",
        json!({ "Name": "dnsgate", "Rules": documented_policy() }),
    );
    fs::write(file("consul-token"), "5e1ec7ed-0000-4000-8000-00000000dead").unwrap();
    gateway.write_config(&format!(
        "{}[zones.consul]\nhttp = \"https://{}:18501\"\ntoken_file = \"{{dir}}/consul-token\"\n\
         tls_server_name = \"server.dc1.consul\"\nca_file = \"{{dir}}/consul-agent-ca.pem\"\n\
         cert_file = \"{{dir}}/dc1-cli-consul-0.pem\"\nkey_file = \"{{dir}}/dc1-cli-consul-0-key.pem\"",
        zone("consul", &[server.dns()]),
        server.ip
    ));
    let gateway = live(gateway);

    wait_reason(
        &gateway,
        server.dns(),
        ("good", "api_unavailable"),
        "ACL not found",
    );
    assert_eq!(gateway.metric("dnsgate_backend_api_unavailable", &[]), 1.0);
    Shell::new("Rotate a token", &gateway, &server).run();
    wait_healthy(&gateway, server.dns());
    assert_eq!(gateway.metric("dnsgate_backend_api_unavailable", &[]), 0.0);
    assert_eq!(
        folder
            .join("new-token")
            .metadata()
            .unwrap()
            .permissions()
            .mode()
            & 0o777,
        0o600
    );

    wait_until("the agent's certificate", || {
        days_left(&gateway, "consul_agent") == 20
    });
    assert_eq!(
        ["consul_ca", "consul_client"].map(|role| days_left(&gateway, role)),
        [1000, 90]
    );
    assert_has(&gateway.cli(&["status"]).stdout, &["expires in 19d"]);
    let mut shell = Shell::new("Rotate a certificate", &gateway, &server);
    assert_has(&shell.run(), &["consul_agent\thttps://"]);
    shell.run();
    shell.run();
    wait_until("the new certificate", || {
        days_left(&gateway, "consul_agent") == 825
    });
}
