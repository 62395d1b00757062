//! What later versions of Consul do. Where 1.7.3 does not, a proxy or a scripted backend stands in for them.

use super::*;

/// A gateway whose one backend has its API behind `proxy`. `more` follows `[zones.consul]`.
fn gateway_through(proxy: &ApiProxy, zone_name: &str, backend: SocketAddr, more: &str) -> Gateway {
    let zone = zone(zone_name, &[backend]);
    started(&format!(
        "{zone}[zones.consul]\nhttp = \"http://{}\"\n{more}\n{QUICK_PROBES}",
        proxy.addr
    ))
}

#[track_caller]
fn assert_trace_says(gateway: &Gateway, name: &str, words: &str) {
    let trace = run_ok(&mut gateway.command(&["trace", name]));
    assert!(trace.contains(words), "no {words:?} in:\n{trace}");
}

#[test]
fn no_blocking_query_waits_long_enough_to_be_cut() {
    if !require(&["consul"]) {
        return;
    }
    let server = lone_server();
    let proxy = ApiProxy::start(server.ip, server.http());
    let _gateway = gateway_through(&proxy, "consul", server.dns(), "watch = true");
    // Of health and of the watch.
    for path in ["dnsgate:none&stale&index=", "/state/any"] {
        wait_until(path, || !proxy.requests_with(path).is_empty());
    }
    for path in proxy.requests_with("index=") {
        let wait = path
            .split_once("&wait=")
            .and_then(|(_, wait)| wait.strip_suffix('s')?.parse::<u32>().ok());
        assert!(wait.is_some_and(|seconds| seconds <= 25), "{path}");
    }
}

#[test]
fn a_rate_limited_api_leaves_the_last_finding_standing_and_probes_still_count() {
    if !require(&["consul"]) {
        return;
    }
    let (server, dns) = (lone_server(), Backend::start());
    let proxy = ApiProxy::start(dns.addr.ip(), server.http());
    let gateway = gateway_through(&proxy, "consul", dns.addr, "discover = false");
    let more_probes = || {
        let target = dns.probes() + 5;
        wait_until("more probes", || dns.probes() >= target);
    };
    for (status, state) in [(503, "good"), (429, "stale"), (503, "stale")] {
        proxy.script(move |path| {
            let headers = "X-Consul-Index: 1000\r\nX-Consul-KnownLeader: false\r\nX-Consul-LastContact: 9000\r\n";
            (state == "stale" && path.ends_with("dnsgate:none&stale")).then(|| ApiProxy::reply(200, headers, "{}"))
        });
        let before = wait_for(state, || {
            let names_no_limit =
                |entry: &Value| !entry["reason"].to_string().contains("rate limit");
            gateway
                .backend(dns.addr)
                .filter(|entry| entry["state"] == state && names_no_limit(entry))
        });
        proxy.script(move |_| Some(ApiProxy::reply(status, "", "rate limit exceeded")));
        more_probes();
        let after = gateway.backend(dns.addr).unwrap();
        assert_eq!(
            (&after["state"], &after["since"]),
            (&before["state"], &before["since"]),
            "{after}"
        );
        assert!(
            after["remedy"].to_string().contains("request_limits"),
            "{after}"
        );

        dns.fault(Fault::Rcode(ResponseCode::ServFail));
        gateway.wait_state(dns.addr, "down");
        dns.heal();
        gateway.wait_state(dns.addr, state);
    }
}

#[test]
fn acls_are_blamed_by_what_dns_may_read_and_not_by_the_default_token() {
    if !require(&["consul"]) {
        return;
    }
    for (default_token, denied, cause) in [
        (MASTER_TOKEN, "consul", "acl_denied"),
        ("", WEB, "nxdomain"),
    ] {
        let (server, dns) = (server_with_acls(default_token), Backend::start());
        dns.script_all(move |request| match request.name.ends_with(denied) {
            true => request.negative(ResponseCode::NXDomain, 0),
            false => request.healthy(),
        });
        let proxy = ApiProxy::start(dns.addr.ip(), server.http());
        let api = format!(
            "probe = [{WEB:?}]\n[zones.consul]\nhttp = \"http://{}\"\ndiscover = false",
            proxy.addr
        );
        let gateway = started(&(zone("consul", &[dns.addr]) + &api));
        let words = if denied == WEB {
            "can read its catalog"
        } else {
            "blinded by ACLs"
        };
        let remedy = wait_reason(&gateway, dns.addr, ("down", cause), words)["remedy"].to_string();
        assert_eq!(
            remedy.contains("acl.tokens.dns"),
            cause == "acl_denied",
            "{remedy}"
        );
    }
}

