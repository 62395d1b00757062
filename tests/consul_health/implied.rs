//! A zone with no `[zones.consul]`, which uses the API where that answers.

use std::{io::Read, net::TcpListener};

use super::*;

/// The variable gives only the scheme and the port, since the fixture's agents are not on Consul's usual one.
fn implied(backends: &[SocketAddr]) -> Gateway {
    let gateway = Gateway::new(&(zone("consul", backends) + QUICK_PROBES));
    let unasked = SocketAddr::new(gateway.addr.ip(), Consul::HTTP_PORT);
    gateway.env("CONSUL_HTTP_ADDR", &unasked.to_string())
}

fn alerting_notes(gateway: &Gateway) -> f64 {
    gateway.metric("dnsgate_zone_notes", &[])
        + gateway.metric("dnsgate_backend_api_unavailable", &[])
}

#[test]
fn one_server_leads_to_the_others_and_to_the_watch_even_after_raft_drops_it() {
    if !require(&["consul"]) {
        return;
    }
    let mut servers = cluster();
    let mut gateway = live(implied(&[servers[2].dns()]));
    for server in &servers {
        wait_healthy(&gateway, server.dns());
    }
    wait_watching(&gateway);

    let gone = servers.pop().unwrap();
    gone.api("PUT", "/v1/agent/leave", Value::Null);
    let address = gone.dns();
    gateway.wait_state(address, "down");
    wait_until("Raft to drop it", || {
        gateway.backend(address).unwrap()["server"] == false
    });
    register_surely(&servers[0], "new", MOVED);
    wait_answer(gateway.udp(), "new.service.consul", MOVED);

    gateway.spawn();
    gateway.wait_ready();
    register_surely(&servers[0], "newer", MOVED);
    wait_answer(gateway.udp(), "newer.service.consul", MOVED);
}

#[test]
fn a_client_agent_leads_to_no_server() {
    if !require(&["consul"]) {
        return;
    }
    let server = lone_server();
    let client =
        Consul::new(json!({ "server": false, "retry_join": [server.join_address()] })).spawned();
    let gateway = live(implied(&[client.dns()]));
    wait_reason(
        &gateway,
        client.dns(),
        ("good", "healthy"),
        "in step with its leader",
    );
    // Raft's list is read once in each interval.
    let requests = || {
        client
            .api("GET", "/v1/agent/metrics", Value::Null)
            .to_string()
    };
    wait_until("the list of servers to be read", || {
        requests().contains("v1.status.peers")
    });
    wait_until("the watch to give up", || {
        gateway.status()["zones"][0]["watch"]["cause"] == "no_server"
    });
    assert_eq!(
        (gateway.backends().len(), alerting_notes(&gateway)),
        (1, 0.0)
    );
}

#[test]
fn a_server_whose_dns_is_closed_to_the_gateway_is_a_note() {
    if !require(&["consul"]) {
        return;
    }
    let server = Consul::new(json!({ "bootstrap": true })).spawned();
    server.wait_ready();
    let closed =
        Consul::new(json!({ "ports": { "dns": -1 }, "retry_join": [server.join_address()] }))
            .spawned();
    let gateway = live(implied(&[server.dns()]));
    let address = SocketAddr::new(closed.ip, Consul::DNS_PORT);
    wait_reason(&gateway, address, ("down", "never_answered"), "");
    wait_note(&gateway, "has never answered");
    assert_eq!(alerting_notes(&gateway), 0.0);
}

#[test]
fn an_api_that_is_closed_or_silent_costs_one_quiet_note() {
    let backends: [Backend; 2] = Backend::several();
    let _silent = TcpListener::bind((backends[0].addr.ip(), Consul::HTTP_PORT)).unwrap();
    let gateway = implied(&backends.each_ref().map(|backend| backend.addr));
    // A round that waited for the silent API would never end.
    let zones = zone("consul", &backends.each_ref().map(|backend| backend.addr));
    gateway.write_config(&(zones + "[health]\ninterval = '50ms'\ntimeout = '1m'"));
    let gateway = live(gateway);
    for backend in &backends {
        wait_healthy(&gateway, backend.addr);
    }
    wait_note(&gateway, "only DNS probes decide");
    let zone = &gateway.status()["zones"][0];
    assert_eq!(zone["notes"], zone["quiet_notes"]);
    assert_eq!(zone["notes"].as_array().unwrap().len(), 1);
    assert_eq!(
        (&zone["watch"], alerting_notes(&gateway)),
        (&Value::Null, 0.0)
    );
}

#[test]
fn the_variables_credentials_stay_on_this_host() {
    in_own_network(|| {
        if !require(&["nsenter"]) {
            return;
        }
        // The gateway has a namespace of its own, so that this one's address is another host's.
        let folder = tempfile::tempdir().unwrap();
        let mut hold = command(&[], "unshare");
        let host = Process::spawn(
            hold.args(["--net", "sleep", "600"]),
            &folder.path().join("log"),
        );
        let namespace = format!("/proc/{}/ns/net", host.pid());
        wait_until("the namespace", || {
            std::fs::read_link(&namespace).unwrap()
                != std::fs::read_link("/proc/self/ns/net").unwrap()
        });
        let inside = ["nsenter".to_owned(), format!("--net={namespace}")];
        let ip =
            |prefix: &[String], line: &str| run_ok(command(prefix, "ip").args(line.split(' ')));
        ip(
            &[],
            &format!(
                "link add here type veth peer name there netns {}",
                host.pid()
            ),
        );
        ip(&[], "address add 192.0.2.1/24 dev here");
        ip(&[], "link set here up");
        for line in [
            "address add 192.0.2.2/24 dev there",
            "link set there up",
            "link set lo up",
        ] {
            ip(&inside, line);
        }

        let backend = Backend::start_at("192.0.2.1:8600".parse().unwrap());
        let api = TcpListener::bind("192.0.2.1:8500").unwrap();
        api.set_nonblocking(true).unwrap();
        let first_request = |table: &str| {
            while api.accept().is_ok() {}
            let _gateway = Gateway::new(&(zone("consul", &[backend.addr]) + table))
                .prefix(&inside)
                .env("CONSUL_HTTP_ADDR", "192.0.2.1:8500")
                .env("CONSUL_HTTP_TOKEN", MASTER_TOKEN)
                .env("CONSUL_HTTP_AUTH", "me:hunter2")
                .spawned();
            let (mut stream, _) = wait_for("a request", || api.accept().ok());
            let mut request = [0; 4096];
            let length = stream.read(&mut request).unwrap();
            String::from_utf8_lossy(&request[..length]).to_lowercase()
        };
        let has_credentials =
            |request: &str| [MASTER_TOKEN, "authorization: basic"].map(|it| request.contains(it));
        let request = first_request("");
        assert!(request.starts_with("get /v1/"), "{request}");
        assert_eq!(has_credentials(&request), [false; 2]);
        assert_eq!(has_credentials(&first_request("[zones.consul]")), [true; 2]);
    });
}
