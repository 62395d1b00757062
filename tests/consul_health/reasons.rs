//! Agents that run and are no use, each with its own reason.

use super::*;

#[test]
fn no_query_fails_beside_agents_that_only_look_up() {
    if !require(&["consul"]) {
        return;
    }
    let unelected = Consul::new(json!({ "bootstrap_expect": 3 })).spawned();
    let its_client =
        Consul::new(json!({ "server": false, "retry_join": [unelected.join_address()] })).spawned();
    let serverless = Consul::new(json!({ "server": false })).spawned();
    let (blind, revoked) = (
        server_with_acls(""),
        server_with_acls("5e1ec7ed-0000-4000-8000-00000000dead"),
    );
    let right = lone_server();
    let mut gateway = gateway_before([
        &blind,
        &unelected,
        &its_client,
        &serverless,
        &revoked,
        &right,
    ]);
    gateway.wait_ready();
    let load = steady_queries(&gateway, WEB);

    for (agent, cause, words) in [
        (
            &unelected,
            "never_had_leader",
            "expects 3 servers and sees 1",
        ),
        (
            &its_client,
            "never_had_leader",
            "expects 3 servers and sees 1",
        ),
        (&serverless, "no_servers", "No known Consul servers"),
        (&blind, "acl_denied", "blinded by ACLs"),
        (&revoked, "acl_denied", "rejects the token"),
    ] {
        wait_reason(&gateway, agent.dns(), ("down", cause), words);
        gateway.wait_log(words);
    }
    assert_all_answered(load, WEB_ADDRESS);
    assert!(gateway.get("/metrics").body.contains("never_had_leader"));

    // With no daemon, one round gives the same account.
    gateway.kill();
    let doctor = gateway.cli(&["doctor"]);
    assert!(
        doctor.stdout.contains("expects 3 servers and sees 1"),
        "{doctor}"
    );
}

#[test]
fn an_agent_in_another_datacenter_is_kept_out() {
    if !require(&["consul"]) {
        return;
    }
    let (right, astray) = (lone_server(), Consul::dev(json!({ "datacenter": "dc2" })));
    for config in [
        with_api("dc1.consul", &[astray.dns(), right.dns()]),
        with_api("consul", &[right.dns(), astray.dns()]),
        with_api("consul", &[astray.dns(), right.dns()]) + "datacenter = \"DC1\"",
    ] {
        let gateway = started(&config);
        wait_reason(
            &gateway,
            astray.dns(),
            ("down", "wrong_datacenter"),
            "dc2, not dc1",
        );
        wait_healthy(&gateway, right.dns());
    }
}

#[test]
fn an_agent_in_another_datacenter_does_not_stand_in_during_an_outage() {
    if !require(&["consul"]) {
        return;
    }
    let (mut right, astray) = (lone_server(), Consul::dev(json!({ "datacenter": "dc2" })));
    astray.register("web", "web-1", MOVED, &[]);
    astray.register("db", "db-1", MOVED, &[]);
    let config = with_api("consul", &[right.dns(), astray.dns()]);
    let mut gateway = started(&config.replace("enabled = false", ""));
    wait_healthy(&gateway, right.dns());
    wait_reason(&gateway, astray.dns(), ("down", "wrong_datacenter"), "");
    wait_answer(gateway.udp(), WEB, WEB_ADDRESS);
    discovery::wait_saved(&gateway, "dc1");

    right.kill();
    for _ in ["before a restart", "after it"] {
        wait_reason(&gateway, right.dns(), ("down", "port_closed"), "");
        wait_reason(&gateway, astray.dns(), ("down", "wrong_datacenter"), "");
        let ask = |name| gateway.udp().ask(name, RecordType::A);
        assert_eq!(ask(WEB).addresses(), [ip(WEB_ADDRESS)]);
        assert_eq!(ask("db.service.consul").rcode(), ResponseCode::ServFail);
        gateway.signal("USR2");
        gateway.wait_exit();
        gateway.spawn();
        gateway.wait_live();
    }
}

#[test]
fn a_canary_in_an_unknown_datacenter_leaves_local_names_resolving() {
    if !require(&["consul"]) {
        return;
    }
    let server = lone_server();
    let canary = "probe = [\"web.service.dc2.consul\"]\n[zones.consul]";
    let gateway = started(&with_api("consul", &[server.dns()]).replace("[zones.consul]", canary));
    wait_reason(&gateway, server.dns(), ("down", "wrong_datacenter"), "dc2");
    let reply = gateway.udp().ask(WEB, RecordType::A);
    assert_eq!(reply.addresses(), [ip(WEB_ADDRESS)]);
}

#[test]
fn an_agent_that_lags_only_in_its_health_checks_is_stale() {
    if !require(&["consul"]) {
        return;
    }
    let (server, backends) = (lone_server(), [Backend::start(), Backend::start()]);
    let set_check = |status: &str| {
        let check = json!({ "Name": "load", "Status": status });
        let entry = json!({ "Node": "web-1", "SkipNodeUpdate": true, "Check": check });
        server.api("PUT", "/v1/catalog/register", entry);
    };
    set_check("passing");
    let addresses = backends.each_ref().map(|backend| backend.addr);
    let apis = addresses.map(|address| ApiProxy::start(address.ip(), server.http()));
    let gateway = started(&format!(
        "{QUICK_PROBES}{}[zones.consul]\nhttp = 'http://{}'\ndiscover = false\nwatch = false\nmax_lag = '1s'",
        zone("consul", &addresses),
        apis[0].addr
    ));
    gateway.wait_all_good();

    let checks = server.api("GET", "/v1/health/node/web-1", Value::Null);
    let headers = format!(
        "X-Consul-Index: {}\r\nX-Consul-KnownLeader: true\r\nX-Consul-LastContact: 0\r\n",
        checks[0]["ModifyIndex"]
    );
    apis[1].script(move |path| {
        let is_own_checks = path.starts_with("/v1/health/state/") && path.ends_with("&stale");
        is_own_checks.then(|| ApiProxy::reply(200, &headers, "[]"))
    });
    // A new agent soon updates its own node, so a single change might not be the last in the log.
    let mut statuses = ["critical", "passing"].into_iter().cycle();
    wait_until("the lag to show", || {
        set_check(statuses.next().unwrap());
        gateway.backend(addresses[1]).unwrap()["cause"] == "lagging"
    });
    wait_healthy(&gateway, addresses[0]);
}

#[test]
fn a_canary_exposes_a_server_that_formed_its_own_cluster() {
    if !require(&["consul"]) {
        return;
    }
    let (right, empty) = (lone_server(), Consul::dev(json!({})));
    let canaries = format!("probe = [\"consul.service.consul\", {WEB:?}]\n[zones.consul]");
    let gateway = started(
        &with_api("consul", &[right.dns(), empty.dns()]).replace("[zones.consul]", &canaries),
    );
    wait_reason(&gateway, empty.dns(), ("down", "nxdomain"), WEB);
    wait_healthy(&gateway, right.dns());
}

#[test]
fn a_closed_api_takes_nothing_out() {
    let backend = Backend::start();
    let gateway = started(&with_api("consul", &[backend.addr]));
    wait_reason(
        &gateway,
        backend.addr,
        ("good", "api_unavailable"),
        "is closed",
    );
    wait_note(&gateway, "servers cannot be discovered");
    gateway.wait_ready();
}
