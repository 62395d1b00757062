//! Someone is paged because `web.service.consul` does not resolve. One `trace` must name the cause.

use serde_json::{Value, json};

use super::*;

const WEB: &str = "web.service.consul";
const TOKEN: &str = "5b1f2a90-7c1e-4d55-9d0a-3f6e8c2b7a41";
/// The token that DNS uses when it is given no other.
const ANONYMOUS: &str = "/v1/acl/token/00000000-0000-0000-0000-000000000002";

fn consul_with_acls() -> Consul {
    let tokens = json!({ "master": TOKEN, "agent": TOKEN });
    let acl = json!({ "enabled": true, "default_policy": "deny", "tokens": tokens });
    Consul::new(json!({ "bootstrap_expect": 1, "primary_datacenter": "dc1", "acl": acl })).spawned()
}

fn put_as_master(consul: &Consul, path: &str, body: Value) {
    let request = || consul.request("PUT", &format!("{path}?token={TOKEN}"), &body.to_string());
    wait_until(path, || {
        request().is_ok_and(|response| response.status == 200)
    });
}

fn config_for(agents: &[Consul], keys: &str) -> String {
    let addresses: Vec<_> = agents.iter().map(Consul::dns).collect();
    format!(
        "{}[zones.consul]\nhttp = \"http://{}\"\n{keys}",
        zone("consul", &addresses),
        agents[0].http()
    )
}

fn instance(number: u8, status: &str, check_output: &str) -> Value {
    json!({
        "Node": format!("vm-{number}"),
        "Address": format!("10.1.0.{number}"),
        "Service": { "Service": "web", "Port": 8080, "Tags": ["v1"] },
        "Check": { "Name": "HTTP on 8080", "ServiceID": "web", "Status": status, "Output": check_output },
    })
}

fn register(consul: &Consul, number: u8, status: &str, check_output: &str) {
    consul.api(
        "PUT",
        "/v1/catalog/register",
        instance(number, status, check_output),
    );
}

#[test]
fn failing_checks_are_named() {
    if !require(&["consul"]) {
        return;
    }
    let agents = [Consul::dev(
        json!({ "dns_config": { "only_passing": true } }),
    )];
    let gateway = Gateway::start(&config_for(&agents, ""));
    register(&agents[0], 1, "passing", "");
    register(&agents[0], 2, "critical", "connection refused\n\x1b[2J");
    let text = output(&gateway, &["trace", WEB]);
    assert_line(&text, &["ok:", "resolves"]);
    assert_line(&text, &["2 instances of service web, 1 of them failing"]);

    register(&agents[0], 1, "warning", "429 Too Many Requests");
    assert_line(
        &output(&gateway, &["trace", WEB]),
        &["No instance of service web is passing", "only_passing"],
    );

    register(&agents[0], 1, "critical", "503 Service Unavailable");
    let text = output(&gateway, &["trace", WEB]);
    assert_line(&text, &["problem:", "does not resolve", "NXDOMAIN"]);
    assert_line(
        &text,
        &["Every instance of service web is failing its checks (2 of 2)"],
    );
    assert_line(
        &text,
        &[
            "vm-1",
            "\"HTTP on 8080\" is critical: 503 Service Unavailable",
        ],
    );
    assert_line(&text, &["vm-2", r"connection refused \u{1b}[2J"]);
}

#[test]
fn each_kind_of_wrong_name_is_told_apart_with_or_without_a_gateway() {
    if !require(&["consul"]) {
        return;
    }
    let agents = [Consul::dev(json!({}))];
    register(&agents[0], 1, "passing", "");
    agents[0].api(
        "POST",
        "/v1/query",
        json!({ "Name": "nearest", "Service": { "Service": "gone" } }),
    );
    let config = config_for(&agents, "");
    for gateway in [Gateway::start(&config), Gateway::new(&config)] {
        for (name, cause) in [
            ("billing.service.consul", "Consul has no service billing."),
            ("wbe.service.dc1.consul", "did you mean web?"),
            (
                "v2.web.service.consul",
                "no instance of service web with tag v2. Its tags include: v1.",
            ),
            (
                "_web._udp.service.consul",
                "no instance of service web with tag udp",
            ),
            (
                "web.service.dc9.consul",
                "Consul knows no datacenter dc9. It knows: dc1.",
            ),
            ("vm-9.node.consul", "Consul has no node vm-9."),
            (
                "farthest.query.consul",
                "Consul has no prepared query farthest.",
            ),
            ("nearest.query.consul", "Consul has no service gone."),
            ("web.consul", "no form that Consul knows"),
        ] {
            assert_line(&output(&gateway, &["trace", name]), &[cause]);
        }
    }
}

