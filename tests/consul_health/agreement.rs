//! Status, readiness, the metrics, `trace` and the answers all tell the same story.

use std::time::Duration;

use super::*;

const MISSING: &str = "missing.service.consul";

/// An agent whose DNS is scripted, and whose API is a real server's behind a proxy.
struct Agent {
    dns: Backend,
    api: ApiProxy,
    _server: Consul,
}

impl Agent {
    fn start() -> (Self, Gateway) {
        let (server, dns) = (lone_server(), Backend::start());
        let api = ApiProxy::start(dns.addr.ip(), server.http());
        let config = format!(
            "[health]\ninterval = '100ms'\n{}[zones.consul]\nhttp = 'http://{}'\ndiscover = false",
            zone("consul", &[dns.addr]),
            api.addr
        );
        let gateway = started(&config);
        wait_healthy(&gateway, dns.addr);
        (
            Self {
                dns,
                api,
                _server: server,
            },
            gateway,
        )
    }

    fn answer_dns(&self) {
        self.dns.heal();
        self.dns
            .script(|request| request.negative(ResponseCode::NXDomain, 0));
    }

    fn fail_api(&self) {
        self.api
            .script(|_| Some(ApiProxy::reply(502, "", "no upstream")));
    }

    /// Freezes DNS and fails the API, and waits until the gateway has noticed.
    #[track_caller]
    fn go_down(&self, gateway: &Gateway) {
        self.dns.fault(Fault::Frozen);
        self.fail_api();
        gateway.wait_state(self.dns.addr, "down");
    }

    fn lose_leader(&self) {
        let headers =
            "X-Consul-Index: 1000\r\nX-Consul-KnownLeader: false\r\nX-Consul-LastContact: 9000\r\n";
        self.api.script(move |path| {
            path.ends_with("dnsgate:none&stale")
                .then(|| ApiProxy::reply(200, headers, "{}"))
        });
    }
}

#[track_caller]
fn assert_all_agree(gateway: &Gateway, is_usable: bool) {
    gateway.wait_http("/ready", if is_usable { 200 } else { 503 });
    let down = gateway.metric("dnsgate_zone_backends", &[("state", "down")]);
    assert_eq!(
        (gateway.status()["ready"] == true, down == 0.0),
        (is_usable, is_usable)
    );
    let rcode = if is_usable {
        ResponseCode::NXDomain
    } else {
        ResponseCode::ServFail
    };
    assert_eq!(gateway.udp().ask(MISSING, RecordType::A).rcode(), rcode);
}

#[test]
fn an_agent_that_returns_with_no_leader_is_usable_everywhere_or_nowhere() {
    if !require(&["consul"]) {
        return;
    }
    let (agent, gateway) = Agent::start();
    agent.go_down(&gateway);
    agent.lose_leader();
    agent.answer_dns();
    wait_reason(
        &gateway,
        agent.dns.addr,
        ("stale", "no_leader"),
        "no leader",
    );
    assert_all_agree(&gateway, true);

    // A closed port shows a restart, after which its catalog may be old.
    agent.dns.kill();
    wait_reason(&gateway, agent.dns.addr, ("down", "port_closed"), "");
    agent.answer_dns();
    wait_reason(
        &gateway,
        agent.dns.addr,
        ("down", "no_leader"),
        "may have restarted",
    );
    assert_all_agree(&gateway, false);
    wait_until("the cause", || {
        gateway.get("/ready").body.contains("no_leader")
    });
}

#[test]
fn an_agent_whose_dns_returns_without_its_api_is_believed_once_its_probes_pass() {
    if !require(&["consul"]) {
        return;
    }
    let (agent, gateway) = Agent::start();
    agent.go_down(&gateway);
    let probes = agent.dns.probes();
    agent.answer_dns();
    wait_reason(&gateway, agent.dns.addr, ("good", "api_unavailable"), "502");
    assert_all_agree(&gateway, true);
    // Waiting out a replay would take a hundred.
    assert!(
        agent.dns.probes() < probes + 50,
        "{} probes",
        agent.dns.probes() - probes
    );
}

