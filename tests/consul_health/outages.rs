//! Faults in a cluster of three under steady queries, none of which may fail or be wrong.

use std::thread;

use super::*;

#[test]
fn a_frozen_follower_a_killed_leader_and_a_lost_quorum() {
    if !require(&["consul"]) {
        return;
    }
    let mut servers = cluster();
    let gateway = gateway_before(&servers);
    gateway.wait_all_good();
    let load = steady_queries(&gateway, WEB);

    servers[1].signal("STOP");
    wait_reason(&gateway, servers[1].dns(), ("down", "frozen"), "accepts connections");
    servers[1].signal("CONT");
    gateway.wait_all_good();

    let leader = wait_for("a leader", || servers[0].leader());
    servers.sort_by_key(|server| server.ip != leader.ip());
    servers[0].kill();
    wait_reason(&gateway, servers[0].dns(), ("down", "port_closed"), "");
    wait_until("a new leader", || servers[1].leader().is_some_and(|new| new != leader));
    wait_healthy(&gateway, servers[2].dns());

    servers[1].kill();
    let survivor = wait_reason(&gateway, servers[2].dns(), ("stale", "lost_quorum"), "2 of its 3 servers and sees 1");
    assert!(survivor["staleness_seconds"].as_f64() > Some(0.0), "{survivor}");
    assert_eq!(gateway.get("/ready").status, 200);
    assert_all_answered(load, WEB_ADDRESS);

    // Restarted, it has never heard from a leader, and holds every query.
    servers[2].spawn();
    wait_reason(&gateway, servers[2].dns(), ("down", "lost_quorum"), "2 of its 3 servers and sees 1");
}

/// Writes `count` log entries. The last moves [`WEB`], so that a half-replayed log gives a wrong address.
fn fill_log(leader: &Consul, count: usize, address: &str) {
    const WRITERS: usize = 30;
    thread::scope(|scope| {
        for writer in 0..WRITERS {
            let numbers = (writer..count).step_by(WRITERS);
            scope.spawn(|| numbers.for_each(|n| register_surely(leader, &format!("filler-{n}"), "10.9.1.1")));
        }
    });
    register_surely(leader, "web", address);
}

/// Outlasts an election, which a loaded machine can cause.
fn register_surely(server: &Consul, service: &str, address: &str) {
    let entry = json!({ "Node": format!("{service}-1"), "Address": address, "Service": { "Service": service } });
    let register = || server.request("PUT", "/v1/catalog/register", &entry.to_string());
    wait_until("a write to succeed", || register().is_ok_and(|reply| reply.status == 200));
}

#[test]
fn a_restarted_and_a_wiped_server_stay_out_while_they_replay_3000_entries() {
    if !require(&["consul"]) {
        return;
    }
    const MOVED: &str = "10.9.0.2";
    let mut servers = cluster();
    fill_log(&servers[0], 3000, MOVED);
    servers.iter().for_each(|server| wait_answer(server.client(Transport::Udp), WEB, MOVED));
    let gateway = gateway_before(&servers);
    gateway.wait_all_good();
    let load = steady_queries(&gateway, WEB);

    for (server, wipe) in [(1, false), (2, true)] {
        let server = &mut servers[server];
        let since = wait_healthy(&gateway, server.dns())["since"].clone();
        if wipe {
            server.wipe();
        }
        // At once, so that the restart can fall between two probes.
        server.spawn();
        wait_until("it to go out and come back", || wait_healthy(&gateway, server.dns())["since"] != since);
        let reply = server.client(Transport::Udp).ask(WEB, RecordType::A);
        assert_eq!(reply.addresses(), [ip(MOVED)], "it was let in early");
    }
    assert_all_answered(load, MOVED);
}

/// Drops the packets that match any of these rules, in the test's own namespace. No rules heal the network.
fn drop_packets(rules: &[String]) {
    let rules: String = rules.iter().map(|rule| format!("{rule} drop;")).collect();
    let table = format!("table ip fault {{ chain input {{ type filter hook input priority 0; {rules} }}; }}");
    run_ok(command(&[], "nft").arg(format!("table ip fault; delete table ip fault; {table}")));
}

#[test]
fn a_partitioned_server_is_not_asked_while_the_catalog_changes() {
    if !require(&["consul", "nft"]) {
        return;
    }
    in_own_network(|| {
        let servers = cluster();
        let (majority, alone) = (&servers[..2], &servers[2]);
        let gateway = gateway_before(&servers);
        gateway.wait_all_good();
        let load = steady_queries(&gateway, WEB);

        let ports = format!("th dport {{ {}, {} }}", Consul::RPC_PORT, Consul::SERF_PORT);
        drop_packets(&["saddr", "daddr"].map(|side| format!("ip {side} {} {ports}", alone.ip)));
        wait_reason(&gateway, alone.dns(), ("stale", "cut_off"), "cut off from the leader");
        assert_all_answered(load, WEB_ADDRESS);

        register_surely(&majority[0], "web", "10.9.0.2");
        register_surely(&majority[0], "new", "10.9.0.3");
        majority.iter().for_each(|server| wait_answer(server.client(Transport::Udp), "new.service.consul", "10.9.0.3"));
        let (moved, new) = (steady_queries(&gateway, WEB), steady_queries(&gateway, "new.service.consul"));
        moved.wait_for_more(100);
        assert_eq!(alone.client(Transport::Udp).ask(WEB, RecordType::A).addresses(), [ip(WEB_ADDRESS)]);

        // In the election that follows all are stale, but not equally so.
        majority[0].signal("STOP");
        wait_reason(&gateway, majority[0].dns(), ("down", "frozen"), "");
        wait_until("the older copy to go out", || gateway.backend(alone.dns()).unwrap()["state"] == "down");
        assert_all_answered(moved, "10.9.0.2");
        assert_all_answered(new, "10.9.0.3");
    });
}

#[test]
fn a_server_that_hears_its_leader_but_lacks_entries_lags_or_replays() {
    if !require(&["consul", "nft"]) {
        return;
    }
    in_own_network(|| {
        let mut servers = cluster();
        let gateway = gateway_before(&servers);
        gateway.wait_all_good();
        let load = steady_queries(&gateway, WEB);

        // Heartbeats are small, and have a connection of their own.
        drop_packets(&[format!("ip daddr {} tcp dport {} meta length > 800", servers[2].ip, Consul::RPC_PORT)]);
        servers[0].register("large", "large-1", "10.9.0.4", &[&"tag".repeat(500)]);
        wait_reason(&gateway, servers[2].dns(), ("stale", "lagging"), "behind its leader");

        servers[2].wipe();
        servers[2].spawn();
        wait_reason(&gateway, servers[2].dns(), ("down", "replaying"), "still replaying its log");
        let newcomer = gateway_before(&servers[2..]);
        wait_reason(&newcomer, servers[2].dns(), ("down", "replaying"), "");
        assert_eq!(newcomer.get("/ready").status, 503);

        drop_packets(&[]);
        wait_healthy(&gateway, servers[2].dns());
        assert_all_answered(load, WEB_ADDRESS);
    });
}
