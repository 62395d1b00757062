//! Which of the discovered servers are asked.

use super::*;

/// Gives a scripted backend a node in the catalog.
fn add_node(server: &Consul, backend: &Backend, zone: &str) {
    let node = backend.addr.ip().to_string();
    let entry = json!({ "Node": node, "Address": node, "NodeMeta": { "zone": zone } });
    server.api("PUT", "/v1/catalog/register", entry);
}

#[test]
fn exclude_keeps_discovered_servers_out_and_follows_a_reload() {
    if !require(&["consul"]) {
        return;
    }
    let (server, [wanted, unwanted]) = (lone_server(), Backend::several());
    let proxy = ApiProxy::start(server.ip, server.http());
    let api = with_raft_listing(&proxy, &[server.ip, wanted.addr.ip(), unwanted.addr.ip()]);
    let excluding = |what: String| {
        format!(
            "{}exclude = [{what:?}]\n{api}",
            zone("consul", &[server.dns()])
        )
    };
    let gateway = started(&excluding(unwanted.addr.ip().to_string()));
    gateway.wait_state(wanted.addr, "good");
    assert_eq!(
        (gateway.backend(unwanted.addr), unwanted.probes()),
        (None, 0)
    );

    gateway.write_config(&excluding(format!("{}/32", wanted.addr.ip())));
    run_ok(&mut gateway.command(&["reload"]));
    gateway.wait_state(unwanted.addr, "good");
    assert_eq!(gateway.backend(wanted.addr), None);
}

#[test]
fn agents_that_match_prefer_node_meta_are_asked_first_and_the_others_when_they_fail() {
    if !require(&["consul"]) {
        return;
    }
    let (server, [far, near]) = (lone_server(), Backend::several());
    add_node(&server, &far, "a");
    add_node(&server, &near, "b");
    let preferring = |pair: &str| {
        let api = format!(
            "http = \"http://{}\"\ndiscover = false\nprefer_node_meta = {{ {pair} }}",
            server.http()
        );
        format!(
            "[cache]\nenabled = false\n{}[zones.consul]\n{api}",
            zone("consul", &[far.addr, near.addr])
        )
    };
    let gateway = started(&preferring("zone = \"b\""));
    gateway.wait_all_good();
    wait_reason(
        &gateway,
        far.addr,
        ("good", "api_unavailable"),
        "asked after those that match",
    );
    // A stall of this machine sends a hedge to the other, hence more than one try.
    wait_until("50 queries that all go to the near one", || {
        let before = far.queries();
        (0..50).for_each(|_| gateway.udp().assert_resolves(WEB));
        far.queries() == before
    });
    for fault in [Fault::Rcode(ResponseCode::ServFail), Fault::Frozen] {
        near.fault(fault);
        (0..5).for_each(|_| gateway.udp().assert_resolves(WEB));
    }

    gateway.write_config(&preferring("zoen = \"b\""));
    run_ok(&mut gateway.command(&["reload"]));
    wait_note(&gateway, "no backend's node has the key");
}