#[test]
fn a_canary_that_has_really_failed_takes_nobody_out_and_one_that_is_gone_does() {
    if !require(&["consul"]) {
        return;
    }
    let server = lone_server();
    server.register("db", "db-1", "10.9.0.7", &[]);
    let api = format!(
        "probe = [{WEB:?}]\n[zones.consul]\nhttp = 'http://{}'",
        server.http()
    );
    let gateway = started(&(QUICK_PROBES.to_owned() + &zone("consul", &[server.dns()]) + &api));
    let since = wait_healthy(&gateway, server.dns())["since"].clone();
    wait_answer(gateway.udp(), WEB, WEB_ADDRESS);
    wait_answer(gateway.udp(), "db.service.consul", "10.9.0.7");

    let check = json!({ "Name": "HTTP", "ServiceID": "web", "Status": "critical" });
    let failing = json!({ "Node": "web-1", "Address": WEB_ADDRESS, "Service": { "Service": "web" }, "Check": check });
    server.api("PUT", "/v1/catalog/register", failing);
    wait_note(
        &gateway,
        "every instance of the probe name web.service.consul fails",
    );
    server.deregister("db-1");
    for name in [WEB, "db.service.consul"] {
        wait_until("NXDOMAIN", || {
            gateway.udp().ask(name, RecordType::A).rcode() == ResponseCode::NXDomain
        });
    }
    assert_all_agree(&gateway, true);
    assert_eq!(wait_healthy(&gateway, server.dns())["since"], since);

    server.deregister("web-1");
    wait_reason(&gateway, server.dns(), ("down", "nxdomain"), WEB);
}

#[test]
fn a_slow_datacenter_is_named_and_adds_nothing_to_a_backends_latency() {
    if !require(&["consul"]) {
        return;
    }
    const DELAY: Duration = Duration::from_millis(400);
    const REMOTE: &str = "web.service.dc2.consul";
    let (agent, gateway) = Agent::start();
    agent
        .dns
        .script(|request| Response::after(DELAY, request.healthy()));
    agent.api.script(|path| {
        if path.ends_with("dc=dc2") {
            thread::sleep(DELAY);
            return Some(ApiProxy::reply(200, "", "{}"));
        }
        (path == "/v1/catalog/datacenters").then(|| ApiProxy::reply(200, "", r#"["dc1","dc2"]"#))
    });
    gateway.udp().assert_resolves(REMOTE);
    assert_eq!(
        gateway.metric("dnsgate_backend_duration_seconds_count", &[]),
        0.0
    );
    wait_note(&gateway, "datacenter dc2 is slow");
    wait_until("trace to name it", || {
        gateway
            .cli(&["trace", REMOTE])
            .stdout
            .contains("Datacenter dc2 is slow")
    });
}

#[test]
fn trace_gets_whole_answers_where_consul_trims_them() {
    if !require(&["consul"]) {
        return;
    }
    let server = Consul::dev(json!({}));
    for number in 0..6 {
        let meta: Value = ["zone", "rack", "kind", "image"]
            .map(|key| (key, format!("{key}-{}", "x".repeat(20))))
            .into_iter()
            .collect();
        let service = json!({ "Service": "web", "Port": 80 });
        let entry = json!({ "Node": format!("web-{number}"), "Address": format!("10.9.0.{number}"), "NodeMeta": meta, "Service": service });
        server.api("PUT", "/v1/catalog/register", entry);
    }
    let gateway = Gateway::start(&zone("consul", &[server.dns()]));
    let trace: Value = serde_json::from_str(&run_ok(
        &mut gateway.command(&["trace", WEB, "SRV", "--json"]),
    ))
    .unwrap();
    let records = &trace["backends"][0]["answer"]["records"];
    assert_eq!(
        (records.as_array().unwrap().len(), records),
        (6, &trace["gateway"]["answer"]["records"])
    );
}

#[test]
fn a_backend_that_this_hosts_firewall_bars_is_this_hosts_problem() {
    if !require(&["nft"]) {
        return;
    }
    in_own_network(|| {
        let [barred, open] = Backend::several();
        // No probe comes in time to move the queries.
        let config = "[health]\ninterval = '60s'\n".to_owned()
            + &zone("consul", &[barred.addr, open.addr])
            + "strategy = 'ordered'";
        let mut gateway = started(&config);
        gateway.wait_all_good();
        // A backend is stopped by an empty datagram, which must still get through.
        let rule = format!(
            "ip daddr {} udp dport {} udp length > 20 drop",
            barred.addr.ip(),
            barred.addr.port()
        );
        run_ok(command(&[], "nft").arg(format!(
            "table ip fault {{ chain output {{ type filter hook output priority 0; {rule}; }}; }}"
        )));
        (0..100).for_each(|number| {
            gateway
                .udp()
                .assert_resolves(&format!("web{number}.service.consul"))
        });
        assert_eq!(
            (
                gateway.blames(),
                &gateway.backend(barred.addr).unwrap()["away"]
            ),
            (0, &json!(false))
        );
        assert!(
            gateway
                .cli(&["status"])
                .stdout
                .contains("this host was stopped by its own firewall")
        );

        gateway.spawn();
        gateway.wait_ready();
        wait_reason(
            &gateway,
            barred.addr,
            ("down", "unreachable"),
            "its own firewall",
        );
    });
}