#[test]
fn a_server_that_turns_watches_away_gets_fewer_and_no_query_fails() {
    if !require(&["consul"]) {
        return;
    }
    let server = lone_server();
    server.register("web", "web-1", "10.9.0.1", &[]);
    let proxy = ApiProxy::start(server.ip, server.http());
    proxy.script(|path| {
        let is_watch = path.contains("near=_agent");
        is_watch.then(|| ApiProxy::reply(429, "", "too many connections"))
    });
    let gateway = gateway_through(&proxy, "consul", server.dns(), "watch = true");
    wait_until("the refusal to be reported", || {
        let reply = gateway.udp().ask("web.service.consul", RecordType::A);
        assert_eq!(reply.addresses().len(), 1);
        gateway.status()["zones"][0]["watch"]["cause"] == "connection_limit"
    });
}

#[test]
fn mesh_peer_namespace_and_reverse_zones_need_no_probe_key() {
    if !require(&["consul"]) {
        return;
    }
    for domain in ["consul", "lon"] {
        let server = Consul::dev(json!({ "domain": domain }));
        let below = [
            "connect",
            "virtual",
            "ingress",
            "api-gateway",
            "east.peer",
            "team.ns",
            "service.team.ns.dc1.dc",
        ];
        let names = below
            .iter()
            .map(|labels| format!("{labels}.{domain}"))
            .chain(["10.in-addr.arpa".into()]);
        let gateway = started(
            &names
                .map(|name| zone(&name, &[server.dns()]))
                .collect::<String>(),
        );
        gateway.wait_all_good();
        assert_eq!(gateway.backends().len(), below.len() + 1);
    }
}

#[test]
fn trace_looks_up_the_newer_forms_of_names_and_explains_their_nxdomain() {
    if !require(&["consul"]) {
        return;
    }
    let (server, dns) = (lone_server(), Backend::start());
    dns.script(|request| request.negative(ResponseCode::NXDomain, 0));
    let proxy = ApiProxy::start(dns.addr.ip(), server.http());
    proxy.script(|path| {
        let empty = if path.contains("/health/") {
            "[]"
        } else {
            "{}"
        };
        path.contains("ns=team")
            .then(|| ApiProxy::reply(200, "", empty))
    });
    let gateway = gateway_through(&proxy, ".", dns.addr, "discover = false");
    gateway.wait_all_good();
    for (name, words) in [
        (
            "web.api-gateway.consul",
            "Service web is in the catalog, but DNS finds no healthy API gateway",
        ),
        (
            "web.service.http.port.consul",
            "DNS finds none with port http",
        ),
        ("web.service.team.ns.consul", "Consul has no service web"),
        ("web.service.dc9.consul", "Consul knows no datacenter dc9"),
        (
            WEB_ADDRESS,
            "Node web-1 is in the catalog, yet DNS says NXDOMAIN",
        ),
        ("10.9.9.9", "No node in the catalog has this address"),
    ] {
        assert_trace_says(&gateway, name, words);
    }
    // A resolver that minimises names asks for these on its way.
    let gateway = Gateway::start(&zone("consul", &[dns.addr]));
    for name in [
        "api-gateway.consul",
        "http.port.consul",
        "service.http.port.consul",
        "service.team.ns.consul",
    ] {
        assert_eq!(
            gateway.udp().ask(name, RecordType::A).rcode(),
            ResponseCode::NoError,
            "{name}"
        );
    }
}

#[test]
fn a_failed_reverse_lookup_that_comes_as_nxdomain_does_not_end_the_last_good_answer() {
    const REVERSE: &str = "1.0.9.10.in-addr.arpa";
    let agents: [Backend; 2] = Backend::several();
    let node = || RData::PTR(hickory_proto::rr::rdata::PTR(name("web-1.node.dc1.consul")));
    agents.iter().for_each(|agent| {
        agent.script(move |request| request.answer([record(REVERSE, 0, node())]))
    });
    // No regular probe comes in time to help.
    let zone = zone(
        "10.in-addr.arpa",
        &agents.each_ref().map(|agent| agent.addr),
    );
    let gateway = started(&(zone + "[health]\ninterval = \"60s\""));
    gateway.wait_all_good();
    let assert_resolves = || {
        let reply = gateway.udp().ask(REVERSE, RecordType::PTR);
        assert_eq!(
            reply.answers.first().map(|record| &record.data),
            Some(&node()),
            "{reply:?}"
        );
    };
    assert_resolves();
    for agent in &agents {
        agent.script_all(|request| match request.qtype {
            RecordType::PTR => request.negative(ResponseCode::NXDomain, 0),
            _ => request.reply(ResponseCode::ServFail),
        });
    }
    (0..5).for_each(|_| assert_resolves());
}
