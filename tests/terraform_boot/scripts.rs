//! The two scripts that an operator runs.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use crate::operator::{Operator, PROJECT};
use crate::support::{
    Consul, Process, TIME_LIMIT, command, require, run, run_ok, wait_for_within, wait_until,
    wait_until_within,
};

#[test]
fn create_secrets_never_replaces_those_of_a_running_cluster() {
    if !require(&["consul"]) {
        return;
    }
    let operator = Operator::new();
    let first = operator.create_secrets();
    assert!(first.success(), "{first}");
    let token = operator.secret("consul-management-token");
    assert!(!first.to_string().contains(&token), "{first}");
    assert_ne!(token, operator.secret("consul-dns-token"));
    let ca_key = fs::metadata(operator.path("consul-ca/consul-agent-ca-key.pem")).unwrap();
    assert_eq!(ca_key.permissions().mode() & 0o077, 0);

    let second = operator.create_secrets();
    assert!(
        !second.success() && second.stderr.contains("consul-gossip-key exists already"),
        "{second}"
    );
    assert_eq!(operator.secret("consul-management-token"), token);
}

#[test]
fn the_certificate_lasts_ten_years_and_is_renewed_only_by_its_own_ca_and_name() {
    if !require(&["consul", "openssl"]) {
        return;
    }
    let operator = Operator::new();
    let assert_lasts = || {
        let nearly_ten_years = (3640 * 86_400).to_string();
        let certificate = "secrets/consul-tls-certificate";
        let openssl = |arguments: &[&str]| {
            run_ok(
                command(&[], "openssl")
                    .args(arguments)
                    .current_dir(operator.path("")),
            )
        };
        openssl(&[
            "x509",
            "-noout",
            "-in",
            certificate,
            "-checkend",
            &nearly_ten_years,
        ]);
        openssl(&[
            "verify",
            "-CAfile",
            "secrets/consul-tls-ca",
            "-verify_hostname",
            "server.dc1.consul",
            certificate,
        ]);
        assert_eq!(
            openssl(&["x509", "-noout", "-pubkey", "-in", certificate]),
            openssl(&["pkey", "-pubout", "-in", "secrets/consul-tls-key"])
        );
    };
    let renew = |datacenter: &str| {
        let arguments = ["--renew-certificate", PROJECT, "consul", datacenter];
        run(operator.script("create-secrets").args(arguments))
    };
    assert!(operator.create_secrets().success());
    assert_lasts();

    let first = operator.secret("consul-tls-certificate");
    let renewal = renew("dc1");
    assert!(renewal.success(), "{renewal}");
    let second = operator.secret("consul-tls-certificate");
    assert_ne!(first, second);
    assert_lasts();

    let wrong_name = renew("dc2");
    let stranger = Operator::new();
    assert!(stranger.create_secrets().success());
    fs::remove_dir_all(operator.path("consul-ca")).unwrap();
    fs::rename(stranger.path("consul-ca"), operator.path("consul-ca")).unwrap();
    for refusal in [wrong_name, renew("dc1")] {
        assert!(
            !refusal.success() && refusal.stderr.contains("nothing was changed"),
            "{refusal}"
        );
    }
    assert_eq!(operator.secret("consul-tls-certificate"), second);
}

fn node_name(server: &Consul) -> String {
    server.config["node_name"].as_str().unwrap().into()
}

/// What autopilot, asked through `via`, knows of the server `name`.
fn server_health(via: &Consul, name: &str) -> Option<Value> {
    let reply = via
        .request("GET", "/v1/operator/autopilot/health", "")
        .ok()?;
    let health: Value = serde_json::from_str(&reply.body).ok()?;
    health["Servers"]
        .as_array()?
        .iter()
        .find(|server| server["Name"] == name)
        .cloned()
}

/// What the stand-in for `gcloud` lists.
struct InstanceGroup<'a> {
    operator: &'a Operator,
    instances: BTreeMap<String, Value>,
}

impl<'a> InstanceGroup<'a> {
    fn new(operator: &'a Operator, names: &[String]) -> Self {
        let mut group = Self {
            operator,
            instances: BTreeMap::new(),
        };
        for name in names {
            group.report(name, "old", "NONE");
        }
        group
    }

    fn report(&mut self, name: &str, template: &str, action: &str) {
        let instance = json!({
            "instance": format!("zones/b/instances/{name}"),
            "version": { "instanceTemplate": format!("global/instanceTemplates/{template}") },
            "currentAction": action,
        });
        self.instances.insert(name.into(), instance);
        // Renamed into place, since the script may be reading it.
        let draft = self.operator.path("instances.new");
        fs::write(
            &draft,
            Value::from_iter(self.instances.values().cloned()).to_string(),
        )
        .unwrap();
        fs::rename(draft, self.operator.path("instances.json")).unwrap();
    }
}