#[test]
fn a_large_answer_is_compared_whole() {
    if !require(&["consul"]) {
        return;
    }
    let agents = [Consul::dev(json!({}))];
    (1..=120).for_each(|number| register(&agents[0], number, "passing", ""));
    let gateway = Gateway::start(&config_for(&agents, ""));
    for qtype in ["A", "SRV"] {
        let text = output(&gateway, &["trace", WEB, qtype]);
        assert_line(&text, &["and 112 more"]);
        assert_line(&text, &["gateway", "the same 120 records"]);
    }
    assert_eq!(
        output(&gateway, &["trace", WEB, "--all"])
            .matches(" A 10.1.0.")
            .count(),
        120
    );
}

#[test]
fn acls_that_hide_a_service_from_dns_are_named() {
    if !require(&["consul"]) {
        return;
    }
    let agents = [consul_with_acls()];
    let put = |path: &str, body: Value| put_as_master(&agents[0], path, body);
    put("/v1/catalog/register", instance(1, "passing", ""));
    let blind = Gateway::new(&config_for(&agents, "")).spawned();
    let sighted = Gateway::new(&config_for(&agents, ""))
        .env("CONSUL_HTTP_TOKEN", TOKEN)
        .spawned();
    blind.wait_live();
    wait_until("the trace to blame ACLs", || {
        output(&blind, &["trace", WEB]).contains("ACLs hide every service")
    });

    // Now the probe passes, and only `web` is hidden.
    let rules = r#"service "consul" { policy = "read" } node_prefix "" { policy = "read" }"#;
    put(
        "/v1/acl/policy",
        json!({ "Name": "narrow", "Rules": rules }),
    );
    put(ANONYMOUS, json!({ "Policies": [{ "Name": "narrow" }] }));
    sighted.wait_ready();
    // The command has no token: the gateway uses its own.
    let text = run_ok(
        sighted
            .command(&["trace", WEB])
            .env_remove("CONSUL_HTTP_TOKEN"),
    );
    assert_line(
        &text,
        &[
            "1 instance of service web",
            "ACLs probably hide it from DNS",
        ],
    );
    assert!(!text.contains(TOKEN));
    assert_line(
        &output(&blind, &["trace", WEB]),
        &["token lacks service:read on web"],
    );
}