#[test]
fn replace_servers_never_takes_a_second_server_while_one_is_away() {
    if !require(&["consul", "curl", "jq"]) {
        return;
    }
    // Slow elections, so that a busy machine does not move the leadership.
    let autopilot = json!({ "min_quorum": 3, "server_stabilization_time": "1s", "last_contact_threshold": "2s" });
    let mut servers = Consul::cluster(
        3,
        json!({ "autopilot": autopilot, "performance": { "raft_multiplier": 4 } }),
    );
    let leader_address = servers[0].leader().unwrap().ip();
    let leader = servers.swap_remove(
        servers
            .iter()
            .position(|server| server.ip == leader_address)
            .unwrap(),
    );

    let operator = Operator::new();
    let names: Vec<_> = [&leader]
        .into_iter()
        .chain(&servers)
        .map(node_name)
        .collect();
    let mut group = InstanceGroup::new(&operator, &names);
    let replace_servers = |timeout: &str| {
        let mut script = operator.script("replace-servers");
        script
            .args([PROJECT, "europe-west1", "consul"])
            .env("no_proxy", "*")
            .env("REPLACE_TIMEOUT", timeout);
        script.env("CONSUL_HTTP_ADDR", format!("http://{}", leader.http()));
        script
    };
    let request = operator.path("request");
    let next_request = || {
        let name = wait_for_within("a server to be replaced", 2 * TIME_LIMIT, || {
            fs::read_to_string(&request).ok()
        });
        name.trim().to_owned()
    };

    // The first server goes, and does not come back.
    let log = operator.path("log");
    let output = || fs::read_to_string(&log).unwrap();
    let script = Process::spawn(&mut replace_servers("120"), &log);
    let first = next_request();
    let away = servers
        .iter_mut()
        .find(|server| node_name(server) == first)
        .expect("a follower goes first");
    away.kill();
    wait_until_within("Consul to miss it", 2 * TIME_LIMIT, || {
        server_health(&leader, &first).is_some_and(|server| server["SerfStatus"] == "failed")
    });
    group.report(&first, "new", "NONE");
    fs::remove_file(&request).unwrap();
    wait_until("the script to wait", || {
        output()
            .split_once("replacing")
            .is_some_and(|(_, rest)| rest.contains("waiting"))
    });
    let impatient = run(&mut replace_servers("0"));
    assert!(
        impatient
            .stderr
            .contains("not every server is a healthy voter"),
        "{impatient}"
    );
    assert!(!impatient.success() && !request.exists(), "{impatient}");

    // Its Consul returns, but the new template has broken its dnsgate.
    drop(script);
    let broken = operator.path("broken");
    fs::write(&broken, &first).unwrap();
    away.spawn();
    let stopped = run(&mut replace_servers("0"));
    assert!(
        stopped
            .stderr
            .contains(&format!("dnsgate does not serve on {first}")),
        "{stopped}"
    );
    assert!(!stopped.success() && !request.exists(), "{stopped}");

    // Once it serves the others follow, the leader last. Google accepts each request before it has
    // acted on it: one VM is still being recreated, and the other still has the old template.
    fs::remove_file(&broken).unwrap();
    let script = Process::spawn(&mut replace_servers("120"), &log);
    let second = servers
        .iter()
        .map(node_name)
        .find(|name| *name != first)
        .unwrap();
    for (name, template, action) in [
        (second, "new", "RECREATING"),
        (node_name(&leader), "old", "NONE"),
    ] {
        assert_eq!(next_request(), name);
        group.report(&name, template, action);
        fs::remove_file(&request).unwrap();
        wait_until("the script to wait", || {
            output().contains(&format!("waiting until {name} runs new"))
        });
        assert!(
            !request.exists() && script.exit_status().is_none(),
            "{}",
            output()
        );
        group.report(&name, "new", "NONE");
    }
    assert!(script.wait_exit().success(), "{}", output());

    // With another template, a server whose dnsgate is broken goes first, even if it leads.
    for name in &names {
        group.report(name, "old", "NONE");
    }
    fs::write(&broken, node_name(&leader)).unwrap();
    let _script = Process::spawn(&mut replace_servers("120"), &log);
    assert_eq!(next_request(), node_name(&leader));
    fs::remove_file(&request).unwrap();
}