#[test]
fn status_names_the_dns_token_when_it_is_narrowed_and_not_when_a_service_goes() {
    if !require(&["consul"]) {
        return;
    }
    let agents = [consul_with_acls()];
    let put = |path: &str, body: Value| put_as_master(&agents[0], path, body);
    let let_dns_read = |policy: &str| put(ANONYMOUS, json!({ "Policies": [{ "Name": policy }] }));
    for (name, services) in [
        ("wide", "service_prefix \"\""),
        ("narrow", "service \"consul\""),
    ] {
        let rules =
            format!(r#"{services} {{ policy = "read" }} node_prefix "" {{ policy = "read" }}"#);
        put("/v1/acl/policy", json!({ "Name": name, "Rules": rules }));
    }
    let_dns_read("wide");
    let register = |service: &str, status: &str| {
        let check = json!({ "Name": "alive", "ServiceID": service, "Status": status });
        let entry = json!({ "Node": service, "Address": "10.1.0.1", "Service": { "Service": service }, "Check": check });
        put("/v1/catalog/register", entry);
    };
    let services = ["gone", "failing", "web"];
    services
        .iter()
        .for_each(|service| register(service, "passing"));
    // No watch wakes for a change of ACLs.
    let gateway = Gateway::new(&config_for(&agents, "watch = false"))
        .env("CONSUL_HTTP_TOKEN", TOKEN)
        .spawned();
    gateway.wait_ready();
    gateway.wait_all_good();
    let wait_rcode = |service: &str, rcode| {
        let name = format!("{service}.service.consul");
        wait_until(&format!("{rcode} for {name}"), || {
            gateway.udp().ask(&name, RecordType::A).rcode() == rcode
        });
    };
    services
        .iter()
        .for_each(|service| wait_rcode(service, ResponseCode::NoError));

    put("/v1/catalog/deregister", json!({ "Node": "gone" }));
    register("failing", "critical");
    let_dns_read("narrow");
    services
        .iter()
        .for_each(|service| wait_rcode(service, ResponseCode::NXDomain));
    let is_noted = || output(&gateway, &["status"]).contains("DNS token");
    wait_until("the note", is_noted);
    assert_line(
        &output(&gateway, &["status"]),
        &["note:", "NXDOMAIN for 1 service ", "acl.tokens.dns"],
    );
    assert_eq!(gateway.metric("dnsgate_zone_notes", &[]), 1.0);
    assert!(!gateway.get("/status").body.contains("web"));
    gateway.wait_log("service web has passing instances");

    let_dns_read("wide");
    wait_until("the note to go", || !is_noted());
    assert_eq!(gateway.log().matches("has passing instances").count(), 1);
}

#[test]
fn servers_are_shown_drained_and_resumed_by_node_name() {
    if !require(&["consul"]) {
        return;
    }
    let mut agents = [Consul::dev(json!({ "node_name": "Server-1" }))];
    let address = agents[0].dns().to_string();
    let mut gateway = Gateway::start(&format!(
        "[server]\nidentity = 'gw-a'\n{}",
        config_for(&agents, "")
    ));
    wait_until("the server's name", || {
        has_line(
            &output(&gateway, &["status"]),
            &[&address, " Server-1 ", "good"],
        )
    });
    assert_eq!(gateway.status()["identity"], "gw-a");
    assert_line(
        &output(&gateway, &["status"]),
        &["gateway", "gw-a, version"],
    );

    let named = format!("{address} (Server-1)");
    assert_line(
        &complaint(&gateway, &["backend", "drain", "server-2"]),
        &["not a backend", &named],
    );
    assert_line(
        &output(&gateway, &["backend", "drain", "server-1"]),
        &["drained", &named],
    );
    assert_eq!(gateway.backends()[0]["drained"], true);

    // Now only the saved drain knows the name.
    agents[0].kill();
    gateway.spawn();
    gateway.wait_live();
    gateway.wait_state(agents[0].dns(), "down");
    assert_line(
        &complaint(
            &gateway,
            &["backend", "resume", "server-1", "--wait", "100ms"],
        ),
        &["is still down"],
    );
    assert_line(
        &output(&gateway, &["backend", "resume", "server-1"]),
        &["resumed", &named],
    );
    assert_eq!(gateway.status()["drains"], json!([]));
}

#[test]
fn a_cluster_with_no_leader_is_named() {
    if !require(&["consul"]) {
        return;
    }
    let agents = [Consul::new(json!({ "bootstrap_expect": 3 })).spawned()];
    let gateway = Gateway::new(&config_for(&agents, "")).spawned();
    gateway.wait_live();
    let blames_the_leader =
        |text: &str| has_line(text, &[&agents[0].dns().to_string(), "down", "leader"]);
    wait_until("status to say why", || {
        blames_the_leader(&output(&gateway, &["status"]))
    });
    let text = output(&gateway, &["trace", WEB]);
    assert_line(&text, &["problem:", "does not resolve", "SERVFAIL"]);
    assert!(blames_the_leader(&text), "{text}");
}

#[test]
fn lost_quorum_is_named_and_the_survivors_catalog_is_doubted() {
    if !require(&["consul"]) {
        return;
    }
    let mut agents = Consul::cluster(3, json!({}));
    let gateway = Gateway::start(&config_for(&agents, ""));
    gateway.wait_all_good();
    agents[1..].iter_mut().for_each(Consul::kill);
    wait_until("the survivor to lose its leader", || {
        agents[0].leader().is_none()
    });
    wait_until("the trace to say why", || {
        let text = output(&gateway, &["trace", WEB]);
        has_line(&text, &[&agents[0].dns().to_string(), "is stale", "quorum"])
            && has_line(&text, &["Consul has no service web.", "may be out of date"])
    });
}
